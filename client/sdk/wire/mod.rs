//! Between the generated messages and the handwritten types, for the client and the server alike.

mod allocation;
mod event;
mod pool;
mod pool_requests;
pub mod proto;
mod questions;
mod transaction;

use std::{
    fmt::Display,
    str::FromStr,
    time::{Duration, SystemTime},
};

pub use self::event::change;
pub use crate::model::text::{excerpt, listed};
use crate::{AddressError, Cidr, DEFAULT_SPACE, Family, Revision};

/// A field whose value makes no sense.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct FieldError {
    pub field: &'static str,
    pub problem: String,
}

impl FieldError {
    pub fn new(field: &'static str, problem: impl Display) -> Self {
        Self { field, problem: problem.to_string() }
    }
}

pub trait Encode {
    type Message;

    fn encode(&self) -> Self::Message;
}

/// For messages with revisions in them, whose epoch comes with the reply around them.
pub trait Decode {
    type Value;

    fn decode(self, epoch: &str) -> Result<Self::Value, FieldError>;
}

pub fn required<T>(field: &'static str, value: Option<T>) -> Result<T, FieldError> {
    value.ok_or_else(|| FieldError::new(field, "is required"))
}

/// `None` for the empty string, which is how protobuf says "not given".
pub fn given(text: &str) -> Option<String> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(str::to_owned)
}

pub fn decode_space(space: &str) -> String {
    given(space).unwrap_or_else(|| DEFAULT_SPACE.to_owned())
}

pub fn parse<T: FromStr<Err: Display>>(field: &'static str, text: &str) -> Result<T, FieldError> {
    text.parse().map_err(|error| FieldError::new(field, error))
}

pub fn parse_given<T, E: Display>(
    field: &'static str,
    text: &str,
    parser: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, FieldError> {
    given(text).map(|text| parser(&text).map_err(|error| FieldError::new(field, error))).transpose()
}

pub fn parse_each<T, E: Display>(
    field: &'static str,
    texts: &[String],
    parser: impl Fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, FieldError> {
    texts.iter().map(|text| parser(text).map_err(|error| FieldError::new(field, error))).collect()
}

pub fn strings<T: ToString>(values: &[T]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}

/// The empty string for `None`.
pub fn string(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn encode_precondition(revision: Option<&Revision>) -> (u64, String) {
    // On the wire 0 means no precondition. A dry run's revision is 0 too, and must match nothing.
    let number = |revision: &Revision| if revision.number() == 0 { u64::MAX } else { revision.number() };
    revision.map(|revision| (number(revision), revision.epoch().to_owned())).unwrap_or_default()
}

pub fn decode_precondition(number: u64, epoch: &str) -> Option<Revision> {
    (number != 0).then(|| Revision::new(epoch.trim(), number))
}

pub fn decode_time(
    field: &'static str,
    time: Option<prost_types::Timestamp>,
) -> Result<Option<SystemTime>, FieldError> {
    const END_OF_YEAR_9999: u64 = 253_402_300_799;
    let decode = |time: prost_types::Timestamp| {
        let seconds = u64::try_from(time.seconds).ok().filter(|&seconds| seconds <= END_OF_YEAR_9999)?;
        let nanos = u32::try_from(time.nanos).ok().filter(|&nanos| nanos < 1_000_000_000)?;
        Some(SystemTime::UNIX_EPOCH + Duration::new(seconds, nanos))
    };
    time.map(|time| decode(time).ok_or_else(|| FieldError::new(field, "must be a time from 1970 to 9999"))).transpose()
}

fn encode_duration(duration: Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}

fn decode_duration(
    field: &'static str,
    duration: Option<prost_types::Duration>,
) -> Result<Option<Duration>, FieldError> {
    let decode = |duration: prost_types::Duration| match (duration.seconds.try_into(), duration.nanos.try_into()) {
        (Ok(seconds), Ok(nanos @ ..1_000_000_000)) => Ok(Duration::new(seconds, nanos)),
        _ => Err(FieldError::new(field, "must be a duration of zero or more")),
    };
    duration.map(decode).transpose()
}

fn decode_enum<T: TryFrom<i32>>(field: &'static str, number: i32) -> Result<T, FieldError> {
    T::try_from(number).map_err(|_| FieldError::new(field, format!("{number} is not a known value")))
}

fn decode_length(field: &'static str, length: u32) -> Result<u8, FieldError> {
    let valid = u8::try_from(length).ok().filter(|&length| length <= Family::Ipv6.width());
    valid.ok_or_else(|| FieldError::new(field, format!("{length} is longer than any address")))
}

fn encode_family(family: Option<Family>) -> i32 {
    i32::from(match family {
        None => proto::Family::Unspecified,
        Some(Family::Ipv4) => proto::Family::Ipv4,
        Some(Family::Ipv6) => proto::Family::Ipv6,
    })
}

fn decode_family(field: &'static str, number: i32) -> Result<Option<Family>, FieldError> {
    Ok(match decode_enum(field, number)? {
        proto::Family::Unspecified => None,
        proto::Family::Ipv4 => Some(Family::Ipv4),
        proto::Family::Ipv6 => Some(Family::Ipv6),
    })
}

/// Parses a block that the server chose. A pool such as `::/0` contains IPv4-mapped ones, which a
/// request may not spell.
pub fn decode_cidr(text: &str) -> Result<Cidr, AddressError> {
    text.parse::<ipnet::IpNet>().map_err(|_| AddressError::NotAnAddress(excerpt(text)))?.try_into()
}
