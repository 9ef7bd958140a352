//! The CSV files that teams keep: owner, CIDR and space columns, and any others as labels.

mod mask;

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::IpAddr,
};

use cidrd::{Allocation, Cidr, Labels};

use crate::terminal::is_dangerous;

const DELIMITERS: [u8; 3] = *b",;\t";
/// A cell that starts with one of these is a formula to a spreadsheet, unless an apostrophe comes first.
const FORMULA_STARTS: [char; 4] = ['=', '+', '-', '@'];

/// The rows of one owner.
#[derive(Debug, PartialEq)]
pub struct Entry {
    /// The first of them, as a spreadsheet numbers it.
    pub row: usize,
    pub space: String,
    pub owner: String,
    pub blocks: Vec<Cidr>,
    pub labels: Labels,
    /// The rows that give one address, though it looks like the start of a network.
    pub maskless_networks: Vec<(usize, IpAddr)>,
}

/// A row's number, and what is wrong with it.
pub type Problem = (usize, String);

struct Row {
    number: usize,
    cells: Vec<String>,
    has_open_quote: bool,
}

#[derive(PartialEq)]
enum Column {
    Owner,
    Cidr,
    Space,
    Label(String),
    Unnamed,
}

/// Rows that name no space are in `default_space`.
pub fn read(text: &str, default_space: &str) -> (Vec<Entry>, Vec<Problem>) {
    // The delimiter is the one that gives a header.
    let is_header =
        |row: &Row| ["owner", "cidr"].iter().all(|name| row.cells.iter().any(|cell| cell.eq_ignore_ascii_case(name)));
    let found = DELIMITERS.into_iter().find_map(|delimiter| {
        let mut rows = rows(text, delimiter);
        Some((rows.find(is_header)?, rows))
    });
    let Some((header, rows)) = found else {
        return (
            Vec::new(),
            vec![(1, "found no header with the columns owner and cidr, between commas, semicolons or tabs".into())],
        );
    };
    let columns = match columns(&header.cells) {
        Ok(columns) => columns,
        Err(problem) => return (Vec::new(), vec![(header.number, problem)]),
    };
    let (mut entries, mut problems, mut by_owner) = (Vec::<Entry>::new(), Vec::new(), HashMap::new());
    for row in rows.filter(|row| row.cells.iter().any(|cell| !cell.is_empty())) {
        let key = |entry: &Entry| (entry.space.clone(), entry.owner.clone());
        let outcome = entry(&row, &columns, default_space).and_then(|entry| match by_owner.get(&key(&entry)) {
            Some(&at) => merge(&mut entries[at], entry),
            None => {
                by_owner.insert(key(&entry), entries.len());
                entries.push(entry);
                Ok(())
            }
        });
        problems.extend(outcome.err().map(|problem| (row.number, problem)));
    }
    if entries.is_empty() && problems.is_empty() {
        problems.push((header.number, "there are no rows below the header".into()));
    }
    (entries, problems)
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let mut reader =
        csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut record, mut number, mut start) = (csv::StringRecord::new(), 0, 0);
    std::iter::from_fn(move || {
        // The text is in memory and valid, and rows may be of any length, so reading cannot fail.
        reader.read_record(&mut record).ok().filter(|&found| found)?;
        let end = reader.position().byte() as usize;
        let raw = text.get(start..end)?;
        // The reader skips empty lines, and may stop between a CR and its LF.
        let raw = if text[..start].ends_with('\r') { raw.strip_prefix('\n').unwrap_or(raw) } else { raw };
        let skipped = &raw[..raw.len() - raw.trim_start_matches(['\r', '\n']).len()];
        number += 1 + skipped.replace("\r\n", "\n").len();
        start = end;
        let has_open_quote = raw.matches('"').count() % 2 == 1 && record.iter().any(|cell| cell.contains(['\r', '\n']));
        Some(Row { number, cells: record.iter().map(cell).collect(), has_open_quote })
    })
}

fn cell(text: &str) -> String {
    let text = text.trim();
    let is_guarded = |rest: &&str| rest.trim_start_matches('\'').trim_start().starts_with(FORMULA_STARTS);
    text.strip_prefix('\'').filter(is_guarded).unwrap_or(text).replace("\r\n", "\n")
}

fn columns(names: &[String]) -> Result<Vec<Column>, String> {
    let mut columns = Vec::new();
    for name in names {
        let lower = name.to_lowercase();
        let words = lower.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        let key = if Labels::is_valid_key(&lower) { lower.clone() } else { words.collect::<Vec<_>>().join("-") };
        let column = match &*key {
            _ if name.is_empty() => Column::Unnamed,
            "owner" => Column::Owner,
            "cidr" => Column::Cidr,
            "space" => Column::Space,
            _ if Labels::is_valid_key(&key) => Column::Label(key),
            _ => return Err(format!("the column {name:?} cannot name a label; use up to 63 ASCII letters and digits")),
        };
        if column != Column::Unnamed && columns.contains(&column) {
            return Err(format!("the column {name:?} stands twice; rename or remove one"));
        }
        columns.push(column);
    }
    Ok(columns)
}

fn entry(row: &Row, columns: &[Column], default_space: &str) -> Result<Entry, String> {
    if row.has_open_quote {
        return Err("a quotation mark is never closed".into());
    }
    let (owner, blocks, labels, maskless_networks) = Default::default();
    let (mut entry, mut cidr) =
        (Entry { row: row.number, space: default_space.to_owned(), owner, blocks, labels, maskless_networks }, None);
    for (at, cell) in row.cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
        match columns.get(at).unwrap_or(&Column::Unnamed) {
            Column::Owner => entry.owner.clone_from(cell),
            Column::Cidr => cidr = Some(cell),
            Column::Space => entry.space.clone_from(cell),
            Column::Label(key) => entry.labels.insert(key, cell),
            Column::Unnamed => return Err(format!("column {} has a value but no name in the header", at + 1)),
        }
    }
    if let Some(cell) = cidr {
        let block = mask::block_of(cell, &entry.labels)?;
        entry.blocks.push(block);
        if mask::may_be_missing(cell, block) {
            entry.maskless_networks.push((row.number, block.address()));
        }
    }
    match (entry.owner.is_empty(), entry.blocks.is_empty()) {
        (true, _) => Err("the owner is empty".into()),
        (false, true) => Err(format!("the CIDR of {:?} is empty", entry.owner)),
        (false, false) => Ok(entry),
    }
}

fn merge(first: &mut Entry, next: Entry) -> Result<(), String> {
    let owner = &next.owner;
    first.maskless_networks.extend(next.maskless_networks);
    for block in next.blocks {
        match first.blocks.iter().find(|other| other.family() == block.family()) {
            None => first.blocks.push(block),
            Some(&same) if same == block => {}
            Some(other) => {
                return Err(format!(
                    "{block} is a second {} block for {owner:?}, after {other}; give it an owner of its own",
                    block.family()
                ));
            }
        }
    }
    for (key, value) in next.labels.iter() {
        if let Some(other) = first.labels.get(key).filter(|&other| other != value) {
            return Err(format!(
                "{key} of {owner:?} is {value:?} here and {other:?} above; make them the same, or leave one empty"
            ));
        }
        first.labels.insert(key, value);
    }
    Ok(())
}

/// One row for each block, in the form that [`read`] takes.
pub fn write(allocations: &[Allocation]) -> io::Result<Vec<u8>> {
    let keys: BTreeSet<_> =
        allocations.iter().flat_map(|allocation| allocation.labels.iter()).map(|(key, _)| key).collect();
    // Always quoted, so that a spreadsheet which splits at semicolons finds no formula inside a cell.
    let mut writer = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(Vec::new());
    let fixed = ["owner", "cidr"];
    let is_taken = |key: &str| ["owner", "cidr", "space"].contains(&&*key.to_lowercase());
    let column = |key: &&str| if is_taken(key) { format!("label-{key}") } else { (*key).to_owned() };
    writer.write_record(fixed.map(str::to_owned).into_iter().chain(keys.iter().map(column)))?;
    for allocation in allocations {
        for cidr in allocation.cidrs() {
            let labels = keys.iter().map(|key| as_text(allocation.labels.get(key).unwrap_or_default()));
            writer.write_record([as_text(&allocation.owner), cidr.to_string()].into_iter().chain(labels))?;
        }
    }
    writer.into_inner().map_err(csv::IntoInnerError::into_error)
}

fn as_text(value: &str) -> String {
    let guard = if value.trim_start_matches('\'').trim_start().starts_with(FORMULA_STARTS) { "'" } else { "" };
    let safe = value
        .chars()
        .map(|c| if c != '\n' && is_dangerous(c) { c.escape_default().to_string() } else { c.to_string() });
    guard.to_owned() + &safe.collect::<String>()
}
