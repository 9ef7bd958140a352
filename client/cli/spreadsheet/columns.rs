//! What each column is called, once the flags have had their say.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

use cidrd::{Labels, wire::excerpt};

use super::{
    row::{Row, StrayQuote, Table},
    sheet::Spreadsheet,
};
use crate::{failure::Failure, input, terminal::note};

/// Prefixed, since a column named `description` is read as a label.
pub(super) const DESCRIPTION_HEADER: &str = "cidrd:description";
/// What follows this in a header is a label's key, letter for letter.
const LABEL_PREFIX: &str = "label:";
const OPEN_QUOTE: &str = "a quotation mark is never closed";
const HIDES_ROW: &str = "a quotation mark takes the next row into its cell; remove it, or if that is meant, \
    put every cell of this row in quotation marks";
const MAY_HIDE_ROW: &str =
    "a quoted cell has a line that looks like a row, and is read as text; look for a stray quotation mark";
const ABOVE_HEADER: &str = "left out, since it stands above the header; move the header to the top";

/// A row's number, as a spreadsheet counts, and what there is to say about it.
pub type Problem = (usize, String);

#[derive(clap::Args)]
pub struct Layout {
    /// Read the column HEADER as NAME: owner, cidr, space, mask, description, or a label's key
    #[arg(long, requires = "file", conflicts_with = "owner", value_name = "NAME=HEADER", value_parser = renaming)]
    column: Vec<(String, String)>,
    /// Leave this column out
    #[arg(long, requires = "file", conflicts_with = "owner", value_name = "HEADER", value_parser = input::name)]
    ignore_column: Vec<String>,
    /// The sheet to read, if a workbook has several
    #[arg(long, requires = "file", conflicts_with = "owner", value_name = "NAME", value_parser = input::name)]
    sheet: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Column {
    /// A label, unless the reader takes it for something else.
    Named(String),
    Label(String),
    Description,
    Ignored,
}

pub struct Header {
    pub row: usize,
    /// By position.
    columns: BTreeMap<usize, Column>,
}

/// What is left to say once the rows are read.
pub struct Reading {
    pub header: Header,
    /// The rows that failed.
    pub problems: Vec<Problem>,
    pub warnings: Vec<(usize, &'static str)>,
}

/// The cells of a row that are not blank.
pub struct Record<'a> {
    pub row: usize,
    pub header: &'a Header,
    pub description: String,
    named: Vec<(&'a str, String)>,
    labels: Vec<(&'a str, String)>,
}

impl Layout {
    /// Whether `--column` gives a column this name.
    pub fn gives_name(&self, name: &str) -> bool {
        self.column.iter().any(|(given, _)| given == name)
    }

    /// Gives `each` the rows below the first that `is_header` accepts.
    ///
    /// `expected` says what a header has. Empty rows, and repeats of the header, are passed over.
    pub fn read(
        &self,
        path: &Path,
        is_header: impl Fn(&Header) -> bool,
        expected: &str,
        mut each: impl FnMut(Record) -> Result<(), String>,
    ) -> Result<Reading, Failure> {
        let unreadable = |problem| input::unreadable(path, problem);
        let at_row = |row, problem: &str| Failure::input(format!("{}: row {row}: {problem}", path.display()));
        let mut file = Spreadsheet::open(path, self.sheet.as_deref())?;
        let Some(Table { above, header: first, below }) =
            file.split(|row| is_header(&self.header(row))).map_err(unreadable)?
        else {
            let given = String::from_iter(self.column.iter().map(|(name, it)| format!(", with {it:?} as {name}")));
            return Err(at_row(1, &format!("found no header{given}; {expected}")));
        };
        let header = self.header(&first);
        self.check(&first, &header).map_err(|problem| at_row(header.row, &problem))?;
        let (mut problems, mut is_empty) = (Vec::new(), true);
        // A title may be the address of the subnet that the sheet is about.
        let is_data = |row: &&Row| {
            row.stray_quote.is_some() || (row.has_address() && (row.cells.len() > 1 || first.cells.len() == 1))
        };
        let mut warnings = Vec::from_iter(above.iter().filter(is_data).map(|row| (row.number, ABOVE_HEADER)));
        for row in below {
            let row = row.map_err(unreadable)?;
            if !row.cells.is_empty() && row.cells != first.cells {
                let number = row.number;
                warnings.extend((row.stray_quote == Some(StrayQuote::MayHideRow)).then_some((number, MAY_HIDE_ROW)));
                problems.extend(header.record(row).and_then(&mut each).err().map(|problem| (number, problem)));
                is_empty = false;
            }
        }
        if is_empty {
            note(format_args!("{} has 0 rows below its header", path.display()));
        }
        Ok(Reading { header, problems, warnings })
    }

    fn check(&self, row: &Row, header: &Header) -> Result<(), String> {
        if row.stray_quote.is_some() {
            return Err(OPEN_QUOTE.into());
        }
        let mentioned = || self.column.iter().map(|(_, header)| header).chain(&self.ignore_column);
        for wanted in mentioned() {
            if !row.cells.iter().any(|(_, cell)| is_same(cell, wanted)) {
                return Err(format!("the header has no column {wanted:?}"));
            }
            if mentioned().filter(|other| is_same(other, wanted)).count() > 1 {
                return Err(format!("the flags name the column {wanted:?} twice; give it one meaning"));
            }
        }
        let mut seen = HashSet::new();
        for (at, cell) in &row.cells {
            let problem = match &header.columns[at] {
                Column::Ignored => continue,
                Column::Named(key) | Column::Label(key) if !Labels::is_valid_key(key) => {
                    "cannot name a label; give it up to 63 ASCII letters and digits with --column, or use --ignore-column"
                }
                column if !seen.insert(column) => "stands twice; rename or remove one",
                _ => continue,
            };
            return Err(format!("the column {:?} {problem}", excerpt(cell)));
        }
        Ok(())
    }

    fn header(&self, row: &Row) -> Header {
        Header { row: row.number, columns: row.cells.iter().map(|(at, cell)| (*at, self.column(cell))).collect() }
    }

    fn column(&self, header: &str) -> Column {
        if self.ignore_column.iter().any(|ignored| is_same(header, ignored)) {
            return Column::Ignored;
        }
        if let Some((name, _)) = self.column.iter().find(|(_, renamed)| is_same(header, renamed)) {
            return if name == "description" { Column::Description } else { Column::Named(name.clone()) };
        }
        if let Some(key) = header.strip_prefix(LABEL_PREFIX).filter(|key| Labels::is_valid_key(key)) {
            return Column::Label(key.to_owned());
        }
        match key(header) {
            _ if header.eq_ignore_ascii_case(DESCRIPTION_HEADER) => Column::Description,
            // A flag has given its name to another column.
            key if self.column.iter().any(|(name, _)| *name == key) => Column::Label(key),
            key => Column::Named(key),
        }
    }
}

impl Header {
    pub fn has(&self, name: &str) -> bool {
        self.columns.values().any(|column| matches!(column, Column::Named(key) if is_named(key, name)))
    }

    fn record(&self, row: Row) -> Result<Record<'_>, String> {
        match row.stray_quote {
            Some(StrayQuote::NeverClosed) => return Err(OPEN_QUOTE.into()),
            Some(StrayQuote::HidesRow) => return Err(HIDES_ROW.into()),
            Some(StrayQuote::MayHideRow) | None => {}
        }
        let (description, named, labels) = Default::default();
        let mut record = Record { row: row.number, header: self, description, named, labels };
        for (at, cell) in row.cells {
            match self.columns.get(&at) {
                Some(Column::Named(key)) => record.named.push((key, cell)),
                Some(Column::Label(key)) => record.labels.push((key, cell)),
                Some(Column::Description) => record.description = cell,
                Some(Column::Ignored) => {}
                None => return Err(format!("column {} has a value but no name in the header", at + 1)),
            }
        }
        Ok(record)
    }
}

impl<'a> Record<'a> {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.named.iter().find(|(key, _)| is_named(key, name)).map(|(_, cell)| &**cell)
    }

    /// A cell that is taken becomes no label.
    pub fn take(&mut self, name: &str) -> Option<String> {
        let at = self.named.iter().position(|(key, _)| is_named(key, name))?;
        Some(self.named.swap_remove(at).1)
    }

    /// Gives back a cell that was taken.
    pub fn put(&mut self, name: &'a str, cell: String) {
        self.named.push((name, cell));
    }

    /// The cells that were not taken.
    pub fn labels(&self) -> Result<Labels, String> {
        let labels: Labels = self.named.iter().chain(&self.labels).map(|(key, cell)| (*key, cell)).collect();
        let is_lost = |(key, cell): &&(&str, String)| labels.get(key) != Some(cell);
        match self.named.iter().find(is_lost) {
            Some((key, _)) => Err(format!("two columns give the label {key}; use --ignore-column on one")),
            None => Ok(labels),
        }
    }
}

/// The header that is read back as exactly this label, beside the columns that are `taken`.
pub(super) fn label_header(key: &str, taken: &[&str]) -> String {
    if key.contains(char::is_uppercase) || taken.contains(&key) { format!("{LABEL_PREFIX}{key}") } else { key.into() }
}

/// `Cost Centre` is `cost-centre`.
fn key(header: &str) -> String {
    let lower = header.to_lowercase();
    if Labels::is_valid_key(&lower) {
        return lower;
    }
    Vec::from_iter(lower.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())).join("-")
}

fn is_same(header: &str, typed: &str) -> bool {
    header == typed.trim() || Some(key(header)).filter(|key| !key.is_empty()) == Some(key(typed))
}

/// `dns_name` counts as `dns-name`.
fn is_named(key: &str, name: &str) -> bool {
    key.len() == name.len() && key.bytes().map(|byte| if byte == b'_' { b'-' } else { byte }).eq(name.bytes())
}

fn renaming(text: &str) -> Result<(String, String), &'static str> {
    let (name, header) = text.split_once('=').ok_or("write NAME=HEADER, such as owner=Hostname")?;
    match (key(name.trim()), header.trim()) {
        (_, "") => Err("the header is empty"),
        (name, header) if Labels::is_valid_key(&name) => Ok((name, header.to_owned())),
        _ => Err("the name must be ASCII letters and digits, such as owner in owner=Hostname"),
    }
}
