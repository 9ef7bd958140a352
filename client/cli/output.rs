//! Everything that reaches the terminal. Users' text is escaped here, so that it cannot command it.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::LazyLock,
};

use cidrd::{Allocation, proto, wire::Encode};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use serde_json::Value;

use crate::{failure::Failure, spreadsheet, tables};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Yaml,
    Csv,
}

pub struct Output {
    pub format: Format,
}

impl Output {
    pub fn new(format: Format) -> Self {
        Self { format }
    }

    /// Prints a result for people, or for programs.
    pub fn show(&self, text: impl FnOnce() -> String, data: impl FnOnce() -> Value) -> Result<(), Failure> {
        match self.format {
            Format::Table | Format::Csv => write(text().as_bytes()),
            Format::Json => write(json_text(format!("{:#}\n", data())).as_bytes()),
            Format::Yaml => write(yaml_text(&data())?.as_bytes()),
        }
    }

    /// Prints one of a stream of results: a line of JSON, or a YAML document.
    pub fn show_next(&self, text: impl FnOnce() -> String, data: impl FnOnce() -> Value) -> Result<(), Failure> {
        match self.format {
            Format::Json => write(json_text(format!("{}\n", data())).as_bytes()),
            Format::Yaml => write(format!("---\n{}", yaml_text(&data())?).as_bytes()),
            Format::Table | Format::Csv => self.show(text, data),
        }
    }

    pub fn allocations(&self, allocations: &[Allocation], data: impl FnOnce() -> Value) -> Result<(), Failure> {
        match self.format {
            Format::Csv => write(&spreadsheet::write(allocations).map_err(Failure::io("write CSV"))?),
            _ => self.show(|| tables::allocations(allocations), data),
        }
    }

    pub fn allocation(&self, allocation: &Allocation) -> Result<(), Failure> {
        self.allocations(std::slice::from_ref(allocation), || json(&allocation.encode()))
    }
}

/// A message as the API's own JSON, which grpcurl prints too, with its empty fields spelled out.
pub fn json<M: prost::Name>(message: &M) -> Value {
    static API: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(proto::DESCRIPTORS).expect("the build compiled these"));
    let mut dynamic = DynamicMessage::new(API.get_message_by_name(&M::full_name()).expect("the message is the API's"));
    dynamic.transcode_from(message).expect("a message matches its own descriptor");
    let options = SerializeOptions::new().skip_default_fields(false);
    let mut value = dynamic
        .serialize_with_options(serde_json::value::Serializer, &options)
        .expect("times and durations were checked when parsed");
    sort_labels(&mut value);
    value
}

/// Protobuf maps have no order, and output that is compared should.
fn sort_labels(value: &mut Value) {
    value.get_mut("labels").into_iter().for_each(Value::sort_all_objects);
    match value {
        Value::Object(fields) => fields.values_mut().for_each(sort_labels),
        Value::Array(items) => items.iter_mut().for_each(sort_labels),
        _ => {}
    }
}

pub fn write(bytes: &[u8]) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(Failure::io("write to stdout"))
}

/// A line for people, on stderr.
pub fn note(line: impl Display) {
    // There is nowhere to report that stderr is closed.
    writeln!(io::stderr(), "{}", escaped(&line.to_string())).ok();
}

/// Text with its control characters written out.
pub fn escaped(text: &str) -> String {
    text.chars().map(|c| if is_dangerous(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Control characters, and those that reorder the text around them.
pub fn is_dangerous(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// JSON must escape only the C0 controls. The others can stand only in strings, so this changes no value.
fn json_text(json: String) -> String {
    json.chars()
        .map(|c| if c != '\n' && is_dangerous(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() })
        .collect()
}

fn yaml_text(data: &Value) -> Result<String, Failure> {
    let yaml = serde_saphyr::to_string(data).map_err(|error| Failure::Io(format!("cannot write YAML: {error}")))?;
    // JSON is YAML too, and can escape anything.
    Ok(if yaml.contains(|c| c != '\n' && is_dangerous(c)) { json_text(format!("{data:#}\n")) } else { yaml })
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
