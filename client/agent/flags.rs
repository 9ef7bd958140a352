//! The command line. Flags that kube-controller-manager has keep its names, meanings and defaults.

use cidrd::program::LogFlags;
use clap::{Parser, Subcommand};

use crate::{
    host::publish::PublishFlags,
    nodes::flags::{AuditFlags, RunFlags},
};

/// Gives Kubernetes Nodes their pod ranges from a cidrd server.
#[derive(Debug, Parser)]
#[command(name = "cidrd-agent", version, args_conflicts_with_subcommands = true)]
#[command(after_help = "Examples:\n  cidrd-agent --cluster-cidr 10.32.0.0/12,fd00:10::/48\n  cidrd-agent --pool pods")]
pub struct Flags {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    pub log: LogFlags,
    #[command(flatten)]
    pub credentials: cidrd::Credentials,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Keep this Node's cidrd.io/host-prefixes annotation in line with its interfaces
    Publish(PublishFlags),
    /// Report what is wrong with the Nodes' pod ranges, and change nothing
    Audit(Box<AuditFlags>),
}
