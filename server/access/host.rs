//! What a Node's host may change. Whoever has root on one Node must not reach the addresses of another.

use cidrd::{
    AdoptRequest, AllocateRequest, Cidr, Labels, UpdateAllocationRequest,
    kubernetes::{Owner, User},
};

use super::scope::{Denied, Scope};
use crate::ledger::Ledger;

/// Each check passes for a caller that is no host, and comes after `check_owner`.
impl Scope {
    pub fn check_host_allocates(&self, ledger: &Ledger, request: &AllocateRequest) -> Result<(), Denied> {
        self.check_host(&request.owner, |node, owner| {
            matches!(owner, Owner::Stable { .. })
                && request.ttl.is_none()
                && is_first_user(ledger, &request.space, &request.owner, &request.labels, node)
        })
    }

    pub fn check_host_adopts(&self, ledger: &Ledger, request: &AdoptRequest) -> Result<(), Denied> {
        self.check(self.node.is_none() || request.refuse_overlap, || "adopt without refuse_overlap".into())?;
        self.check_host(&request.owner, |node, owner| match owner {
            _ if request.ttl.is_some() => false,
            Owner::Stable { .. } => is_first_user(ledger, &request.space, &request.owner, &request.labels, node),
            Owner::Gateway(address) => {
                let home = ledger.pools_overlapping(&request.space, address.into());
                let is_first_host =
                    |range: &Cidr| range.first_bits().checked_add(1) == Some(Cidr::from(address).first_bits());
                request.keep_held
                    && request.blocks == [address.into()]
                    && home.flat_map(|pool| &pool.ranges).any(is_first_host)
            }
            _ => false,
        })
    }

    pub fn check_host_updates(&self, ledger: &Ledger, request: &UpdateAllocationRequest) -> Result<(), Denied> {
        self.check_host(&request.owner, |node, owner| {
            let (own, held) = (User::key(node), ledger.held_by(&request.space, &request.owner));
            let is_others_kept = |held: &Labels, wanted: &Labels| {
                held.iter().filter(|(key, _)| *key != own).eq(wanted.iter().filter(|(key, _)| *key != own))
            };
            // A request that was made from an older revision is refused for that, which tells its sender to read again.
            let current =
                held.filter(|held| request.revision.as_ref().is_none_or(|it| it.number() == held.revision.number()));
            matches!(owner, Owner::Stable { .. })
                && (&request.ttl, &request.description) == (&None, &None)
                && current
                    .zip(request.labels.as_ref())
                    .is_none_or(|(held, wanted)| is_others_kept(&held.labels, wanted))
        })
    }

    /// For a release, and for both ends of a transfer.
    pub fn check_host_owns(&self, owner: &str) -> Result<(), Denied> {
        self.check_host(owner, |_, _| false)
    }

    /// A host may do anything with its own attachments and blocks. `allows` decides for what it only sees.
    fn check_host(&self, name: &str, allows: impl FnOnce(&str, Owner) -> bool) -> Result<(), Denied> {
        let Some(node) = &self.node else { return Ok(()) };
        let is_allowed = Owner::parse(name).is_some_and(|owner| {
            matches!(owner, Owner::Attachment { .. } | Owner::HostBlock { .. }) || allows(node, owner)
        });
        self.check(is_allowed, || format!("make this change to owner {name:?}, which is not its Node's alone"))
    }
}

fn is_first_user(ledger: &Ledger, space: &str, owner: &str, labels: &Labels, node: &str) -> bool {
    ledger.held_by(space, owner).is_none() && User::all(labels).all(|(user, _)| user == node)
}
