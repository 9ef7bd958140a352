//! `cidrctl pool list`.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal},
};

use cidrd::{
    Filter, Pool, Selector, Usage, proto,
    wire::{Encode, string},
};
use console::measure_text_width;

use crate::{
    failure::Failure,
    output::{Format, json},
    session::Session,
    spreadsheet::write_pools,
    tables::{self, AddressPools},
    terminal::{note, table},
};

const WIDTH: usize = 80;
/// Between two columns.
const GAP: usize = 2;
/// A name that is shortened keeps at least this much.
const SHORTEST: usize = 16;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cidrctl pool list --selector site=fra1\n  cidrctl pool list -o wide")]
pub struct Flags {
    /// Only those whose labels match, such as site=fra1,role!=lab
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// Those of every space
    #[arg(short = 'A', long)]
    all_spaces: bool,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let filter = if flags.all_spaces { Filter::all_spaces() } else { Filter::space(&session.space) };
    let list = session.client.find_pools(&filter.selector(flags.selector.unwrap_or_default())).await?;
    if session.out.format == Format::Csv {
        return write_pools(&list.items);
    }
    let reply = || {
        let (revision, epoch) = (list.revision.number(), list.revision.epoch().to_owned());
        let pools = list.items.iter().map(Encode::encode).collect();
        json(&proto::ListPoolsResponse { pools, revision, epoch, ..Default::default() })
    };
    // A script that reads a pipe needs whole names.
    let may_shorten = io::stdout().is_terminal();
    let text = || if session.out.is_wide { tables::pools(&list.items) } else { narrow(&list.items, may_shorten) };
    session.out.show(text, reply)
}

struct Column {
    name: &'static str,
    cells: Vec<String>,
}

impl Column {
    fn width(&self) -> usize {
        self.cells.iter().map(|cell| measure_text_width(cell)).chain([self.name.len()]).max().unwrap_or_default()
    }

    fn different_cells(&self) -> usize {
        BTreeSet::from_iter(&self.cells).len()
    }

    /// Cut in the middle, unless that leaves too little or makes two names alike.
    fn shortened(&self, by: usize) -> Option<Self> {
        let width = self.width().checked_sub(by).filter(|&width| width >= SHORTEST)?;
        let cut = |cell: &String| match Vec::from_iter(cell.chars()) {
            all if all.len() <= width => cell.clone(),
            all => all[..(width - 1) / 2].iter().chain(&['~']).chain(&all[all.len() - width / 2..]).collect(),
        };
        let short = Self { name: self.name, cells: self.cells.iter().map(cut).collect() };
        (short.different_cells() == self.different_cells()).then_some(short)
    }
}

enum Step {
    DropIfUniform,
    Drop,
    Shorten,
}

/// What makes room, in order, until the table fits. No range is ever cut, and NAME always stays.
const STEPS: [(Step, &[&str]); 11] = [
    (Step::DropIfUniform, &["SPACE"]),
    (Step::DropIfUniform, &["STATE"]),
    (Step::Drop, &["BLOCK", "FREE"]),
    (Step::Drop, &["HELD"]),
    (Step::Shorten, &["PARENT"]),
    (Step::Drop, &["PARENT"]),
    (Step::Shorten, &["NAME"]),
    (Step::Drop, &["FULL"]),
    (Step::Drop, &["CONFLICTS", "STATE"]),
    (Step::Shorten, &["NAME"]),
    (Step::Drop, &["RANGES"]),
];

/// A table of at most 80 columns, unless spaces and names alone need more.
fn narrow(pools: &[Pool], may_shorten: bool) -> String {
    let rows = Vec::from_iter(pools.iter().flat_map(|pool| pool.usage.iter().map(move |usage| (pool, usage))));
    let column = |name, cell: &dyn Fn(&Pool, &Usage) -> String| Column {
        name,
        cells: rows.iter().map(|(pool, usage)| cell(pool, usage)).collect(),
    };
    let address_pools = AddressPools::among(pools);
    let mut columns = vec![
        column("SPACE", &|pool, _| pool.spec.space.clone()),
        column("NAME", &|pool, _| pool.spec.name.clone()),
        column("PARENT", &|pool, _| string(pool.spec.parent.as_ref())),
        column("RANGES", &|pool, usage| first_of(&tables::ranges(&pool.spec, usage, &address_pools))),
        column("BLOCK", &|_, usage| format!("/{}", usage.prefix_length)),
        column("HELD", &|_, usage| usage.held.to_string()),
        column("FREE", &|_, usage| tables::count(&usage.free)),
        column("FULL", &|_, usage| string(usage.fullness().map(tables::percent))),
        column("CONFLICTS", &|_, usage| usage.conflicts.to_string()),
        column("STATE", &|pool, _| tables::state(&pool.spec).into()),
    ];
    for (name, usual) in [("SPACE", cidrd::DEFAULT_SPACE), ("PARENT", ""), ("CONFLICTS", "0")] {
        columns.retain(|column| column.name != name || column.cells.iter().any(|cell| cell != usual));
    }
    let excess =
        |columns: &[Column]| columns.iter().map(|it| it.width() + GAP).sum::<usize>().saturating_sub(WIDTH + GAP);
    if excess(&columns) > 0 {
        note("some of the table is left out to fit 80 columns; -o wide shows all of it");
    }
    for (step, names) in STEPS {
        let excess = excess(&columns);
        let change = |column: Column| match step {
            _ if excess == 0 || !names.contains(&column.name) => Some(column),
            Step::DropIfUniform => (column.different_cells() > 1).then_some(column),
            Step::Drop => None,
            Step::Shorten => Some(column.shortened(excess).filter(|_| may_shorten).unwrap_or(column)),
        };
        columns = columns.into_iter().filter_map(change).collect();
    }
    let not_open = pools.iter().filter(|pool| pool.spec.paused || pool.spec.draining).count();
    if not_open > 0 && columns.iter().all(|column| column.name != "STATE") {
        note(format_args!("{not_open} of these pools are paused or draining"));
    }
    let header = columns.iter().map(|column| column.name.to_owned()).collect();
    let row = |row: usize| Vec::from_iter(columns.iter().map(|column| column.cells[row].clone()));
    let mut body = Vec::from_iter((0..rows.len()).map(row));
    // Without RANGES, nothing tells a pool's two families apart.
    body.dedup();
    table([header].into_iter().chain(body))
}

/// With the number of further ones.
fn first_of(ranges: &[String]) -> String {
    match ranges {
        [first, rest @ ..] if !rest.is_empty() => format!("{first} +{}", rest.len()),
        all => all.concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::Column;

    #[test]
    fn names_are_cut_in_the_middle_and_never_until_they_are_alike() {
        let cut = |names: [&str; 2], by| {
            Column { name: "NAME", cells: names.map(str::to_owned).into() }.shortened(by).map(|it| it.cells.join(" "))
        };
        let vlans = ["emea-amsterdam-dc1-prod-storage-vlan101", "emea-amsterdam-dc1-prod-storage-vlan102"];
        assert_eq!(cut(vlans, 19).unwrap(), "emea-amst~ge-vlan101 emea-amst~ge-vlan102");
        assert_eq!(cut(vlans, 30), None);
        assert_eq!(cut([vlans[0], "emea-amsterdam-dc2-prod-storage-vlan101"], 19), None);
    }
}
