//! Who has which address, by whereabouts' objects and by the annotations that Multus puts on pods.

use std::{collections::BTreeMap, net::IpAddr};

use cidrd::Cidr;
use serde::{Deserialize, Serialize};

use super::group::Group;

#[derive(Debug, Default)]
pub struct Records {
    /// By NAMESPACE/NAME.
    pub pods: BTreeMap<String, Pod>,
    pub ip_pools: Vec<IpPool>,
    pub reservations: Vec<Reservation>,
}

#[derive(Debug, Default)]
pub struct Pod {
    /// As the runtime knows it.
    pub uid: String,
    pub node: Option<String>,
    pub has_ended: bool,
    /// `None` until Multus has said.
    pub interfaces: Option<Vec<Interface>>,
}

/// An entry of `k8s.v1.cni.cncf.io/network-status`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Interface {
    /// NAMESPACE/NAME of the network, or only its name.
    pub name: String,
    pub interface: String,
    pub ips: Vec<IpAddr>,
}

#[derive(Debug)]
pub struct IpPool {
    pub namespace: String,
    pub name: String,
    pub range: String,
    /// By the decimal offset from the address in `range`.
    pub allocations: BTreeMap<String, Entry>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    /// The container's.
    pub id: String,
    /// NAMESPACE/NAME.
    pub podref: String,
    pub ifname: String,
}

/// An OverlappingRangeIPReservation.
#[derive(Debug)]
pub struct Reservation {
    pub namespace: String,
    pub name: String,
    pub entry: Entry,
}

/// What whereabouts calls the object for a range or an address.
pub fn object_name(prefix: &str, subject: impl ToString) -> String {
    let text = subject.to_string();
    format!("{prefix}{}{}", text.replace([':', '/'], "-"), if text.ends_with(':') { "0" } else { "" })
}

impl IpPool {
    /// Whether whereabouts uses it for the group, or did before a range was resized. The fence has the same rule.
    pub fn is_of(&self, group: &Group) -> bool {
        let Ok((_, range)) = Cidr::parse_interface(&self.range) else { return false };
        let Some(head) = self.name.strip_suffix(&object_name("", &self.range)) else { return false };
        let is_slice = |subnet| group.has_node_slices() && head.starts_with(&group.prefix) && range > subnet;
        group.subnets.iter().any(|&subnet| subnet.overlaps(range) && (head == group.prefix || is_slice(subnet)))
    }

    /// `None` stands for an offset that gives no address.
    pub fn entries(&self) -> impl Iterator<Item = (Option<IpAddr>, &Entry)> {
        let range = Cidr::parse_interface(&self.range).ok();
        self.allocations.iter().map(move |(offset, entry)| {
            let address = range.zip(offset.parse().ok()).and_then(|((first, range), offset)| {
                let bits =
                    Cidr::from(first).first_bits().checked_add(offset).filter(|bits| *bits <= range.last_bits())?;
                Some(Cidr::from_bits(range.family(), bits, range.family().width()).address())
            });
            (address, entry)
        })
    }
}

impl Reservation {
    pub fn address_in(&self, group: &Group) -> Option<IpAddr> {
        let address = self.name.strip_prefix(&group.prefix)?.replace('-', ":").parse().ok()?;
        group.subnet_of(address).map(|_| address)
    }
}

impl Pod {
    /// `None` until Multus has said.
    pub fn has(&self, address: IpAddr) -> Option<bool> {
        Some(self.interfaces.as_ref()?.iter().any(|interface| interface.ips.contains(&address)))
    }
}
