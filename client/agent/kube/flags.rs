//! The flags that say how to reach the API server, and how to elect a leader. The names are kube-controller-manager's.

use std::{num::NonZero, path::PathBuf, time::Duration};

use cidrd::program::period;
use clap::{ArgAction, Args, builder::BoolishValueParser};

#[derive(Debug, Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubeFlags {
    /// [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, env = "CIDRD_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Requests per second to the API server, or a negative number for as many as it answers promptly
    #[arg(long, env = "CIDRD_KUBE_API_QPS", default_value_t = -1.0, value_name = "N", allow_negative_numbers = true)]
    pub kube_api_qps: f64,
    /// Requests that may go at once, above that rate
    #[arg(long, env = "CIDRD_KUBE_API_BURST", default_value = "30", value_name = "N")]
    pub kube_api_burst: NonZero<u32>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Leader election")]
pub struct ElectionFlags {
    /// Work only while holding a Lease. Two agents at once are harmless, so this only saves work
    #[arg(long, env = "CIDRD_LEADER_ELECT", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_value = "true", default_missing_value = "true")]
    pub leader_elect: bool,
    /// How long a silent leader is waited for
    #[arg(long, env = "CIDRD_LEADER_ELECT_LEASE_DURATION", default_value = "15s", value_name = "DURATION", value_parser = period)]
    pub leader_elect_lease_duration: Duration,
    /// How long a leader goes on without renewing
    #[arg(long, env = "CIDRD_LEADER_ELECT_RENEW_DEADLINE", default_value = "10s", value_name = "DURATION", value_parser = period)]
    pub leader_elect_renew_deadline: Duration,
    /// How often to take or renew the Lease
    #[arg(long, env = "CIDRD_LEADER_ELECT_RETRY_PERIOD", default_value = "2s", value_name = "DURATION", value_parser = period)]
    pub leader_elect_retry_period: Duration,
    /// The Lease's name
    #[arg(long, env = "CIDRD_LEADER_ELECT_RESOURCE_NAME", default_value = "cidrd-agent", value_name = "NAME")]
    pub leader_elect_resource_name: String,
    /// The Lease's namespace
    #[arg(long, env = "CIDRD_LEADER_ELECT_RESOURCE_NAMESPACE", default_value = "kube-system", value_name = "NAME")]
    pub leader_elect_resource_namespace: String,
}
