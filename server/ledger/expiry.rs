//! Grants that end by themselves.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use cidrd::{Allocation, Cause, Change, EventKind, Expiry, Pool};

use super::{
    Call, Ledger, Write,
    packed::{Allocations, Owner},
    space::{Expiries, Space},
};

/// What history records as the caller of an expiry.
const CALLER: &str = "cidrd";

pub fn after(ttl: Duration, now: SystemTime) -> Expiry {
    Expiry::new(ttl, now + ttl)
}

/// A full `ttl` from now, but never sooner than it was promised.
pub fn extend(allocation: &mut Allocation, now: SystemTime) {
    allocation.expiry.iter_mut().for_each(|expiry| expiry.time = expiry.time.max(now + expiry.ttl));
}

impl Ledger {
    /// Nothing expires before this.
    pub fn next_expiry(&self) -> Option<SystemTime> {
        self.next_expiry
    }

    /// Releases up to `most` of the allocations whose time has come.
    pub fn expire(&mut self, now: SystemTime, mut most: usize) {
        if self.next_expiry.is_none_or(|next| now < next) {
            return;
        }
        let call = Call { now, caller: CALLER.into() };
        let is_due = |space: &Space| space.next_expiry().is_some_and(|next| next <= now);
        for name in Vec::from_iter(self.spaces.iter().filter(|(_, space)| is_due(space)).map(|(name, _)| name.clone()))
        {
            while most > 0
                && let Some(expired) = self.in_space(&name, |space| space.take_expired(now))
            {
                let mut event = self.new_event(&call, EventKind::Released);
                event.cause = Some(Cause::Expired);
                self.change_allocation(event, Change::Removed(expired), Vec::new());
                most -= 1;
            }
        }
        self.next_expiry = self.spaces.values().filter_map(Space::next_expiry).min();
    }

    pub fn expiring(&self) -> Expiring {
        let spaces = self.spaces.iter();
        Expiring(spaces.map(|(name, it)| (name.clone(), it.expiries().clone(), it.allocations().clone())).collect())
    }
}

/// What will expire in each space. It is cheap to take, and is counted away from the writer.
pub struct Expiring(Vec<(String, Expiries, Allocations)>);

impl Expiring {
    /// How many allocations expire before a time, in each space. Those in a paused one of `pools` do not.
    pub fn count_before(&self, time: SystemTime, pools: &[Pool]) -> Vec<(String, usize)> {
        let paused = pools.iter().map(|pool| &pool.spec).filter(|spec| spec.paused);
        let paused = BTreeSet::from_iter(paused.map(|spec| (&spec.space, &spec.name)));
        let is_paused = |held: &Allocation| {
            held.blocks.iter().filter_map(|block| block.pool.as_ref()).any(|pool| paused.contains(&(&held.space, pool)))
        };
        let counts = self.0.iter().map(|(space, expiries, allocations)| {
            let due = expiries.iter().take_while(|(end, _)| *end < time);
            (space.clone(), due.filter_map(|(_, owner)| allocations.get(owner)).filter(|held| !is_paused(held)).count())
        });
        counts.collect()
    }
}

impl Space {
    /// Their renewals may have been lost with the store that a backup replaced, so each that is no longer paused gets
    /// a full `ttl` again.
    pub fn extend_resumed(&mut self, owners: BTreeSet<Owner>, now: SystemTime) -> Vec<Write> {
        let mut writes = Vec::new();
        for owner in owners {
            let Some(held) = self.allocations().get(&owner).filter(|held| !self.is_paused(held)) else { continue };
            let mut extended = Arc::unwrap_or_clone(held);
            extend(&mut extended, now);
            let extended = Arc::new(extended);
            self.set_allocation(&owner, Some(extended.clone()), None);
            writes.push(Write::Allocation(extended));
        }
        writes
    }
}
