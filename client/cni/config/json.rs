//! Reads JSON as the Go plugins do: a key may be in any case, and `null` means that it is absent.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Code, Error};

/// Our spelling of each key that has a capital. All others are in lower case.
const MIXED_CASE_KEYS: [&str; 11] = [
    "blockOwner",
    "caFile",
    "certFile",
    "containerID",
    "dataDir",
    "keyFile",
    "rangeEnd",
    "rangeStart",
    "resolvConf",
    "serverName",
    "tokenFile",
];
/// host-local takes `""` for these as absent.
const MAY_BE_EMPTY: [&str; 6] = ["dataDir", "gateway", "gw", "rangeEnd", "rangeStart", "resolvConf"];

pub fn parse(bytes: &[u8]) -> Result<Value, Error> {
    serde_json::from_slice(bytes)
        .map_err(|error| Error::new(Code::Decoding, format!("the configuration is not UTF-8 JSON: {error}")))
}

/// The value at a path of keys, or `null`. Of several spellings it takes ours.
pub fn at<'a>(whole: &'a Value, path: &[&str]) -> &'a Value {
    path.iter().fold(whole, |value, key| value.get(key).or(spellings(value, key).next()).unwrap_or(&Value::Null))
}

/// The value at a path of keys, if it is there. An error names the very key that is wrong.
pub fn get<T: DeserializeOwned>(whole: &Value, path: &[&str]) -> Result<Option<T>, Error> {
    if let Some(end) = (0..path.len()).find(|&end| spellings(at(whole, &path[..end]), path[end]).count() > 1) {
        return Err(given_twice(&path[..=end].join(".")));
    }
    let name = path.join(".");
    serde_path_to_error::deserialize(normalize(at(whole, path), &name)?)
        .map_err(|error| Error::config(format!("{name}.{}", error.path()).trim_end_matches('.'), error.inner()))
}

fn spellings<'a>(object: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> {
    let fields = object.as_object().into_iter().flatten();
    fields.filter(move |(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value)
}

fn given_twice(key: &str) -> Error {
    Error::config(key, "is given twice, in spellings that differ only in case")
}

/// With our spelling of each key, and without what counts as absent.
fn normalize(value: &Value, name: &str) -> Result<Value, Error> {
    match value {
        Value::Array(items) => {
            items.iter().enumerate().map(|(at, item)| normalize(item, &format!("{name}[{at}]"))).collect()
        }
        Value::Object(fields) => {
            let mut normal = Map::new();
            for (key, value) in fields {
                let ours = MIXED_CASE_KEYS.into_iter().find(|ours| ours.eq_ignore_ascii_case(key));
                let key = ours.map_or_else(|| key.to_ascii_lowercase(), str::to_owned);
                if value.is_null() || (value == "" && MAY_BE_EMPTY.contains(&key.as_str())) {
                    continue;
                }
                let name = format!("{name}.{key}");
                if normal.insert(key, normalize(value, &name)?).is_some() {
                    return Err(given_twice(&name));
                }
            }
            Ok(normal.into())
        }
        scalar => Ok(scalar.clone()),
    }
}
