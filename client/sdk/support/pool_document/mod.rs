//! A pool as people declare it, in the file of `cidrctl apply` or anywhere else.
//!
//! [`PoolSpec`] is `non_exhaustive`, so outside this library a conversion could leave a field out and still compile.
//! [`PoolDocument`] is not. Convert through it, and name every field.

mod ranges;
pub mod values;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use self::values::is_default;
pub use self::{
    ranges::{Ranges, without},
    values::parse_size,
};
use crate::{
    Cidr, CreatePoolRequest, Family, Management, OUT_OF_SCOPE, PoolField, PoolKind, PoolSpec, Selector, Span, Strategy,
    wire::{decode_space, given, listed, string},
};

/// A pool. A key that is left out means its default, unless its description says otherwise.
// Editors show these comments, from the JSON Schema.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "Pool"))]
#[serde(deny_unknown_fields)]
pub struct PoolDocument {
    /// Unique in its space.
    pub name: String,
    /// The routing domain. The default is that of --space.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub space: Option<String>,
    /// Whether it grants blocks, which is the default, or single addresses. It cannot change.
    #[serde(default, deserialize_with = "values::or_default", skip_serializing_if = "is_default")]
    #[cfg_attr(feature = "schema", schemars(with = "String", extend("enum" = PoolKind::ALL)))]
    pub kind: PoolKind,
    /// The pool that the ranges lie in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// CIDRs to grant from. A child of an address pool may also have FIRST-LAST.
    #[serde(default, deserialize_with = "values::or_default", skip_serializing_if = "is_default")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub ranges: Ranges,
    /// Sizes of ranges for the server to choose from the parent, such as ipv4/20.
    #[serde(default, with = "values::sizes", skip_serializing_if = "is_default")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>", inner(pattern(r"^[iI][pP][vV][46]/[0-9]+$"))))]
    pub carve: Vec<(Family, u8)>,
    /// The default size of an IPv4 block. The default is 24.
    #[serde(default, deserialize_with = "values::prefix_length", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(range(max = 32)))]
    pub ipv4_prefix_length: Option<u8>,
    /// The default size of an IPv6 block. The default is 64.
    #[serde(default, deserialize_with = "values::prefix_length", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(range(max = 128)))]
    pub ipv6_prefix_length: Option<u8>,
    /// What no new grant overlaps, here or in a child pool: addresses, CIDRs or FIRST-LAST.
    #[serde(default, deserialize_with = "values::or_default", skip_serializing_if = "is_default")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub exclusions: Vec<Span>,
    /// For an address pool: at most one for each range.
    #[serde(default, deserialize_with = "values::addresses", skip_serializing_if = "is_default")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub gateways: Vec<IpAddr>,
    /// Those of the ranges that make no new grants. If left out, the ranges that an agent drains stay draining.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<Vec<String>>"))]
    pub draining_ranges: Option<Ranges>,
    /// The pool makes no new grants, and is passed over when the server chooses one.
    #[serde(default, deserialize_with = "values::switch", skip_serializing_if = "is_default")]
    pub draining: bool,
    /// The pool makes no new grants. If left out it stays as it is, since a restore pauses pools for a reason.
    #[serde(default, deserialize_with = "values::optional_switch", skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
    /// With rotate, the default, a freed block is reused last. With pack, large blocks stay whole.
    #[serde(default, deserialize_with = "values::or_default", skip_serializing_if = "is_default")]
    #[cfg_attr(feature = "schema", schemars(with = "String", extend("enum" = Strategy::ALL)))]
    pub strategy: Strategy,
    /// For this long, such as 10m, a freed block goes only to its last owner.
    #[serde(default, with = "values::duration", skip_serializing_if = "is_default")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub cooldown: Duration,
    /// The server may choose this pool for a request that names none.
    #[serde(default, deserialize_with = "values::switch", skip_serializing_if = "is_default")]
    pub auto_select: bool,
    /// With auto_select: the labels of the requests that it serves, such as rack=a,!spot.
    #[serde(default, deserialize_with = "values::or_default", skip_serializing_if = "is_default")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub selector: Selector,
    /// With auto_select: a higher one is tried first.
    #[serde(default, deserialize_with = "values::whole_number", skip_serializing_if = "is_default")]
    pub priority: i32,
    /// The pool's own labels.
    #[serde(default, deserialize_with = "values::or_default", skip_serializing_if = "is_default")]
    #[cfg_attr(feature = "schema", schemars(schema_with = "values::labels_schema"))]
    pub labels: BTreeMap<String, String>,
    /// Free text, of up to 1,024 bytes.
    #[serde(default, deserialize_with = "values::or_default", skip_serializing_if = "is_default")]
    pub description: String,
    /// Set by an agent, and never declared.
    #[serde(skip)]
    pub management: Option<Management>,
}

/// Why a document cannot be applied to the pool that exists.
#[derive(Debug, thiserror::Error)]
pub enum Unchangeable {
    #[error("pool {pool} has the kind {kind}, which cannot change; delete the pool, and create it anew")]
    Kind { pool: String, kind: PoolKind },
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
            ranges: ranges.into(),
            draining_ranges: Some(draining_ranges.into()),
            paused: Some(paused),
            labels: (&labels).into(),
            name,
            kind,
            parent,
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
            parent: parent.as_deref().and_then(given),
            ranges: ranges.to_vec(),
            draining_ranges: draining_ranges.unwrap_or_default().to_vec(),
            paused: paused.unwrap_or_default(),
            labels: labels.into_iter().collect(),
            kind,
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
    /// The shortest document for these settings. It never has `paused`, since applying that could end a restore's pause.
    pub fn describing(spec: PoolSpec, is_slice: bool) -> Self {
        let usual = PoolSpec { kind: spec.kind, ..PoolSpec::default() };
        let mut document = Self { paused: None, management: None, ..spec.into() };
        document.ipv4_prefix_length.take_if(|length| *length == usual.prefix_length(Family::Ipv4));
        document.ipv6_prefix_length.take_if(|length| *length == usual.prefix_length(Family::Ipv6));
        document.draining_ranges.take_if(|ranges| ranges.is_empty());
        document.draining_ranges.iter_mut().chain([&mut document.ranges]).for_each(|it| it.has_spans = is_slice);
        document
    }

    /// Whether it writes a range as `first-last`. That suits only a slice: any other pool would take each CIDR of it
    /// for a subnet.
    pub fn has_spans(&self) -> bool {
        self.draining_ranges.iter().chain([&self.ranges]).any(|ranges| ranges.has_spans)
    }

    /// The settings that an existing pool should have. What was carved for it, or added by an agent, stays.
    pub fn applied_to(mut self, current: &PoolSpec) -> Result<PoolSpec, Unchangeable> {
        self.paused.get_or_insert(current.paused);
        let declares_draining_ranges = self.draining_ranges.is_some();
        let CreatePoolRequest { mut spec, carve, .. } = self.into();
        if current.kind != spec.kind {
            return Err(Unchangeable::Kind { pool: spec.name, kind: current.kind });
        }
        if spec.parent.is_some() && current.parent.as_deref() == Some(OUT_OF_SCOPE) {
            spec.parent.clone_from(&current.parent);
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
        keep_order(&mut spec.exclusions, &current.exclusions);
        keep_order(&mut spec.draining_ranges, &current.draining_ranges);
        Ok(spec)
    }
}

/// For a list whose order means nothing, so that another order is no change.
fn keep_order<T: Ord + Clone>(wanted: &mut Vec<T>, current: &[T]) {
    if BTreeSet::from_iter(wanted.iter()) == BTreeSet::from_iter(current) {
        *wanted = current.to_vec();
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

pub fn add_missing<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}
