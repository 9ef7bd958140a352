//! `-o csv`.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, BufWriter, Seek, Write},
};

use cidrd::{Allocation, Pool, PoolSpec, Usage, wire::string};
use tempfile::SpooledTempFile;

use super::{
    cell,
    columns::{DESCRIPTION_HEADER, label_header},
};
use crate::failure::Failure;

/// Past this, waiting rows go to a temporary file.
const BYTES_IN_MEMORY: usize = 16 << 20;

const POOL_HEADER: [&str; 18] = [
    "space",
    "name",
    "parent",
    "kind",
    "family",
    "ranges",
    "gateways",
    "exclusions",
    "draining_ranges",
    "prefix_length",
    "total",
    "held",
    "free",
    "cooling",
    "excluded",
    "conflicts",
    "state",
    "description",
];

/// Allocations, one row for each block, in the form that `adopt -f` reads.
///
/// The header names every label, so nothing can be printed until the last allocation is known.
pub struct AllocationsCsv {
    /// Owner, CIDR and description, and then each label's key and value.
    rows: csv::Writer<SpooledTempFile>,
    keys: BTreeSet<String>,
    has_descriptions: bool,
}

impl AllocationsCsv {
    pub fn new() -> Self {
        let rows = csv::WriterBuilder::new().flexible(true).from_writer(SpooledTempFile::new(BYTES_IN_MEMORY));
        Self { rows, keys: BTreeSet::new(), has_descriptions: false }
    }

    pub fn push(&mut self, allocation: &Allocation) -> Result<(), Failure> {
        self.has_descriptions |= !allocation.description.is_empty();
        for (key, _) in allocation.labels.iter() {
            if !self.keys.contains(key) {
                self.keys.insert(key.to_owned());
            }
        }
        for cidr in allocation.cidrs() {
            let fixed = [cell::write(&allocation.owner), cidr.to_string(), optional(&allocation.description)];
            let labels = allocation.labels.iter().flat_map(|(key, value)| [key.to_owned(), cell::write(value)]);
            let written = self.rows.write_record(fixed.into_iter().chain(labels));
            written.map_err(io_error).map_err(Failure::io("keep the rows in a temporary file, under $TMPDIR"))?;
        }
        Ok(())
    }

    /// Prints the header and the rows.
    pub fn finish(self) -> Result<(), Failure> {
        self.write_to(BufWriter::new(io::stdout().lock())).map_err(io_error).map_err(Failure::io("write CSV"))
    }

    fn write_to(self, out: impl Write) -> csv::Result<()> {
        let mut rows = self.rows.into_inner().map_err(csv::IntoInnerError::into_error)?;
        rows.rewind()?;
        let (mut out, fixed) = (writer(out), 2 + usize::from(self.has_descriptions));
        let header = ["owner", "cidr", DESCRIPTION_HEADER].into_iter().take(fixed).map(str::to_owned);
        out.write_record(header.chain(self.keys.iter().map(|key| label_header(key, &["owner", "cidr", "space"]))))?;
        for row in csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(rows).records() {
            let row = row?;
            let labels: BTreeMap<_, _> = row.iter().skip(3).step_by(2).zip(row.iter().skip(4).step_by(2)).collect();
            let labels = self.keys.iter().map(|key| labels.get(&**key).copied().unwrap_or_default());
            out.write_record(row.iter().take(fixed).chain(labels))?;
        }
        Ok(out.flush()?)
    }
}

/// Prints one row for each pool and family.
pub fn write_pools(pools: &[Pool]) -> Result<(), Failure> {
    pools_to(pools, BufWriter::new(io::stdout().lock())).map_err(io_error).map_err(Failure::io("write CSV"))
}

fn pools_to(pools: &[Pool], out: impl Write) -> csv::Result<()> {
    let keys: BTreeSet<_> = pools.iter().flat_map(|pool| pool.spec.labels.iter()).map(|(key, _)| key).collect();
    let mut out = writer(out);
    let labels = keys.iter().map(|key| label_header(key, &POOL_HEADER));
    out.write_record(POOL_HEADER.map(str::to_owned).into_iter().chain(labels))?;
    for Pool { spec, usage, .. } in pools {
        for usage in usage {
            let labels = keys.iter().map(|key| string(spec.labels.get(key).map(cell::write)));
            out.write_record(pool_row(spec, usage).into_iter().chain(labels))?;
        }
    }
    Ok(out.flush()?)
}

fn pool_row(spec: &PoolSpec, usage: &Usage) -> [String; POOL_HEADER.len()] {
    fn spaced<T: ToString>(items: &[T], is_wanted: impl Fn(&T) -> bool) -> String {
        Vec::from_iter(items.iter().filter(|item| is_wanted(item)).map(T::to_string)).join(" ")
    }
    let family = usage.family;
    let state = crate::tables::state(spec);
    [
        spec.space.clone(),
        spec.name.clone(),
        string(spec.parent.as_ref()),
        spec.kind.to_string(),
        family.to_string(),
        spaced(&spec.ranges, |range| range.family() == family),
        spaced(&spec.gateways, |&gateway| cidrd::Family::of(gateway) == family),
        spaced(&spec.exclusions, |span| cidrd::Family::of(span.first()) == family),
        spaced(&spec.draining_ranges, |range| range.family() == family),
        usage.prefix_length.to_string(),
        usage.total.to_string(),
        usage.held.to_string(),
        usage.free.to_string(),
        usage.cooling.to_string(),
        usage.excluded.to_string(),
        usage.conflicts.to_string(),
        state.into(),
        optional(&spec.description),
    ]
}

/// Always quoted, so that a spreadsheet which splits at semicolons finds no formula inside a cell.
fn writer<W: Write>(out: W) -> csv::Writer<W> {
    csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(out)
}

fn optional(text: &str) -> String {
    if text.is_empty() { String::new() } else { cell::write(text) }
}

/// Keeps the kind, which tells a closed pipe from a failure.
fn io_error(error: csv::Error) -> io::Error {
    match error.kind() {
        csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
        _ => error.into(),
    }
}
