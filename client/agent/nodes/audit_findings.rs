//! What `audit` says of the blocks that Nodes have, and of the room that is left. It needs no server.

use cidrd::{Cidr, Pool, Usage, wire::listed};

use super::{
    decide::host_prefix,
    model::{node::Node, state::State},
};

pub fn findings(state: &State) -> Vec<String> {
    let of_pools = usable_pools(state).flat_map(|pool| &pool.spec.ranges);
    let ranges = Vec::from_iter(state.settings.cluster_ranges.iter().chain(of_pools).copied());
    let services = state.service_ranges();
    let mut findings = Vec::from_iter(state.nodes.iter().flat_map(|node| of_node(state, node, &ranges, &services)));
    for held in state.cache.allocations.values() {
        for block in held.blocks.iter().filter(|block| block.conflict) {
            findings.push(format!("conflict: {} of {} overlaps another owner's block", block.cidr, held.owner));
        }
    }
    findings
}

fn of_node(state: &State, node: &Node, ranges: &[Cidr], services: &[Cidr]) -> Vec<String> {
    let (settings, name) = (&state.settings, &node.name);
    let mut findings = Vec::new();
    for &block in &node.blocks {
        for (theirs, other) in state.nodes.holders_of(block).filter(|(_, other)| other.name > *name) {
            findings.push(format!("duplicate: {block} of {name} overlaps {theirs} of {}", other.name));
        }
        let is_from_cloud = settings.source_of(node, block.family()).cloud().is_some();
        let needs_no_range = is_from_cloud || host_prefix::is_of_host(settings, node, block);
        if !ranges.is_empty() && !ranges.iter().any(|range| range.contains(block)) && !needs_no_range {
            findings.push(format!("outside the range: {block} of {name}"));
        }
        for service in services.iter().filter(|service| service.overlaps(block)) {
            findings.push(format!("overlaps services: {block} of {name} overlaps {service}"));
        }
        // A cloud's block may hold its own Node's address.
        for (address, other) in state.nodes.addresses_in(block).filter(|(_, it)| !is_from_cloud || it.name != *name) {
            findings.push(format!("holds a Node's address: {block} of {name} holds {address} of {}", other.name));
        }
    }
    let mut pairs = node.blocks.iter().zip(&settings.cluster_ranges);
    if settings.cluster_ranges.len() == 2 && pairs.any(|(block, range)| block.family() != range.family()) {
        findings.push(format!("family order: {name} has {}, unlike --cluster-cidr", listed(&node.blocks)));
    }
    for family in state.missing_families(node).into_iter().filter(|_| !node.blocks.is_empty()) {
        findings.push(format!("missing family: {name} has no {family} block, and must be recreated to get one"));
    }
    findings
}

pub fn room(state: &State) -> Vec<String> {
    let of_flags = state.settings.cluster_ranges.iter().map(|&range| {
        let length = state.settings.managed_mask_size(range.family());
        let (taken, total) = state.nodes.usage(range, length, &state.service_ranges());
        format!("{range}: {} of {total} /{length} blocks free", &total - &taken)
    });
    let of_pools = usable_pools(state).flat_map(|pool| {
        pool.usage.iter().map(|Usage { free, total, family, prefix_length, .. }| {
            format!("pool {}: {free} of {total} {family} /{prefix_length} blocks free", pool.spec.name)
        })
    });
    of_flags.chain(of_pools).collect()
}

/// The pools that Nodes may draw from.
fn usable_pools(state: &State) -> impl Iterator<Item = &Pool> {
    let settings = &state.settings;
    state.cache.pools.values().filter(|Pool { spec, .. }| {
        Some(&spec.name) == settings.pool.as_ref()
            || (settings.select_pools && spec.auto_select)
            || (settings.allow_pinning && super::decide::pools::is_shared(spec))
    })
}
