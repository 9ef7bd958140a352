//! The flags of a replica on etcd.

use std::{path::PathBuf, time::Duration};

use anyhow::ensure;
use cidrd::Endpoint;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Replicas")]
#[cfg_attr(not(feature = "etcd"), allow(dead_code))]
pub struct EtcdFlags {
    /// Keep the store in this etcd, as one of any number of replicas
    #[arg(long, env = "CIDRD_ETCD_ENDPOINTS", value_name = "URL[,URL]", value_parser = parse_members, conflicts_with = "data_dir")]
    pub etcd_endpoints: Option<Endpoint>,
    /// Where its keys start. Each prefix is a store of its own
    #[arg(long, env = "CIDRD_ETCD_PREFIX", default_value = "/cidrd/", value_name = "PREFIX", value_parser = parse_prefix, requires = "etcd_endpoints")]
    pub etcd_prefix: String,
    /// How long a silent leader is waited for
    #[arg(long, env = "CIDRD_ETCD_LEASE", default_value = "5s", value_name = "DURATION", value_parser = parse_lease, requires = "etcd_endpoints")]
    pub etcd_lease: Duration,
    /// The authorities that may sign etcd's certificate
    #[arg(long, env = "CIDRD_ETCD_CA_FILE", value_name = "FILE", requires = "etcd_endpoints")]
    pub etcd_ca_file: Option<PathBuf>,
    /// A client certificate for etcd
    #[arg(long, env = "CIDRD_ETCD_CERT_FILE", value_name = "FILE", requires = "etcd_endpoints")]
    pub etcd_cert_file: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, env = "CIDRD_ETCD_KEY_FILE", value_name = "FILE", requires = "etcd_endpoints")]
    pub etcd_key_file: Option<PathBuf>,
    /// A user of etcd
    #[arg(long, env = "CIDRD_ETCD_USER", value_name = "NAME", requires_all = ["etcd_endpoints", "etcd_password_file"])]
    pub etcd_user: Option<String>,
    /// A file that holds that user's password
    #[arg(long, env = "CIDRD_ETCD_PASSWORD_FILE", value_name = "FILE", requires = "etcd_user")]
    pub etcd_password_file: Option<PathBuf>,
    /// Where other replicas reach this one [default: the first TCP address of --listen]
    #[arg(long, env = "CIDRD_ADVERTISE", value_name = "HOST[:PORT]", requires = "etcd_endpoints")]
    pub advertise: Option<String>,
    /// The authorities that may sign the leader's certificate [default: the system's]
    #[arg(long, env = "CIDRD_REPLICA_CA_FILE", value_name = "FILE", requires = "etcd_endpoints")]
    pub replica_ca_file: Option<PathBuf>,
    /// The name that the leader's certificate must have [default: its advertised host]
    #[arg(long, env = "CIDRD_REPLICA_SERVER_NAME", value_name = "NAME", requires = "etcd_endpoints")]
    pub replica_server_name: Option<String>,
}

fn parse_members(text: &str) -> anyhow::Result<Endpoint> {
    // Otherwise cidrd's own port would be taken.
    let has_port = |member: &str| {
        member.trim().trim_end_matches('/').rsplit(':').next().is_some_and(|port| port.parse::<u16>().is_ok())
    };
    ensure!(text.split(',').all(has_port), "give each member with its port, such as https://etcd-1:2379");
    Ok(text.parse()?)
}

fn parse_prefix(text: &str) -> anyhow::Result<String> {
    ensure!((1..=256).contains(&text.trim().len()), "must be 1 to 256 bytes");
    Ok(text.to_owned())
}

fn parse_lease(text: &str) -> anyhow::Result<Duration> {
    let lease = cidrd::text::parse_duration(text)?;
    ensure!(lease.subsec_nanos() == 0 && (1..=3600).contains(&lease.as_secs()), "must be whole seconds, from 1s to 1h");
    Ok(lease)
}
