//! The rules: pools, free space and allocations. No I/O, no async and no clock.
//!
//! A [`Ledger`] is a set of independent spaces and one log. The facts are pools, allocations, cooling
//! blocks and cursors. Everything else (free space, a block's pool, conflicts, usage) is derived from
//! them, and is the same after a restart. Each change to a fact is noted as a [`Write`], which the
//! caller must make durable before it shows any result.

mod choose;
mod cooling;
pub mod expiry;
mod free_space;
mod grants;
pub mod limits;
mod load;
mod log;
mod packed;
mod pool_rules;
mod pool_state;
mod pools;
mod queries;
mod refusal;
mod reshape;
mod snapshot;
mod space;
#[cfg(test)]
mod tests;
mod transaction;
mod updates;
mod walk;

use std::{collections::BTreeMap, mem, sync::Arc, time::SystemTime};

use cidrd::{Allocation, Cidr, Event, EventKind, Revision};

pub use self::{
    load::{Facts, Loader},
    log::{Log, Retention, allocation_weight, pool_weight, weight as event_weight},
    queries::{Cell, CellState, Growth, MOST_DAYS, Period, Place, PoolPage, PoolQuery, TreeQuery},
    refusal::Refusal,
    snapshot::{Backup, OwnerKey, Snapshot},
    transaction::Mode,
};
use self::{log::ReleasedOwners, space::Space, transaction::Checkpoint};

/// Who runs a command, and when.
#[derive(Debug, Clone)]
pub struct Call {
    pub now: SystemTime,
    pub caller: String,
}

/// A freed block that waits out its pool's cooldown.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CoolingBlock {
    pub space: String,
    pub cidr: Cidr,
    pub owner: String,
    pub since: SystemTime,
}

/// The last block that a pool chose in one family. `rotate` continues after it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cursor {
    pub space: String,
    pub pool: String,
    pub last: Cidr,
}

/// A change to the facts.
#[derive(Debug, Clone)]
pub enum Write {
    /// Adds an event to the log, and stores or removes the pool or allocation that it is about.
    Event(Arc<Event>),
    /// Stores an allocation again at the same revision, with no event.
    Allocation(Arc<Allocation>),
    Cursor(Cursor),
    Cooling(CoolingBlock),
    Cooled {
        space: String,
        cidr: Cidr,
    },
}

pub struct Ledger {
    spaces: BTreeMap<String, Space>,
    log: Log,
    released_owners: ReleasedOwners,
    /// No cooldown ends before this.
    next_cooldown_end: Option<SystemTime>,
    /// No allocation expires before this.
    next_expiry: Option<SystemTime>,
    checkpoint: Option<Checkpoint>,
    /// Each inner list is one command's or one transaction's, and must be stored whole or not at all.
    writes: Vec<Vec<Write>>,
}

impl Ledger {
    pub fn log(&self) -> &Log {
        &self.log
    }

    pub fn epoch(&self) -> &str {
        self.log.revision().epoch()
    }

    /// Whether there is no pool and no allocation.
    pub fn is_empty(&self) -> bool {
        self.spaces.values().all(|space| space.pools().next().is_none() && space.allocations().is_empty())
    }

    /// Frees the blocks whose cooldown is over.
    pub fn end_cooldowns(&mut self, now: SystemTime) {
        if self.next_cooldown_end.is_none_or(|next| now < next) {
            return;
        }
        for (name, space) in &mut self.spaces {
            let cooled = space.end_cooldowns(now).into_iter();
            self.writes.extend(cooled.map(|cidr| vec![Write::Cooled { space: name.clone(), cidr }]));
        }
        self.spaces.retain(|_, space| !space.is_empty());
        self.next_cooldown_end = self.spaces.values().filter_map(Space::next_cooldown_end).min();
    }

    /// Drops the events that the log in memory no longer needs. The store trims its own.
    pub fn trim(&mut self, retention: &Retention, now: SystemTime) {
        self.log.trim(&retention.in_memory(), now).iter().for_each(|event| self.released_owners.forget(event));
    }

    /// What has changed since the last call, command by command.
    pub fn take_writes(&mut self) -> Vec<Vec<Write>> {
        mem::take(&mut self.writes)
    }

    fn next_revision(&self) -> Revision {
        let current = self.log.revision();
        current.with_number(current.number() + 1)
    }

    fn new_event(&self, call: &Call, kind: EventKind) -> Event {
        Event::new(self.next_revision(), call.now, call.caller.clone(), kind)
    }

    /// Runs `change` on a space, which exists only while something is in it.
    fn in_space<T>(&mut self, name: &str, change: impl FnOnce(&mut Space) -> T) -> T {
        let space = self.spaces.entry(name.to_owned()).or_default();
        if self.checkpoint.as_mut().is_some_and(|checkpoint| checkpoint.spaces.insert(name.to_owned())) {
            space.begin_transaction();
        }
        let outcome = change(space);
        self.next_expiry = self.next_expiry.into_iter().chain(space.next_expiry()).min();
        self.next_cooldown_end = self.next_cooldown_end.into_iter().chain(space.next_cooldown_end()).min();
        if space.is_empty() && self.checkpoint.is_none() {
            self.spaces.remove(name);
        }
        outcome
    }

    fn record(&mut self, event: Event, mut writes: Vec<Write>) {
        let event = Arc::new(event);
        let displaced = self.released_owners.note(&event);
        if let Some(checkpoint) = &mut self.checkpoint {
            checkpoint.released_owners.extend(displaced);
        }
        self.log.push(event.clone());
        writes.push(Write::Event(event));
        self.writes.push(writes);
    }
}

/// Whether a precondition names the current revision. One without an epoch is taken to mean this epoch.
pub fn is_current(expected: &Revision, current: &Revision) -> bool {
    expected.number() == current.number() && is_same_epoch(expected, current)
}

fn is_same_epoch(given: &Revision, current: &Revision) -> bool {
    given.epoch().is_empty() || given.epoch() == current.epoch()
}
