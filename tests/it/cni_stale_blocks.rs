//! A host never serves from a block that a deleted Node or a restore may have handed to another.

use std::fs;

use serde_json::json;

use crate::support::{
    pki::Authority,
    plugin::{self, Network, addresses, assert_error},
    site::{self, Site},
};

const LIVE_NETNS: Option<&str> = Some("/proc/self/ns/net");

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn a_node_that_is_made_again_does_not_serve_from_the_earlier_ones_blocks() {
    let (files, east) = (Authority::new(), Site::start("east").await);
    let mut server = site::server(&[&east], &files).await;
    for line in ["pool create blocks 10.2.0.0/16", "adopt node/east/n1 10.3.7.0/24"] {
        server.ctl(&format!("{line} --token-file root")).ok();
    }
    let host = east.host("n1", &server).await;
    let of_node = host.network.with("name", "pods").with("ipam pool", "east-pods");
    let own = host.network.with("name", "own").with("ipam pool", "blocks").with("ipam mode", "node-block");
    east.cluster.patch("n1", json!({"spec": {"podCIDRs": ["10.3.7.0/24"]}})).await;
    assert_eq!(addresses(host.try_add_on(&of_node, "a", "")), "10.3.7.2/24");
    assert_eq!(addresses(host.try_add_on(&own, "b", "")), "10.2.0.2/24");
    let block = server.ctl("list --pool blocks -o json --token-file root").json()["allocations"][0].take();

    east.cluster.delete("n1").await;
    east.cluster.join("n1").await;
    assert_error(host.try_add_on(&of_node, "c", ""), 11, "the Node's podCIDRs do not have it");
    server.ctl("pool update blocks --paused --token-file root").ok();
    assert_error(host.try_add_on(&own, "d", ""), 11, "is paused");
    server.ctl("pool resume blocks --force --token-file root").ok();
    assert_eq!(addresses(host.try_add_on(&own, "d", "")), "10.2.0.3/24");

    // The pods controller decided on this while the Node was gone.
    let (owner, revision) = (block["owner"].as_str().unwrap(), block["revision"].as_str().unwrap());
    server.ctl(&format!("release {owner} --revision {revision} --token-file root"));
    server.ctl(&format!("get {owner} --token-file root")).ok();

    server.process.kill();
    assert_eq!(addresses(host.try_add_on(&own, "e", "")), "10.2.0.4/24");
    east.cluster.delete("n1").await;
    east.cluster.join("n1").await;
    assert_error(host.try_add_on(&own.with("ipam timeout", "3s"), "f", ""), 11, "");
}

#[tokio::test]
async fn a_host_does_not_start_on_its_owners_block_while_the_pool_is_paused() {
    let server = plugin::server("").await;
    server.ctl("adopt node/east/n1 10.2.16.0/20").ok();
    server.ctl("pool update node-block --paused").ok();
    let network = Network::new(&server, "node-block").with("ipam blockOwner", "node/east/n1");
    assert_error(network.call("ADD", "a"), 11, "is paused");
    server.ctl("pool resume node-block").ok();
    assert_eq!(network.add("a"), "10.2.16.2/20");
    server.ctl("pool update node-block --paused").ok();
    assert_eq!(network.add("b"), "10.2.16.3/20");
}

#[tokio::test]
async fn a_restore_does_not_bring_a_host_back_to_a_block_that_its_owner_gave_up() {
    let mut server = plugin::server("").await;
    server.ctl("adopt node/east/n1 10.2.16.0/20").ok();
    let backup = server.ctl("export").ok();
    let network = Network::new(&server, "node-block").with("ipam blockOwner", "node/east/n1");
    assert_eq!(network.add("a"), "10.2.16.2/20");
    network.del("a");
    server.ctl("release node/east/n1").ok();
    network.call("STATUS", "");

    server.lose_everything().await;
    server.ctl_with("import -", backup).ok();
    assert_error(network.call("ADD", "b"), 11, "is paused");
    network.adopt().ok();
    assert_error(network.call("ADD", "b"), 11, "is paused");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn pods_start_in_a_nodes_block_while_the_servers_host_is_down() {
    let (files, east) = (Authority::new(), Site::start("east").await);
    let mut server = site::server(&[&east], &files).await;
    server.ctl("adopt node/east/n1 10.3.7.0/24 --token-file root").ok();
    let mut host = east.host("n1", &server).await;
    let network = host.network.with("ipam pool", "east-pods");
    east.cluster.patch("n1", json!({"spec": {"podCIDRs": ["10.3.7.0/24"]}})).await;
    assert_eq!(addresses(host.try_add_on(&network, "a", "")), "10.3.7.2/24");

    server.process.kill();
    fs::write(host.network.folder.path().join("cluster/api-server"), "https://127.0.0.1:1").unwrap();
    assert_error(host.try_add_on(&network, "b", ""), 11, "cannot tell whether the block is still that of Node n1");
    assert_eq!(addresses(host.try_add_on(&network, "static", "K8S_POD_UID=0a1b2c")), "10.3.7.3/24");
    let (address, port) = east.cluster.address.split_once(':').unwrap();
    host.flags += &format!(" --api-service-host {address} --api-service-port {port}");
    host.restart_daemon().await;
    assert_eq!(addresses(host.try_add_on(&network, "b", "")), "10.3.7.4/24");
}

#[tokio::test]
#[ignore = "needs root; run tests/run"]
async fn a_subnet_that_was_served_in_another_way_is_not_taken_for_the_hosts_block() {
    let server = plugin::server("").await;
    let mut network = Network::new(&server, "node-block");
    network.mount_results();
    server.ctl("pool update node-block --paused").ok();
    for earlier in [network.with("ipam type", "whereabouts"), network.with("ipam mode", "cluster-wide")] {
        network.cache_with("live", json!({"ips": [{"address": "192.168.8.7/24"}]}), &earlier.config, LIVE_NETNS);
        assert_error(network.call("ADD", "new"), 11, "paused");
        assert!(server.held().await.is_empty());
    }
}

#[tokio::test]
#[ignore = "needs root; run tests/run"]
async fn a_running_pod_brings_back_a_block_that_both_the_host_and_the_server_have_lost() {
    let mut server = plugin::server("").await;
    let (backup, mut network) = (server.ctl("export").ok(), Network::new(&server, "node-block"));
    network.mount_results();
    network.cache_with("live", network.call("ADD", "live").json(), &network.config, LIVE_NETNS);

    fs::remove_dir_all(network.data_dir()).unwrap();
    server.lose_everything().await;
    server.ctl_with("import -", backup).ok();
    assert_eq!(network.add("new"), "10.2.0.3/20,fd02::3/64");
    assert_eq!(Vec::from_iter(server.held().await.into_values()), ["10.2.0.0/20,fd02::/64"]);
}
