//! Values and changes in words, as `cidrctl` and the web page both put them.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use super::pool_document::setting;
use crate::{Allocation, Change, Count, Event, EventKind, PoolSpec, wire::string};

/// For a time from which something holds. Shown in whole seconds, it must not be shown as earlier than it is.
pub fn rounded_up(time: SystemTime) -> SystemTime {
    time + Duration::from_nanos(999_999_999)
}

/// Control characters, and those that reorder the text around them.
pub fn is_dangerous(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn joined<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

pub fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

/// humantime panics where the terms add up to just past the longest duration, so their sum is checked first.
#[expect(clippy::disallowed_methods)]
pub fn parse_duration(text: &str) -> Result<Duration, humantime::DurationError> {
    let terms = text.as_bytes().chunk_by(|a, b| !a.is_ascii_alphabetic() || b.is_ascii_alphabetic());
    let mut terms = terms.filter_map(|term| humantime::parse_duration(str::from_utf8(term).ok()?).ok());
    terms.try_fold(Duration::ZERO, Duration::checked_add).ok_or(humantime::DurationError::NumberOverflow)?;
    humantime::parse_duration(text)
}

/// Exact up to a trillion. Past that, only the size of the number matters.
pub fn count(count: &Count) -> String {
    if count.to_f64() < 1e12 { count.to_string() } else { format!("{:.1e}", count.to_f64()) }
}

/// Never 0% or 100% unless it is exactly so.
pub fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.01 { "<1%".into() } else { format!("{}%", (share * 100.0).floor()) }
}

/// How one pool's settings differ from another's.
pub fn differences(before: &PoolSpec, after: &PoolSpec) -> Vec<String> {
    let shown = |spec, field| Some(setting(spec, field)).filter(|text| !text.is_empty()).unwrap_or("none".into());
    let [old, new] = [before, after].map(|spec| spec.parent.as_deref().unwrap_or("none"));
    let parent = (before.parent != after.parent).then(|| format!("parent: {old} -> {new}"));
    let fields = before.differences(after).into_iter();
    let fields = fields.map(|field| format!("{field}: {} -> {}", shown(before, field), shown(after, field)));
    parent.into_iter().chain(fields).collect()
}

fn expiry(allocation: &Allocation) -> String {
    allocation.expiry.map_or("never".into(), |expiry| time(expiry.time))
}

/// How two versions of an allocation differ, but for their blocks.
pub fn allocation_change(before: &Allocation, after: &Allocation) -> Vec<String> {
    let mut parts = Vec::new();
    for blocks in before.blocks.iter().zip(&after.blocks).filter(|(old, new)| old.cidr == new.cidr) {
        let [old, new] = <[_; 2]>::from(blocks).map(|block| block.pool.as_deref().unwrap_or("none"));
        parts.extend((old != new).then(|| format!("pool: {old} -> {new}")));
    }
    parts.dedup();
    let keys: BTreeSet<_> = before.labels.iter().chain(after.labels.iter()).map(|(key, _)| key).collect();
    for key in keys.into_iter().filter(|key| before.labels.get(key) != after.labels.get(key)) {
        let [old, new] = [before, after].map(|it| it.labels.get(key).unwrap_or("none"));
        parts.push(format!("label {key}: {old} -> {new}"));
    }
    if before.description != after.description {
        parts.push(format!("description: {:?} -> {:?}", before.description, after.description));
    }
    if before.expiry != after.expiry {
        parts.push(format!("expires: {} -> {}", expiry(before), expiry(after)));
    }
    parts
}

/// The blocks, and then whatever else an event changed.
fn allocation_event(event: &Event, change: &Change<Allocation>) -> String {
    let (after, before) = (change.subject(), change.replaced());
    let replaced = before.filter(|before| !before.cidrs().eq(after.cidrs())).map(|it| joined(it.cidrs()) + " -> ");
    let direction = if event.kind == EventKind::Released { "to" } else { "from" };
    let other_owner = event.other_owner.as_ref().map(|owner| format!(" {direction} {owner}"));
    let mut parts = vec![string(replaced) + &joined(after.cidrs()) + &string(other_owner)];
    match before {
        Some(before) => {
            parts.extend(allocation_change(before, after));
        }
        None if change.after().is_some() && after.expiry.is_some() => parts.push(format!("expires: {}", expiry(after))),
        None => {}
    }
    parts.join("; ")
}

pub struct Described<'a> {
    pub space: &'a str,
    /// The owner or the pool.
    pub name: &'a str,
    /// One word, such as `allocated`.
    pub what: String,
    pub change: String,
}

pub fn describe(event: &Event) -> Described<'_> {
    let (space, name, change) = match (&event.allocation, &event.pool) {
        (Some(change), _) => (&*change.subject().space, &*change.subject().owner, allocation_event(event, change)),
        (None, Some(change)) => {
            let spec = &change.subject().spec;
            let what = change
                .replaced()
                .map_or_else(|| joined(&spec.ranges), |before| differences(&before.spec, spec).join("; "));
            (&*spec.space, &*spec.name, what)
        }
        (None, None) => Default::default(),
    };
    Described { space, name, change, what: event.cause.map_or(event.kind.to_string(), |cause| cause.to_string()) }
}

#[test]
fn a_duration_that_is_just_too_long_is_an_error() {
    assert_eq!(parse_duration("1h 30min5s"), Ok(Duration::from_secs(5405)));
    for text in ["18446744073709551615s 1000ms", "18446744073709551615s500ms500ms", "18446744073709551615.5s 0.5s"] {
        assert_eq!(parse_duration(text), Err(humantime::DurationError::NumberOverflow), "{text}");
    }
}
