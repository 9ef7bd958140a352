//! `cidrctl map`: a pool's ranges as grids, in which every state has its own character.

use std::fmt::Write;

use cidrd::{Cidr, Filter, Pool, Span, cidr_index::CidrIndex};
use console::Style;

use crate::{failure::Failure, session::Session, tables};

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
    Draining,
    Free,
}

impl State {
    const ALL: [Self; 8] = [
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
    let marks = marks(session, &pool).await?;
    let windows = pool.spec.ranges.iter().filter_map(|&range| match flags.within {
        Some(within) => range.overlaps(within).then(|| if range.contains(within) { within } else { range }),
        None => Some(range),
    });
    let mut grids = Vec::new();
    for window in windows {
        let block_length = pool.spec.prefix_length(window.family());
        let grid = Grid::of(window, block_length, &marks);
        let closer = busy_part(&grid, block_length, &marks).map(|part| Grid::of(part, block_length, &marks));
        grids.extend([grid].into_iter().chain(closer));
    }
    if grids.is_empty() {
        return Err(Failure::input(format!("--within is outside the ranges of pool {}", pool.spec.name)));
    }
    let text = || {
        let legend = State::ALL.map(|state| format!("{} {}", state.drawn(), state.look().1));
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

async fn marks(session: &Session, Pool { spec, .. }: &Pool) -> Result<CidrIndex<State>, Failure> {
    let mut marks = CidrIndex::default();
    let pools = session.client.list_pools(Some(&spec.space)).await?.items;
    let children = pools.iter().filter(|pool| pool.spec.parent.as_ref() == Some(&spec.name));
    children.flat_map(|child| &child.spec.ranges).for_each(|&range| marks.insert(range, State::Child));
    let is_childs = |marks: &CidrIndex<State>, cidr| marks.containing(cidr).any(|(_, &state)| state == State::Child);
    // A block that is larger than a range is in no pool, and still takes the range's space.
    for block in
        session.client.list_allocations(&Filter::space(&spec.space)).await?.items.iter().flat_map(|it| &it.blocks)
    {
        if !is_childs(&marks, block.cidr) {
            marks.insert(block.cidr, if block.conflict { State::Conflict } else { State::Held });
        }
    }
    for cidr in session.client.cooling_blocks(&spec.space, &spec.name).await? {
        if !is_childs(&marks, cidr) {
            marks.insert(cidr, State::Cooling);
        }
    }
    let parent = |child: &&cidrd::PoolSpec| {
        pools.iter().map(|pool| &pool.spec).find(|other| Some(&other.name) == child.parent.as_ref())
    };
    let exclusions =
        std::iter::successors(Some(spec), parent).flat_map(|spec| &spec.exclusions).copied().flat_map(Span::cidrs);
    let reserved = spec.reserved_addresses().map(Cidr::from);
    exclusions.chain(reserved).for_each(|cidr| marks.insert(cidr, State::Excluded));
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
