//! The flags of the Node controller, and of `audit`.

use std::time::Duration;

use cidrd::{Endpoint, program::DEFAULT_SERVER};
use clap::{ArgAction, Args, builder::BoolishValueParser};

use super::model::flags::PlanFlags;
use crate::kube::flags::{ElectionFlags, KubeFlags};

#[derive(Debug, Args)]
pub struct RunFlags {
    /// The cidrd server
    #[arg(long, env = "CIDRD_SERVER", default_value = DEFAULT_SERVER, value_name = "URL")]
    pub server: Endpoint,
    /// How often to compare every Node and claim with the server
    #[arg(long, env = "CIDRD_SWEEP_INTERVAL", default_value = "5m", value_name = "DURATION", value_parser = cidrd::program::period)]
    pub sweep_interval: Duration,
    /// Serve /metrics, /livez and /readyz here
    #[arg(long, env = "CIDRD_METRICS_LISTEN", value_name = "ADDR")]
    pub metrics_listen: Option<std::net::SocketAddr>,
    /// Also offer kube-controller-manager's node_ipam_controller_* series
    #[arg(long, env = "CIDRD_CONTROLLER_MANAGER_METRICS", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    pub controller_manager_metrics: bool,
    #[command(flatten)]
    pub plan: PlanFlags,
    #[command(flatten)]
    pub kube: KubeFlags,
    #[command(flatten)]
    pub election: ElectionFlags,
}

#[derive(Debug, Args)]
#[command(after_help = "Exits with 0 if all is well, 1 on a finding, and 2 if it could not look.")]
pub struct AuditFlags {
    /// Also show what a sweep would change on this server
    #[arg(long, env = "CIDRD_SERVER", value_name = "URL")]
    pub server: Option<Endpoint>,
    #[command(flatten)]
    pub plan: PlanFlags,
    #[command(flatten)]
    pub kube: KubeFlags,
}
