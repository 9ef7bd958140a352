//! cidrd-cni under the real cnitool and bridge plugin, in network namespaces.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::support::{
    Ran, Server, assert_mentions,
    netns::Netns,
    plugin::{self, MODES, Network, PLUGIN},
    run, words,
};

struct Host {
    netns: Netns,
    network: Network,
}

impl Host {
    fn new(server: &Server, mode: &str) -> Self {
        let netns = Netns::new();
        netns.forward(7431, server.address.clone());
        let host = Self { netns, network: Network::new(server, mode).with("ipam server", "127.0.0.1:7431") };
        host.configure(&host.network.config["ipam"]);
        host
    }

    fn configure(&self, ipam: &Value) {
        let list = json!({"cniVersion": "1.0.0", "name": "net", "plugins": [{"type": "bridge", "isGateway": true, "ipam": ipam}]});
        fs::write(self.network.folder.path().join("net.conflist"), list.to_string()).unwrap();
    }

    /// Runs a command with the host's folder in place of /var/lib, where cnitool keeps its results.
    fn run(&self, line: &str) -> Ran {
        let folder = self.network.folder.path().display();
        let plugins = [plugin::reference_plugins(), Path::new(PLUGIN).with_file_name("")];
        let mut command = self.netns.command(&format!("sh -ec 'mount --bind {folder} /var/lib; exec {line}'"));
        run(command.env("NETCONFPATH", "/var/lib").env("CNI_PATH", std::env::join_paths(plugins).unwrap()), "")
    }

    fn cnitool(&self, verb: &str, pod: &Netns) -> Ran {
        self.run(&format!("cnitool {verb} net /run/netns/{}", pod.0))
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, cnitool and the CNI plugins; run tests/run"]
async fn two_pods_on_a_bridge_ping_each_other_in_both_modes() {
    let server = plugin::server("").await;
    for mode in MODES {
        let (host, pods) = (Host::new(&server, mode), [Netns::new(), Netns::new()]);
        let given = pods.each_ref().map(|pod| plugin::addresses(host.cnitool("add", pod)));
        for (pod, other) in pods.iter().zip(given.iter().rev()) {
            assert_eq!(other.split(',').count(), 2);
            other
                .split(',')
                .for_each(|address| drop(pod.run(&format!("ping -c 1 -w 30 {}", address.split('/').next().unwrap()))));
            host.cnitool("check", pod).ok();
        }
        pods.iter().for_each(|pod| drop(host.cnitool("del", pod).ok()));
        // A host keeps its block, with no address in use.
        assert_eq!(server.held().await.len(), usize::from(mode == "node-block"));
        assert_eq!(run(words("find", "").arg(host.network.data_dir()).args(["-path", "*/boots/*/a*s/*"]), "").ok(), "");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, cnitool and the CNI plugins; run tests/run"]
async fn a_bridge_and_its_first_pod_differ_on_a_pool_without_a_gateway() {
    let server = Server::start("").await;
    server.ctl("pool create cluster-wide 10.1.0.0/24 fd01::/64 --kind addresses").ok();
    server.ctl("pool create node-block 10.2.0.0/16 fd02::/48").ok();
    for (mode, net) in MODES.into_iter().zip([1, 2]) {
        let (host, pod) = (Host::new(&server, mode), Netns::new());
        assert_eq!(plugin::addresses(host.cnitool("add", &pod)), format!("10.{net}.0.2/24,fd0{net}::2/64"));
        let bridge = host.netns.run("ip -brief address show cni0");
        assert_mentions(bridge, &[&format!(" 10.{net}.0.1/24"), &format!(" fd0{net}::1/64")]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, cnitool and the CNI plugins; run tests/run"]
async fn a_running_pod_keeps_its_address_when_data_dir_is_wiped() {
    let server = plugin::server("").await;
    for (mode, net) in MODES.into_iter().zip([1, 2]) {
        let (host, old, new) = (Host::new(&server, mode), Netns::new(), Netns::new());
        host.cnitool("add", &old).ok();
        fs::remove_dir_all(host.network.data_dir()).unwrap();
        host.cnitool("check", &old).ok();
        assert_eq!(plugin::addresses(host.cnitool("add", &new)), format!("10.{net}.0.3/20,fd0{net}::3/64"));
        host.cnitool("check", &old).ok();
        [old, new].iter().for_each(|pod| drop(host.cnitool("del", pod).ok()));
        assert_eq!(server.held().await.len(), usize::from(mode == "node-block"));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, cnitool and the CNI plugins; run tests/run"]
async fn pods_that_host_local_served_keep_their_addresses() {
    let server = plugin::server("").await;
    server.ctl("adopt this-node 10.2.0.0/20").ok();
    for (mode, net) in MODES.into_iter().zip([1, 2]) {
        let (host, old, new) = (Host::new(&server, mode), Netns::new(), Netns::new());
        host.configure(&json!({"type": "host-local", "subnet": format!("10.{net}.0.0/20")}));
        assert_eq!(plugin::addresses(host.cnitool("add", &old)), format!("10.{net}.0.2/20"));

        let network = host.network.with("ipam blockOwner", (mode == "node-block").then_some("this-node"));
        host.configure(&network.config["ipam"]);
        for _ in 0..2 {
            assert!(host.run(&format!("{PLUGIN} adopt /var/lib/net.conflist")).stderr.contains("adopted 1 attachment"));
        }
        assert!(plugin::addresses(host.cnitool("add", &new)).starts_with(&format!("10.{net}.0.3/20")));
        host.cnitool("check", &old).ok();
        // As CRI-O and Multus do, this DEL goes to the plugin that served the pod. The next ADD notices.
        host.configure(&json!({"type": "host-local", "subnet": format!("10.{net}.0.0/20")}));
        host.cnitool("del", &old).ok();
        host.configure(&network.config["ipam"]);
        for verb in ["del", "add", "del"] {
            host.cnitool(verb, &new).ok();
        }
        assert_eq!(server.held().await.len(), 1);
    }
}
