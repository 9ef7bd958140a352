//! Pools, allocations and events, as the templates show them. Long text is cut, and the view of the one thing has it all.

use std::time::SystemTime;

use cidrd::{
    Allocation, Cidr, Event, Forecast, OUT_OF_SCOPE, Outlook, Pool, PoolSpec, Span,
    kubernetes::{Owner, PLAN_LABEL},
    proto,
    text::{self, describe},
    wire::{Decode, excerpt, required},
};

use super::{links::Links, page::Link, visit::decoded};
use crate::service::Error;

/// Of a pool's ranges, or an allocation's labels.
const ITEMS_SHOWN: usize = 3;
/// The style has a class for each.
const DEEPEST: u32 = 8;

pub struct PoolRow {
    pub name: Link,
    pub depth: u32,
    pub is_collapsed: bool,
    pub description: String,
    pub marks: Vec<&'static str>,
    pub families: Vec<FamilyRow>,
}

pub struct FamilyRow {
    pub ranges: String,
    /// From 0 to 100. `None` if nothing is usable.
    pub fullness: Option<(u8, String)>,
    pub held: u64,
    pub free: String,
    pub outlook: String,
}

pub struct AllocationRow {
    pub owner: Link,
    pub blocks: Vec<String>,
    pub pool: Link,
    pub description: String,
    pub labels: Vec<String>,
    pub expires: String,
    pub marks: Vec<&'static str>,
}

pub struct EventRow {
    pub time: String,
    pub what: String,
    pub name: Link,
    pub change: String,
    pub caller: String,
}

/// Who keeps something as it is, and would undo a change or be harmed by it.
pub struct Manager {
    pub mark: &'static str,
    pub warning: String,
}

pub fn manager_of_pool(spec: &PoolSpec) -> Option<Manager> {
    let (mark, who) = match (&spec.management, spec.labels.get(PLAN_LABEL)) {
        (Some(by), _) if by.is_by_address_pool() => {
            ("Kubernetes", "An AddressPool declares this pool, and its agent will undo a change".into())
        }
        (Some(_), _) => ("agent", "A cluster's agent manages this pool, and may undo a change".into()),
        (None, Some(file)) => (
            "Git",
            format!("The plan file {} declares this pool, and its next apply will undo a change", excerpt(file)),
        ),
        (None, None) => return None,
    };
    Some(Manager { mark, warning: format!("{who}. Make the change there.") })
}

pub fn manager_of(held: &Allocation) -> Option<Manager> {
    let in_use = "Its address may be in use, and freeing it or handing it over could give that to a second owner.";
    let (mark, warning) = match (Owner::parse(&held.owner), held.labels.get(PLAN_LABEL)) {
        (_, Some(file)) if held.uid.is_none() => {
            ("Git", format!("The plan file {} declares this, and its next apply will undo a change.", excerpt(file)))
        }
        (Some(Owner::Node { .. }), _) => ("agent", format!("A cluster's agent holds this for a Node. {in_use}")),
        (Some(Owner::Claim { .. } | Owner::InCluster { .. }), _) => {
            ("agent", format!("A cluster's agent holds this for a claim. {in_use}"))
        }
        _ if ["cni/", "cni-block/", "cni-stable/"].iter().any(|it| held.owner.starts_with(it)) => {
            ("host", format!("A host holds this for its pods. {in_use}"))
        }
        _ if held.uid.is_some() => ("controller", format!("A controller holds this. {in_use}")),
        _ => return None,
    };
    Some(Manager { mark, warning })
}

/// To the minute, in UTC.
pub fn minute(time: SystemTime) -> String {
    text::time(time).get(..16).unwrap_or_default().replace('T', " ")
}

/// A single address with no /32 behind it.
pub fn block(cidr: Cidr) -> String {
    Span::from(cidr).to_string()
}

pub fn pool_link(links: &Links, name: Option<&str>) -> Link {
    match name {
        None => Link::new("no pool", String::new()),
        Some(OUT_OF_SCOPE) => Link::new(OUT_OF_SCOPE, String::new()),
        Some(name) => Link::new(excerpt(name), links.pool(name)),
    }
}

/// Those of a slice that adjoin are joined, as people wrote them.
pub fn ranges(spec: &PoolSpec, family: cidrd::Family) -> Vec<String> {
    let may_be_slice = spec.kind == cidrd::PoolKind::Addresses && spec.parent.is_some() && spec.gateways.is_empty();
    let ranges = Vec::from_iter(spec.ranges.iter().copied().filter(|range| range.family() == family));
    let written = |run: &[Cidr]| match run {
        [first, .., last] => format!("{}-{}", first.address(), last.last_address()),
        _ => text::joined(run),
    };
    ranges.chunk_by(|&a, &b| may_be_slice && a.is_followed_by(b)).map(written).collect()
}

fn first_few(all: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let more = all.len().checked_sub(ITEMS_SHOWN).filter(|&more| more > 0).map(|more| format!("and {more} more"));
    all.take(ITEMS_SHOWN).chain(more).collect()
}

fn outlook(forecast: &Forecast) -> String {
    match (forecast.outlook, forecast.full_time) {
        (Outlook::Growing, Some(time)) => text::time(time).get(..10).unwrap_or_default().to_owned(),
        (Outlook::Growing, None) => "not for 100 years".into(),
        (Outlook::Full, _) => "full now".into(),
        (Outlook::NotGrowing, _) => "not growing".into(),
        (Outlook::Closed, _) => "closed".into(),
        _ => "too early to tell".into(),
    }
}

impl PoolRow {
    pub fn new(links: &Links, Pool { spec, usage, .. }: &Pool, forecasts: &[Forecast]) -> Self {
        let family = |(at, usage): (usize, &cidrd::Usage)| FamilyRow {
            ranges: first_few(ranges(spec, usage.family).into_iter()).join(", "),
            fullness: usage.fullness().map(|share| ((share * 100.0) as u8, text::percent(share))),
            held: usage.held,
            free: match spec.kind {
                cidrd::PoolKind::Addresses => text::count(&usage.free),
                _ => format!("{} × /{}", text::count(&usage.free), usage.prefix_length),
            },
            outlook: forecasts.get(at).map_or("not known yet".into(), outlook),
        };
        let is_draining = spec.draining || !spec.draining_ranges.is_empty();
        let states =
            [(spec.paused, "paused"), (is_draining, "draining"), (usage.iter().any(|it| it.conflicts > 0), "conflict")];
        let states = states.into_iter().filter_map(|(holds, mark)| holds.then_some(mark));
        Self {
            name: pool_link(links, Some(&spec.name)),
            depth: 0,
            is_collapsed: false,
            description: excerpt(&spec.description),
            marks: states.chain(manager_of_pool(spec).map(|it| it.mark)).collect(),
            families: usage.iter().enumerate().map(family).collect(),
        }
    }

    pub fn of_tree(links: &Links, row: proto::TreeRow, epoch: &str) -> Result<(Self, Pool), Error> {
        let pool = required("pool", row.pool)?.decode(epoch)?;
        let shown = Self::new(links, &pool, &decoded(row.forecasts, epoch)?);
        Ok((Self { depth: row.depth.min(DEEPEST), is_collapsed: row.collapsed, ..shown }, pool))
    }
}

impl AllocationRow {
    pub fn new(links: &Links, held: &Allocation) -> Self {
        let conflict = held.blocks.iter().any(|block| block.conflict).then_some("conflict");
        // Those that cidrd's own programs keep are of no use at a glance.
        let labels = Vec::from_iter(held.labels.iter().filter(|(key, _)| !key.starts_with("cidrd.io/")));
        Self {
            owner: Link::new(excerpt(&held.owner), links.allocation(held)),
            blocks: held.cidrs().map(block).collect(),
            pool: pool_link(links, held.blocks.first().and_then(|block| block.pool.as_deref())),
            description: excerpt(&held.description),
            labels: first_few(labels.iter().map(|(key, value)| format!("{key}={value}").chars().take(40).collect())),
            expires: held.expiry.map(|expiry| minute(expiry.time)).unwrap_or_default(),
            marks: conflict.into_iter().chain(manager_of(held).map(|it| it.mark)).collect(),
        }
    }

    pub fn all(links: &Links, messages: Vec<proto::Allocation>, epoch: &str) -> Result<Vec<Self>, Error> {
        Ok(decoded(messages, epoch)?.iter().map(|held| Self::new(links, held)).collect())
    }
}

impl EventRow {
    pub fn new(links: &Links, event: &Event) -> Self {
        let described = describe(event);
        let name = match &event.allocation {
            Some(change) => Link::new(excerpt(described.name), links.allocation(change.subject())),
            None => pool_link(links, Some(described.name)),
        };
        let change = described.change.replace(" -> ", " → ").chars().take(400).collect();
        Self { time: minute(event.time), what: described.what, name, change, caller: excerpt(&event.caller) }
    }
}
