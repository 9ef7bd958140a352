//! In node-block mode, a host serves only from blocks that are its own, and gives no address of them twice.

use std::{
    fs::{self, File},
    time::{Duration, SystemTime},
};

use serde_json::json;

use crate::support::{
    assert_mentions,
    plugin::{self, Network, assert_error},
};

#[tokio::test]
async fn a_node_block_serves_without_the_server_until_it_is_lost() {
    let mut server = plugin::server("").await;
    let network = Network::new(&server, "node-block");
    network.add("a");
    server.process.kill();
    assert_eq!(network.add("b"), "10.2.0.3/20,fd02::3/64");
    network.del("a");
    network.call("STATUS", "").ok();
    assert_error(Network::new(&server, "node-block").impatient().call("ADD", "a"), 11, "cannot connect");

    server.restart().await;
    server.ctl("release --selector cidrd.io/host --yes").ok();
    server.ctl("allocate other --pool node-block --cidr 10.2.0.0/20,fd02::/64").ok();
    assert_eq!(network.add("c"), "10.2.16.2/20,fd02:0:0:1::2/64");
    assert_error(network.check("b", "10.2.0.3/20,fd02::3/64"), 102, "has lost");

    let agents = Network::new(&server, "node-block").with("ipam blockOwner", "other");
    assert_eq!(
        [agents.add("a"), agents.with("name", "second").add("a")],
        ["10.2.0.2/20,fd02::2/64", "10.2.0.3/20,fd02::3/64"]
    );
    server.ctl("release other").ok();
    assert_error(agents.call("ADD", "b"), 11, "holds no block");
    server.process.kill();
    assert_error(agents.impatient().call("ADD", "b"), 11, "cannot connect");
}

#[tokio::test]
async fn only_an_add_takes_a_node_block_and_it_takes_back_one_that_a_restore_forgot() {
    let mut server = plugin::server("").await;
    let backup = server.ctl("export").ok();
    let (network, late) = (Network::new(&server, "node-block"), Network::new(&server, "node-block"));
    network.add("a");
    late.add("a");
    server.lose_everything().await;
    server.ctl_with("import -", backup).ok();
    server.ctl("adopt other 10.2.16.0/20").ok();

    network.call("STATUS", "").ok();
    network.check("a", "10.2.0.2/20,fd02::2/64").ok();
    assert_eq!(server.held().await.len(), 1);
    assert_eq!(network.add("b"), "10.2.0.3/20,fd02::3/64");
    assert_error(late.call("ADD", "b"), 11, "paused");
    assert_eq!(server.held().await.len(), 2);
}

#[tokio::test]
async fn a_host_never_starts_to_use_a_block_in_conflict_and_goes_on_with_one_in_use() {
    let server = plugin::server("").await;
    let host_of = |owner: &str| Network::new(&server, "node-block").with("ipam blockOwner", owner);
    let (first, second) = (host_of("first"), host_of("second"));
    server.ctl("adopt first 10.2.0.0/20").ok();
    first.add("a");
    server.ctl("adopt second 10.2.0.0/20 fd02::/64");
    assert_error(
        second.call("ADD", "a"),
        11,
        "is in conflict with another owner's block; see cidrctl whois 10.2.0.0/20",
    );
    second.call("STATUS", "").ok();
    assert_eq!(first.add("b"), "10.2.0.3/20");

    server.ctl("adopt first 10.2.0.0/20 fd02::/64");
    let added = first.call("ADD", "c");
    assert_mentions(&added.stderr, &["fd02::/64", "conflict"]);
    assert_eq!(plugin::addresses(added), "10.2.0.4/20");

    server.ctl("adopt second 10.2.0.0/20");
    assert_eq!(first.add("d"), "10.2.0.5/20,fd02::2/64");
    server.ctl("release first").ok();
    assert_eq!(second.add("a"), "10.2.0.2/20");
}

#[tokio::test]
async fn a_new_pod_never_gets_an_address_in_conflict() {
    let server = plugin::server("").await;
    let network = Network::new(&server, "cluster-wide");
    let held = network.add("running");
    let owner = server.held().await.into_keys().next().unwrap();
    server.ctl(&format!("adopt {} 10.1.0.2", owner.replace("running", "new")));
    assert_eq!(network.add("running"), held);
    assert_error(network.call("ADD", "new"), 11, "also holds 10.1.0.2");
    assert_eq!(network.add("new"), "10.1.0.3/20,fd01::3/64");
}

#[tokio::test]
#[ignore = "needs root, to put cached results in /var/lib in a mount namespace; run tests/run"]
async fn a_rebuild_keeps_an_address_whatever_the_clock_says() {
    let server = plugin::server("").await;
    server.ctl("adopt node 10.2.0.0/29").ok();
    let mut network = Network::new(&server, "node-block").with("ipam blockOwner", "node");
    network.mount_results();
    let result = |last| json!({"ips": [{"address": format!("10.2.0.{last}/29")}]});
    let cut_off = network.results().join("net-cut-off-eth0");
    let old = [network.cache("alone", result(2)), network.cache("live", result(3)), cut_off.clone()];
    fs::write(cut_off, "").unwrap();
    old.iter().for_each(|path| plugin::backdate(path));
    let dead = network.cache("dead", result(3));

    let added = network.call("ADD", "new");
    assert_mentions(&added.stderr, &["net-alone-eth0 is dated before", "net-live-eth0 has 10.2.0.3", "net-cut-off"]);
    assert_eq!(plugin::addresses(added), "10.2.0.4/29");
    network.check("live", "10.2.0.3/29").ok();
    network.del("dead");
    fs::remove_file(dead).unwrap();
    assert_error(network.with("args cni ips", json!(["10.2.0.3"])).call("ADD", "thief"), 101, "net/live/eth0");
}

#[tokio::test]
#[ignore = "needs root, to put cached results in /var/lib in a mount namespace; run tests/run"]
async fn a_wiped_data_dir_is_rebuilt_from_the_cached_results() {
    let server = plugin::server("").await;
    // Five addresses: 10.2.0.2 to 10.2.0.6.
    server.ctl("adopt node 10.2.0.0/29").ok();
    let mut network = Network::new(&server, "node-block").with("ipam blockOwner", "node");
    network.mount_results();
    let start = |network: &Network, container| network.cache(container, network.call("ADD", container).json());
    start(&network, "current");
    start(&network.with("cniVersion", "0.2.0"), "old-shape");
    let sibling = start(&network.with("name", "sibling"), "same-block");
    let under_multus = start(&network, "under-multus");
    let multus = network.folder.path().join("cni/multus/results");
    fs::create_dir_all(&multus).unwrap();
    fs::rename(under_multus, multus.join("net-under-multus-eth0")).unwrap();
    network.with("name", "multus").cache("under-multus", json!({"ips": [{"address": "10.2.0.5/29"}]}));
    let dead = network.cache("a-dead-pod", json!({"ips": [{"address": "10.2.0.2/29"}]}));
    File::open(&dead).unwrap().set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
    let damaged = network.results().join("net-damaged-eth0");
    fs::write(&damaged, "").unwrap();

    fs::remove_dir_all(network.data_dir()).unwrap();
    // The block is in use, so a conflict does not stop the host.
    server.ctl("adopt typo 10.2.0.0/29");
    assert_error(network.call("ADD", "new"), 6, "net-damaged-eth0");
    fs::remove_file(damaged).unwrap();
    assert_eq!(network.add("new"), "10.2.0.6/29");
    network.check("under-multus", "10.2.0.5/29").ok();
    fs::remove_file(dead).unwrap();
    assert_error(network.call("ADD", "one-more"), 100, "no free");

    fs::remove_file(sibling).unwrap();
    assert_eq!(network.add("one-more"), "10.2.0.4/29");
    network.with("name", "sibling").del("same-block");
    network.del("old-shape");
    assert_eq!(network.add("last"), "10.2.0.3/29");
    assert_error(network.call("ADD", "too-many"), 100, "no free");
}
