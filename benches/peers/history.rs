//! A long history.

use std::time::{Instant, SystemTime};

use cidrd::{AllocateRequest, Allocation, Outcome, ReleaseRequest};

use crate::{
    RUNS,
    calls::{fresh, mebibytes, owner},
    report::{Report, Target, median},
    scale::disk_mebibytes,
    support::Server,
};

/// Pods that come, and then go, in one transaction each.
const PODS: u64 = 2500;

struct Past {
    server: Server,
    /// Some of what was held, each with a time at which it was.
    samples: Vec<(Allocation, SystemTime)>,
}

impl Past {
    async fn new() -> Self {
        let server = Server::start("--history-max-events 20000000 --history-max-mib 16384").await;
        server.ctl("pool create pods 10.0.0.0/12 --kind addresses").ok();
        Self { server, samples: Vec::new() }
    }

    async fn add_events(&mut self, events: u64) {
        let client = self.server.client();
        for _ in 0..events / (2 * PODS) {
            let owners: Vec<_> = fresh(PODS).map(owner).collect();
            let granted = client.transact(owners.iter().map(|owner| AllocateRequest::new(owner).pool("pods"))).await;
            for outcome in granted.unwrap().into_iter().step_by(100) {
                let Outcome::Allocate(allocation) = outcome else { panic!("{outcome:?}") };
                self.samples.push((allocation, SystemTime::now()));
            }
            client.transact(owners.iter().map(ReleaseRequest::new)).await.unwrap();
        }
    }

    /// The median, in milliseconds.
    async fn whois(&self, random: &mut fastrand::Rng) -> f64 {
        let (client, mut times) = (self.server.client(), Vec::new());
        for _ in 0..200 {
            let ((held, time), started) = (random.choice(&self.samples).unwrap(), Instant::now());
            let found = client.lookup("default", held.blocks[0].cidr, Some(*time)).await.unwrap();
            times.push(started.elapsed().as_secs_f64() * 1e3);
            assert_eq!(found.items, std::slice::from_ref(held));
        }
        median(times)
    }

    /// The memory while it runs, the seconds that a restart takes, and the disk.
    async fn sizes(&mut self) -> [f64; 3] {
        let memory = mebibytes(&self.server.process, "VmRSS");
        self.server.process.terminate().await;
        let started = Instant::now();
        self.server.restart().await;
        [memory, started.elapsed().as_secs_f64(), disk_mebibytes(&self.server)]
    }
}

pub async fn ten_million(report: &mut Report) {
    let (mut short, mut long, mut random) = (Past::new().await, Past::new().await, fastrand::Rng::with_seed(1));
    short.add_events(10_000).await;
    long.add_events(1_000_000).await;
    let at_a_million = long.sizes().await;
    long.add_events(9_000_000).await;
    let at_ten_million = long.sizes().await;

    let mut runs = Vec::new();
    for _ in 0..RUNS {
        runs.push((long.whois(&mut random).await, short.whois(&mut random).await));
    }
    report.add("Ten million events, whois --at, ms", "ten thousand", Target::AtMost(2.0), runs);
    for (at, figure) in ["memory, MiB", "start-up, s", "disk, MiB"].into_iter().enumerate() {
        report.add(
            &format!("Ten million events, {figure}"),
            "a million",
            Target::None,
            [(at_ten_million[at], at_a_million[at])],
        );
    }
}
