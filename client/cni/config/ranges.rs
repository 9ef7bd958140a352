//! host-local's range keys, which say how to use the host's blocks in node-block mode.

use std::{net::IpAddr, ops::RangeInclusive};

use cidrd::{Cidr, Family, wire::listed};
use serde::Deserialize;

use crate::{
    address::{bits_of, first_host},
    error::{Error, warn},
};

/// One range, as it is written. Without a `subnet`, it is for the host's block of its family.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct RangeKeys {
    pub subnet: Option<Cidr>,
    pub range_start: Option<IpAddr>,
    pub range_end: Option<IpAddr>,
    pub gateway: Option<IpAddr>,
}

/// The ranges from which a pod gets one address, as they are written.
struct WrittenSet {
    /// Where in the configuration, for errors.
    key: String,
    family: Family,
    subnet: Option<Cidr>,
    ranges: Vec<RangeKeys>,
}

/// All the ranges of a configuration: at most one set for each family.
#[derive(Default)]
pub struct Ranges {
    sets: Vec<WrittenSet>,
    /// Only the runtime gave them. Version 0.1.0 served such a network from the whole block, so they stop no pod.
    pub are_optional: bool,
}

/// The parts of one block from which a pod gets one address.
pub struct RangeSet {
    pub block: Cidr,
    pub ranges: Vec<Range>,
}

pub struct Range {
    pub bits: RangeInclusive<u128>,
    pub gateway: IpAddr,
}

impl RangeKeys {
    /// The first key that is given, with its family.
    pub fn first_key(&self) -> Option<(&'static str, Family)> {
        let addresses = [
            ("subnet", self.subnet.map(Cidr::address)),
            ("rangeStart", self.range_start),
            ("rangeEnd", self.range_end),
            ("gateway", self.gateway),
        ];
        addresses.into_iter().find_map(|(key, address)| Some((key, Family::of(address?))))
    }

    /// With host-local's defaults: from after the network's address to before the IPv4 broadcast address.
    fn within(&self, block: Cidr) -> Result<Range, String> {
        let bits = |key, address: Option<IpAddr>, default| match address {
            Some(address) if !block.contains(address.into()) => Err(format!("{key} {address} is not in {block}")),
            address => Ok(address.map_or(default, bits_of)),
        };
        let last_host = block.last_bits().saturating_sub((block.family() == Family::Ipv4).into());
        let first = bits("rangeStart", self.range_start, block.first_bits().saturating_add(1))?;
        let last = bits("rangeEnd", self.range_end, last_host)?;
        if first > last && self.range_start.or(self.range_end).is_some() {
            return Err("rangeStart is after rangeEnd".into());
        }
        Ok(Range { bits: first..=last, gateway: self.gateway.unwrap_or(first_host(block)) })
    }
}

impl WrittenSet {
    fn within(&self, block: Cidr) -> Result<RangeSet, Error> {
        let ranges: Result<_, _> = self.ranges.iter().map(|range| range.within(block)).collect();
        Ok(RangeSet { block, ranges: ranges.map_err(|problem| Error::config(&self.key, problem))? })
    }
}

impl Ranges {
    /// Adds the set that stands at `key`, unless cidrd cannot express it.
    pub fn push(&mut self, key: String, ranges: Vec<RangeKeys>) -> Result<(), Error> {
        let refuse = |problem: String| Err(Error::config(&key, problem));
        let families: Option<Vec<_>> = ranges.iter().map(|range| Some(range.first_key()?.1)).collect();
        let family = match families.as_deref() {
            None | Some([]) => return refuse("is empty, or has an empty range".into()),
            Some([first, rest @ ..]) if rest.iter().all(|family| family == first) => *first,
            Some(_) => return refuse("mixes IPv4 and IPv6; give each family a list of its own".into()),
        };
        if let Some(other) = self.sets.iter().find(|set| set.family == family) {
            let problem = format!("asks for a second {family} address, beside {}", other.key);
            return refuse(format!("{problem}; cidrd gives an interface one address of each family"));
        }
        let subnet = ranges.iter().find_map(|range| range.subnet);
        if let Some(second) = ranges.iter().filter_map(|range| range.subnet).find(|&other| Some(other) != subnet) {
            return refuse(format!("has a second subnet, {second}; a host has one block of each family"));
        }
        if let Some(small) = subnet.filter(|&subnet| !has_room(subnet)) {
            return refuse(format!("{small} has no room for a gateway and a pod"));
        }
        let set = WrittenSet { key, family, subnet, ranges };
        subnet.map(|subnet| set.within(subnet)).transpose()?;
        self.sets.push(set);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.sets.is_empty()
    }

    /// The blocks that the host must have, IPv4 first.
    pub fn subnets(&self) -> Vec<Cidr> {
        let mut subnets: Vec<_> = self.sets.iter().filter_map(|set| set.subnet).collect();
        subnets.sort();
        subnets
    }

    /// One set for each address that a pod gets. If any subnet is named, only the families named are served.
    pub fn resolve(&self, blocks: &[Cidr]) -> Result<Vec<RangeSet>, Error> {
        match self.within(blocks) {
            Err(problem) if self.are_optional => {
                warn_of_ignored(&problem);
                Self::default().within(blocks)
            }
            sets => sets,
        }
    }

    fn within(&self, blocks: &[Cidr]) -> Result<Vec<RangeSet>, Error> {
        let mut sets = Vec::new();
        for set in &self.sets {
            let agrees = |block: &&Cidr| block.family() == set.family && set.subnet.is_none_or(|it| it == **block);
            let Some(&block) = blocks.iter().find(agrees) else {
                let wanted = set.subnet.map_or(set.family.to_string(), |subnet| subnet.to_string());
                return Err(Error::config(&set.key, format!("is for {wanted}, but the host has {}", listed(blocks))));
            };
            sets.push(set.within(block)?);
        }
        if self.subnets().is_empty() {
            for &block in blocks.iter().filter(|block| self.sets.iter().all(|set| set.family != block.family())) {
                let whole = RangeKeys::default().within(block).map_err(|problem| Error::config("ipam", problem))?;
                sets.push(RangeSet { block, ranges: vec![whole] });
            }
            sets.sort_by_key(|set| blocks.iter().position(|&block| block == set.block));
        }
        Ok(sets)
    }
}

impl RangeSet {
    /// The range from which a pod may have this address.
    pub fn range_of(&self, address: IpAddr) -> Option<&Range> {
        let is_usable = self.block.contains(address.into()) && self.ranges.iter().all(|it| it.gateway != address);
        self.ranges.iter().find(|range| is_usable && range.bits.contains(&bits_of(address)))
    }
}

pub fn warn_of_ignored(problem: &Error) {
    warn(format_args!("{problem}; the runtime's ranges are ignored"));
}

/// Whether a block can hold a gateway and a pod.
pub fn has_room(block: Cidr) -> bool {
    block.prefix_length() + 2 <= block.family().width()
}
