//! Seeded runs in which Nodes come and go, watches lag, and calls are lost, delayed and interleaved.

use std::collections::{BTreeMap, VecDeque};

use cidrd::Labels;
use fastrand::Rng;

use super::world::{BLOCKS, CLUSTER_ID, World, block};
use crate::nodes::{
    decide::{
        action::{Action, CallError, Reply},
        pass::{Goal, Pass},
        problem::Problem,
        reconcile::{Decision, decide_and_claim},
        sweep,
    },
    model::{node::Node, settings::Settings, state::State},
};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const SEEDS: u64 = 150;
const STEPS: usize = 1200;

#[derive(Clone, Copy)]
struct Scenario {
    agents: usize,
    /// A call that has failed may take effect at any later time.
    has_late_calls: bool,
    loses_the_store: bool,
}

struct Agent {
    state: State,
    /// The lists of Nodes that its watch has yet to deliver.
    backlog: VecDeque<Vec<Node>>,
    running: BTreeMap<String, Running>,
}

struct Running {
    pass: Pass,
    /// The world's revision when the pass began.
    began: u64,
    action: Action,
    /// Set once the call has been made.
    result: Option<Result<Reply, CallError>>,
}

struct Run {
    scenario: Scenario,
    random: Rng,
    world: World,
    agents: Vec<Agent>,
    late_calls: Vec<Action>,
    /// How often each kind of action or problem came up.
    seen: BTreeMap<String, usize>,
}

fn owner(name: &str) -> String {
    format!("node/kubernetes/{name}")
}

impl Run {
    fn step(&mut self) {
        let (at, name) = (self.random.usize(..self.agents.len()), NAMES[self.random.usize(..NAMES.len())]);
        match self.random.u8(..100) {
            0..5 if self.world.nodes.remove(name).is_none() => {
                let node = Node { name: name.into(), uid: self.random.u64(..).to_string(), ..Node::default() };
                self.world.nodes.insert(name.into(), node);
            }
            5 => self.world.put("rival", &[block(self.random.u8(..BLOCKS))], None, Labels::default()),
            6 if !self.world.nodes.contains_key(name) && self.world.get(&owner(name)).is_none() => {
                self.world.put(&owner(name), &[block(self.random.u8(..BLOCKS))], None, Labels::default());
            }
            7 if self.scenario.loses_the_store && self.random.bool() => self.world.lose_store(),
            8..10 if !self.late_calls.is_empty() => {
                let action = self.late_calls.swap_remove(self.random.usize(..self.late_calls.len()));
                self.world.call(&action).ok();
            }
            10..15 => self.agents[at].backlog.push_back(self.world.nodes.values().cloned().collect()),
            15..22 => {
                let Agent { state, backlog, .. } = &mut self.agents[at];
                backlog.pop_front().into_iter().for_each(|nodes| state.nodes.replace_all(nodes));
            }
            22..27 if self.agents[at].state.cache.epoch == self.world.epoch.to_string() => {
                self.world.fill_cache(&mut self.agents[at].state);
            }
            27.. => {
                let is_faulty = self.random.u8(..8) == 0;
                self.work(at, name, Goal::Reconcile, is_faulty);
            }
            _ => {}
        }
    }

    /// Starts a pass, makes its call, or delivers the reply.
    fn work(&mut self, at: usize, name: &str, goal: Goal, is_faulty: bool) {
        let agent = &mut self.agents[at];
        let (pass, began) = match agent.running.remove(name) {
            None => (Pass::new(&mut agent.state, name.into(), goal), self.world.revision),
            Some(Running { mut pass, began, action, result: Some(result) }) => {
                pass.learn(&mut agent.state, action, result);
                (pass, began)
            }
            Some(mut running) => {
                running.result = Some(match (is_faulty, self.random.bool()) {
                    (false, _) => self.world.call(&running.action),
                    (true, true) => self.world.call(&running.action).and(Err(CallError::default())),
                    (true, false) => {
                        self.late_calls.extend(self.scenario.has_late_calls.then(|| running.action.clone()));
                        Err(CallError::default())
                    }
                });
                agent.running.insert(name.into(), running);
                return;
            }
        };
        match decide_and_claim(&mut agent.state, &pass) {
            Decision::Call(action) => {
                if let Action::SetPodCidrs { grant, .. } = &*action {
                    let mut others = grant.cidrs().flat_map(|block| self.world.others_on(block, &grant.owner));
                    let earlier = others.find(|other| other.revision.number() <= began);
                    assert_eq!(earlier, None, "{name} is to get a block that was taken before its pass began");
                }
                count(&mut self.seen, &action);
                agent.running.insert(name.into(), Running { pass, began, action: *action, result: None });
            }
            Decision::Finish(outcome) => {
                outcome.problem.iter().for_each(|problem| count(&mut self.seen, problem));
                if outcome.problem == Some(Problem::EpochChanged) {
                    self.sweep(at);
                }
            }
        }
    }

    fn finish_pass(&mut self, at: usize, name: &str, goal: Goal) {
        self.work(at, name, goal, false);
        while self.agents[at].running.contains_key(name) {
            self.work(at, name, goal, false);
        }
    }

    fn sweep(&mut self, at: usize) {
        self.agents[at].running.clear();
        self.world.fill_cache(&mut self.agents[at].state);
        for name in sweep::unrecorded(&self.agents[at].state) {
            self.finish_pass(at, &name, Goal::Adopt);
        }
    }

    fn check_safety(&self) {
        for node in self.world.nodes.values().filter(|node| !node.blocks.is_empty()) {
            let twin = self.world.nodes.values().find(|other| other.name != node.name && other.blocks == node.blocks);
            assert_eq!(twin, None, "{node:?} shares its block");
            if !self.scenario.loses_the_store {
                let held = self.world.get(&owner(&node.name)).map(|held| Vec::from_iter(held.cidrs()));
                assert_eq!(held.as_ref(), Some(&node.blocks), "the server does not hold the block of {node:?}");
            }
        }
    }

    /// The faults stop, and the operator removes what is not the agent's. Then the server must match the Nodes.
    fn check_recovery(&mut self) {
        for held in self.world.all().iter().filter(|held| held.uid.is_none()) {
            self.world.remove(&held.owner);
        }
        self.agents[0].backlog.clear();
        for _ in 0..4 {
            self.agents[0].state.nodes.replace_all(self.world.nodes.values().cloned().collect());
            self.sweep(0);
            NAMES.iter().for_each(|name| self.finish_pass(0, name, Goal::Reconcile));
            self.check_safety();
        }
        let on_nodes = self.world.nodes.values().map(|it| (owner(&it.name), Some(it.uid.clone()), it.blocks.clone()));
        let held = self.world.all().into_iter().map(|it| (it.owner.clone(), it.uid.clone(), it.cidrs().collect()));
        assert_eq!(Vec::from_iter(held), Vec::from_iter(on_nodes));
    }
}

fn count(seen: &mut BTreeMap<String, usize>, what: &impl std::fmt::Debug) {
    let kind = format!("{what:?}").split(['(', ' ']).next().unwrap().to_owned();
    *seen.entry(kind).or_default() += 1;
}

/// `expected` lists the kinds of action and problem that the runs must reach, so that they cannot pass by doing little.
fn simulate(scenario: Scenario, expected: &[&str]) {
    let (settings, mut seen) = (Settings::parse("--cluster-cidr 10.0.0.0/16"), BTreeMap::new());
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let agent = |_| Agent {
            state: State::new(settings.clone(), CLUSTER_ID.into()),
            backlog: VecDeque::new(),
            running: BTreeMap::new(),
        };
        let (random, agents) = (Rng::with_seed(seed), (0..scenario.agents).map(agent).collect());
        let mut run = Run { scenario, random, world: World::default(), agents, late_calls: Vec::new(), seen };
        (0..scenario.agents).for_each(|at| run.sweep(at));
        for _ in 0..STEPS {
            run.step();
            run.check_safety();
        }
        run.check_recovery();
        seen = run.seen;
    }
    for kind in expected {
        assert!(seen.get(*kind).is_some_and(|&count| count >= 50), "too few of {kind} in {seen:?}");
    }
}

#[test]
fn with_two_agents_and_late_calls_no_block_is_shared_or_freed_while_in_use() {
    let scenario = Scenario { agents: 2, has_late_calls: true, loses_the_store: false };
    simulate(scenario, &["SetPodCidrs", "Release", "AdoptInUse", "Conflict", "CallFailed", "Outdated"]);
}

#[test]
fn no_block_is_shared_when_the_store_is_lost_at_any_moment() {
    let scenario = Scenario { agents: 1, has_late_calls: false, loses_the_store: true };
    simulate(scenario, &["SetPodCidrs", "Release", "AdoptInUse", "EpochChanged"]);
}
