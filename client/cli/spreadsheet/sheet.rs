//! A CSV file or a workbook, told apart by its first bytes.

use std::{
    io::{Cursor, Read},
    path::Path,
};

use super::{
    row::{Row, Table},
    text::{self, Text},
    workbook::{self, Workbook},
};
use crate::{failure::Failure, input};

pub enum Spreadsheet {
    Text(Text),
    Workbook(Box<Workbook>),
}

impl Spreadsheet {
    /// With `sheet`, only that one of a workbook.
    pub(super) fn open(path: &Path, sheet: Option<&str>) -> Result<Self, Failure> {
        let (mut file, mut start) = (input::open(path)?, Vec::new());
        file.by_ref().take(4).read_to_end(&mut start).map_err(|error| input::unreadable(path, error))?;
        let is_workbook = Workbook::starts_with(&start);
        let most_bytes = if is_workbook { workbook::MOST_BYTES } else { text::MOST_BYTES };
        let file = Cursor::new(start).chain(file);
        let opened = if path.metadata().is_ok_and(|it| it.len() > most_bytes) {
            Err(text::too_large(most_bytes))
        } else if is_workbook {
            Workbook::open(file, sheet).map(|it| Self::Workbook(it.into()))
        } else if sheet.is_some() {
            Err("it is no workbook, so it has no sheets; leave --sheet out".into())
        } else {
            Text::open(file).map(Self::Text)
        };
        opened.map_err(|problem| input::unreadable(path, problem))
    }

    pub(super) fn split(&mut self, is_header: impl Fn(&Row) -> bool) -> Result<Option<Table<'_>>, String> {
        match self {
            Self::Text(text) => text.split(is_header),
            Self::Workbook(workbook) => workbook.split(is_header),
        }
    }
}
