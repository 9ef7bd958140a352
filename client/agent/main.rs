//! `cidrd-agent`: gives Kubernetes Nodes their pod ranges and claims their addresses, and frees those of pods that are gone.
//!
//! - `nodes/` is the Node controller, and `audit`.
//! - `pods/` is the pods controller.
//! - `claims/` is the loop of two controllers, whose rules are in `resources/` and `cluster_api/`.
//! - `advertise/` tells the hosts how to reach the server.
//! - `whereabouts/` moves networks from whereabouts, and back.
//! - `host/` is the publisher, which runs on each host.
//! - `kube/` is what any controller needs. It knows nothing of the others.

mod advertise;
mod claims;
mod cluster_api;
mod flags;
mod host;
mod ignored_flags;
mod kube;
mod monitor;
mod nodes;
mod output;
mod pods;
mod resources;
mod whereabouts;

use std::{future::pending, process::ExitCode};

use cidrd::program::{exit_code, stop_signal};
use clap::{CommandFactory, FromArgMatches};

use crate::{
    claims::controller::Served,
    cluster_api::in_cluster,
    flags::{Command, Controller, ControllerFlags, Flags},
    host::publish,
    kube::{cluster::Cluster, lease::Election, readiness::Readiness},
    monitor::Monitor,
    nodes::{audit, flags::RunFlags, model::settings::Settings},
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let matches = Flags::command().get_matches();
    let flags = Flags::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    flags.log.start_logging();
    ignored_flags::find(&flags, &matches).iter().for_each(|message| tracing::warn!("{message}"));
    match flags.command {
        None => exit_code(run(flags.run, flags.controllers, flags.credentials).await),
        Some(Command::Advertise(advertise)) => exit_code(advertise::run(advertise, flags.credentials).await),
        Some(Command::Publish(flags)) => exit_code(publish::run(flags).await),
        Some(Command::Audit(audit)) => audit::run(*audit, flags.credentials).await,
        Some(Command::FromWhereabouts(moving)) => whereabouts::command::run(moving, flags.credentials).await,
        Some(Command::FromInCluster(adopt)) => exit_code(in_cluster::command::run(adopt, flags.credentials).await),
        Some(Command::Crds(flags)) => exit_code(resources::definitions::print(&flags)),
    }
}

async fn run(flags: RunFlags, chosen: ControllerFlags, credentials: cidrd::Credentials) -> anyhow::Result<()> {
    let settings = chosen.has(Controller::Nodes).then(|| Settings::new(&flags.plan)).transpose()?;
    let stop = stop_signal()?;
    // A retry inside the client could reach a restarted server before the controller has swept it.
    let server = cidrd::program::client(&flags.server, credentials)?.without_retries();
    let readiness = Readiness::default();
    let monitor =
        Monitor { readiness: readiness.clone(), with_controller_manager_series: flags.controller_manager_metrics };
    cidrd::monitoring::start(flags.metrics_listen, monitor).await?;
    let cluster = Cluster::connect(&flags.kube).await?;
    let mut election = Election::new(&cluster, &flags.election)?;
    let nodes = async || match &settings {
        Some(settings) => nodes::controller::run(&flags, settings, &cluster, &server, &readiness).await,
        None => pending().await,
    };
    let pods = async || {
        let (cluster_name, former_id) = (&flags.plan.cluster_name, flags.plan.cluster_id.as_ref());
        let settings = pods::controller::Settings { cluster_name, former_id, reclaim_after: chosen.reclaim_after };
        pods::controller::run(settings, &cluster.with_own_limit(), &server, &readiness).await
    };
    let claims = async || {
        let served = Served {
            address_claims: chosen.has(Controller::Resources),
            cluster_api: chosen.has(Controller::ClusterApi),
            namespace: chosen.namespace.as_deref().and_then(cidrd::wire::given),
        };
        let (plan, sweep_interval) = (&flags.plan, flags.sweep_interval);
        let (cluster_name, cluster_id, space) = (&*plan.cluster_name, plan.cluster_id.as_deref(), &*plan.space);
        let settings = claims::controller::Settings { cluster_name, cluster_id, space, sweep_interval, served };
        claims::controller::run(settings, &cluster.with_own_limit(), &server, &readiness).await
    };
    let work = || async {
        tokio::select! {
            outcome = nodes() => outcome,
            outcome = claims(), if chosen.serves_claims() => outcome,
            never = pods(), if chosen.has(Controller::Pods) => match never {},
        }
    };
    let outcome = tokio::select! {
        outcome = election.while_leading(&readiness, work) => outcome,
        () = stop => Ok(()),
    };
    election.resign().await;
    outcome
}
