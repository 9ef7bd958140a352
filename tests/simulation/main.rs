//! The decisions of the agent and the plugin against the real ledger, on one thread, in an order that a seed fixes.
//!
//! Nodes and pods come and go, hosts reboot, agents restart, watches lag, and any call can fail, be lost, or arrive late.
//! `CIDRD_SIMULATION_SEEDS=FIRST-LAST` chooses the schedules.

mod agent;
mod machine;
mod pods_controller;
mod schedule;
mod world;

// The programs' own files, under the names that they know each other by.
#[allow(unused)]
#[path = "../../server/ledger/mod.rs"]
mod ledger;
#[allow(unused)]
#[path = "../../client/agent"]
mod programs {
    pub mod host {
        pub mod annotation;
    }
    pub mod kube {
        pub mod cidrs;
    }
    pub mod nodes {
        pub mod decide;
        pub mod model;
    }
    pub mod pods {
        pub mod decide;
        pub mod latest;
        pub mod view;
    }
    #[path = "../cni/decide.rs"]
    pub mod plugin;
}

use std::collections::BTreeMap;

use self::programs::{host, kube, nodes};

/// A run that lacks any of these proves little.
const MUST_HAPPEN: [&str; 14] = [
    "SetPodCidrs",
    "Release",
    "AdoptInUse",
    "Conflict",
    "EpochChanged",
    "a pod with an address of its own",
    "a pod with a stable address",
    "a pod in its Node's block",
    "a pod in its host's block",
    "a wait for a stable address",
    "a wait for an earlier Node's block",
    "a release for an earlier boot",
    "a release by the pods controller",
    "a late call",
];

fn main() {
    let seeds = std::env::var("CIDRD_SIMULATION_SEEDS").unwrap_or("1-400".into());
    let (first, last) = seeds.split_once('-').unwrap_or((&seeds, &seeds));
    let (seeds, mut counts) = (first.parse::<u64>().unwrap()..=last.parse().unwrap(), BTreeMap::new());
    for seed in seeds.clone() {
        schedule::run(seed, &mut counts);
    }
    println!("simulation: no violation with the seeds {seeds:?}: {counts:#?}");
    if seeds.count() >= 400 {
        assert_eq!(MUST_HAPPEN.iter().find(|&&what| !counts.contains_key(what)), None, "this never happened");
        let [mut once, mut again] = [BTreeMap::new(), BTreeMap::new()];
        [&mut once, &mut again].into_iter().for_each(|counts| schedule::run(1, counts));
        assert_eq!(once, again, "a seed does not replay");
    }
}
