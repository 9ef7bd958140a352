//! What there is to say about a file's rows.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
};

use cidrd::wire::listed;

use crate::{
    failure::Failure,
    spreadsheet::{Header, Problem, Reading},
    terminal::note,
};

/// Of the rows past these, only the numbers are given. With that line, it is as many as [`Failure`] shows.
const EXPLAINED: usize = 49;

pub struct Report<'a> {
    path: &'a Path,
    /// Any of these stops the whole file.
    pub problems: Vec<Problem>,
    /// Each with the rows that it is about.
    warnings: HashMap<String, Vec<usize>>,
    /// The columns that have become labels.
    label_keys: BTreeSet<String>,
}

impl<'a> Report<'a> {
    pub fn new(path: &'a Path) -> Self {
        Self { path, problems: Vec::new(), warnings: HashMap::new(), label_keys: BTreeSet::new() }
    }

    pub fn place(&self, row: Option<usize>) -> String {
        let file = self.path.display();
        row.map_or_else(|| file.to_string(), |row| format!("{file}: row {row}"))
    }

    /// Rows with the same warning share one line.
    pub fn warn(&mut self, row: usize, warning: impl Into<String>) {
        self.warnings.entry(warning.into()).or_default().push(row);
    }

    /// Takes over what reading the file gave.
    pub fn add(&mut self, reading: Result<Reading, Failure>) -> Result<Header, Failure> {
        let Reading { header, problems, warnings } = reading.inspect_err(|_| note("nothing was adopted"))?;
        self.problems.extend(problems);
        warnings.into_iter().for_each(|(row, warning)| self.warn(row, warning));
        Ok(header)
    }

    pub fn saw_labels(&mut self, labels: &cidrd::Labels) {
        for (key, _) in labels.iter() {
            if !self.label_keys.contains(key) {
                self.label_keys.insert(key.to_owned());
            }
        }
    }

    pub fn stop_at_problems(&mut self) -> Result<(), Failure> {
        if self.problems.is_empty() {
            return Ok(());
        }
        note("nothing was adopted");
        Err(self.failure())
    }

    /// Names the first problem of each row.
    pub fn failure(&mut self) -> Failure {
        self.problems.sort_by_key(|(row, _)| *row);
        self.problems.dedup_by_key(|(row, _)| *row);
        let (explained, rest) = self.problems.split_at(self.problems.len().min(EXPLAINED));
        let mut lines = Vec::from_iter(explained.iter().map(|(row, it)| format!("{}: {it}", self.place(Some(*row)))));
        if !rest.is_empty() {
            lines.push(format!("and {} more, in {}", rest.len(), row_numbers(rest.iter().map(|(row, _)| *row))));
        }
        Failure::Input(lines)
    }

    /// Prints the notes and warnings so far.
    pub fn flush(&mut self) {
        if !self.label_keys.is_empty() {
            note(format_args!("these columns become labels: {}", listed(std::mem::take(&mut self.label_keys))));
        }
        let mut warnings = Vec::from_iter(self.warnings.drain().map(|(text, rows)| (BTreeSet::from_iter(rows), text)));
        warnings.sort();
        warnings.into_iter().for_each(|(rows, text)| note(format_args!("warning: {}: {text}", row_numbers(rows))));
    }
}

/// Such as `rows 2-40, 43`, for rows in ascending order.
fn row_numbers(rows: impl IntoIterator<Item = usize>) -> String {
    let rows = Vec::from_iter(rows);
    let runs = rows.chunk_by(|a, b| a + 1 == *b).map(|run| match (run[0], run[run.len() - 1]) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    });
    format!("{} {}", if rows.len() == 1 { "row" } else { "rows" }, listed(runs))
}
