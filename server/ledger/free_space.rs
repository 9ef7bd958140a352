//! Free addresses, kept as maximal aligned blocks in one ordered set per prefix length.
//!
//! Every search and change costs at most one set operation per prefix length, however large the
//! range is and however full.

use std::collections::{BTreeMap, BTreeSet};

use cidrd::{Cidr, Count, Family, cidr_index::CidrIndex};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FreeSpace {
    /// The first addresses of the free blocks of each size. No set is empty.
    holes: BTreeMap<(Family, u8), BTreeSet<u128>>,
}

/// A search for one block.
pub struct Wanted<'a> {
    pub family: Family,
    pub length: u8,
    pub avoid: &'a CidrIndex<()>,
}

impl FreeSpace {
    /// Ranges that do not overlap. Neighbours stay apart, since a block must lie within one range.
    pub fn of(ranges: impl IntoIterator<Item = Cidr>) -> Self {
        let mut space = Self::default();
        ranges.into_iter().for_each(|range| space.add_hole(range));
        space
    }

    /// Frees a block that is wholly taken, merging it with free neighbours as far as `boundary`.
    pub fn insert(&mut self, mut block: Cidr, boundary: Cidr) {
        while block.prefix_length() > boundary.prefix_length() && self.take_hole(buddy(block)) {
            block = parent(block);
        }
        self.add_hole(block);
    }

    /// Takes whatever part of `block` is free.
    pub fn remove(&mut self, block: Cidr) {
        for hole in self.overlapping(block) {
            self.take_hole(hole);
            // What is left of a larger hole is one buddy at each size on the way down to the block.
            let mut taken = block;
            while taken.prefix_length() > hole.prefix_length() {
                self.add_hole(buddy(taken));
                taken = parent(taken);
            }
        }
    }

    /// Replaces what is free in `window` with `part`, which lies within it, merging as far as `boundary`.
    pub fn replace(&mut self, window: Cidr, part: Self, boundary: Cidr) {
        self.remove(window);
        if self.holes.is_empty() {
            *self = part;
        } else if part.containing(window).is_some() {
            self.insert(window, boundary);
        } else {
            part.holes.into_iter().for_each(|(size, starts)| self.holes.entry(size).or_default().extend(starts));
        }
    }

    /// Every free block, largest first.
    pub fn holes(&self) -> impl Iterator<Item = Cidr> {
        self.holes.iter().flat_map(|(&(family, length), starts)| {
            starts.iter().map(move |&start| Cidr::from_bits(family, start, length))
        })
    }

    /// The hole that `block` lies in, if all of it is free.
    pub fn containing(&self, block: Cidr) -> Option<Cidr> {
        self.fitting(block.family(), block.prefix_length()).find_map(|(length, starts)| {
            let start = block.first_bits() & !block.family().host_mask(length);
            starts.contains(&start).then(|| Cidr::from_bits(block.family(), start, length))
        })
    }

    /// The one hole around `block`, or else those inside it.
    pub fn overlapping(&self, block: Cidr) -> Vec<Cidr> {
        if let Some(hole) = self.containing(block) {
            return vec![hole];
        }
        let family = block.family();
        let smaller = self.holes.range((family, block.prefix_length())..=(family, family.width()));
        smaller
            .flat_map(|(&(_, length), starts)| {
                let inside = starts.range(block.first_bits()..=block.last_bits());
                inside.map(move |&start| Cidr::from_bits(family, start, length))
            })
            .collect()
    }

    /// How many blocks of this size are free.
    pub fn count(&self, family: Family, length: u8) -> Count {
        let blocks = |(hole_length, starts): (u8, &BTreeSet<u128>)| {
            Count::from(starts.len() as u128).times_two_to_the(length - hole_length)
        };
        self.fitting(family, length).map(blocks).sum()
    }

    pub fn largest(&self, family: Family) -> Option<Cidr> {
        let (length, starts) = self.fitting(family, family.width()).next()?;
        Some(Cidr::from_bits(family, *starts.first()?, length))
    }

    /// The first free block after `last`, wrapping around to the lowest.
    pub fn rotate(&self, wanted: &Wanted, last: Option<Cidr>) -> Option<Cidr> {
        let lowest_from = |from| {
            let sizes = self.fitting(wanted.family, wanted.length);
            sizes.filter_map(|(length, starts)| wanted.first_in(length, starts, from)).min()
        };
        last.and_then(|last| lowest_from(last.last_bits().checked_add(1)?)).or_else(|| lowest_from(0))
    }

    /// The first block of the smallest hole that fits.
    pub fn pack(&self, wanted: &Wanted) -> Option<Cidr> {
        self.fitting(wanted.family, wanted.length).rev().find_map(|(length, starts)| wanted.first_in(length, starts, 0))
    }

    /// The sets of holes that a block of this length fits in, largest first.
    fn fitting(&self, family: Family, length: u8) -> impl DoubleEndedIterator<Item = (u8, &BTreeSet<u128>)> {
        self.holes.range((family, 0)..=(family, length)).map(|(&(_, length), starts)| (length, starts))
    }

    fn add_hole(&mut self, hole: Cidr) {
        self.holes.entry((hole.family(), hole.prefix_length())).or_default().insert(hole.first_bits());
    }

    fn take_hole(&mut self, hole: Cidr) -> bool {
        let size = (hole.family(), hole.prefix_length());
        let Some(starts) = self.holes.get_mut(&size) else { return false };
        let was_free = starts.remove(&hole.first_bits());
        if starts.is_empty() {
            self.holes.remove(&size);
        }
        was_free
    }
}

impl Wanted<'_> {
    /// The lowest acceptable block at or after `from`, among holes of one size.
    /// Each round but the last skips one entry of `avoid`.
    fn first_in(&self, hole_length: u8, starts: &BTreeSet<u128>, mut from: u128) -> Option<Cidr> {
        let (block_mask, hole_mask) = (self.family.host_mask(self.length), self.family.host_mask(hole_length));
        loop {
            let aligned = from.checked_add(block_mask)? & !block_mask;
            let hole = *starts.range(aligned & !hole_mask..).next()?;
            let block = Cidr::from_bits(self.family, hole.max(aligned), self.length);
            match self.avoid.overlapping(block).next() {
                None => return Some(block),
                Some((avoided, ())) => from = avoided.last_bits().max(block.last_bits()).checked_add(1)?,
            }
        }
    }
}

/// The other half of a block's parent.
fn buddy(block: Cidr) -> Cidr {
    let size = block.family().host_mask(block.prefix_length()).wrapping_add(1);
    Cidr::from_bits(block.family(), block.first_bits() ^ size, block.prefix_length())
}

fn parent(block: Cidr) -> Cidr {
    Cidr::from_bits(block.family(), block.first_bits(), block.prefix_length() - 1)
}
