//! How many blocks cool down in each range, so that a pool's usage does not have to visit them.
//!
//! A block counts in the smallest range around it. Which pool has that range is asked only when the count is read.

use cidrd::Cidr;

use super::Space;
use crate::ledger::walk;

impl Space {
    /// In one of a pool's ranges, not counting its children's.
    pub(super) fn cooling_in(&self, name: &str, range: Cidr) -> u64 {
        let is_own = || self.home_of(range).is_some_and(|(_, home)| home.spec().name == name);
        self.cooling_counts.get(&range).copied().filter(|_| is_own()).unwrap_or_default()
    }

    /// Counts `step` more blocks in the smallest range around `cidr`.
    pub(super) fn count_cooling(&mut self, cidr: Cidr, step: i64) {
        let Some(range) = (step != 0).then(|| self.range_around(cidr)).flatten() else { return };
        let count = self.cooling_counts.entry(range).or_default();
        *count = count.saturating_add_signed(step);
        if *count == 0 {
            self.cooling_counts.remove(&range);
        }
    }

    /// It costs the cooling blocks that the range takes over.
    pub(super) fn add_range(&mut self, range: Cidr, name: &str) {
        let inner = |block| self.range_around(block).filter(|&found| range.contains(found));
        let taken_over = walk::skipping(self.cooling.index(), range, inner).len() as i64;
        self.count_cooling(range, -taken_over);
        self.ranges.insert(range, name.to_owned());
        self.count_cooling(range, taken_over);
    }

    pub(super) fn remove_range(&mut self, range: Cidr, name: &str) {
        self.ranges.remove(range, name.to_owned());
        let left = self.cooling_counts.remove(&range).unwrap_or_default();
        self.count_cooling(range, left as i64);
    }

    fn range_around(&self, cidr: Cidr) -> Option<Cidr> {
        self.ranges.containing(cidr).last().map(|(range, _)| range)
    }
}
