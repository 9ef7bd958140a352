//! `cidrd-agent publish`: keeps a Node's annotation in line with its host's interfaces.

use std::{net::SocketAddr, sync::LazyLock, time::Duration};

use anyhow::Context;
use cidrd::{Cidr, monitoring::Monitored, program::stop_signal};
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use prometheus_client::registry::Registry;
use rtnetlink::MulticastGroup;
use serde_json::json;
use tokio::{
    sync::watch::{Receiver, Sender, channel},
    time::{Instant, sleep_until},
};
use tracing::{info, warn};

use super::{
    annotation::KEY,
    interfaces::{self, InterfaceFlags},
};
use crate::kube::{
    backoff::Backoff,
    cidrs::parse_stored,
    cluster::Cluster,
    flags::KubeFlags,
    readiness::Readiness,
    watch::{Change, Watch},
};

#[derive(Debug, clap::Args)]
pub struct PublishFlags {
    /// The Node that this host is
    #[arg(long, env = "CIDRD_NODE_NAME", value_name = "NAME")]
    node_name: String,
    #[command(flatten)]
    interfaces: InterfaceFlags,
    /// How long a host must be without a prefix before that is published. Addresses can come late at boot
    #[arg(long, env = "CIDRD_NO_PREFIX_AFTER", default_value = "30s", value_name = "DURATION", value_parser = cidrd::program::period)]
    no_prefix_after: Duration,
    /// Serve /livez and /readyz here
    #[arg(long, env = "CIDRD_METRICS_LISTEN", value_name = "ADDR")]
    metrics_listen: Option<SocketAddr>,
    #[command(flatten)]
    pub kube: KubeFlags,
}

/// What the publisher needs of its Node.
#[derive(Clone)]
struct OwnNode {
    pod_ranges: Vec<Cidr>,
    published: Option<String>,
}

impl From<Node> for OwnNode {
    fn from(node: Node) -> Self {
        let ranges = node.spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten());
        let pod_ranges = ranges.filter_map(|text| parse_stored(text)).collect();
        Self { pod_ranges, published: node.annotations().get(KEY).cloned() }
    }
}

#[derive(Clone)]
struct Probes(Readiness);

impl Monitored for Probes {
    fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    async fn metrics(&self) -> &'static Registry {
        static EMPTY: LazyLock<Registry> = LazyLock::new(Registry::default);
        &EMPTY
    }
}

pub async fn run(flags: PublishFlags) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    let readiness = Readiness::default();
    cidrd::monitoring::start(flags.metrics_listen, Probes(readiness.clone())).await?;
    let cluster = Cluster::connect(&flags.kube).await?;
    let (sender, receiver) = channel(None);
    tokio::select! {
        () = watch_node(&flags.node_name, &cluster, &readiness, &sender) => Ok(()),
        outcome = publish(&flags, &cluster, &readiness, receiver) => outcome,
        () = stop => Ok(()),
    }
}

async fn watch_node(name: &str, cluster: &Cluster, readiness: &Readiness, node: &Sender<Option<OwnNode>>) {
    let mut changes = Watch::<Node>::new(cluster, readiness).named(name).start();
    while let Some(change) = changes.next().await {
        let current = match change {
            Change::Listed(mut nodes) => nodes.pop(),
            Change::Applied(node) => Some(node),
            Change::Deleted(_) => None,
            Change::Disconnected | Change::Reconnected | Change::NotOffered(_) => continue,
        };
        if current.is_none() {
            info!("waiting for Node {name} to exist");
        }
        node.send_replace(current.map(OwnNode::from));
    }
}

async fn publish(
    flags: &PublishFlags,
    cluster: &Cluster,
    readiness: &Readiness,
    mut watched: Receiver<Option<OwnNode>>,
) -> anyhow::Result<()> {
    let (connection, netlink, mut notices) =
        rtnetlink::new_multicast_connection(&[MulticastGroup::Ipv6Ifaddr, MulticastGroup::Link])
            .context("cannot open a netlink socket")?;
    tokio::spawn(connection);
    let mut backoff = Backoff::waiting_for(format!("the API server at {}", cluster.url()));
    let mut can_publish = readiness.add_check();
    let (mut node, mut without_prefix_since, mut warned) = (None::<OwnNode>, None, Vec::new());
    loop {
        let pod_ranges = node.as_ref().map_or(&[][..], |node| &node.pod_ranges);
        let found = interfaces::read(&flags.interfaces, &netlink, pod_ranges).await;
        let interfaces::Prefixes { value: prefixes, warnings } = found.context("cannot read the host's addresses")?;
        warnings.iter().filter(|warning| !warned.contains(*warning)).for_each(|warning| warn!("{warning}"));
        warned = warnings;

        without_prefix_since = prefixes.is_empty().then(|| without_prefix_since.unwrap_or_else(Instant::now));
        let not_before =
            without_prefix_since.map(|since| since + flags.no_prefix_after).filter(|&due| due > Instant::now());
        if let Some(node) =
            node.as_mut().filter(|node| not_before.is_none() && node.published.as_ref() != Some(&prefixes))
        {
            let patch = json!({"metadata": {"annotations": {KEY: prefixes}}});
            match cluster.patch::<Node>(&flags.node_name, patch).await {
                Ok(()) => info!(node = flags.node_name, prefixes, "published"),
                Err(error) if error.http_status() == Some(404) => {}
                Err(error) => {
                    can_publish.set(false);
                    backoff.failed(error).await;
                    continue;
                }
            }
            backoff.succeeded();
            node.published = Some(prefixes);
        }
        can_publish.set(true);
        tokio::select! {
            notice = notices.next() => {
                notice.context("the netlink socket closed")?;
                // One read of the addresses covers all the notices so far.
                while let Some(Some(_)) = notices.next().now_or_never() {}
            }
            Ok(()) = watched.changed() => node.clone_from(&watched.borrow_and_update()),
            () = sleep_until(not_before.unwrap_or_else(Instant::now)), if not_before.is_some() => {}
        }
    }
}
