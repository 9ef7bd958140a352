//! One routing domain: its facts, what is derived from them, and the questions that they answer.

mod changes;
mod cooling_counts;
mod layout;
#[cfg(test)]
mod state;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    iter,
    time::{Duration, SystemTime},
};

use cidrd::{Allocation, Block, Cidr, Family, Pool, PoolKind, cidr_index::CidrIndex};

use self::changes::Undo;
pub use self::layout::Pools;
use super::{
    cooling::Cooling,
    packed::{Allocations, Owner},
    pool_state::PoolState,
    walk,
};

/// Owners by the time at which they expire. A clone is a snapshot too.
pub type Expiries = imbl::OrdSet<(SystemTime, Owner)>;

#[derive(Default)]
pub struct Space {
    pools: BTreeMap<String, PoolState>,
    allocations: Allocations,
    cooling: Cooling,
    /// By the smallest range around each block.
    cooling_counts: BTreeMap<Cidr, u64>,
    /// Every pool's ranges, with its name.
    ranges: CidrIndex<String>,
    /// The gateways that lie outside their pool, with its name.
    outside_gateways: CidrIndex<String>,
    /// The pools that may be chosen for a request that names none.
    auto_selected: BTreeSet<String>,
    /// Every allocation's blocks, with its owner.
    held: CidrIndex<Owner>,
    /// By pool, or `None` for the blocks in no pool.
    counts: HashMap<(Option<String>, Family), BlockCounts>,
    /// The owners that expire, soonest first. One that came due in a paused pool is left out until it is stored again.
    expiries: Expiries,
    /// Kept during a transaction.
    undo_log: Option<Vec<Undo>>,
}

#[derive(Debug, Clone, Copy, Default)]
struct BlockCounts {
    held: u64,
    conflicts: u64,
    expiring: u64,
}

impl Space {
    pub fn is_empty(&self) -> bool {
        self.pools.is_empty() && self.allocations.is_empty() && self.next_cooldown_end().is_none()
    }

    pub fn pool(&self, name: &str) -> Option<&PoolState> {
        self.pools.get(name)
    }

    pub fn pools(&self) -> impl Iterator<Item = &PoolState> {
        self.pools.values()
    }

    /// Those from this name on.
    pub fn pools_from(&self, name: &str) -> impl Iterator<Item = &PoolState> + use<'_> {
        self.pools.range(name.to_owned()..).map(|(_, state)| state)
    }

    /// By name.
    pub fn auto_selected(&self) -> impl Iterator<Item = &PoolState> {
        self.auto_selected.iter().filter_map(|name| self.pool(name))
    }

    pub fn ranges(&self) -> &CidrIndex<String> {
        &self.ranges
    }

    pub fn allocations(&self) -> &Allocations {
        &self.allocations
    }

    pub fn cooling(&self) -> &Cooling {
        &self.cooling
    }

    pub fn held(&self) -> &CidrIndex<Owner> {
        &self.held
    }

    pub fn next_cooldown_end(&self) -> Option<SystemTime> {
        self.cooling.first_to_end().map(|(end, _)| end)
    }

    pub fn next_expiry(&self) -> Option<SystemTime> {
        self.expiries.get_min().map(|&(time, _)| time)
    }

    pub fn expiries(&self) -> &Expiries {
        &self.expiries
    }

    /// The first pool, by name, that has `address` as a gateway outside its own ranges.
    pub fn pool_with_outside_gateway(&self, address: Cidr) -> Option<&String> {
        self.outside_gateways.containing(address).next().map(|(_, name)| name)
    }

    /// Whether one of its blocks is in a paused pool.
    pub fn is_paused(&self, allocation: &Allocation) -> bool {
        allocation.blocks.iter().filter_map(|block| self.pool(block.pool.as_ref()?)).any(|state| state.spec().paused)
    }

    /// The ranges that overlap `cidr`, each with its pool.
    pub fn ranges_overlapping(&self, cidr: Cidr) -> impl Iterator<Item = (Cidr, &PoolState)> {
        self.ranges.overlapping(cidr).filter_map(|(range, name)| Some((range, self.pool(name)?)))
    }

    /// The innermost pool that contains `cidr`, with its range.
    pub fn home_of(&self, cidr: Cidr) -> Option<(Cidr, &PoolState)> {
        let (range, name) = innermost(self.ranges.containing(cidr), |name| self.lineage(name).count())?;
        Some((range, self.pool(name)?))
    }

    /// For an address pool, the one whose ranges are the subnets: itself, or for a slice the one that it is cut from.
    pub fn subnet_of<'a>(&'a self, state: &'a PoolState) -> Option<&'a PoolState> {
        let lineage = iter::successors(Some(state), |state| self.pool(state.spec().parent.as_ref()?));
        lineage.take_while(|state| state.spec().kind == PoolKind::Addresses).last()
    }

    /// Whether it is an address pool, and no slice.
    pub fn is_subnet(&self, state: &PoolState) -> bool {
        self.subnet_of(state).is_some_and(|subnet| subnet.spec().name == state.spec().name)
    }

    /// A pool, its parent, and so on up.
    pub fn lineage(&self, name: &str) -> impl Iterator<Item = &PoolState> + use<'_> {
        iter::successors(self.pool(name), |state| self.pool(state.spec().parent.as_ref()?))
    }

    /// The ranges of a pool's children, each with the child.
    pub fn delegations<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (Cidr, &'a PoolState)> {
        let ranges = self.pool(name).into_iter().flat_map(|state| &state.spec().ranges);
        ranges.flat_map(move |&range| self.children_in(name, range))
    }

    /// The ranges of a pool's children that overlap `window`, each with the child.
    pub fn children_in<'a>(&'a self, name: &'a str, window: Cidr) -> impl Iterator<Item = (Cidr, &'a PoolState)> {
        self.ranges_overlapping(window).filter(move |(_, state)| state.spec().parent.as_deref() == Some(name))
    }

    /// The entries in a pool's range that are the pool's own, and no child's.
    fn own<'a, T: Ord>(&self, index: &'a CidrIndex<T>, name: &str, range: Cidr) -> Vec<(Cidr, &'a T)> {
        walk::skipping(index, range, |cidr| Some(self.home_of(cidr).filter(|(_, home)| home.spec().name != name)?.0))
    }

    fn counts_of(&self, name: &str) -> impl Iterator<Item = &BlockCounts> {
        Family::ALL.iter().filter_map(move |&family| self.counts.get(&(Some(name.to_owned()), family)))
    }

    /// How many blocks are held in a pool, not counting its children's.
    pub fn held_in(&self, name: &str) -> u64 {
        self.counts_of(name).map(|count| count.held).sum()
    }

    /// The owners that would expire, were this pool not paused.
    pub fn expiring_in(&self, name: &str) -> Vec<Owner> {
        let state = self.pool(name).filter(|_| self.counts_of(name).any(|count| count.expiring > 0));
        let ranges = state.into_iter().flat_map(|state| &state.spec().ranges);
        let owners = ranges.flat_map(|&range| self.own(&self.held, name, range)).map(|(_, owner)| owner);
        owners.filter(|owner| self.allocations.get(owner).is_some_and(|held| held.expiry.is_some())).cloned().collect()
    }

    pub fn conflicts_outside_pools(&self, family: Family) -> Option<u64> {
        self.counts.get(&(None, family)).map(|count| count.conflicts)
    }

    /// A pool with its usage.
    pub fn report(&self, state: &PoolState) -> Pool {
        let spec = state.spec();
        let mut pool = Pool::clone(&state.pool);
        pool.usage = state.room().collect();
        for usage in &mut pool.usage {
            let count = self.counts.get(&(Some(spec.name.clone()), usage.family)).copied().unwrap_or_default();
            (usage.held, usage.conflicts) = (count.held, count.conflicts);
            let ranges = spec.ranges.iter().filter(|range| range.family() == usage.family);
            usage.cooling = ranges.map(|&range| self.cooling_in(&spec.name, range)).sum();
        }
        pool
    }

    /// Fills in what follows from a block's surroundings.
    pub fn describe(&self, owner: &str, block: &mut Block) {
        let home = self.home_of(block.cidr).map(|(_, state)| state);
        let pool = home.map(|state| &state.spec().name);
        if pool != block.pool.as_ref() {
            let former = block.former_pool.take().or(block.pool.take());
            block.former_pool = former.filter(|former| Some(former) != pool);
            block.pool = pool.cloned();
        }
        let subnet = home.and_then(|state| self.subnet_of(state));
        block.subnet = subnet.and_then(|state| state.spec().ranges.iter().copied().find(|it| it.contains(block.cidr)));
        block.gateway = subnet.zip(block.subnet).and_then(|(state, range)| state.gateway_of(range));
        block.conflict = self.held.overlapping(block.cidr).any(|(_, holder)| **holder != *owner);
    }

    fn cooldown_of(&self, cidr: Cidr) -> Duration {
        self.home_of(cidr).map_or(Duration::ZERO, |(_, state)| state.spec().cooldown)
    }

    fn obstacles_in(&self, window: Cidr) -> Vec<Cidr> {
        [walk::cover(&self.held, window), walk::cover(self.cooling.index(), window)].concat()
    }
}

/// Of the ranges around one block, the smallest. A child can have the very range of its parent, so depth breaks a tie.
pub fn innermost<'a>(
    around: impl Iterator<Item = (Cidr, &'a String)>,
    depth: impl Fn(&str) -> usize,
) -> Option<(Cidr, &'a String)> {
    around.max_by(|a, b| a.0.prefix_length().cmp(&b.0.prefix_length()).then_with(|| depth(a.1).cmp(&depth(b.1))))
}
