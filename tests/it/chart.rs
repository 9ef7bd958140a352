//! The chart and the manifests, on a real API server with the real controllers and scheduler, and no pod network.

use std::fs;

use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Config,
    api::{Patch, PatchParams},
    config::Kubeconfig,
};
use serde_json::json;

use crate::support::{
    Process, Ran, assert_mentions, becomes, cluster::Cluster, kubelet::Kubelet, netns::Lan, pki::Authority, run, words,
};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
const NODES: [&str; 2] = ["first", "second"];
const TOKEN: &str = "a-token-of-some-length";

struct Site {
    _controllers: [Process; 2],
    cluster: Cluster,
    lan: Lan,
}

impl Site {
    /// Two Nodes that are not ready, of which the first `control_planes` have that role.
    async fn start(control_planes: usize) -> Self {
        let (cluster, lan) = (Cluster::start().await, Lan::new(NODES.len()));
        let common = format!("--leader-elect=false --secure-port 0 --kubeconfig {}", cluster.kubeconfig.display());
        let _controllers = [
            words("kube-controller-manager", &format!("--controllers statefulset,daemonset,serviceaccount {common}")),
            words("kube-scheduler", &common),
        ]
        .map(|mut command| Process::spawn(&mut command));
        for (at, name) in NODES.into_iter().enumerate() {
            let role = if at < control_planes { "node-role.kubernetes.io/control-plane" } else { "worker" };
            let taints = [role, "node.cloudprovider.kubernetes.io/uninitialized"];
            let node = json!({
                "metadata": {"labels": {role: "", "kubernetes.io/os": "linux"}},
                "spec": {"taints": taints.map(|key| json!({"key": key, "effect": "NoSchedule"}))},
                "status": {"allocatable": {"cpu": "1", "memory": "1Gi", "pods": "10"}},
            });
            cluster.create(name, node).await;
            lan.hosts[at].forward(6443, cluster.address.clone());
        }
        Self { _controllers, cluster, lan }
    }

    fn kubelet(&self, at: usize) -> Kubelet<'_> {
        let disk = tempfile::tempdir().unwrap();
        Kubelet {
            cluster: &self.cluster,
            node: NODES[at],
            address: Lan::address(at),
            network: &self.lan.hosts[at],
            disk,
        }
    }

    fn helm(&self, line: &str) {
        run(words("helm", &format!("{line} -n kube-system")).env("KUBECONFIG", &self.cluster.kubeconfig), "").ok();
    }

    fn install(&self, values: &str) {
        self.helm(&format!("install cidrd {DEPLOY}/helm/cidrd --set {values}"));
    }

    /// Creates the Secrets of remote access, and returns cidrctl's flags for it.
    fn secure(&self, authority: &Authority) -> String {
        let (certificate, key) = authority.issue("cidrd");
        let access = authority.write("access.yaml", &format!("callers: [{{name: ann, role: admin, token: {TOKEN}}}]"));
        let ca = authority.path("ca.crt");
        let tls = format!("cidrd-tls --from-file tls.crt={certificate} --from-file tls.key={key} --from-file {ca}");
        for secret in [tls, format!("cidrd-access --from-file {access}")] {
            self.cluster.kubectl(&format!("-n kube-system create secret generic {secret}"), "").ok();
        }
        format!("--ca-file {ca} --server-name cidrd --token-file {}", authority.write("token", TOKEN))
    }

    /// Runs cidrctl on the second host.
    fn ctl(&self, server: usize, line: &str) -> Ran {
        let line =
            format!("{} --server https://{} --timeout 60s {line}", crate::support::CIDRCTL, Lan::address(server));
        run(&mut self.lan.hosts[1].command(&line), "")
    }

    fn agent_may(&self, what: &str) -> bool {
        let line = format!("auth can-i --as system:serviceaccount:kube-system:cidrd-agent {what}");
        self.cluster.kubectl(&line, "").stdout.trim() == "yes"
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, helm and a control plane; run tests/run"]
async fn one_command_serves_a_cluster_and_so_do_the_manifests() {
    let site = Site::start(1).await;
    let (cluster, kubelet) = (&site.cluster, site.kubelet(0));
    site.install("clusterCIDR=10.32.0.0/12");
    let mut pod = kubelet.start("server").await;
    pod.becomes_ready().await;
    let served = [cluster.served("first").await, cluster.served("second").await];
    assert_mentions(pod.exec("cidrctl list"), &[&served[0], &served[1]]);

    cluster.join_with("stray", "172.16.0.0/24").await;
    cluster.warns("stray", "CIDROutsidePool", &[]).await;
    cluster.delete("stray").await;
    becomes(false, async || pod.exec("cidrctl list").contains("stray")).await;
    assert!(!pod.containers[1].log().contains("forbidden"));
    assert!(!site.agent_may("delete nodes") && !site.agent_may("patch nodes --subresource status"));
    let listening = kubelet.network.run("ss -Hltn");
    let mut addresses: Vec<_> = listening.lines().map(|line| line.split_whitespace().nth(3).unwrap()).collect();
    addresses.sort();
    assert_eq!(addresses, ["0.0.0.0:6443", "127.0.0.1:7432", "127.0.0.1:7433"], "the API is only on the socket");

    drop(pod);
    site.helm("uninstall cidrd");
    cluster.kubectl("-n kube-system delete pod cidrd-0 --force", "").ok();
    cluster.kubectl(&format!("apply -k {DEPLOY}/kustomize"), "").ok();
    // As on another host, the data is not there.
    let kubelet = site.kubelet(0);
    let mut pod = kubelet.start("server").await;
    pod.becomes_ready().await;
    assert_eq!(cluster.serve("third").await, "10.32.2.0/24");
    assert_mentions(pod.exec("cidrctl list"), &[&served[0], &served[1]]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, helm and a control plane; run tests/run"]
async fn the_values_turn_each_part_on_and_the_publisher_is_confined() {
    let (site, authority) = (Site::start(1).await, Authority::new());
    let (cluster, first, second) = (&site.cluster, site.kubelet(0), site.kubelet(1));
    let credentials = site.secure(&authority);
    second.network.ip("address add 2001:db8:b::2/64 dev eth0");
    site.install(
        "clusterCIDR={10.32.0.0/12,fd00:10::/48},serviceCIDR=10.96.0.0/16,agent.nodeMaskSizeIPv4=25,\
         agent.ipv6Source=host-prefix,publisher.enabled=true,apiServer.host=192.0.2.1,cni.enabled=true,\
         remote.enabled=true,remote.clientCertificates=true,server.nodeName=first,backup.enabled=true,backup.every=1s,\
         monitoring.enabled=true,monitoring.dashboard=true,monitoring.controllerManagerMetrics=true",
    );
    let mut server = first.start("server").await;
    let (publisher, _installer) = (second.start("publisher").await, second.start("cni").await);
    server.becomes_ready().await;
    assert_eq!(cluster.served("second").await, "10.32.0.0/25,2001:db8:b:0:1::/80");
    assert_mentions(site.ctl(0, &format!("{credentials} list")).ok(), &["10.32.0.0/25"]);
    assert_mentions(second.network.run("curl -s --noproxy * 192.0.2.1:7433/metrics"), &["node_ipam_controller_"]);
    becomes(true, async || second.host_path("/opt/cni/bin/cidrd-cni").exists()).await;
    let backups = || fs::read_dir(first.host_path("/var/lib/cidrd-backups")).unwrap().flatten();
    let has_grant = |path| fs::read_to_string(path).is_ok_and(|backup| backup.contains("10.32.0.0/25"));
    becomes(true, async || backups().any(|file| has_grant(file.path()))).await;

    let kubeconfig = cluster.kubeconfig_for(&format!("https://{}", cluster.address), &publisher.token());
    let config = Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig).unwrap(), &Default::default()).await;
    let nodes = Api::<Node>::all(config.unwrap().try_into().unwrap());
    let patch = async |node, patch: serde_json::Value| {
        let outcome = nodes.patch(node, &PatchParams::default().dry_run(), &Patch::Merge(patch)).await;
        outcome.err().map(|refusal| refusal.to_string()).unwrap_or_default()
    };
    let ours = json!({"metadata": {"annotations": {"cidrd.io/host-prefixes": "2001:db8:c::2/64"}}});
    becomes(true, async || patch("first", ours.clone()).await.contains("only the Node that it runs on")).await;
    assert_eq!(patch("second", ours).await, "");
    for other in [
        json!({"metadata": {"annotations": {"cidrd.io/pool": "x"}}}),
        json!({"metadata": {"labels": {"worker": null}}}),
        json!({"metadata": {"finalizers": ["example.com/hold"]}}),
        json!({"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "x", "uid": "x"}]}}),
        json!({"spec": {"unschedulable": true}}),
    ] {
        assert_mentions(patch("second", other).await, &["only the annotation"]);
    }
}

#[cfg(all(feature = "etcd", feature = "aws", feature = "gcp"))]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, helm and a control plane; run tests/run"]
async fn replicas_on_two_nodes_share_one_store() {
    let (site, authority) = (Site::start(2).await, Authority::new());
    let (cluster, first, second) = (&site.cluster, site.kubelet(0), site.kubelet(1));
    let credentials = site.secure(&authority);
    site.lan.hosts.iter().for_each(|host| host.forward(2379, cluster.etcd.url.replace("http://", "")));
    site.install(
        "clusterCIDR=10.32.0.0/12,etcd.endpoints={http://127.0.0.1:2379},etcd.replicas=2,remote.enabled=true,\
         agent.cloudAllocator=true,agent.extraArgs={--leader-elect-lease-duration=4s,--leader-elect-renew-deadline=3s,--leader-elect-retry-period=1s},\
         agent.env[0].name=GCE_METADATA_HOST,agent.env[0].value=127.0.0.1:1,\
         agent.env[1].name=AWS_EC2_METADATA_DISABLED --set-string agent.env[1].value=true",
    );
    assert!(site.agent_may("patch nodes --subresource status"));
    let mut leader = first.start("server").await;
    leader.becomes_ready().await;
    let before = cluster.serve("a").await;
    let mut follower = second.start("server").await;
    follower.becomes_ready().await;
    assert_mentions(site.ctl(1, &format!("{credentials} get node/kubernetes/a")).ok(), &[&before]);
    drop(leader);
    assert_ne!(cluster.serve("b").await, before);
}

#[test]
#[ignore = "needs helm; run tests/run"]
fn values_that_cannot_work_are_refused_with_the_cause() {
    let render = |values: &str| run(&mut words("helm", &format!("template {DEPLOY}/helm/cidrd --set {values}")), "");
    render("clusterName=a").fails(1, &["set clusterCIDR"]);
    for (values, cause) in [
        ("clusterCidr=10.0.0.0/8", "clusterCidr"),
        ("clusterCIDR=10.0.0.0", "clusterCIDR"),
        ("etcd.replicas=2", "one writer"),
        ("remote.enabled=true", "when the pod moves"),
        ("publisher.enabled=true", "apiServer.host"),
        ("monitoring.agentPort=7432", "must differ"),
    ] {
        render(&format!("clusterCIDR=10.0.0.0/8,{values}")).fails(1, &[cause]);
    }
    assert!(!render("clusterCIDR=10.0.0.0/8,agent.enabled=false").ok().contains("[cidrd-agent]"));
    let operator = "clusterCIDR=10.0.0.0/8,monitoring.enabled=true,monitoring.prometheusOperator=true";
    assert_mentions(render(operator).ok(), &["kind: PodMonitor", "alert: CidrdDown"]);
}

#[test]
#[ignore = "needs helm; run tests/run"]
fn the_manifests_are_those_of_the_chart() {
    let rendered = run(&mut words(&format!("{DEPLOY}/render"), ""), "").ok();
    let committed = fs::read_to_string(format!("{DEPLOY}/kustomize/cidrd.yaml")).unwrap();
    assert!(rendered == committed, "run deploy/render >deploy/kustomize/cidrd.yaml");
}
