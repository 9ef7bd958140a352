//! One schedule: random steps with a check after each, and then a time with no faults.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    mem,
    pin::pin,
    task::{Context, Poll, Waker},
};

use cidrd::{AdoptRequest, Allocation, ReleaseRequest};
use fastrand::Rng;
use futures::{FutureExt, future::LocalBoxFuture};

use crate::{
    agent::Agent,
    machine::{Machine, Mode, STABLE_OWNER},
    nodes::{decide::pass::Goal, model::node::Node},
    pods_controller,
    world::{NODES, Simulation, World, empty_ledger, node_owner, now},
};

const STEPS: usize = 600;
const MOST_TASKS: usize = 6;

struct Task<'a> {
    /// It gives true if its agent must sweep.
    work: LocalBoxFuture<'a, bool>,
    /// The agent and the Node, if it is a pass.
    pass: Option<(usize, &'static str)>,
    /// It gets no turn before this step.
    stalled_until: usize,
}

struct Schedule<'a> {
    seed: u64,
    simulation: &'a Simulation,
    agents: &'a [Agent],
    machines: &'a [Machine],
    tasks: Vec<Task<'a>>,
    /// Then there is one agent and no pod, and no call is late: the manual's restore sees to those.
    loses_the_store: bool,
}

pub fn run(seed: u64, counts: &mut BTreeMap<String, u64>) {
    let (loses_the_store, (nodes, pods, running)) = (seed.is_multiple_of(8), Default::default());
    let simulation = &Simulation {
        world: World { ledger: empty_ledger(0), nodes, pods, has_stateful_set: true, running }.into(),
        random: Rng::with_seed(seed).into(),
        has_faults: Cell::new(true),
        late_calls: RefCell::new((!loses_the_store).then(Vec::new)),
        counts: mem::take(counts).into(),
    };
    let (agents, machines) = ([Agent::new(), Agent::new()], NODES.map(Machine::new));
    let agents = &agents[..if loses_the_store { 1 } else { 2 }];
    let mut schedule = Schedule { seed, simulation, agents, machines: &machines, tasks: Vec::new(), loses_the_store };
    NODES[1..].iter().for_each(|name| schedule.delete_or_create(name));
    (0..agents.len()).for_each(|at| schedule.restart(at));
    let mut checked = None;
    for step in 0..STEPS {
        schedule.step(step);
        let world = simulation.world.borrow();
        let served = world.nodes.values().filter(|node| !node.blocks.is_empty()).count();
        let state = Some((world.ledger.log().revision().number(), world.running.last().map(|it| it.id), served));
        if mem::replace(&mut checked, state) != state {
            world.check(!loses_the_store);
        }
    }
    schedule.recover();
    *counts = simulation.counts.take();
}

fn poll<T>(work: std::pin::Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    work.poll(&mut Context::from_waker(Waker::noop()))
}

impl<'a> Schedule<'a> {
    /// Runs it to its end with no fault, and nothing in between.
    fn finish(&self, work: impl Future) {
        let (had_faults, mut work) = (self.simulation.has_faults.replace(false), pin!(work));
        while poll(work.as_mut()).is_pending() {}
        self.simulation.has_faults.set(had_faults);
    }

    fn spawn(&mut self, work: impl Future<Output = ()> + 'a) {
        self.tasks.push(Task { work: work.map(|()| false).boxed_local(), pass: None, stalled_until: 0 });
    }

    fn sweep(&mut self, at: usize) {
        self.tasks.retain(|task| task.pass.is_none_or(|(agent, _)| agent != at));
        self.finish(self.agents[at].sweep(self.simulation));
    }

    fn restart(&mut self, at: usize) {
        self.agents[at].restart(&self.simulation.world.borrow());
        self.sweep(at);
    }

    fn delete_or_create(&self, name: &'static str) {
        let (uid, mut world) = (self.simulation.new_id().to_string(), self.simulation.world.borrow_mut());
        world.running.retain(|sandbox| sandbox.node != name);
        if world.nodes.remove(name).is_none() {
            world.nodes.insert(name, Node { name: name.into(), uid, ..Node::default() });
        }
    }

    fn step(&mut self, step: usize) {
        let simulation = self.simulation;
        let (at, machine) = (simulation.below(self.agents.len()), &self.machines[simulation.below(NODES.len())]);
        let (agent, name, world) = (&self.agents[at], machine.node, &simulation.world);
        let (has_room, has_node) = (self.tasks.len() < MOST_TASKS, world.borrow().nodes.contains_key(name));
        let has_pods = has_room && !self.loses_the_store;
        match simulation.below(200) {
            0..3 => self.delete_or_create(name),
            3..9 if !has_node => self.delete_or_create(name),
            9 => self.restart(at),
            10 if self.loses_the_store => world.borrow_mut().ledger = empty_ledger(simulation.new_id()),
            10 => world.borrow_mut().has_stateful_set ^= true,
            11..13 => {
                machine.boot.update(|boot| boot + 1);
                world.borrow_mut().running.retain(|sandbox| sandbox.node != name);
            }
            // An operator records any block for a Node that has yet to join, or for someone else.
            13..16 if !has_node || simulation.below(4) == 0 => {
                let (owner, block) = (if has_node { "rival".into() } else { node_owner(name) }, simulation.below(4));
                let request = AdoptRequest::new(&owner, [format!("10.0.{block}.0/24").parse().unwrap()]);
                if world.borrow().held(&owner).is_none() {
                    world.borrow_mut().ledger.adopt(&now(), &request).unwrap();
                }
            }
            16..19 => {
                let mut late_calls = simulation.late_calls.borrow_mut();
                if let Some(calls) = late_calls.as_mut().filter(|calls| !calls.is_empty()) {
                    simulation.count("a late call");
                    calls.swap_remove(simulation.below(calls.len()))(&mut world.borrow_mut());
                }
            }
            19..27 => agent.backlog.borrow_mut().push_back(world.borrow().nodes.values().cloned().collect()),
            27..38 => agent
                .backlog
                .borrow_mut()
                .pop_front()
                .into_iter()
                .for_each(|it| agent.state.borrow_mut().nodes.replace_all(it)),
            38..42 if agent.is_of_epoch(&world.borrow()) => agent.fill_cache(&world.borrow()),
            42..62 if has_room && self.tasks.iter().all(|task| task.pass != Some((at, name))) => {
                let work = agent.pass(simulation, name, Goal::Reconcile).boxed_local();
                self.tasks.push(Task { work, pass: Some((at, name)), stalled_until: 0 });
            }
            62..74 if has_pods => {
                let mode = [Mode::ClusterWide, Mode::Stable, Mode::NodeBlock, Mode::OwnBlock][simulation.below(4)];
                self.spawn(machine.run_pod(simulation, mode));
            }
            74..80 if has_pods => {
                let attachment = machine.ended.borrow_mut().pop();
                attachment.into_iter().for_each(|it| self.spawn(machine.del(simulation, it)));
            }
            80..84 if has_pods => self.spawn(pods_controller::pass(simulation)),
            84..86 if has_pods => self.spawn(machine.free_earlier_boots(simulation)),
            _ if self.tasks.is_empty() => {}
            choice => {
                let at = simulation.below(self.tasks.len());
                let task = &mut self.tasks[at];
                if choice == 199 {
                    task.stalled_until = step + simulation.below(200);
                }
                if step >= task.stalled_until
                    && let Poll::Ready(must_sweep) = poll(task.work.as_mut())
                {
                    let pass = self.tasks.swap_remove(at).pass;
                    pass.filter(|_| must_sweep).into_iter().for_each(|(agent, _)| self.sweep(agent));
                }
            }
        }
    }

    /// Every pod ends, and the operator takes back the reservations. Then the record must come to match the Nodes.
    fn recover(&mut self) {
        let (simulation, world) = (self.simulation, &self.simulation.world);
        for task in mem::take(&mut self.tasks).into_iter().filter(|task| task.pass.is_none()) {
            self.finish(task.work);
        }
        simulation.late_calls.take().into_iter().flatten().for_each(|call| call(&mut world.borrow_mut()));
        world.borrow().check(!self.loses_the_store);
        let reservations =
            world.borrow().list("").into_iter().filter(|it| it.uid.is_none() && !it.owner.starts_with("cni"));
        reservations.for_each(|held| drop(world.borrow_mut().ledger.release(&now(), &ReleaseRequest::of(&held))));

        for _ in 0..4 {
            self.restart(0);
            // Two Nodes can be recorded with one block: by mistaken reservations, or in a new store by a patch that may
            // have landed. Both then wait with CIDRConflict, until the operator releases one.
            let waits = |held: &Allocation| {
                world.borrow().nodes.values().any(|node| node_owner(&node.name) == held.owner && node.blocks.is_empty())
            };
            let in_conflict = world.borrow().list("node/").into_iter().find(|it| it.blocks[0].conflict && waits(it));
            if let Some(held) = in_conflict {
                simulation.count("a conflict that the operator ended");
                world.borrow_mut().ledger.release(&now(), &ReleaseRequest::of(&held));
                self.restart(0);
            }
            NODES.iter().for_each(|name| self.finish(self.agents[0].pass(simulation, name, Goal::Reconcile)));
            self.finish(pods_controller::pass(simulation));
        }
        let world = world.borrow();
        world.check(true);
        let may_stay = |owner: &str| match Vec::from_iter(owner.split('/'))[..] {
            ["cni-block", _, node, ..] => world.nodes.contains_key(node),
            _ => owner == STABLE_OWNER && world.has_stateful_set,
        };
        let held = world.list("").into_iter().filter(|held| !may_stay(&held.owner));
        let held = held.map(|it| (it.owner.clone(), it.uid.clone(), Vec::from_iter(it.cidrs())));
        let on_nodes = world.nodes.values().map(|it| (node_owner(&it.name), Some(it.uid.clone()), it.blocks.clone()));
        assert_eq!(Vec::from_iter(held), Vec::from_iter(on_nodes), "the record does not match the Nodes");
    }
}

impl Drop for Schedule<'_> {
    fn drop(&mut self) {
        if let Some(world) = self.simulation.world.try_borrow().ok().filter(|_| std::thread::panicking()) {
            for event in world.ledger.log().events() {
                event.allocation.iter().for_each(|it| {
                    eprintln!("{} {} {:?}", event.kind, it.subject().owner, it.subject().blocks[0].cidr)
                });
            }
        }
        if std::thread::panicking() {
            eprintln!("to replay it: CIDRD_SIMULATION_SEEDS={} cargo test --test simulation", self.seed);
        }
    }
}
