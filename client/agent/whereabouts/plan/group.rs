//! Networks that share a subnet share its addresses, and so move together.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Result, bail};
use cidrd::{Cidr, wire::listed};

use super::network::{Network, Range};

/// Where whereabouts looks if a network names no file.
const USUAL_PATHS: [&str; 2] =
    ["/etc/kubernetes/cni/net.d/whereabouts.d/whereabouts.conf", "/etc/cni/net.d/whereabouts.d/whereabouts.conf"];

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

/// Fails unless one `--defaults` can stand for the file of every network.
pub fn check_one_defaults_file(groups: &[Group]) -> Result<()> {
    let networks = || groups.iter().flat_map(|group| &group.networks);
    let Some((first, path)) = networks().find_map(|it| Some((it, it.configuration_path.as_deref()?))) else {
        return Ok(());
    };
    let differs = |other: &&Network| match &other.configuration_path {
        Some(other) => other != path,
        None => !USUAL_PATHS.contains(&path),
    };
    if let Some(other) = networks().find(differs) {
        bail!(
            "--defaults is one file, but {} and {} differ in configuration_path; move them in separate runs with \
             --network, or give them one path if they share a subnet",
            first.path(),
            other.path()
        );
    }
    Ok(())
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
        let is_alike = |other: &&Network| other.space != group.space && prefix(other).starts_with(&group.prefix);
        // The IPPool of a narrower subnet looks like a Node's too.
        let is_inside =
            |range: &Range| group.subnets.iter().any(|&own| own != range.subnet && own.contains(range.subnet));
        let alike = all.iter().filter(is_alike).find(|other| {
            other.ranges.iter().any(is_inside)
                || other.has_node_slices && group.networks.iter().any(|own| overlap(own, other))
        });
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
