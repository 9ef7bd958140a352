//! The rows of an .xlsx or .xls file.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Display,
    io::{Cursor, Read},
};

use calamine::{Data, Dimensions, Reader, SheetType, Sheets, Xls, Xlsx};
use cidrd::wire::listed;

use super::{
    cell,
    row::{Row, Rows, Table, find_header},
    text::too_large,
};
use crate::terminal::note;

pub const MOST_BYTES: u64 = 256 << 20;
const XLSX_START: &[u8] = b"PK\x03\x04";
const XLS_START: &[u8] = &[0xd0, 0xcf, 0x11, 0xe0];

pub struct Workbook {
    file: Sheets<Cursor<Vec<u8>>>,
    /// The sheets to look in.
    names: Vec<String>,
}

/// A row and a column, from 0, and the value there.
type Cell = (usize, usize, Data);

impl Workbook {
    pub fn starts_with(first_bytes: &[u8]) -> bool {
        [XLSX_START, XLS_START].contains(&first_bytes)
    }

    /// With `only`, just the sheet of that name.
    pub fn open(file: impl Read, only: Option<&str>) -> Result<Self, String> {
        let mut bytes = Vec::new();
        if file.take(MOST_BYTES + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())? as u64 > MOST_BYTES {
            return Err(too_large(MOST_BYTES));
        }
        let file = if bytes.starts_with(XLS_START) {
            Sheets::Xls(Xls::new(Cursor::new(bytes)).map_err(damaged)?)
        } else {
            Sheets::Xlsx(Xlsx::new(Cursor::new(bytes)).map_err(damaged)?)
        };
        let worksheets = file.sheets_metadata().iter().filter(|sheet| sheet.typ == SheetType::WorkSheet);
        let mut names = Vec::from_iter(worksheets.map(|sheet| sheet.name.clone()));
        if let Some(only) = only {
            let found = names.iter().find(|name| name.trim().to_lowercase() == only.to_lowercase());
            names = vec![found.ok_or_else(|| format!("it has no sheet {only:?}, only {}", quoted(&names)))?.clone()];
        }
        Ok(Self { file, names })
    }

    /// The sheet is the one that has a header.
    pub fn split(&mut self, is_header: impl Fn(&Row) -> bool) -> Result<Option<Table<'_>>, String> {
        let (mut found, mut skipped) = (Vec::new(), Vec::new());
        for name in self.names.clone() {
            if find_header(self.rows(&name)?, &is_header)?.is_some() {
                found.push(name);
            } else if self.rows(&name)?.next().is_some() {
                skipped.push(name);
            }
        }
        let name = match &found[..] {
            [] => return Ok(None),
            [name] => name,
            _ => return Err(format!("the sheets {} each have a header; choose one with --sheet", quoted(&found))),
        };
        if !skipped.is_empty() {
            note(format_args!("these sheets have no such header, and are left out: {}", quoted(&skipped)));
        }
        let merged = match &mut self.file {
            Sheets::Xlsx(file) => file.merge_cells_by_sheet_name(name).map_err(damaged)?,
            Sheets::Xls(file) => file.merge_cells_by_sheet_name(name).map_err(damaged)?,
            _ => unreachable!("only these two are opened"),
        };
        find_header(fill_merged(self.rows(name)?, &merged), is_header)
    }

    fn rows(&mut self, sheet: &str) -> Result<Rows<'_>, String> {
        match &mut self.file {
            // Cell by cell, since one stray cell far from the others makes a whole range take gigabytes.
            Sheets::Xlsx(file) => {
                let mut reader = file.worksheet_cells_reader(sheet).map_err(damaged)?;
                let cells = std::iter::from_fn(move || reader.next_cell().map_err(damaged).transpose());
                Ok(rows_of(cells.map(|cell| {
                    let cell = cell?;
                    let (row, column) = cell.get_position();
                    Ok((row as usize, column as usize, cell.get_value().clone().into()))
                })))
            }
            file => {
                let range = file.worksheet_range(sheet).map_err(damaged)?;
                let (top, left) = range.start().unwrap_or_default();
                let cells = range
                    .used_cells()
                    .map(|(row, column, data)| Ok((top as usize + row, left as usize + column, data.clone())));
                Ok(rows_of(Vec::from_iter(cells).into_iter()))
            }
        }
    }
}

fn rows_of<'a>(cells: impl Iterator<Item = Result<Cell, String>> + 'a) -> Rows<'a> {
    let cells = cells.filter_map(|cell| cell.map(|(row, column, data)| Some((row, column, text(&data)?))).transpose());
    let mut cells = cells.fuse().peekable();
    Box::new(std::iter::from_fn(move || {
        Some(cells.next()?.map(|(row, column, text)| {
            let mut found = vec![(column, text)];
            while let Some(Ok((_, column, text))) = cells.next_if(|next| next.as_ref().is_ok_and(|it| it.0 == row)) {
                found.push((column, text));
            }
            Row { number: row + 1, cells: found, stray_quote: None }
        }))
    }))
}

/// A merged cell is stored only in its top left corner. It counts for each of its rows, in its first column.
fn fill_merged<'a>(rows: Rows<'a>, merged: &[Dimensions]) -> Rows<'a> {
    let region = |&Dimensions { start: (top, left), end: (bottom, _) }: &Dimensions| {
        (top < bottom).then_some(((top as usize + 1, left as usize), bottom as usize + 1))
    };
    let last_rows: HashMap<_, _> = merged.iter().filter_map(region).collect();
    if last_rows.is_empty() {
        return rows;
    }
    // By column: the last row, and the text.
    let mut open = BTreeMap::<usize, (usize, String)>::new();
    Box::new(rows.map(move |row| {
        let mut row = row?;
        open.retain(|_, (last, _)| row.number <= *last);
        let mut cells = BTreeMap::from_iter(open.iter().map(|(&column, (_, text))| (column, text.clone())));
        for (column, text) in row.cells {
            if let Some(&last) = last_rows.get(&(row.number, column)) {
                open.insert(column, (last, text.clone()));
            }
            cells.insert(column, text);
        }
        row.cells = cells.into_iter().collect();
        Ok(row)
    }))
}

fn text(data: &Data) -> Option<String> {
    match data {
        Data::DateTime(time) if time.is_datetime() => {
            let time = time.as_datetime().map_or_else(|| time.to_string(), |time| time.to_string());
            Some(time.trim_end_matches(" 00:00:00").to_owned())
        }
        _ => cell::read(&data.to_string()),
    }
}

fn damaged(error: impl Display) -> String {
    format!("{error}; save it as .xlsx with no password, or as CSV")
}

fn quoted(names: &[String]) -> String {
    listed(names.iter().map(|name| format!("{name:?}")))
}
