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
    report::{Report, Target, median},
    support::{AGENT, Process, Server, assert_disjoint, cidr, cluster::Cluster, words},
};

const NODES: usize = 5000;
const JOINS: usize = 100;
const RANGE: &str = "10.0.0.0/10";
const NO_LIMIT: &str = "--kube-api-qps=10000 --kube-api-burst=10000";
const PEER: &str = "kube-controller-manager";

#[derive(Clone, Copy, PartialEq)]
enum Racer {
    Cidrd,
    ControllerManager,
    /// The benchmark patches the Nodes itself.
    ApiServerAlone,
}

struct Outcome {
    backlog_seconds: f64,
    join_milliseconds: f64,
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

async fn race(racer: Racer, flags: &str, has_real_nodes: bool) -> Outcome {
    let (cluster, mut tasks) = (Cluster::start().await, JoinSet::new());
    let node = if has_real_nodes { real_node() } else { json!({}) };
    let create = async |at: usize| drop(cluster.create(&format!("n{at}"), node.clone()).await);
    let assign = async |at: usize| {
        let block = format!("10.{}.{}.0/24", at / 256, at % 256);
        cluster.patch(&format!("n{at}"), json!({"spec": {"podCIDR": block, "podCIDRs": [block]}})).await;
    };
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

    let flags =
        format!("{flags} --leader-elect=false --cluster-cidr={RANGE} --kubeconfig {}", cluster.kubeconfig.display());
    let (started, folder, mut processes) = (Instant::now(), cluster.folder.path(), Vec::new());
    match racer {
        Racer::Cidrd => {
            let socket = format!("unix:{}/socket", folder.display());
            let server = Server::spawn(&socket, &folder.join("data"), "");
            processes = vec![Process::spawn(words(AGENT, &flags).args(["--server", &socket])), server];
        }
        Racer::ControllerManager => {
            let only_ipam = "--controllers node-ipam-controller --allocate-node-cidrs --secure-port 0";
            processes.push(Process::spawn(&mut words(PEER, &format!("{flags} {only_ipam}"))));
        }
        Racer::ApiServerAlone => stream::iter(0..NODES).for_each_concurrent(32, assign).await,
    }
    let mut until = async |count| {
        drop(
            tokio::time::timeout(Duration::from_secs(600), served.wait_for(|served| served.len() == count))
                .await
                .unwrap(),
        );
    };
    until(NODES).await;
    let (backlog_seconds, mut joins) = (started.elapsed().as_secs_f64(), Vec::new());
    for at in NODES..NODES + JOINS {
        sleep(Duration::from_millis(if flags.contains(NO_LIMIT) { 20 } else { 60 })).await;
        let asked = Instant::now();
        create(at).await;
        if racer == Racer::ApiServerAlone {
            assign(at).await;
        }
        until(at + 1).await;
        joins.push(asked.elapsed().as_secs_f64() * 1000.0);
    }
    assert!(served.borrow().values().all(|block| block.prefix_length() == 24 && cidr(RANGE).contains(*block)));
    assert_disjoint(served.borrow().values().copied());
    Outcome {
        backlog_seconds,
        join_milliseconds: median(joins),
        cpu_seconds: processes.iter().map(cpu_seconds).sum(),
        peak_mebibytes: processes.iter().map(|process| mebibytes(process, "VmHWM")).collect(),
    }
}

pub async fn without_limits(report: &mut Report) {
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        let run = async |racer| race(racer, NO_LIMIT, false).await;
        runs.push([run(Racer::Cidrd).await, run(Racer::ControllerManager).await, run(Racer::ApiServerAlone).await]);
    }
    let mut add = |work, other: usize, target, figure: fn(&Outcome) -> f64| {
        let beside = ["", PEER, "the API server alone"][other];
        report.add(work, beside, target, runs.iter().map(|run| (figure(&run[0]), figure(&run[other]))));
    };
    add("5,000 waiting Nodes, s", 1, Target::AtMost(1.0), |it| it.backlog_seconds);
    add("5,000 waiting Nodes, s", 2, Target::None, |it| it.backlog_seconds);
    add("One Node joins, ms", 1, Target::AtMost(1.1), |it| it.join_milliseconds);
    add("One Node joins, ms", 2, Target::None, |it| it.join_milliseconds);
    add("CPU in that race, s", 1, Target::AtMost(0.5), |it| it.cpu_seconds);
    add("Peak memory in that race, MiB", 1, Target::AtMost(0.5), |it| it.peak_mebibytes.iter().sum());
}

pub async fn with_real_nodes(report: &mut Report) {
    let (ours, theirs) =
        (race(Racer::Cidrd, NO_LIMIT, true).await, race(Racer::ControllerManager, NO_LIMIT, true).await);
    report.add("Nodes of real size, s", PEER, Target::None, [(ours.backlog_seconds, theirs.backlog_seconds)]);
    report.add(
        "Nodes of real size, the agent's peak MiB",
        PEER,
        Target::None,
        [(ours.peak_mebibytes[0], theirs.peak_mebibytes[0])],
    );
}

/// Both mostly wait, so they run side by side.
pub async fn as_shipped(report: &mut Report) {
    let (ours, theirs) = tokio::join!(race(Racer::Cidrd, "", false), race(Racer::ControllerManager, "", false));
    report.add(
        "5,000 waiting Nodes, both as shipped, s",
        PEER,
        Target::None,
        [(ours.backlog_seconds, theirs.backlog_seconds)],
    );
}
