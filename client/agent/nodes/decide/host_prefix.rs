//! IPv6 blocks from the prefix that is routed to a Node's host.
//!
//! The Nodes on one prefix share a pool for it. A Node can write its own annotation, so the annotation is not
//! trusted: it can lead only to a pool that this module made for this cluster.

use std::net::{IpAddr, Ipv6Addr};

use cidrd::{BlockRequest, Cidr, Family, Management, Pool, PoolSpec};

use super::{
    action::Action,
    pass::{Pass, Stop},
    problem::Problem,
};
use crate::{
    host::annotation::{KEY as ANNOTATION, parse},
    nodes::model::{node::Node, settings::Settings, source::Source, state::State},
};

/// Marks a host's pool. Its value is the prefix as it was published.
const POOL_LABEL: &str = "cidrd.io/host-prefix";

/// A range to draw from, and the size of its blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Split {
    range: Cidr,
    length: u8,
    /// The prefix as it was published. `range` is all of it, or one /64 of it.
    prefix: Cidr,
}

impl Split {
    /// By `--node-cidr-mask-size-ipv6` if that fits, and otherwise as Talos does.
    fn of(address: IpAddr, prefix: Cidr, mask_size: Option<u8>) -> Result<Self, String> {
        let length = prefix.prefix_length();
        if let Some(length) = mask_size.filter(|&size| size > length) {
            return Ok(Self { range: prefix, length, prefix });
        }
        let extra_bits = match length {
            ..64 => return Ok(Self { range: Cidr::around(address, 64).unwrap_or(prefix), length: 80, prefix }),
            64..=99 => 16,
            100..=105 => 8,
            106..=111 => 4,
            112..=118 => 2,
            119 => 1,
            128 => return Err(format!("{prefix} is a lone address, not a routed prefix")),
            _ => return Err(format!("{prefix} is too small to split; it must be a /119 or shorter")),
        };
        Ok(Self { range: prefix, length: length + extra_bits, prefix })
    }

    /// Under earlier flags the same prefix may have been split differently. While that pool exists, it is used.
    fn or_earlier(self, state: &State) -> Self {
        let prefix = self.prefix.to_string();
        let ours = state
            .cache
            .pools
            .values()
            .filter(|pool| pool.spec.labels.get(POOL_LABEL) == Some(&prefix) && state.manages(pool));
        let mut earlier =
            ours.filter_map(|pool| Some((*pool.spec.ranges.first()?, pool.spec.prefix_length(Family::Ipv6))));
        let found = earlier.find(|&(range, _)| {
            range != self.range && range.overlaps(self.range) && is_allowed(&state.settings, range)
        });
        found.map_or(self, |(range, length)| Self { range, length, ..self })
    }

    /// The usable entries of a Node's annotation, in order, and the reasons against the others.
    fn all_of(settings: &Settings, annotation: &str) -> Result<(Vec<Self>, Vec<String>), String> {
        let (mut usable, mut objections) = (Vec::new(), Vec::new());
        for (address, prefix) in parse(annotation)? {
            match Self::of(address, prefix, settings.mask_sizes.get(&Family::Ipv6).copied()) {
                Ok(split) if is_allowed(settings, split.range) => usable.push(split),
                Ok(split) => objections.push(format!("{} is outside --host-prefix-allow", split.range)),
                Err(objection) => objections.push(objection),
            }
        }
        Ok((usable, objections))
    }
}

fn is_allowed(settings: &Settings, range: Cidr) -> bool {
    settings.host_prefix_allow.is_empty() || settings.host_prefix_allow.iter().any(|allowed| allowed.contains(range))
}

/// What to ask for, or `None` to fall back to the cluster's pool. Adds what the block must not hold to `avoid`.
pub fn block_request(
    state: &State,
    pass: &Pass,
    node: &Node,
    avoid: &mut Vec<Cidr>,
) -> Result<Option<BlockRequest>, Stop> {
    let settings = &state.settings;
    let annotation = node.annotations.get(ANNOTATION).ok_or_else(|| {
        Problem::NotAvailable(format!(
            "waiting for the annotation {ANNOTATION}; run `cidrd-agent publish` on the Node, or write it"
        ))
    })?;
    let refused = |why: String| Problem::Refused(format!("annotation {ANNOTATION}: {why}"));
    let (usable, objections) = Split::all_of(settings, annotation).map_err(refused)?;
    let split = match usable.first() {
        Some(&split) => split.or_earlier(state),
        None if !objections.is_empty() => return Err(refused(objections.join("; ")).into()),
        None if settings.host_prefix_fallback => return Ok(None),
        None => {
            let advice = "route one to it, or give --host-prefix-fallback to use the cluster's range";
            return Err(
                Problem::NotAvailable(format!("the Node has published that it has no IPv6 prefix; {advice}")).into()
            );
        }
    };
    let mut block = BlockRequest::sized(Family::Ipv6, split.length);
    block.pool = Some(ensure_pool(state, pass, split)?);
    let gateways = settings.host_prefix_gateways.iter().map(|&gateway| gateway_in(split.range, gateway));
    avoid.extend(state.nodes.addresses_in(split.range).map(|(address, _)| address).chain(gateways).map(Cidr::from));
    avoid.dedup();
    Ok(Some(block))
}

/// A gateway with no network part, such as `::1`, counts from the start of the prefix.
fn gateway_in(range: Cidr, gateway: Ipv6Addr) -> IpAddr {
    let is_offset = gateway.to_bits() >> 64 == 0;
    if is_offset { Ipv6Addr::from_bits(range.first_bits() | gateway.to_bits()) } else { gateway }.into()
}

/// Whether a pool was made for a host's prefix.
pub fn is_host_pool(pool: &Pool) -> bool {
    pool.spec.labels.get(POOL_LABEL).is_some()
}

/// The name of the pool for a prefix, which is created if need be.
fn ensure_pool(state: &State, pass: &Pass, Split { range, length, prefix }: Split) -> Result<String, Stop> {
    let settings = &state.settings;
    let name =
        format!("{}-host-{}", settings.cluster_name, range.to_string().replace("::/", "-").replace([':', '/'], "-"));
    match pass.read_pool(&name)? {
        Some(pool) if is_host_pool(pool) && state.manages(pool) && pool.spec.ranges == [range] => Ok(name),
        Some(_) => {
            Err(Problem::Refused(format!("pool {name:?} exists, and is not this cluster's pool for {range}")).into())
        }
        None => {
            let mut spec = PoolSpec::new(name, [range]);
            spec.space.clone_from(&settings.space);
            spec.ipv6_prefix_length = Some(length);
            spec.labels.insert(POOL_LABEL, prefix.to_string());
            spec.management = Some(Management::by(&state.cluster_id));
            Err(Action::CreatePool(spec).into())
        }
    }
}

/// Creates the pool again for a block that a Node already has from its host's prefix, as after the store was lost.
pub fn restore_pool(state: &State, pass: &Pass, node: &Node, block: Cidr) -> Result<(), Stop> {
    split_around(&state.settings, node, block).map_or(Ok(()), |split| ensure_pool(state, pass, split).map(drop))
}

/// Whether a block lies in a prefix that the Node may draw from.
pub fn is_of_host(settings: &Settings, node: &Node, block: Cidr) -> bool {
    split_around(settings, node, block).is_some()
}

fn split_around(settings: &Settings, node: &Node, block: Cidr) -> Option<Split> {
    let annotation =
        node.annotations.get(ANNOTATION).filter(|_| settings.source_of(node, block.family()) == Source::HostPrefix)?;
    Split::all_of(settings, annotation).ok()?.0.into_iter().find(|split| split.range.contains(block))
}

/// After a release, tries to delete the host's pool that the block was in. The server refuses while it has others.
pub fn delete_emptied_pool(state: &State, pass: &Pass) -> Result<(), Stop> {
    let released = pass.released.as_ref().filter(|_| !pass.has_tried_to_delete_pool);
    let Some(block) = released.and_then(|released| released.block(Family::Ipv6)) else { return Ok(()) };
    let has_block =
        |pool: &&Pool| is_host_pool(pool) && pool.spec.ranges.iter().any(|range| range.contains(block.cidr));
    match state.cache.pools.values().find(has_block).filter(|pool| state.manages(pool)) {
        Some(pool) => Err(Action::DeletePool(pool.clone()).into()),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(entry: &str, mask_size: Option<u8>) -> Result<String, String> {
        let (address, prefix) = parse(entry)?[0];
        Split::of(address, prefix, mask_size).map(|split| format!("{} into /{}", split.range, split.length))
    }

    #[test]
    fn sizes_follow_the_table_of_talos() {
        let table = [
            (64, 80),
            (80, 96),
            (96, 112),
            (99, 115),
            (100, 108),
            (105, 113),
            (106, 110),
            (111, 115),
            (112, 114),
            (118, 120),
            (119, 120),
        ];
        for (prefix, block) in table {
            assert_eq!(split(&format!("2001:db8::1/{prefix}"), None), Ok(format!("2001:db8::/{prefix} into /{block}")));
        }
        assert_eq!(split("2001:db8:0:7::1/56", None).unwrap(), "2001:db8:0:7::/64 into /80");
        assert!(split("2001:db8::1/120", None).unwrap_err().contains("too small"));
        assert!(split("2001:db8::1/128", Some(80)).unwrap_err().contains("lone address"));
    }

    #[test]
    fn the_flag_wins_only_where_it_is_longer_than_the_prefix() {
        assert_eq!(split("2001:db8:0:7::1/56", Some(64)).unwrap(), "2001:db8::/56 into /64");
        assert_eq!(split("2001:db8::1/64", Some(64)).unwrap(), "2001:db8::/64 into /80");
        assert_eq!(split("2001:db8::1/96", Some(80)).unwrap(), "2001:db8::/96 into /112");
    }
}
