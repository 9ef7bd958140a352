//! A row, whatever kind of file it came from.

use super::mask::address_of;

/// How far down a header is looked for.
const TITLE_ROWS: usize = 1000;

pub struct Row {
    /// As a spreadsheet counts.
    pub number: usize,
    /// Those that are not blank, each with its column, from 0.
    pub cells: Vec<(usize, String)>,
    pub stray_quote: Option<StrayQuote>,
}

/// A quotation mark that was meant as text takes the lines up to the next one into its cell.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum StrayQuote {
    /// A line of a cell has several fields, and one is an address.
    MayHideRow,
    /// That line also has the shape of the row around it.
    HidesRow,
    NeverClosed,
}

/// After an error, no further row can be read.
pub type Rows<'a> = Box<dyn Iterator<Item = Result<Row, String>> + 'a>;

pub struct Table<'a> {
    pub above: Vec<Row>,
    pub header: Row,
    pub below: Rows<'a>,
}

impl Row {
    pub fn has_address(&self) -> bool {
        self.cells.iter().any(|(_, cell)| cell.lines().any(is_address))
    }
}

/// With or without a mask.
pub fn is_address(text: &str) -> bool {
    address_of(text.trim()).is_ok()
}

pub fn find_header<'a>(mut rows: Rows<'a>, is_header: impl Fn(&Row) -> bool) -> Result<Option<Table<'a>>, String> {
    let mut above = Vec::new();
    while above.len() < TITLE_ROWS
        && let Some(row) = rows.next().transpose()?
    {
        if is_header(&row) {
            return Ok(Some(Table { above, header: row, below: rows }));
        }
        above.push(row);
    }
    Ok(None)
}
