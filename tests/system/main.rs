//! The system harness: servers, agents and hosts run together while faults strike them, and an oracle watches what Nodes,
//! pods and claims are given. No two live things may use one address, and in the end nothing may be held that is unused.
//!
//! - `system` has the programs: `servers`, and a `site` for each cluster with its `host`s and their `runtime`.
//! - `load` and `operator` use them, and `faults` breaks them.
//! - `oracle` judges, and `run` puts it all together.
//! - `kubelets` is apart: it watches the chart on real kubelets.
//!
//! `tests/faults`, `tests/upgrade` and `tests/soak` start the runs that take too long for `tests/run`.

mod faults;
mod host;
mod kubelets;
mod link;
mod load;
mod operator;
mod oracle;
mod program;
mod run;
mod runtime;
mod servers;
mod setup;
mod site;
#[allow(dead_code, unused_imports, unfulfilled_lint_expectations)]
#[path = "../it/support/mod.rs"]
mod support;
mod system;

use crate::{
    faults::{Fault, Harm, OfAgent, OfHost, OfOperator, OfServer},
    oracle::Breach,
    run::{Deck, run},
    setup::{Setup, Store},
    support::setting,
};

const HARMS: [Harm; 5] = [Harm::Kill, Harm::Stop, Harm::Pause, Harm::CutOff, Harm::ExpiredToken];

fn deck<F>(kind: fn(F) -> Fault, faults: impl IntoIterator<Item = F>, pause: u64) -> Deck {
    Deck { faults: faults.into_iter().map(kind).collect(), pause }
}

/// A short run must get through the operator's faults, and a long one must not be mostly restores.
fn decks(store: Store, count: u64) -> Vec<Deck> {
    let of_server = {
        use OfServer::*;
        let any = [Program(Harm::Kill), Program(Harm::Stop), Program(Harm::Pause), KillInRecovery];
        match store {
            Store::Sled => [&any[..], &[PowerCutInRecovery, FullDisk], &[PowerCut; 14]].concat(),
            Store::Etcd => {
                [&any[..], &[Program(Harm::CutOff), Depose, KillMember, PauseMember, LoseQuorum, Compact]].concat()
            }
        }
    };
    let of_agent = {
        use OfAgent::*;
        [&HARMS.map(Program)[..], &[CutOffFromApiServer, StaleWatch, StaleWatch, PauseApiServer]].concat()
    };
    let of_host = {
        use OfHost::*;
        let of_calls = [CutOff, KillPlugin, KillPlugin, PausePlugin, LateDel, LostDel, RepeatedDel];
        let of_machine = [Reboot, WipedDataDir, ClonedDataDir, NodeDeleted, NodeRecreated];
        [&HARMS.map(Daemon)[..], &of_calls, &of_machine, &[PowerCut; 6]].concat()
    };
    let of_operator = {
        use OfOperator::*;
        [
            PlanChange,
            PlanChange,
            PlanChange,
            MistakenReservation,
            Trespass,
            ClockJump,
            CrashInLargeTransaction,
            Restore,
            Restore,
            LostStore,
        ]
    };
    vec![
        deck(Fault::Server, of_server, if store == Store::Sled { 100 } else { 2000 }),
        deck(Fault::Agent, of_agent.clone(), 400),
        deck(Fault::Agent, of_agent, 400),
        deck(Fault::Host, of_host.clone(), 200),
        deck(Fault::Host, of_host.clone(), 200),
        deck(Fault::Host, of_host, 200),
        deck(Fault::Operator, of_operator, if count < 1000 { 500 } else { 6000 }),
    ]
}

async fn holds_on(name: &str, store: Store) {
    let count = setting("CIDRD_SYSTEM_FAULTS", 100);
    run(Setup::new(name, store), async |run, random| run.strike(&decks(store, count), count, random).await)
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, kube-apiserver and libfaketime; run tests/run"]
async fn the_promise_holds_on_sled() {
    holds_on("sled", Store::Sled).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, kube-apiserver, etcd and libfaketime; run tests/run"]
async fn the_promise_holds_on_etcd() {
    holds_on("etcd", Store::Etcd).await;
}

/// Each bug is a patch in tests/planted, and gets only the fault that it needs.
async fn catches(bugs: &[(&'static str, Fault)]) {
    for &(bug, fault) in bugs {
        let mut setup = Setup::new(bug, Store::Sled);
        setup.programs = std::env::var("CIDRD_PLANTED_PROGRAMS").expect("tests/run builds programs with planted bugs");
        (setup.bug, setup.clusters) = (bug, &["east"]);
        let decks = [Deck { faults: vec![fault], pause: 1000 }];
        let verdict = run(setup, async |run, random| run.strike(&decks, 200, random).await).await;
        assert!(matches!(verdict, Err((Breach::UsedTwice | Breach::Lost, _))), "{bug} was not caught: {verdict:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, kube-apiserver and programs with planted bugs; run tests/run"]
async fn planted_bugs_are_caught_in_restores() {
    let [restore, lost_store] = [OfOperator::Restore, OfOperator::LostStore].map(Fault::Operator);
    catches(&[
        ("UnmarkedPartialBackup", restore),
        ("IdleBlockNotAdopted", lost_store),
        ("OldResultsSkipped", lost_store),
        ("MaskColumnIgnored", lost_store),
        ("AdoptFreesHeld", lost_store),
    ])
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, kube-apiserver and programs with planted bugs; run tests/run"]
async fn planted_bugs_are_caught_on_nodes_and_hosts() {
    catches(&[
        ("ConflictWrittenToNode", Fault::Operator(OfOperator::MistakenReservation)),
        ("PoolOverOthersBlock", Fault::Operator(OfOperator::Trespass)),
        ("GatewayGivenToPod", Fault::Host(OfHost::RepeatedDel)),
        ("LeasesNotRebuilt", Fault::Host(OfHost::WipedDataDir)),
        ("EarlierNodesBlock", Fault::Host(OfHost::NodeRecreated)),
    ])
    .await;
}

/// `tests/run` skips these.
mod by_hand {
    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs an earlier release; run tests/upgrade"]
    async fn an_upgrade_under_load_keeps_the_promise() {
        for (name, store) in [("upgrade-sled", Store::Sled), ("upgrade-etcd", Store::Etcd)] {
            let mut setup = Setup::new(name, store);
            (setup.programs, setup.is_upgrade) = (std::env::var("CIDRD_RELEASE").unwrap() + "/programs", true);
            run(setup, async |run, _| run.upgrade().await).await.unwrap();
        }
    }

    #[test]
    #[ignore = "needs an earlier release, kubelets and the image; run tests/upgrade"]
    fn an_upgrade_of_the_chart_disturbs_no_pod() {
        kubelets::upgrade(&std::env::var("CIDRD_RELEASE").unwrap());
    }

    #[test]
    #[ignore = "needs kubelets and the image; run tests/soak"]
    fn on_real_kubelets_the_record_matches_the_interfaces_and_nothing_grows() {
        kubelets::soak(std::time::Duration::from_mins(setting("CIDRD_SOAK_MINUTES", 60)));
    }
}
