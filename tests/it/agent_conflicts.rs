//! The agent never starts to use a block that another owner has.

use serde_json::json;

use crate::support::{
    AGENT, Process, Server, becomes,
    cluster::Cluster,
    proxy::{Fate, Proxy},
    run, words,
};

const FLAGS: &str = "--cluster-cidr 10.0.0.0/20";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_reservation_that_overlaps_waits_and_a_block_in_use_goes_on_serving() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let mut agent = cluster.agent(&server, FLAGS);
    cluster.serve("first").await;
    server.ctl("adopt node/west/n1 10.0.5.0/24").ok();
    for (name, block) in [("n5", "10.0.5.0/24"), ("twin", "10.0.0.0/24"), ("services", "10.96.0.0/24")] {
        server.ctl(&format!("adopt node/kubernetes/{name} {block}")).ok();
    }
    agent.terminate().await;
    cluster.join_all(["n5", "twin", "services"].map(String::from)).await;
    let _agent = cluster.agent(&server, FLAGS);
    cluster.warns("n5", "CIDRConflict", &["10.0.5.0/24", "node/west/n1", "waits"]).await;
    cluster.warns("twin", "CIDRConflict", &["10.0.0.0/24", "node/kubernetes/first", "waits"]).await;
    cluster.warns("services", "CIDRAssignmentFailed", &["service range 10.96.0.0/16"]).await;
    for name in ["n5", "twin", "services"] {
        let held = server.client().get_allocation("default", &format!("node/kubernetes/{name}")).await.unwrap();
        assert_eq!((cluster.blocks(name).await, held.unwrap().uid), (String::new(), None));
    }
    let mut audit = words(AGENT, &format!("audit {FLAGS} --server {}", server.url()));
    let report = run(audit.env("KUBECONFIG", &cluster.kubeconfig), "")
        .fails(1, &["conflict: 10.0.5.0/24 of node/kubernetes/n5", "leave n5 waiting"]);
    assert!(!report.contains("give n5"), "{report}");

    server.ctl("release node/west/n1").ok();
    assert_eq!(cluster.served("n5").await, "10.0.5.0/24");
    assert_eq!(server.held_by("node/kubernetes/first").await, cluster.blocks("first").await);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_grant_that_becomes_a_conflict_before_it_is_on_the_node_is_not_sent_again() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let proxy = Proxy::start(&cluster).await;
    let _agent = proxy.agent(&cluster, &server, &format!("{FLAGS} --allow-pinning"));
    let pinned = json!({"metadata": {"annotations": {"cidrd.io/pod-cidrs": "10.0.9.0/24"}}});
    for (name, node, block) in [("plain", json!({}), "10.0.0.0/24"), ("pinned", pinned, "10.0.9.0/24")] {
        let request = format!("PATCH /api/v1/nodes/{name}");
        let patch = proxy.trap(&request);
        cluster.create(name, node).await;
        let patch = patch.sprung().await;
        server.ctl(&format!("adopt node/west/n1 {block}")).ok();
        patch.then(Fate::LoseRequest);
        cluster.warns(name, "CIDRConflict", &[block, "node/west/n1", "waits"]).await;
        assert_eq!((cluster.blocks(name).await, proxy.count(&request)), (String::new(), 1));
        server.ctl("release node/west/n1").ok();
        assert_eq!(cluster.served(name).await, block);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_grant_from_a_store_that_was_never_swept_is_not_used_before_a_sweep() {
    let start = || Server::start("--pool pods=10.0.0.0/20");
    let (cluster, swept, other) = tokio::join!(Cluster::start(), start(), start());
    cluster.join_with("old", "10.0.5.0/24").await;
    let proxy = Proxy::start(&cluster).await;
    let mut command = cluster.agent_command(&swept, &format!("--pool pods --server {},{}", swept.url(), other.url()));
    let mut agent = Process::spawn(command.env("KUBECONFIG", &proxy.kubeconfig));
    agent.logs("serving Nodes").await;
    becomes("10.0.5.0/24", async || swept.held_by("node/kubernetes/old").await).await;

    // Calls move on to the other server before the watch on this one breaks.
    swept.process.signal(libc::SIGSTOP);
    let patch = proxy.trap("PATCH /api/v1/nodes/new");
    cluster.join("new").await;
    let patch = patch.sprung().await;
    assert_eq!(other.held_by("node/kubernetes/old").await, "10.0.5.0/24");
    patch.then(Fate::Pass);
    cluster.agrees_with(&other).await;
}
