//! Keeps each pool's free space in step with the settings of the pools, by laying it out anew only where they changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    sync::Arc,
};

use cidrd::{Cidr, Pool, PoolSpec, Span};

use super::Space;
use crate::ledger::{
    free_space::FreeSpace,
    pool_rules::{covers, draining_ranges, ranges_of},
    pool_state::{PoolState, clipped},
    walk,
};

/// Pools by name. `None` stands for one that does not exist.
pub type Pools = BTreeMap<String, Option<Arc<Pool>>>;

impl Space {
    /// Replaces pools all at once, and returns them as they were.
    pub(super) fn replace_pools(&mut self, mut pools: Pools) -> Pools {
        pools.iter_mut().for_each(|(name, pool)| *pool = self.swap_pool(name, pool.take()));
        for (name, mut windows) in self.outdated_by(&pools) {
            windows.sort();
            windows.dedup_by(|next, kept| kept.contains(*next));
            self.lay_out(&name, &windows);
        }
        pools
    }

    /// The one place that changes `pools`, so that the indexes follow.
    pub(super) fn swap_pool(&mut self, name: &str, after: Option<Arc<Pool>>) -> Option<Arc<Pool>> {
        let before = self.pool(name).map(|state| state.pool.clone());
        let specs = [&before, &after].map(|pool| pool.as_ref().map(|pool| &pool.spec));
        let [old, new] = specs.map(|spec| BTreeSet::from_iter(ranges_of(spec)));
        // The new ones first, so that a range which grows passes over the cooling blocks that it had.
        new.difference(&old).for_each(|&&range| self.add_range(range, name));
        old.difference(&new).for_each(|&&range| self.remove_range(range, name));
        let [old, new] = specs.map(|spec| spec.map(outside_gateways).unwrap_or_default());
        old.into_iter().for_each(|gateway| self.outside_gateways.remove(gateway, name.to_owned()));
        new.into_iter().for_each(|gateway| self.outside_gateways.insert(gateway, name.to_owned()));
        self.auto_selected.remove(name);
        let Some(pool) = after else {
            self.pools.remove(name);
            return before;
        };
        self.auto_selected.extend(pool.spec.auto_select.then(|| name.to_owned()));
        self.pools.entry(name.to_owned()).or_default().set_pool(pool);
        before
    }

    /// Where each pool's layers may be wrong, now that these pools have been replaced.
    fn outdated_by(&self, before: &Pools) -> BTreeMap<String, Vec<Cidr>> {
        let mut outdated = BTreeMap::<String, Vec<Cidr>>::new();
        let mut mark = |pool: Option<&String>, windows: &[Cidr]| {
            pool.into_iter().for_each(|pool| outdated.entry(pool.clone()).or_default().extend(windows));
        };
        let spec_now = |name: &str| self.pool(name).map(PoolState::spec);
        let spec_then = |name: &str| before.get(name).map_or(spec_now(name), |pool| Some(&pool.as_ref()?.spec));
        for name in before.keys() {
            let (then, now) = (spec_then(name), spec_now(name));
            let windows = walk::differences(ranges_of(then), ranges_of(now));
            mark(Some(name), &windows);
            let [old_parent, new_parent] = [then, now].map(|spec| spec?.parent.as_ref());
            if old_parent == new_parent {
                mark(new_parent, &windows);
            } else {
                mark(old_parent, ranges_of(then));
                mark(new_parent, ranges_of(now));
            }

            let Some((then, now)) = then.zip(now) else { continue };
            mark(Some(name), &walk::differences(draining_ranges(then), draining_ranges(now)));
            let old_ancestors = Vec::from_iter(ancestors(then, spec_then));
            let new_ancestors = Vec::from_iter(ancestors(now, spec_now));
            let is_in = |specs: &[&PoolSpec], name: &str| specs.iter().any(|spec| spec.name == name);
            let left = old_ancestors.iter().filter(|spec| !is_in(&new_ancestors, &spec.name));
            let joined = new_ancestors.iter().filter(|spec| !is_in(&old_ancestors, &spec.name));
            let inherited = left
                .chain(joined)
                .flat_map(|spec| exclusions(spec).union(&reserved(spec)).copied().collect::<Vec<_>>());
            let inherited = inherited.flat_map(|span| now.ranges.iter().filter_map(move |&range| clipped(span, range)));
            // Each by itself, since a slice's own edges are not reserved, and would hide an exclusion of one.
            let own = [&exclusions(then) ^ &exclusions(now), &reserved(then) ^ &reserved(now)];
            for window in own.into_iter().flatten().chain(inherited).flat_map(Span::cidrs) {
                for (_, pool) in self.ranges.overlapping(window).filter(|(_, pool)| !is_in(&new_ancestors, pool)) {
                    mark(Some(pool), &[window]);
                }
            }
        }
        outdated
    }

    /// Works out anew what a pool has in each window.
    pub(super) fn lay_out(&mut self, name: &str, windows: &[Cidr]) {
        for &window in windows {
            let Some(parts) = self.pool(name).map(|state| self.layers_in(state, window)) else { return };
            self.pools.get_mut(name).into_iter().zip([parts]).for_each(|(it, parts)| it.replace_layers(window, parts));
        }
        self.pools.get_mut(name).into_iter().for_each(PoolState::finish_layout);
    }

    fn layers_in(&self, state: &PoolState, window: Cidr) -> [FreeSpace; 4] {
        let spec = state.spec();
        let overlapping = spec.ranges.iter().filter(|range| range.overlaps(window));
        let pieces = Vec::from_iter(overlapping.map(|&range| if range.contains(window) { window } else { range }));
        let mut usable = FreeSpace::of(pieces.iter().copied());
        for &piece in &pieces {
            let exclusions = self.lineage(&spec.name).flat_map(|state| state.exclusions_in(piece));
            let reserved = self.subnet_of(state).into_iter().flat_map(|subnet| subnet.reserved_in(piece));
            exclusions.flat_map(Span::cidrs).chain(reserved.map(Cidr::from)).for_each(|block| usable.remove(block));
        }
        let mut undelegated = usable.clone();
        for &piece in &pieces {
            self.children_in(&spec.name, piece).for_each(|(range, _)| undelegated.remove(range));
        }
        let mut grantable = undelegated.clone();
        draining_ranges(spec).iter().filter(|range| range.overlaps(window)).for_each(|&range| grantable.remove(range));
        let mut free = grantable.clone();
        grantable.holes().flat_map(|hole| self.obstacles_in(hole)).for_each(|obstacle| free.remove(obstacle));
        [usable, undelegated, grantable, free]
    }
}

fn ancestors<'a>(
    spec: &PoolSpec,
    find: impl Fn(&str) -> Option<&'a PoolSpec> + Copy,
) -> impl Iterator<Item = &'a PoolSpec> {
    iter::successors(spec.parent.as_deref().and_then(find), move |spec| find(spec.parent.as_ref()?))
}

fn outside_gateways(spec: &PoolSpec) -> Vec<Cidr> {
    spec.gateways.iter().map(|&gateway| Cidr::from(gateway)).filter(|&gateway| !covers(spec, gateway)).collect()
}

fn exclusions(spec: &PoolSpec) -> BTreeSet<Span> {
    spec.exclusions.iter().copied().collect()
}

fn reserved(spec: &PoolSpec) -> BTreeSet<Span> {
    spec.reserved_addresses().map(|address| Cidr::from(address).into()).collect()
}
