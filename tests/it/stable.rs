//! Addresses that stay with a StatefulSet's pod or a VM. No controller makes the pods here, and KubeVirt's objects are
//! made by hand.

use serde_json::{Value, json};

use crate::support::{
    Server, becomes,
    host::Host,
    pki::Authority,
    plugin::{addresses, assert_error},
    run,
    site::{self, Site, owners},
};

async fn start() -> (Site, Server, [Host; 2], Authority) {
    let (files, east) = (Authority::new(), Site::start("east").await);
    let server = site::server(&[&east], &files).await;
    let mut hosts = [east.host("n1", &server).await, east.host("n2", &server).await];
    hosts.iter_mut().for_each(|host| host.network = host.network.with("ipam stable", true));
    (east, server, hosts, files)
}

fn owned_by(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"ownerReferences": [{"apiVersion": api_version, "kind": kind, "name": name, "uid": "1", "controller": true}]})
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn a_stateful_sets_pod_keeps_its_address_until_it_is_scaled_away() {
    let (east, server, [n1, mut n2], _files) = start().await;
    let labels = json!({"a": "b"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a"}]}});
    let spec = json!({"replicas": 3, "selector": {"matchLabels": labels}, "template": template});
    east.create(&json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"}, "spec": spec}));
    let pod = |name| east.pod(name, owned_by("apps/v1", "StatefulSet", "db"));
    let _controller = east.controller(&server, "--reclaim-after 500ms");

    // A new sandbox, with the old one's DEL coming late.
    let first = pod("db-0");
    let address = n1.add("a", &first);
    assert_eq!(n1.add("b", &first), address);
    n1.del("a");
    n1.network.check("b", &address).ok();
    let mut second_interface = n1.network.command("ADD", "b");
    second_interface.env("CNI_IFNAME", "net2").env("CNI_ARGS", &first);
    assert_ne!(addresses(run(&mut second_interface, n1.network.config.to_string())), address);
    run(n1.network.command("DEL", "b").env("CNI_IFNAME", "net2"), n1.network.config.to_string()).ok();

    // It moves, and waits until the old sandbox is gone.
    n1.del("b");
    east.delete("pod db-0");
    let second = pod("db-0");
    assert_error(n1.try_add("stale", &first), 11, "a later pod");
    assert_eq!(n2.add("c", &second), address);
    assert_error(n1.try_add("d", &second), 11, "still in use by db-0 on Node n2");
    n1.del("d");
    n2.daemon.kill();
    east.delete("pod db-0");
    let third = pod("db-0");
    becomes(Some(0), async || n1.try_add("e", &third).code).await;
    n2.restart_daemon().await;
    n2.del("c");
    assert_eq!(n1.add("e", &third), address);
    assert_error(n2.try_add("f", &third), 11, "on Node n1");

    server.ctl("allocate cni-stable/east/default/pod/db-2/net --pool lan --cidr 10.1.0.99 --token-file root").ok();
    assert_eq!(n1.add("reserved", &pod("db-2")), "10.1.0.99/24");
    n1.add("one", &pod("db-1"));
    n1.add("web", &format!("{};IP=10.1.0.77", east.pod("web-1", json!({}))));
    n1.del("web");
    assert_eq!(n2.add("web", &format!("{};IP=10.1.0.77", east.pod("web-2", json!({})))), "10.1.0.77/24");
    n2.del("web");

    // db-1 is scaled away, but its pod is still there.
    east.cluster.kubectl("scale statefulset db --replicas 0", "").ok();
    ["e", "one", "reserved"].iter().for_each(|sandbox| n1.del(sandbox));
    east.delete("pod db-0 db-2");
    becomes("pod/db-1 pod/db-2", async || owners(&server).await).await;
    east.delete("statefulset db");
    east.delete("pod db-1");
    becomes("pod/db-2", async || owners(&server).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn a_vm_keeps_its_address_through_a_migration_a_restore_and_a_restart() {
    let (east, mut server, [n1, n2], _files) = start().await;
    for kind in ["VirtualMachine", "VirtualMachineInstance"] {
        let plural = format!("{}s", kind.to_lowercase());
        let version =
            json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
        let spec = json!({"group": "kubevirt.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]});
        let metadata = json!({"name": format!("{plural}.kubevirt.io")});
        east.create(&json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec}));
    }
    east.cluster.kubectl("wait crd --all --for condition=Established", "").ok();
    east.create(&json!({"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachine", "metadata": {"name": "vm"}}));
    let launcher = |name, vm, labels| {
        let mut metadata = owned_by("kubevirt.io/v1", "VirtualMachineInstance", vm);
        metadata["labels"] = labels;
        east.pod(name, metadata)
    };
    let _controller = east.controller(&server, "--reclaim-after 500ms");
    let backup = server.ctl("export --token-file root").ok();

    let address = n1.add("source", &launcher("source", "vm", json!({})));
    let rival = launcher("rival", "vm", json!({}));
    assert_error(n2.try_add("rival", &rival), 11, "still in use by source");
    assert_eq!(n2.add("target", &launcher("target", "vm", json!({"kubevirt.io/migrationJobUID": "1"}))), address);
    n1.del("source");
    assert_error(n1.try_add("rival", &rival), 11, "still in use by target");

    server.process.kill();
    std::fs::remove_dir_all(&server.data_dir).unwrap();
    server.restart().await;
    becomes(Some(0), async || server.ctl_with("import - --token-file root", &backup).code).await;
    becomes(Some(0), async || server.ctl("pool resume lan --token-file root").code).await;
    assert_error(n1.try_add("rival", &rival), 11, "still in use by target");

    // The other VM shows that the controller has had its turn.
    n2.del("target");
    n1.add("other", &launcher("other", "never-defined", json!({})));
    n1.del("other");
    east.delete("pod source rival target other");
    becomes("vm/vm", async || owners(&server).await).await;
    assert_eq!(n1.add("restarted", &launcher("restarted", "vm", json!({}))), address);

    east.delete("virtualmachine vm");
    n1.del("restarted");
    east.delete("pod restarted");
    becomes("", async || owners(&server).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root and kube-apiserver; run tests/run"]
async fn a_stable_pod_passes_check_after_its_hosts_records_are_lost() {
    let (east, _server, [mut host, _], _files) = start().await;
    let result = host.try_add("a", &east.pod("db-0", owned_by("apps/v1", "StatefulSet", "db"))).json();
    let address = result["ips"][0]["address"].as_str().unwrap().to_owned();
    host.network.cache("a", result);
    host.network.mount_results();
    std::fs::remove_dir_all(host.network.data_dir().join("state")).unwrap();
    host.network.check("a", &address).ok();
}
