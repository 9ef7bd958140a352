//! cidrd-cni serves the networks that host-local serves, or names the key that it cannot express.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::support::{
    Server, assert_mentions,
    plugin::{self, Network, assert_error},
    run,
};

/// A host that has 10.2.0.0/29 and fd02::/125.
async fn host() -> (Server, Network) {
    let server = plugin::server("").await;
    server.ctl("adopt node 10.2.0.0/29 fd02::/125").ok();
    let network = Network::new(&server, "node-block").with("ipam blockOwner", "node");
    (server, network)
}

fn with_keys(network: &Network, keys: &Value) -> Network {
    keys.as_object()
        .unwrap()
        .iter()
        .fold(network.with("name", "net"), |all, (path, value)| all.with(path, value.clone()))
}

/// Go and we differ on whether to write an empty list or object.
fn without_empty(value: Value) -> Value {
    let Value::Object(fields) = value else { return value };
    let fields = fields.into_iter().map(|(key, value)| (key, without_empty(value)));
    fields.filter(|(_, value)| *value != json!([]) && *value != json!({})).collect()
}

#[tokio::test]
#[ignore = "needs the CNI plugins; run tests/run"]
async fn every_result_is_host_locals_until_the_range_is_full() {
    let (server, _) = host().await;
    let resolv_conf = server.scratch.path().join("resolv.conf");
    let text = "# note\nnameserver 10.0.0.53\r\n nameserver fe80::1%eth0\n;nameserver 10.9.9.9\ndomain a\ndomain b\n\
                search c d\nsearch e\noptions ndots:5 rotate\nsortlist x\ndomain";
    fs::write(&resolv_conf, text).unwrap();
    let (v4, v6) = ("10.2.0.0/29", "fd02::/125");
    let routes = json!([{"dst": "10.9.8.7/16", "gw": "10.2.0.6"}, {"dst": "::/0"}]);
    let networks = [
        json!({"ipam subnet": v4, "ipam routes": routes, "ipam resolvConf": resolv_conf}),
        json!({"ipam ranges": [[{"subnet": v6}], [{"subnet": v4}]], "ipam routes": routes}),
        json!({"ipam subnet": v4, "ipam rangeStart": "10.2.0.3", "ipam rangeEnd": "10.2.0.5", "ipam gateway": "10.2.0.4"}),
        json!({"ipam ranges": [[{"subnet": v6, "gateway": "fe80::1"}], [{"subnet": v4, "gateway": "169.254.1.1"}]]}),
        json!({"ipam ranges": [[{"subnet": v4, "rangeStart": "10.2.0.5"}, {"subnet": v4, "rangeEnd": "10.2.0.3"}]]}),
        json!({"ipam subnet": v4, "runtimeConfig ipRanges": [[{"subnet": v6}]]}),
        json!({"ipam Ranges": [[{"SUBNET": v4, "rangestart": "10.2.0.4", "Gateway": ""}]], "ipam Routes": [{"Dst": v4}]}),
        json!({"ipam subnet": v4, "ipam routes": null, "ipam ranges": null, "ipam resolvConf": ""}),
        json!({"ipam subnet": v4, "RuntimeConfig IPs": ["10.2.0.5/24"]}),
    ];
    for keys in &networks {
        // Debian's host-local predates 1.1.0, whose results have the shape of 1.0.0.
        for version in ["", "0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0"] {
            let ours = Network::new(&server, "node-block").with("ipam blockOwner", "node").with("cniVersion", version);
            let ours = with_keys(&ours, keys);
            let theirs = ours.with("ipam dataDir", ours.folder.path().join("host-local").to_str());
            let both = |command, container: &str| {
                let mut host_local = Command::new(plugin::reference_plugins().join("host-local"));
                host_local.envs([("CNI_COMMAND", command), ("CNI_CONTAINERID", container), ("CNI_IFNAME", "eth0")]);
                host_local.envs([("CNI_NETNS", "/none"), ("CNI_PATH", "/none")]);
                let [expected, got] = [run(&mut host_local, theirs.config.to_string()), ours.call(command, container)]
                    .map(|ran| (ran.code == Some(0)).then(|| without_empty(ran.stdout.parse().unwrap_or_default())));
                assert_eq!(got, expected, "{command} {container} in version {version:?} of {keys}");
                got.is_some()
            };
            assert!(both("ADD", "first") && both("DEL", "first"), "{version:?} of {keys}");
            assert!((0..8).any(|pod| !both("ADD", &pod.to_string())));
        }
    }
}

#[tokio::test]
async fn ranges_narrow_the_hosts_blocks() {
    let (server, network) = host().await;
    let flannel = network.with("ipam ranges", json!([[{"subnet": "10.2.0.0/29"}]]));
    assert_eq!(flannel.add("a"), "10.2.0.2/29");
    let mut any_host = network.with("IPAM", network.config["ipam"].clone()).with("IPAM Gateway", "fe80::1");
    any_host.config.as_object_mut().unwrap().remove("ipam");
    assert_eq!(
        any_host.call("ADD", "b").json()["ips"],
        json!([{"address": "10.2.0.3/29", "gateway": "10.2.0.1"}, {"address": "fd02::1/125", "gateway": "fe80::1"}])
    );

    // With no blockOwner, the host asks the pool for the subnet.
    let own_block = || Network::new(&server, "node-block").with("ipam subnet", "10.2.7.0/24");
    assert_eq!(own_block().add("a"), "10.2.7.2/24");
    assert_error(own_block().call("ADD", "a"), 101, "10.2.7.0/24");
}

#[tokio::test]
async fn the_runtimes_ranges_alone_stop_no_pod() {
    let (server, borrowing) = host().await;
    let networks = [
        (Network::new(&server, "cluster-wide"), "10.1.0.2/20,fd01::2/64"),
        (Network::new(&server, "node-block"), "10.2.16.2/20,fd02:0:0:1::2/64"),
        (borrowing, "10.2.0.2/29,fd02::2/125"),
    ];
    for (network, expected) in networks {
        for ranges in [json!([[{"subnet": "10.9.0.0/24"}]]), json!([[]]), json!("banana")] {
            let network = network.with("runtimeConfig ipRanges", ranges);
            let added = network.call("ADD", "a");
            assert_mentions(&added.stderr, &["runtimeConfig.ipRanges", "ignored"]);
            assert_eq!(plugin::addresses(added), expected);
            network.check("a", expected).ok();
            network.call("STATUS", "").ok();
        }
    }
}

#[tokio::test]
async fn a_range_that_cidrd_cannot_serve_is_refused_by_its_key() {
    let (_server, network) = host().await;
    let (ours, other) = (json!({"subnet": "10.2.0.0/29"}), json!({"subnet": "10.2.1.0/29"}));
    for (keys, part) in [
        (json!({"ipam ranges": [[other]]}), "ipam.ranges[0]: is for 10.2.1.0/29, but the host has 10.2.0.0/29"),
        (json!({"ipam subnet": "10.2.0.0/30"}), "ipam.subnet: is for 10.2.0.0/30"),
        (json!({"runtimeConfig ipRanges": [[other]], "ipam gateway": "fe80::1"}), "runtimeConfig.ipRanges[0]: is for"),
        (json!({"ipam ranges": [[ours], [other]]}), "ipam.ranges[1]: asks for a second IPv4 address"),
        (json!({"ipam ranges": [[ours, other]]}), "ipam.ranges[0]: has a second subnet"),
        (json!({"ipam ranges": [[ours, {"subnet": "fd02::/125"}]]}), "ipam.ranges[0]: mixes"),
        (json!({"ipam ranges": [[]]}), "ipam.ranges[0]: is empty"),
        (json!({"ipam subnet": "10.2.0.0/31"}), "no room"),
        (json!({"ipam subnet": "10.2.0.1/29"}), "ipam.subnet"),
        (json!({"ipam rangeEnd": "10.2.0.9"}), "rangeEnd 10.2.0.9 is not in 10.2.0.0/29"),
        (json!({"ipam rangeStart": "10.2.0.5", "ipam rangeEnd": "10.2.0.4"}), "rangeStart is after rangeEnd"),
        (json!({"ipam dns": {}, "ipam resolvConf": "/etc/resolv.conf"}), "give only one"),
    ] {
        assert_error(with_keys(&network, &keys).call("ADD", "a"), 7, part);
    }
    assert_eq!(network.add("a"), "10.2.0.2/29,fd02::2/125");
}
