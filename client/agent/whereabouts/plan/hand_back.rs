//! The entries that whereabouts needs in its IPPools before it may grant again.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use cidrd::{
    Allocation, Cidr, Pool, PoolKind,
    kubernetes::{Owner, POD_LABEL, StableKind, User},
};

use super::{
    Settings,
    group::Group,
    layout::Layout,
    records::{Entry, Records, object_name},
};

/// What Multus calls a pod's first further interface.
const USUAL_INTERFACE: &str = "net1";

#[derive(Debug, Default)]
pub struct HandBack {
    pub addresses: Vec<Handed>,
    pub ip_pools: Vec<Target>,
    pub problems: Vec<String>,
}

/// An IPPool to write to.
#[derive(Debug)]
pub struct Target {
    pub namespace: String,
    pub name: String,
    pub subnet: Cidr,
}

#[derive(Debug)]
pub struct Handed {
    pub address: IpAddr,
    pub subnet: Cidr,
    pub offset: i64,
    pub entry: Entry,
}

/// `None` for what is no pod's of this cluster.
fn pod_entry(held: &Allocation, settings: &Settings) -> Option<Entry> {
    let parts = Vec::from_iter(held.owner.split('/'));
    match Owner::parse(&held.owner).filter(|owner| owner.cluster() == Some(&settings.cluster_name))? {
        Owner::Attachment { .. } => {
            let podref = held.labels.get(POD_LABEL).unwrap_or_default().into();
            Some(Entry { id: parts[5].into(), podref, ifname: parts[6].into() })
        }
        Owner::Stable { namespace, kind, name, .. } => match User::all(&held.labels).find_map(|(_, user)| user) {
            // A VM's address outlives its pod, also while it migrates.
            _ if kind == StableKind::Vm => None,
            Some(user) => {
                Some(Entry { id: user.container, podref: format!("{namespace}/{name}"), ifname: user.interface })
            }
            // Its pod can take it even from a paused pool.
            None => {
                let ifname = parts.get(6).unwrap_or(&USUAL_INTERFACE).to_string();
                Some(Entry { id: held.owner.clone(), podref: format!("{namespace}/{name}"), ifname })
            }
        },
        _ => None,
    }
}

impl HandBack {
    /// Whereabouts reads only its own namespace, and would grant again whatever is written to another.
    fn add_targets(&mut self, name: &str, subnet: Cidr, records: &Records, settings: &Settings) {
        let existing = records.ip_pools.iter().filter(|pool| pool.name == name).map(|pool| &pool.namespace);
        let mut namespaces = BTreeSet::from_iter(existing.chain(&settings.whereabouts_namespace));
        if namespaces.is_empty() {
            namespaces.extend(records.ip_pools.iter().map(|pool| &pool.namespace));
            if namespaces.len() != 1 {
                self.problems.push(format!("cannot tell where IPPool {name} belongs; give --whereabouts-namespace"));
                return;
            }
        }
        let target = |namespace: &String| Target { namespace: namespace.clone(), name: name.into(), subnet };
        self.ip_pools.extend(namespaces.into_iter().map(target));
    }

    /// `held` is what the server has in the group's subnets, and `on_server` the pools of every space.
    pub fn new(
        group: &Group,
        layout: &Layout,
        on_server: &[Pool],
        held: &[Allocation],
        records: &Records,
        settings: &Settings,
    ) -> Self {
        let mut back = Self::default();
        let is_in_bounds = |block: Cidr| group.ranges().any(|range| range.bounds.overlaps(block));
        if group.has_node_slices() {
            back.problems.push("with node_slice_size, whereabouts has no IPPool for an address of any Node".into());
        }
        for &subnet in &group.subnets {
            back.add_targets(&object_name(&group.prefix, subnet), subnet, records, settings);
        }
        for Pool { spec, .. } in on_server.iter().filter(|pool| pool.spec.space == group.space && !pool.spec.paused) {
            let is_own = |name: &String| layout.pools.iter().any(|own| own.name == *name);
            let is_below = spec.kind == PoolKind::Addresses && spec.parent.as_ref().is_some_and(is_own);
            if is_below && !is_own(&spec.name) && spec.ranges.iter().any(|&range| is_in_bounds(range)) {
                back.problems.push(format!("pool {} also grants in these ranges; pause it", spec.name));
            }
        }
        for held in held {
            let of_pod = pod_entry(held, settings);
            // Whereabouts' reconciler leaves an entry alone if it names no pod.
            let entry = of_pod.clone().unwrap_or_else(|| Entry { id: held.owner.clone(), ..Entry::default() });
            for block in held.cidrs().filter(|&block| of_pod.is_some() || is_in_bounds(block)) {
                let Some(&subnet) = group.subnets.iter().find(|subnet| subnet.overlaps(block)) else { continue };
                let offset = block.is_single_address().then(|| i64::try_from(block.first_bits() - subnet.first_bits()));
                match offset {
                    Some(Ok(offset)) => {
                        back.addresses.push(Handed { address: block.address(), subnet, offset, entry: entry.clone() });
                    }
                    _ => back.problems.push(format!("an IPPool cannot record {block}, which {} holds", held.owner)),
                }
            }
        }
        // If whereabouts has granted since the server last did, a running pod's entry is the newer one.
        let entries = records.ip_pools.iter().filter(|pool| pool.is_of(group)).flat_map(|pool| pool.entries());
        let running = HashMap::<_, _>::from_iter(entries.filter_map(|(address, entry)| {
            let pod = records.pods.get(&entry.podref).filter(|pod| !pod.has_ended)?;
            pod.has(address?)?.then_some((address?, &entry.podref))
        }));
        back.addresses.retain(|handed| running.get(&handed.address).is_none_or(|pod| **pod == handed.entry.podref));
        back.addresses.sort_by_key(|handed| handed.address);
        back
    }
}
