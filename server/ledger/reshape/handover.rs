//! When addresses may change pools, and which held blocks go with them.
//!
//! Held blocks are safe wherever they are. What must not get lost is what keeps other addresses from being granted:
//! a pause, a drain or a cooldown.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cidrd::{Allocation, Cidr, PoolSpec};

use super::draft::Draft;
use crate::ledger::{
    Refusal, choose, limits,
    pool_rules::{covers, draining_ranges},
    walk,
};

impl Draft<'_> {
    /// Returns the allocations that have a block which changes pools. The pools must nest.
    pub fn check_handovers(&self) -> Result<Vec<Arc<Allocation>>, Refusal> {
        let (held, mut moved) = (self.space.held(), BTreeMap::new());
        for window in BTreeSet::from_iter(self.edits.keys().flat_map(|name| self.windows(name))) {
            let (from, to) = (self.home_before(window), self.home_of(window));
            let mut blocks = Vec::from_iter(held.containing(window));
            if name_of(from) != name_of(to.map(|(_, spec)| spec)) {
                if let Some((from, (range, to))) = from.zip(to) {
                    self.check_addresses(window, range, from, to)?;
                }
                // A range further in either keeps its blocks, or has a window of its own.
                let inner = |block| Some(self.home_of(block)?.0).filter(|range| !range.contains(window));
                blocks.extend(walk::skipping(held, window, inner));
            }
            for (block, holder) in blocks {
                if self.check_block(block, holder)? {
                    moved.extend(self.space.allocations().get(holder).map(|held| (holder, held.clone())));
                    limits::at_most("ranges", moved.len(), limits::MOVED, "allocations that change pools")?;
                }
            }
        }
        for spec in self.edits.values().filter_map(|edit| edit.spec.as_ref()) {
            self.check_blocks_around(spec).map_err(|refusal| self.refuse(&spec.name, refusal))?;
        }
        Ok(moved.into_values().collect())
    }

    fn home_before(&self, cidr: Cidr) -> Option<&PoolSpec> {
        self.space.home_of(cidr).map(|(_, state)| state.spec())
    }

    fn gains(&self, pool: &PoolSpec, cidr: Cidr) -> bool {
        self.before(&pool.name).is_none_or(|before| !covers(before, cidr))
    }

    /// The addresses in `window`, which is in `range` of `to`, were those of `from`.
    fn check_addresses(&self, window: Cidr, range: Cidr, from: &PoolSpec, to: &PoolSpec) -> Result<(), Refusal> {
        let from = self.after(&from.name).unwrap_or(from);
        let is_carved = self.after(&from.name).is_some_and(|from| covers(from, window));
        let dissolves = self.consent(&from.name).dissolves;
        if !is_carved && !dissolves && !self.gains(to, window) {
            return Ok(());
        }
        let refuse = |refusal| self.refuse(if dissolves { &from.name } else { &to.name }, refusal);
        // Carving is a grant. With consent, or for a range that moves, it is enough that nothing opens.
        let is_grant = is_carved && !self.consent(&to.name).absorbs;
        let drain = |spec| draining_ranges(spec).iter().find(|range| range.overlaps(window));
        if is_grant || (is_carved && drain(from).is_some() && drain(to).is_none()) {
            choose::check_open(from, window.family()).map_err(refuse)?;
            if let Some(draining) = drain(from) {
                let why = format!("is in the draining range {draining}");
                return Err(refuse(Refusal::BlockUnavailable { cidr: range, why }));
            }
        }
        if from.paused && !to.paused {
            return Err(refuse(Refusal::PoolPaused { pool: from.name.clone() }));
        }
        for (cooling, end) in self.space.cooling().overlapping(window) {
            let home = self.home_of(cooling.cidr).map(|(_, home)| home);
            let is_taken = name_of(home) == Some(&to.name);
            if is_grant && (is_taken || cooling.cidr.contains(window)) {
                let why = format!("overlaps {}, which is cooling down", cooling.cidr);
                return Err(refuse(Refusal::BlockUnavailable { cidr: range, why }));
            }
            if is_taken && cooling.since + to.cooldown < *end {
                let problem = format!(
                    "would free {} before its cooldown ends at {}; wait, or give it as long a cooldown",
                    cooling.cidr,
                    humantime::format_rfc3339_seconds(*end)
                );
                return Err(refuse(Refusal::PoolMismatch { pool: to.name.clone(), problem }));
            }
        }
        Ok(())
    }

    /// Whether a held block changes pools.
    fn check_block(&self, block: Cidr, holder: &str) -> Result<bool, Refusal> {
        let (before, to) = (self.space.home_of(block), self.home_of(block));
        if name_of(before.map(|(_, state)| state.spec())) == name_of(to.map(|(_, spec)| spec)) {
            return Ok(false);
        }
        let Some((range, state)) = before else { return Ok(true) };
        let (from, consent) = (&state.spec().name, self.consent(&state.spec().name));
        let (after, holder) = (self.after(from), holder.to_owned());
        let stays = after.is_some_and(|from| covers(from, block));
        match to {
            Some((cidr, to)) if stays && !self.consent(&to.name).absorbs => {
                Err(self.refuse(&to.name, Refusal::BlockNotAbsorbed { cidr, block, holder }))
            }
            Some((_, to)) if stays || self.gains(to, block) || consent.dissolves => Ok(true),
            _ if consent.strands => Ok(true),
            _ if after.is_some() => Err(self.refuse(from, Refusal::RangeInUse { range, block, holder })),
            _ => Err(self.refuse(from, Refusal::PoolInUse { pool: from.clone(), held: self.space.held_in(from) })),
        }
    }

    /// A block that is larger than a new range cannot be taken in. Only a pool at the top may leave it outside.
    fn check_blocks_around(&self, spec: &PoolSpec) -> Result<(), Refusal> {
        if spec.parent.is_none() && !self.consent(&spec.name).absorbs {
            return Ok(());
        }
        for &range in spec.ranges.iter().filter(|&&range| self.gains(spec, range)) {
            if let Some((block, holder)) = self.space.held().containing(range).next().filter(|it| it.0 != range) {
                return Err(Refusal::BlockPartlyInside { range, block, holder: holder.to_string() });
            }
        }
        Ok(())
    }
}

fn name_of(spec: Option<&PoolSpec>) -> Option<&String> {
    spec.map(|spec| &spec.name)
}
