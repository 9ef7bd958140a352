//! cidrd-cni and the CNI specification.

use serde_json::{Value, json};

use crate::support::{
    Server, assert_mentions,
    pki::Authority,
    plugin::{self, MODES, Network, addresses, assert_error},
    run,
};

#[tokio::test]
async fn each_version_has_its_result_shape() {
    let server = plugin::server("").await;
    for (mode, net) in MODES.into_iter().zip([1, 2]) {
        let network = Network::new(&server, mode).with("ipam routes", json!([{"dst": "0.0.0.0/0", "mtu": 1400}]));
        let network = network.with("ipam dns", json!({"nameservers": ["10.96.0.10"], "search": ["svc"]}));
        for version in ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"] {
            let mut expected = json!({
                "cniVersion": version,
                "ips": [
                    {"address": format!("10.{net}.0.2/20"), "gateway": format!("10.{net}.0.1")},
                    {"address": format!("fd0{net}::2/64"), "gateway": format!("fd0{net}::1")},
                ],
                "routes": [if version == "1.1.0" { json!({"dst": "0.0.0.0/0", "mtu": 1400}) } else { json!({"dst": "0.0.0.0/0"}) }],
                "dns": {"nameservers": ["10.96.0.10"], "search": ["svc"]},
            });
            if version.starts_with('0') {
                (expected["ips"][0]["version"], expected["ips"][1]["version"]) = ("4".into(), "6".into());
            }
            let network = network.with("cniVersion", version);
            assert_eq!(network.call("ADD", "a").json(), expected);
            assert_eq!(network.with("prevResult", expected).call("CHECK", "a").code == Some(0), version >= "0.4.0");
            assert_eq!(network.call("STATUS", "").code == Some(0), version == "1.1.0");
            assert_eq!(network.call("VERSION", "").json()["cniVersion"], version);
        }
        let other = network.with("prevResult", json!({"ips": [{"address": "10.9.9.9/24"}]}));
        assert_error(other.call("CHECK", "a"), 102, "10.9.9.9");
        assert_error(other.call("CHECK", "unknown"), 102, "no address");
    }
}

#[tokio::test]
async fn a_fixed_address_comes_by_all_three_conventions() {
    let server = plugin::server("").await;
    for (mode, net) in MODES.into_iter().zip([1, 2]) {
        let network = Network::new(&server, mode);
        let with_args = |network: &Network, container, args: String| {
            run(network.command("ADD", container).env("CNI_ARGS", args), network.config.to_string())
        };
        let runtime = network.with("runtimeConfig ips", json!([format!("fd0{net}::7/64"), format!("10.{net}.0.7/20")]));
        assert_eq!(runtime.add("a"), format!("10.{net}.0.7/20,fd0{net}::7/64"));
        assert_error(runtime.call("ADD", "thief"), 101, "net/a/eth0");
        let args = network.with("args cni ips", json!([format!("10.{net}.0.8")]));
        assert_eq!(
            addresses(with_args(&args, "b", format!("IP=10.{net}.0.99"))),
            format!("10.{net}.0.8/20,fd0{net}::2/64")
        );
        let variable = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web;IP=10.{net}.0.9");
        assert_eq!(addresses(with_args(&network, "c", variable)), format!("10.{net}.0.9/20,fd0{net}::3/64"));
        assert_error(with_args(&network, "d", format!("IP=10.{net}.0.1")), 101, &format!("10.{net}.0.1"));
        assert_error(with_args(&network, "d", "IP=banana".into()), 4, "banana");
    }
    assert_mentions(
        server.ctl("whois 10.1.0.9").ok(),
        &["cidrd.io/pod=shop/web", "cidrd.io/network=net", "cidrd.io/hostname="],
    );
}

#[tokio::test]
async fn a_bad_call_gets_the_specifications_code_and_names_the_key() {
    let server = plugin::server("").await;
    let network = Network::new(&server, "cluster-wide");
    let cases = [
        ("cniVersion", json!("0.2.0"), 1, "0.2.0"),
        ("name", json!("../x"), 7, "name"),
        ("ipam", Value::Null, 7, "ipam"),
        ("ipam", json!({"pool": "x"}), 7, "server"),
        ("ipam server", json!("ftp://x"), 7, "ipam.server"),
        ("ipam pool", json!("missing"), 7, "ipam.pool"),
        ("ipam pool", json!("node-block"), 7, "ipam.pool"),
        ("ipam mode", json!("node-block"), 7, "ipam.pool"),
        ("ipam datadir", json!("/x"), 7, "datadir"),
        ("ipam dataDir", json!("relative"), 7, "ipam.dataDir"),
        ("ipam dataDir", json!("/proc/none"), 5, "/proc/none"),
        ("ipam timeout", json!("soon"), 7, "ipam.timeout"),
        ("ipam routes", json!([{"dst": "10.0.0.1/8"}]), 7, "ipam.routes[0].dst"),
        ("args cni ips", json!(["10.1.0.5", "10.1.0.6"]), 7, "args.cni.ips"),
    ];
    for (container, (path, value, code, part)) in cases.into_iter().enumerate() {
        assert_error(network.with(path, value).call("ADD", &container.to_string()), code, part);
    }
    assert_error(network.call("ADD", ""), 4, "CNI_CONTAINERID");
    assert_error(network.call("PUT", "a"), 4, "CNI_COMMAND");
    assert_error(run(&mut network.command("ADD", "a"), "{"), 6, "JSON");
    assert_eq!(server.held().await.len(), 0);
}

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
    assert_error(network.with("prevResult ips", json!([])).call("CHECK", "b"), 102, "has lost");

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
    assert_error(network.with("prevResult ips", json!([])).call("CHECK", "a"), 102, "has lost");
    assert_eq!(server.held().await.len(), 1);
    assert_eq!(network.add("b"), "10.2.0.3/20,fd02::3/64");
    assert_error(late.call("ADD", "b"), 11, "paused");
    assert_eq!(server.held().await.len(), 2);
}

#[tokio::test]
async fn a_refusal_is_not_taken_for_a_silent_server() {
    let files = Authority::new();
    let access = files.write("access.yaml", "callers: [{name: cni, role: allocator, token: a-token-of-some-length}]");
    let token = files.write("token", "a-token-of-some-length");
    let server = Server::start(&format!("--pool node-block=10.2.0.0/16 --access-file {access}")).await;
    let network = Network::new(&server, "node-block").with("ipam tokenFile", token);
    network.add("a");
    files.write("token", "a-token-that-was-revoked");
    assert_error(network.call("ADD", "b"), 103, "token is not known");
}
