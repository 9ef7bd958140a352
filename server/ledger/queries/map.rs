//! A window of a pool, as up to 256 cells. A cell costs a few searches, however much is held in it.

use cidrd::{Cidr, cidr_index::CidrIndex};

use crate::ledger::{Ledger, Refusal, free_space::Wanted, pool_state::PoolState, space::Space};

const BITS_SHOWN: u8 = 8;
/// How many of a cell's blocks are compared, in a pool that has conflicts.
const BLOCKS_COMPARED: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CellState {
    Outside,
    Child,
    Conflict,
    Held,
    PartlyHeld,
    Cooling,
    Free,
    Draining,
    Excluded,
}

#[derive(Debug)]
pub struct Cell {
    pub cidr: Cidr,
    pub state: CellState,
    /// The first child pool's range, or else the first block that is held, with the name of its pool or owner.
    pub first: Option<(Cidr, String)>,
    pub has_more: bool,
}

impl Ledger {
    pub fn map(&self, space: &str, pool: &str, window: Cidr) -> Result<Vec<Cell>, Refusal> {
        let (space, state) = self.find_pool(space, pool)?;
        let (spec, family) = (state.spec(), window.family());
        if !spec.ranges.iter().any(|range| range.overlaps(window)) {
            return Err(Refusal::invalid("window", format!("{window} is not in pool {pool:?}")));
        }
        let finest = window.prefix_length().saturating_add(BITS_SHOWN).min(family.width());
        let usual = spec.prefix_length(family);
        let length = if (window.prefix_length() + 1..=finest).contains(&usual) { usual } else { finest };
        let has_conflicts = space.report(state).usage.iter().any(|usage| usage.conflicts > 0);
        let cells = super::free::split(window, length);
        Ok(cells.map(|cidr| cell(space, state, cidr, if has_conflicts { BLOCKS_COMPARED } else { 2 })).collect())
    }
}

fn cell(space: &Space, pool: &PoolState, cidr: Cidr, most_blocks: usize) -> Cell {
    let (spec, plain) = (pool.spec(), |state| Cell { cidr, state, first: None, has_more: false });
    let mut ranges = spec.ranges.iter().filter(|range| range.overlaps(cidr)).peekable();
    if ranges.peek().is_none() {
        return plain(CellState::Outside);
    }
    // A cell can be wider than the pool's range, and what lies beside that is another pool's.
    let window = |&range: &Cidr| if range.contains(cidr) { cidr } else { range };
    if let Some((range, child)) = ranges.clone().find_map(|range| space.children_in(&spec.name, window(range)).next()) {
        // The next one is not searched for, since all that lies below the first would come before it.
        let has_more = !range.contains(cidr);
        return Cell { cidr, state: CellState::Child, first: Some((range, child.spec().name.clone())), has_more };
    }
    let (family, avoid) = (cidr.family(), CidrIndex::default());
    let before = cidr.first_bits().checked_sub(1).map(|bits| Cidr::from_bits(family, bits, family.width()));
    let next_free = || pool.free.rotate(&Wanted { family, length: family.width(), avoid: &avoid }, before);
    let has_room = || next_free().is_some_and(|address| cidr.contains(address));
    let held =
        Vec::from_iter(ranges.clone().flat_map(|range| space.held().overlapping(window(range))).take(most_blocks));
    if let Some(&(block, owner)) = held.first() {
        let state = match () {
            () if held.windows(2).any(|pair| pair[0].0.overlaps(pair[1].0) && pair[0].1 != pair[1].1) => {
                CellState::Conflict
            }
            () if has_room() => CellState::PartlyHeld,
            () => CellState::Held,
        };
        return Cell { cidr, state, first: Some((block, owner.to_string())), has_more: held.len() > 1 };
    }
    plain(match () {
        () if ranges.clone().any(|range| space.cooling().overlapping(window(range)).next().is_some()) => {
            CellState::Cooling
        }
        () if has_room() => CellState::Free,
        () if spec.draining || ranges.any(|range| spec.draining_ranges.contains(range)) => CellState::Draining,
        () => CellState::Excluded,
    })
}
