//! Node allocators, timed from outside on a fresh control plane.

use std::{
    collections::HashMap,
    pin::pin,
    time::{Duration, Instant},
};

use cidrd::Cidr;
use futures::{StreamExt, stream};
use kube::{
    api::Patch,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};
use tokio::{sync::watch, task::JoinSet, time::sleep};

use crate::{
    RUNS,
    calls::{cpu_seconds, mebibytes},
    report::{Report, Target, median, quantile},
    support::{AGENT, Process, Server, assert_disjoint, cidr, cluster::Cluster, words},
};

const NODES: usize = 5000;
const JOINS: usize = 100;
const RANGE: &str = "10.0.0.0/10";
const NO_LIMIT: &str = "--kube-api-qps=10000 --kube-api-burst=10000";
const PEER: &str = "kube-controller-manager";

#[derive(Clone, Copy)]
enum Racer {
    Cidrd,
    ControllerManager,
}

struct Outcome {
    backlog_seconds: f64,
    join_milliseconds: f64,
    /// The p99 of another client's reads during the backlog.
    bystander_milliseconds: f64,
    cpu_seconds: f64,
    /// Of each process. The agent is the first.
    peak_mebibytes: Vec<f64>,
}

/// As a kubelet reports one, with its 50 images.
fn real_node() -> Value {
    let image = |at: u8| {
        let name = format!("images.example.com/team/service-{at}");
        json!({"names": [format!("{name}@sha256:{at:064x}"), format!("{name}:v1.2.3")], "sizeBytes": 123_456_789})
    };
    let resources = json!({"cpu": "16", "memory": "64Gi", "pods": "110", "ephemeral-storage": "100Gi"});
    let labels: HashMap<_, _> =
        (0..12).map(|at| (format!("node.example.com/property-{at}"), "some-usual-value")).collect();
    json!({
        "metadata": {"labels": labels, "annotations": labels},
        "status": {
            "images": Vec::from_iter((0..50).map(image)), "conditions": conditions(0), "capacity": resources, "allocatable": resources,
            "addresses": [{"type": "InternalIP", "address": "192.0.2.1"}, {"type": "Hostname", "address": "host.example.com"}],
        },
    })
}

fn conditions(beat: usize) -> Value {
    let time = format!("2030-01-01T00:{:02}:{:02}Z", beat / 60 % 60, beat % 60);
    let condition = |kind| json!({"type": kind, "status": "True", "reason": "KubeletSaysSo", "message": "kubelet has what it needs", "lastHeartbeatTime": time});
    json!(["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"].map(condition))
}

async fn race(racer: Racer, has_real_nodes: bool) -> Outcome {
    let (cluster, mut tasks) = (Cluster::start().await, JoinSet::new());
    let node = if has_real_nodes { real_node() } else { json!({}) };
    let create = async |at: usize| drop(cluster.create(&format!("n{at}"), node.clone()).await);
    stream::iter(0..NODES).for_each_concurrent(16, create).await;

    let ((publish, mut served), nodes) = (watch::channel(HashMap::<String, Cidr>::new()), cluster.nodes());
    tasks.spawn(async move {
        let mut nodes = pin!(watcher(nodes, Default::default()).applied_objects());
        while let Some(node) = nodes.next().await {
            if let Some((name, block)) = node.ok().and_then(|node| node.metadata.name.zip(node.spec?.pod_cidr)) {
                publish.send_modify(|served| {
                    assert!(served.insert(name, cidr(&block)).is_none_or(|was| was == cidr(&block)))
                });
            }
        }
    });
    let nodes = cluster.nodes();
    tasks.spawn(async move {
        for beat in (1..).take_while(|_| has_real_nodes) {
            let patch = Patch::Merge(json!({"status": {"conditions": conditions(beat)}}));
            nodes.patch_status(&format!("n{}", beat % NODES), &Default::default(), &patch).await.unwrap();
            sleep(Duration::from_millis(20)).await;
        }
    });
    sleep(Duration::from_secs(if has_real_nodes { 5 } else { 1 })).await;

    let flags = format!("--leader-elect=false --cluster-cidr={RANGE} --kubeconfig {}", cluster.kubeconfig.display());
    let (started, folder, mut processes) = (Instant::now(), cluster.folder.path(), Vec::new());
    match racer {
        Racer::Cidrd => {
            let socket = format!("unix:{}/socket", folder.display());
            let server = Server::spawn(&socket, &folder.join("data"), "");
            processes = vec![Process::spawn(words(AGENT, &flags).args(["--server", &socket])), server];
        }
        Racer::ControllerManager => {
            let only_ipam = "--controllers node-ipam-controller --allocate-node-cidrs --secure-port 0";
            processes.push(Process::spawn(&mut words(PEER, &format!("{flags} {NO_LIMIT} {only_ipam}"))));
        }
    }
    let mut until = async |count| {
        drop(
            tokio::time::timeout(Duration::from_secs(600), served.wait_for(|served| served.len() == count))
                .await
                .unwrap(),
        );
    };
    let mut reads = Vec::new();
    let bystander = async {
        loop {
            let asked = Instant::now();
            cluster.id().await;
            reads.push(asked.elapsed().as_secs_f64() * 1000.0);
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        () = until(NODES) => {}
        () = bystander => {}
    }
    let (backlog_seconds, mut joins) = (started.elapsed().as_secs_f64(), Vec::new());
    for at in NODES..NODES + JOINS {
        sleep(Duration::from_millis(20)).await;
        let asked = Instant::now();
        create(at).await;
        until(at + 1).await;
        joins.push(asked.elapsed().as_secs_f64() * 1000.0);
    }
    assert!(served.borrow().values().all(|block| block.prefix_length() == 24 && cidr(RANGE).contains(*block)));
    assert_disjoint(served.borrow().values().copied());
    Outcome {
        backlog_seconds,
        join_milliseconds: median(joins),
        bystander_milliseconds: quantile(reads, 0.99),
        cpu_seconds: processes.iter().map(cpu_seconds).sum(),
        peak_mebibytes: processes.iter().map(|process| mebibytes(process, "VmHWM")).collect(),
    }
}

pub async fn with_bare_nodes(report: &mut Report) {
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        runs.push([race(Racer::Cidrd, false).await, race(Racer::ControllerManager, false).await]);
    }
    let mut add = |work, target, figure: fn(&Outcome) -> f64| {
        report.add(work, PEER, target, runs.iter().map(|[ours, theirs]| (figure(ours), figure(theirs))));
    };
    add("5,000 waiting Nodes, s", Target::AtMost(1.15), |it| it.backlog_seconds);
    add("Another client's read meanwhile, p99 ms", Target::None, |it| it.bystander_milliseconds);
    add("One Node joins, ms", Target::AtMost(1.1), |it| it.join_milliseconds);
    add("CPU in that race, s", Target::AtMost(0.5), |it| it.cpu_seconds);
    add("Peak memory in that race, MiB", Target::AtMost(0.5), |it| it.peak_mebibytes.iter().sum());
}

pub async fn with_real_nodes(report: &mut Report) {
    let (ours, theirs) = (race(Racer::Cidrd, true).await, race(Racer::ControllerManager, true).await);
    report.add("Nodes of real size, s", PEER, Target::None, [(ours.backlog_seconds, theirs.backlog_seconds)]);
    report.add(
        "Nodes of real size, the agent's peak MiB",
        PEER,
        Target::None,
        [(ours.peak_mebibytes[0], theirs.peak_mebibytes[0])],
    );
}
