//! Views of the ledger that are cheap to take, and can be read at leisure while it changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Bound, RangeBounds},
    sync::Arc,
};

use cidrd::{Allocation, Filter, Pool, Revision};

use super::{
    CoolingBlock, Cursor, Ledger, Log, Refusal,
    cooling::CoolingBlocks,
    packed::{Allocations, Owner},
    space::Space,
};

/// A space and a name in it: the order of every list.
pub type OwnerKey = (String, String);

/// Some allocations, and the log that leads up to them.
pub struct Snapshot {
    spaces: BTreeMap<String, Allocations>,
    /// By space, where an index has told which owners are worth a look. In any order, and with repeats.
    candidates: BTreeMap<String, Vec<Owner>>,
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
        self.allocations.clone().into_iter().flat_map(Allocations::into_all)
    }

    pub fn cooling(&self) -> impl Iterator<Item = CoolingBlock> + use<> {
        self.cooling.clone().into_iter().flatten().map(|(_, entry)| entry.0.clone())
    }
}

impl Ledger {
    /// The allocations of one space, or of all.
    pub fn snapshot(&self, space: Option<&str>) -> Snapshot {
        let spaces = self.spaces_named(space).map(|(name, space)| (name.clone(), space.allocations().clone()));
        Snapshot { spaces: spaces.collect(), candidates: BTreeMap::new(), log: self.log.clone() }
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

    /// By space and family, where there are blocks in no pool.
    pub fn conflicts_outside_pools(&self) -> Vec<(String, cidrd::Family, u64)> {
        let each = self.spaces.iter().flat_map(|space| cidrd::Family::ALL.iter().map(move |&family| (space, family)));
        each.filter_map(|((name, space), family)| Some((name.clone(), family, space.conflicts_outside_pools(family)?)))
            .collect()
    }

    pub(super) fn spaces_named(&self, name: Option<&str>) -> impl Iterator<Item = (&String, &Space)> {
        let bound = name.map_or(Bound::Unbounded, Bound::Included);
        self.spaces.range::<str, _>((bound, bound))
    }
}

impl Snapshot {
    /// Notes that of a space's present allocations, only those of `owners` can pass the reader's filter.
    pub(super) fn narrow(&mut self, space: &str, owners: Vec<Owner>) {
        self.candidates.insert(space.to_owned(), owners);
    }

    #[cfg(test)]
    pub(super) fn narrowed_spaces(&self) -> Vec<&str> {
        self.candidates.keys().map(String::as_str).collect()
    }

    pub(super) fn get(&self, space: &str, owner: &str) -> Option<Arc<Allocation>> {
        self.spaces.get(space)?.get(owner)
    }

    /// Undoes the changes after `revision`, as far as they concern what passes `filter`.
    pub fn rewind(&mut self, revision: &Revision, filter: &Filter) -> Result<(), Refusal> {
        let mut seen = BTreeSet::new();
        for change in self.log.after(revision)?.filter_map(|event| event.allocation.as_ref()) {
            let Allocation { space, owner, .. } = &**change.subject();
            // The first change to an owner knows what it held at the revision.
            if filter.space.as_ref().is_none_or(|wanted| wanted == space) && seen.insert((space, owner)) {
                match change.before().filter(|before| filter.matches(before)) {
                    Some(before) => {
                        let (owner, _) = self.spaces.entry(space.clone()).or_default().insert(before);
                        self.candidates.get_mut(space).into_iter().for_each(|owners| owners.push(owner.clone()));
                    }
                    None => drop(self.spaces.get_mut(space).and_then(|allocations| allocations.remove(owner))),
                }
            }
        }
        Ok(())
    }

    /// The allocations after `start` that pass `filter`, by space and owner.
    pub fn matching<'a>(&'a self, filter: &'a Filter, start: &'a OwnerKey) -> impl Iterator<Item = Arc<Allocation>> {
        let prefix = filter.owner_prefix.as_deref().unwrap_or_default();
        let spaces = self.spaces.range::<String, _>(&start.0..);
        let candidates = spaces.flat_map(move |(space, allocations)| -> Box<dyn Iterator<Item = Arc<Allocation>>> {
            let resumes = *space == start.0 && start.1.as_str() >= prefix;
            let from = if resumes { Bound::Excluded(start.1.as_str()) } else { Bound::Included(prefix) };
            let rest = (from, Bound::Unbounded);
            match self.candidates.get(space) {
                Some(owners) => {
                    let left =
                        owners.iter().map(|owner| &**owner).filter(|owner| RangeBounds::<str>::contains(&rest, *owner));
                    Box::new(BTreeSet::from_iter(left).into_iter().filter_map(|owner| allocations.get(owner)))
                }
                None => Box::new(allocations.range(from, prefix)),
            }
        });
        candidates.filter(|allocation| filter.matches(allocation))
    }
}
