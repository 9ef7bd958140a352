//! The command line.

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use cidrd::{PoolSpec, program::LogFlags};

use crate::{access::AccessFlags, address::Address, ledger::Retention, replica::EtcdFlags, router::HttpFlags};

/// The one record of who holds which address block, served over gRPC, as JSON and as a web page.
#[derive(Debug, clap::Parser)]
#[command(version, after_help = "Example:\n  cidrd --data-dir /var/lib/cidrd --pool pods=10.32.0.0/12,fd00:10::/48")]
pub struct Flags {
    /// Where to serve; repeatable
    #[arg(
        long,
        env = "CIDRD_LISTEN",
        default_value = "127.0.0.1:7431",
        value_name = "ADDR|unix:PATH",
        value_delimiter = ','
    )]
    pub listen: Vec<Address>,
    /// The folder that holds the store
    #[arg(long, env = "CIDRD_DATA_DIR", default_value = "cidrd-data", value_name = "DIR")]
    pub data_dir: PathBuf,
    /// A pool to create unless one of its name exists; repeatable, or separated by ";"
    #[arg(long, env = "CIDRD_POOL", value_name = "NAME=CIDR[,CIDR]", value_parser = parse_pool, value_delimiter = ';')]
    pub pool: Vec<PoolSpec>,
    /// Serve /metrics, /livez and /readyz here, without TLS or authentication
    #[arg(long, env = "CIDRD_METRICS_LISTEN", value_name = "ADDR")]
    pub metrics_listen: Option<std::net::SocketAddr>,
    /// Make the data folder writable for this group, and exit; for an init container
    #[arg(long, env = "CIDRD_PREPARE_FOR_GROUP", value_name = "GID")]
    pub prepare_for_group: Option<u32>,
    #[command(flatten)]
    pub access: AccessFlags,
    #[command(flatten)]
    pub http: HttpFlags,
    #[command(flatten)]
    pub etcd: EtcdFlags,

    /// Keep at most this many changes
    #[arg(
        long,
        env = "CIDRD_HISTORY_MAX_EVENTS",
        default_value_t = 1_000_000,
        value_name = "N",
        help_heading = "History"
    )]
    history_max_events: usize,
    /// Keep changes for at most this long
    #[arg(
        long,
        env = "CIDRD_HISTORY_MAX_AGE",
        default_value = "90d",
        value_name = "DURATION",
        help_heading = "History"
    )]
    #[arg(value_parser = cidrd::text::parse_duration)]
    history_max_age: Duration,
    /// Keep at most this much history in the store
    #[arg(long, env = "CIDRD_HISTORY_MAX_MIB", default_value_t = 256, value_name = "MIB", help_heading = "History")]
    history_max_mib: usize,

    #[command(flatten)]
    pub log: LogFlags,
}

impl Flags {
    /// clap lets these pass beside `--data-dir`, since the flag that they require conflicts with that.
    pub fn warn_of_ignored(&self, matches: &clap::ArgMatches) {
        let command = <Self as clap::CommandFactory>::command();
        let of_replicas = command.get_arguments().filter(|flag| flag.get_help_heading() == Some("Replicas"));
        for flag in of_replicas.filter(|_| self.etcd.etcd_endpoints.is_none()) {
            if matches.value_source(flag.get_id().as_str()) > Some(clap::parser::ValueSource::DefaultValue) {
                tracing::warn!("--{} has no effect without --etcd-endpoints", flag.get_long().unwrap_or_default());
            }
        }
    }

    pub fn retention(&self) -> Retention {
        let bytes = self.history_max_mib.saturating_mul(1 << 20);
        Retention { events: self.history_max_events, age: self.history_max_age, bytes }
    }
}

fn parse_pool(text: &str) -> anyhow::Result<PoolSpec> {
    let (name, ranges) = text.split_once('=').context("write NAME=CIDR[,CIDR], such as pods=10.32.0.0/12")?;
    Ok(PoolSpec::new(name.trim(), ranges.split(',').map(str::parse).collect::<Result<Vec<_>, _>>()?))
}
