//! Views of the ledger that are cheap to take, and can be read at leisure while it changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use cidrd::{Allocation, Cidr, Filter, Pool, Revision};

use super::{
    CoolingBlock, Cursor, Ledger, Log, Refusal,
    cooling::CoolingBlocks,
    space::{Allocations, Space},
};

/// A space and a name in it: the order of every list.
pub type OwnerKey = (String, String);

/// Some allocations, and the log that leads up to them.
pub struct Snapshot {
    spaces: BTreeMap<String, Allocations>,
    pub log: Log,
}

/// Every fact but history. It shares its allocations and cooling blocks with the ledger, so it is cheap to hold.
pub struct Backup {
    pub revision: Revision,
    pub pools: Vec<Arc<Pool>>,
    pub cursors: Vec<Cursor>,
    allocations: Vec<Allocations>,
    cooling: Vec<CoolingBlocks>,
}

impl Backup {
    pub fn allocations(&self) -> impl Iterator<Item = Arc<Allocation>> + use<> {
        self.allocations.clone().into_iter().flatten().map(|(_, allocation)| allocation)
    }

    pub fn cooling(&self) -> impl Iterator<Item = CoolingBlock> + use<> {
        self.cooling.clone().into_iter().flatten().map(|(_, entry)| entry.0.clone())
    }
}

impl Ledger {
    /// The allocations of one space, or of all.
    pub fn snapshot(&self, space: Option<&str>) -> Snapshot {
        let spaces = self.spaces_named(space).map(|(name, space)| (name.clone(), space.allocations().clone()));
        Snapshot { spaces: spaces.collect(), log: self.log.clone() }
    }

    /// The allocations that overlap `cidr`.
    pub fn snapshot_around(&self, space_name: &str, cidr: Cidr) -> Snapshot {
        // Past this many, it is quicker to hand over the whole space for the reader to filter.
        const FEW: usize = 256;
        let Some(space) = self.spaces.get(space_name) else { return self.snapshot(Some(space_name)) };
        let owners: Vec<_> = space.held().overlapping(cidr).take(FEW + 1).map(|(_, owner)| owner).collect();
        if owners.len() > FEW {
            return self.snapshot(Some(space_name));
        }
        let holders =
            owners.into_iter().filter_map(|owner| Some((owner.clone(), space.allocations().get(owner)?.clone())));
        Snapshot { spaces: [(space_name.to_owned(), holders.collect())].into(), log: self.log.clone() }
    }

    pub fn backup(&self) -> Backup {
        let pools = || self.spaces.values().flat_map(Space::pools);
        let cursors = pools().flat_map(|state| {
            let spec = state.spec();
            state.cursors.values().map(|&last| Cursor { space: spec.space.clone(), pool: spec.name.clone(), last })
        });
        Backup {
            pools: pools().map(|state| state.pool.clone()).collect(),
            revision: self.log.revision().clone(),
            allocations: self.spaces.values().map(|space| space.allocations().clone()).collect(),
            cooling: self.spaces.values().map(|space| space.cooling().snapshot()).collect(),
            cursors: cursors.collect(),
        }
    }

    /// The pools after `start` as they were at `revision`, with today's usage.
    pub fn pools_at(
        &self,
        space: Option<&str>,
        revision: &Revision,
        start: &OwnerKey,
    ) -> Result<impl Iterator<Item = Pool>, Refusal> {
        let key = |pool: &Pool| (pool.spec.space.clone(), pool.spec.name.clone());
        let current = self.spaces_named(space).flat_map(|(_, space)| space.pools());
        let mut pools: BTreeMap<_, _> = current.map(|state| (key(&state.pool), state.pool.clone())).collect();
        for change in self.log.after(revision)?.rev().filter_map(|event| event.pool.as_ref()) {
            pools.remove(&key(change.subject()));
            let before = change.before().filter(|pool| space.is_none_or(|space| space == pool.spec.space));
            pools.extend(before.map(|pool| (key(pool), pool.clone())));
        }
        pools.remove(start);
        Ok(pools.split_off(start).into_iter().map(|((space, name), then)| {
            let mut pool = Pool::clone(&then);
            pool.usage = self.get_pool(&space, &name).map(|now| now.usage).unwrap_or_default();
            pool
        }))
    }

    /// By space and family, where there are blocks in no pool.
    pub fn conflicts_outside_pools(&self) -> Vec<(String, cidrd::Family, u64)> {
        let each = self.spaces.iter().flat_map(|space| cidrd::Family::ALL.iter().map(move |&family| (space, family)));
        each.filter_map(|((name, space), family)| Some((name.clone(), family, space.conflicts_outside_pools(family)?)))
            .collect()
    }

    fn spaces_named(&self, name: Option<&str>) -> impl Iterator<Item = (&String, &Space)> {
        let bound = name.map_or(Bound::Unbounded, Bound::Included);
        self.spaces.range::<str, _>((bound, bound))
    }
}

impl Snapshot {
    /// Undoes the changes after `revision`, as far as they concern what passes `filter`.
    pub fn rewind(&mut self, revision: &Revision, filter: &Filter) -> Result<(), Refusal> {
        let mut seen = BTreeSet::new();
        for change in self.log.after(revision)?.filter_map(|event| event.allocation.as_ref()) {
            let Allocation { space, owner, .. } = &**change.subject();
            // The first change to an owner knows what it held at the revision.
            if filter.space.as_ref().is_none_or(|wanted| wanted == space) && seen.insert((space, owner)) {
                match change.before().filter(|before| filter.matches(before)) {
                    Some(before) => {
                        self.spaces.entry(space.clone()).or_default().insert(owner.as_str().into(), before.clone())
                    }
                    None => self.spaces.get_mut(space).and_then(|allocations| allocations.remove(owner.as_str())),
                };
            }
        }
        Ok(())
    }

    /// The allocations after `start` that pass `filter`, by space and owner.
    pub fn matching<'a>(&'a self, filter: &'a Filter, start: &'a OwnerKey) -> impl Iterator<Item = &'a Allocation> {
        let prefix = filter.owner_prefix.as_deref().unwrap_or_default();
        let spaces = self.spaces.range::<String, _>(&start.0..);
        let candidates = spaces.flat_map(move |(space, allocations)| {
            let resumes = *space == start.0 && start.1.as_str() >= prefix;
            let from = if resumes { Bound::Excluded(start.1.as_str()) } else { Bound::Included(prefix) };
            allocations
                .range::<_, str>((from, Bound::Unbounded))
                .take_while(move |(owner, _)| owner.starts_with(prefix))
        });
        candidates.map(|(_, allocation)| &**allocation).filter(|allocation| filter.matches(allocation))
    }
}
