//! What the list of allocations tells about which hosts and sandboxes have replaced others.

use std::{collections::HashMap, time::SystemTime};

use cidrd::{
    Allocation,
    kubernetes::{Owner, POD_UID_LABEL, User, WHEREABOUTS_HOST},
};

#[derive(Default)]
pub struct Latest {
    /// By Node, when its latest allocation was made, and the ID of the host that made it.
    pub hosts: HashMap<String, (SystemTime, String)>,
    /// When a host last got an address for it.
    pub interfaces: HashMap<PodInterface, SystemTime>,
}

/// It is the same in each sandbox of a pod, and only one of those runs at a time.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PodInterface {
    node: String,
    pod_uid: String,
    network: String,
    name: String,
}

impl PodInterface {
    pub fn of_attachment(held: &Allocation) -> Option<Self> {
        let Owner::Attachment { node, network, interface, .. } = Owner::parse(&held.owner)? else { return None };
        let pod_uid = held.labels.get(POD_UID_LABEL)?.into();
        Some(Self { node: node.into(), pod_uid, network: network.into(), name: interface.into() })
    }
}

impl Latest {
    pub fn add(&mut self, held: &Allocation, cluster_name: &str) {
        match Owner::parse(&held.owner).filter(|owner| owner.cluster() == Some(cluster_name)) {
            Some(Owner::Attachment { host: WHEREABOUTS_HOST, .. }) => {}
            Some(Owner::Attachment { node, host, .. } | Owner::HostBlock { node, host, .. }) => {
                if self.hosts.get(node).is_none_or(|(latest, _)| *latest < held.created) {
                    self.hosts.insert(node.into(), (held.created, host.into()));
                }
                PodInterface::of_attachment(held).into_iter().for_each(|it| self.add_interface(it, held.created));
            }
            Some(Owner::Stable { network, .. }) => {
                for (node, user) in User::all(&held.labels) {
                    let Some(User { pod_uid, interface: name, .. }) = user else { continue };
                    let interface = PodInterface { node: node.into(), pod_uid, network: network.into(), name };
                    self.add_interface(interface, held.created);
                }
            }
            _ => {}
        }
    }

    fn add_interface(&mut self, interface: PodInterface, created: SystemTime) {
        let latest = self.interfaces.entry(interface).or_insert(created);
        *latest = created.max(*latest);
    }

    /// Whether a later sandbox of the attachment's pod has an address on the same interface.
    pub fn has_successor_of(&self, held: &Allocation) -> bool {
        let latest = PodInterface::of_attachment(held).and_then(|interface| self.interfaces.get(&interface));
        latest.is_some_and(|latest| *latest > held.created)
    }
}
