//! What EC2 says of an instance, and what follows from it for a Node.

use cidrd::{Cidr, Family};
use serde::Deserialize;

use crate::node::NodeAddress;

/// EC2 wraps every list so.
#[derive(Clone, Deserialize)]
pub struct Set<T> {
    #[serde(default = "Vec::new")]
    pub item: Vec<T>,
}

impl<T> Default for Set<T> {
    fn default() -> Self {
        Self { item: Vec::new() }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Page {
    pub reservation_set: Set<Reservation>,
    #[serde(default)]
    pub next_token: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reservation {
    pub instances_set: Set<Instance>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Instance {
    pub instance_id: String,
    private_dns_name: String,
    dns_name: String,
    ip_address: String,
    network_interface_set: Set<Interface>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Interface {
    status: String,
    attachment: Attachment,
    private_ip_addresses_set: Set<Entry>,
    ipv6_addresses_set: Set<Entry>,
    ipv6_prefix_set: Set<Entry>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Attachment {
    device_index: u32,
    network_card_index: u32,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Entry {
    #[serde(alias = "privateIpAddress", alias = "ipv6Address", alias = "ipv6Prefix")]
    value: String,
    #[serde(alias = "isPrimaryIpv6")]
    primary: bool,
}

impl Instance {
    fn attached_interfaces(&self) -> Vec<&Interface> {
        let mut attached: Vec<_> =
            self.network_interface_set.item.iter().filter(|interface| interface.status == "in-use").collect();
        attached.sort_by_key(|interface| (interface.attachment.device_index, interface.attachment.network_card_index));
        attached
    }

    /// The lowest prefix of the first interface that has any, so EC2's order of listing does not matter.
    pub fn prefix(&self) -> Option<Cidr> {
        self.attached_interfaces().into_iter().find_map(|interface| {
            let prefixes = interface.ipv6_prefix_set.item.iter().filter_map(|entry| entry.value.parse::<Cidr>().ok());
            prefixes.filter(|prefix| prefix.family() == Family::Ipv6).min()
        })
    }

    pub fn addresses(&self, families: &[Family]) -> Vec<NodeAddress> {
        let interfaces = self.attached_interfaces();
        let internal = families.iter().flat_map(|family| {
            interfaces.iter().flat_map(move |interface| match family {
                Family::Ipv4 => primary_first(&interface.private_ip_addresses_set).take(usize::MAX),
                Family::Ipv6 => primary_first(&interface.ipv6_addresses_set).take(1),
            })
        });
        let external = families.contains(&Family::Ipv4).then_some(("ExternalIP", &self.ip_address));
        let names = [
            ("InternalDNS", &self.private_dns_name),
            ("Hostname", &self.private_dns_name),
            ("ExternalDNS", &self.dns_name),
        ];
        let all = internal.map(|entry| ("InternalIP", &entry.value)).chain(external).chain(names);
        let given = all.filter(|(_, address)| !address.is_empty());
        given.map(|(kind, address)| NodeAddress { r#type: kind.into(), address: address.clone() }).collect()
    }
}

/// EC2 promises no order.
fn primary_first(set: &Set<Entry>) -> impl Iterator<Item = &Entry> {
    let mut entries: Vec<_> = set.item.iter().collect();
    entries.sort_by_key(|entry| !entry.primary);
    entries.into_iter()
}
