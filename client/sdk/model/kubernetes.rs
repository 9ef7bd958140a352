//! How a cluster's Nodes, pods, workloads and claims are named in owners and labels. The agent, the plugin and the server's
//! access rules must agree on these.

use std::{fmt, net::IpAddr};

use crate::{Labels, model::text::word_enum};

/// The UID of kube-system. It tells apart two clusters that were given one name.
pub const CLUSTER_ID_LABEL: &str = "cidrd.io/cluster-id";
pub const HOSTNAME_LABEL: &str = "cidrd.io/hostname";
/// NAMESPACE/NAME.
pub const POD_LABEL: &str = "cidrd.io/pod";
pub const POD_UID_LABEL: &str = "cidrd.io/pod-uid";
/// The StatefulSet or VM that a stable address was granted for. An operator's reservation has none, and is never freed.
pub const WORKLOAD_LABEL: &str = "cidrd.io/workload";
/// `CLUSTER: WHY`, on what seems unused and cannot be proven so.
pub const LEAK_LABEL: &str = "cidrd.io/suspected-leak";
/// The HOST of an attachment that was adopted from whereabouts. It is no machine, and no DEL comes for it.
pub const WHEREABOUTS_HOST: &str = "whereabouts";
/// On each pool that a move from whereabouts made. It changes in one transaction with the pause, so a later run knows
/// where to go on.
pub const WHEREABOUTS_STAGE_LABEL: &str = "cidrd.io/whereabouts";
/// The one stage in which such a pool may grant.
pub const WHEREABOUTS_MOVED: &str = "moved";
/// Names the file of `cidrctl apply` that made a pool or a reservation.
pub const PLAN_LABEL: &str = "cidrd.io/plan";
const USER_KEY_END: &str = "/used-by";

/// What an owner's name says about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Owner<'a> {
    /// `node/CLUSTER/NODE`: a Node's pod ranges.
    Node { cluster: &'a str, node: &'a str },
    /// `cni/CLUSTER/NODE/HOST/NETWORK/CONTAINER/INTERFACE`.
    Attachment { cluster: &'a str, node: &'a str, host: &'a str, network: &'a str, interface: &'a str },
    /// `cni-block/CLUSTER/NODE/HOST/NETWORK`: a block that the plugin took for its host.
    HostBlock { cluster: &'a str, node: &'a str, host: &'a str },
    /// `cni-stable/CLUSTER/NAMESPACE/KIND/NAME/NETWORK`, and then `/INTERFACE` for a further one on that network.
    Stable { cluster: &'a str, namespace: &'a str, kind: StableKind, name: &'a str, network: &'a str },
    /// `cni/gateway/ADDRESS`: what a bridge takes on every host.
    Gateway(IpAddr),
    /// `claim/CLUSTER/NAMESPACE/NAME` or `capi/CLUSTER/NAMESPACE/NAME`.
    Claim { kind: ClaimKind, cluster: &'a str, namespace: &'a str, name: &'a str },
    /// `in-cluster/CLUSTER/ADDRESS`: what Cluster API's in-cluster provider granted.
    InCluster { cluster: &'a str },
}

word_enum! {
    /// What a stable address stays with.
    StableKind {
        /// A StatefulSet's pod of one name.
        Pod = "pod",
        Vm = "vm",
    }
}

word_enum! {
    /// The kind of object that claims blocks. Its word starts the owner's name.
    ClaimKind {
        /// An AddressClaim.
        Address = "claim",
        /// An IPAddressClaim.
        ClusterApi = "capi",
    }
}

impl<'a> Owner<'a> {
    /// `None` for any other name, such as that of a plugin which is given its own server and credentials.
    pub fn parse(owner: &'a str) -> Option<Self> {
        Some(match Vec::from_iter(owner.split('/'))[..] {
            ["node", cluster, node] => Self::Node { cluster, node },
            ["cni", "gateway", address] => Self::Gateway(address.parse().ok()?),
            ["cni", cluster, node, host, network, _, interface] => {
                Self::Attachment { cluster, node, host, network, interface }
            }
            ["cni-block", cluster, node, host, _] => Self::HostBlock { cluster, node, host },
            ["cni-stable", cluster, namespace, kind, name, network]
            | ["cni-stable", cluster, namespace, kind, name, network, _] => {
                Self::Stable { cluster, namespace, kind: kind.parse().ok()?, name, network }
            }
            ["claim", cluster, namespace, name] => Self::Claim { kind: ClaimKind::Address, cluster, namespace, name },
            ["capi", cluster, namespace, name] => Self::Claim { kind: ClaimKind::ClusterApi, cluster, namespace, name },
            ["in-cluster", cluster, _] => Self::InCluster { cluster },
            _ => return None,
        })
    }

    pub fn cluster(self) -> Option<&'a str> {
        match self {
            Self::Node { cluster, .. }
            | Self::Attachment { cluster, .. }
            | Self::HostBlock { cluster, .. }
            | Self::Stable { cluster, .. }
            | Self::Claim { cluster, .. }
            | Self::InCluster { cluster } => Some(cluster),
            Self::Gateway(_) => None,
        }
    }
}

/// The sandbox that has a stable address on one Node. It is kept in the label `NODE/used-by`, which is all that this
/// Node's host may change. Only a VM that migrates has two.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct User {
    pub pod: String,
    pub pod_uid: String,
    pub host: String,
    pub boot: String,
    pub container: String,
    pub interface: String,
    /// Empty if it is not known.
    pub netns: String,
}

impl User {
    pub fn key(node: &str) -> String {
        format!("{node}{USER_KEY_END}")
    }

    /// The Nodes that use an address. A label that cannot be read still counts, as `None`.
    pub fn all(labels: &Labels) -> impl Iterator<Item = (&str, Option<Self>)> {
        labels.iter().filter_map(|(key, value)| Some((key.strip_suffix(USER_KEY_END)?, Self::parse(value))))
    }

    pub fn on(labels: &Labels, node: &str) -> Option<Self> {
        Self::parse(labels.get(&Self::key(node))?)
    }

    fn parse(value: &str) -> Option<Self> {
        let mut words = value.splitn(7, ' ').map(str::to_owned);
        let mut next = || words.next();
        Some(Self {
            pod: next()?,
            pod_uid: next()?,
            host: next()?,
            boot: next()?,
            container: next()?,
            interface: next()?,
            netns: next().unwrap_or_default(),
        })
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pod, pod_uid, host, boot, container, interface, netns } = self;
        f.write_str(format!("{pod} {pod_uid} {host} {boot} {container} {interface} {netns}").trim_end())
    }
}

/// A Node that has not yet told the server, since a restore, which addresses it uses.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AwaitedNode {
    pub cluster: String,
    /// `None` if the cluster has not said which Nodes it has.
    pub node: Option<String>,
    pub reason: String,
}
