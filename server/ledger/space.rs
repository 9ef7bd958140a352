//! One routing domain: its facts, and the upkeep of everything derived from them.
//!
//! Nothing here refuses anything. The rules are checked before a space is changed.

use std::{
    collections::{BTreeMap, HashMap},
    iter,
    sync::Arc,
    time::{Duration, SystemTime},
};

use cidrd::{Allocation, Block, Cidr, Family, Pool, PoolField, PoolKind, Span, cidr_index::CidrIndex};

use super::{CoolingBlock, Cursor, Write, cooling::Cooling, pool_state::PoolState};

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
}

#[derive(Debug, Clone, Copy, Default)]
struct BlockCounts {
    held: u64,
    conflicts: u64,
}

/// Queries.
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

/// Loading: index every fact, then derive once.
impl Space {
    pub fn index_pool(&mut self, pool: Arc<Pool>) {
        pool.spec.ranges.iter().for_each(|&range| self.ranges.insert(range, pool.spec.name.clone()));
        self.pools.insert(pool.spec.name.clone(), PoolState::new(pool));
    }

    /// Pools come first.
    pub fn index_allocation(&mut self, mut allocation: Allocation) {
        allocation.blocks.iter_mut().for_each(|block| self.describe(&allocation.owner, block));
        let owner: Arc<str> = allocation.owner.as_str().into();
        let allocation = Arc::new(allocation);
        allocation.cidrs().for_each(|cidr| self.held.insert(cidr, owner.clone()));
        self.store(owner, Some(allocation.clone()));
        allocation.blocks.iter().filter(|block| block.conflict).for_each(|block| self.redescribe(block.cidr));
    }

    /// Pools come first.
    pub fn index_cooling(&mut self, block: CoolingBlock) {
        let cooldown = self.cooldown_of(block.cidr);
        self.cooling.insert(block, cooldown);
    }

    pub fn derive_everything(&mut self) {
        self.pools.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.derive_free_space(name));
    }
}

/// Changes.
impl Space {
    /// Replaces an owner's allocation, whose blocks have been described. Returns the changes to cooling.
    pub fn set_allocation(&mut self, owner: &str, after: Option<Arc<Allocation>>, now: SystemTime) -> Vec<Write> {
        let key = self.allocations.get_key_value(owner).map_or_else(|| owner.into(), |(key, _)| key.clone());
        let before = self.store(key.clone(), after.clone());
        let missing_from = |other: &Option<Arc<Allocation>>, block: &Block| {
            other.as_ref().is_none_or(|other| other.cidrs().all(|cidr| cidr != block.cidr))
        };
        let mut writes = Vec::new();
        if let Some(allocation) = &before {
            for block in allocation.blocks.iter().filter(|block| missing_from(&after, block)) {
                self.held.remove(block.cidr, key.clone());
                if !self.cooldown_of(block.cidr).is_zero() {
                    let (space, owner) = (allocation.space.clone(), owner.to_owned());
                    let cooling = CoolingBlock { space, cidr: block.cidr, owner, since: now };
                    self.index_cooling(cooling.clone());
                    writes.push(Write::Cooling(cooling));
                }
                self.refresh(block.cidr);
            }
        }
        for block in after.iter().flat_map(|after| &after.blocks).filter(|block| missing_from(&before, block)) {
            self.held.insert(block.cidr, key.clone());
            writes
                .extend(self.cooling.remove(block.cidr).map(|was| Write::Cooled { space: was.space, cidr: was.cidr }));
            for (_, name) in self.ranges.overlapping(block.cidr) {
                self.pools.get_mut(name).into_iter().for_each(|state| state.free.remove(block.cidr));
            }
        }
        let blocks = before.iter().chain(&after).flat_map(|allocation| &allocation.blocks);
        blocks.filter(|block| block.conflict).for_each(|block| self.redescribe(block.cidr));
        writes
    }

    /// Replaces a pool. Putting the old one back undoes it, unless it was removed.
    pub fn set_pool(&mut self, name: &str, after: Option<Arc<Pool>>) {
        if let (Some(state), Some(after)) = (self.pools.get_mut(name), &after)
            && !state.spec().differences(&after.spec).into_iter().any(affects_derived_state)
        {
            state.pool = after.clone();
            return;
        }
        let before = self.pools.remove(name);
        for &range in before.iter().flat_map(|state| &state.spec().ranges) {
            self.ranges.remove(range, name.to_owned());
        }
        after.iter().for_each(|pool| self.index_pool(pool.clone()));
        if let (Some(state), Some(before)) = (self.pools.get_mut(name), &before) {
            state.cursors.clone_from(&before.cursors);
        }

        let specs: Vec<_> = before.iter().map(PoolState::spec).chain(after.iter().map(|pool| &pool.spec)).collect();
        let mut ranges: Vec<_> = specs.iter().flat_map(|spec| spec.ranges.iter().copied()).collect();
        ranges.sort();
        ranges.dedup();
        // The pool itself, its descendants (which inherit exclusions) and its ancestors.
        let relatives = ranges.iter().flat_map(|&range| self.ranges.overlapping(range));
        let relatives: std::collections::BTreeSet<_> = relatives.map(|(_, name)| name.clone()).collect();
        relatives.iter().for_each(|name| self.derive_free_space(name));
        for range in ranges {
            self.redescribe(range);
            let cooling: Vec<_> = self.cooling.overlapping(range).map(|(block, _)| block.clone()).collect();
            cooling.into_iter().for_each(|block| self.index_cooling(block));
        }
    }

    pub fn move_cursor(&mut self, cursor: &Cursor) {
        if let Some(state) = self.pools.get_mut(&cursor.pool) {
            state.cursors.insert(cursor.last.family(), cursor.last);
        }
    }

    /// Frees the blocks whose cooldown is over, and returns them.
    pub fn end_cooldowns(&mut self, now: SystemTime) -> Vec<Cidr> {
        let mut cooled = Vec::new();
        while let Some((_, cidr)) = self.cooling.first_to_end().filter(|&(end, _)| end <= now) {
            self.cooling.remove(cidr);
            self.refresh(cidr);
            cooled.push(cidr);
        }
        cooled
    }

    /// The one place that changes `allocations`, so that the counts follow.
    fn store(&mut self, owner: Arc<str>, after: Option<Arc<Allocation>>) -> Option<Arc<Allocation>> {
        let before = match after.clone() {
            Some(allocation) => self.allocations.insert(owner, allocation),
            None => self.allocations.remove(&owner),
        };
        for (allocation, step) in [(&after, 1), (&before, -1)] {
            for block in allocation.iter().flat_map(|allocation| &allocation.blocks) {
                let key = (block.pool.clone(), block.cidr.family());
                let count = self.counts.entry(key.clone()).or_default();
                count.held = count.held.saturating_add_signed(step);
                count.conflicts = count.conflicts.saturating_add_signed(step * i64::from(block.conflict));
                if count.held == 0 {
                    self.counts.remove(&key);
                }
            }
        }
        before
    }

    /// Describes the blocks that overlap `window` anew.
    fn redescribe(&mut self, window: Cidr) {
        let owners: Vec<_> = self.held.overlapping(window).map(|(_, owner)| owner.clone()).collect();
        for owner in owners {
            let Some(allocation) = self.allocations.get(&owner) else { continue };
            let mut blocks = allocation.blocks.clone();
            blocks.iter_mut().for_each(|block| self.describe(&owner, block));
            if blocks != allocation.blocks {
                let mut described = Allocation::clone(allocation);
                described.blocks = blocks;
                self.store(owner, Some(Arc::new(described)));
            }
        }
    }

    /// Works out anew what is free in `window`.
    fn refresh(&mut self, window: Cidr) {
        let obstacles = self.obstacles_in(window);
        for (_, name) in self.ranges.overlapping(window) {
            self.pools.get_mut(name).into_iter().for_each(|state| state.refresh(window, &obstacles));
        }
    }

    /// Works out anew what is grantable and free in a pool.
    fn derive_free_space(&mut self, name: &str) {
        let exclusions: Vec<Span> = self.lineage(name).flat_map(|state| state.spec().exclusions.clone()).collect();
        let children: Vec<Cidr> = self.delegations(name).map(|(range, _)| range).collect();
        let ranges = self.pool(name).into_iter().flat_map(|state| &state.spec().ranges);
        let obstacles: Vec<Cidr> = ranges.flat_map(|&range| self.obstacles_in(range)).collect();
        if let Some(state) = self.pools.get_mut(name) {
            state.derive_free_space(&exclusions, &children);
            obstacles.into_iter().for_each(|obstacle| state.free.remove(obstacle));
        }
    }
}

/// Whether anything derived depends on this field.
fn affects_derived_state(field: PoolField) -> bool {
    use PoolField::{AutoSelect, Labels, Management, Paused, Priority, Selector, Strategy};
    !matches!(field, Paused | Strategy | AutoSelect | Selector | Priority | Labels | Management)
}
