//! The fault harness: clients call the real programs while faults strike, and a checker judges what they were told.
//!
//! `CIDRD_FAULT_SEED` chooses the faults and the calls. `tests/faults` runs the long version.

mod check;
mod history;
mod load;
mod model;
#[cfg(feature = "etcd")]
mod on_etcd;
mod on_sled;
mod program;
mod transaction;

use std::{collections::BTreeMap, fmt::Debug, time::Instant};

use fastrand::Rng;

use self::{
    check::{check, check_so_far},
    history::{Answer, Change, History, Question},
    load::{Load, Recorder},
    model::{Breach, Verdict},
    on_sled::OnSled,
    program::Program,
};
use crate::support::{becomes, setting};

trait Site {
    type Fault: Copy + Debug;

    fn servers(&self) -> Vec<String>;
    /// The log of a program that has ended by itself.
    fn casualty(&mut self) -> Option<String>;
    /// Returns once the cause is gone again.
    async fn inject(&mut self, fault: Self::Fault, random: &mut Rng, recorder: &Recorder);
}

fn save(history: &History, name: &str, seed: u64) {
    let path = format!("{}/{name}-seed-{seed}.history", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&path, history.lines()).unwrap();
    println!("{name}: the history is in {path}");
}

/// How often each thing happened that a run must have to prove anything.
fn coverage(history: &History) -> BTreeMap<&'static str, usize> {
    let changes =
        |test: fn(&Change) -> bool| history.watches[0].deliveries.iter().filter(|it| test(&it.change)).count();
    let transactions = |least: usize, test: fn(&Answer) -> bool| {
        let is_long =
            |question: &Question| matches!(question, Question::Transact { steps, .. } if steps.len() >= least);
        history.calls.iter().filter(|call| is_long(&call.question) && test(&call.answer)).count()
    };
    BTreeMap::from([
        ("transfers", changes(|it| matches!(it, Change::Received { .. }))),
        ("renewals", changes(|it| matches!(it, Change::Renewed(_)))),
        ("expiries", changes(|it| matches!(it, Change::Expired(_)))),
        ("transactions", transactions(2, |it| matches!(it, Answer::Done(_)))),
        ("refused transactions", transactions(2, |it| matches!(it, Answer::Refused { .. }))),
        ("dry runs", transactions(2, |it| *it == Answer::Valid)),
        ("large transactions", transactions(transaction::TOO_LARGE_FOR_ETCD, |it| *it != Answer::NotApplied)),
    ])
}

/// A run that stalls ends in a panic, with no verdict.
struct SaveOnPanic<'a>(Recorder, &'a str, u64);

impl Drop for SaveOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            save(&self.0.state().history, self.1, self.2);
        }
    }
}

/// Each round has every fault, in an order of its own. Between two faults the service must get work done.
async fn run<S: Site>(name: &str, mut site: S, round: &[S::Fault], rounds: u64) -> Verdict {
    let (seed, started) = (setting("CIDRD_FAULT_SEED", 1), Instant::now());
    println!("{name}: seed {seed}");
    let mut random = Rng::with_seed(seed);
    let load = Load::start(&site.servers(), &mut random).await;
    let (recorder, mut injected, mut casualty) = (load.recorder.clone(), BTreeMap::<_, u32>::new(), None);
    let _on_panic = SaveOnPanic(recorder.clone(), name, seed);
    let plan = (0..rounds).flat_map(|_| {
        let mut round = round.to_vec();
        random.shuffle(&mut round);
        round
    });
    for fault in plan.map(Some).chain([None]).collect::<Vec<_>>() {
        let enough = recorder.state().changes + random.usize(50..500);
        let is_hopeless = || recorder.state().history.watches.iter().any(|watch| watch.failure.is_some());
        let may_go_on = async || {
            casualty = site.casualty();
            casualty.is_some() || is_hopeless() || recorder.state().changes >= enough
        };
        becomes(true, may_go_on).await;
        let Some(fault) = fault.filter(|_| casualty.is_none() && !is_hopeless()) else { break };
        site.inject(fault, &mut random, &recorder).await;
        *injected.entry(format!("{fault:?}")).or_default() += 1;
    }

    let history = match casualty {
        Some(_) => recorder.state().history.clone(),
        None => load.finish().await,
    };
    let verdict = match casualty {
        Some(log) => check_so_far(&history).and(Err((Breach::Failure, log))),
        None => check(&history),
    };
    let unknown = history.calls.iter().filter(|call| call.answer == Answer::Unknown).count();
    let (faults, calls, changes) =
        (injected.values().sum::<u32>(), history.calls.len(), history.watches[0].deliveries.len());
    println!("{name}: {faults} faults {injected:?}");
    println!(
        "{name}: {calls} calls, {unknown} with no answer, {changes} changes, {:.0?}: {verdict:?}",
        started.elapsed()
    );
    println!("{name}: {:?}", coverage(&history));
    if verdict.is_err() {
        save(&history, name, seed);
    } else if injected.contains_key("ClockJump") {
        // Only whole rounds have that fault.
        assert!(recorder.state().saw_clock_jump, "libfaketime is missing");
        assert!(coverage(&history).values().all(|&count| count > 0), "the load left something out");
    }
    verdict
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root and libfaketime; run tests/run"]
async fn the_promise_holds_on_sled() {
    run("sled", OnSled::start(Program::sound()), &on_sled::ROUND, setting("CIDRD_SLED_ROUNDS", 2)).await.unwrap();
}

#[cfg(feature = "etcd")]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, etcd and libfaketime; run tests/run"]
async fn the_promise_holds_on_etcd() {
    run("etcd", on_etcd::OnEtcd::start(Program::sound()), &on_etcd::ROUND, setting("CIDRD_ETCD_ROUNDS", 1))
        .await
        .unwrap();
}

/// A bug shows only if a fault strikes at the right moment, so each gets several runs.
async fn catches<S: Site>(bug: &'static str, start: fn(Program) -> S, faults: &[S::Fault], as_one_of: &[Breach]) {
    for _ in 0..20 {
        if run(bug, start(Program::with_bug(bug)), faults, 1)
            .await
            .is_err_and(|(breach, _)| as_one_of.contains(&breach))
        {
            return;
        }
    }
    panic!("{bug} was not caught");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root and a server with planted bugs; run tests/run"]
async fn planted_bugs_are_caught_on_sled() {
    use on_sled::Fault::{Kill, PowerCut};
    catches("SkippedSync", OnSled::start, &[PowerCut; 4], &[Breach::Lost, Breach::Fork]).await;
    catches("EarlyReply", OnSled::start, &[PowerCut; 4], &[Breach::Lost]).await;
    catches("WatchGap", OnSled::start, &[Kill; 4], &[Breach::WatchGap]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root and a server with planted bugs; run tests/run"]
async fn planted_bugs_are_caught_in_transactions_transfers_and_expiry() {
    use on_sled::Fault::{CrashInLargeTransaction, Kill};
    catches("SplitTransaction", OnSled::start, &[CrashInLargeTransaction], &[Breach::Partial]).await;
    catches("MissingUndo", OnSled::start, &[Kill], &[Breach::Unexplained]).await;
    catches("CopiedTransfer", OnSled::start, &[Kill], &[Breach::TwoOwners]).await;
    catches("StaleExpiry", OnSled::start, &[Kill], &[Breach::EarlyExpiry]).await;
}

#[cfg(feature = "etcd")]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, etcd and a server with planted bugs; run tests/run"]
async fn planted_bugs_are_caught_on_etcd() {
    use on_etcd::{
        Fault::{Depose, DeposeUnderReads},
        OnEtcd,
    };
    catches(
        "MissingFence",
        OnEtcd::start,
        &[Depose; 4],
        &[Breach::Lost, Breach::Fork, Breach::Stale, Breach::TwoOwners, Breach::Unexplained, Breach::Partial],
    )
    .await;
    catches("StaleRead", OnEtcd::start, &[DeposeUnderReads; 4], &[Breach::Stale]).await;
}
