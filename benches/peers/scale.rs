//! Large stores, and old ones.

use std::{
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use cidrd::proto;
use tokio::task::JoinSet;

use crate::{
    RUNS,
    calls::{CALLERS, Pods, assert_sound, cpu_seconds, first_release, fresh, mebibytes, time},
    report::{Report, Target},
    support::{Server, run, words},
};

async fn filled(owners: u64) -> (Server, u64) {
    fill(Server::start("").await, owners).await
}

async fn fill(server: Server, owners: u64) -> (Server, u64) {
    server.ctl("pool create pods 10.0.0.0/8 --kind addresses").ok();
    let numbers = fresh(owners);
    Pods(server.raw()).allocate(8 * CALLERS, numbers.clone()).await;
    (server, numbers.start)
}

pub fn disk_mebibytes(server: &Server) -> f64 {
    run(words("du", "-sk").arg(&server.data_dir), "").ok().split('\t').next().unwrap().parse::<f64>().unwrap() / 1024.0
}

const FIGURES: [(&str, Target); 6] = [
    ("start-up, s", Target::AtMost(12.0)),
    ("memory, MiB", Target::AtMost(12.0)),
    ("disk, MiB", Target::None),
    ("Allocate, µs", Target::AtMost(1.5)),
    ("Lookup, µs", Target::AtMost(1.5)),
    ("a page of 500, µs", Target::AtMost(1.5)),
];

/// The seconds until it serves, its CPU seconds by then, and its MiB.
async fn restart(server: &mut Server) -> [f64; 3] {
    server.process.terminate().await;
    let started = Instant::now();
    server.respawn();
    while !server.process.log().contains("serving") {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    [started.elapsed().as_secs_f64(), cpu_seconds(&server.process), mebibytes(&server.process, "VmRSS")]
}

async fn figures(server: &mut Server, owners: u64) -> [f64; 6] {
    let ([start_up, _, memory], pods) = (restart(server).await, Pods(server.raw()));
    let numbers = fresh(10_000);
    let allocate = pods.allocate(CALLERS, numbers.clone()).await;
    pods.release(numbers).await;
    let client = pods.0.clone();
    let lookup = time(CALLERS, 0..10_000, move |number| {
        let (mut client, address) =
            (client.clone(), Ipv4Addr::from_bits(0x0a00_0001 + (number * 7919 % owners) as u32));
        async move {
            let found =
                client.lookup(proto::LookupRequest { address: address.to_string(), ..Default::default() }).await;
            assert_eq!(found.unwrap().get_ref().allocations.len(), 1);
        }
    });
    let lookup = lookup.await;
    let (mut client, mut request, started) = (pods.0, proto::ListAllocationsRequest::default(), Instant::now());
    for _ in 0..150 {
        request.page_token = client.list_allocations(request.clone()).await.unwrap().into_inner().next_page_token;
    }
    let page = started.elapsed().as_secs_f64() / 150.0;
    [start_up, memory, disk_mebibytes(server), 1e6 / allocate.rate(), 1e6 / lookup.rate(), 1e6 * page]
}

pub async fn million(report: &mut Report) {
    let ((mut large, _), (mut small, _)) = (filled(1_000_000).await, filled(100_000).await);
    beside_the_first_release(report, &mut large).await;
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        runs.push((figures(&mut large, 1_000_000).await, figures(&mut small, 100_000).await));
    }
    for (at, (figure, target)) in FIGURES.into_iter().enumerate() {
        report.add(
            &format!("A million allocations, {figure}"),
            "100,000",
            target,
            runs.iter().map(|(a, b)| (a[at], b[at])),
        );
    }
    during_export(report, &large).await;
    assert_sound(&large, 1_000_000).await;
    assert_sound(&small, 100_000).await;
}

async fn beside_the_first_release(report: &mut Report, server: &mut Server) {
    let ((mut first, _), mut runs) = (fill(first_release("").await, 1_000_000).await, Vec::new());
    for _ in 0..RUNS {
        runs.push((restart(server).await, restart(&mut first).await));
    }
    for (at, figure) in ["start-up, s", "start-up, CPU s"].into_iter().enumerate() {
        let pairs = runs.iter().map(|(ours, theirs)| (ours[at], theirs[at]));
        report.add(&format!("A million allocations, {figure}"), "the first release", Target::AtMost(0.5), pairs);
    }
    let memory = runs.iter().map(|(ours, _)| (ours[2], 300.0));
    report.add("A million allocations, memory, MiB", "the limit", Target::AtMost(1.0), memory);
}

async fn during_export(report: &mut Report, server: &Server) {
    const COUNT: u64 = 1500;
    const WATCHERS: u64 = 100;
    let (pods, mut runs) = (Pods(server.raw()), Vec::new());
    for _ in 0..RUNS {
        let (numbers, mut readers, heard) = (fresh(2 * COUNT), JoinSet::new(), Arc::new(AtomicU64::new(0)));
        let alone = pods.allocate(4, numbers.start..numbers.start + COUNT).await;
        for _ in 0..WATCHERS {
            let (mut changes, heard) =
                (server.raw().watch(proto::WatchRequest::default()).await.unwrap().into_inner(), heard.clone());
            readers.spawn(async move {
                while let Some(message) = changes.message().await.unwrap() {
                    heard.fetch_add(message.events.len() as u64, Ordering::Relaxed);
                }
            });
        }
        let mut client = server.raw();
        readers.spawn(async move {
            loop {
                let mut backup = client.export(proto::ExportRequest::default()).await.unwrap().into_inner();
                while backup.message().await.unwrap().is_some() {}
            }
        });
        runs.push((pods.allocate(4, numbers.start + COUNT..numbers.end).await, alone));
        crate::support::becomes(WATCHERS * COUNT, async || heard.load(Ordering::Relaxed)).await;
        assert!(readers.try_join_next().is_none(), "a reader failed");
        drop(readers);
        pods.release(numbers).await;
    }
    for (name, share) in [("p99", 0.99), ("slowest", 1.0)] {
        let latencies = runs.iter().map(|(a, b)| (a.latency(share), b.latency(share)));
        report.add(
            &format!("Allocate during an Export with 100 watchers, {name} ms"),
            "neither",
            Target::None,
            latencies,
        );
    }
}

pub async fn churn(report: &mut Report) {
    const LIVE: u64 = 10_000;
    const STEPS: usize = 100;
    let (server, first) = filled(LIVE).await;
    let (pods, mut sizes) = (Pods(server.raw()), Vec::new());
    assert_eq!(fresh(0).start, first + LIVE);
    for _ in 0..STEPS {
        let pods = pods.clone();
        let replace = move |number| {
            let pods = pods.clone();
            async move { tokio::join!(pods.clone().grant(number), pods.free(number - LIVE)) }
        };
        time(4 * CALLERS, fresh(LIVE), replace).await;
        sizes.push([disk_mebibytes(&server), mebibytes(&server.process, "VmRSS")]);
    }
    assert_sound(&server, LIVE).await;
    for (at, figure) in ["disk", "memory"].into_iter().enumerate() {
        let samples = (STEPS - RUNS..STEPS).map(|step| (sizes[step][at], sizes[step - STEPS / 2][at]));
        report.add(&format!("A million grants and releases, {figure}, MiB"), "half way", Target::AtMost(1.2), samples);
    }
}
