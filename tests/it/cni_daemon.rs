//! The plugin with no server in its configuration, and the daemon that it then relies on.

use std::fs;

use serde_json::{Value, json};

use crate::{
    hosts,
    support::{
        Server, assert_mentions, becomes,
        host::Host,
        pki::Authority,
        plugin::{addresses, assert_error, machine},
        signer::Signer,
        site::{ROOT, owners},
    },
};

const STATIC_POD: &str = "K8S_POD_NAMESPACE=default;K8S_POD_NAME=static;K8S_POD_UID=0a1b2c";

async fn start() -> (Server, [Host; 2], Authority) {
    let (files, signer) = (Authority::new(), Signer::new());
    let server = hosts::server(&files, &signer).await;
    let host = async |node| Host::start("east", node, &server.url(), &signer.token_of(node), &[]).await;
    let hosts = [host("n1").await, host("n2").await];
    (server, hosts, files)
}

async fn restore(server: &mut Server, backup: &str) {
    server.process.kill();
    fs::remove_dir_all(&server.data_dir).unwrap();
    server.restart().await;
    server.ctl_with("import - --token-file root", backup).ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pools_name_is_a_whole_configuration() {
    let (server, [mut host, _], _files) = start().await;
    assert_eq!(host.add("a", ""), "10.1.0.1/24");
    let of_node = host.network.with("name", "pods").with("ipam pool", "east-pods");
    assert_error(host.try_add_on(&of_node, "b", ""), 11, "holds no block");
    server.ctl("adopt node/east/n1 10.3.7.0/24 --token-file root").ok();
    assert_eq!(addresses(host.try_add_on(&of_node, "b", "")), "10.3.7.2/24");
    let of_host = host.network.with("name", "own").with("ipam pool", "blocks").with("ipam mode", "node-block");
    assert_eq!(addresses(host.try_add_on(&of_host, "c", "")), "10.2.0.2/24");
    assert_eq!(owners(&server).await, "east/a east/block-of-n1 node/east/n1");

    assert_error(host.try_add_on(&host.network.with("ipam pool", "secret"), "d", ""), 103, "may not use pool");
    assert_error(host.try_add_on(&host.network.with("ipam tokenFile", "/a"), "d", ""), 7, "ipam.server");
    assert_error(host.try_add_on(&of_node.with("ipam stable", true), "d", ""), 7, "ipam.stable");

    // Nothing that the daemon's absence does may take a Node down, or keep a pod from ending.
    host.daemon.kill();
    assert_error(host.try_add_on(&of_node.impatient(), "e", ""), 11, "daemon does not answer");
    assert_eq!(addresses(host.try_add_on(&of_node, "static", STATIC_POD)), "10.3.7.3/24");
    host.del("a");
    fs::remove_dir_all(host.network.data_dir().join("node")).unwrap();
    assert_error(host.try_add("f", ""), 7, "cni.auto");
    host.network.call("STATUS", "").ok();
    host.network.check("a", "10.1.0.2/24").ok();
    host.restart_daemon().await;
    becomes("east/block-of-n1 node/east/n1", async || owners(&server).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_lost_its_namespace_is_freed_and_nothing_else_even_after_a_wipe() {
    let (server, [host, _], _files) = start().await;
    for sandbox in ["dead", "later", "live"] {
        host.add(sandbox, "");
    }
    host.network.add("unseen");
    let in_block = host.network.with("name", "own").with("ipam pool", "blocks").with("ipam mode", "node-block");
    let fixed = |sandbox| host.try_add_on(&in_block, sandbox, "IP=10.2.0.9");
    fixed("leased").ok();
    assert_error(fixed("rival"), 101, "is held by");

    ["dead", "leased"].iter().for_each(|sandbox| fs::remove_file(host.netns(sandbox)).unwrap());
    becomes("east/block-of-n1 east/later east/live east/unseen", async || owners(&server).await).await;
    becomes(Some(0), async || fixed("rival").code).await;

    fs::rename(host.network.data_dir(), host.network.folder.path().join("wiped")).unwrap();
    host.wait_for_daemon().await;
    host.add("new", "");
    fs::remove_file(host.netns("later")).unwrap();
    becomes("east/block-of-n1 east/live east/new east/unseen", async || owners(&server).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_restore_a_pool_waits_until_every_node_has_recorded_its_addresses() {
    let (mut server, [first, mut second], _files) = start().await;
    first.add("ended", "IP=10.1.0.7");
    let backup = server.ctl("export --token-file root").ok();
    first.del("ended");
    second.add("successor", "IP=10.1.0.7");
    first.add("new", "");
    let in_block = first.network.with("name", "own").with("ipam pool", "blocks").with("ipam mode", "node-block");
    first.try_add_on(&in_block, "brief", "").ok();
    in_block.del("brief");
    let before = owners(&server).await;

    second.daemon.kill();
    restore(&mut server, &backup).await;
    server.ctl("pool resume lan --token-file root").fails(6, &["all of cluster east", "stays paused"]);
    server.client_with(ROOT).report_nodes("east", vec!["n1".into(), "n2".into()]).await.unwrap();
    let awaited = async || server.ctl("pool get lan -o json --token-file root").json()["awaitedNodes"].clone();
    becomes(json!([{"cluster": "east", "node": "n2", "reason": "its host has not called"}]), awaited).await;
    assert_mentions(server.ctl("pool get lan --token-file root").ok(), &["yet to report", "east/n2"]);
    for line in ["resume lan", "resume --all", "reopen lan"] {
        let refused = server.ctl(&format!("pool {line} --token-file root"));
        assert_eq!((refused.code, refused.stderr.matches("east/n2").count()), (Some(6), 1), "{}", refused.stderr);
    }
    server.ctl("pool resume lan --force --dry-run --token-file root").ok();
    server.ctl("pool resume east-pods --token-file root").ok();

    second.restart_daemon().await;
    becomes(Value::Null, awaited).await;
    assert_eq!(owners(&server).await, before);
    server.ctl("pool resume --all --token-file root").ok();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root; run tests/run"]
async fn a_cached_result_keeps_an_address_and_brings_it_back_when_all_else_is_lost() {
    let (mut server, [mut host, _], _files) = start().await;
    let backup = server.ctl("export --token-file root").ok();
    host.network.mount_results();
    host.restart_daemon().await;
    let cache = |sandbox, address| {
        let config = json!({"name": "net", "plugins": [host.network.config]});
        host.network.cache_with(sandbox, json!({"ips": [{"address": address}]}), &config, None);
    };
    cache("cached", host.add("cached", ""));
    host.add("dead", "");
    ["cached", "dead"].iter().for_each(|sandbox| fs::remove_file(host.netns(sandbox)).unwrap());
    becomes("east/cached", async || owners(&server).await).await;

    host.daemon.kill();
    fs::remove_dir_all(host.network.data_dir()).unwrap();
    restore(&mut server, &backup).await;
    host.restart_daemon().await;
    becomes("east/cached", async || owners(&server).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root; run tests/run"]
async fn a_daemon_whose_container_sees_another_machine_frees_no_running_pods_address() {
    let (server, [mut host, _], _files) = start().await;
    host.network.mounts = machine("the-containers-boot", "other-firmware", &[]);
    host.restart_daemon().await;
    host.network.mounts.clear();
    host.add("live", "");
    host.add("dead", "");
    fs::remove_file(host.netns("dead")).unwrap();
    becomes(false, async || owners(&server).await.contains("dead")).await;
    assert_eq!(owners(&server).await, "east/live");
    assert_eq!(server.ctl("history --owner-prefix cni/ --token-file root").ok().matches("released").count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root; run tests/run"]
async fn after_a_boot_a_host_serves_from_no_block_until_the_server_has_confirmed_it() {
    let (server, [mut host, _], _files) = start().await;
    server.ctl("adopt node/east/n1 10.3.7.0/24 --token-file root").ok();
    let mut network = host.network.with("ipam pool", "east-pods");
    network.mounts = machine("first-boot", "firmware", &[]);
    assert_eq!(addresses(host.try_add_on(&network, "a", "")), "10.3.7.2/24");

    host.daemon.kill();
    server.ctl("transfer node/east/n1 node/east/n2 --token-file root").ok();
    network.mounts = machine("second-boot", "firmware", &[]);
    assert_error(host.try_add_on(&network.impatient(), "b", STATIC_POD), 11, "server.sock");
    host.restart_daemon().await;
    assert_error(host.try_add_on(&network, "b", ""), 11, "holds no block");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_brings_back_adopted_pods_and_is_not_held_up_by_a_networks_past() {
    let (mut server, [first, second], _files) = start().await;
    let retired = first.network.with("name", "own").with("ipam pool", "blocks").with("ipam mode", "node-block");
    first.try_add_on(&retired, "brief", "").ok();
    retired.del("brief");
    assert_error(first.try_add_on(&retired.with("ipam space", "forbidden"), "typo", ""), 103, "forbidden");
    server.ctl("release --pool blocks --yes --token-file root").ok();
    server.ctl("pool delete blocks --token-file root").ok();
    let token = server.scratch.path().join("root");
    let with_server = first.network.with("ipam server", server.url()).with("ipam tokenFile", token.to_str());
    first.try_add_on(&with_server, "early", "").ok();
    first.add("late", "");

    let backup = server.ctl("export --token-file root").ok();
    second.network.cache("adopted", json!({"ips": [{"address": "10.1.0.77/24"}]}));
    second.network.adopt().ok();
    let before = owners(&server).await;
    restore(&mut server, &backup).await;
    server
        .ctl_with(
            "apply -f - --token-file root",
            "pools: [{name: lan, kind: addresses, ranges: [10.1.0.0/24], paused: false}]",
        )
        .fails(6, &["yet to report"]);
    server.client_with(ROOT).report_nodes("east", vec!["n1".into(), "n2".into()]).await.unwrap();
    becomes(Some(0), async || server.ctl("pool resume lan --token-file root").code).await;
    assert_eq!(owners(&server).await, before);
}
