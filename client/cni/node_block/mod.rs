//! Node-block mode: the host has one block of each family from the server, and serves pods from it by itself.

mod blocks;
mod leases;
mod node;

use std::{net::IpAddr, path::PathBuf};

use cidrd::{Cidr, wire::listed};
use tokio::time::Instant;

use self::{
    blocks::Blocks,
    leases::{Lease, Leases},
};
use crate::{
    address::Address,
    api_server,
    attachment::Attachment,
    check,
    config::Config,
    error::{Code, Error, warn},
    files::{self, Survive, digest},
    host::Host,
    ipam::Ipam,
    result_cache::{self, CachedResult},
};

pub struct NodeBlock<'a> {
    config: &'a Config,
    host: &'a Host,
    /// One for a whole space, so that networks which share a block never share an address.
    folder: PathBuf,
    blocks: Blocks<'a>,
}

impl<'a> NodeBlock<'a> {
    pub fn new(config: &'a Config, host: &'a Host) -> Result<Self, Error> {
        let folder = files::folder(host.folder.join(digest(&format!("node-block {}", config.ipam.space))))?;
        Ok(Self { config, host, blocks: Blocks::new(config, host, &folder), folder })
    }

    pub async fn adopt_blocks(&self) -> Result<Vec<Cidr>, Error> {
        self.blocks.adopt().await
    }

    pub async fn drop_lost_blocks(&self) -> Result<(), Error> {
        self.blocks.drop_lost().await
    }

    async fn leases(&self) -> Result<Leases, Error> {
        Leases::lock(self.host, &self.folder, self.config.deadline).await
    }

    /// The pods of this network that show a block to be in use. One that may have ended with an earlier boot is no
    /// ground to serve from a block in conflict.
    fn cached_results(&self) -> Result<Vec<CachedResult>, Error> {
        let mut results = result_cache::read_all(&self.config.network)?;
        results.retain(|result| {
            result.attachment.network == self.config.network && !result_cache::seems_old(&result.path)
        });
        Ok(results)
    }

    /// The blocks to serve from. `in_use` are addresses of running pods that the cache may not show.
    async fn blocks(&self, in_use: &[IpAddr]) -> Result<Vec<Cidr>, Error> {
        let has_pods = |block: Cidr| {
            let cached = self.cached_results()?.into_iter().flat_map(|result| result.addresses);
            Ok(cached.chain(in_use.iter().copied()).any(|address| block.contains(address.into())))
        };
        self.blocks.get(has_pods).await
    }

    /// Running pods may have addresses in blocks that `dataDir` has never served from: it was wiped, or another plugin
    /// served them. So before the first grant, whatever the runtime has cached in these blocks gets a lease.
    fn rebuild_once(&self, leases: &Leases, blocks: &[Cidr]) -> Result<(), Error> {
        let done = self.folder.join(digest(&format!("{} {blocks:?}", self.config.network))).with_extension("rebuilt");
        if done.exists() {
            return Ok(());
        }
        let mut is_settled = true;
        for CachedResult { path, attachment, addresses, .. } in result_cache::read_all(&self.config.network)? {
            let rebuilt_from = Some(path.clone());
            let new = || Lease { attachment: attachment.clone(), addresses: Vec::new(), rebuilt_from };
            let mut lease = leases.get(&attachment)?.unwrap_or_else(new);
            let count = lease.addresses.len();
            for address in addresses.into_iter().filter_map(|address| in_blocks(blocks, address)) {
                match leases.holder(address.address)? {
                    None => lease.addresses.push(address),
                    Some(holder) if holder.container == attachment.container => {}
                    // Either may be the live one. So this is repeated until one has ended, and the other has the lease.
                    Some(holder) => {
                        warn(format_args!("{} has {}, and so has {}", path.display(), address.address, holder.path()));
                        is_settled = false;
                    }
                }
            }
            if lease.addresses.len() > count {
                result_cache::warn_if_old(&path);
                leases.save(&lease)?;
            }
        }
        if is_settled { files::write(&done, &true, Survive::Kill) } else { Ok(()) }
    }

    /// By the attachment's lease or, if `dataDir` was wiped, by the runtime's cache.
    async fn held_on_host(&self, attachment: &Attachment) -> Result<Vec<IpAddr>, Error> {
        let leases = self.leases().await?;
        if let Some(lease) = leases.get(attachment)? {
            return Ok(lease.ips().collect());
        }
        let cached = result_cache::addresses_of(attachment)?;
        for &address in &cached {
            let Some(holder) = leases.holder(address)? else { continue };
            // A rebuilt lease has no better claim than this cached result.
            if leases.get(&holder)?.is_some_and(|lease| lease.rebuilt_from.is_none()) {
                return Err(Error::new(Code::NotHeld, format!("{address} is held by {}", holder.path())));
            }
        }
        Ok(cached)
    }
}

fn in_blocks(blocks: &[Cidr], address: IpAddr) -> Option<Address> {
    let block = blocks.iter().find(|block| block.contains(address.into()))?;
    Some(Address { address, subnet_length: block.prefix_length(), gateway: None })
}

/// A DEL that has no space to go by.
pub async fn free_in_any_space(host: &Host, attachment: &Attachment, deadline: Instant) -> Result<(), Error> {
    for folder in files::list(&host.folder)?.iter().filter(|folder| Leases::exist_in(host, folder)) {
        Leases::lock(host, folder, deadline).await?.remove(attachment)?;
    }
    Ok(())
}

impl Ipam for NodeBlock<'_> {
    async fn add(&self, attachment: &Attachment) -> Result<Vec<Address>, Error> {
        let (node, blocks) = tokio::join!(api_server::read_node(self.config, attachment), self.blocks(&[]));
        let blocks = blocks?;
        self.blocks.check_against(node?, &blocks).await?;
        let sets = self.config.ranges.resolve(&blocks)?;
        let leases = self.leases().await?;
        self.rebuild_once(&leases, &blocks)?;
        leases.assign(attachment, &sets)
    }

    async fn del(&self, attachment: &Attachment) -> Result<(), Error> {
        self.leases().await?.remove(attachment)
    }

    async fn free_if_ended(&self, attachment: &Attachment) -> Result<bool, Error> {
        let leases = self.leases().await?;
        let has_ended = leases.get(attachment)?.is_some_and(|lease| result_cache::has_ended(&lease.attachment));
        if has_ended { leases.remove(attachment).map(|()| true) } else { Ok(false) }
    }

    async fn check(
        &self,
        attachment: &Attachment,
        verify: impl Fn(&[IpAddr]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let held = self.held_on_host(attachment).await?;
        verify(&held)?;
        // Confirming stops new grants from a block that is lost. It has no say about a running pod.
        let taken = check::refuse_if_taken(self.config, &self.blocks.owner, &held);
        tokio::join!(self.blocks.confirm(), taken).1
    }

    async fn attachments(&self) -> (Vec<Attachment>, Option<Error>) {
        let leases = self.leases().await.and_then(|leases| leases.all());
        let attachments = leases.iter().flatten().map(|lease| lease.attachment.clone());
        (attachments.filter(|it| it.network == self.config.network).collect(), leases.err())
    }

    async fn refresh(&self) -> Result<(), Error> {
        self.blocks.confirm().await.map(drop)
    }

    async fn adopt(&self, attachment: &Attachment) -> Result<(), Error> {
        let blocks = self.blocks(&attachment.fixed).await?;
        self.config.ranges.resolve(&blocks)?;
        // What is inside the blocks is protected even if the rest is an error.
        let addresses = Vec::from_iter(attachment.fixed.iter().filter_map(|&address| in_blocks(&blocks, address)));
        if !addresses.is_empty() {
            self.leases().await?.save(&Lease { attachment: attachment.clone(), addresses, rebuilt_from: None })?;
        }
        match attachment.fixed.iter().find(|&&address| in_blocks(&blocks, address).is_none()) {
            Some(address) => {
                Err(Error::new(Code::AddressUnavailable, format!("{address} is not in the host's {}", listed(&blocks))))
            }
            None => Ok(()),
        }
    }
}
