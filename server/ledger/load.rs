//! Builds a ledger from its facts.

use std::{collections::BTreeMap, sync::Arc};

use cidrd::{Allocation, Event, Pool, Revision};

use super::{CoolingBlock, Cursor, Ledger, Log, log::ReleasedOwners, packed::Owner, space::Space};

/// Every fact, as a store or a backup holds it.
#[derive(Debug, Default)]
pub struct Facts {
    pub revision: Revision,
    pub pools: Vec<Pool>,
    pub allocations: Vec<Allocation>,
    pub cooling: Vec<CoolingBlock>,
    pub cursors: Vec<Cursor>,
    /// The latest, up to `revision`.
    pub events: Vec<Arc<Event>>,
}

/// Takes facts one by one, so that the allocations are never all unpacked at once. Pools come first.
#[derive(Default)]
pub struct Loader(BTreeMap<String, Loading>);

#[derive(Default)]
struct Loading {
    space: Space,
    /// In the order in which they came. A name alone stands for a removal.
    owners: Vec<Owner>,
}

impl Loader {
    pub fn add_pool(&mut self, pool: Pool) {
        self.of(&pool.spec.space).space.index_pool(Arc::new(pool));
    }

    /// It replaces any that its owner had.
    pub fn add_allocation(&mut self, allocation: Allocation) {
        let Loading { space, owners } = self.of(&allocation.space);
        owners.push(space.pack(allocation));
    }

    pub fn remove_allocation(&mut self, space: &str, owner: &str) {
        self.of(space).owners.push(owner.into());
    }

    pub fn add_cooling(&mut self, block: CoolingBlock) {
        self.of(&block.space).space.index_cooling(block);
    }

    pub fn add_cursor(&mut self, cursor: &Cursor) {
        self.of(&cursor.space).space.move_cursor(cursor);
    }

    /// `events` are the latest, up to `revision`. `visit` sees each allocation that the ledger has.
    pub fn finish(self, revision: Revision, events: Vec<Arc<Event>>, mut visit: impl FnMut(&Allocation)) -> Ledger {
        let finish = |(name, Loading { mut space, mut owners })| {
            // The sort is stable, so each owner's latest comes first, and is the one that stays.
            owners.reverse();
            owners.sort();
            owners.dedup();
            space.derive_everything(owners, &mut visit);
            (!space.is_empty()).then_some((name, space))
        };
        let spaces = BTreeMap::from_iter(self.0.into_iter().filter_map(finish));
        let (log, mut released_owners) = (Log::new(revision, events), ReleasedOwners::default());
        log.events().for_each(|event| drop(released_owners.note(event)));
        let next_cooldown_end = spaces.values().filter_map(Space::next_cooldown_end).min();
        let next_expiry = spaces.values().filter_map(Space::next_expiry).min();
        Ledger { spaces, log, released_owners, next_cooldown_end, next_expiry, checkpoint: None, writes: Vec::new() }
    }

    fn of(&mut self, space: &str) -> &mut Loading {
        self.0.entry(space.to_owned()).or_default()
    }
}

impl Ledger {
    pub fn new(facts: Facts) -> Self {
        let mut loader = Loader::default();
        facts.pools.into_iter().for_each(|pool| loader.add_pool(pool));
        facts.allocations.into_iter().for_each(|allocation| loader.add_allocation(allocation));
        facts.cooling.into_iter().for_each(|block| loader.add_cooling(block));
        facts.cursors.iter().for_each(|cursor| loader.add_cursor(cursor));
        loader.finish(facts.revision, facts.events, |_| ())
    }
}
