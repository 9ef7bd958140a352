//! The main loop: sweep, then serve Nodes until the next sweep is due.
//!
//! Each sweep opens a watch on the server. When that breaks, the server may come back with less than it had. So
//! serving stops at once, and starts again only after a new sweep.

use std::{iter, pin::pin, time::Duration};

use anyhow::anyhow;
use cidrd::{Changes, Client, EventKind};
use futures::StreamExt;
use tracing::info;

use super::{
    calls::Clients,
    cloud::lookups::{Clouds, Lookups},
    decide::{
        host_prefix::is_host_pool,
        pass::{Goal, Pass},
        problem::Remedy,
        reconcile::Outcome,
    },
    flags::RunFlags,
    inputs::Inputs,
    metrics::ResetOnDrop,
    model::{settings::Settings, state::State},
    report,
    sweep::{Interruption, ServerWatch, sweep},
    worker::Worker,
};
use crate::kube::{
    backoff::Backoff,
    cluster::Cluster,
    events::Recorder,
    queue::Queue,
    readiness::{Check, Readiness},
};

/// Passes start this many at a time, whenever fewer than this are running, so that their grants share a transaction.
const BATCH: usize = 64;
/// How often a waiting Node tries again. Room can appear without an event, as when a cooldown ends.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Returns only if the flags cannot work.
pub async fn run(
    flags: &RunFlags,
    settings: &Settings,
    cluster: &Cluster,
    server: &Client,
    readiness: &Readiness,
) -> anyhow::Result<()> {
    let (is_serving, _metrics) = (readiness.add_check(), ResetOnDrop);
    let backoff = Backoff::waiting_for(format!("the API server at {}", cluster.url()));
    let cluster_id = match settings.cluster_id.clone() {
        Some(id) => id,
        None => backoff.retry(async || cluster.id().await).await,
    };
    info!(cluster = settings.cluster_name, id = cluster_id, "starting");
    let (events, clouds) = (Recorder::default(), Clouds::default());
    let inputs =
        Inputs::new(cluster, readiness, Lookups::new(&clouds, &settings.cloud), flags.metrics_listen.is_some());
    let clients = Clients { cluster, server, space: &settings.space };
    let worker = Worker::new(State::new(settings.clone(), cluster_id), inputs, clients, &events);
    tokio::select! {
        never = events.run(cluster.with_own_limit()) => match never {},
        error = sweep_and_serve(worker, flags.sweep_interval, is_serving) => Err(error),
    }
}

async fn sweep_and_serve(mut worker: Worker<'_>, sweep_interval: Duration, mut is_serving: Check) -> anyhow::Error {
    let mut backoff = Backoff::waiting_for(format!("the cidrd server at {}", worker.clients.server.endpoint()));
    let mut has_served = false;
    loop {
        let round = async {
            let changes = sweep(&mut worker).await?;
            backoff.succeeded();
            is_serving.set(true);
            if !std::mem::replace(&mut has_served, true) {
                info!(nodes = worker.state.nodes.iter().count(), "serving Nodes");
            }
            serve(&mut worker, changes, sweep_interval).await
        };
        match round.await {
            Ok(()) => {}
            Err(Interruption::Fatal(why)) => return anyhow!(why),
            Err(Interruption::Retry(why)) => {
                is_serving.set(false);
                worker.cancel_all();
                worker.wait_for(backoff.failed(why)).await;
            }
        }
    }
}

/// Gives every Node and every allocation one pass, and then those that change. Returns when a sweep is due.
async fn serve(
    worker: &mut Worker<'_>,
    mut changes: ServerWatch,
    sweep_interval: Duration,
) -> Result<(), Interruption> {
    let mut queue = Queue::default();
    for node in worker.state.nodes.iter() {
        if node.blocks.is_empty() { queue.add(node.name.clone()) } else { queue.add_low_priority(node.name.clone()) }
    }
    worker.state.cache.allocations.keys().for_each(|name| queue.add_low_priority(name.clone()));

    let (mut sweep_timer, mut is_sweep_due) = (pin!(tokio::time::sleep(sweep_interval)), false);
    let mut recheck = tokio::time::interval(RECHECK_INTERVAL);
    loop {
        worker.state.nodes.take_changed().into_iter().for_each(|name| queue.add(name));
        is_sweep_due |= worker.inputs.is_sweep_due;
        if !is_sweep_due && worker.running() < BATCH {
            iter::from_fn(|| queue.start_next()).take(BATCH).for_each(|name| worker.start(name, Goal::Reconcile));
        }
        if is_sweep_due && worker.running() == 0 {
            return Ok(());
        }
        tokio::select! {
            biased;
            Some(message) = changes.next() => is_sweep_due |= follow_server(&mut worker.state, &mut queue, &message?),
            finished = worker.step() => {
                if let Some((pass, outcome)) = finished {
                    finish(worker, &mut queue, pass, outcome)?;
                }
            }
            () = queue.retry_due() => {}
            _ = recheck.tick() => queue.wake(1),
            () = &mut sweep_timer, if !is_sweep_due => is_sweep_due = true,
        }
    }
}

/// Updates the cache, and wakes Nodes that may now find room. Returns whether the cluster's pool was deleted.
fn follow_server(state: &mut State, queue: &mut Queue, changes: &Changes) -> bool {
    let mut is_pool_deleted = false;
    for event in &changes.events {
        state.update_cache(event).into_iter().for_each(|name| queue.add(name));
        match &event.pool {
            Some(change) if event.kind == EventKind::PoolDeleted => {
                is_pool_deleted |= state.settings.pool.as_ref() == Some(&change.subject().spec.name);
            }
            Some(change) if is_host_pool(change.subject()) => queue.wake(1),
            Some(_) => queue.wake(usize::MAX),
            None if event.kind != EventKind::Allocated => queue.wake(1),
            None => {}
        }
    }
    is_pool_deleted
}

/// Reports a finished pass, and hands its Node back to the queue.
fn finish(worker: &mut Worker<'_>, queue: &mut Queue, pass: Pass, outcome: Outcome) -> Result<(), Interruption> {
    report::finished_pass(&worker.state, worker.events, &pass, outcome.problem.as_ref());
    match outcome.problem.map(|problem| (problem.remedy(), problem)) {
        None if outcome.lookup.is_some() => queue.suspend(&pass.name),
        None => queue.done(pass.name.clone()),
        Some((Remedy::Park { wanted }, _)) => queue.park(pass.name.clone(), wanted),
        Some((Remedy::Retry { first_pause }, _)) => queue.retry(pass.name.clone(), first_pause),
        Some((Remedy::Sweep, problem)) => return Err(Interruption::Retry(problem.to_string())),
    }
    if pass.patch == Some(Ok(())) {
        // Where there was room for one, there may be room for more.
        queue.wake(2);
    }
    if let Some(id) = outcome.lookup {
        worker.inputs.lookups.start(pass.name, id);
    }
    Ok(())
}
