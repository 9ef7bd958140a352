//! Pools form a tree: each lies within its parent, and overlaps no pool but its ancestors and descendants.

use std::collections::HashMap;

use cidrd::{PoolKind, PoolSpec};

use super::draft::Draft;
use crate::ledger::{Refusal, limits, pool_rules::covers};

impl Draft<'_> {
    pub fn check_nesting(&self) -> Result<(), Refusal> {
        // A missing parent first, since its children would otherwise be refused for overlapping its other relatives.
        let specs = || self.edits.values().filter_map(|edit| edit.spec.as_ref());
        specs().try_for_each(|spec| self.check_parent(spec).map_err(|refusal| self.refuse(&spec.name, refusal)))?;
        self.edits.keys().try_for_each(|name| self.check_children(name).map_err(|it| self.refuse(name, it)))?;
        specs().try_for_each(|spec| self.check_overlaps(spec).map_err(|refusal| self.refuse(&spec.name, refusal)))
    }

    fn check_parent(&self, spec: &PoolSpec) -> Result<(), Refusal> {
        let not_found = |pool: &String| Refusal::PoolNotFound { space: spec.space.clone(), pool: pool.clone() };
        let is_new_and_own_parent = |parent: &String| *parent == spec.name && self.before(parent).is_none();
        let find = |name: &String| self.after(name).filter(|_| !is_new_and_own_parent(name));
        let parent = spec.parent.as_ref().map(|name| find(name).ok_or_else(|| not_found(name))).transpose()?;
        if self.lineage(&spec.name).skip(1).any(|ancestor| ancestor.name == spec.name) {
            return Err(Refusal::invalid("parent", "is the pool itself, or a pool below it"));
        }
        limits::at_most("parent", self.lineage(&spec.name).count(), limits::DEPTH, "levels")?;
        self.check_slice(spec, parent)?;
        let Some(parent) = parent else { return Ok(()) };
        match spec.ranges.iter().find(|&&range| !covers(parent, range)) {
            Some(range) => Err(Refusal::invalid(
                "ranges",
                format!("{range} is not within a range of the parent {:?}", parent.name),
            )),
            None => Ok(()),
        }
    }

    /// The child of an address pool is a slice of its subnet.
    fn check_slice(&self, spec: &PoolSpec, parent: Option<&PoolSpec>) -> Result<(), Refusal> {
        let is_subnet = |parent: &&PoolSpec| parent.kind == PoolKind::Addresses;
        let subnet = parent.filter(is_subnet);
        if let Some(subnet) = subnet.filter(|_| spec.kind != PoolKind::Addresses) {
            let problem = "grants single addresses, so nothing can be carved from it but a slice of kind addresses";
            return Err(Refusal::PoolMismatch { pool: subnet.name.clone(), problem: problem.into() });
        }
        let was_slice =
            |before: &PoolSpec| before.parent.iter().filter_map(|it| self.before(it)).any(|it| is_subnet(&it));
        if self.before(&spec.name).is_some_and(|before| was_slice(before) != subnet.is_some()) {
            let change = if subnet.is_some() { "become" } else { "stop being" };
            let problem = format!("it would {change} a slice of a subnet, which changes its hosts' mask and gateway");
            return Err(Refusal::invalid("parent", problem));
        }
        match spec.gateways.first().filter(|_| subnet.is_some()) {
            Some(gateway) => {
                Err(Refusal::invalid("gateways", format!("a slice has its subnet's gateway; leave {gateway} out")))
            }
            None => Ok(()),
        }
    }

    fn check_children(&self, name: &str) -> Result<(), Refusal> {
        if self.before(name).is_none() {
            return Ok(());
        }
        let after = self.after(name);
        let mut near = self.windows(name).into_iter().flat_map(|window| self.overlapping(window));
        let orphan = near.find(|&(range, child)| {
            child.parent.as_deref() == Some(name) && after.is_none_or(|after| !covers(after, range))
        });
        match orphan {
            Some((range, child)) => {
                Err(Refusal::PoolHasChildren { pool: name.to_owned(), child: child.name.clone(), range })
            }
            None => Ok(()),
        }
    }

    fn check_overlaps(&self, spec: &PoolSpec) -> Result<(), Refusal> {
        let ancestors = Vec::from_iter(self.lineage(&spec.name).map(|spec| &spec.name));
        // The levels of the pools that are known to be below it, so that thousands need not each climb to the top.
        let mut levels = HashMap::from([(&spec.name, ancestors.len())]);
        for window in self.windows(&spec.name) {
            let Some(&range) = spec.ranges.iter().find(|range| range.contains(window)) else { continue };
            for (other_range, other) in self.overlapping(window).filter(|(_, other)| !ancestors.contains(&&other.name))
            {
                // That pool is new or moved, so its own check finds this overlap.
                if !other_range.contains(range) && self.is_placed_anew(other) {
                    continue;
                }
                let level = match other.parent.as_ref().and_then(|parent| levels.get(parent)) {
                    Some(above) => above + 1,
                    None if self.lineage(&other.name).any(|it| it.name == spec.name) => {
                        self.lineage(&other.name).count()
                    }
                    None => return Err(Refusal::PoolOverlap { range, other_range, pool: other.name.clone() }),
                };
                limits::at_most("parent", level, limits::DEPTH, "levels")?;
                levels.insert(&other.name, level);
            }
        }
        Ok(())
    }
}
