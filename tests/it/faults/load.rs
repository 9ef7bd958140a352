//! The clients. They record every call and every change that they see, and they drop, repeat and delay calls.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, SystemTime},
};

use cidrd::{
    AdoptRequest, AllocateRequest, Allocation, Cause, Client, Error, Event, Filter, Labels, PoolField, PoolSpec,
    Reason, ReleaseOutcome, ReleaseRequest, Revision, UpdatePoolRequest,
};
use fastrand::Rng;
use futures::TryStreamExt;
use tokio::{
    task::{JoinHandle, JoinSet},
    time::{sleep, timeout},
};

use super::{
    history::{Answer, Call, Change, Delivery, Grant, History, Moment, Question, Watch},
    model::{CONTENDERS, blocks_adopted_by},
    transaction::{self, TOO_LARGE_FOR_ETCD, contender, mover},
};
use crate::support::{PATIENCE, cidr};

const CALLERS: usize = 12;
const WATCHERS: usize = 2;
/// Callers wait for a watcher that is this far behind, so that the server's history always reaches it.
const LAG: u64 = 1000;
/// Room for that, and for the largest transaction and its expiries.
pub const SERVER_FLAGS: &str = "--history-max-events 12000";

#[derive(Default)]
pub struct State {
    pub history: History,
    /// Changes that were acknowledged.
    pub changes: usize,
    /// The servers that are sent no change for now.
    pub only_read: Vec<usize>,
    pub saw_clock_jump: bool,
    clock: Moment,
    latest_revision: u64,
    is_ending: bool,
}

#[derive(Clone, Default)]
pub struct Recorder(Arc<Mutex<State>>);

pub struct Load {
    pub recorder: Recorder,
    any_server: Client,
    callers: JoinSet<()>,
    _watchers: JoinSet<()>,
}

impl Load {
    pub async fn start(servers: &[String], random: &mut Rng) -> Self {
        let client = |servers: &str| Client::new(servers.parse().unwrap());
        let any_server = client(&servers.join(",")).with_deadline(PATIENCE);
        // IPv6 runs out first, so that a request can fail after its first half.
        for (name, ranges) in [
            ("hot", ["10.0.0.0/19", "fd00::/60"]),
            ("kept", ["11.0.0.0/8", "fd01::/32"]),
            ("large", ["12.0.0.0/8", "fd02::/32"]),
        ] {
            let mut spec = PoolSpec::new(name, ranges.map(cidr));
            spec.ipv4_prefix_length = (name == "kept").then_some(30);
            any_server.create_pool(spec).await.unwrap();
        }
        let (recorder, mut callers, mut _watchers) = (Recorder::default(), JoinSet::new(), JoinSet::new());
        recorder.state().history.watches = vec![Watch::default(); WATCHERS];
        for number in 0..WATCHERS {
            let mut order = servers.to_vec();
            order.rotate_left(number % servers.len());
            _watchers.spawn(recorder.clone().watch(number, client(&order.join(","))));
        }
        for server in (0..CALLERS).map(|number| number % servers.len()) {
            let client = client(&servers[server]).without_retries();
            callers.spawn(recorder.clone().keep_calling(server, client, random.fork()));
        }
        Self { recorder, any_server, callers, _watchers }
    }

    /// Ends the calls, reads everything, and lets the watchers catch up.
    pub async fn finish(self) -> History {
        self.recorder.state().is_ending = true;
        self.callers.join_all().await;
        let everything = Question::List { prefix: "" };
        let Answer::Listed { revision, .. } = self.recorder.call(&self.any_server, everything, &mut Rng::new()).await
        else {
            panic!("the last list failed");
        };
        let is_behind = |watch: &Watch| watch.failure.is_none() && watch.position() < revision;
        crate::support::becomes(false, async || self.recorder.state().history.watches.iter().any(is_behind)).await;
        std::mem::take(&mut self.recorder.state().history)
    }
}

impl Watch {
    fn position(&self) -> u64 {
        self.deliveries.last().map_or(0, |seen| seen.revision)
    }
}

impl State {
    fn now(&mut self) -> Moment {
        self.clock += 1;
        self.clock
    }
}

impl Recorder {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    async fn watch(self, number: usize, client: Client) {
        let mut events = client.watch(Filter::all_spaces(), Some(Revision::new("", 0)));
        let failure = loop {
            match events.try_next().await {
                Ok(Some(event)) => {
                    let (change, mut state) = (change_of(&event), self.state());
                    let skew = SystemTime::now().duration_since(event.time).unwrap_or_else(|ahead| ahead.duration());
                    state.saw_clock_jump |= skew > Duration::from_secs(3600);
                    let delivery =
                        Delivery { at: state.now(), revision: event.revision.number(), time: event.time, change };
                    state.history.watches[number].deliveries.push(delivery);
                }
                ended => break format!("{ended:?}"),
            }
        };
        self.state().history.watches[number].failure = Some(failure);
    }

    async fn keep_calling(self, server: usize, client: Client, mut random: Rng) {
        let (mut delayed, mut last_seen) = (JoinSet::new(), None);
        while !self.state().is_ending {
            let question = choose(&mut random, last_seen.take());
            if !self.may_ask(server, &question) {
                sleep(Duration::from_millis(2)).await;
                continue;
            }
            if random.u8(..50) == 0 {
                let (recorder, client, question, mut random) =
                    (self.clone(), client.clone(), question.clone(), random.fork());
                delayed.spawn(async move {
                    sleep(Duration::from_millis(random.u64(..1000))).await;
                    if recorder.may_ask(server, &question) {
                        recorder.call(&client, question, &mut random).await;
                    }
                });
            }
            for _ in 0..if random.u8(..20) == 0 { 2 } else { 1 } {
                let is_dropped = random.u8(..30) == 0;
                let client = if is_dropped {
                    client.clone().with_deadline(Duration::from_micros(random.u64(..3000)))
                } else {
                    client.clone()
                };
                match self.call(&client, question.clone(), &mut random).await {
                    Answer::Held(grant) if grant.owner.starts_with(CONTENDERS) => last_seen = Some(grant),
                    Answer::NotApplied => sleep(Duration::from_millis(20)).await,
                    _ => {}
                }
            }
            while delayed.try_join_next().transpose().unwrap().is_some() {}
        }
        delayed.join_all().await;
    }

    /// Sends one large transaction, so that a fault can strike while it is stored.
    pub fn send_large(&self, server: &str, grants: usize, random: &mut Rng) -> JoinHandle<Answer> {
        let client = Client::new(server.parse().unwrap()).without_retries().with_deadline(PATIENCE);
        let (recorder, question, mut random) = (self.clone(), transaction::large(grants, random), random.fork());
        tokio::spawn(async move { recorder.call(&client, question, &mut random).await })
    }

    fn may_ask(&self, server: usize, question: &Question) -> bool {
        let state = self.state();
        let keeps_up = |watch: &Watch| watch.position() + LAG > state.latest_revision;
        matches!(question, Question::Get { .. } | Question::List { .. })
            || (!state.only_read.contains(&server) && state.history.watches.iter().all(keeps_up))
    }

    async fn call(&self, client: &Client, question: Question, random: &mut Rng) -> Answer {
        let began = self.state().now();
        let asked = timeout(PATIENCE * 2, ask(client, began, &question, random)).await.unwrap();
        let answer = asked.unwrap_or_else(|error| match error.reason() {
            Reason::PoolExhausted => Answer::PoolFull,
            Reason::NotServing | Reason::Overloaded | Reason::Unreachable => Answer::NotApplied,
            Reason::OutcomeUnknown | Reason::TimedOut => Answer::Unknown,
            _ => Answer::Unexpected(error.to_string()),
        });
        let mut state = self.state();
        if let Answer::Held(Grant { revision, call, .. }) = answer
            && call == began
        {
            (state.changes, state.latest_revision) = (state.changes + 1, state.latest_revision.max(revision));
        }
        if let Answer::Done(results) = &answer {
            state.latest_revision =
                results.iter().flatten().map(|it| it.revision).fold(state.latest_revision, u64::max);
        }
        state.changes += usize::from(matches!(answer, Answer::Freed(_) | Answer::Done(_) | Answer::Unexpected(_)));
        let ended = state.now();
        state.history.calls.push(Call { began, ended, question, answer: answer.clone() });
        answer
    }
}

fn choose(random: &mut Rng, last_seen: Option<Grant>) -> Question {
    let owner = contender(random);
    match (random.u16(..1200), last_seen) {
        (..250, Some(grant)) => Question::Release { owner: grant.owner, revision: Some(grant.revision) },
        (..450, _) => Question::Allocate { owner },
        (..700, _) => Question::Release { owner, revision: None },
        (..730, _) => Question::Allocate { owner: format!("kept/{:x}", random.u64(..)) },
        (..750, _) => Question::List { prefix: CONTENDERS },
        (750, _) => Question::UpdatePool,
        (..790, _) => Question::Adopt { owner: mover(random) },
        (..810, _) => Question::Get { owner: mover(random) },
        (..920, _) => transaction::small(random),
        (..1020, _) => Question::Transact { steps: vec![transaction::transfer_or_renewal(random)], is_dry_run: false },
        (1020, _) => transaction::large(TOO_LARGE_FOR_ETCD, random),
        _ => Question::Get { owner },
    }
}

/// Names the call. With 63 long ones, it takes all the room that labels may.
pub fn labels(call: Moment, long_ones: usize) -> Labels {
    let filling = (0..long_ones).map(|key| (format!("{key:063}"), "v".repeat(512)));
    filling.chain([("call".to_owned(), call.to_string())]).collect()
}

async fn ask(client: &Client, call: Moment, question: &Question, random: &mut Rng) -> Result<Answer, Error> {
    Ok(match question {
        Question::Allocate { owner } => {
            let mut request = AllocateRequest::new(owner).pool(owner.split('/').next().unwrap());
            request.labels = labels(call, if random.u8(..100) == 0 { 63 } else { 0 });
            Answer::Held(grant_of(&client.allocate(request).await?))
        }
        Question::Adopt { owner } => {
            let mut request = AdoptRequest::new(owner, blocks_adopted_by(call));
            request.labels = labels(call, 0);
            Answer::Held(grant_of(&client.adopt(request).await?.allocation))
        }
        Question::Release { owner, revision } => {
            let mut request = ReleaseRequest::new(owner);
            request.revision = revision.map(|number| Revision::new("", number));
            match client.release(request).await? {
                ReleaseOutcome::Released(freed) => Answer::Freed(grant_of(&freed)),
                ReleaseOutcome::Stale(held) => Answer::Held(grant_of(&held)),
                _ => Answer::NotHeld,
            }
        }
        Question::Get { owner } => {
            client.get_allocation("default", owner).await?.map_or(Answer::NotHeld, |it| Answer::Held(grant_of(&it)))
        }
        Question::List { prefix } => {
            let list = client.list_allocations(&Filter::default().owner_prefix(*prefix)).await?;
            Answer::Listed { revision: list.revision.number(), grants: list.items.iter().map(grant_of).collect() }
        }
        Question::Transact { steps, is_dry_run } => transaction::send(client, call, steps, *is_dry_run).await?,
        Question::UpdatePool => {
            let mut spec = PoolSpec::new("large", []);
            spec.labels = labels(call, 63);
            spec.exclusions =
                (0..4096).map(|at| format!("fd02:0:ffff:ffff:ffff:ffff:ffff:{at:x}").parse().unwrap()).collect();
            let saved =
                client.update_pool(UpdatePoolRequest::new(spec, [PoolField::Labels, PoolField::Exclusions])).await?;
            Answer::PoolUpdated { revision: saved.pool.revision.number() }
        }
    })
}

fn call_in(labels: &Labels) -> Option<Moment> {
    labels.get("call").map(|call| call.parse().unwrap())
}

pub fn grant_of(allocation: &Allocation) -> Grant {
    Grant {
        owner: allocation.owner.clone(),
        blocks: allocation.cidrs().collect(),
        revision: allocation.revision.number(),
        call: call_in(&allocation.labels).unwrap(),
        transfer: allocation.uid.as_ref().map(|call| call.parse().unwrap()),
        expiry: allocation.expiry,
    }
}

fn change_of(event: &Event) -> Change {
    let Some(change) = &event.allocation else {
        return Change::Pool { call: call_in(&event.pool.as_ref().unwrap().subject().spec.labels) };
    };
    let (grant, other) = (grant_of(change.subject()), event.other_owner.clone().unwrap_or_default());
    match (change.after(), event.cause) {
        (None, Some(Cause::Expired)) => Change::Expired(grant),
        (None, Some(Cause::Transferred)) => Change::HandedOver { grant, to: other },
        (None, _) => Change::Freed(grant),
        (Some(_), Some(Cause::Updated)) => Change::Renewed(grant),
        (Some(_), Some(Cause::Transferred)) => Change::Received { grant, from: other },
        (Some(_), _) => Change::Granted(grant),
    }
}
