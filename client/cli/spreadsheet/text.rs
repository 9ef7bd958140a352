//! The rows of a CSV file, read as they are needed.

use std::{
    collections::VecDeque,
    io::{self, Read},
};

use super::{
    cell,
    row::{Row, Rows, StrayQuote, Table, find_header, is_address},
};
use crate::input::{self, NOT_TEXT};

pub const MOST_BYTES: u64 = 1 << 30;
const DELIMITERS: [u8; 4] = *b",;\t|";
const LINE_ENDS: [char; 2] = ['\r', '\n'];
/// The header must be within this much, which is read once for each delimiter.
const START_BYTES: u64 = 1 << 20;

pub struct Text {
    start: Vec<u8>,
    rest: Box<dyn Read>,
}

/// Keeps what the CSV reader has taken, since that tells neither of empty lines nor of an open quote.
struct Recorded<R> {
    source: R,
    unclaimed: VecDeque<u8>,
}

impl Text {
    pub fn open(file: impl Read + 'static) -> Result<Self, String> {
        let (mut start, mut rest) = (Vec::new(), Box::new(input::decoded(file)));
        rest.by_ref().take(START_BYTES).read_to_end(&mut start).map_err(|error| error.to_string())?;
        // The last character may be cut in two.
        if start.contains(&0) || str::from_utf8(&start).is_err_and(|error| error.error_len().is_some()) {
            return Err(NOT_TEXT.into());
        }
        Ok(Self { start, rest })
    }

    /// The delimiter is the one that gives a header.
    pub fn split(&mut self, is_header: impl Fn(&Row) -> bool) -> Result<Option<Table<'_>>, String> {
        let gives_header =
            |&delimiter: &u8| matches!(find_header(rows(&*self.start, delimiter), &is_header), Ok(Some(_)));
        let Some(delimiter) = DELIMITERS.into_iter().find(gives_header) else { return Ok(None) };
        find_header(rows(self.start.as_slice().chain(&mut self.rest), delimiter), is_header)
    }
}

impl<R: Read> Read for Recorded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.unclaimed.extend(&buffer[..count]);
        Ok(count)
    }
}

pub fn too_large(most_bytes: u64) -> String {
    format!("it is larger than {} MiB; split it", most_bytes >> 20)
}

fn rows<'a>(source: impl Read + 'a, delimiter: u8) -> Rows<'a> {
    let source = Recorded { source: source.take(MOST_BYTES + 1), unclaimed: VecDeque::new() };
    let mut reader =
        csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(source);
    let (mut record, mut number, mut previous) = (csv::StringRecord::new(), 0, 0);
    let mut next = move || {
        let start = reader.position().byte();
        match reader.read_record(&mut record) {
            _ if reader.position().byte() > MOST_BYTES => return Err(too_large(MOST_BYTES)),
            Ok(false) => return Ok(None),
            Err(error) if error.is_io_error() => return Err(error.to_string()),
            Ok(true) if !record.as_slice().contains('\0') => {}
            _ => return Err(NOT_TEXT.into()),
        }
        let length = (reader.position().byte() - start) as usize;
        let (mut has_started, mut is_quoted, mut starts_quoted) = (false, false, false);
        number += 1;
        for byte in reader.get_mut().unclaimed.drain(..length) {
            starts_quoted |= !has_started && byte == b'"';
            has_started |= !b"\r\n".contains(&byte);
            // The reader skips empty lines, and may stop between a CR and its LF.
            number += usize::from(!has_started && (previous, byte) != (b'\r', b'\n'));
            is_quoted ^= byte == b'"';
            previous = byte;
        }
        let cells = record.iter().enumerate().filter_map(|(at, text)| Some((at, cell::read(text)?))).collect();
        let stray_quote = match record.as_slice().contains(LINE_ENDS) {
            false => None,
            true if is_quoted => Some(StrayQuote::NeverClosed),
            // A program that quotes every cell, as `-o csv` does, leaves no stray quote.
            true if starts_quoted => hidden_row(&record, delimiter).map(|_| StrayQuote::MayHideRow),
            true => hidden_row(&record, delimiter),
        };
        Ok(Some(Row { number, cells, stray_quote }))
    };
    Box::new(std::iter::from_fn(move || next().transpose()))
}

fn hidden_row(record: &csv::StringRecord, delimiter: u8) -> Option<StrayQuote> {
    let is_address_column = Vec::from_iter(record.iter().map(is_address));
    let cells = record.iter().enumerate().filter(|(_, cell)| cell.contains(LINE_ENDS));
    let lines = cells.flat_map(|(at, cell)| cell.split(LINE_ENDS).map(move |line| (at, line)));
    let judge = |(at, line): (usize, &str)| {
        let addresses = Vec::from_iter(line.split(char::from(delimiter)).map(is_address));
        let has_same_shape = addresses.len() > at && addresses.iter().zip(&is_address_column).any(|(&a, &b)| a && b);
        let kind = if has_same_shape { StrayQuote::HidesRow } else { StrayQuote::MayHideRow };
        (addresses.len() > 1 && addresses.contains(&true)).then_some(kind)
    };
    lines.filter_map(judge).max()
}

#[test]
fn rows_are_numbered_as_a_spreadsheet_does_with_any_line_ending() {
    let long = "x".repeat(20_000);
    for ending in ["\n", "\r\n", "\r"] {
        let text = format!("\n1\n\n\n\"two\nlines\",{long}\n,\n\n{long}").replace('\n', ending);
        let numbers = Vec::from_iter(rows(text.as_bytes(), b',').map(|row| row.unwrap().number));
        assert_eq!(numbers, [2, 5, 6, 8], "{ending:?}");
    }
}
