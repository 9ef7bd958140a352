//! A list of any length, printed as it arrives.

use serde_json::Value;

use crate::{
    failure::Failure,
    output::{Format, json_text, yaml_item, yaml_text},
    terminal::{escaped, write},
};

/// A table's columns are measured on this many rows. A later row that needs more room widens them from there on.
const MEASURED_ROWS: usize = 10_000;
const BUFFER_BYTES: usize = 64 << 10;

/// A table, or an object whose first field is the list.
pub struct Listing {
    format: Format,
    field: &'static str,
    table: Table,
    count: usize,
    buffer: String,
}

struct Table {
    columns: Vec<Column>,
    /// `None` once the header is printed.
    first_rows: Option<Vec<Vec<String>>>,
    all_spaces: bool,
}

struct Column {
    name: &'static str,
    width: usize,
    is_shown: bool,
}

impl Listing {
    /// A column whose name is in brackets is left out of a short table if it is empty. So is `[SPACE]` if it has only
    /// the default space.
    pub fn new(format: Format, field: &'static str, columns: &'static str) -> Self {
        let column = |written: &'static str| {
            let name = written.trim_matches(['[', ']']);
            Column { name, width: name.len(), is_shown: name == written }
        };
        let table = Table {
            columns: columns.split(' ').map(column).collect(),
            first_rows: Some(Vec::new()),
            all_spaces: false,
        };
        Self { format, field, table, count: 0, buffer: String::new() }
    }

    /// Whether rows may come from any space. Only then does a long table need `[SPACE]` for the rows yet to come.
    pub fn all_spaces(mut self, all_spaces: bool) -> Self {
        self.table.all_spaces = all_spaces;
        self
    }

    /// How many items it has been given.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn push(&mut self, row: impl FnOnce() -> Vec<String>, data: impl FnOnce() -> Value) -> Result<(), Failure> {
        let (field, is_first) = (self.field, self.count == 0);
        self.count += 1;
        match self.format {
            Format::Json => {
                self.buffer += &if is_first { format!("{{\n  \"{field}\": [") } else { ",".into() };
                for line in json_text(format!("{:#}", data())).lines() {
                    self.buffer.extend(["\n    ", line]);
                }
            }
            Format::Yaml => {
                self.buffer += &if is_first { format!("{field}:\n") } else { String::new() };
                self.buffer += &yaml_item(data())?;
            }
            Format::Table | Format::Wide | Format::Csv => self.table.push(row(), &mut self.buffer),
        }
        if self.buffer.len() >= BUFFER_BYTES {
            write(std::mem::take(&mut self.buffer).as_bytes())?;
        }
        Ok(())
    }

    /// `whole` is the object with an empty list.
    pub fn finish(mut self, mut whole: Value) -> Result<(), Failure> {
        let field = self.field;
        match self.format {
            Format::Json if self.count == 0 => self.buffer = json_text(format!("{whole:#}\n")),
            Format::Yaml if self.count == 0 => self.buffer = yaml_text(&whole)?,
            Format::Json => {
                let text = json_text(format!("{whole:#}\n"));
                self.buffer.extend(["\n  ", text.trim_start_matches(&format!("{{\n  \"{field}\": ["))]);
            }
            Format::Yaml => {
                whole.as_object_mut().into_iter().for_each(|fields| drop(fields.shift_remove(field)));
                if whole.as_object().is_some_and(|rest| !rest.is_empty()) {
                    self.buffer += &yaml_text(&whole)?;
                }
            }
            Format::Table | Format::Wide | Format::Csv => self.table.print_first_rows(&mut self.buffer),
        }
        write(self.buffer.as_bytes())
    }
}

impl Table {
    fn push(&mut self, row: Vec<String>, out: &mut String) {
        let row = Vec::from_iter(row.iter().map(|cell| escaped(cell)));
        for (column, cell) in self.columns.iter_mut().zip(&row) {
            column.width = column.width.max(console::measure_text_width(cell));
            column.is_shown |= cell != if column.name == "SPACE" { cidrd::DEFAULT_SPACE } else { "" };
        }
        let Some(first_rows) = &mut self.first_rows else { return self.print(&row, out) };
        first_rows.push(row);
        if first_rows.len() > MEASURED_ROWS {
            // There is no telling what the rest will need.
            self.columns.iter_mut().for_each(|column| column.is_shown |= self.all_spaces || column.name != "SPACE");
            self.print_first_rows(out);
        }
    }

    fn print_first_rows(&mut self, out: &mut String) {
        let Some(rows) = self.first_rows.take() else { return };
        let header = Vec::from_iter(self.columns.iter().map(|column| column.name.to_owned()));
        [header].iter().chain(&rows).for_each(|row| self.print(row, out));
    }

    fn print(&self, row: &[String], out: &mut String) {
        let mut line = String::new();
        for (column, cell) in self.columns.iter().zip(row).filter(|(column, _)| column.is_shown) {
            let cell = if cell.is_empty() { "-" } else { cell };
            line.extend([&console::pad_str(cell, column.width, console::Alignment::Left, None), "  "]);
        }
        out.extend([line.trim_end(), "\n"]);
    }
}
