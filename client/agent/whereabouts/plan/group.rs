//! Networks that share a subnet share its addresses, and so move together.

use std::{collections::BTreeSet, net::IpAddr};

use cidrd::{Cidr, wire::listed};

use super::network::{Network, Range};

#[derive(Debug, Default)]
pub struct Group {
    /// By namespace and name. It is never empty.
    pub networks: Vec<Network>,
    pub subnets: Vec<Cidr>,
    pub space: String,
    /// How the names of whereabouts' objects for it start: empty, or the `network_name` and a dash.
    pub prefix: String,
    /// Why it cannot move.
    pub problems: Vec<String>,
}

fn overlap(a: &Network, b: &Network) -> bool {
    a.ranges.iter().any(|a| b.ranges.iter().any(|b| a.subnet.overlaps(b.subnet)))
}

fn prefix(network: &Network) -> String {
    if network.network_name.is_empty() { String::new() } else { format!("{}-", network.network_name) }
}

pub fn groups(networks: &[Network]) -> Vec<Group> {
    let mut sets: Vec<Vec<Network>> = Vec::new();
    for network in networks {
        let meets = |set: &mut Vec<Network>| set.iter().any(|it| it.space == network.space && overlap(it, network));
        let mut joined = Vec::from_iter(sets.extract_if(.., meets).flatten().chain([network.clone()]));
        joined.sort_by_key(Network::path);
        sets.push(joined);
    }
    sets.sort_by_key(|set| set[0].path());
    sets.into_iter().map(|set| Group::new(set, networks)).collect()
}

impl Group {
    fn new(networks: Vec<Network>, all: &[Network]) -> Self {
        let subnets = BTreeSet::from_iter(networks.iter().flat_map(|it| &it.ranges).map(|range| range.subnet));
        let (space, own) = (networks[0].space.clone(), prefix(&networks[0]));
        let mut group = Self { networks, subnets: Vec::from_iter(subnets), space, prefix: own, problems: Vec::new() };
        for network in &group.networks {
            group.problems.extend(network.problems.iter().map(|problem| format!("{}: {problem}", network.path())));
        }
        if let Some([a, b]) = group.subnets.windows(2).find(|pair| pair[0].overlaps(pair[1])) {
            group.problems.push(format!("{a} and {b} overlap, and a pool has one mask; give them one subnet"));
        }
        if group.networks.iter().any(|network| prefix(network) != group.prefix) {
            group.problems.push(format!("a network_name is also the space {:?}; give another --space", group.space));
        }
        // The name of a Node's IPPool does not show where the network's name ends.
        let is_alike = |other: &&Network| {
            other.has_node_slices && other.space != group.space && prefix(other).starts_with(&group.prefix)
        };
        let alike = all.iter().filter(is_alike).find(|other| group.networks.iter().any(|own| overlap(own, other)));
        if let Some(other) = alike.filter(|_| group.has_node_slices()) {
            group.problems.push(format!("its Nodes' IPPools cannot be told from those of {}", other.path()));
        }
        group
    }

    pub fn title(&self) -> String {
        listed(self.networks.iter().map(Network::path))
    }

    pub fn ranges(&self) -> impl Iterator<Item = &Range> {
        self.networks.iter().flat_map(|network| &network.ranges)
    }

    pub fn subnet_of(&self, address: IpAddr) -> Option<Cidr> {
        self.subnets.iter().copied().find(|subnet| subnet.contains(address.into()))
    }

    pub fn has_node_slices(&self) -> bool {
        self.networks.iter().any(|network| network.has_node_slices)
    }
}
