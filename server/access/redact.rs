//! Takes the names of owners and pools that a caller may not see out of what it is sent.
//!
//! Addresses stay, since a caller must be able to tell why one is not free.

use cidrd::{AddressState, Allocation, Event, OUT_OF_SCOPE, Pool, Unheld, proto, wire::Encode};

use super::scope::Scope;
use crate::ledger::{Ledger, Refusal};

impl Scope {
    pub fn show_allocation(&self, allocation: &Allocation) -> proto::Allocation {
        let mut message = allocation.encode();
        self.redact_allocation(&mut message);
        message
    }

    pub fn show_pool(&self, pool: &Pool) -> proto::Pool {
        let mut message = pool.encode();
        self.redact_pool_name(&message.space, &mut message.parent);
        message
    }

    pub fn show_unheld(&self, ledger: &Ledger, space: &str, unheld: Unheld) -> proto::Unheld {
        if unheld.pool.as_ref().is_some_and(|pool| !self.has_pool(space, pool)) {
            let mut withheld = Unheld::from(AddressState::Withheld);
            withheld.pool = Some(OUT_OF_SCOPE.into());
            withheld.gateway_of = unheld.gateway_of.filter(|pool| self.has_pool(space, pool));
            return withheld.encode();
        }
        let mut message = unheld.encode();
        self.redact_pool_name(space, &mut message.excluded_by);
        self.redact_pool_name(space, &mut message.gateway_of);
        // As if the owner still held it. A cooling block can be larger than the address's pool, and so be in another.
        let sees = |owner: &str| {
            let block = unheld.extent.and_then(|extent| extent.cidrs().next());
            let home = block.and_then(|block| ledger.pools_around(space, block).first().copied());
            let is_in_pools = self.pools.is_none() || home.is_some_and(|home| self.has_pool(space, home));
            if self.has_owner_bound() { self.has_owner(owner) } else { is_in_pools }
        };
        if unheld.last_owner.as_deref().is_some_and(|owner| !sees(owner)) {
            message.last_owner = OUT_OF_SCOPE.into();
        }
        message
    }

    pub fn show_event(&self, event: &Event) -> proto::Event {
        let mut message = event.encode();
        if event.other_owner.as_ref().is_some_and(|owner| !self.has_owner(owner)) {
            message.other_owner = OUT_OF_SCOPE.into();
        }
        for allocation in message.allocation.iter_mut().chain(&mut message.previous_allocation) {
            self.redact_allocation(allocation);
        }
        for pool in message.pool.iter_mut().chain(&mut message.previous_pool) {
            self.redact_pool_name(&pool.space, &mut pool.parent);
        }
        message
    }

    pub fn show_awaited(&self, node: proto::AwaitedNode) -> proto::AwaitedNode {
        if self.has_owner(&format!("node/{}/{}", node.cluster, node.node)) {
            return node;
        }
        proto::AwaitedNode {
            cluster: OUT_OF_SCOPE.into(),
            node: OUT_OF_SCOPE.into(),
            reason: "it has not reported".into(),
        }
    }

    pub fn redact_allocation(&self, allocation: &mut proto::Allocation) {
        allocation.blocks.iter_mut().for_each(|block| self.redact_pool_name(&allocation.space, &mut block.pool));
    }

    pub fn redact_refusal(&self, ledger: &Ledger, space: &str, mut refusal: Refusal) -> Refusal {
        match &mut refusal {
            Refusal::InPool { space, pool, refusal } => {
                **refusal = self.redact_refusal(ledger, space, Refusal::clone(refusal));
                self.redact_pool_name(space, pool);
            }
            Refusal::BlockTaken { holder, .. }
            | Refusal::BlockPartlyInside { holder, .. }
            | Refusal::BlockNotAbsorbed { holder, .. }
            | Refusal::RangeInUse { holder, .. }
                if !self.sees_holder(ledger, space, holder) =>
            {
                *holder = OUT_OF_SCOPE.into();
            }
            Refusal::PoolOverlap { pool, .. }
            | Refusal::PoolPartlyInside { pool, .. }
            | Refusal::PoolHasChildren { child: pool, .. }
            | Refusal::BlockDelegated { child: pool, .. } => self.redact_pool_name(space, pool),
            _ => {}
        }
        refusal
    }

    /// An empty name would say "in no pool", so a hidden one becomes a placeholder.
    fn redact_pool_name(&self, space: &str, pool: &mut String) {
        if !pool.is_empty() && !self.has_pool(space, pool) {
            *pool = OUT_OF_SCOPE.into();
        }
    }
}
