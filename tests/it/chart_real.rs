//! The chart and its image on real kubelets, installed and run by the manual's own commands.

use std::net::IpAddr;

use serde_json::Value;

use crate::support::{
    assert_disjoint, assert_mentions, becomes, cidr,
    manual::{Example, Shell, examples},
    nodes::Nodes,
};

const NODES: [&str; 2] = ["node1", "node2"];
pub const CTL: &str = "kubectl -n kube-system exec cidrd-0 -- cidrctl";

pub struct Site {
    pub admin: Shell,
    pub nodes: Nodes,
}

impl Site {
    pub fn start(settings: &str) -> Self {
        let nodes = Nodes::start(settings);
        Self { admin: nodes.shell("node1"), nodes }
    }

    /// Follows the install page up to the choice of a mode.
    async fn install() -> Self {
        let mut site = Self::start("");
        // As on hosts that were set up from a tarball with its owners.
        site.nodes.shell("node2").run("chown 1001:1001 /opt/cni/bin; chmod 755 /opt/cni/bin").await;
        site.admin.run("install -d -o 1001 -g 1001 -m 700 /var/lib/cidrd").await;
        site.admin.follow(&examples("install.md", "Give Nodes", "Give pods")).await;
        site.admin.follow(&examples("own-credentials.md", "1. Make", "3a.")).await;
        let ranges = site.admin.run("kubectl get nodes -o jsonpath='{.items[*].spec.podCIDRs[*]}'; echo").await;
        assert_eq!(ranges.split_whitespace().count(), 4, "{ranges}");
        assert_disjoint(ranges.split_whitespace().map(cidr));
        site
    }

    async fn on_each_node(&self, example: &Example) {
        for node in NODES {
            self.nodes.shell(node).follow(std::slice::from_ref(example)).await;
        }
    }

    /// Writes the page's network at the newest CNI version that the Nodes have, since only 1.1.0 has STATUS.
    pub async fn configure_network(&mut self, example: &Example) {
        let versions = self.json("CNI_COMMAND=VERSION /opt/cni/bin/bridge </dev/null").await;
        let newest = versions["supportedVersions"].as_array().unwrap().last().unwrap().to_string();
        assert_mentions(&example.commands, &["\"1.0.0\""]);
        self.on_each_node(&Example { commands: example.commands.replace("\"1.0.0\"", &newest), ..example.clone() })
            .await;
        self.admin.follow(&examples("own-credentials.md", "4. Check", "")).await;
    }

    pub async fn json(&mut self, command: &str) -> Value {
        serde_json::from_str(&self.admin.run(command).await).unwrap()
    }

    pub async fn create_pod(&mut self, name: &str, node: &str) {
        let spec = format!(r#"{{"spec": {{"nodeName": "{node}", "terminationGracePeriodSeconds": 1}}}}"#);
        self.admin.run(&format!("kubectl run {name} --image localhost/busybox:1 --overrides '{spec}'")).await;
    }

    /// Waits for a pod to run, and returns its IPv4 and IPv6 address.
    pub async fn addresses(&mut self, pod: &str) -> [IpAddr; 2] {
        self.admin.run(&format!("kubectl wait pod/{pod} --for condition=Ready --timeout 110s")).await;
        let pod = self.json(&format!("kubectl get pod {pod} -o json")).await;
        let addresses = [0, 1].map(|at| pod["status"]["podIPs"][at]["ip"].as_str().unwrap().parse::<IpAddr>().unwrap());
        assert!(addresses[0].is_ipv4() && addresses[1].is_ipv6(), "{addresses:?}");
        addresses
    }

    /// Starts a pod, and checks that the server names `holder` for both of its addresses.
    pub async fn start_pod(&mut self, name: &str, node: &str, holder: &str) -> [IpAddr; 2] {
        self.create_pod(name, node).await;
        let addresses = self.addresses(name).await;
        for address in addresses {
            assert_mentions(self.admin.run(&format!("{CTL} whois {address}")).await, &[holder]);
        }
        addresses
    }

    /// Changes if a Node was not ready, or the pod `a` or `b` was disturbed, for however short a time.
    async fn health(&mut self) -> String {
        let ready = r#"{.status.conditions[?(@.type=="Ready")]['status','lastTransitionTime']}"#;
        let pod = "{.metadata['uid','deletionTimestamp']} {.status.podIPs} {.status.containerStatuses[*].state}";
        let each = |fields| format!("-o jsonpath={:?}", format!(r#"{{range .items[*]}}{fields}{{"\n"}}{{end}}"#));
        let nodes = each(format!("{{.metadata.name}} {ready} {{.spec.podCIDRs}}"));
        let pods = each(format!("{{.metadata.name}} {ready} {pod}"));
        self.admin.run(&format!("kubectl get nodes {nodes}; kubectl get pods a b {pods}")).await
    }

    /// A kubelet asks its runtime for the network's status every 5 seconds, and reports its own every 10. After five
    /// more answers, the API server knows of any failure.
    async fn let_kubelets_check_the_network(&mut self) {
        let mut checks = async |node| {
            let metrics = format!("kubectl get --raw /api/v1/nodes/{node}/proxy/metrics");
            let series = r#"kubelet_runtime_operations_duration_seconds_count{operation_type="status"}"#;
            let line = self.admin.run(&format!("{metrics} | grep -F '{series}'")).await;
            line.split_whitespace().last().unwrap().parse::<u32>().unwrap()
        };
        for (node, before) in NODES.into_iter().zip([checks(NODES[0]).await, checks(NODES[1]).await]) {
            becomes(true, async || checks(node).await >= before + 5).await;
        }
    }

    async fn stop_server(&mut self) {
        self.admin.run("kubectl -n kube-system scale statefulset/cidrd --replicas 0").await;
        self.admin.run("kubectl -n kube-system wait pod/cidrd-0 --for delete --timeout 110s").await;
        self.let_kubelets_check_the_network().await;
    }

    async fn start_server(&mut self) {
        self.admin.run("kubectl -n kube-system scale statefulset/cidrd --replicas 1").await;
        self.admin.run("kubectl -n kube-system rollout status statefulset/cidrd").await;
    }

    /// Replaces the server's pod and the plugin on every Node.
    async fn upgrade(&mut self) {
        for node in NODES {
            self.nodes.shell(node).run("ctr -n k8s.io images tag localhost/cidrd:0.2.0 localhost/cidrd:0.3.0").await;
        }
        self.admin.follow(&examples("operations.md", "Upgrade", "Back up")).await;
        let images = "kubectl -n kube-system get pods -o jsonpath='{.items[*].spec.containers[*].image}'; echo";
        assert_eq!(self.admin.run(images).await.trim(), ["localhost/cidrd:0.3.0"; 4].join(" "));
        self.let_kubelets_check_the_network().await;
    }
}

#[tokio::test]
#[ignore = "needs root, kubelets and the image; run tests/run"]
async fn node_block_pods_run_through_an_outage_and_an_upgrade() {
    let mut site = Site::install().await;
    site.configure_network(&examples("own-credentials.md", "3a.", "3b.")[0]).await;
    let a = site.start_pod("a", "node1", "node/kubernetes/node1").await;
    let b = site.start_pod("b", "node2", "node/kubernetes/node2").await;
    let healthy = site.health().await;
    assert_eq!(healthy.matches(" True ").count(), 4, "{healthy}");

    site.stop_server().await;
    assert_eq!(site.health().await, healthy);
    site.create_pod("during", "node2").await;
    let during = site.addresses("during").await;
    for address in during {
        site.admin.run(&format!("kubectl exec b -- ping -c 1 -w 30 {address}")).await;
    }
    site.start_server().await;

    site.upgrade().await;
    let after = site.start_pod("after", "node2", "node/kubernetes/node2").await;
    assert_disjoint([a, b, during, after].concat().into_iter().map(Into::into));
    assert_eq!(site.health().await, healthy);
    site.admin.follow(&examples("operations.md", "Monitor", "")).await;
}

#[tokio::test]
#[ignore = "needs root, kubelets and the image; run tests/run"]
async fn cluster_wide_pods_run_through_an_outage_an_upgrade_and_a_restore() {
    let mut site = Site::install().await;
    let steps = examples("own-credentials.md", "3b.", "4. Check");
    site.admin.follow(&steps[..1]).await;
    site.configure_network(&steps[1]).await;
    let a = site.start_pod("a", "node1", "pod=default/a").await;
    let b = site.start_pod("b", "node2", "pod=default/b").await;
    site.start_pod("leaving", "node2", "pod=default/leaving").await;
    let healthy = site.health().await;
    assert_eq!(healthy.matches(" True ").count(), 4, "{healthy}");
    site.admin.follow(&examples("operations.md", "Back up", "Restore")).await;

    site.stop_server().await;
    assert_eq!(site.health().await, healthy);
    for address in b {
        site.admin.run(&format!("kubectl exec a -- ping -c 1 -w 30 {address}")).await;
    }
    site.admin.run("kubectl delete pod leaving").await;
    site.create_pod("during", "node2").await;
    site.start_server().await;
    let during = site.addresses("during").await;
    becomes(false, async || site.admin.run(&format!("{CTL} list")).await.contains("pod=default/leaving")).await;

    site.upgrade().await;
    let after = site.start_pod("after", "node1", "pod=default/after").await;
    assert_eq!(site.health().await, healthy);

    // The backup has neither `during` nor `after`.
    let restore = examples("operations.md", "Restore", "Monitor");
    let [first @ .., adopt, resume] = &restore[..] else { panic!("the restore has too few steps") };
    site.admin.follow(first).await;
    site.on_each_node(adopt).await;
    site.admin.follow(std::slice::from_ref(resume)).await;
    let restored = site.start_pod("restored", "node2", "pod=default/restored").await;
    assert_disjoint([a, b, during, after, restored].concat().into_iter().map(Into::into));
    assert_mentions(site.admin.run(&format!("{CTL} list")).await, &["pod=default/during", "pod=default/after"]);
    assert_eq!(site.health().await, healthy);
}

#[tokio::test]
#[ignore = "needs root, kubelets and the image; run tests/run"]
async fn the_chart_works_on_hosts_without_ipv4() {
    let mut site = Site::start("IPV6_ONLY=1");
    let in_ipv6 = |mut examples: Vec<Example>| {
        for example in &mut examples {
            example.commands = example.commands.replace("10.32.0.0/12,", "").replace("172.30.0.1", "[fd00:30::1]");
        }
        examples
    };
    site.admin.follow(&in_ipv6(examples("install.md", "Give Nodes", "Give pods"))[..1]).await;
    site.admin.follow(&examples("own-credentials.md", "1. Make", "3a.")).await;
    site.configure_network(&in_ipv6(examples("own-credentials.md", "3a.", "3b."))[0]).await;
    site.create_pod("a", "node2").await;
    site.admin.run("kubectl wait pod/a --for condition=Ready --timeout 110s").await;
    let address = site.admin.run("kubectl get pod a -o jsonpath='{.status.podIP}'; echo").await;
    assert_mentions(site.admin.run(&format!("{CTL} whois {address}")).await, &["node/kubernetes/node2"]);
    site.admin.follow(&in_ipv6(examples("operations.md", "Monitor", "Uninstall"))).await;

    // Replicas find each other, etcd and the API server by IPv6 addresses.
    let etcd = "http://[fd00:30::1]:3379";
    site.admin
        .run(&format!(
            "etcd --data-dir /var/lib/cidrd-etcd --listen-client-urls {etcd} --advertise-client-urls {etcd} \
               --listen-peer-urls http://127.0.0.1:3380 &>/var/log/cidrd-etcd.log &
             kubectl label node node2 node-role.kubernetes.io/control-plane=
             helm upgrade cidrd deploy/helm/cidrd -n kube-system --wait --reuse-values --set server.nodeName= \
               --set cni.auto=true \
               --set 'etcd.endpoints={{{etcd}}},etcd.replicas=2,apiServer.host=[fd00:30::1]'"
        ))
        .await;
    for pod in ["cidrd-0", "cidrd-1"] {
        let list = format!("kubectl -n kube-system exec {pod} -- cidrctl list");
        becomes(true, async || site.admin.run(&list).await.contains("node/kubernetes/node2")).await;
    }
    // The hosts reach either replica with their own tokens, beside the callers of the access file.
    site.admin.run("kubectl -n kube-system rollout status daemonset/cidrd-cni").await;
    let logs = "kubectl -n kube-system logs -l app.kubernetes.io/component=cni --tail 50 || true";
    becomes(2, async || site.admin.run(logs).await.matches("the server has all of this host's").count()).await;
}

#[tokio::test]
#[ignore = "needs root, a kubelet and grpcurl; run tests/run"]
async fn the_access_page_prints_what_it_shows() {
    let mut site = Site::start("");
    site.admin.follow(&examples("own-credentials.md", "1. Make", "2. Open")[..1]).await;
    site.admin.follow(&examples("access.md", "Serve other hosts", "Choose a role")).await;
}
