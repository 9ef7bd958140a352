//! Changes a space's facts, keeps what is derived from them in step, and undoes both.
//!
//! Nothing here refuses anything. The rules are checked before a space is changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

use cidrd::{Allocation, Block, Cidr, Family, Pool};

use super::{Pools, Space};
use crate::ledger::{
    CoolingBlock, Cursor, Write, cooling::CoolingEntry, packed::Owner, pool_rules::ranges_of, pool_state::PoolState,
    walk,
};

/// One fact as it was before a change.
pub enum Undo {
    Allocation(Owner, Option<Arc<Allocation>>),
    Cooling(Cidr, Option<CoolingEntry>),
    Pools(Pools),
    Cursors(String, BTreeMap<Family, Cidr>),
}

/// Loading: index every fact, then derive once.
impl Space {
    pub fn index_pool(&mut self, pool: Arc<Pool>) {
        self.swap_pool(&pool.spec.name.clone(), Some(pool));
    }

    /// For [`Self::derive_everything`]. Pools come first.
    pub fn pack(&mut self, mut allocation: Allocation) -> Owner {
        allocation.blocks.iter_mut().for_each(|block| self.describe(&allocation.owner, block));
        self.allocations.pack(&allocation)
    }

    /// Pools come first.
    pub fn index_cooling(&mut self, block: CoolingBlock) {
        let end = block.since + self.cooldown_of(block.cidr);
        self.set_cooling(block.cidr, Some((block, end).into()));
    }

    /// No owner comes twice.
    pub fn derive_everything(&mut self, owners: Vec<Owner>, mut visit: impl FnMut(&Allocation)) {
        // Indexed all together, which is quicker and leaves no gaps in the index.
        let mut blocks = Vec::with_capacity(owners.len());
        for owner in owners {
            let Some(allocation) = self.allocations.insert_packed(&owner) else { continue };
            blocks.extend(allocation.cidrs().map(|cidr| (cidr, owner.clone())));
            self.expiries.extend(allocation.expiry.map(|expiry| (expiry.time, owner)));
            self.count(&allocation, 1);
            visit(&allocation);
        }
        self.held = blocks.into_iter().collect();
        // In address order, a block that overlaps others lies in the last one that lay in none.
        let (mut outermost, mut in_conflict) = (None::<(Cidr, &Owner)>, Vec::new());
        for (block, owner) in self.held.iter() {
            match outermost.filter(|(around, _)| around.contains(block)) {
                Some((_, other)) => in_conflict.extend([other.clone(), owner.clone()]),
                None => outermost = Some((block, owner)),
            }
        }
        in_conflict.sort();
        in_conflict.dedup();
        self.redescribe_owners(in_conflict);
        for pool in Vec::from_iter(self.pools().map(|state| state.pool.clone())) {
            self.lay_out(&pool.spec.name, &pool.spec.ranges);
        }
    }
}

/// Changes.
impl Space {
    /// Replaces an owner's allocation, whose blocks have been described. Returns the changes to cooling.
    /// The blocks that it frees cool down from `cooling_since`, or not at all.
    pub fn set_allocation(
        &mut self,
        owner: &str,
        after: Option<Arc<Allocation>>,
        cooling_since: Option<SystemTime>,
    ) -> Vec<Write> {
        let before = self.store(owner, after.as_deref());
        let missing_from = |other: &Option<Arc<Allocation>>, block: &Block| {
            other.as_ref().is_none_or(|other| other.cidrs().all(|cidr| cidr != block.cidr))
        };
        let mut writes = Vec::new();
        if let Some(allocation) = &before {
            for block in allocation.blocks.iter().filter(|block| missing_from(&after, block)) {
                if let Some(since) = cooling_since.filter(|_| !self.cooldown_of(block.cidr).is_zero()) {
                    let (space, owner) = (allocation.space.clone(), owner.to_owned());
                    let cooling = CoolingBlock { space, cidr: block.cidr, owner, since };
                    self.index_cooling(cooling.clone());
                    writes.push(Write::Cooling(cooling));
                }
                self.refresh(block.cidr);
            }
        }
        for block in after.iter().flat_map(|after| &after.blocks).filter(|block| missing_from(&before, block)) {
            let was_cooling = self.set_cooling(block.cidr, None);
            writes.extend(was_cooling.map(|was| Write::Cooled { space: was.0.space.clone(), cidr: block.cidr }));
            for (_, name) in self.ranges.overlapping(block.cidr) {
                self.pools.get_mut(name).into_iter().for_each(|state| state.take(block.cidr));
            }
        }
        for (side, other) in [(&before, &after), (&after, &before)] {
            let changed = side.iter().flat_map(|side| &side.blocks).filter(|block| missing_from(other, block));
            changed.filter(|block| block.conflict).for_each(|block| self.flag_neighbours(owner, block.cidr));
        }
        writes
    }

    /// Replaces pools all at once, and returns them as they were. It does not describe held blocks anew.
    pub fn set_pools(&mut self, after: Pools) -> Pools {
        after.iter().filter(|(_, pool)| pool.is_none()).for_each(|(name, _)| self.note_cursors(name));
        let before = self.replace_pools(after);
        self.undo_log.iter_mut().for_each(|undo_log| undo_log.push(Undo::Pools(before.clone())));
        for (name, then) in &before {
            let (then, now) = (then.as_ref().map(|pool| &pool.spec), self.pool(name).map(PoolState::spec));
            let windows = match then.zip(now) {
                Some((then, now)) if (then.cooldown, &then.parent) == (now.cooldown, &now.parent) => {
                    walk::differences(&then.ranges, &now.ranges)
                }
                _ => [ranges_of(then), ranges_of(now)].concat(),
            };
            let cooling = windows.into_iter().flat_map(|window| self.cooling.overlapping(window));
            let outdated = cooling.filter(|(block, end)| block.since + self.cooldown_of(block.cidr) != *end);
            for block in Vec::from_iter(outdated.map(|(block, _)| block.clone())) {
                self.index_cooling(block);
            }
        }
        before
    }

    pub fn move_cursor(&mut self, cursor: &Cursor) {
        self.note_cursors(&cursor.pool);
        if let Some(state) = self.pools.get_mut(&cursor.pool) {
            state.cursors.insert(cursor.last.family(), cursor.last);
        }
    }

    /// Frees the blocks whose cooldown is over, and returns them.
    pub fn end_cooldowns(&mut self, now: SystemTime) -> Vec<Cidr> {
        let mut cooled = Vec::new();
        while let Some((_, cidr)) = self.cooling.first_to_end().filter(|&(end, _)| end <= now) {
            self.set_cooling(cidr, None);
            self.refresh(cidr);
            cooled.push(cidr);
        }
        cooled
    }

    /// The next allocation to release because its time has come.
    pub fn take_expired(&mut self, now: SystemTime) -> Option<Arc<Allocation>> {
        while self.next_expiry()? <= now {
            let (_, owner) = self.expiries.remove_min()?;
            if let Some(expired) = self.allocations.get(&owner).filter(|held| !self.is_paused(held)) {
                return Some(expired);
            }
        }
        None
    }

    pub fn begin_transaction(&mut self) {
        self.undo_log = Some(Vec::new());
    }

    /// Undoing puts each fact back, last first. So each step sees the space as its change saw it.
    pub fn end_transaction(&mut self, is_undone: bool) {
        for undo in self.undo_log.take().filter(|_| is_undone).into_iter().flatten().rev() {
            match undo {
                Undo::Allocation(owner, before) => {
                    let cidrs = |allocation: &Option<Arc<Allocation>>| {
                        BTreeSet::from_iter(allocation.iter().flat_map(|it| it.cidrs()))
                    };
                    let (restored, dropped) = (cidrs(&before), cidrs(&self.store(&owner, before.as_deref())));
                    restored.symmetric_difference(&dropped).for_each(|&cidr| self.refresh(cidr));
                }
                Undo::Cooling(cidr, before) => {
                    self.set_cooling(cidr, before);
                    self.refresh(cidr);
                }
                Undo::Pools(before) => drop(self.replace_pools(before)),
                Undo::Cursors(pool, before) => {
                    self.pools.get_mut(&pool).into_iter().for_each(|state| state.cursors = before.clone())
                }
            }
        }
    }

    fn note_cursors(&mut self, pool: &str) {
        if let (Some(undo_log), Some(state)) = (&mut self.undo_log, self.pools.get(pool)) {
            undo_log.push(Undo::Cursors(pool.to_owned(), state.cursors.clone()));
        }
    }

    /// The one place that changes `cooling`.
    fn set_cooling(&mut self, cidr: Cidr, after: Option<CoolingEntry>) -> Option<CoolingEntry> {
        let is_set = after.is_some();
        let before = self.cooling.replace(cidr, after);
        self.count_cooling(cidr, i64::from(is_set) - i64::from(before.is_some()));
        if let Some(undo_log) = self.undo_log.as_mut().filter(|_| is_set || before.is_some()) {
            undo_log.push(Undo::Cooling(cidr, before.clone()));
        }
        before
    }

    /// The one place that changes `allocations`, so that the indexes and counts follow.
    fn store(&mut self, name: &str, after: Option<&Allocation>) -> Option<Arc<Allocation>> {
        let (owner, before) = match after {
            Some(allocation) => self.allocations.insert(allocation),
            None => (name.into(), self.allocations.remove(name)),
        };
        if let Some(before) = &before {
            before.cidrs().for_each(|cidr| self.held.remove(cidr, owner.clone()));
            if let Some(expiry) = before.expiry {
                self.expiries.remove(&(expiry.time, owner.clone()));
            }
            self.count(before, -1);
        }
        if let Some(after) = after {
            after.cidrs().for_each(|cidr| self.held.insert(cidr, owner.clone()));
            self.expiries.extend(after.expiry.map(|expiry| (expiry.time, owner.clone())));
            self.count(after, 1);
        }
        if let Some(undo_log) = &mut self.undo_log {
            undo_log.push(Undo::Allocation(owner, before.clone()));
        }
        before
    }

    fn count(&mut self, allocation: &Allocation, step: i64) {
        for block in &allocation.blocks {
            let key = || (block.pool.clone(), block.cidr.family());
            let count = self.counts.entry(key()).or_default();
            count.held = count.held.saturating_add_signed(step);
            count.conflicts = count.conflicts.saturating_add_signed(step * i64::from(block.conflict));
            count.expiring = count.expiring.saturating_add_signed(step * i64::from(allocation.expiry.is_some()));
            if count.held == 0 {
                self.counts.remove(&key());
            }
        }
    }

    /// Describes the blocks that overlap `window` anew.
    pub fn redescribe(&mut self, window: Cidr) {
        self.redescribe_owners(self.held.overlapping(window).map(|(_, owner)| owner.clone()).collect());
    }

    /// After an owner took or gave up a block that overlaps others. Only the outermost of those can start or stop
    /// being a conflict, since any other also overlaps the one around it.
    fn flag_neighbours(&mut self, owner: &str, block: Cidr) {
        let around = self.held.containing(block).find(|(_, holder)| ***holder != *owner);
        let neighbours = around.map_or_else(|| walk::outermost_within(&self.held, block), |around| vec![around]);
        self.redescribe_owners(neighbours.into_iter().map(|(_, holder)| holder.clone()).collect());
    }

    fn redescribe_owners(&mut self, owners: Vec<Owner>) {
        for owner in owners {
            let Some(allocation) = self.allocations.get(&owner) else { continue };
            let mut blocks = allocation.blocks.clone();
            blocks.iter_mut().for_each(|block| self.describe(&owner, block));
            if blocks != allocation.blocks {
                let mut described = Arc::unwrap_or_clone(allocation);
                described.blocks = blocks;
                self.store(&owner, Some(&described));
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
}
