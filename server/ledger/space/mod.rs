//! One routing domain: its facts, what is derived from them, and the questions that they answer.

mod changes;
#[cfg(test)]
mod state;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    iter,
    sync::Arc,
    time::{Duration, SystemTime},
};

use cidrd::{Allocation, Block, Cidr, Family, Pool, PoolKind, cidr_index::CidrIndex};

use self::changes::Undo;
use super::{cooling::Cooling, pool_state::PoolState};

/// By owner. A clone is a snapshot, and costs nothing until one side changes.
pub type Allocations = imbl::OrdMap<Arc<str>, Arc<Allocation>>;

#[derive(Default)]
pub struct Space {
    pools: BTreeMap<String, PoolState>,
    allocations: Allocations,
    cooling: Cooling,
    /// Every pool's ranges, with its name.
    ranges: CidrIndex<String>,
    /// Every allocation's blocks, with its owner.
    held: CidrIndex<Arc<str>>,
    /// By pool, or `None` for the blocks in no pool.
    counts: HashMap<(Option<String>, Family), BlockCounts>,
    /// The owners that expire, soonest first. One that came due in a paused pool is left out until it is stored again.
    expiries: BTreeSet<(SystemTime, Arc<str>)>,
    /// Kept during a transaction.
    undo_log: Option<Vec<Undo>>,
}

#[derive(Debug, Clone, Copy, Default)]
struct BlockCounts {
    held: u64,
    conflicts: u64,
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

    pub fn allocations(&self) -> &Allocations {
        &self.allocations
    }

    pub fn cooling(&self) -> &Cooling {
        &self.cooling
    }

    pub fn held(&self) -> &CidrIndex<Arc<str>> {
        &self.held
    }

    pub fn next_cooldown_end(&self) -> Option<SystemTime> {
        self.cooling.first_to_end().map(|(end, _)| end)
    }

    pub fn next_expiry(&self) -> Option<SystemTime> {
        self.expiries.first().map(|&(time, _)| time)
    }

    pub fn expiring_before(&self, time: SystemTime) -> usize {
        let due = self.expiries.range(..(time, "".into())).filter_map(|(_, owner)| self.allocations.get(owner));
        due.filter(|held| !self.is_paused(held)).count()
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
        let around = self.ranges.containing(cidr).filter_map(|(range, name)| Some((range, self.pool(name)?)));
        around.max_by_key(|(_, state)| self.lineage(&state.spec().name).count())
    }

    /// A pool, its parent, and so on up.
    pub fn lineage(&self, name: &str) -> impl Iterator<Item = &PoolState> + use<'_> {
        iter::successors(self.pool(name), |state| self.pool(state.spec().parent.as_ref()?))
    }

    /// The ranges of a pool's children, each with the child.
    pub fn delegations<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (Cidr, &'a PoolState)> {
        let ranges = self.pool(name).into_iter().flat_map(|state| &state.spec().ranges);
        let inside = ranges.flat_map(|&range| self.ranges_overlapping(range));
        inside.filter(move |(_, state)| state.spec().parent.as_deref() == Some(name))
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
            let cooling = ranges.flat_map(|&range| self.cooling.overlapping(range));
            let is_ours = |cidr| self.home_of(cidr).is_some_and(|(_, home)| home.spec().name == spec.name);
            usage.cooling = cooling.filter(|(block, _)| is_ours(block.cidr)).count() as u64;
        }
        pool
    }

    /// Fills in what follows from a block's surroundings.
    pub fn describe(&self, owner: &str, block: &mut Block) {
        let home = self.home_of(block.cidr).map(|(range, state)| (range, state.spec()));
        let pool = home.map(|(_, spec)| &spec.name);
        if pool != block.pool.as_ref() {
            let former = block.former_pool.take().or(block.pool.take());
            block.former_pool = former.filter(|former| Some(former) != pool);
            block.pool = pool.cloned();
        }
        let subnet = home.filter(|(_, spec)| spec.kind == PoolKind::Addresses);
        block.subnet = subnet.map(|(range, _)| range);
        block.gateway = subnet.and_then(|(range, _)| self.pool(pool?)?.gateway_of(range));
        block.conflict = self.held.overlapping(block.cidr).any(|(_, holder)| **holder != *owner);
    }

    fn cooldown_of(&self, cidr: Cidr) -> Duration {
        self.home_of(cidr).map_or(Duration::ZERO, |(_, state)| state.spec().cooldown)
    }

    fn obstacles_in(&self, window: Cidr) -> Vec<Cidr> {
        let held = self.held.overlapping(window).map(|(cidr, _)| cidr);
        held.chain(self.cooling.overlapping(window).map(|(block, _)| block.cidr)).collect()
    }
}
