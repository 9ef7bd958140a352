//! The rows of an .xlsx or .xls file.

use std::{
    fmt::Display,
    io::{Cursor, Read},
};

use calamine::{Data, Reader, SheetType, Sheets, Xls, Xlsx};
use cidrd::wire::listed;

use super::{
    cell,
    row::{Row, Rows, find_header},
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

    /// The header and the rows below it. The sheet is the one that has a header.
    pub fn split(&mut self, is_header: impl Fn(&Row) -> bool) -> Result<Option<(Row, Rows<'_>)>, String> {
        let (mut found, mut skipped) = (Vec::new(), Vec::new());
        for name in self.names.clone() {
            if find_header(&mut self.rows(&name)?, &is_header)?.is_some() {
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
        let mut rows = self.rows(name)?;
        Ok(find_header(&mut rows, is_header)?.map(|header| (header, rows)))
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
            Row { number: row + 1, cells: found, has_open_quote: false }
        }))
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
