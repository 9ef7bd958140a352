//! What is wrong with a plan, as `cidrctl check` and the web page both report it.

use std::collections::HashSet;

use serde::Serialize;

use super::text;
use crate::{Allocation, Block, Pool, cidr_index::CidrIndex, kubernetes::LEAK_LABEL};

/// The owners that an agent can mark as suspected leaks start with one of these.
pub const LEAK_PREFIXES: [&str; 3] = ["capi/", "claim/", "cni"];
/// The percentage from which a pool is nearly full, unless another is asked for.
pub const FULL_AT: u8 = 90;

#[derive(Clone, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub space: String,
    pub subject: String,
    pub detail: String,
}

impl Finding {
    fn of(allocation: &Allocation, kind: &'static str, detail: String) -> Self {
        Self { kind, space: allocation.space.clone(), subject: allocation.owner.clone(), detail }
    }
}

/// Among the allocations of one space. `are_all` is false if their list was cut short.
pub fn conflicts(allocations: &[Allocation], are_all: bool) -> Vec<Finding> {
    let unseen = if are_all { "a block outside your scope" } else { "a block of another owner" };
    let blocks = || {
        let each =
            allocations.iter().flat_map(|allocation| allocation.blocks.iter().map(move |block| (allocation, block)));
        each.filter(|(_, block)| block.conflict)
    };
    let index: CidrIndex<_> = blocks().map(|(allocation, block)| (block.cidr, &allocation.owner)).collect();
    let finding = |(allocation, block): (&Allocation, &Block)| {
        let other = index.overlapping(block.cidr).find(|(_, owner)| ***owner != allocation.owner);
        let other = other.map_or(unseen.into(), |(theirs, owner)| format!("{theirs} of {owner}"));
        Finding::of(allocation, "conflict", format!("{} overlaps {other}", block.cidr))
    };
    blocks().map(finding).collect()
}

pub fn outside_pools(allocation: &Allocation) -> impl Iterator<Item = Finding> {
    let strays =
        allocation.blocks.iter().filter(|it| it.pool.is_none() && allocation.source(it.cidr.family()).is_none());
    strays.map(|block| Finding::of(allocation, "outside-pools", format!("{} is in no pool", block.cidr)))
}

pub fn suspected_leak(allocation: &Allocation) -> Finding {
    let (blocks, why) =
        (crate::wire::listed(allocation.cidrs()), allocation.labels.get(LEAK_LABEL).unwrap_or_default());
    Finding::of(allocation, "suspected-leak", format!("{blocks} seems unused in cluster {why}"))
}

/// Nothing expires in a paused pool.
pub fn expiring(allocation: &Allocation, paused: &HashSet<(&str, &str)>) -> Option<Finding> {
    let mut pools = allocation.blocks.iter().filter_map(|block| block.pool.as_deref());
    let expiry = allocation.expiry.filter(|_| !pools.any(|pool| paused.contains(&(&*allocation.space, pool))))?;
    let detail = format!("{} expires at {}", crate::wire::listed(allocation.cidrs()), text::time(expiry.time));
    Some(Finding::of(allocation, "expires-soon", detail))
}

pub fn of_pool(Pool { spec, usage, .. }: &Pool, full_at: u8) -> Vec<Finding> {
    let finding = |kind, detail| Finding { kind, space: spec.space.clone(), subject: spec.name.clone(), detail };
    let paused = spec.paused.then(|| finding("paused", "it makes no grants until `cidrctl pool resume`".into()));
    let nearly_full = usage.iter().filter_map(|usage| {
        let share = usage.fullness().filter(|share| share * 100.0 >= f64::from(full_at))?;
        let left = format!("{} /{} block(s) left", text::count(&usage.free), usage.prefix_length);
        Some(finding("nearly-full", format!("{} is {} full, with {left}", usage.family, text::percent(share))))
    });
    paused.into_iter().chain(nearly_full).collect()
}
