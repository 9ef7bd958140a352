//! Lists free space in address order.
//!
//! A window is halved until each part lies in one pool, or in none. A pool knows its own free space, and a part in no
//! pool is halved further around what is held there.

use std::{iter, net::IpAddr};

use cidrd::{Cidr, FreeBlock, FreeQuery, PoolKind, Span, cidr_index::CidrIndex};

use crate::ledger::{
    Ledger, Refusal,
    free_space::{FreeSpace, Wanted},
    limits,
    pool_state::PoolState,
    space::Space,
    walk::first_after,
};

/// A page ends at either of these, so that it holds the writer up for milliseconds. A part is halved up to 128 times
/// before anything is settled, so there must be more steps than that.
const MOST_BLOCKS: usize = 2000;
const MOST_STEPS: usize = if cfg!(test) { 130 } else { 4096 };

pub struct FreePage {
    pub blocks: Vec<FreeBlock>,
    /// The last address that was looked at, unless the search is over.
    pub end: Option<IpAddr>,
}

enum Part<'a> {
    InPool(&'a PoolState),
    /// In no pool, and not held.
    Unused,
    Mixed,
    Nothing,
}

impl Ledger {
    /// Up to `most` free blocks after the address `start`. `is_visible` is asked of each pool's name, and of the empty
    /// name for what is in none.
    pub fn free_blocks(
        &self,
        query: &FreeQuery,
        is_visible: impl Fn(&str) -> bool,
        start: Option<IpAddr>,
        most: usize,
    ) -> Result<FreePage, Refusal> {
        let empty = Space::default();
        let space = self.spaces.get(&query.space).unwrap_or(&empty);
        let not_found = |pool: &String| Refusal::PoolNotFound { space: query.space.clone(), pool: pool.clone() };
        let pool = query.pool.as_ref().map(|name| space.pool(name).ok_or_else(|| not_found(name))).transpose()?;
        let mut parts = Vec::from_iter(windows(query, pool)?.into_iter().flat_map(|window| rest_of(window, start)));
        parts.reverse();

        let (mut blocks, mut end, most) = (Vec::new(), start, most.min(MOST_BLOCKS));
        for _ in 0..MOST_STEPS {
            let Some(part) = parts.pop() else { break };
            let room = query.prefix_length.unwrap_or(part.family().width()).checked_sub(part.prefix_length());
            let (holes, home): (Box<dyn Iterator<Item = Cidr>>, _) =
                match room.map_or(Part::Nothing, |_| pool.map_or_else(|| look_at(space, part, query), Part::InPool)) {
                    Part::InPool(state) if is_visible(&state.spec().name) => {
                        (Box::new(holes(&state.free, part, query.prefix_length)), Some(state.spec()))
                    }
                    Part::Unused if is_visible("") => (Box::new(iter::once(part)), None),
                    Part::Mixed if room > Some(0) => {
                        parts.extend(Vec::from_iter(split(part, part.prefix_length() + 1)).into_iter().rev());
                        continue;
                    }
                    _ => (Box::new(iter::empty()), None),
                };
            for block in holes.flat_map(|hole| split(hole, query.prefix_length.unwrap_or(hole.prefix_length()))) {
                if blocks.len() == most {
                    return Ok(FreePage { blocks, end });
                }
                blocks.push(FreeBlock::new(block, home.map(|it| it.name.clone()), home.is_some_and(|it| it.paused)));
                end = Some(block.last_address());
            }
            end = Some(part.last_address());
        }
        Ok(FreePage { blocks, end: end.filter(|_| !parts.is_empty()) })
    }
}

/// Where to look, in address order.
fn windows(query: &FreeQuery, pool: Option<&PoolState>) -> Result<Vec<Cidr>, Refusal> {
    let mut windows = match (pool, query.within) {
        (None, None) => return Err(Refusal::invalid("pool", "or within is required")),
        (None, Some(within)) => vec![within],
        (Some(state), None) => state.spec().ranges.clone(),
        (Some(state), Some(within)) => {
            let ranges = state.spec().ranges.iter().filter(|range| range.overlaps(within));
            ranges.map(|&range| if range.contains(within) { within } else { range }).collect()
        }
    };
    windows.sort();
    if let Some((length, widest)) = query.prefix_length.zip(windows.last()) {
        limits::prefix_length("prefix_length", widest.family(), length)?;
        windows.retain(|window| length <= window.family().width());
    }
    Ok(windows)
}

/// What is left of `window` after the address `done`.
fn rest_of(window: Cidr, done: Option<IpAddr>) -> impl Iterator<Item = Cidr> {
    let first = match done.filter(|&done| done >= window.address()) {
        Some(done) => first_after(done.into()).map(Cidr::address),
        None => Some(window.address()),
    };
    first.and_then(|first| Span::new(first, window.last_address()).ok()).into_iter().flat_map(Span::cidrs)
}

fn look_at<'a>(space: &'a Space, part: Cidr, query: &FreeQuery) -> Part<'a> {
    if space.ranges().within(part).any(|(range, _)| range != part) {
        return Part::Mixed;
    }
    let Some((range, home)) = space.home_of(part) else {
        return match space.held().overlapping(part).next() {
            None => Part::Unused,
            Some((block, _)) if block.contains(part) => Part::Nothing,
            Some(_) => Part::Mixed,
        };
    };
    // A subnet's spare addresses are no room for another subnet, unless the question is about that very subnet.
    let wants_room = query.prefix_length.is_some_and(|length| length < part.family().width());
    let is_subnet =
        home.spec().kind == PoolKind::Addresses && query.within.is_some_and(|within| !range.contains(within));
    if wants_room && is_subnet { Part::Nothing } else { Part::InPool(home) }
}

/// The largest free blocks in `part`, in address order, but for those that are smaller than `length`.
fn holes(free: &FreeSpace, part: Cidr, length: Option<u8>) -> impl Iterator<Item = Cidr> {
    let (family, avoid) = (part.family(), CidrIndex::default());
    let mut last = part.first_bits().checked_sub(1).map(|before| Cidr::from_bits(family, before, family.width()));
    iter::from_fn(move || {
        let next = free.rotate(&Wanted { family, length: length.unwrap_or(family.width()), avoid: &avoid }, last)?;
        // At the end, rotating starts again from the lowest.
        let is_ahead = part.contains(next) && last.is_none_or(|last| last.last_bits() < next.first_bits());
        let hole = free.containing(next).filter(|_| is_ahead)?;
        Some(*last.insert(if hole.contains(part) { part } else { hole }))
    })
}

/// Every block of this length in `whole`.
pub(super) fn split(whole: Cidr, length: u8) -> impl Iterator<Item = Cidr> {
    let block_at = move |start| Cidr::from_bits(whole.family(), start, length);
    let next = move |block: &Cidr| (block.last_bits() < whole.last_bits()).then(|| block_at(block.last_bits() + 1));
    iter::successors(Some(block_at(whole.first_bits())), next)
}
