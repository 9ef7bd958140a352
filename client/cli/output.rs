//! Results, in the format that `--output` asks for.

use std::sync::LazyLock;

use cidrd::{Allocation, proto, wire::Encode};
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use serde_json::Value;

use crate::{
    failure::Failure,
    spreadsheet::AllocationsCsv,
    tables,
    terminal::{is_dangerous, write},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    /// A table with every column
    Wide,
    Json,
    Yaml,
    Csv,
}

pub struct Output {
    /// Never `Wide`, which is a `Table` with `is_wide`.
    pub format: Format,
    pub is_wide: bool,
}

impl Output {
    pub fn new(format: Format) -> Self {
        let is_wide = format == Format::Wide;
        Self { format: if is_wide { Format::Table } else { format }, is_wide }
    }

    /// Prints a result for people, or for programs.
    pub fn show(&self, text: impl FnOnce() -> String, data: impl FnOnce() -> Value) -> Result<(), Failure> {
        match self.format {
            Format::Table | Format::Wide | Format::Csv => write(text().as_bytes()),
            Format::Json => write(json_text(format!("{:#}\n", data())).as_bytes()),
            Format::Yaml => write(yaml_text(&data())?.as_bytes()),
        }
    }

    /// Prints one of a stream of results: a line of JSON, or a YAML document.
    pub fn show_next(&self, text: impl FnOnce() -> String, data: impl FnOnce() -> Value) -> Result<(), Failure> {
        match self.format {
            Format::Json => write(json_text(format!("{}\n", data())).as_bytes()),
            Format::Yaml => write(format!("---\n{}", yaml_text(&data())?).as_bytes()),
            Format::Table | Format::Wide | Format::Csv => self.show(text, data),
        }
    }

    pub fn allocations(&self, allocations: &[Allocation], data: impl FnOnce() -> Value) -> Result<(), Failure> {
        match self.format {
            Format::Csv => {
                let mut csv = AllocationsCsv::new();
                allocations.iter().try_for_each(|allocation| csv.push(allocation))?;
                csv.finish()
            }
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

/// JSON must escape only the C0 controls. The others can stand only in strings, so this changes no value.
pub fn json_text(json: String) -> String {
    if !json.contains(is_unsafe) {
        return json;
    }
    json.chars().map(|c| if is_unsafe(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() }).collect()
}

fn is_unsafe(c: char) -> bool {
    c != '\n' && is_dangerous(c)
}

pub fn yaml_text(data: &Value) -> Result<String, Failure> {
    Ok(safe_yaml(data)?.unwrap_or_else(|| json_text(format!("{data:#}\n"))))
}

/// One entry of a list that is not indented.
pub fn yaml_item(data: Value) -> Result<String, Failure> {
    let list = Value::Array(vec![data]);
    Ok(safe_yaml(&list)?.unwrap_or_else(|| json_text(format!("- {}\n", list[0]))))
}

/// `None` if it would have a character that must be escaped. JSON is YAML too, and can escape anything.
fn safe_yaml(data: &Value) -> Result<Option<String>, Failure> {
    let yaml = serde_saphyr::to_string(data).map_err(|error| Failure::Io(format!("cannot write YAML: {error}")))?;
    Ok(Some(yaml).filter(|yaml| !yaml.contains(is_unsafe)))
}
