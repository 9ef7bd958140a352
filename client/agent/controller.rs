//! The agent's main loop: sweep, then serve until the next sweep is called for.
//!
//! A sweep makes the server know every block that is on a Node, and no grant is made before one has
//! finished. Each sweep opens a watch on the server. When that breaks, the server may come back with
//! less than it had, so serving stops at once and starts again only after a new sweep.

use std::{convert::Infallible, iter, pin::pin, time::Duration};

use anyhow::anyhow;
use cidrd::{Changes, Client, EventKind, Filter, Reason};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream, FuturesUnordered},
};
use tracing::{debug, error, info, warn};

use crate::{
    context::{Context, Record},
    flags::RunFlags,
    follow,
    kube::{
        backoff::Backoff,
        cluster::Cluster,
        queue::Queue,
        readiness::{Check, Readiness},
    },
    metrics::METRICS,
    pools,
    problem::{Problem, Remedy},
    reconcile::{self, Outcome},
    settings::Settings,
    sources::lookups::{Clouds, Lookups},
};

/// Nodes start in waves of this many, whenever fewer than that are in flight. Started one by one, each would
/// cost the server a commit of its own.
const WAVE: usize = 32;
/// Adoption mostly waits for the server, which commits these together.
const ADOPTERS: usize = 128;
/// Room can appear without an event, as when a cooldown ends.
const LOOK_FOR_ROOM: Duration = Duration::from_secs(1);

type ServerWatch = BoxStream<'static, Result<Changes, cidrd::Error>>;

/// Why a sweep, or the serving after it, ended early.
pub enum Interruption {
    /// The flags cannot work with what the server has.
    Fatal(String),
    Retry(String),
}

impl From<cidrd::Error> for Interruption {
    fn from(error: cidrd::Error) -> Self {
        match error.reason() {
            Reason::InvalidValue | Reason::LimitExceeded => {
                Self::Fatal(format!("the server refuses the flags: {error}"))
            }
            _ => Self::Retry(error.to_string()),
        }
    }
}

pub async fn run(
    flags: &RunFlags,
    settings: &Settings,
    cluster: &Cluster,
    server: Client,
    readiness: &Readiness,
) -> anyhow::Result<()> {
    let is_serving = readiness.add_check();
    let cluster_id = match settings.cluster_id.clone() {
        Some(id) => id,
        None => {
            Backoff::waiting_for(format!("the API server at {}", cluster.url()))
                .retry(async || cluster.id().await)
                .await
        }
    };
    info!(cluster = settings.cluster_name, id = cluster_id, "starting");
    let context = Context::new(settings, cluster, cluster_id, server);
    let never: Infallible = tokio::select! {
        never = follow::nodes(&context, readiness) => never,
        never = follow::service_cidrs(&context, readiness) => never,
        never = context.events.recorder.run(cluster.with_own_limit()) => never,
        never = METRICS.keep_current(&context, flags.metrics_listen.is_some()) => never,
        error = sweep_and_serve(&context, flags.sweep_interval, is_serving) => return Err(error),
    };
    match never {}
}

async fn sweep_and_serve(context: &Context<'_>, sweep_interval: Duration, mut is_serving: Check) -> anyhow::Error {
    let (mut node_lists, mut service_cidrs) = (context.node_lists.subscribe(), context.service_cidrs.subscribe());
    let clouds = Clouds::default();
    let mut lookups = Lookups::new(&clouds, &context.settings.cloud);
    service_cidrs.wait_for(Option::is_some).await.ok();
    let mut waiting = Backoff::waiting_for(format!("the cidrd server at {}", context.server.endpoint()));
    let mut has_served = false;
    loop {
        // A sweep over an outdated list could resume a pool without having adopted every Node.
        context.has_current_nodes.subscribe().wait_for(|&is_current| is_current).await.ok();
        node_lists.mark_unchanged();
        service_cidrs.mark_unchanged();
        let next_sweep = async {
            tokio::select! {
                () = tokio::time::sleep(sweep_interval) => {}
                _ = node_lists.changed() => {}
                _ = service_cidrs.changed() => {}
            }
        };
        let outcome = match sweep(context).await {
            Ok(changes) => {
                waiting.succeeded();
                is_serving.set(true);
                if !std::mem::replace(&mut has_served, true) {
                    info!(nodes = context.nodes.borrow().iter().count(), "serving Nodes");
                }
                serve(context, changes, &mut lookups, next_sweep).await
            }
            Err(interruption) => Err(interruption),
        };
        match outcome {
            Ok(()) => {}
            Err(Interruption::Retry(why)) => {
                is_serving.set(false);
                waiting.failed(why).await;
            }
            Err(Interruption::Fatal(why)) => return anyhow!(why),
        }
    }
}

async fn sweep(context: &Context<'_>) -> Result<ServerWatch, Interruption> {
    let (space, prefix) = (&context.settings.space, context.settings.owner_prefix());
    pools::prepare(context).await?;
    let allocations = context.server.list_allocations(&Filter::space(space).owner_prefix(&prefix)).await?;
    let changes = context.server.watch_until_disconnected(&Filter::space(space), Some(&allocations.revision)).await?;
    let pools = context.server.list_pools(Some(space)).await?;
    let epoch = allocations.revision.epoch().to_owned();
    if pools.revision.epoch() != epoch {
        return Err(Interruption::Retry(Problem::EpochChanged.to_string()));
    }

    if let Some(other) = allocations.items.iter().find_map(|allocation| context.other_cluster(allocation)) {
        // If both clusters already have Nodes under the name, stopping one would help neither.
        if !allocations.items.iter().any(|allocation| context.is_ours(allocation)) {
            return Err(Interruption::Fatal(context.name_clash(other)));
        }
        error!("{}", context.name_clash(other));
    }
    let by_node =
        allocations.items.into_iter().filter_map(|it| Some((it.owner.strip_prefix(&prefix)?.to_owned(), it.into())));
    let pools = pools.items.into_iter().map(|pool| (pool.spec.name.clone(), pool)).collect();
    context.record.replace(Record { epoch, allocations: by_node.collect(), pools });

    let unrecorded: Vec<_> =
        context.nodes.borrow().iter().filter(|node| reconcile::is_unrecorded(context, node)).cloned().collect();
    let adoptions = stream::iter(&unrecorded).map(async |node| match reconcile::adopt(context, node).await {
        // The guard before each patch keeps the blocks of such a Node safe, and serving reports it.
        Ok(()) | Err(Problem::Refused(_) | Problem::Outdated) => Ok(()),
        Err(problem) => Err(Interruption::Retry(format!("cannot adopt Node {}: {problem}", node.name))),
    });
    adoptions.buffer_unordered(ADOPTERS).try_collect::<()>().await?;
    pools::resume(context).await?;
    context.events.recorder.forget_old();
    context.cloud_addresses.take();
    context.cloud_answers.take();
    debug!(adopted = unrecorded.len(), "swept");
    Ok(changes)
}

/// Looks at every Node and every allocation once, and then at those that change.
async fn serve(
    context: &Context<'_>,
    mut changes: ServerWatch,
    lookups: &mut Lookups<'_>,
    next_sweep: impl Future<Output = ()>,
) -> Result<(), Interruption> {
    let mut queue = Queue::default();
    for node in context.nodes.borrow().iter() {
        if node.blocks.is_empty() { queue.add(node.name.clone()) } else { queue.add_low_priority(node.name.clone()) }
    }
    context.record.borrow().allocations.keys().for_each(|name| queue.add_low_priority(name.clone()));

    let (mut next_sweep, mut is_sweep_due) = (pin!(next_sweep), false);
    let mut look_for_room = tokio::time::interval(LOOK_FOR_ROOM);
    let mut running = FuturesUnordered::new();
    loop {
        context.nodes.borrow_mut().take_changed().into_iter().for_each(|name| queue.add(name));
        if !is_sweep_due && running.len() < WAVE {
            let wave = iter::from_fn(|| queue.start_next()).take(WAVE);
            running.extend(wave.map(async |name| (reconcile::reconcile(context, &name).await, name)));
        }
        if is_sweep_due && running.is_empty() {
            return Ok(());
        }
        tokio::select! {
            biased;
            Some(message) = changes.next() => is_sweep_due |= follow_server(context, &mut queue, &message?),
            Some((outcome, name)) = running.next() => settle(context, &mut queue, lookups, name, outcome)?,
            Some((name, answer)) = lookups.next() => {
                context.cloud_answers.borrow_mut().insert(name.clone(), answer);
                queue.add(name);
            }
            () = context.nodes_changed.notified() => {}
            () = queue.retry_due() => {}
            _ = look_for_room.tick() => queue.wake(1),
            () = &mut next_sweep, if !is_sweep_due => is_sweep_due = true,
        }
    }
}

/// Returns whether the changes call for a sweep.
fn follow_server(context: &Context<'_>, queue: &mut Queue, changes: &Changes) -> bool {
    let prefix = context.settings.owner_prefix();
    let mut lost_the_pool = false;
    for event in &changes.events {
        context.record.borrow_mut().apply(event, &prefix).into_iter().for_each(|name| queue.add(name));
        match &event.pool {
            Some(change) if event.kind == EventKind::PoolDeleted => {
                lost_the_pool |= context.settings.pool.as_ref() == Some(&change.subject().spec.name);
            }
            Some(change) if crate::sources::host_prefix::is_host_prefix(change.subject()) => queue.wake(1),
            Some(_) => queue.wake(usize::MAX),
            None if event.kind != EventKind::Allocated => queue.wake(1),
            None => {}
        }
    }
    lost_the_pool
}

fn settle(
    context: &Context<'_>,
    queue: &mut Queue,
    lookups: &mut Lookups<'_>,
    name: String,
    outcome: Result<Outcome, Problem>,
) -> Result<(), Interruption> {
    context.cloud_answers.borrow_mut().remove(&name);
    match outcome.map_err(|problem| (problem.remedy(), problem)) {
        Ok(Outcome::Settled) => queue.done(name),
        Ok(Outcome::Assigned) => {
            queue.done(name);
            // Where there was room for one, there may be room for more.
            queue.wake(2);
        }

        Err((remedy, problem)) => {
            match (problem.warning(), context.nodes.borrow().get(&name)) {
                (Some(warning), Some(node)) => context.events.warn(&node, warning, &problem),
                (Some(_), None) => warn!(node = name, "cannot release the blocks of a deleted Node yet: {problem}"),
                (None, _) => debug!(node = name, "trying again: {problem}"),
            }
            match remedy {
                Remedy::Park { wanted } => queue.park(name, wanted),
                Remedy::LookUp(id) => {
                    queue.suspend(&name);
                    lookups.start(name, id);
                }
                Remedy::Backoff { first } => queue.retry(name, first),
                Remedy::Reconnect => return Err(Interruption::Retry(problem.to_string())),
            }
        }
    }
    Ok(())
}
