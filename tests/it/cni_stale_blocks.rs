//! A host never serves from a block that a deleted Node or a restore may have handed to another.

use std::fs;

use serde_json::json;

use crate::support::{
    pki::Authority,
    plugin::{self, Network, addresses, assert_error},
    site::{self, Site},
};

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
#[ignore = "needs root; run tests/run"]
async fn a_running_pod_brings_back_a_block_that_both_the_host_and_the_server_have_lost() {
    let mut server = plugin::server("").await;
    let (backup, mut network) = (server.ctl("export").ok(), Network::new(&server, "node-block"));
    network.mount_results();
    let path = network.cache("live", network.call("ADD", "live").json());
    let mut cached: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    cached["netns"] = "/proc/self/ns/net".into();
    fs::write(path, cached.to_string()).unwrap();

    fs::remove_dir_all(network.data_dir()).unwrap();
    server.lose_everything().await;
    server.ctl_with("import -", backup).ok();
    assert_eq!(network.add("new"), "10.2.0.3/20,fd02::3/64");
    assert_eq!(Vec::from_iter(server.held().await.into_values()), ["10.2.0.0/20,fd02::/64"]);
}
