//! Everything that reaches the terminal. Users' text is escaped here, so that it cannot send it commands.

use std::{
    fmt::Display,
    io::{self, Write},
};

pub use cidrd::text::is_dangerous;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::failure::Failure;

pub fn write(bytes: &[u8]) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(Failure::io("write to stdout"))
}

/// A line for people, on stderr.
pub fn note(line: impl Display) {
    // In one write, so that stdout cannot get into the line where both are copied to one place, as by `kubectl exec`.
    // There is nowhere to report that stderr is closed.
    io::stderr().write_all((escaped(&line.to_string()) + "\n").as_bytes()).ok();
}

/// Text with its control characters written out.
pub fn escaped(text: &str) -> String {
    if !text.contains(is_dangerous) {
        return text.to_owned();
    }
    text.chars().map(|c| if is_dangerous(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Columns with two spaces between them. The first row is the header.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let cell = |text: String| if text.is_empty() { "-".into() } else { escaped(&text) };
    let rows: Vec<Vec<String>> = rows.into_iter().map(|row| row.into_iter().map(cell).collect()).collect();
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| console::measure_text_width(cell)).max()
    };
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells =
            row.iter().zip(&widths).map(|(cell, &width)| console::pad_str(cell, width, console::Alignment::Left, None));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Shows only when stderr is a terminal, and goes away when dropped.
pub fn progress(doing: &'static str, template: &str, total: Option<u64>) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{spinner}} {{msg}} {template}"))
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
}

pub fn counting(doing: &'static str, total: usize) -> ProgressBar {
    progress(doing, "{bar:30} {human_pos}/{human_len}", Some(total as u64))
}
