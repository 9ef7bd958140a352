//! The command line. Flags that kube-controller-manager has keep its names, meanings and defaults.

use std::time::Duration;

use cidrd::program::LogFlags;
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::{
    advertise::AdvertiseFlags,
    cluster_api::in_cluster::command::AdoptFlags,
    host::publish::PublishFlags,
    nodes::flags::{AuditFlags, RunFlags},
    resources::definitions::DefinitionFlags,
    whereabouts::command::MoveFlags,
};

/// Gives Kubernetes Nodes their pod ranges and claims their addresses, from a cidrd server.
#[derive(Debug, Parser)]
#[command(name = "cidrd-agent", version, args_conflicts_with_subcommands = true)]
#[command(after_help = "Examples:\n  cidrd-agent --cluster-cidr 10.32.0.0/12,fd00:10::/48\n  cidrd-agent --pool pods")]
pub struct Flags {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub controllers: ControllerFlags,
    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    pub log: LogFlags,
    #[command(flatten)]
    pub credentials: cidrd::Credentials,
}

#[derive(Debug, Args)]
pub struct ControllerFlags {
    /// What to run
    #[arg(long, env = "CIDRD_CONTROLLERS", default_value = "nodes", value_name = "NAME[,NAME]", value_delimiter = ',')]
    controllers: Vec<Controller>,
    /// How long the plugin's grants outlive their pod, Node or workload
    #[arg(long, env = "CIDRD_RECLAIM_AFTER", default_value = "5m", value_name = "DURATION", value_parser = cidrd::program::period)]
    pub reclaim_after: Duration,
    /// Serve only the IPAddressClaims of this namespace [default: those of all]
    #[arg(long, env = "CIDRD_CLAIMS_NAMESPACE", value_name = "NAME")]
    pub namespace: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Controller {
    /// Gives Nodes their pod ranges
    Nodes,
    /// Frees what the CNI plugin granted to pods, Nodes and workloads that are gone
    Pods,
    /// Keeps the pools that AddressPools declare, and serves AddressClaims
    Resources,
    /// Keeps those pools too, and serves Cluster API's IPAddressClaims
    ClusterApi,
}

impl ControllerFlags {
    pub fn has(&self, controller: Controller) -> bool {
        self.controllers.contains(&controller)
    }

    pub fn serves_claims(&self) -> bool {
        self.has(Controller::Resources) || self.has(Controller::ClusterApi)
    }
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Keep this Node's cidrd.io/host-prefixes annotation in line with its interfaces
    Publish(PublishFlags),
    /// Report what is wrong with the Nodes' pod ranges, and change nothing
    Audit(Box<AuditFlags>),
    /// Show how Multus networks would move from whereabouts to cidrd-cni, and with --apply move them
    FromWhereabouts(MoveFlags),
    /// Show how the pools of Cluster API's in-cluster provider would move to cidrd, and with --apply move them
    FromInCluster(AdoptFlags),
    /// Print the definitions of AddressPool and AddressClaim
    Crds(DefinitionFlags),
    /// Tell the hosts' `cidrd-cni daemon` where the server is, and make the server's certificate. The chart runs this
    Advertise(AdvertiseFlags),
}
