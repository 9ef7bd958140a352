//! The agent brings the server back in line with the Nodes.

use cidrd::{AdoptRequest, EventKind, Filter};
use futures::{StreamExt, stream};
use serde_json::json;

use crate::support::{
    AGENT, Server, assert_disjoint, becomes, cidr,
    cluster::Cluster,
    proxy::{Fate, Proxy},
    run, words,
};

const SIXTEEN_BLOCKS: &str = "--cluster-cidr 10.0.0.0/20";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn nodes_churn_through_256_blocks() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let flags = "--cluster-cidr 10.0.0.0/16";
    let mut agent = cluster.agent(&server, flags);
    let names = |round: u64| (0..200).map(move |at| format!("node-{round}-{at}"));
    for round in 0..crate::support::setting("CIDRD_CHURN_ROUNDS", 5) {
        cluster.join_all(names(round)).await;
        let is_down = round % 7 == 3;
        if is_down {
            agent.kill();
        }
        let earlier = round.checked_sub(1).into_iter().flat_map(names);
        stream::iter(earlier).for_each_concurrent(16, async |name| cluster.delete(&name).await).await;
        if is_down {
            agent = cluster.agent(&server, flags);
        }
        assert_eq!(cluster.agrees_with(&server).await.len(), 200);
    }
    let usage = &server.ctl("pool get kubernetes-pods -o json").json()["usage"][0];
    assert_eq!((&usage["held"], &usage["free"]), (&json!("200"), &json!("56")));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_node_that_joins_between_the_list_and_the_release_keeps_its_block() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let client = server.client();
    for (name, block) in [("late", "10.0.5.0/24"), ("gone", "10.0.6.0/24")] {
        let orphan = AdoptRequest::new(format!("node/kubernetes/{name}"), [cidr(block)]).uid("old");
        client.adopt(orphan.label("cidrd.io/cluster-id", cluster.id().await)).await.unwrap();
    }
    let proxy = Proxy::start(&cluster).await;
    // The agent's watch never starts, so only its live read can tell it of the Node.
    let (_watch, live_read) = (proxy.trap("GET /api/v1/nodes?&watch"), proxy.trap("GET /api/v1/nodes/late"));
    let (_second_watch, _agent) =
        (proxy.trap("GET /api/v1/nodes?watch"), proxy.agent(&cluster, &server, SIXTEEN_BLOCKS));
    let live_read = live_read.sprung().await;
    cluster.join_with("late", "10.0.5.0/24").await;
    live_read.then(Fate::Pass);
    becomes("", async || server.held_by("node/kubernetes/gone").await).await;
    server.ctl("pool update kubernetes-pods --label a=b").ok();
    drop((_watch, _second_watch));
    let uid = cluster.nodes().get("late").await.unwrap().metadata.uid;
    becomes(uid, async || client.get_allocation("default", "node/kubernetes/late").await.unwrap().unwrap().uid).await;
    assert!(!server.ctl("history --owner node/kubernetes/late").ok().contains("released"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_server_that_comes_back_empty_or_old_is_rebuilt() {
    let (cluster, mut server) = tokio::join!(Cluster::start(), Server::start(""));
    let _agent = cluster.agent(&server, SIXTEEN_BLOCKS);
    cluster.serve("a").await;
    cluster.serve("gone").await;
    server.process.terminate().await;
    let copy = server.scratch.path().join("copy");
    run(words("cp", "-a").arg(&server.data_dir).arg(&copy), "").ok();
    server.restart().await;
    cluster.serve("b").await;
    cluster.serve("c").await;
    cluster.delete("gone").await;

    server.process.kill();
    cluster.join("d").await;
    server.data_dir = copy;
    server.restart().await;
    assert_eq!(cluster.agrees_with(&server).await.len(), 4);

    server.process.kill();
    cluster.join("e").await;
    server.lose_everything().await;
    assert_eq!(cluster.agrees_with(&server).await.len(), 5);
    server.ctl("check").ok();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn the_last_guard_stops_a_block_that_the_server_wrongly_thinks_free() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let proxy = Proxy::start(&cluster).await;
    let mut agent = proxy.agent(&cluster, &server, SIXTEEN_BLOCKS);
    agent.logs("serving Nodes").await;
    // The holder's adoption is held up at its live read, so the server grants its block to the next Node.
    server.ctl("adopt node/kubernetes/holder 10.0.9.0/24 --uid earlier").ok();
    let live_read = proxy.trap("GET /api/v1/nodes/holder");
    cluster.join_with("holder", "10.0.0.0/24").await;
    let live_read = live_read.sprung().await;
    assert_eq!(cluster.serve("new").await, "10.0.1.0/24");
    agent.logs("the server granted a block that a Node has").await;
    live_read.then(Fate::Pass);
    cluster.agrees_with(&server).await;
    assert_eq!(proxy.count("PATCH /api/v1/nodes/new"), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn another_allocators_value_replaces_the_unused_grant_without_a_release() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let proxy = Proxy::start(&cluster).await;
    let patch = proxy.trap("PATCH /api/v1/nodes/a");
    let _agent = proxy.agent(&cluster, &server, SIXTEEN_BLOCKS);
    cluster.join("a").await;
    let patch = patch.sprung().await;
    cluster.patch("a", json!({"spec": {"podCIDR": "10.0.9.0/24"}})).await;
    patch.then(Fate::Pass);
    cluster.warns("a", "CIDRAssignedElsewhere", &["10.0.9.0/24", "10.0.0.0/24"]).await;
    cluster.agrees_with(&server).await;
    let history =
        server.client().list_history(&Filter::default().owner("node/kubernetes/a"), None, None).await.unwrap();
    assert_eq!(
        Vec::from_iter(history.events.iter().map(|event| event.kind)),
        [EventKind::Allocated, EventKind::Adopted]
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn two_clusters_share_a_pool_with_nodes_of_the_same_name() {
    let (east, west, server) =
        tokio::join!(Cluster::start(), Cluster::start(), Server::start("--pool pods=10.0.0.0/16"));
    let mut agents = vec![east.agent(&server, "--pool pods --cluster-name east")];
    east.serve("node-0").await;
    let east_id = east.id().await;
    west.agent(&server, "--pool pods --cluster-name east").fails_with(&["another --cluster-name", &east_id]).await;

    agents.push(west.agent(&server, "--pool pods --cluster-name west --sweep-interval 100ms"));
    let names = |first| (first..20).map(|at| format!("node-{at}"));
    tokio::join!(east.join_all(names(1)), west.join_all(names(0)));
    west.delete("node-3").await;
    let on_nodes = async || east.by_owner("east").await.into_iter().chain(west.by_owner("west").await).collect();
    becomes(true, async || server.held().await == on_nodes().await).await;
    assert_eq!(server.held().await.len(), 39);
    assert_disjoint(server.held().await.values().map(|block| cidr(block)));

    // The same cluster rebuilt: its old Nodes are gone, so their blocks come back.
    agents.clear();
    let _rebuilt = west.agent(&server, &format!("--pool pods --cluster-name east --cluster-id {east_id}"));
    becomes("", async || server.held_by("node/east/node-3").await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn added_ipv6_reaches_new_nodes_and_old_ones_are_listed() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let mut agent = cluster.agent(&server, SIXTEEN_BLOCKS);
    cluster.serve("old").await;
    agent.terminate().await;
    let flags = "--cluster-cidr 10.0.0.0/20,fd00::/56";
    let _agent = cluster.agent(&server, flags);
    assert_eq!(cluster.serve("new").await, "10.0.1.0/24,fd00::/64");
    cluster.warns("old", "CIDRFamilyMissing", &["IPv6", "recreate"]).await;
    let audit = run(words(AGENT, &format!("audit {flags}")).env("KUBECONFIG", &cluster.kubeconfig), "");
    assert!(!audit.fails(1, &["missing family: old has no IPv6 block"]).contains("new has"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn after_a_restore_nodes_are_adopted_before_any_new_grant() {
    let (cluster, mut server) = tokio::join!(Cluster::start(), Server::start(""));
    let mut agent = cluster.agent(&server, SIXTEEN_BLOCKS);
    cluster.serve("before").await;
    let backup = server.ctl("export").ok();
    cluster.serve("after-1").await;
    cluster.serve("after-2").await;
    agent.terminate().await;
    cluster.join("a-waiting").await;

    server.lose_everything().await;
    server.ctl_with("import -", backup).ok();
    server.ctl("allocate intruder --pool kubernetes-pods").fails(6, &["paused"]);
    let _agent = cluster.agent(&server, SIXTEEN_BLOCKS);
    assert_eq!(cluster.agrees_with(&server).await.len(), 4);
    let history = server.client().list_history(&Filter::default(), None, None).await.unwrap();
    let kinds = Vec::from_iter(history.events.iter().map(|event| event.kind));
    assert_eq!(kinds, [EventKind::Adopted, EventKind::Adopted, EventKind::PoolUpdated, EventKind::Allocated]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_live_nodes_block_released_by_hand_is_recorded_again() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let agent = cluster.agent(&server, SIXTEEN_BLOCKS);
    cluster.serve("a").await;
    agent.signal(libc::SIGSTOP);
    server.ctl("release node/kubernetes/a").ok();
    server.ctl("pool delete kubernetes-pods").ok();
    agent.signal(libc::SIGCONT);
    assert_eq!(cluster.serve("b").await, "10.0.1.0/24");
    cluster.agrees_with(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_reservation_is_used_only_if_it_has_every_family() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    server.ctl("adopt node/kubernetes/whole fd00:0:0:9::/64 10.0.9.0/24").ok();
    server.ctl("adopt node/kubernetes/half 10.0.8.0/24").ok();
    let _agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/20,fd00::/56");
    assert_eq!(cluster.serve("whole").await, "10.0.9.0/24,fd00:0:0:9::/64");
    cluster.join("half").await;
    cluster.warns("half", "CIDRAssignmentFailed", &["reserved", "IPv6"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn the_blocks_of_a_node_that_cannot_be_adopted_are_avoided() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let _agent = cluster.agent(&server, SIXTEEN_BLOCKS);
    cluster.serve("first").await;
    server.ctl("adopt node/kubernetes/clash 192.168.0.0/24 --uid theirs --label cidrd.io/cluster-id=other").ok();
    cluster.join_with("clash", "10.0.1.0/24").await;
    cluster.warns("clash", "CIDRAssignmentFailed", &["--cluster-name"]).await;
    assert_eq!(cluster.serve("next").await, "10.0.2.0/24");
    assert_eq!(server.held_by("node/kubernetes/clash").await, "192.168.0.0/24");
}
