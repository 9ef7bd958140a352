//! What EC2 says of an instance, and what follows from it for a Node.

use cidrd::{Cidr, Family};
use serde::Deserialize;

use crate::nodes::model::{instance::Instance, node::NodeAddress};

/// The form of every list in EC2's XML.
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
    pub instances_set: Set<Ec2Instance>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ec2Instance {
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

impl Ec2Instance {
    pub fn summary(&self, address_families: &[Family]) -> Instance {
        let id = &self.instance_id;
        let no_prefix = || format!("instance {id} has no delegated IPv6 prefix yet; assign one to its interface");
        let addresses = Some(self.addresses(address_families));
        let addresses = addresses.filter(|addresses| addresses.iter().any(|address| address.r#type == "InternalIP"));
        Instance {
            ipv4_block: Err("the agent reads no IPv4 block from EC2".into()),
            ipv6_block: self.prefix().ok_or_else(no_prefix),
            addresses: addresses.ok_or_else(|| format!("instance {id} has no address of --node-ip-families")),
        }
    }

    fn attached_interfaces(&self) -> Vec<&Interface> {
        let mut attached: Vec<_> =
            self.network_interface_set.item.iter().filter(|interface| interface.status == "in-use").collect();
        attached.sort_by_key(|interface| (interface.attachment.device_index, interface.attachment.network_card_index));
        attached
    }

    /// The lowest prefix of the first interface that has any, so EC2's order of listing does not matter.
    fn prefix(&self) -> Option<Cidr> {
        self.attached_interfaces().into_iter().find_map(|interface| {
            let prefixes = interface.ipv6_prefix_set.item.iter().filter_map(|entry| entry.value.parse::<Cidr>().ok());
            prefixes.filter(|prefix| prefix.family() == Family::Ipv6).min()
        })
    }

    fn addresses(&self, families: &[Family]) -> Vec<NodeAddress> {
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
