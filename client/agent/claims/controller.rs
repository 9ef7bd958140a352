//! The main loop. Each round lists what the server has, sets up the pools, records what the objects show, and only
//! then serves claims. It ends when a sweep is due, or when the connection breaks: the server may come back with less.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    iter, mem,
    pin::pin,
    time::Duration,
};

use cidrd::{Changes, Client, Filter, Operation, kubernetes::ClaimKind};
use futures::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, ready},
    stream::{BoxStream, FuturesUnordered, LocalBoxStream},
};
use k8s_openapi::jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Interval, MissedTickBehavior, interval, sleep},
};
use tracing::{info, warn};

pub use super::inputs::Served;
use super::{
    calls::{Clients, Progress},
    inputs::{self, Input},
    state::{Key, State},
};
use crate::{
    kube::{
        backoff::Backoff,
        cluster::Cluster,
        events::Recorder,
        queue::Queue,
        readiness::{Check, Readiness},
    },
    resources::{
        problem::{Cause, Problem},
        step::{Call, Decision, Pass},
        view::Identity,
    },
};

/// Passes start this many at a time, so that the server commits their grants together.
const BATCH: usize = 32;
/// How often a waiting claim tries again. One tries for all that wait for the same.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How often a pool's usage is written at most, and a waiting pool is tried again.
const USAGE_INTERVAL: Duration = Duration::from_secs(5);
const OUTDATED_PAUSE: Duration = Duration::from_millis(100);

pub struct Settings<'a> {
    pub cluster_name: &'a str,
    pub cluster_id: Option<&'a str>,
    pub space: &'a str,
    pub sweep_interval: Duration,
    pub served: Served,
}

/// Returns only if the flags cannot work.
pub async fn run(
    settings: Settings<'_>,
    cluster: &Cluster,
    server: &Client,
    readiness: &Readiness,
) -> anyhow::Result<()> {
    let is_serving = readiness.add_check();
    let backoff = Backoff::waiting_for(format!("the API server at {}", cluster.url()));
    let kube_system = backoff.retry(async || cluster.id().await).await;
    let identity = Identity::new(settings.cluster_name, settings.cluster_id, kube_system, settings.space);
    let (events, position) = (Recorder::default(), watch::Sender::new(0));
    let (mut inputs, watches) = inputs::start(cluster, readiness, &settings.served);
    let mut state = State::new(identity, settings.served);
    while state.kinds_known() < watches {
        inputs.next().await.into_iter().for_each(|input| state.follow_cluster(input));
    }
    let clients = Clients { cluster, server, position: &position };
    let controller = Controller { state, inputs, clients, events: &events, usage_timer: timer(USAGE_INTERVAL) };
    tokio::select! {
        never = events.run(cluster.with_own_limit()) => match never {},
        never = controller.run(settings.sweep_interval, is_serving) => match never {},
    }
}

fn timer(period: Duration) -> Interval {
    let mut timer = interval(period);
    timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
    timer
}

struct Controller<'a> {
    state: State,
    inputs: LocalBoxStream<'a, Input>,
    clients: Clients<'a>,
    events: &'a Recorder,
    /// It outlasts a round, so that short rounds write no more often.
    usage_timer: Interval,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Pools,
    Adoptions,
    Serving,
}

/// What lasts for one round.
struct Round<'a> {
    phase: Phase,
    queue: Queue<Key>,
    running: FuturesUnordered<LocalBoxFuture<'a, Step>>,
    waiting_pools: BTreeSet<String>,
    usage_due: BTreeSet<String>,
    /// The group in which each claim last waited.
    groups: HashMap<Key, String>,
    /// The claims whose blocks the sweep has neither recorded nor reported.
    owed: HashSet<Key>,
}

struct Step {
    key: Key,
    pass: Pass,
    problem: Option<Problem>,
    /// `None` if there was no call to make.
    progress: Option<Progress>,
}

impl<'a> Controller<'a> {
    async fn run(mut self, sweep_interval: Duration, mut is_serving: Check) -> std::convert::Infallible {
        let mut backoff = Backoff::waiting_for(format!("the cidrd server at {}", self.clients.server.endpoint()));
        loop {
            self.events.forget_old();
            let on_serving = || {
                backoff.succeeded();
                if !is_serving.passes() {
                    info!("serving claims");
                }
                is_serving.set(true);
            };
            if let Err(error) = self.round(sweep_interval, on_serving).await {
                is_serving.set(false);
                self.wait_for(backoff.failed(error)).await;
            }
        }
    }

    /// Waits for something else, and keeps the state current meanwhile.
    async fn wait_for<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                output = &mut work => return output,
                Some(input) = self.inputs.next() => self.state.follow_cluster(input),
            }
        }
    }

    /// The watch starts from the first list, so it repeats whatever changed before the others were read.
    async fn list_and_watch(&mut self) -> anyhow::Result<BoxStream<'static, Result<Changes, cidrd::Error>>> {
        let (server, name) = (self.clients.server, self.state.view.identity.cluster_name.clone());
        let pools = self.wait_for(server.list_pools(None)).await?;
        let mut allocations = Vec::new();
        for kind in ClaimKind::ALL {
            let filter = Filter::all_spaces().owner_prefix(format!("{kind}/{name}/"));
            let list = self.wait_for(server.list_allocations(&filter)).await?;
            anyhow::ensure!(list.revision.epoch() == pools.revision.epoch(), "its store was replaced");
            allocations.extend(list.items);
        }
        let changes =
            self.wait_for(server.watch_until_disconnected(&Filter::all_spaces(), Some(&pools.revision))).await?;
        self.state.view.load(pools.revision.epoch(), pools.items, allocations);
        self.clients.position.send_replace(pools.revision.number());
        Ok(changes)
    }

    async fn round(&mut self, sweep_interval: Duration, on_serving: impl FnOnce()) -> anyhow::Result<()> {
        let (mut changes, mut on_serving) = (self.list_and_watch().await?, Some(on_serving));
        let (queue, running, waiting_pools, usage_due, groups, owed) = Default::default();
        let mut round = Round { phase: Phase::Pools, queue, running, waiting_pools, usage_due, groups, owed };
        self.state.pools().for_each(|key| round.queue.add(key));
        self.state.stale_usage.extend(self.state.view.pools().keys().cloned());
        let (mut sweep, mut recheck) = (pin!(sleep(sweep_interval)), timer(RECHECK_INTERVAL));
        loop {
            self.hand_out(&mut round);
            if round.running.is_empty() && round.phase != Phase::Serving {
                self.next_phase(&mut round);
                sweep.set(sleep(sweep_interval));
                continue;
            }
            // Operators resume the pools once "serving claims" is logged, so every claim is recorded first.
            if round.phase == Phase::Serving && round.owed.is_empty() {
                on_serving.take().into_iter().for_each(|announce| announce());
            }
            tokio::select! {
                biased;
                Some(message) = changes.next() => {
                    let message = message?;
                    message.events.iter().for_each(|event| self.state.follow_server(event));
                    self.clients.position.send_replace(message.revision.number());
                }
                Some(input) = self.inputs.next() => self.state.follow_cluster(input),
                Some(step) = round.running.next() => self.finish(&mut round, step)?,
                () = round.queue.retry_due() => {}
                _ = recheck.tick() => round.queue.wake(1),
                _ = self.usage_timer.tick() => {
                    let due = Vec::from_iter(mem::take(&mut self.state.stale_usage).union(&round.waiting_pools).cloned());
                    round.usage_due.extend(due.iter().cloned());
                    due.into_iter().for_each(|name| round.queue.add(Key::Pool(name)));
                }
                // Not while there is work to do, or a long queue would start over each time.
                () = &mut sweep, if round.phase == Phase::Serving && round.running.is_empty() => return Ok(()),
            }
        }
    }

    fn next_phase(&self, round: &mut Round) {
        if round.phase == Phase::Pools {
            round.phase = Phase::Adoptions;
            round.owed = self.state.view.unrecorded().iter().map(|(_, id)| Key::Claim(id.clone())).collect();
            round.owed.iter().for_each(|key| round.queue.add(key.clone()));
        } else {
            round.phase = Phase::Serving;
            self.state.claims().for_each(|key| round.queue.add_behind(key));
        }
    }

    /// Queues what has changed, and starts the passes that there is room for.
    fn hand_out(&mut self, round: &mut Round<'a>) {
        let (news, queue) = (mem::take(&mut self.state.news), &mut round.queue);
        // Every claim is queued when serving begins.
        let is_due = |key: &Key| round.phase == Phase::Serving || matches!(key, Key::Pool(_));
        news.changed.into_iter().filter(is_due).for_each(|key| queue.add(key));
        news.created.into_iter().filter(is_due).for_each(|key| queue.add_behind(key));
        if news.has_changed_pools {
            mem::take(&mut round.waiting_pools).into_iter().for_each(|name| queue.add(Key::Pool(name)));
        }
        if news.wakes_all {
            queue.wake(usize::MAX);
        }
        if round.running.len() >= BATCH {
            return;
        }
        for key in Vec::from_iter(iter::from_fn(|| round.queue.start_next()).take(BATCH)) {
            let may_write_usage = matches!(&key, Key::Pool(name) if round.usage_due.remove(name));
            let (now, is_sweep) = (format!("{:.0}", Timestamp::now()), round.phase == Phase::Adoptions);
            self.advance(round, key, Pass { now, is_sweep, may_write_usage, ..Pass::default() });
        }
    }

    fn advance(&mut self, round: &mut Round<'a>, key: Key, mut pass: Pass) {
        let Decision { call, problem } = self.state.decide(&key, &pass);
        if let (Key::Claim(id), Some(Call::Change { operations, .. })) = (&key, &call)
            && let [Operation::Allocate(request)] = &operations[..]
        {
            self.state.view.start_grant(id, request);
        }
        let clients = self.clients;
        round.running.push(match call {
            None => ready(Step { key, pass, problem, progress: None }).boxed_local(),
            Some(call) => async move {
                let progress = Some(clients.call(call, &mut pass).await);
                Step { key, pass, problem, progress }
            }
            .boxed_local(),
        });
    }

    /// Goes on with a pass whose call has ended, or hands its key back to the queue.
    fn finish(&mut self, round: &mut Round<'a>, step: Step) -> Result<(), cidrd::Error> {
        let Step { key, pass, problem, progress } = step;
        match &key {
            Key::Claim(id) => self.state.view.end_grant(id),
            Key::Pool(name) if pass.pool.iter().flatten().flat_map(|it| &it.usage).any(|it| it.cooling > 0) => {
                self.state.stale_usage.insert(name.clone());
            }
            Key::Pool(_) => {}
        }
        match progress {
            None => {}
            Some(Progress::Written(warnings)) => {
                warnings.iter().for_each(|warning| self.warn(&key, "PoolWarning", warning));
            }
            Some(Progress::Learnt) => {
                self.advance(round, key, pass);
                return Ok(());
            }
            Some(Progress::Outdated) => {
                round.queue.retry(key, OUTDATED_PAUSE);
                return Ok(());
            }
            Some(Progress::ClusterFailed(error)) => {
                self.warn(&key, "RequestFailed", &error.to_string());
                round.queue.retry(key, RECHECK_INTERVAL);
                return Ok(());
            }
            Some(Progress::ServerLost(error)) => return Err(error),
        }
        round.owed.remove(&key);
        // What has ended for one claim may have ended for the others of its group.
        if let Some(group) =
            round.groups.remove(&key).filter(|it| problem.as_ref().is_none_or(|now| now.message != *it))
        {
            round.queue.wake_group(&group, 2);
        }
        let Some(Problem { cause, message }) = problem else {
            round.queue.done(key);
            return Ok(());
        };
        if cause != Cause::Pending {
            self.warn(&key, cause.as_str(), &message);
        }
        match key {
            Key::Pool(ref name) => {
                round.waiting_pools.insert(name.clone());
                round.queue.done(key);
            }
            // Claims that want the same wait together, and one of them tries for all.
            _ if cause.is_shared() => {
                round.groups.insert(key.clone(), message.clone());
                round.queue.park(key, message);
            }
            _ => round.queue.retry(key, RECHECK_INTERVAL),
        }
        Ok(())
    }

    fn warn(&self, key: &Key, reason: &'static str, message: &str) {
        let is_new = self.state.subject(key).is_none_or(|subject| self.events.warn(subject, reason, message).is_some());
        match key {
            Key::Pool(pool) if is_new => warn!(pool, reason, "{message}"),
            Key::Claim(id) if is_new => warn!(owner = self.state.view.identity.owner(id), reason, "{message}"),
            _ => {}
        }
    }
}
