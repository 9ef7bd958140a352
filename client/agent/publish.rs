//! `cidrd-agent publish`: keeps a Node's annotation in line with its host's interfaces.

use std::{collections::HashMap, net::IpAddr, pin::pin, time::Duration};

use anyhow::Context;
use cidrd::{Cidr, program::stop_signal};
use futures::{FutureExt, StreamExt, TryStreamExt};
use kube::runtime::watcher::{self, Event, watcher};
use rtnetlink::{
    Handle, MulticastGroup,
    packet_route::{
        address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope},
        link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage},
    },
};
use serde_json::json;

use crate::{
    cluster::Cluster,
    flags::{KubeFlags, period},
    follow::explain_watch,
    node::Node,
    sources::host_prefix::{ANNOTATION, MOST_ENTRIES},
    waiting::Waiting,
};

/// Loopback, and the interfaces that CNIs, service proxies and VPNs make.
const NOT_THE_HOSTS: &[&str] = &[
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
pub struct PublishFlags {
    /// The Node that this host is
    #[arg(long, env = "CIDRD_NODE_NAME", value_name = "NAME")]
    node_name: String,
    /// Read only these interfaces, tunnels too; a name may end in "*" [default: all but those of CNIs and tunnels]
    #[arg(long, env = "CIDRD_INTERFACE", value_name = "NAME[,NAME]", value_delimiter = ',')]
    interface: Vec<String>,
    /// Never read these interfaces; a name may end in "*"
    #[arg(long, env = "CIDRD_EXCLUDE_INTERFACE", value_name = "NAME[,NAME]", value_delimiter = ',')]
    exclude_interface: Vec<String>,
    /// How long a host must be without a prefix before that is published. Addresses can come late at boot
    #[arg(long, env = "CIDRD_NO_PREFIX_AFTER", default_value = "30s", value_name = "DURATION", value_parser = period)]
    no_prefix_after: Duration,
    #[command(flatten)]
    kube: KubeFlags,
}

pub async fn run(flags: PublishFlags) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    let cluster = Cluster::connect(&flags.kube).await?;
    tokio::select! {
        outcome = keep_current(&flags, &cluster) => outcome,
        () = stop => Ok(()),
    }
}

async fn keep_current(flags: &PublishFlags, cluster: &Cluster) -> anyhow::Result<()> {
    let (connection, netlink, mut notices) =
        rtnetlink::new_multicast_connection(&[MulticastGroup::Ipv6Ifaddr, MulticastGroup::Link])
            .context("cannot open a netlink socket")?;
    tokio::spawn(connection);
    let only_this_node = watcher::Config::default().fields(&format!("metadata.name={}", flags.node_name));
    let mut node_events = pin!(watcher(cluster.nodes(), only_this_node));
    let mut waiting = Waiting::for_(format!("the API server at {}", cluster.url));
    let mut node: Option<Node> = None;
    let mut bare_since = None;
    loop {
        let prefixes =
            read_prefixes(flags, &netlink, node.as_ref()).await.context("cannot read the host's addresses")?;
        bare_since = prefixes.is_empty().then(|| bare_since.unwrap_or_else(tokio::time::Instant::now));
        let not_before =
            bare_since.map(|since| since + flags.no_prefix_after).filter(|&due| due > tokio::time::Instant::now());
        if let Some(node) =
            node.as_mut().filter(|node| not_before.is_none() && node.annotations.get(ANNOTATION) != Some(&prefixes))
        {
            match cluster.patch(&node.name, json!({"metadata": {"annotations": {ANNOTATION: prefixes}}})).await {
                Ok(()) => tracing::info!(node = node.name, prefixes, "published"),
                Err(error) if error.http_status() == Some(404) => {}
                Err(error) => {
                    waiting.failed(error).await;
                    continue;
                }
            }
            waiting.succeeded();
            node.annotations.insert(ANNOTATION, prefixes);
        }
        tokio::select! {
            notice = notices.next() => {
                notice.context("the netlink socket closed")?;
                // One read answers a whole burst.
                while let Some(Some(_)) = notices.next().now_or_never() {}
            }
            Some(event) = node_events.next() => match event {
                Ok(Event::Apply(object) | Event::InitApply(object)) => node = Some(object.node),
                Ok(Event::Delete(_) | Event::Init) => node = None,
                Ok(Event::InitDone) if node.is_none() => tracing::info!("waiting for Node {} to exist", flags.node_name),
                Ok(Event::InitDone) => waiting.succeeded(),
                Err(error) => waiting.failed(explain_watch(&error)).await,
            },
            () = tokio::time::sleep_until(not_before.unwrap_or_else(tokio::time::Instant::now)), if not_before.is_some() => {}
        }
    }
}

/// The annotation's value. Configured addresses come before those that can expire, and then the first interface's.
async fn read_prefixes(
    flags: &PublishFlags,
    netlink: &Handle,
    node: Option<&Node>,
) -> Result<String, rtnetlink::Error> {
    let links = netlink.link().get().execute().map_ok(|link| (link.header.index, is_wanted(flags, &link)));
    let wanted: HashMap<u32, bool> = links.try_collect().await?;
    let addresses: Vec<AddressMessage> = netlink.address().get().execute().try_collect().await?;
    let on_wanted = addresses.iter().filter(|message| wanted.get(&message.header.index) == Some(&true));
    let stable = on_wanted.filter_map(|message| {
        let (address, is_permanent) = stable_global(message)?;
        Some((!is_permanent, message.header.index, address, message.header.prefix_len))
    });
    // Whatever its interface is called, a subnet within the Node's pod range is its CNI's.
    let is_pods = |subnet: Cidr| node.is_some_and(|node| node.blocks.iter().any(|block| block.contains(subnet)));
    let mut entries: Vec<_> =
        stable.filter(|&(_, _, address, length)| !Cidr::around(address, length).is_some_and(is_pods)).collect();
    entries.sort();
    Ok(entries
        .iter()
        .take(MOST_ENTRIES)
        .map(|(_, _, address, length)| format!("{address}/{length}"))
        .collect::<Vec<_>>()
        .join(","))
}

fn is_wanted(flags: &PublishFlags, link: &LinkMessage) -> bool {
    let (mut name, mut is_tunnel) = ("", false);
    for attribute in &link.attributes {
        match attribute {
            LinkAttribute::IfName(found) => name = found,
            LinkAttribute::LinkInfo(infos) => {
                is_tunnel = infos.iter().any(|info| matches!(info, LinkInfo::Kind(kind) if is_virtual(kind)))
            }
            _ => {}
        }
    }
    let matches = |pattern: &str| {
        pattern.trim().strip_suffix('*').map_or(name == pattern.trim(), |start| name.starts_with(start))
    };
    let is_chosen = match &flags.interface[..] {
        [] => !is_tunnel && !NOT_THE_HOSTS.iter().copied().any(matches),
        chosen => chosen.iter().any(|pattern| matches(pattern)),
    };
    is_chosen && !flags.exclude_interface.iter().any(|pattern| matches(pattern))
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

/// The address and whether it is permanent, if it is global, not a ULA, and here to stay.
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
