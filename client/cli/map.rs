//! `cidrctl map`: a pool's ranges as grids, in which every state has its own character.

use std::fmt::Write;

use cidrd::{
    AddressState, Block, Cidr, Count, Filter, FreeQuery, OUT_OF_SCOPE, Pool, PoolKind, PoolSpec, Reason, Span,
    cidr_index::CidrIndex,
};
use console::Style;
use futures::TryStreamExt;

use crate::{failure::Failure, session::Session, tables, terminal::note};

/// A grid has at most 2^10 cells, and 2^6 in a row.
const GRID_BITS: u8 = 10;
const ROW_BITS: u8 = 6;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cidrctl map pods\n  cidrctl map pods --within 10.32.0.0/18")]
pub struct Flags {
    pool: String,
    /// Draw only this part
    #[arg(long, value_name = "CIDR")]
    within: Option<Cidr>,
}

/// A cell shows the first of these that touches it, so that one block in a vast range is still seen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Conflict,
    Held,
    PartlyHeld,
    Cooling,
    Child,
    Excluded,
    /// Not free, for a reason that the caller cannot see.
    Withheld,
    Draining,
    Free,
}

impl State {
    const LEGEND: [Self; 8] = [
        Self::Held,
        Self::PartlyHeld,
        Self::Free,
        Self::Cooling,
        Self::Excluded,
        Self::Child,
        Self::Draining,
        Self::Conflict,
    ];

    fn look(self) -> (char, &'static str, Style) {
        let plain = Style::new();
        match self {
            Self::Conflict => ('!', "conflict", plain.red().bold()),
            Self::Held => ('#', "held", plain.green()),
            Self::PartlyHeld => ('+', "partly held", plain.green()),
            Self::Cooling => ('~', "cooling", plain.cyan()),
            Self::Child => ('c', "child pool", plain.magenta()),
            Self::Excluded => ('x', "excluded", plain.yellow()),
            Self::Withheld => ('?', "withheld", plain.yellow()),
            Self::Draining => ('-', "draining", plain.dim()),
            Self::Free => ('.', "free", plain.dim()),
        }
    }

    fn drawn(self) -> String {
        let (symbol, _, style) = self.look();
        style.apply_to(symbol).to_string()
    }
}

struct Grid {
    window: Cidr,
    cell_length: u8,
    rows: Vec<(Cidr, Vec<State>)>,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let pool = session.pool(&flags.pool).await?;
    let windows = windows(&pool.spec, flags.within)?;
    let free = free_blocks(session, &pool.spec, flags.within).await?;
    let mut marks = marks(session, &pool.spec, flags.within, &windows, free.is_some()).await?;
    let withheld = match free {
        Some(free) => gaps(&windows, free.into_iter().chain(marks.iter().map(|(cidr, _)| cidr)).collect()),
        None => {
            warn_of_hidden(session, &pool, &windows, &marks).await?;
            Vec::new()
        }
    };
    withheld.iter().for_each(|&cidr| marks.insert(cidr, State::Withheld));
    if !withheld.is_empty() {
        note("what is drawn as withheld is not free: the reason is outside your scope, or it changed just now");
    }
    let mut grids = Vec::new();
    for window in windows {
        let block_length = pool.spec.prefix_length(window.family());
        let grid = Grid::of(window, block_length, &marks);
        let closer = busy_part(&grid, block_length, &marks).map(|part| Grid::of(part, block_length, &marks));
        grids.extend([grid].into_iter().chain(closer));
    }
    let text = || {
        let legend = State::LEGEND.into_iter().chain(withheld.first().map(|_| State::Withheld));
        let legend = Vec::from_iter(legend.map(|state| format!("{} {}", state.drawn(), state.look().1)));
        let grids: String = grids.iter().map(Grid::drawn).collect();
        format!(
            "{}{grids}\n{}\n{}\n",
            tables::pools(std::slice::from_ref(&pool)),
            legend[..5].join("   "),
            legend[5..].join("   ")
        )
    };
    session.out.show(text, || serde_json::json!({"grids": Vec::from_iter(grids.iter().map(Grid::data))}))
}

/// The parts of a pool's ranges that `--within` asks for.
pub fn windows(spec: &PoolSpec, within: Option<Cidr>) -> Result<Vec<Cidr>, Failure> {
    let windows = spec.ranges.iter().filter_map(|&range| match within {
        Some(within) => range.overlaps(within).then(|| if range.contains(within) { within } else { range }),
        None => Some(range),
    });
    let windows = Vec::from_iter(windows);
    if windows.is_empty() {
        return Err(Failure::input(format!("--within is outside the ranges of pool {}", spec.name)));
    }
    Ok(windows)
}

/// `None` from a server that is too old to list them.
async fn free_blocks(session: &Session, spec: &PoolSpec, within: Option<Cidr>) -> Result<Option<Vec<Cidr>>, Failure> {
    let mut query = FreeQuery::new(&spec.space).pool(&spec.name);
    query.within = within;
    let pages = session.client.free_blocks(&query).map_ok(|page| Vec::from_iter(page.items.iter().map(|it| it.cidr)));
    match pages.try_concat().await {
        Err(error) if error.reason() == Reason::Unimplemented => Ok(None),
        blocks => Ok(Some(blocks?)),
    }
}

/// What is in `windows` and in none of `known`.
fn gaps(windows: &[Cidr], mut known: Vec<Cidr>) -> Vec<Cidr> {
    known.sort();
    known.dedup_by(|next, kept| kept.contains(*next));
    let (mut gaps, mut left) = (Vec::new(), windows.to_vec());
    while let Some(part) = left.pop() {
        let next = known.get(known.partition_point(|block| block.last_address() < part.address()));
        match next.filter(|block| block.overlaps(part)) {
            None => gaps.push(part),
            Some(block) if block.contains(part) => {}
            Some(_) => left.extend(parts(part, part.prefix_length() + 1)),
        }
    }
    gaps
}

/// Without a list of free blocks, whatever the caller cannot see is drawn as free.
async fn warn_of_hidden(
    session: &Session,
    Pool { spec, usage, .. }: &Pool,
    windows: &[Cidr],
    marks: &CidrIndex<State>,
) -> Result<(), Failure> {
    let has_children = usage.iter().any(|usage| usage.delegated != Count::default());
    let mut may_hide = spec.parent.as_deref() == Some(OUT_OF_SCOPE)
        || has_children && windows == spec.ranges && marks.iter().all(|(_, &state)| state != State::Child);
    for &window in windows {
        let mut pages = session.client.lookup_pages(&spec.space, window, None);
        may_hide = may_hide || pages.try_next().await?.is_some_and(|page| page.has_withheld);
    }
    if may_hide {
        note("what is outside your scope may be drawn as free, since the server cannot list free blocks; upgrade it");
    }
    Ok(())
}

/// What the caller can see in `windows`, which are parts of the pool's ranges. Nothing inside a child pool is fetched.
async fn marks(
    session: &Session,
    spec: &PoolSpec,
    within: Option<Cidr>,
    windows: &[Cidr],
    server_explains: bool,
) -> Result<CidrIndex<State>, Failure> {
    let client = &session.client;
    let mut filter = Filter::space(&spec.space);
    filter.address = within;
    let mut marks = CidrIndex::default();
    let children = client.child_pools(&filter, &spec.name).await?.items;
    children.iter().flat_map(|child| &child.spec.ranges).for_each(|&range| marks.insert(range, State::Child));
    let is_childs = |marks: &CidrIndex<State>, cidr| marks.containing(cidr).any(|(_, &state)| state == State::Child);
    let held = |block: &Block| if block.conflict { State::Conflict } else { State::Held };

    let mut pages = client.allocation_pages(filter.pool(&spec.name));
    while let Some(page) = pages.try_next().await? {
        for block in page.items.iter().flat_map(|it| &it.blocks).filter(|it| it.pool.as_ref() == Some(&spec.name)) {
            marks.insert(block.cidr, held(block));
        }
    }
    // A block that is larger than a range is not in the pool, and still takes the range's space.
    for window in windows {
        let holders = client.lookup(&spec.space, window.address().into(), None).await?.items;
        let is_around = |block: &&Block| block.cidr.contains(*window) && block.pool.as_ref() != Some(&spec.name);
        for block in holders.iter().flat_map(|it| &it.blocks).filter(is_around) {
            if !is_childs(&marks, block.cidr) {
                marks.insert(block.cidr, held(block));
            }
        }
    }
    for cidr in client.cooling_blocks(&spec.space, &spec.name).await? {
        if !is_childs(&marks, cidr) {
            marks.insert(cidr, State::Cooling);
        }
    }

    // Every pool around this one has all of its addresses, so any of them finds them all.
    let mut around = Filter::space(&spec.space);
    around.address = windows.first().map(|window| window.address().into());
    let around = client.find_pools(&around).await?.items;
    let parent =
        |child: &&PoolSpec| around.iter().map(|pool| &pool.spec).find(|it| Some(&it.name) == child.parent.as_ref());
    let lineage = || std::iter::successors(Some(spec), parent);
    let exclusions = lineage().flat_map(|spec| &spec.exclusions).copied().flat_map(Span::cidrs);
    // A slice has the gateway, network and broadcast addresses of the subnet that it is cut from.
    let subnet = lineage().take_while(|spec| spec.kind == PoolKind::Addresses).last();
    exclusions.for_each(|cidr| marks.insert(cidr, State::Excluded));
    // Under a hidden parent it may be a slice itself, and then the edges of its ranges are ordinary addresses.
    let is_unsure = server_explains
        && subnet.is_some_and(|it| it.parent.as_deref() == Some(OUT_OF_SCOPE) && it.gateways.is_empty());
    let reserved = Vec::from_iter(subnet.into_iter().flat_map(PoolSpec::reserved_addresses).map(Cidr::from));
    for address in reserved.into_iter().filter(|&address| windows.iter().any(|window| window.contains(address))) {
        let unheld = if is_unsure { client.lookup(&spec.space, address, None).await?.unheld } else { None };
        if !is_unsure || unheld.is_some_and(|it| matches!(it.state, AddressState::Reserved | AddressState::Gateway)) {
            marks.insert(address, State::Excluded);
        }
    }
    let draining = if spec.draining { &spec.ranges } else { &spec.draining_ranges };
    draining.iter().for_each(|&range| marks.insert(range, State::Draining));
    Ok(marks)
}

/// In a sparse range, the small part that has every block in use, if that can be drawn in more detail.
fn busy_part(grid: &Grid, block_length: u8, marks: &CidrIndex<State>) -> Option<Cidr> {
    let in_use = || marks.within(grid.window).filter(|(_, state)| **state <= State::Cooling).map(|(cidr, _)| cidr);
    let (first, last) = (in_use().next()?.first_bits(), in_use().map(Cidr::last_bits).max()?);
    let family = grid.window.family();
    let shared_bits = (first ^ last).leading_zeros() as u8 - (128 - family.width());
    let length = shared_bits.min(block_length.saturating_sub(ROW_BITS));
    (grid.cell_length < block_length && length > grid.window.prefix_length())
        .then(|| Cidr::from_bits(family, first, length))
}

fn parts(cidr: Cidr, length: u8) -> impl Iterator<Item = Cidr> {
    let family = cidr.family();
    let next = move |part: &Cidr| {
        (part.last_bits() < cidr.last_bits()).then(|| Cidr::from_bits(family, part.last_bits() + 1, length))
    };
    std::iter::successors(Some(Cidr::from_bits(family, cidr.first_bits(), length)), next)
}

impl Grid {
    fn of(window: Cidr, block_length: u8, marks: &CidrIndex<State>) -> Self {
        let cell_length = block_length.clamp(window.prefix_length(), window.prefix_length() + GRID_BITS);
        // IPv6 labels are long, and a row should fit in 80 columns.
        let row_bits = ROW_BITS - u8::from(window.family() == cidrd::Family::Ipv6);
        let row_length = cell_length.saturating_sub(row_bits).max(window.prefix_length());
        let rows = parts(window, row_length)
            .map(|row| (row, parts(row, cell_length).map(|cell| state_of(cell, marks)).collect()));
        Self { window, cell_length, rows: rows.collect() }
    }

    fn drawn(&self) -> String {
        let mut text =
            format!("\n{}, a /{} in each cell\n", Style::new().bold().apply_to(self.window), self.cell_length);
        let width = self.rows.iter().map(|(row, _)| row.address().to_string().len()).max().unwrap_or_default();
        for alike in self.rows.chunk_by(|(_, a), (_, b)| a == b) {
            let is_folded = alike.len() > 2;
            for (row, cells) in if is_folded { &alike[..1] } else { alike } {
                writeln!(
                    text,
                    "{:width$}  {}",
                    row.address().to_string(),
                    String::from_iter(cells.iter().map(|state| state.drawn()))
                )
                .ok();
            }
            if let Some((last, _)) = alike.last().filter(|_| is_folded) {
                writeln!(text, "{:width$}  ({} more rows alike, through {last})", "", alike.len() - 1).ok();
            }
        }
        text
    }

    fn data(&self) -> serde_json::Value {
        let cells = String::from_iter(self.rows.iter().flat_map(|(_, cells)| cells).map(|state| state.look().0));
        serde_json::json!({"cidr": self.window, "cellPrefixLength": self.cell_length, "cells": cells})
    }
}

fn state_of(cell: Cidr, marks: &CidrIndex<State>) -> State {
    let state = marks.overlapping(cell).map(|(_, &state)| state).min().unwrap_or(State::Free);
    // With no conflict, held blocks do not overlap, so their shares of the cell add up.
    let held = marks.overlapping(cell).filter(|(_, state)| **state == State::Held);
    let share: f64 =
        held.map(|(block, _)| 0.5f64.powi(block.prefix_length().saturating_sub(cell.prefix_length()).into())).sum();
    if state == State::Held && share < 1.0 { State::PartlyHeld } else { state }
}
