//! Reads the host's IPv6 prefixes from its network interfaces.

use std::{collections::HashMap, net::IpAddr};

use cidrd::Cidr;
use futures::TryStreamExt;
use rtnetlink::{
    Handle,
    packet_route::{
        address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope},
        link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage},
    },
};

use super::annotation::{KEY, MAX_ENTRIES};

/// Loopback, and the interfaces that CNIs, service proxies and VPNs make.
const SKIPPED_BY_DEFAULT: &[&str] = &[
    "lo",
    "cni*",
    "cbr*",
    "cali*",
    "cilium*",
    "lxc*",
    "flannel*",
    "weave*",
    "antrea*",
    "ovn*",
    "ovs*",
    "kube*",
    "nodelocaldns",
    "docker*",
    "podman*",
    "virbr*",
    "veth*",
    "dummy*",
    "siderolink",
    "tailscale*",
    "zt*",
];

#[derive(Debug, clap::Args)]
pub struct InterfaceFlags {
    /// Read only these interfaces, tunnels too; a name may end in "*" [default: all but those of CNIs and tunnels]
    #[arg(long, env = "CIDRD_INTERFACE", value_name = "NAME[,NAME]", value_delimiter = ',')]
    interface: Vec<String>,
    /// Never read these interfaces; a name may end in "*"
    #[arg(long, env = "CIDRD_EXCLUDE_INTERFACE", value_name = "NAME[,NAME]", value_delimiter = ',')]
    exclude_interface: Vec<String>,
}

pub struct Prefixes {
    /// The annotation's value.
    pub value: String,
    /// About flags that match nothing, and addresses that did not fit.
    pub warnings: Vec<String>,
}

struct Link {
    name: String,
    is_tunnel: bool,
}

/// Configured addresses come before those that can expire. After that, the order is that of the interfaces.
pub async fn read(flags: &InterfaceFlags, netlink: &Handle, pod_ranges: &[Cidr]) -> Result<Prefixes, rtnetlink::Error> {
    let links = netlink.link().get().execute().map_ok(|link| (link.header.index, Link::from(link)));
    let links: HashMap<u32, Link> = links.try_collect().await?;
    let addresses: Vec<AddressMessage> = netlink.address().get().execute().try_collect().await?;
    let on_wanted =
        addresses.iter().filter(|message| links.get(&message.header.index).is_some_and(|link| link.is_wanted(flags)));
    let stable = on_wanted.filter_map(|message| {
        let (address, is_permanent) = stable_global(message)?;
        Some((!is_permanent, message.header.index, address, message.header.prefix_len))
    });
    // A subnet within the Node's pod range belongs to the CNI, whatever its interface is called.
    let is_for_pods = |subnet: Cidr| pod_ranges.iter().any(|range| range.contains(subnet));
    let mut entries: Vec<_> =
        stable.filter(|&(_, _, address, length)| !Cidr::around(address, length).is_some_and(is_for_pods)).collect();
    entries.sort();

    let mut warnings = Vec::new();
    for (flag, patterns) in [("--interface", &flags.interface), ("--exclude-interface", &flags.exclude_interface)] {
        let unmatched = patterns.iter().filter(|pattern| !links.values().any(|link| link.matches(pattern)));
        warnings.extend(unmatched.map(|pattern| format!("{flag} {pattern} matches no interface of this host yet")));
    }
    if entries.len() > MAX_ENTRIES {
        warnings.push(format!("{KEY} has room for {MAX_ENTRIES} of the host's {} addresses", entries.len()));
    }
    let entries = entries.iter().take(MAX_ENTRIES).map(|(_, _, address, length)| format!("{address}/{length}"));
    Ok(Prefixes { value: Vec::from_iter(entries).join(","), warnings })
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self { name: String::new(), is_tunnel: false };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::LinkInfo(infos) => {
                    link.is_tunnel = infos.iter().any(|info| matches!(info, LinkInfo::Kind(kind) if is_virtual(kind)));
                }
                _ => {}
            }
        }
        link
    }
}

impl Link {
    fn matches(&self, pattern: &str) -> bool {
        let pattern = pattern.trim();
        pattern.strip_suffix('*').map_or(self.name == pattern, |start| self.name.starts_with(start))
    }

    fn is_wanted(&self, flags: &InterfaceFlags) -> bool {
        let is_chosen = match &flags.interface[..] {
            [] => !self.is_tunnel && !SKIPPED_BY_DEFAULT.iter().any(|pattern| self.matches(pattern)),
            chosen => chosen.iter().any(|pattern| self.matches(pattern)),
        };
        is_chosen && !flags.exclude_interface.iter().any(|pattern| self.matches(pattern))
    }
}

fn is_virtual(kind: &InfoKind) -> bool {
    use InfoKind::{
        Dummy, Geneve, GreTap, GreTap6, GreTun, GreTun6, Ip6Tnl, IpIp, SitTun, Tun, Vti, Vxlan, Wireguard, Xfrm,
    };
    matches!(
        kind,
        Dummy
            | Geneve
            | GreTap
            | GreTap6
            | GreTun
            | GreTun6
            | Ip6Tnl
            | IpIp
            | SitTun
            | Tun
            | Vti
            | Vxlan
            | Wireguard
            | Xfrm
    )
}

/// The address and whether it is permanent, if it is global, not a ULA, and neither temporary nor on its way in or out.
fn stable_global(message: &AddressMessage) -> Option<(IpAddr, bool)> {
    let (mut address, mut flags) = (None, AddressFlags::from_bits_retain(message.header.flags.bits().into()));
    for attribute in &message.attributes {
        match attribute {
            // On a point-to-point link, `Address` is the peer's.
            AddressAttribute::Local(IpAddr::V6(local)) => address = Some(*local),
            AddressAttribute::Address(IpAddr::V6(found)) => address = address.or(Some(*found)),
            AddressAttribute::Flags(all) => flags = *all,
            _ => {}
        }
    }
    // For IPv6, the kernel's "secondary" bit means temporary.
    let unstable =
        AddressFlags::Secondary | AddressFlags::Deprecated | AddressFlags::Tentative | AddressFlags::Dadfailed;
    let is_global_unicast = |address: &std::net::Ipv6Addr| address.segments()[0] >> 13 == 1;
    let address = address
        .filter(is_global_unicast)
        .filter(|_| message.header.scope == AddressScope::Universe && !flags.intersects(unstable))?;
    Some((address.into(), flags.contains(AddressFlags::Permanent)))
}
