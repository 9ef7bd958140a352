//! Finds the blocks that overlap a block.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Cidr, Family};

/// A set of (block, value) pairs, in which blocks may overlap and repeat.
///
/// A query costs one search for each prefix length in use, plus its results.
#[derive(Debug, Clone)]
pub struct CidrIndex<T> {
    /// `None` is never stored. It sorts first, so searches start from it.
    entries: BTreeSet<(Cidr, Option<T>)>,
    lengths_in_use: BTreeMap<(Family, u8), usize>,
}

impl<T> Default for CidrIndex<T> {
    fn default() -> Self {
        Self { entries: BTreeSet::new(), lengths_in_use: BTreeMap::new() }
    }
}

impl<T: Ord> CidrIndex<T> {
    pub fn insert(&mut self, cidr: Cidr, value: T) {
        if self.entries.insert((cidr, Some(value))) {
            *self.lengths_in_use.entry((cidr.family(), cidr.prefix_length())).or_default() += 1;
        }
    }

    pub fn remove(&mut self, cidr: Cidr, value: T) {
        let length = (cidr.family(), cidr.prefix_length());
        if self.entries.remove(&(cidr, Some(value)))
            && let Some(count) = self.lengths_in_use.get_mut(&length)
        {
            *count -= 1;
            if *count == 0 {
                self.lengths_in_use.remove(&length);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Cidr, &T)> {
        self.entries.iter().filter_map(|(cidr, value)| Some((*cidr, value.as_ref()?)))
    }

    /// Entries equal to `cidr` or inside it, in address order.
    pub fn within(&self, cidr: Cidr) -> impl Iterator<Item = (Cidr, &T)> {
        self.starting_at(cidr).take_while(move |(found, _)| cidr.contains(*found))
    }

    /// Entries equal to `cidr` or around it, largest first.
    pub fn containing(&self, cidr: Cidr) -> impl Iterator<Item = (Cidr, &T)> {
        self.around(cidr, cidr.prefix_length() + 1)
    }

    /// Entries that share an address with `cidr`: those around it, then those within.
    pub fn overlapping(&self, cidr: Cidr) -> impl Iterator<Item = (Cidr, &T)> {
        self.around(cidr, cidr.prefix_length()).chain(self.within(cidr))
    }

    fn around(&self, cidr: Cidr, shorter_than: u8) -> impl Iterator<Item = (Cidr, &T)> {
        let family = cidr.family();
        self.lengths_in_use.range((family, 0)..(family, shorter_than)).flat_map(move |(&(_, length), _)| {
            let outer = Cidr::from_bits(family, cidr.first_bits(), length);
            self.starting_at(outer).take_while(move |(found, _)| *found == outer)
        })
    }

    /// Entries from `cidr` on, by address and then by length.
    pub fn starting_at(&self, cidr: Cidr) -> impl Iterator<Item = (Cidr, &T)> {
        self.entries.range((cidr, None)..).filter_map(|(cidr, value)| Some((*cidr, value.as_ref()?)))
    }
}

impl<T: Ord> FromIterator<(Cidr, T)> for CidrIndex<T> {
    fn from_iter<I: IntoIterator<Item = (Cidr, T)>>(entries: I) -> Self {
        let entries = BTreeSet::from_iter(entries.into_iter().map(|(cidr, value)| (cidr, Some(value))));
        let mut lengths_in_use = BTreeMap::new();
        for (cidr, _) in &entries {
            *lengths_in_use.entry((cidr.family(), cidr.prefix_length())).or_default() += 1;
        }
        Self { entries, lengths_in_use }
    }
}
