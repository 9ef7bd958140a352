//! Makes sure, on a host with the daemon, that its blocks have not gone with an earlier Node of its name.

use cidrd::{Cidr, UpdateAllocationRequest, wire::listed};

use super::blocks::Blocks;
use crate::{
    decide::{Confirmation, LiveNode, holds_all},
    error::{Code, Error},
    files::{self, Survive},
};

impl Blocks<'_> {
    /// Fails unless a new pod may have an address in these blocks.
    pub async fn check_against(&self, live: Option<LiveNode>, blocks: &[Cidr]) -> Result<(), Error> {
        let Some(node) = &self.config.node else { return Ok(()) };
        let own_node = live.as_ref().filter(|_| self.owner == node.owner());
        if let Some(block) = own_node.and_then(|live| live.lacks(blocks)) {
            let problem = format!("{:?} holds {block}, but the Node's podCIDRs do not have it", self.owner);
            return Err(Error::new(Code::TryAgainLater, problem));
        }
        let node_uid = live.as_ref().map(|it| it.uid.clone());
        let wanted = Confirmation { boot: self.host.boot.clone(), node_uid, blocks: blocks.into() };
        let path = self.known.with_extension("confirmed");
        if files::read::<Confirmation>(&path).ok().flatten().is_some_and(|earlier| earlier.covers(&wanted)) {
            return Ok(());
        }
        let _lock = self.lock().await?;
        // The Node's podCIDRs are proof enough, also for the static pods that come later.
        if own_node.is_none() {
            self.confirm_with_server(&wanted).await?;
        }
        files::write(&path, &wanted, Survive::Kill)
    }

    async fn confirm_with_server(&self, wanted: &Confirmation) -> Result<(), Error> {
        let blocks = &wanted.blocks;
        let lost = || Error::new(Code::TryAgainLater, format!("{:?} no longer holds {}", self.owner, listed(blocks)));
        let held = self.held_on_server().await?.filter(|held| holds_all(held, blocks)).ok_or_else(lost)?;
        for block in &held.blocks {
            self.refuse_if_paused(block).await?;
        }
        if let Some(labels) = wanted.labels(&held).filter(|_| self.config.ipam.block_owner.is_none()) {
            let mut request =
                UpdateAllocationRequest::new(&held.owner).space(&held.space).revision(held.revision.clone());
            request.labels = Some(labels);
            self.config.client()?.update_allocation(request).await?;
        }
        Ok(())
    }
}
