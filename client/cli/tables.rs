//! Pools, allocations and events as tables.

use std::collections::BTreeSet;

pub use cidrd::text::{count, differences, percent, time};
use cidrd::{
    Allocation, Event, Labels, Pool, PoolSpec, Usage,
    pool_document::setting,
    text::{Described, describe, joined},
    wire::string,
};

use crate::terminal::table;

pub fn header(names: &str) -> Vec<String> {
    names.split(' ').map(str::to_owned).collect()
}

pub fn labels(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

/// The SPACE column is left out when it would only ever say "default", and some others when they are empty.
fn with_spaces<'a>(names: &str, rows: impl Iterator<Item = (&'a str, Vec<String>)>) -> String {
    let names = header(&format!("SPACE {names}"));
    let rows: Vec<Vec<_>> = rows.map(|(space, row)| [space.to_owned()].into_iter().chain(row).collect()).collect();
    let is_shown = |(at, name): (usize, &String)| match &**name {
        "SPACE" => rows.iter().any(|row| row[at] != cidrd::DEFAULT_SPACE),
        "EXPIRES" | "DESCRIPTION" | "PARENT" => rows.iter().any(|row| !row[at].is_empty()),
        _ => true,
    };
    let shown: Vec<_> = names.iter().enumerate().map(is_shown).collect();
    let cells =
        |row: Vec<String>| row.into_iter().zip(&shown).filter_map(|(cell, shown)| shown.then_some(cell)).collect();
    table([names].into_iter().chain(rows).map(cells))
}

pub fn allocation_row(allocation: &Allocation) -> Vec<String> {
    let blocks = allocation
        .blocks
        .iter()
        .map(|block| format!("{}{}", block.cidr, if block.conflict { " (conflict)" } else { "" }));
    let mut pools: Vec<_> = allocation.blocks.iter().map(|block| block.pool.as_deref().unwrap_or("-")).collect();
    pools.dedup();
    vec![
        allocation.owner.clone(),
        joined(blocks),
        joined(pools),
        time(allocation.created),
        string(allocation.expiry.map(|expiry| time(expiry.time))),
        labels(&allocation.labels),
        allocation.description.clone(),
    ]
}

pub fn allocations(allocations: &[Allocation]) -> String {
    with_spaces(
        "OWNER BLOCKS POOL SINCE EXPIRES LABELS DESCRIPTION",
        allocations.iter().map(|allocation| (&*allocation.space, allocation_row(allocation))),
    )
}

pub fn state(spec: &PoolSpec) -> &'static str {
    match (spec.paused, spec.draining) {
        (true, _) => "paused",
        (false, true) => "draining",
        (false, false) => "open",
    }
}

/// The address pools of a list, by space and name.
pub struct AddressPools<'a>(BTreeSet<(&'a str, &'a str)>);

impl<'a> AddressPools<'a> {
    pub fn among(pools: &'a [Pool]) -> Self {
        let specs = pools.iter().map(|pool| &pool.spec).filter(|spec| spec.kind == cidrd::PoolKind::Addresses);
        Self(specs.map(|spec| (&*spec.space, &*spec.name)).collect())
    }

    /// Without its parent at hand, a slice is known by excluding fewer addresses than a subnet must.
    fn is_surely_slice(&self, spec: &PoolSpec, usage: &Usage) -> bool {
        let reserved = || spec.reserved_addresses().filter(|&it| cidrd::Family::of(it) == usage.family).count();
        spec.parent.as_deref().filter(|_| spec.gateways.is_empty()).is_some_and(|parent| {
            self.0.contains(&(&*spec.space, parent)) || usage.excluded.to_f64() < reserved() as f64
        })
    }
}

/// A pool's ranges of one family. Those of a slice that adjoin are written as FIRST-LAST.
pub fn ranges(spec: &PoolSpec, usage: &Usage, address_pools: &AddressPools) -> Vec<String> {
    let is_slice = address_pools.is_surely_slice(spec, usage);
    let ranges = spec.ranges.iter().filter(|range| range.family() == usage.family);
    let ranges = Vec::from_iter(ranges.map(|&range| (range, spec.draining_ranges.contains(&range))));
    let runs = ranges.chunk_by(|a, b| is_slice && a.1 == b.1 && a.0.is_followed_by(b.0));
    let text = |run: &[(cidrd::Cidr, bool)]| match run {
        [(first, _), .., (last, _)] => format!("{}-{}", first.address(), last.last_address()),
        _ => joined(run.iter().map(|(range, _)| range)),
    };
    runs.map(|run| text(run) + if run[0].1 { " (draining)" } else { "" }).collect()
}

pub fn pools(pools: &[Pool]) -> String {
    let address_pools = AddressPools::among(pools);
    let row = |spec: &PoolSpec, usage: &Usage| {
        vec![
            spec.name.clone(),
            string(spec.parent.as_ref()),
            joined(ranges(spec, usage, &address_pools)),
            format!("/{}", usage.prefix_length),
            usage.held.to_string(),
            count(&usage.free),
            usage.cooling.to_string(),
            count(&usage.excluded),
            string(usage.fullness().map(percent)),
            string(usage.largest_free_block),
            usage.conflicts.to_string(),
            state(spec).into(),
            spec.description.clone(),
        ]
    };
    let rows = pools.iter().flat_map(|pool| pool.usage.iter().map(|usage| (&*pool.spec.space, row(&pool.spec, usage))));
    with_spaces(
        "NAME PARENT RANGES BLOCK HELD FREE COOLING EXCLUDED FULL LARGEST-FREE CONFLICTS STATE DESCRIPTION",
        rows,
    )
}

/// A pool's usage, and the settings that are not the default.
pub fn pool_in_full(pool: &Pool) -> String {
    let spec = &pool.spec;
    let changed =
        PoolSpec::default().differences(spec).into_iter().map(|field| vec![format!("{field}:"), setting(spec, field)]);
    let parent = spec.parent.iter().map(|parent| vec!["parent:".into(), parent.clone()]);
    let fixed = [vec!["kind:".into(), spec.kind.to_string()], vec!["revision:".into(), pool.revision.to_string()]];
    format!("{}\n{}", pools(std::slice::from_ref(pool)), table(fixed.into_iter().chain(parent).chain(changed)))
}

pub fn event_row(event: &Event) -> (&str, Vec<String>) {
    let Described { space, name, what, change } = describe(event);
    (space, vec![event.revision.to_string(), time(event.time), what, name.into(), change, event.caller.clone()])
}

/// One line of a stream, whose columns cannot be measured first.
pub fn event_line(event: &Event, with_space: bool) -> String {
    let (space, mut row) = event_row(event);
    row[2] = format!("{:12}", row[2]);
    table([with_space.then(|| space.to_owned()).into_iter().chain(row).collect()])
}
