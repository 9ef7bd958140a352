//! Allocate and failover on etcd.

#[allow(dead_code)]
#[path = "../../server/store/etcd/messages.rs"]
mod messages;

use std::time::{Duration, Instant};

use cidrd::{AllocateRequest, Client};
use tonic::{Request, client::Grpc, transport::Channel};

use self::messages::{Compare, RequestOp, TxnRequest, TxnResponse};
use crate::{
    RUNS,
    calls::{CALLERS, Pods, assert_sound, fresh, owner, time},
    report::{Report, Target},
    support::{PATIENCE, Server, etcd::Etcd},
};

async fn replica(etcd: &Etcd) -> Server {
    Server::start(&format!("--pool pods=10.0.0.0/8 --etcd-endpoints {}", etcd.url)).await
}

/// The least that a grant can cost with no server in front: claim a block's key if it is free.
async fn claim(etcd: Channel, number: u64) {
    let key = format!("/blocks/{number}").into_bytes();
    let txn = TxnRequest {
        compare: vec![Compare::created_at(key.clone(), 0)],
        success: vec![RequestOp::put(key, owner(number).into(), 0)],
    };
    let mut grpc = Grpc::new(etcd);
    grpc.ready().await.unwrap();
    let path = http::uri::PathAndQuery::from_static("/etcdserverpb.KV/Txn");
    let outcome = grpc.unary::<_, TxnResponse, _>(Request::new(txn), path, tonic_prost::ProstCodec::default()).await;
    assert!(outcome.unwrap().get_ref().succeeded);
}

pub async fn allocate(report: &mut Report) {
    const COUNT: u64 = 15_000;
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        let etcd = Etcd::start("");
        let (server, channel) = (replica(&etcd).await, Channel::from_shared(etcd.url.clone()).unwrap().connect_lazy());
        let direct = time(CALLERS, 0..COUNT, move |number| claim(channel.clone(), number)).await;
        runs.push((Pods(server.raw()).allocate(CALLERS, fresh(COUNT)).await.rate(), direct.rate()));
        assert_sound(&server, COUNT).await;
    }
    report.add("Allocate on etcd, 64 at once, calls/s", "a transaction for each", Target::AtLeast(2.5), runs);
}

pub async fn failover(report: &mut Report) {
    const LEASE: f64 = 5.0;
    let etcd = Etcd::start("");
    let mut servers = [replica(&etcd).await, replica(&etcd).await];
    Pods(servers[0].raw()).allocate(CALLERS, fresh(5000)).await;
    let both =
        Client::new(format!("{},{}", servers[0].url(), servers[1].url()).parse().unwrap()).with_deadline(PATIENCE);
    for (name, signal, target) in
        [("kill -9", libc::SIGKILL, Target::AtMost(1.4)), ("SIGTERM", libc::SIGTERM, Target::None)]
    {
        let mut runs = Vec::new();
        for run in 0..RUNS {
            // Spread over the time between two renewals.
            tokio::time::sleep(Duration::from_millis(250 * run as u64)).await;
            servers[0].process.signal(signal);
            let started = Instant::now();
            while servers[0].process.is_running() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            both.allocate(AllocateRequest::new(owner(fresh(1).start)).pool("pods")).await.unwrap();
            runs.push((started.elapsed().as_secs_f64(), LEASE));
            servers[0].restart().await;
            servers.swap(0, 1);
        }
        report.add(&format!("Next grant after {name} of the leader, s"), "the lease", target, runs);
    }
    assert_sound(&servers[0], 5000 + 2 * RUNS as u64).await;
}
