//! `cidrd-agent`: gives Kubernetes Nodes their pod ranges.
//!
//! It stores nothing. Nodes are the truth about what is in use, and the server about what is free.
//! `spec.podCIDRs` can be written only once, so every doubt is settled by reading before writing.

mod audit;
mod cluster;
mod context;
mod controller;
mod events;
mod findings;
mod flags;
mod follow;
mod leader;
mod metrics;
mod node;
mod nodes;
mod pools;
mod problem;
mod publish;
mod queue;
mod reconcile;
mod settings;
mod sources;
mod waiting;

use std::process::ExitCode;

use cidrd::program::{exit_code, stop_signal};
use clap::Parser;

use crate::{
    cluster::Cluster,
    flags::{Command, Flags, RunFlags},
    leader::Election,
    settings::Settings,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let flags = Flags::parse();
    flags.log.start_logging();
    match flags.command {
        None => exit_code(run(flags.run, flags.credentials).await),
        Some(Command::Publish(flags)) => exit_code(publish::run(flags).await),
        Some(Command::Audit(audit)) => audit::run(*audit, flags.credentials).await,
    }
}

async fn run(flags: RunFlags, credentials: cidrd::Credentials) -> anyhow::Result<()> {
    let settings = Settings::new(&flags.plan)?;
    let stop = stop_signal()?;
    // A retry inside the client could carry a call over to a restarted server, ahead of the sweep.
    let server = cidrd::Client::with_credentials(flags.server.clone(), credentials)?.without_retries();
    let monitor = metrics::Monitor { with_controller_manager_series: flags.controller_manager_metrics };
    cidrd::monitoring::start(flags.metrics_listen, monitor).await?;
    let cluster = Cluster::connect(&flags.kube).await?;
    let election = Election::new(&cluster, &flags.election)?;
    let work = || controller::run(&flags, &settings, &cluster, server.clone());
    let outcome = tokio::select! {
        outcome = election.while_leading(work) => outcome,
        () = stop => Ok(()),
    };
    election.resign().await;
    outcome
}
