//! Ways through sets of blocks that pass over what does not matter, so that an edit costs what it touches.

use std::collections::BTreeSet;

use cidrd::{Cidr, Span, cidr_index::CidrIndex};

use super::free_space::FreeSpace;

/// The entries within `window`, in address order. Where `skip` answers with a range around an entry, all the rest of
/// that range is left out, at the cost of one search.
pub fn skipping<T: Ord>(
    index: &CidrIndex<T>,
    window: Cidr,
    mut skip: impl FnMut(Cidr) -> Option<Cidr>,
) -> Vec<(Cidr, &T)> {
    let (mut found, mut entries) = (Vec::new(), index.starting_at(window));
    while let Some((cidr, value)) = entries.next().filter(|&(cidr, _)| window.contains(cidr)) {
        match skip(cidr).map(first_after) {
            None => found.push((cidr, value)),
            Some(Some(next)) => entries = index.starting_at(next),
            Some(None) => break,
        }
    }
    found
}

/// The largest block that starts right after `cidr`. It sorts before every other that does.
pub fn first_after(cidr: Cidr) -> Option<Cidr> {
    let family = cidr.family();
    let start = cidr.last_bits().checked_add(1).filter(|&start| start <= family.host_mask(0))?;
    Some(Cidr::from_bits(family, start, family.width() - start.trailing_zeros() as u8))
}

/// The entries within `window` that lie in no other, not counting those that fill it.
pub fn outermost_within<T: Ord>(index: &CidrIndex<T>, window: Cidr) -> Vec<(Cidr, &T)> {
    let mut last: Option<Cidr> = None;
    skipping(index, window, |cidr| {
        let around = last.filter(|last| last.contains(cidr));
        last = around.or(Some(cidr).filter(|&cidr| cidr != window));
        around
    })
}

/// The fewest blocks that cover all that the index has in `window`.
pub fn cover<T: Ord>(index: &CidrIndex<T>, window: Cidr) -> Vec<Cidr> {
    if index.containing(window).next().is_some() {
        return vec![window];
    }
    let mut cover = Vec::new();
    for run in outermost_within(index, window).chunk_by(|a, b| a.0.is_followed_by(b.0)) {
        match run {
            [first, .., last] => {
                cover.extend(Span::new(first.0.address(), last.0.last_address()).into_iter().flat_map(Span::cidrs))
            }
            alone => cover.extend(alone.iter().map(|&(block, _)| block)),
        }
    }
    cover
}

/// What is left of `ranges`, in address order.
pub fn without(ranges: &[Cidr], taken: &[Cidr]) -> Vec<Cidr> {
    let mut left = FreeSpace::of(ranges.iter().copied());
    taken.iter().for_each(|&range| left.remove(range));
    let mut left = Vec::from_iter(left.holes());
    left.sort();
    left
}

/// Where two lists of ranges differ: the addresses that only one has, and the first address of each range that only
/// one has. A block that lies within a range of just one list overlaps one of these, even if a range was only split.
pub fn differences(before: &[Cidr], after: &[Cidr]) -> Vec<Cidr> {
    if before == after {
        return Vec::new();
    }
    if before.is_empty() || after.is_empty() {
        return [before, after].concat();
    }
    let (old, new) = (BTreeSet::from_iter(before), BTreeSet::from_iter(after));
    let starts = old.symmetric_difference(&new).map(|range| Cidr::from(range.address()));
    without(before, after).into_iter().chain(without(after, before)).chain(starts).collect()
}
