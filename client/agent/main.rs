//! `cidrd-agent`: gives Kubernetes Nodes their pod ranges.
//!
//! - `nodes/` is the Node controller, and `audit`.
//! - `host/` is the publisher, which runs on each host.
//! - `kube/` is what any controller needs. It knows nothing of the other two.

mod flags;
mod host;
mod ignored_flags;
mod kube;
mod nodes;

use std::process::ExitCode;

use cidrd::program::{exit_code, stop_signal};
use clap::{CommandFactory, FromArgMatches};

use crate::{
    flags::{Command, Flags},
    host::publish,
    kube::{cluster::Cluster, lease::Election, readiness::Readiness},
    nodes::{audit, controller, flags::RunFlags, metrics::Monitor, model::settings::Settings},
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let matches = Flags::command().get_matches();
    let flags = Flags::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    flags.log.start_logging();
    ignored_flags::find(&flags, &matches).iter().for_each(|message| tracing::warn!("{message}"));
    match flags.command {
        None => exit_code(run(flags.run, flags.credentials).await),
        Some(Command::Publish(flags)) => exit_code(publish::run(flags).await),
        Some(Command::Audit(audit)) => audit::run(*audit, flags.credentials).await,
    }
}

async fn run(flags: RunFlags, credentials: cidrd::Credentials) -> anyhow::Result<()> {
    let settings = Settings::new(&flags.plan)?;
    let stop = stop_signal()?;
    // A retry inside the client could reach a restarted server before the controller has swept it.
    let server = cidrd::Client::with_credentials(flags.server.clone(), credentials)?.without_retries();
    let readiness = Readiness::default();
    let monitor =
        Monitor { readiness: readiness.clone(), with_controller_manager_series: flags.controller_manager_metrics };
    cidrd::monitoring::start(flags.metrics_listen, monitor).await?;
    let cluster = Cluster::connect(&flags.kube).await?;
    let mut election = Election::new(&cluster, &flags.election)?;
    let work = || controller::run(&flags, &settings, &cluster, &server, &readiness);
    let outcome = tokio::select! {
        outcome = election.while_leading(&readiness, work) => outcome,
        () = stop => Ok(()),
    };
    election.resign().await;
    outcome
}
