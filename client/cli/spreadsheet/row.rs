//! A row, whatever kind of file it came from.

/// How far down a header is looked for.
const TITLE_ROWS: usize = 1000;

pub struct Row {
    /// As a spreadsheet counts.
    pub number: usize,
    /// Those that are not blank, each with its column, from 0.
    pub cells: Vec<(usize, String)>,
    pub has_open_quote: bool,
}

/// After an error, no further row can be read.
pub type Rows<'a> = Box<dyn Iterator<Item = Result<Row, String>> + 'a>;

/// Leaves `rows` just below the header.
pub fn find_header(rows: &mut Rows, is_header: impl Fn(&Row) -> bool) -> Result<Option<Row>, String> {
    rows.take(TITLE_ROWS).find(|row| row.as_ref().map_or(true, &is_header)).transpose()
}
