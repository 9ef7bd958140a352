//! One run: the load, the faults and the checks, side by side until the first breach.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures::future::join_all;
use tokio::time::sleep;

use crate::{
    faults::Fault,
    load,
    oracle::Breach,
    setup::{Setup, current_programs},
    system::{System, millis},
};

/// The faults stop after this many, for the record to settle.
const FAULTS_BETWEEN_PAUSES: u64 = 500;

pub type Verdict = Result<(), (Breach, String)>;

/// Faults that strike one after another, in an order that changes. Those of different decks strike at once.
pub struct Deck {
    pub faults: Vec<Fault>,
    /// The longest pause before each, in milliseconds.
    pub pause: u64,
}

pub struct Run<'a> {
    system: &'a System,
    actors: usize,
    struck: RefCell<BTreeMap<String, u64>>,
    longest_settling: Cell<Duration>,
}

pub async fn run(setup: Setup, script: impl AsyncFnOnce(&Run, Rng)) -> Verdict {
    let (started, mut random) = (Instant::now(), Rng::with_seed(setup.seed));
    let system = &System::start(setup).await;
    let (oracle, name, logs) = (&system.oracle, &system.setup.name, system.setup.logs());
    let actors = load::actors(system, &mut random);
    let (struck, longest_settling) = Default::default();
    let run = Run { system, actors: actors.len(), struck, longest_settling };

    let work = async {
        system.make_plan().await;
        system.back_up().await;
        for site in &system.sites {
            site.agents.iter().for_each(|agent| site.start_agent(agent));
            for host in &site.hosts {
                host.node.replace(site.create_node(oracle, &host.name, host.has_daemon).await);
                system.switch_on(host, &mut random).await;
            }
        }
        let operator = async {
            loop {
                system.release_by_hand(&system.audit().await.unwrap_or_default()).await;
                sleep(Duration::from_millis(700)).await;
            }
        };
        tokio::select! {
            () = script(&run, random.fork()) => {}
            _ = futures::future::join3(join_all(actors), join_all(system.hosts().map(|host| host.tidy())), operator) => {}
        }
    };
    let first_breach = async {
        while oracle.breach.borrow().is_none() {
            system.casualty().into_iter().for_each(|casualty| oracle.report(Breach::Failure, casualty));
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        () = work => {}
        () = first_breach => {}
    }
    for log in fs::read_dir(&logs).unwrap().map(|entry| entry.unwrap().path()) {
        if String::from_utf8_lossy(&fs::read(&log).unwrap()).contains("panicked at") {
            oracle.report(Breach::Failure, format!("{} has a panic", log.display()));
        }
    }

    let verdict = oracle.breach.take().map_or(Ok(()), Err);
    println!("{name}: {} faults in {:.0?}: {verdict:?}", run.count(), started.elapsed());
    println!("{name}: faults {:?}", run.struck.borrow());
    println!("{name}: uses {:?}", oracle.counts.borrow());
    println!("{name}: released by hand {:?}", system.operator.releases.borrow());
    println!(
        "{name}: settled within {:.0?}; the history and the logs are in {}",
        run.longest_settling.get(),
        logs.display()
    );
    verdict
}

impl Run<'_> {
    fn count(&self) -> u64 {
        self.struck.borrow().values().sum()
    }

    /// How many addresses the server has granted to things that came to use them.
    fn grants(&self) -> u64 {
        let counts = self.system.oracle.counts.borrow();
        ["cni", "cni-stable", "claim", "capi", "kept", "brief"].iter().filter_map(|kind| counts.get(*kind)).sum()
    }

    pub async fn settle(&self) {
        let took = self.system.settle(self.actors).await;
        self.longest_settling.update(|longest| longest.max(took));
    }

    /// Strikes until there were this many faults, and each of every deck at least once.
    pub async fn strike(&self, decks: &[Deck], count: u64, mut random: Rng) {
        let mut hands = Vec::from_iter(decks.iter().map(|deck| (deck, random.fork(), Vec::new())));
        while self.count() < count {
            let goal = count.min(self.count() + FAULTS_BETWEEN_PAUSES);
            let has_struck = |fault: &Fault| self.struck.borrow().contains_key(&format!("{fault:?}"));
            let is_done = || self.count() >= goal && decks.iter().flat_map(|deck| &deck.faults).all(has_struck);
            join_all(hands.iter_mut().map(|(deck, random, hand)| self.play(deck, hand, random, is_done))).await;
            self.settle().await;
        }
        if decks.len() > 1 {
            let counts = self.system.oracle.counts.borrow();
            assert_eq!(counts.len(), 9, "the load left something out: {counts:?}");
        }
    }

    async fn play(&self, deck: &Deck, hand: &mut Vec<Fault>, random: &mut Rng, is_done: impl Fn() -> bool) {
        while !is_done() {
            if hand.is_empty() {
                hand.clone_from(&deck.faults);
                random.shuffle(hand);
            }
            let fault = hand.pop().unwrap();
            // A server must get work done between two faults. In a restore it can grant nothing.
            let (before, since) = (self.grants(), Instant::now());
            let has_worked =
                || self.grants() > before || (self.system.is_restoring() && since.elapsed().as_secs() >= 5);
            if matches!(fault, Fault::Server(_)) {
                self.system.wait_for("a grant", async || has_worked()).await;
            }
            sleep(millis(random, 0..deck.pause)).await;
            while self.system.restore_needs_calm() {
                sleep(Duration::from_millis(100)).await;
            }
            if self.system.inject(fault, random).await {
                *self.struck.borrow_mut().entry(format!("{fault:?}")).or_default() += 1;
            }
        }
    }

    /// Replaces the servers, the agents and the hosts' plugin, one at a time, with work in between.
    pub async fn upgrade(&self) {
        let system = self.system;
        let work = async || {
            let enough = self.grants() + 30;
            system.wait_for("grants", async || self.grants() >= enough).await;
        };
        work().await;
        self.settle().await;
        for server in &system.servers.all {
            work().await;
            // An old replica exits if it is elected after a new one has upgraded the store.
            system.servers.all.iter().for_each(|it| it.program.may_end.set(*it.release.borrow() != current_programs()));
            server.program.stop().await;
            server.release.replace(current_programs());
            system.servers.start_server(server);
        }
        for (site, agent) in system.sites.iter().flat_map(|site| site.agents.iter().map(move |agent| (site, agent))) {
            work().await;
            agent.program.stop().await;
            agent.release.replace(current_programs());
            site.start_agent(agent);
        }
        for host in system.hosts() {
            work().await;
            host.release.replace(current_programs());
        }
        work().await;
        self.settle().await;
    }
}
