//! A sweep makes the server know every block that is on a Node. No grant is made before one has finished.

use cidrd::{Changes, Filter, Pool, PoolField, Reason, UpdatePoolRequest, wire::listed};
use futures::stream::BoxStream;
use tracing::{debug, error, info, warn};

use super::{
    decide::{self, host_prefix::is_host_pool, pass::Goal, pools, problem::Problem},
    worker::Worker,
};

/// Adoption mostly waits for the server, which commits concurrent calls together.
const CONCURRENT_ADOPTIONS: usize = 128;

/// The server's changes since the sweep's list. It fails when the connection breaks.
pub type ServerWatch = BoxStream<'static, Result<Changes, cidrd::Error>>;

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

pub async fn sweep(worker: &mut Worker<'_>) -> Result<ServerWatch, Interruption> {
    while !worker.inputs.can_sweep() {
        worker.step().await;
    }
    worker.inputs.is_sweep_due = false;
    worker.state.cloud_answers.clear();
    worker.state.cloud_addresses.clear();
    worker.events.forget_old();

    set_up_pool(worker).await?;
    let changes = list_and_watch(worker).await?;
    match decide::sweep::name_clash(&worker.state) {
        Some(clash) if clash.is_fatal => return Err(Interruption::Fatal(clash.message)),
        Some(clash) => error!("{}", clash.message),
        None => {}
    }
    let adopted = adopt_all(worker).await?;
    tidy_pools(worker).await?;
    debug!(adopted, "swept");
    Ok(changes)
}

async fn set_up_pool(worker: &mut Worker<'_>) -> Result<(), Interruption> {
    let (server, space) = (worker.clients.server, worker.clients.space);
    let Some(name) = worker.state.settings.pool.clone() else { return Ok(()) };
    let current = worker.wait_for(server.get_pool(space, &name)).await?;
    let Some(wanted) = pools::wanted(&worker.state, &name, current.as_ref()).map_err(Interruption::Fatal)? else {
        pools::warnings(&worker.state.settings, &name, current.as_ref()).iter().for_each(|warning| warn!("{warning}"));
        return Ok(());
    };
    let saved = match current.map(|pool| UpdatePoolRequest::between(&pool, wanted.clone())) {
        None => worker.wait_for(server.create_pool(wanted)).await,
        Some(None) => return Ok(()),
        Some(Some(mut update)) => {
            update.allow_stranded_blocks = true;
            worker.wait_for(server.update_pool(update)).await
        }
    };
    let saved = saved.map_err(|error| match (error.reason(), error.metadata("pool")) {
        (Reason::PoolOverlap, Some(other)) => Interruption::Fatal(format!(
            "--cluster-cidr {} overlaps pool {other:?}. To draw from that pool, give --pool={other} in place of \
             --cluster-cidr; if this cluster is on a network of its own, give it its own --space",
            listed(&worker.state.settings.cluster_ranges)
        )),
        _ => error.into(),
    })?;
    let spec = &saved.pool.spec;
    info!(pool = name, ranges = listed(&spec.ranges), draining = listed(&spec.draining_ranges), "set up the pool");
    saved.warnings.iter().for_each(|warning| warn!(pool = name, "{warning}"));
    Ok(())
}

/// Fills the cache. The lists and the watch must all come from one store: the server checks that for the watch.
async fn list_and_watch(worker: &mut Worker<'_>) -> Result<ServerWatch, Interruption> {
    let (server, space) = (worker.clients.server, worker.clients.space);
    let of_nodes = Filter::space(space).owner_prefix(worker.state.settings.owner_prefix());
    let allocations = worker.wait_for(server.list_allocations(&of_nodes)).await?;
    let changes =
        worker.wait_for(server.watch_until_disconnected(&Filter::space(space), Some(&allocations.revision))).await?;
    let pools = worker.wait_for(server.list_pools(Some(space))).await?;
    if pools.revision.epoch() != allocations.revision.epoch() {
        return Err(Interruption::Retry(Problem::EpochChanged.to_string()));
    }
    worker.state.load_cache(allocations.revision.epoch(), allocations.items, pools.items);
    Ok(changes)
}

/// Returns how many Nodes needed it.
async fn adopt_all(worker: &mut Worker<'_>) -> Result<usize, Interruption> {
    let mut names = decide::sweep::unrecorded(&worker.state).into_iter();
    let count = names.len();
    loop {
        let room = CONCURRENT_ADOPTIONS - worker.running();
        names.by_ref().take(room).for_each(|name| worker.start(name, Goal::Adopt));
        if worker.running() == 0 {
            return Ok(count);
        }
        let Some((pass, outcome)) = worker.step().await else { continue };
        match outcome.problem {
            // Serving reports such a Node. Its blocks are safe, since no block that a known Node has is ever assigned.
            None | Some(Problem::Refused(_) | Problem::Outdated) => {}
            Some(problem) => return Err(Interruption::Retry(format!("cannot adopt Node {}: {problem}", pass.name))),
        }
    }
}

/// Once every Node is adopted: deletes the hosts' pools that are empty, and resumes the agent's other pools.
async fn tidy_pools(worker: &mut Worker<'_>) -> Result<(), Interruption> {
    let (server, state) = (worker.clients.server, &worker.state);
    let ours: Vec<Pool> = state.cache.pools.values().filter(|pool| state.manages(pool)).cloned().collect();
    for mut pool in ours {
        if is_host_pool(&pool) && pool.usage.iter().all(|usage| usage.held == 0) {
            match worker.wait_for(server.delete_pool(&pool.spec.space, &pool.spec.name, Some(&pool.revision))).await {
                Err(error) if error.is_unavailable() => return Err(error.into()),
                // A Node was adopted into it since the list.
                Err(error) if error.reason() != Reason::PoolNotFound => {}
                _ => continue,
            }
        }
        if std::mem::take(&mut pool.spec.paused) {
            // The revision makes sure that this is still the store in which the Nodes were adopted.
            let mut update = UpdatePoolRequest::new(pool.spec.clone(), [PoolField::Paused]);
            update.revision = Some(pool.revision);
            worker.wait_for(server.update_pool(update)).await?;
            info!(pool = pool.spec.name, "resumed the pool, as every Node is adopted");
        }
    }
    Ok(())
}
