//! A pool as people declare it, in the file of `cidrctl apply` or anywhere else.
//!
//! [`PoolSpec`] is `non_exhaustive`, so outside this library a conversion could leave a field out and still compile.
//! [`PoolDocument`] is not. Convert through it, and name every field.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use serde::{Deserialize, Deserializer, de::Error};

use crate::{
    Cidr, CreatePoolRequest, Family, Management, OUT_OF_SCOPE, PoolField, PoolKind, PoolSpec, Selector, Span, Strategy,
    wire::{decode_space, listed, string},
};

/// A key that is left out means its default, unless its comment says otherwise.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolDocument {
    pub name: String,
    pub space: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub kind: PoolKind,
    pub parent: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub ranges: Vec<Cidr>,
    /// Sizes of ranges for the server to choose from the parent.
    #[serde(default, deserialize_with = "sizes")]
    pub carve: Vec<(Family, u8)>,
    pub ipv4_prefix_length: Option<u8>,
    pub ipv6_prefix_length: Option<u8>,
    #[serde(default, deserialize_with = "or_default")]
    pub exclusions: Vec<Span>,
    #[serde(default, deserialize_with = "or_default")]
    pub gateways: Vec<IpAddr>,
    /// If left out, the ranges that an agent drains stay draining.
    pub draining_ranges: Option<Vec<Cidr>>,
    #[serde(default, deserialize_with = "or_default")]
    pub draining: bool,
    /// If left out it stays as it is, since a restore pauses pools for a reason.
    pub paused: Option<bool>,
    #[serde(default, deserialize_with = "or_default")]
    pub strategy: Strategy,
    #[serde(default, deserialize_with = "duration")]
    pub cooldown: Duration,
    #[serde(default, deserialize_with = "or_default")]
    pub auto_select: bool,
    #[serde(default, deserialize_with = "or_default")]
    pub selector: Selector,
    #[serde(default, deserialize_with = "or_default")]
    pub priority: i32,
    #[serde(default, deserialize_with = "or_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "or_default")]
    pub description: String,
    /// Set by an agent, and never declared.
    #[serde(skip)]
    pub management: Option<Management>,
}

/// Why a document cannot be applied to the pool that exists.
#[derive(Debug, thiserror::Error)]
pub enum Unchangeable {
    #[error("pool {0}: kind and parent cannot change; delete the pool, and create it anew")]
    KindOrParent(String),
    #[error("pool {pool}: carve applies only to a new pool, and it has {}; give ranges", listed(ranges))]
    Carve { pool: String, ranges: Vec<Cidr> },
}

impl From<PoolSpec> for PoolDocument {
    fn from(spec: PoolSpec) -> Self {
        let PoolSpec {
            name,
            space,
            kind,
            ranges,
            ipv4_prefix_length,
            ipv6_prefix_length,
            exclusions,
            gateways,
            draining_ranges,
            draining,
            paused,
            strategy,
            cooldown,
            auto_select,
            selector,
            priority,
            parent,
            labels,
            management,
            description,
        } = spec;
        Self {
            space: Some(space),
            carve: Vec::new(),
            draining_ranges: Some(draining_ranges),
            paused: Some(paused),
            labels: (&labels).into(),
            name,
            kind,
            parent,
            ranges,
            ipv4_prefix_length,
            ipv6_prefix_length,
            exclusions,
            gateways,
            draining,
            strategy,
            cooldown,
            auto_select,
            selector,
            priority,
            management,
            description,
        }
    }
}

impl From<PoolDocument> for CreatePoolRequest {
    fn from(document: PoolDocument) -> Self {
        let PoolDocument {
            name,
            space,
            kind,
            parent,
            ranges,
            carve,
            ipv4_prefix_length,
            ipv6_prefix_length,
            exclusions,
            gateways,
            draining_ranges,
            draining,
            paused,
            strategy,
            cooldown,
            auto_select,
            selector,
            priority,
            labels,
            management,
            description,
        } = document;
        let spec = PoolSpec {
            name: name.trim().to_owned(),
            space: decode_space(space.as_deref().unwrap_or_default()),
            draining_ranges: draining_ranges.unwrap_or_default(),
            paused: paused.unwrap_or_default(),
            labels: labels.into_iter().collect(),
            kind,
            parent,
            ranges,
            ipv4_prefix_length,
            ipv6_prefix_length,
            exclusions,
            gateways,
            draining,
            strategy,
            cooldown,
            auto_select,
            selector,
            priority,
            management,
            description,
        };
        Self { carve, ..spec.into() }
    }
}

impl PoolDocument {
    /// The settings that an existing pool should have. What was carved for it, or added by an agent, stays.
    pub fn applied_to(mut self, current: &PoolSpec) -> Result<PoolSpec, Unchangeable> {
        self.paused.get_or_insert(current.paused);
        let declares_draining_ranges = self.draining_ranges.is_some();
        let CreatePoolRequest { mut spec, carve, .. } = self.into();
        let is_parent_hidden = spec.parent.is_some() && current.parent.as_deref() == Some(OUT_OF_SCOPE);
        if current.kind != spec.kind || (current.parent != spec.parent && !is_parent_hidden) {
            return Err(Unchangeable::KindOrParent(spec.name));
        }
        for size in carve {
            let is_carved =
                |range: &&Cidr| (range.family(), range.prefix_length()) == size && !spec.ranges.contains(range);
            match current.ranges.iter().find(is_carved) {
                Some(&range) => spec.ranges.push(range),
                None => return Err(Unchangeable::Carve { pool: spec.name, ranges: current.ranges.clone() }),
            }
        }
        spec.management.clone_from(&current.management);
        if let Some(management) = &current.management {
            add_missing(&mut spec.ranges, management.ranges.iter().copied());
            add_missing(&mut spec.exclusions, management.exclusions.iter().copied());
            spec.ipv4_prefix_length = spec.ipv4_prefix_length.or(current.ipv4_prefix_length);
            spec.ipv6_prefix_length = spec.ipv6_prefix_length.or(current.ipv6_prefix_length);
            if !declares_draining_ranges {
                add_missing(&mut spec.ranges, current.draining_ranges.iter().copied());
                spec.draining_ranges.clone_from(&current.draining_ranges);
            }
        }
        Ok(spec)
    }
}

/// One setting of a pool, as people write it.
pub fn setting(spec: &PoolSpec, field: PoolField) -> String {
    match field {
        PoolField::Ranges => listed(&spec.ranges),
        PoolField::Ipv4PrefixLength => spec.prefix_length(Family::Ipv4).to_string(),
        PoolField::Ipv6PrefixLength => spec.prefix_length(Family::Ipv6).to_string(),
        PoolField::Exclusions => listed(&spec.exclusions),
        PoolField::Gateways => listed(&spec.gateways),
        PoolField::DrainingRanges => listed(&spec.draining_ranges),
        PoolField::Draining => spec.draining.to_string(),
        PoolField::Paused => spec.paused.to_string(),
        PoolField::Strategy => spec.strategy.to_string(),
        PoolField::Cooldown => humantime::format_duration(spec.cooldown).to_string(),
        PoolField::AutoSelect => spec.auto_select.to_string(),
        PoolField::Selector => spec.selector.to_string(),
        PoolField::Priority => spec.priority.to_string(),
        PoolField::Labels => Vec::from_iter(spec.labels.iter().map(|(key, value)| format!("{key}={value}"))).join(","),
        PoolField::Description => spec.description.clone(),
        PoolField::Management => {
            string(spec.management.as_ref().map(|it| format!("{} for {}", it.manager, listed(&it.ranges))))
        }
    }
}

/// A size to carve, such as `ipv4/20`.
pub fn parse_size(text: &str) -> Result<(Family, u8), String> {
    let parsed =
        text.split_once('/').and_then(|(family, length)| Some((family.parse().ok()?, length.trim().parse().ok()?)));
    parsed.ok_or_else(|| format!("{text:?} is not FAMILY/LENGTH, such as ipv4/20 or ipv6/56"))
}

pub fn add_missing<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

/// In YAML, a key with nothing after it is null.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

fn sizes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(Family, u8)>, D::Error> {
    Vec::<String>::deserialize(deserializer)?.iter().map(|text| parse_size(text).map_err(D::Error::custom)).collect()
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    humantime::parse_duration(&String::deserialize(deserializer)?)
        .map_err(|error| D::Error::custom(format!("cooldown: {error}")))
}
