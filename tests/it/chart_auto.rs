//! The chart's `cni.auto` on real kubelets, by the manual's own commands.

use std::net::IpAddr;

use serde_json::json;

use crate::{
    chart_real::{CTL, Site},
    support::{assert_disjoint, assert_mentions, becomes, manual::examples, run},
};

impl Site {
    fn power(&self, verb: &str, node: &str) {
        run(&mut self.nodes.command(&format!("tests/cluster {verb} target/practice {node}")), "").ok();
    }

    async fn holder(&mut self, address: IpAddr) -> String {
        self.admin.run(&format!("{CTL} list --address {address} -o csv")).await.lines().skip(1).collect()
    }

    /// From the pod `a`.
    async fn reach(&mut self, address: IpAddr) {
        let ping = format!("kubectl exec a -- ping -c 1 -W 1 {address} || true");
        becomes(true, async || self.admin.run(&ping).await.contains("1 packets received")).await;
    }

    /// Waits until `db-0` runs on a Node.
    async fn database_on(&mut self, node: &str) -> [IpAddr; 2] {
        let place = "kubectl get pod db-0 --ignore-not-found -o jsonpath='{.spec.nodeName}'; echo";
        becomes(node, async || self.admin.run(place).await.trim().to_owned()).await;
        self.addresses("db-0").await
    }
}

#[tokio::test]
#[ignore = "needs root, kubelets and the image; run tests/run"]
async fn pods_get_keep_and_give_back_addresses_through_a_move_a_reboot_a_restore_and_a_dead_node() {
    let mut site = Site::start("");
    site.admin.follow(&examples("install.md", "Give Nodes", "Give pods")).await;
    let mut steps = examples("install.md", "1. Turn", "4. Check");
    steps[0].commands = steps[0]
        .commands
        .replace("cni.auto=true", "cni.auto=true,agent.reclaimAfter=5s,cni.extraArgs={--grace=4s,--interval=1s}");
    site.admin.follow(&steps[..2]).await;
    site.configure_network(&steps[2]).await;
    site.admin.follow(&examples("cni-daemon.md", "The daemon", "What a host")).await;
    let a = site.start_pod("a", "node1", "cni/kubernetes/node1/").await;
    let b = site.start_pod("b", "node2", "cni/kubernetes/node2/").await;
    site.admin.run(&format!("kubectl exec a -- ping -c 1 -w 30 {}", b[0])).await;

    // With root on node2, and so with its token.
    let of_a = site.holder(a[0]).await;
    let owner = of_a.split('"').find(|cell| cell.starts_with("cni/")).unwrap();
    let theft = format!("cidrctl --server unix:/var/lib/cni/cidrd/node/server.sock release {owner} || echo exit $?");
    assert_mentions(site.nodes.shell("node2").run(&theft).await, &["\"host/node2\" may not use owner", "exit 10"]);

    site.admin.follow(&examples("stable.md", "Reserve", "Fixed")).await;
    let (labels, container) = (json!({"app": "db"}), json!({"name": "db", "image": "localhost/busybox:1"}));
    let template = json!({"metadata": {"labels": labels}, "spec": {"terminationGracePeriodSeconds": 1, "containers": [container]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let set = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"}, "spec": spec});
    site.admin.run(&format!("kubectl cordon node2; echo '{set}' | kubectl create -f -")).await;
    let db = site.database_on("node1").await;
    assert_eq!(db[0].to_string(), "192.168.9.10");
    site.admin.run("kubectl uncordon node2; kubectl cordon node1; kubectl delete pod db-0").await;
    assert_eq!(site.database_on("node2").await, db);
    site.admin.follow(&examples("operations.md", "Back up", "Restore")).await;

    site.power("kill", "node2");
    site.power("boot", "node2");
    becomes("", async || site.holder(b[0]).await).await;
    site.reach(db[0]).await;
    let on_server = format!("{CTL} list -l cidrd.io/pod=default/b -o csv");
    becomes(3, async || site.admin.run(&on_server).await.lines().count()).await;
    let later = site.start_pod("later", "node1", "pod=default/later").await;
    let list = format!("{CTL} list -o csv | cut -d, -f1-2");
    let before = site.admin.run(&list).await;

    // The backup has `b` as it was before the reboot, and lacks `later`.
    let mut restore = examples("operations.md", "Restore", "Monitor");
    restore[2].output = "... imported ...".into();
    site.admin.follow(&restore[..3]).await;
    assert_mentions(site.admin.run(&format!("{CTL} pool resume lan || true")).await, &["yet to report"]);
    site.admin.follow(&restore[3..4]).await;
    becomes(true, async || site.admin.run(&format!("{CTL} pool resume lan || true")).await.contains(" open")).await;
    becomes(before, async || site.admin.run(&list).await).await;
    let restored = site.start_pod("restored", "node2", "pod=default/restored").await;
    assert_disjoint([a, db, later, restored].concat().into_iter().map(Into::into));

    site.power("kill", "node2");
    site.admin.run("kubectl uncordon node1; kubectl delete node node2; kubectl delete pod db-0 --force").await;
    assert_eq!(site.database_on("node1").await, db);
    becomes(false, async || site.admin.run(&format!("{CTL} list")).await.contains("node2")).await;
    assert_eq!(site.holder(a[0]).await, of_a);
    site.reach(db[0]).await;
}

#[tokio::test]
#[ignore = "needs root, kubelets and the image; run tests/run"]
async fn a_cluster_joins_a_central_server_and_serves_pods_from_its_nodes_blocks() {
    let mut site = Site::start("");
    site.admin.follow(&examples("own-credentials.md", "1. Make", "2. Open")[..1]).await;
    let steps = examples("clusters.md", "Join a central server", "Share one pool");
    site.admin.follow(&steps[..2]).await;
    let tls = "--tls-cert-file tls.crt --tls-key-file tls.key --access-file access.yaml";
    site.admin.run(&format!("export CIDRD_SERVER=unix:/run/central.sock; cidrd --listen 172.30.0.1:7431,$CIDRD_SERVER {tls} &>central.log &")).await;
    site.admin.follow(&steps[2..]).await;

    let mut network = examples("install.md", "3. Name", "4. Check").remove(0);
    network.commands =
        network.commands.replace(r#""macvlan", "master": "eth0""#, r#""bridge", "isDefaultGateway": true"#);
    network.commands = network.commands.replace(r#""lan", "stable": true"#, r#""east-pods""#);
    site.configure_network(&network).await;
    site.create_pod("a", "node2").await;
    site.admin.run("kubectl wait pod/a --for condition=Ready --timeout 110s").await;
    let holder = site.admin.run("cidrctl whois $(kubectl get pod a -o jsonpath='{.status.podIP}')").await;
    assert_mentions(holder, &["node/east/node2"]);

    site.admin.run("cidrctl pool create lan 192.168.8.0/22 --kind addresses --paused").await;
    becomes(true, async || site.admin.run("cidrctl pool resume lan || true").await.contains(" open")).await;
}
