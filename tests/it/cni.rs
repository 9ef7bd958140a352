//! cidrd-cni and the CNI specification.

use serde_json::{Value, json};

use crate::support::{
    Server, assert_mentions,
    pki::Authority,
    plugin::{self, MODES, Network, PLUGIN, addresses, assert_error},
    run, words,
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
                "routes": [{"dst": "0.0.0.0/0", "mtu": 1400}],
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
        for (version, echoed) in [(json!("0.2.0"), "0.2.0"), (json!(""), "0.1.0"), (Value::Null, "0.1.0")] {
            let expected = json!({
                "cniVersion": echoed,
                "ip4": {"ip": format!("10.{net}.0.2/20"), "gateway": format!("10.{net}.0.1"), "routes": [{"dst": "0.0.0.0/0"}]},
                "ip6": {"ip": format!("fd0{net}::2/64"), "gateway": format!("fd0{net}::1"), "routes": []},
                "dns": {"nameservers": ["10.96.0.10"], "search": ["svc"]},
            });
            let added = network.with("cniVersion", version).call("ADD", "a");
            assert_mentions(&added.stderr, &["ipam.routes[0]", "only dst and gw"]);
            assert_eq!(added.json(), expected);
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
        ("cniVersion", json!("2.0.0"), 1, "2.0.0"),
        ("cniVersion", json!(1.0), 7, "cniVersion"),
        ("Name", json!("other"), 7, "name: is given twice"),
        ("name", json!("../x"), 7, "name"),
        ("ipam", Value::Null, 7, "ipam"),
        ("ipam", json!({"pool": "x"}), 7, "server"),
        ("ipam server", json!("ftp://x"), 7, "ipam.server"),
        ("ipam pool", json!("missing"), 7, "ipam.pool"),
        ("ipam pool", json!("node-block"), 7, "ipam.pool"),
        ("ipam mode", json!("node-block"), 7, "ipam.pool"),
        ("ipam pool", Value::Null, 7, "ipam.pool: is required"),
        ("ipam data_dir", json!("/x"), 7, "data_dir"),
        ("ipam datadir", json!("/x"), 7, "ipam.dataDir: is given twice"),
        ("ipam subnet", json!("10.1.0.0/20"), 7, "ipam.subnet"),
        ("ipam gateway", json!("10.1.0.1"), 7, "ipam.gateway"),
        ("ipam resolvConf", json!("/none"), 7, "ipam.resolvConf"),
        ("ipam dataDir", json!("relative"), 7, "ipam.dataDir"),
        ("ipam dataDir", json!("/proc/none"), 5, "/proc/none"),
        ("ipam timeout", json!("soon"), 7, "ipam.timeout"),
        ("ipam routes", json!([{"dst": "10.0.0.1"}]), 7, "ipam.routes[0].dst"),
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
async fn what_has_no_effect_gets_a_warning() {
    let server = plugin::server("").await;
    server.ctl("adopt stray 192.168.0.0/24").ok();
    let network = Network::new(&server, "node-block");
    let stderr = |network: &Network, arguments| {
        let added = run(network.command("ADD", "a").env("CNI_ARGS", arguments), network.config.to_string());
        assert_eq!(added.code, Some(0), "{}", added.stdout);
        // Without root, the plugin also warns that it cannot use the machine's own folders.
        added.stderr.lines().filter(|line| !line.contains("Permission denied")).collect::<String>()
    };
    assert_eq!(stderr(&network, "IgnoreUnknown=true;K8S_POD_NAME=a;K8S_POD_UID=1;"), "");
    assert_mentions(stderr(&network, "GATEWAY=10.2.0.9;IP"), &["GATEWAY=10.2.0.9", "not KEY=VALUE"]);
    assert_mentions(stderr(&network, "IgnoreUnknown=1;ip=10.2.0.9"), &["written IP"]);
    assert_mentions(stderr(&network.with("args cni ips", json!(["10.2.0.2"])), "IP=10.2.0.9"), &["overrides"]);
    assert_mentions(stderr(&network.with("ipam serverName", "cidrd"), ""), &["ipam.serverName"]);
    let stray = network.with("ipam blockOwner", "stray");
    assert_mentions(stderr(&stray, ""), &["ipam.pool", "no effect"]);
    assert_eq!(stderr(&stray.with("ipam pool", Value::Null), ""), "");
}

#[tokio::test]
#[ignore = "needs root, to make /run read-only in a mount namespace; run tests/run"]
async fn a_host_id_that_cannot_be_copied_gets_a_warning() {
    let server = plugin::server("").await;
    let mut network = Network::new(&server, "cluster-wide");
    network.mounts = "/bin/mount -n -t tmpfs -o ro none /run".into();
    let added = network.call("ADD", "a");
    assert_mentions(&added.stderr, &["/run/cidrd-cni", "ID has no copy"]);
    added.ok();
    network.mounts.clear();
    assert_eq!(network.call("ADD", "b").stderr, "");
}

#[test]
fn each_command_for_people_has_help() {
    for (line, part) in [("--help", "adopt"), ("adopt --help", "RESULTS_DIR"), ("install --help", "--and-wait")] {
        assert_mentions(run(&mut words(PLUGIN, line), "").ok(), &[part]);
    }
    run(&mut words(PLUGIN, "adopt --dry-run net.conf"), "").fails(2, &["--dry-run"]);
    assert_error(run(&mut words(PLUGIN, ""), ""), 4, "--help");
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
