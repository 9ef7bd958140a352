//! `cidrctl pool list`.

use cidrd::{
    Filter, Pool, Selector, Usage, proto,
    wire::{Encode, string},
};
use console::{measure_text_width, truncate_str};

use crate::{
    failure::Failure,
    output::{Format, json},
    session::Session,
    spreadsheet::write_pools,
    tables,
    terminal::{note, table},
};

const WIDTH: usize = 80;
/// Between two columns.
const GAP: usize = 2;
/// A name that is shortened keeps at least this much.
const SHORTEST: usize = 8;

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
    session.out.show(|| if session.out.is_wide { tables::pools(&list.items) } else { narrow(&list.items) }, reply)
}

struct Column {
    name: &'static str,
    cells: Vec<String>,
}

impl Column {
    fn width(&self) -> usize {
        self.cells.iter().map(|cell| measure_text_width(cell)).chain([self.name.len()]).max().unwrap_or_default()
    }
}

/// A table of at most 80 columns. Figures make way before names are shortened.
fn narrow(pools: &[Pool]) -> String {
    let rows = Vec::from_iter(pools.iter().flat_map(|pool| pool.usage.iter().map(move |usage| (pool, usage))));
    let column = |name, cell: fn(&Pool, &Usage) -> String| Column {
        name,
        cells: rows.iter().map(|(pool, usage)| cell(pool, usage)).collect(),
    };
    let mut columns = vec![
        column("SPACE", |pool, _| pool.spec.space.clone()),
        column("NAME", |pool, _| pool.spec.name.clone()),
        column("PARENT", |pool, _| string(pool.spec.parent.as_ref())),
        column("RANGES", first_range),
        column("BLOCK", |_, usage| format!("/{}", usage.prefix_length)),
        column("HELD", |_, usage| usage.held.to_string()),
        column("FREE", |_, usage| tables::count(&usage.free)),
        column("FULL", |_, usage| string(usage.fullness().map(tables::percent))),
        column("CONFLICTS", |_, usage| usage.conflicts.to_string()),
        column("STATE", |pool, _| tables::state(&pool.spec).into()),
    ];
    for (name, usual) in [("SPACE", cidrd::DEFAULT_SPACE), ("PARENT", ""), ("CONFLICTS", "0")] {
        columns.retain(|column| column.name != name || column.cells.iter().any(|cell| cell != usual));
    }
    let excess =
        |columns: &[Column]| columns.iter().map(|it| it.width() + GAP).sum::<usize>().saturating_sub(WIDTH + GAP);
    if excess(&columns) > 0 {
        note("some of the table is left out to fit 80 columns; -o wide shows all of it");
    }
    for names in [&["BLOCK", "FREE"][..], &["HELD"]] {
        if excess(&columns) > 0 {
            columns.retain(|column| !names.contains(&column.name));
        }
    }
    for name in ["PARENT", "SPACE", "RANGES", "NAME"] {
        let excess = excess(&columns);
        for column in columns.iter_mut().filter(|column| column.name == name) {
            let width = column.width().saturating_sub(excess).max(if name == "RANGES" { 18 } else { SHORTEST });
            column.cells.iter_mut().for_each(|cell| *cell = truncate_str(cell, width, "~").into_owned());
        }
    }
    let header = columns.iter().map(|column| column.name.to_owned()).collect();
    let body = (0..rows.len()).map(|row| columns.iter().map(|column| column.cells[row].clone()).collect());
    table([header].into_iter().chain(body))
}

/// With the number of further ones.
fn first_range(pool: &Pool, usage: &Usage) -> String {
    match &tables::ranges(&pool.spec, usage.family)[..] {
        [first, rest @ ..] if !rest.is_empty() => format!("{first} +{}", rest.len()),
        all => all.concat(),
    }
}
