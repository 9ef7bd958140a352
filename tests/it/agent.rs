//! The agent's main job, on a real API server.

use std::time::Duration;

use cidrd::{ReleaseOutcome, ReleaseRequest};
use serde_json::json;

use crate::support::{
    Process, Server, assert_mentions, becomes, cidr,
    cluster::Cluster,
    http_get, own_loopback,
    proxy::{Fate, Proxy},
};

/// Two blocks, so that a block handed out wrongly is soon seen.
const TWO_BLOCKS: &str = "--cluster-cidr 10.0.0.0/23";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_48_splits_into_80s_in_the_order_of_the_flag_and_clear_of_services() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let flags = "--allocate-node-cidrs --cidr-allocator-type=RangeAllocator --cluster-cidr=fd00:10::/48,10.0.0.0/16 \
                 --node-cidr-mask-size-ipv6=80 --service-cluster-ip-range=10.0.0.0/23,fd00:10::/112";
    let _agent = cluster.agent(&server, flags);
    assert_eq!(cluster.serve("a").await, "fd00:10:0:0:1::/80,10.0.2.0/24");
    assert_eq!(cluster.serve("b").await, "fd00:10:0:0:2::/80,10.0.3.0/24");
    cluster.agrees_with(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_node_outside_every_pool_is_flagged_and_the_others_are_served() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    cluster.join_with("stray", "192.168.0.0/24").await;
    cluster.join_with("inside", "10.0.0.0/24").await;
    let _agent = cluster.agent(&server, TWO_BLOCKS);
    assert_eq!(cluster.serve("new").await, "10.0.1.0/24");
    cluster.warns("stray", "CIDROutsidePool", &["192.168.0.0/24"]).await;
    assert_eq!(cluster.warnings("inside", "CIDROutsidePool").await, [""; 0]);
    cluster.agrees_with(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_backlog_is_granted_in_transactions_and_one_by_one_where_the_pool_runs_out() {
    let metrics = format!("{}:17432", own_loopback());
    let flags = format!("--metrics-listen {metrics}");
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(&flags));
    cluster.join_all((0..150).map(|at| format!("n{at}"))).await;
    let _agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/17 --service-cluster-ip-range 10.0.0.0/19");
    let served = async || cluster.by_owner("kubernetes").await.into_values().filter(|it| !it.is_empty()).count();
    becomes(96, served).await;
    assert_eq!(server.held().await.len(), 96);
    let series = http_get(&format!("http://{metrics}/metrics")).unwrap();
    let has = |parts: [&str; 2]| series.lines().any(|line| parts.iter().all(|part| line.contains(part)));
    assert!(has(["\"Transact\"", "\"Ok\""]), "{series}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_shared_block_stays_taken_until_its_last_holder_goes() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    cluster.join_with("a", "10.0.0.0/24").await;
    cluster.join_with("b", "10.0.0.0/24").await;
    let _agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/24");
    cluster.warns("a", "CIDRConflict", &["node/kubernetes/b"]).await;
    cluster.warns("b", "CIDRConflict", &["node/kubernetes/a"]).await;
    cluster.delete("a").await;
    becomes("", async || server.held_by("node/kubernetes/a").await).await;
    cluster.join("c").await;
    cluster.warns("c", "CIDRNotAvailable", &["kubernetes-pods", "/24"]).await;
    cluster.delete("b").await;
    assert_eq!(cluster.served("c").await, "10.0.0.0/24");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_terminating_node_keeps_its_block_until_it_is_gone() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let _agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/24");
    cluster.create("old", json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    cluster.served("old").await;
    cluster.delete("old").await;
    cluster.join("new").await;
    cluster.warns("new", "CIDRNotAvailable", &["kubernetes-pods"]).await;
    assert_eq!(server.held_by("node/kubernetes/old").await, "10.0.0.0/24");
    cluster.patch("old", json!({"metadata": {"finalizers": null}})).await;
    assert_eq!(cluster.served("new").await, "10.0.0.0/24");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn an_empty_store_gives_no_existing_block_to_a_node_listed_first() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    cluster.join("a-unserved").await;
    for at in 0..20 {
        cluster.join_with(&format!("z-{at}"), &format!("10.0.{at}.0/24")).await;
    }
    let _agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/16");
    assert_eq!(cluster.served("a-unserved").await, "10.0.20.0/24");
    // Not even for a moment, with the last guard putting it right.
    assert_eq!(
        server.ctl("history --owner node/kubernetes/a-unserved -o json").json()["events"].as_array().unwrap().len(),
        1
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_patch_whose_reply_is_lost_keeps_its_block() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let proxy = Proxy::start(&cluster).await;
    let patch = proxy.trap("PATCH /api/v1/nodes/a");
    let _agent = proxy.agent(&cluster, &server, "--cluster-cidr 10.0.0.0/24");
    cluster.join("a").await;
    let patch = patch.sprung().await;
    cluster.join("b").await;
    // The agent cannot even find out by reading.
    proxy.block(&["GET /api/v1/nodes/a"]);
    patch.then(Fate::LoseReply);
    assert_eq!(cluster.served("a").await, "10.0.0.0/24");
    cluster.warns("a", "CIDRAssignmentFailed", &["10.0.0.0/24", "kubernetes-pods"]).await;
    cluster.warns("b", "CIDRNotAvailable", &[]).await;
    assert_eq!(server.held_by("node/kubernetes/a").await, "10.0.0.0/24");
    assert!(!server.ctl("history").ok().contains("released"));
    assert_eq!(cluster.blocks("b").await, "");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_node_deleted_between_grant_and_patch_gives_its_block_back() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let proxy = Proxy::start(&cluster).await;
    let patch = proxy.trap("PATCH /api/v1/nodes/a");
    let _agent = proxy.agent(&cluster, &server, "--cluster-cidr 10.0.0.0/24");
    cluster.join("a").await;
    let patch = patch.sprung().await;
    assert_eq!(server.held_by("node/kubernetes/a").await, "10.0.0.0/24");
    cluster.delete("a").await;
    patch.then(Fate::Pass);
    assert_eq!(cluster.serve("b").await, "10.0.0.0/24");
    cluster.agrees_with(&server).await;
    assert_eq!(proxy.count("PATCH /api/v1/nodes/a"), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_recreated_node_is_served_and_a_late_release_frees_nothing() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let mut agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/22");
    cluster.serve("a").await;
    cluster.serve("b").await;
    let old = server.client().get_allocation("default", "node/kubernetes/a").await.unwrap().unwrap();
    agent.terminate().await;
    cluster.delete("a").await;
    cluster.delete("b").await;
    let new_uid = cluster.join("a").await;
    cluster.join_with("b", "10.0.3.0/24").await;

    let _agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/22");
    let held = cluster.agrees_with(&server).await;
    for late in [ReleaseRequest::of(&old), ReleaseRequest::new(&old.owner).uid(old.uid.clone().unwrap())] {
        let outcome = server.client().release(late).await.unwrap();
        assert!(matches!(outcome, ReleaseOutcome::Stale(current) if current.uid.as_ref() == Some(&new_uid)));
    }
    assert_eq!(server.held().await, held);
    assert!(!server.ctl("history --owner node/kubernetes/b").ok().contains("released"), "one Adopt takes over");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_patch_for_the_old_uid_does_not_land_on_a_recreated_node() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let proxy = Proxy::start(&cluster).await;
    let (first, second) = (proxy.trap("PATCH /api/v1/nodes/a"), proxy.trap("PATCH /api/v1/nodes/a"));
    let _agent = proxy.agent(&cluster, &server, TWO_BLOCKS);
    cluster.join("a").await;
    let first = first.sprung().await;
    cluster.delete("a").await;
    cluster.join("a").await;
    first.then(Fate::Pass);
    let second = second.sprung().await;
    assert_eq!(cluster.blocks("a").await, "");
    second.then(Fate::Pass);
    cluster.agrees_with(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn eight_hundred_nodes_join_while_agent_and_server_are_killed() {
    let (cluster, mut server) = tokio::join!(Cluster::start(), Server::start(""));
    let flags = "--cluster-cidr 10.0.0.0/14,fd00::/48";
    let mut agent = cluster.agent(&server, flags);
    let mut random = fastrand::Rng::with_seed(800);
    for round in 0..40 {
        let joining = cluster.join_all((0..20).map(|at| format!("node-{round}-{at}")));
        let pause = Duration::from_millis(random.u64(..300));
        let victim = random.u8(..3);
        let killing = async {
            tokio::time::sleep(pause).await;
            if victim != 0 {
                agent = cluster.agent(&server, flags);
            }
            if victim != 1 {
                server.respawn();
            }
        };
        tokio::join!(joining, killing);
        if round % 4 == 3 {
            // Lets work start again, so that the next kills fall into the middle of it.
            cluster.served(&format!("node-{round}-0")).await;
        }
    }
    assert_eq!(cluster.agrees_with(&server).await.len(), 800);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn changed_flags_change_later_grants_only() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    for (flags, node, block) in [
        ("--cluster-cidr 10.0.0.0/16", "a", "10.0.0.0/24"),
        ("--cluster-cidr 10.0.0.0/15 --node-cidr-mask-size 26", "b", "10.0.1.0/26"),
        ("--cluster-cidr 10.1.0.0/16", "c", "10.1.0.0/24"),
        ("--cluster-cidr 10.9.0.0/16", "d", "10.9.0.0/24"),
    ] {
        let mut agent = cluster.agent(&server, flags);
        assert_eq!(cluster.serve(node).await, block);
        agent.terminate().await;
    }
    assert_eq!(cluster.agrees_with(&server).await.len(), 4);
    let pool = server.client().get_pool("default", "kubernetes-pods").await.unwrap().unwrap().spec;
    assert_eq!(
        (pool.ranges, pool.draining_ranges),
        (vec![cidr("10.1.0.0/16"), cidr("10.9.0.0/16")], vec![cidr("10.1.0.0/16")])
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn waiting_nodes_are_served_when_an_operator_adds_a_range() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let _agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/24");
    cluster.serve("first").await;
    cluster.join_all((0..50).map(|at| format!("node-{at}"))).await;
    cluster.warns("node-49", "CIDRNotAvailable", &["kubernetes-pods", "IPv4 /24"]).await;
    server.ctl("pool update kubernetes-pods --add-range 10.7.0.0/16").ok();
    assert_eq!(cluster.agrees_with(&server).await.len(), 51);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn it_waits_for_the_api_server_and_the_server_and_says_so() {
    let (cluster, mut server) = tokio::join!(Cluster::start(), Server::start(""));
    let proxy = Proxy::start(&cluster).await;
    proxy.block(&[""]);
    server.process.kill();
    let mut agent = proxy.agent(&cluster, &server, TWO_BLOCKS);
    agent.logs(&format!("waiting for the API server at http://{}", proxy.address)).await;
    proxy.block(&[]);
    agent.logs(&format!("waiting for the cidrd server at {}", server.url())).await;
    server.restart().await;
    assert_eq!(cluster.serve("a").await, "10.0.0.0/24");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn the_lease_passes_on_after_a_kill_and_after_a_stop() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let start = |lease| {
        let flags = format!(
            "--cluster-cidr 10.0.0.0/16 --leader-elect-lease-duration {lease} --leader-elect-renew-deadline 4s --leader-elect-retry-period 200ms"
        );
        Process::spawn(cluster.agent_command(&server, &flags).env_remove("CIDRD_LEADER_ELECT"))
    };
    let mut first = start("5s");
    first.logs("leading").await;
    let mut second = start("1h");
    second.logs("waiting for the Lease").await;
    cluster.serve("a").await;
    assert!(!second.log().contains("serving Nodes"));
    first.kill();
    cluster.serve("b").await;
    // Its term is an hour, so only giving it up lets the next one in.
    let mut third = start("5s");
    third.logs("waiting for the Lease").await;
    second.terminate().await;
    cluster.serve("c").await;
    assert_mentions(third.log(), &["leading"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn two_agents_at_once_are_harmless() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let _agents = [(); 2].map(|()| cluster.agent(&server, "--cluster-cidr 10.0.0.0/17"));
    cluster.join_all((0..128).map(|at| format!("old-{at}"))).await;
    for at in 0..64 {
        cluster.delete(&format!("old-{at}")).await;
        cluster.join(&format!("{}-{at}", if at % 2 == 0 { "old" } else { "new" })).await;
    }
    assert_eq!(cluster.agrees_with(&server).await.len(), 128);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_pool_that_is_not_the_agents_to_use_is_refused_with_the_way_out() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start("--pool pods=10.32.0.0/12"));
    cluster.agent(&server, "--cluster-cidr 10.32.0.0/16").fails_with(&["overlaps pool \"pods\"", "--pool=pods"]).await;
    cluster
        .agent(&server, "--cluster-name other --cluster-id other --cluster-cidr 10.0.0.0/16")
        .logs("serving Nodes")
        .await;
    cluster.agent(&server, "--pool other-pods").fails_with(&["managed by the agent of cluster other"]).await;
    let _agent =
        cluster.agent(&server, "--pool pods --node-cidr-mask-size-ipv4 26 --service-cluster-ip-range 10.32.0.0/24");
    assert_eq!(cluster.serve("a").await, "10.32.1.0/26");
    assert_eq!(server.ctl("pool get pods -o json").json()["revision"], "1", "an operator's pool is never changed");
}
