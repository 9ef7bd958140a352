//! The pools of a space as they would be after some edits. The space itself is not changed.

use std::{collections::BTreeMap, iter};

use cidrd::{Cidr, PoolSpec, cidr_index::CidrIndex};

use crate::ledger::{
    Refusal, limits,
    pool_rules::{self, ranges_of},
    pool_state::PoolState,
    space::{Space, innermost},
    walk,
};

/// What may become of the blocks in the addresses that a pool gains or gives up.
#[derive(Debug, Clone, Copy, Default)]
pub struct Consent {
    /// It takes in its parent's blocks, and its siblings.
    pub absorbs: bool,
    /// Its blocks may fall to the pool around it, or to none.
    pub strands: bool,
    /// Its blocks fall to the pool around it.
    pub dissolves: bool,
}

pub struct Edit {
    /// `None` deletes the pool.
    pub spec: Option<PoolSpec>,
    pub consent: Consent,
}

pub struct Draft<'a> {
    pub space_name: &'a str,
    /// As it is.
    pub space: &'a Space,
    pub edits: BTreeMap<String, Edit>,
    /// Whether addresses that a pool gives up keep their pause, drain and cooldown. A plain update or delete says
    /// outright that they are to go back, and ends all three.
    pub is_strict: bool,
    /// Those of the edited pools.
    ranges: CidrIndex<String>,
}

impl<'a> Draft<'a> {
    pub fn new(space_name: &'a str, space: &'a Space) -> Self {
        Self { space_name, space, edits: BTreeMap::new(), is_strict: false, ranges: CidrIndex::default() }
    }

    /// Creates or replaces a pool, if its settings are valid in themselves.
    pub fn put(&mut self, mut spec: PoolSpec, consent: Consent) -> Result<(), Refusal> {
        pool_rules::validate(&mut spec).map_err(|refusal| self.refuse(&spec.name, refusal))?;
        self.set(spec.name.clone(), Edit { spec: Some(spec), consent });
        Ok(())
    }

    /// Changes a pool that the request does not name, or changes one further.
    pub fn amend(&mut self, name: &str, change: impl FnOnce(&mut PoolSpec)) -> Result<(), Refusal> {
        let Some(mut spec) = self.after(name).cloned() else { return Ok(()) };
        change(&mut spec);
        self.put(spec, self.consent(name))
    }

    pub fn remove(&mut self, name: &str, consent: Consent) {
        self.set(name.to_owned(), Edit { spec: None, consent });
    }

    fn set(&mut self, name: String, edit: Edit) {
        let replaced = self.edits.remove(&name).and_then(|edit| edit.spec);
        ranges_of(replaced.as_ref()).iter().for_each(|&range| self.ranges.remove(range, name.clone()));
        ranges_of(edit.spec.as_ref()).iter().for_each(|&range| self.ranges.insert(range, name.clone()));
        self.edits.insert(name, edit);
    }

    pub fn before(&self, name: &str) -> Option<&'a PoolSpec> {
        self.space.pool(name).map(PoolState::spec)
    }

    pub fn after(&self, name: &str) -> Option<&PoolSpec> {
        self.edits.get(name).map_or_else(|| self.before(name), |edit| edit.spec.as_ref())
    }

    pub fn consent(&self, name: &str) -> Consent {
        self.edits.get(name).map(|edit| edit.consent).unwrap_or_default()
    }

    /// Whether it is new, or has another parent.
    pub fn is_placed_anew(&self, spec: &PoolSpec) -> bool {
        self.before(&spec.name).is_none_or(|before| before.parent != spec.parent)
    }

    /// Where an edit can change which pools overlap, and which of them a block is in.
    pub fn windows(&self, name: &str) -> Vec<Cidr> {
        let (before, after) = (self.before(name), self.after(name));
        let mut windows = walk::differences(ranges_of(before), ranges_of(after));
        if before.zip(after).is_some_and(|(before, after)| before.parent != after.parent) {
            windows.extend(ranges_of(after));
        }
        windows
    }

    /// A pool, its parent, and so on up. It ends one past the deepest that is allowed, since parents may form a circle.
    pub fn lineage(&self, name: &str) -> impl Iterator<Item = &PoolSpec> + use<'_, 'a> {
        iter::successors(self.after(name), |spec| self.after(spec.parent.as_ref()?)).take(limits::DEPTH + 1)
    }

    /// The ranges that overlap `cidr`, each with its pool.
    pub fn overlapping(&self, cidr: Cidr) -> impl Iterator<Item = (Cidr, &PoolSpec)> {
        let kept = self.space.ranges().overlapping(cidr).filter(|(_, name)| !self.edits.contains_key(*name));
        kept.chain(self.ranges.overlapping(cidr)).filter_map(|(range, name)| Some((range, self.after(name)?)))
    }

    /// The innermost pool that contains `cidr`, with its range.
    pub fn home_of(&self, cidr: Cidr) -> Option<(Cidr, &PoolSpec)> {
        let kept = self.space.ranges().containing(cidr).filter(|(_, name)| !self.edits.contains_key(*name));
        let (range, name) = innermost(kept.chain(self.ranges.containing(cidr)), |name| self.lineage(name).count())?;
        Some((range, self.after(name)?))
    }

    /// Says which pool a refusal is about.
    pub fn refuse(&self, pool: &str, refusal: Refusal) -> Refusal {
        refusal.in_pool(self.space_name, pool)
    }
}
