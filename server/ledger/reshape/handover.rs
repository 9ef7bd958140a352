//! When addresses may change pools, and which held blocks go with them.
//!
//! Held blocks are safe wherever they are. What keeps other addresses from being granted is checked in `safeguards`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cidrd::{Allocation, Cidr, PoolKind, PoolSpec};

use super::draft::Draft;
use crate::ledger::{Refusal, limits, pool_rules::covers, pool_state::PoolState, walk};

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
            if self.is_strict {
                self.check_cooldowns(window)?;
            }
            for (block, holder) in blocks {
                if self.check_block(block, holder)? {
                    moved.extend(self.space.allocations().get(holder).map(|held| (holder, held)));
                    limits::at_most("ranges", moved.len(), limits::MOVED, "allocations that change pools")?;
                }
            }
        }
        for spec in self.edits.values().filter_map(|edit| edit.spec.as_ref()) {
            self.check_blocks_around(spec).map_err(|refusal| self.refuse(&spec.name, refusal))?;
        }
        Ok(moved.into_values().collect())
    }

    pub(super) fn home_before(&self, cidr: Cidr) -> Option<&PoolSpec> {
        self.space.home_of(cidr).map(|(_, state)| state.spec())
    }

    pub(super) fn gains(&self, pool: &PoolSpec, cidr: Cidr) -> bool {
        self.before(&pool.name).is_none_or(|before| !covers(before, cidr))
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
            Some((_, to)) if stays || self.gains(to, block) || consent.dissolves => {
                self.check_subnet(block, state, to).map(|()| true).map_err(|refusal| self.refuse(&to.name, refusal))
            }
            _ if consent.strands => Ok(true),
            _ if after.is_some() => Err(self.refuse(from, Refusal::RangeInUse { range, block, holder })),
            _ => Err(self.refuse(from, Refusal::PoolInUse { pool: from.clone(), held: self.space.held_in(from) })),
        }
    }

    /// A host that changes pools must still have a mask, and a gateway if it had one.
    fn check_subnet(&self, block: Cidr, from: &PoolState, to: &PoolSpec) -> Result<(), Refusal> {
        let Some(before) = self.space.subnet_of(from) else { return Ok(()) };
        let range = before.spec().ranges.iter().find(|range| range.contains(block));
        let gateway = range.and_then(|&range| before.gateway_of(range));
        let after = self.lineage(&to.name).take_while(|spec| spec.kind == PoolKind::Addresses).last();
        let has_gateway = |spec: &PoolSpec| spec.gateways.iter().any(|&it| Cidr::from(it).family() == block.family());
        let problem = match (after, gateway) {
            (None, _) => format!("would take the host {block} out of its subnet; give it the kind addresses"),
            (Some(after), Some(gateway)) if !has_gateway(after) => {
                format!("would leave the host {block} without its gateway {gateway}; give it that gateway")
            }
            _ => return Ok(()),
        };
        Err(Refusal::PoolMismatch { pool: to.name.clone(), problem })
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

pub(super) fn name_of(spec: Option<&PoolSpec>) -> Option<&String> {
    spec.map(|spec| &spec.name)
}
