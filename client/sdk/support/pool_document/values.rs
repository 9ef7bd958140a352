//! Values as people and templates write them: quoted or not, and refused in plain words.

use std::{fmt, net::IpAddr};

use serde::{
    Deserialize, Deserializer, Serializer,
    de::{Error, Visitor},
};

use crate::{Cidr, Family, parse_address, wire::excerpt};

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// In YAML, a key with nothing after it is null.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// Reads a single value of any type by its text. Null is `None`.
struct Scalar<T> {
    expected: &'static str,
    parse: fn(&str) -> Option<T>,
}

impl<T> Visitor<'_> for Scalar<T> {
    type Value = Option<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        let refusal = || E::custom(format!("{:?} is not {}", excerpt(text), self.expected));
        (self.parse)(text.trim()).map(Some).ok_or_else(refusal)
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Self::Value, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Self::Value, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Self::Value, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Self::Value, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_unit<E: Error>(self) -> Result<Self::Value, E> {
        Ok(None)
    }
}

pub fn prefix_length<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u8>, D::Error> {
    deserializer.deserialize_any(Scalar {
        expected: "a prefix length, which is a whole number from 0 to 128",
        parse: |text| text.strip_prefix('/').unwrap_or(text).parse().ok().filter(|&length| length <= 128),
    })
}

pub fn whole_number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i32, D::Error> {
    let expected = "a whole number from -2147483648 to 2147483647";
    Ok(deserializer.deserialize_any(Scalar { expected, parse: |text| text.parse().ok() })?.unwrap_or_default())
}

pub fn optional_switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<bool>, D::Error> {
    let parse = |text: &str| match &*text.to_lowercase() {
        "true" | "yes" | "y" | "on" => Some(true),
        "false" | "no" | "n" | "off" => Some(false),
        _ => None,
    };
    deserializer.deserialize_any(Scalar { expected: "true or false", parse })
}

pub fn switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Ok(optional_switch(deserializer)?.unwrap_or_default())
}

pub fn addresses<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpAddr>, D::Error> {
    each(deserializer, parse_address)
}

fn each<'de, D: Deserializer<'de>, T, E: fmt::Display>(
    deserializer: D,
    parse: fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, D::Error> {
    or_default::<_, Vec<String>>(deserializer)?.iter().map(|text| parse(text).map_err(D::Error::custom)).collect()
}

/// A size to carve, such as `ipv4/20`.
pub fn parse_size(text: &str) -> Result<(Family, u8), String> {
    let parsed =
        text.split_once('/').and_then(|(family, length)| Some((family.parse().ok()?, length.trim().parse().ok()?)));
    parsed.ok_or_else(|| format!("{:?} is not FAMILY/LENGTH, such as ipv4/20 or ipv6/56", excerpt(text)))
}

pub fn size_text(&(family, length): &(Family, u8)) -> String {
    format!("{family}/{length}").to_lowercase()
}

pub mod sizes {
    use super::*;

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(Family, u8)>, D::Error> {
        each(deserializer, parse_size)
    }

    pub fn serialize<S: Serializer>(sizes: &[(Family, u8)], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(sizes.iter().map(size_text))
    }
}

/// CIDRs or single addresses.
pub mod blocks {
    use super::*;

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Cidr>, D::Error> {
        each(deserializer, Cidr::parse_block)
    }

    pub fn serialize<S: Serializer>(blocks: &[Cidr], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(blocks.iter().map(|&block| crate::Span::from(block)))
    }
}

pub mod duration {
    use std::time::Duration;

    use super::*;

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        let (expected, parse) =
            ("a duration with its unit, such as 10m", |text: &str| crate::text::parse_duration(text).ok());
        Ok(deserializer.deserialize_any(Scalar { expected, parse })?.unwrap_or_default())
    }

    pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(*duration))
    }
}

/// `vlan: 10` is a label too, and its value is the text as it was typed.
#[cfg(feature = "schema")]
pub fn labels_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}})
}
