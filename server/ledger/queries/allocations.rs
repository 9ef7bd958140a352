//! Finds allocations through the index of addresses. The writer only notes where they are, and the reader does the rest.

use std::{iter, sync::Arc};

use cidrd::{Allocation, AllocationQuery, Cidr, Family, Filter, Revision};

use crate::ledger::{Ledger, Refusal, Snapshot, packed::Owner, space::Space, walk::first_after};

/// The most blocks that one read takes from the index, but for further owners of the last one.
const MOST_BLOCKS: usize = if cfg!(test) { 5 } else { 16_384 };

/// A position in address order.
#[derive(Debug, Clone)]
pub struct Place {
    pub block: Cidr,
    /// `None` is past every owner of the block.
    pub owner: Option<String>,
}

impl Place {
    fn is_before(&self, block: Cidr, owner: &str) -> bool {
        self.block < block || self.block == block && self.owner.as_deref().is_some_and(|last| last < owner)
    }
}

/// Consecutive blocks of one space, with the means to see them as they were at an earlier revision.
pub struct Stretch {
    pub snapshot: Snapshot,
    blocks: Vec<(Cidr, Owner)>,
    start: Option<Place>,
    /// Its last block, if more follow. It ends on no owner, since the caller may not be allowed to learn that name.
    pub end: Option<Cidr>,
}

impl Ledger {
    /// For a list by owner. Where a filter passes too many blocks to sort, its reader goes through the whole space.
    pub fn snapshot_for(&self, filter: &Filter) -> Snapshot {
        let mut snapshot = self.snapshot(filter.space.as_deref());
        // An allocation can pass these two with different blocks, so each is tried alone, with one budget for all spaces.
        let by_address = filter.address.map(|address| (None, Some(address), MOST_BLOCKS));
        let mut searches = [by_address, filter.pool.as_deref().map(|pool| (Some(pool), None, MOST_BLOCKS))];
        for (name, space) in self.spaces_named(filter.space.as_deref()) {
            let search = |&mut (pool, address, ref mut budget): &mut (Option<&str>, Option<Cidr>, usize)| {
                // Counting reads only the index, and so is far quicker than taking the owners.
                let left = budget.checked_sub(blocks(space, pool, address, None).take(*budget + 1).count());
                *budget = left.unwrap_or_default();
                left.map(|_| blocks(space, pool, address, None).map(|(_, owner)| owner.clone()).collect())
            };
            let exact = filter.owner.as_deref().map(|owner| vec![owner.into()]);
            if let Some(owners) = exact.or_else(|| searches.iter_mut().flatten().find_map(search)) {
                snapshot.narrow(name, owners);
            }
        }
        snapshot
    }

    /// For a list by address: the next blocks after `start` that may pass `filter`, which names one space.
    /// A small page can ask for fewer than usual, with `most`.
    pub fn stretch(&self, filter: &Filter, start: Option<Place>, most: usize) -> Stretch {
        let name = filter.space.as_deref().unwrap_or_default();
        let mut snapshot = self.snapshot(Some(name));
        snapshot.narrow(name, Vec::new());
        let found = self.spaces.get(name).into_iter();
        let (mut taken, mut end) = (Vec::<(Cidr, Owner)>::new(), None);
        for (block, owner) in
            found.flat_map(|space| blocks(space, filter.pool.as_deref(), filter.address, start.as_ref()))
        {
            end = taken.last().map(|last| last.0).filter(|&last| taken.len() >= most.min(MOST_BLOCKS) && last != block);
            if end.is_some() {
                break;
            }
            taken.push((block, owner.clone()));
        }
        Stretch { snapshot, blocks: taken, start, end }
    }
}

impl Stretch {
    /// The allocations that stood in it at `revision` and pass `query`, in address order, each with its first block.
    pub fn at<'a>(
        &'a mut self,
        revision: &Revision,
        query: &'a AllocationQuery,
    ) -> Result<impl Iterator<Item = (Cidr, Arc<Allocation>)> + use<'a>, Refusal> {
        let Self { snapshot, blocks, start, end } = self;
        snapshot.rewind(revision, &query.filter)?;
        let from_the_top = Default::default();
        let changed = snapshot.matching(&query.filter, &from_the_top);
        let changed = changed.filter_map(|then| Some((query.first_block(&then)?, Owner::from(&*then.owner))));
        let is_inside = |(block, owner): &(Cidr, Owner)| {
            start.as_ref().is_none_or(|start| start.is_before(*block, owner)) && end.is_none_or(|end| *block <= end)
        };
        blocks.extend(changed.filter(is_inside));
        blocks.sort();
        blocks.dedup();
        let (snapshot, space) = (&*snapshot, query.filter.space.as_deref().unwrap_or_default());
        let held = blocks.iter().filter_map(move |(block, owner)| Some((*block, snapshot.get(space, owner)?)));
        Ok(held.filter(|(block, held)| query.first_block(held) == Some(*block) && query.matches(held)))
    }
}

/// In address order after `start`: at least the blocks that are in `pool` and overlap `address`.
fn blocks<'a>(
    space: &'a Space,
    pool: Option<&str>,
    address: Option<Cidr>,
    start: Option<&'a Place>,
) -> impl Iterator<Item = (Cidr, &'a Owner)> + use<'a> {
    let mut ranges: Vec<_> = match pool {
        Some(name) => {
            // A child with the very same range leaves the pool nothing there.
            let is_own = |&range: &Cidr| space.home_of(range).is_some_and(|(_, home)| home.spec().name == name);
            space.pool(name).into_iter().flat_map(|state| state.spec().ranges.iter().copied()).filter(is_own).collect()
        }
        None => Family::ALL.iter().map(|&family| Cidr::from_bits(family, 0, 0)).collect(),
    };
    ranges.retain(|&range| address.is_none_or(|address| address.overlaps(range)));
    ranges.sort();
    let skips_children = pool.is_some();
    let found = ranges.into_iter().flat_map(move |range| {
        let window = address.filter(|&address| range.contains(address)).unwrap_or(range);
        let around =
            space.held().containing(window).filter(move |&(block, _)| block != window && range.contains(block));
        let children = space.ranges().within(range).map(|(child, _)| child).take_while(move |_| skips_children);
        let from = start.map_or(window, |start| start.block.max(window));
        around.chain(inside(space, window, from, children.filter(move |&child| child != range)))
    });
    found.skip_while(move |&(block, owner)| start.is_some_and(|start| !start.is_before(block, owner)))
}

/// The blocks in `window` from `from` on. Those in one of `skipped`, which are in address order, cost one search together.
fn inside(
    space: &Space,
    window: Cidr,
    from: Cidr,
    skipped: impl Iterator<Item = Cidr>,
) -> impl Iterator<Item = (Cidr, &Owner)> {
    let (mut entries, mut skipped) = (space.held().starting_at(from), skipped.peekable());
    iter::from_fn(move || {
        loop {
            let (block, owner) = entries.next().filter(|&(block, _)| window.contains(block))?;
            while skipped.next_if(|&range| range < block && !range.contains(block)).is_some() {}
            match skipped.peek().filter(|range| range.contains(block)) {
                Some(&range) => entries = space.held().starting_at(first_after(range)?),
                None => return Some((block, owner)),
            }
        }
    })
}
