//! `cidrd-cni adopt` records all that a host uses, or fails.

use std::fs;

use serde_json::json;

use crate::support::{
    assert_mentions,
    plugin::{self, MODES, Network, assert_error},
};

#[tokio::test]
async fn results_of_every_version_are_adopted() {
    let server = plugin::server("").await;
    server.ctl("adopt node 10.2.0.0/20 fd02::/64").ok();
    for (mode, net) in MODES.into_iter().zip([1, 2]) {
        let network = Network::new(&server, mode).with("ipam blockOwner", (mode == "node-block").then_some("node"));
        let (v4, v6) = (|last| format!("10.{net}.0.{last}/20"), |last| format!("fd0{net}::{last}/64"));
        network.cache("a", json!({"cniVersion": "0.1.0", "ip4": {"ip": v4(2)}}));
        network.cache("b", json!({"cniVersion": "0.2.0", "ip4": {"ip": v4(3)}, "ip6": {"ip": v6(2)}}));
        network.cache("c", json!({"cniVersion": "1.0.0", "ips": [{"address": v4(4)}, {"address": v6(3)}]}));
        network.with("name", "net-2").cache("d", json!({"ips": [{"address": v4(5)}]}));
        let adopted = network.adopt();
        assert_mentions(&adopted.stderr, &["adopted 3 attachment"]);
        adopted.ok();
        assert_eq!(network.add("new"), format!("{},{}", v4(5), v6(4)));
    }
}

#[tokio::test]
async fn a_result_dated_before_the_boot_is_adopted_until_it_is_removed() {
    let server = plugin::server("").await;
    server.ctl("adopt node 10.2.0.0/20").ok();
    for (mode, net) in MODES.into_iter().zip([1, 2]) {
        let network = Network::new(&server, mode).with("ipam blockOwner", (mode == "node-block").then_some("node"));
        let result = json!({"ips": [{"address": format!("10.{net}.0.2/20")}]});
        plugin::backdate(&network.cache("live", result.clone()));
        let dead = network.cache("dead", result);
        network.adopt().fails(1, &["net-live-eth0", "net/dead/eth0"]);
        fs::remove_file(dead).unwrap();
        let adopted = network.adopt();
        assert_mentions(&adopted.stderr, &["net-live-eth0 is dated before this boot", "adopted 1 attachment"]);
        adopted.ok();
        assert!(network.add("new").starts_with(&format!("10.{net}.0.3/20")));
    }
}

#[tokio::test]
async fn a_result_that_cannot_be_read_is_an_error_and_the_others_are_adopted() {
    let server = plugin::server("").await;
    let network = Network::new(&server, "cluster-wide");
    network.cache("good", json!({"ips": [{"address": "10.1.0.2/20"}]}));
    let fails = |part| network.adopt().fails(1, &["net-bad-eth0", part, "adopted 1 attachment"]);
    for (result, part) in [
        (json!({"addresses": ["10.1.0.3/20"]}), "no address"),
        (json!({"ip4": {"ip": "banana"}}), "banana"),
        (json!({"ips": [{"address": "10.1.0.3/20"}, {"address": "10.1.0.4/20"}]}), "one family"),
    ] {
        network.cache("bad", result);
        fails(part);
    }
    for content in ["", "null", r#"{"ips": [{"address": "10.1.0.3/20"}]}"#] {
        fs::write(network.results().join("net-bad-eth0"), content).unwrap();
        fails("cannot read");
    }
}

#[tokio::test]
async fn a_block_with_no_pod_is_recorded_after_a_restore_unless_it_is_taken() {
    let mut server = plugin::server("").await;
    let backup = server.ctl("export").ok();
    let [idle, noticed, late, unused] = [(); 4].map(|()| Network::new(&server, "node-block"));
    let borrowing = Network::new(&server, "node-block").with("ipam blockOwner", "node");
    server.ctl("adopt node 10.2.240.0/20").ok();
    for host in [&idle, &noticed, &late, &borrowing] {
        host.add("a");
        host.del("a");
    }
    server.process.kill();
    idle.impatient().adopt().fails(1, &["cannot connect"]);
    server.lose_everything().await;
    server.ctl_with("import -", backup).ok();
    server.ctl("adopt other 10.2.32.0/20").ok();
    noticed.call("STATUS", "").ok();

    for host in [&idle, &idle, &noticed, &unused] {
        host.adopt().ok();
    }
    late.adopt().fails(1, &["10.2.32.0/20", "other"]);
    borrowing.adopt().fails(1, &["\"node\" holds no block", "10.2.240.0/20"]);
    let mut held = Vec::from_iter(server.held().await.into_values());
    held.sort();
    assert_eq!(held, ["10.2.0.0/20,fd02::/64", "10.2.16.0/20,fd02:0:0:1::/64", "10.2.32.0/20"]);

    server.process.kill();
    assert_eq!(noticed.add("b"), "10.2.16.3/20,fd02:0:0:1::3/64");
    for host in [late, borrowing] {
        assert_error(host.impatient().call("ADD", "b"), 11, "cannot connect");
    }
}

#[tokio::test]
async fn no_pod_starts_while_an_adopted_one_has_the_gateways_address() {
    let server = plugin::server("").await;
    server.ctl("adopt node 10.2.0.0/20").ok();
    let network = Network::new(&server, "node-block").with("ipam blockOwner", "node");
    network.cache("old", json!({"ips": [{"address": "10.2.0.1/20", "gateway": "10.2.0.254"}]}));
    network.adopt().ok();
    assert_error(network.call("ADD", "new"), 7, "10.2.0.1 is held by net/old/eth0");
    assert_eq!(network.with("ipam gateway", "10.2.0.254").add("new"), "10.2.0.2/20");
}
