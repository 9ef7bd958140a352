//! Allocate on sled.

use cidrd::proto::Family;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{
    RUNS,
    calls::{CALLERS, Pods, assert_sound, first_release, fresh, time},
    report::{Report, Target},
    support::Server,
};

pub async fn allocate(report: &mut Report) {
    const POOL: &str = "--pool pods=10.0.0.0/8";
    const COUNT: u64 = 30_000;
    let (mut many, mut together, mut lone) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..RUNS {
        let server = Server::start(POOL).await;
        let health = HealthClient::new(server.channel());
        let check = move |_| {
            let mut health = health.clone();
            async move { health.check(HealthCheckRequest::default()).await.unwrap() }
        };
        let empty = time(CALLERS, 0..COUNT, check).await.rate();
        many.push((Pods(server.raw()).allocate(CALLERS, fresh(COUNT)).await.rate(), empty));
        assert_sound(&server, COUNT).await;

        let server = Server::start(POOL).await;
        let pods = Pods(server.raw());
        let hundreds = time(8, 0..COUNT / 100, move |_| pods.clone().grant_together(fresh(100))).await;
        together.push((100.0 * hundreds.rate(), empty));
        assert_sound(&server, COUNT).await;

        let alone = async |server: Server| Pods(server.raw()).allocate(1, fresh(2000)).await.latency(0.5);
        lone.push((alone(Server::start(POOL).await).await, alone(first_release(POOL).await).await));
    }
    report.add("A lone Allocate, ms", "the first release", Target::AtMost(0.5), lone);
    report.add("Allocate, 64 at once, calls/s", "an empty RPC", Target::AtLeast(0.55), many);
    report.add("Transactions of 100, grants/s", "an empty RPC", Target::AtLeast(2.0), together);
}

pub async fn full_pool(report: &mut Report) {
    const BLOCKS: u64 = 1 << 17;
    const HOLES: u64 = BLOCKS / 100;
    // In one store, so that only the pools differ. What a larger store costs is a part of its own.
    const POOLS: [&str; 2] = ["pods", "empty"];
    let server = Server::start("--pool pods=10.0.0.0/7,fd00::/47 --pool empty=12.0.0.0/7,fd01::/47").await;
    let (owners, pods) = (fresh(BLOCKS), Pods(server.raw()));
    pods.allocate(CALLERS, owners.clone()).await;
    let mut scattered = Vec::from_iter(owners);
    fastrand::Rng::with_seed(1).shuffle(&mut scattered);
    futures::future::join_all(scattered[..HOLES as usize].iter().map(|&number| pods.clone().free(number))).await;

    for (strategy, family, name) in
        ["rotate", "pack"].into_iter().flat_map(|it| [(it, Family::Ipv4, "IPv4"), (it, Family::Ipv6, "IPv6")])
    {
        let mut runs = [[0.0; 2]; RUNS];
        for pool in POOLS {
            server.ctl(&format!("pool update {pool} --strategy {strategy}")).ok();
        }
        const ROUNDS: usize = 4;
        for round in 0..RUNS * ROUNDS {
            for (pool, total) in POOLS.into_iter().zip(&mut runs[round / ROUNDS]) {
                let (granting, owners) = (pods.clone(), fresh(HOLES));
                let grant = move |number| granting.clone().grant_from(pool, number, Some(family));
                *total += 1e6 / time(CALLERS, owners.clone(), grant).await.rate() / ROUNDS as f64;
                if round % ROUNDS == 0 && pool == POOLS[0] {
                    assert_sound(&server, BLOCKS).await;
                }
                pods.release(owners).await;
            }
        }
        report.add(
            &format!("Allocate, 99% full, {name}, {strategy}, µs"),
            "an empty pool",
            Target::AtMost(1.2),
            runs.map(Into::into),
        );
    }
}
