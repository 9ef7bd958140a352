//! What makes a pool's settings valid in themselves.

use std::net::IpAddr;

use cidrd::{
    Cidr, Count, Family, Pool, PoolKind, PoolSpec,
    wire::{excerpt, listed},
};

use super::{Refusal, limits};

/// Checks a pool's settings against each other, and spells out its default sizes.
pub fn validate(spec: &mut PoolSpec) -> Result<(), Refusal> {
    limits::pool(spec)?;
    if spec.ranges.is_empty() {
        return Err(Refusal::invalid("ranges", "is required, such as 10.32.0.0/12"));
    }
    let mut ranges = spec.ranges.clone();
    ranges.sort();
    if let Some([outer, inner]) = ranges.array_windows().find(|[a, b]| a.overlaps(*b)) {
        return Err(Refusal::invalid("ranges", format!("{outer} and {inner} overlap; keep one of them")));
    }
    if let Some(range) = spec.draining_ranges.iter().find(|range| !spec.ranges.contains(range)) {
        return Err(Refusal::invalid("draining_ranges", format!("{range} is not one of the pool's ranges")));
    }
    for &family in Family::ALL {
        check_block_size(spec, family)?;
        spec.set_prefix_length(family, spec.prefix_length(family));
    }
    check_gateways(spec)
}

fn check_block_size(spec: &PoolSpec, family: Family) -> Result<(), Refusal> {
    let field = if family == Family::Ipv4 { "ipv4_prefix_length" } else { "ipv6_prefix_length" };
    let length = spec.prefix_length(family);
    limits::prefix_length(field, family, length)?;
    if spec.kind == PoolKind::Addresses && length != family.width() {
        return Err(Refusal::invalid(
            field,
            format!("an address pool grants single addresses, not /{length}; leave it out"),
        ));
    }
    let largest = spec.ranges.iter().filter(|range| range.family() == family).min_by_key(|range| range.prefix_length());
    match largest.filter(|range| range.prefix_length() > length) {
        Some(range) => {
            let fix = format!("set it to {} or more, or use a larger range", range.prefix_length());
            Err(Refusal::invalid(field, format!("a /{length} block does not fit in {range}; {fix}")))
        }
        None => Ok(()),
    }
}

fn check_gateways(spec: &PoolSpec) -> Result<(), Refusal> {
    let invalid = |problem: String| Err(Refusal::invalid("gateways", problem));
    if let Some(gateway) = spec.gateways.first().filter(|_| spec.kind != PoolKind::Addresses) {
        return invalid(format!("{gateway} needs an address pool; in a pool of blocks, exclude it"));
    }
    for range in &spec.ranges {
        if let Some(second) = spec.gateways.iter().filter(|&&gateway| range.contains(gateway.into())).nth(1) {
            return invalid(format!("{second} is the second gateway of {range}; give one per range"));
        }
    }
    for &family in Family::ALL {
        let (outside, ranges) = (spec.outside_gateways(family), spec.ranges_without_gateway(family).count());
        let problem = match outside.len() {
            0 => continue,
            _ if ranges == 0 => format!("and the pool has no {family} range that lacks a gateway"),
            count if count == 1 || count == ranges => continue,
            _ => format!("and {ranges} {family} range(s) lack a gateway; give one for all, or one for each in order"),
        };
        return invalid(format!("{} is in none of the pool's ranges, {problem}", excerpt(&listed(outside))));
    }
    Ok(())
}

/// The gateways that are left when a pool's ranges are replaced. Each range keeps the one that it had.
pub fn gateways_after(before: &PoolSpec, ranges: &[Cidr]) -> Vec<IpAddr> {
    let mut after = before.clone();
    after.ranges = ranges.to_vec();
    let mut gateways = before.gateways.clone();
    gateways.retain(|&gateway| covers(&after, gateway.into()));
    let outside: Vec<_> = before.gateways_by_range().filter(|&(_, gateway)| !covers(before, gateway.into())).collect();
    for &family in Family::ALL {
        let inherited = |range: Cidr| Some(outside.iter().find(|(old, _)| old.overlaps(range))?.1);
        let kept: Vec<_> = after.ranges_without_gateway(family).filter_map(inherited).collect();
        let is_shared = before.outside_gateways(family).len() == 1;
        gateways.extend(kept.into_iter().take(if is_shared { 1 } else { usize::MAX }));
    }
    gateways
}

pub fn ranges_of(spec: Option<&PoolSpec>) -> &[Cidr] {
    spec.map_or(&[], |spec| &spec.ranges)
}

/// The ranges that make no new grants because they or the pool are draining.
pub fn draining_ranges(spec: &PoolSpec) -> &[Cidr] {
    if spec.draining { &spec.ranges } else { &spec.draining_ranges }
}

pub fn covers(spec: &PoolSpec, cidr: Cidr) -> bool {
    spec.ranges.iter().any(|range| range.contains(cidr))
}

/// What is allowed but probably not meant.
pub fn warnings(Pool { spec, usage, .. }: &Pool) -> Vec<String> {
    const SHOWN: usize = 16;
    let mut warnings = Vec::new();
    // Beside a larger range, one of a single block is no sign of a forgotten prefix length.
    let is_split =
        |family| spec.ranges.iter().any(|it| it.family() == family && it.prefix_length() < spec.prefix_length(family));
    for range in spec.open_ranges().filter(|_| spec.kind == PoolKind::Blocks) {
        let length = spec.prefix_length(range.family());
        if range.prefix_length() == length && !is_split(range.family()) {
            warnings.push(format!("{range} holds exactly one /{length} block; set a longer prefix length to split it"));
        } else if range.prefix_length() > length {
            warnings.push(format!("{range} is too small for a /{length} block"));
        }
    }
    for usage in usage.iter().filter(|usage| usage.total == usage.excluded && usage.total != Count::default()) {
        warnings.push(format!("every {} block is excluded", usage.family));
    }
    for span in spec.exclusions.iter().filter(|span| !spec.ranges.iter().any(|&range| span.overlaps(range))) {
        warnings.push(format!("exclusion {span} is outside the pool's ranges"));
    }
    let is_link_local = |gateway: IpAddr| match gateway {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    for (range, gateway) in spec.gateways_by_range() {
        if !range.contains(gateway.into()) && !is_link_local(gateway) {
            warnings.push(format!(
                "gateway {gateway} is outside its range {range}; if that is meant, exclude it from any pool that has it"
            ));
        }
    }
    if !spec.auto_select && (!spec.selector.is_empty() || spec.priority != 0) {
        warnings.push("selector and priority have no effect without auto_select".into());
    }
    warnings.truncate(SHOWN);
    warnings
}
