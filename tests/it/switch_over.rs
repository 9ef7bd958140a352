//! From kube-controller-manager's allocator to cidrd, and back.

use serde_json::json;

use crate::support::{
    AGENT, Process, Server, assert_disjoint, assert_mentions, cidr, cluster::Cluster, proxy::Proxy, run, words,
};

const RANGES: &str =
    "--cluster-cidr=10.0.0.0/20,fd00::/60 --service-cluster-ip-range=10.96.0.0/16 --node-cidr-mask-size-ipv4=24";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd, kube-apiserver and kube-controller-manager; run tests/run"]
async fn no_node_is_renumbered_in_either_direction() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let controller_manager = || {
        let flags = format!(
            "--controllers node-ipam-controller --allocate-node-cidrs --leader-elect=false --secure-port 0 {RANGES}"
        );
        Process::spawn(words("kube-controller-manager", &flags).arg("--kubeconfig").arg(&cluster.kubeconfig))
    };
    let audit = || run(words(AGENT, &format!("audit {RANGES}")).env("KUBECONFIG", &cluster.kubeconfig), "").ok();

    let mut allocator = controller_manager();
    let mut served = vec![("a", cluster.serve("a").await), ("b", cluster.serve("b").await)];
    assert_mentions(audit(), &["10.0.0.0/20: 14 of 16 /24 blocks free"]);
    allocator.kill();

    allocator = cluster.agent(&server, RANGES);
    served.push(("c", cluster.serve("c").await));
    cluster.agrees_with(&server).await;
    audit();
    allocator.terminate().await;

    let _allocator = controller_manager();
    served.push(("d", cluster.serve("d").await));
    for (name, blocks) in &served {
        assert_eq!(cluster.blocks(name).await, *blocks);
    }
    assert_disjoint(served.iter().flat_map(|(_, blocks)| blocks.split(',')).map(cidr));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn audit_reports_every_kind_of_finding_and_only_reads() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    for (name, blocks) in [("a", "10.0.0.0/24,fd00::/64"), ("b", "10.0.0.0/25,fd00:0:0:1::/64"), ("c", "10.96.0.0/24")]
    {
        cluster.join_with(name, blocks).await;
    }
    cluster.create("d", json!({"status": {"addresses": [{"type": "InternalIP", "address": "10.0.0.200"}]}})).await;
    server
        .ctl(&format!("adopt node/kubernetes/gone 10.0.9.0/24 --label cidrd.io/cluster-id={}", cluster.id().await))
        .ok();
    let proxy = Proxy::start(&cluster).await;
    let audit = run(
        words(AGENT, &format!("audit {RANGES} --server {}", server.url())).env("KUBECONFIG", &proxy.kubeconfig),
        "",
    );
    audit.fails(
        1,
        &[
            "duplicate: 10.0.0.0/24 of a overlaps 10.0.0.0/25 of b",
            "outside the range: 10.96.0.0/24 of c",
            "overlaps services: 10.96.0.0/24 of c overlaps 10.96.0.0/16",
            "holds a Node's address: 10.0.0.0/24 of a holds 10.0.0.200 of d",
            "missing family: c has no IPv6 block",
            "10.0.0.0/20: 15 of 16 /24 blocks free",
            "adopt 10.96.0.0/24 for c",
            "give d a pod range",
            "release 10.0.9.0/24 of gone",
        ],
    );
    assert_eq!(proxy.count(""), proxy.count("GET"));
    assert_eq!(server.held().await.len(), 1);
}
