//! Nodes that draw from several pools.

use serde_json::json;

use crate::support::{Server, becomes, cluster::Cluster, pki::Authority};

const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn labels_choose_the_pool_and_a_full_one_falls_through() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    server.ctl("pool create rack-a 10.1.0.0/24 --auto-select --selector rack=a --ipv4-prefix-length 25").ok();
    server.ctl("pool create big-a 10.2.0.0/22 --auto-select --selector rack=a,big --ipv4-prefix-length 22").ok();
    server.ctl("pool create vlan 10.3.0.0/24 --auto-select --kind addresses --priority 9").ok();
    let _agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/16,fd00::/56 --select-pools");
    for (name, labels, blocks) in [
        ("big-1", json!({"rack": "a", "big": ""}), "10.2.0.0/22,fd00::/64"),
        ("big-2", json!({"rack": "a", "big": ""}), "10.1.0.0/25,fd00:0:0:1::/64"),
        ("a-1", json!({"rack": "a"}), "10.1.0.128/25,fd00:0:0:2::/64"),
        ("a-2", json!({"rack": "a"}), "10.0.0.0/24,fd00:0:0:3::/64"),
        ("b-1", json!({"rack": "b"}), "10.0.1.0/24,fd00:0:0:4::/64"),
    ] {
        cluster.create(name, json!({"metadata": {"labels": labels}})).await;
        assert_eq!(cluster.served(name).await, blocks);
    }
    cluster.patch("big-1", json!({"metadata": {"labels": {"rack": "b"}}})).await;
    cluster.delete("big-1").await;
    assert_eq!(cluster.agrees_with(&server).await.len(), 4);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn the_cloud_controller_is_waited_for_only_if_it_may_change_the_choice() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    server.ctl("pool create zone-a 10.1.0.0/16 --auto-select --selector topology.kubernetes.io/zone=a").ok();
    let tainted = |labels| json!({"metadata": {"labels": labels}, "spec": {"taints": [{"key": UNINITIALIZED, "effect": "NoSchedule"}]}});
    let mut agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/16");
    cluster.create("no-selection", tainted(json!({}))).await;
    assert_eq!(cluster.served("no-selection").await, "10.0.0.0/24");
    agent.terminate().await;

    let _agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/16 --select-pools");
    cluster.create("labelled", tainted(json!({"topology.kubernetes.io/zone": "a"}))).await;
    assert_eq!(cluster.served("labelled").await, "10.1.0.0/24");
    cluster.create("bare", tainted(json!({}))).await;
    cluster.warns("bare", "CIDRNotAvailable", &["cloud controller", "topology.kubernetes.io/zone"]).await;
    cluster
        .patch("bare", json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "a"}}, "spec": {"taints": null}}))
        .await;
    assert_eq!(cluster.served("bare").await, "10.1.1.0/24");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn annotations_pin_a_node_only_when_a_flag_allows_it() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start("--pool spare=10.1.0.0/16"));
    let pinned = |key: &str, value: &str| json!({"metadata": {"annotations": {format!("cidrd.io/{key}"): value}}});
    let mut agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/16");
    cluster.create("ignored", pinned("pool", "spare")).await;
    assert_eq!(cluster.served("ignored").await, "10.0.0.0/24");
    cluster.warns("ignored", "CIDRAnnotationIgnored", &["cidrd.io/pool", "without --allow-pinning"]).await;
    agent.terminate().await;

    let _agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/16 --allow-pinning");
    for (key, value, block) in [
        ("pool", "spare", "10.1.0.0/24"),
        ("ipv4-prefix-length", "22", "10.0.4.0/22"),
        ("pod-cidrs", "10.0.77.0/25", "10.0.77.0/25"),
    ] {
        cluster.create(key, pinned(key, value)).await;
        assert_eq!(cluster.served(key).await, block);
    }
    cluster.warns("ignored", "CIDRAnnotationIgnored", &["\"spare\"", "10.0.0.0/24, which cannot change"]).await;
    cluster.create("misspelt", pinned("pod-cidr", "10.0.9.0/24")).await;
    cluster.warns("misspelt", "CIDRAnnotationIgnored", &["cidrd.io/pod-cidr ", "no such annotation"]).await;
    for honoured in ["pool", "ipv4-prefix-length", "pod-cidrs"] {
        assert_eq!(cluster.warnings(honoured, "CIDRAnnotationIgnored").await, [""; 0]);
    }
    cluster.create("taken", pinned("pod-cidrs", "10.0.0.0/24")).await;
    cluster.warns("taken", "CIDRNotAvailable", &["node/kubernetes/ignored"]).await;
    cluster.create("typo", pinned("ipv4-prefix-length", "big")).await;
    cluster.warns("typo", "CIDRAssignmentFailed", &["cidrd.io/ipv4-prefix-length", "\"big\""]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn service_cidrs_are_excluded_as_they_come_and_go() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let _agent = cluster.agent(&server, "--cluster-cidr 10.96.0.0/14");
    assert_eq!(cluster.serve("a").await, "10.97.0.0/24", "the API server's own is 10.96.0.0/16");
    let object = json!({"apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": {"name": "more"}, "spec": {"cidrs": ["10.97.0.0/20"]}});
    cluster.kubectl("create -f -", &object.to_string()).ok();
    let exclusions = async || server.ctl("pool get kubernetes-pods -o json").json()["exclusions"].clone();
    becomes(json!(["10.96.0.0/16", "10.97.0.0/20"]), exclusions).await;
    assert_eq!(cluster.serve("b").await, "10.97.16.0/24");
    cluster.kubectl("delete servicecidr more", "").ok();
    becomes(json!(["10.96.0.0/16"]), exclusions).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_node_waits_for_a_family_whose_only_pool_is_draining() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    server.ctl("pool create v4 10.1.0.0/16 --auto-select").ok();
    server.ctl("pool create v6 fd01::/48 --auto-select").ok();
    server.ctl("pool drain v6").ok();
    let _agent = cluster.agent(&server, "--select-pools");
    cluster.join("a").await;
    cluster.warns("a", "CIDRNotAvailable", &[]).await;
    server.ctl("pool create next fd02::/48 --auto-select").ok();
    assert_eq!(cluster.served("a").await, "10.1.0.0/24,fd02::/64");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_node_that_is_adopted_out_of_the_agents_scope_holds_no_other_up() {
    let (cluster, files) = (Cluster::start().await, Authority::new());
    let callers = "callers: [{name: a, role: allocator, pools: [pods], token: a-token-of-some-length}]";
    let (access, token) = (files.write("access.yaml", callers), files.write("token", "a-token-of-some-length"));
    let server = Server::start(&format!("--pool pods=10.0.0.0/16 --access-file {access}")).await;
    cluster.join_with("stray", "192.168.0.0/24").await;
    for (name, block) in [("a", "10.0.0.0/24"), ("b", "10.0.1.0/24")] {
        let _agent = cluster.agent(&server, &format!("--pool pods --token-file {token}"));
        assert_eq!(cluster.serve(name).await, block);
    }
}
