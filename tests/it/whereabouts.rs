//! `cidrd-agent from-whereabouts` against a real API server. The tests write what Multus and whereabouts would.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use cidrd::{AllocateRequest, Reason};
use serde_json::{Value, json};

use crate::support::{Ran, Server, assert_mentions, becomes, blocks, cluster::Cluster, run, signer::Signer, words};

const GROUP: &str = "whereabouts.cni.cncf.io";
const V4_POOL: &str = "10.7.0.0-24";
const REFUSAL: &str = "has moved to cidrd";

struct World {
    cluster: Cluster,
    server: Server,
}

fn config(ipam: Value) -> String {
    format!("{:#}", json!({"cniVersion": "1.0.0", "type": "macvlan", "ipam": ipam}))
}

fn storage() -> String {
    config(json!({
        "type": "whereabouts", "range": "10.7.0.0/24", "range_start": "10.7.0.10", "range_end": "10.7.0.15",
        "exclude": ["10.7.0.14/32"], "gateway": "10.7.0.1", "ipRanges": [{"range": "fd00:7::/64"}], "log_level": "debug",
    }))
}

fn entry(pod: &str) -> Value {
    json!({"id": format!("c-{pod}"), "podref": format!("default/{pod}"), "ifname": "net1"})
}

fn record(kind: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "namespace": "kube-system"});
    json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": kind, "metadata": metadata, "spec": spec})
}

impl World {
    /// The pod `web` has .10, `gone` had .11, and `lost` has .12, which whereabouts has forgotten.
    async fn start() -> Self {
        let world = Self { cluster: Cluster::start().await, server: Server::start("").await };
        for (group, version, kind, plural) in [
            ("k8s.cni.cncf.io", "v1", "NetworkAttachmentDefinition", "network-attachment-definitions"),
            (GROUP, "v1alpha1", "IPPool", "ippools"),
            (GROUP, "v1alpha1", "OverlappingRangeIPReservation", "overlappingrangeipreservations"),
        ] {
            let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
            world.apply(&json!({
                "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
                "metadata": {"name": format!("{plural}.{group}")},
                "spec": {
                    "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                    "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
                },
            }));
        }
        world.kubectl("wait --for condition=Established crd --all").ok();
        world.kubectl("create serviceaccount default").ok();
        world.cluster.join("n1").await;
        world.network("storage", &storage());
        world.pod("web", &["10.7.0.10", "fd00:7::1"]);
        world.pod("lost", &["10.7.0.12"]);
        let allocations = json!({"10": entry("web"), "11": entry("gone")});
        world.apply(&record("IPPool", V4_POOL, json!({"range": "10.7.0.0/24", "allocations": allocations})));
        world.apply(&record(
            "IPPool",
            "fd00-7---64",
            json!({"range": "fd00:7::/64", "allocations": {"1": entry("web")}}),
        ));
        world
    }

    fn kubectl(&self, line: &str) -> Ran {
        self.cluster.kubectl(line, "")
    }

    fn apply(&self, object: &Value) {
        self.cluster.kubectl("apply --server-side --force-conflicts -f -", &object.to_string()).ok();
    }

    fn network(&self, name: &str, config: &str) {
        let (version, kind) = ("k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition");
        self.apply(
            &json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": {"config": config}}),
        );
    }

    fn pod(&self, name: &str, addresses: &[&str]) {
        let status = json!([{"name": "default/storage", "interface": "net1", "ips": addresses}]).to_string();
        self.apply(&json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": name, "annotations": {"k8s.v1.cni.cncf.io/network-status": status}},
            "spec": {"nodeName": "n1", "containers": [{"name": "a", "image": "a"}]},
        }));
    }

    fn definition(&self, name: &str) -> Value {
        self.kubectl(&format!("get network-attachment-definitions {name} -o json")).json()
    }

    fn set_entry(&self, offset: u32, entry: Value, flags: &str) -> Ran {
        let patch = json!({"spec": {"allocations": {offset.to_string(): entry}}});
        self.kubectl(&format!("-n kube-system patch ippool {V4_POOL} --type merge -p '{patch}' {flags}"))
    }

    fn entries(&self, pool: &str) -> Value {
        self.kubectl(&format!("-n kube-system get ippool {pool} -o json")).json()["spec"]["allocations"].take()
    }

    fn try_create(&self, object: &Value) -> Ran {
        self.cluster.kubectl("create --dry-run=server -f -", &object.to_string())
    }

    fn whereabouts_can_grant(&self) -> bool {
        let ran = self.set_entry(99, entry("new"), "--dry-run=server");
        assert!(ran.code == Some(0) || ran.stderr.contains(REFUSAL), "{ran:?}");
        ran.code == Some(0)
    }

    async fn cidrd_may_grant(&self) -> bool {
        match self.server.client().validate_only(true).allocate(AllocateRequest::new("new").pool("storage")).await {
            Err(error) if matches!(error.reason(), Reason::PoolPaused | Reason::PoolNotFound) => false,
            Err(error) if error.reason() == Reason::PoolExhausted => true,
            outcome => outcome.map(|_| true).unwrap(),
        }
    }

    fn run(&self, flags: &str) -> Ran {
        run(&mut self.cluster.agent_command(&self.server, &format!("from-whereabouts {flags}")), "")
    }

    /// Kills it as soon as it reports a step.
    async fn kill_after(&self, step: &str, flags: &str) {
        let mut command = self.cluster.agent_command(&self.server, &format!("from-whereabouts {flags}"));
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let was_reported = BufReader::new(child.stdout.take().unwrap()).lines().any(|it| it.unwrap().starts_with(step));
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(was_reported, "it never said {step:?}");
        assert!(!(self.cidrd_may_grant().await && self.whereabouts_can_grant()), "both can grant after {step:?}");
    }

    async fn addresses(&self) -> Vec<String> {
        let mut held = Vec::from_iter(self.server.held().await.into_values());
        held.sort();
        held
    }
}

const ADOPTED: [&str; 3] = ["10.7.0.10/32,fd00:7::1/128", "10.7.0.11/32", "10.7.0.12/32"];

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn a_network_moves_with_its_addresses_and_whereabouts_can_only_release() {
    let world = World::start().await;
    let shown = [
        "storage: 10.7.0.10-10.7.0.15, fd00:7::/64; in subnet-10.7.0.0-24; excluding 10.7.0.14",
        "10.7.0.10, fd00:7::1: pod default/web",
        "10.7.0.11: pod default/gone, which is gone",
        r#"default/storage: {"type":"cidrd-cni","pool":"storage"}"#,
        "default/storage: log_level: ",
    ];
    assert_mentions(world.run("").ok(), &shown);
    assert!(world.server.client().list_pools(None).await.unwrap().items.is_empty() && world.whereabouts_can_grant());
    assert_eq!(world.definition("storage")["spec"]["config"], storage());

    world.run("--apply").ok();
    assert_eq!(world.addresses().await, ADOPTED);
    let definition = world.definition("storage");
    assert_eq!(definition["metadata"]["annotations"]["cidrd.io/whereabouts-config"], storage());
    assert_mentions(&definition["spec"]["config"], &["cidrd-cni", "macvlan"]);
    let allocate = async |owner| world.server.client().allocate(AllocateRequest::new(owner).pool("storage")).await;
    let first = allocate("a").await.unwrap();
    assert_eq!((&*blocks(&first), first.blocks[0].gateway), ("10.7.0.13/32,fd00:7::2/128", "10.7.0.1".parse().ok()));
    assert_mentions(blocks(&allocate("b").await.unwrap()), &["10.7.0.15/32"]);
    assert_eq!(allocate("c").await.unwrap_err().reason(), Reason::PoolExhausted);

    world.set_entry(13, entry("new"), "").fails(1, &[REFUSAL]);
    world.set_entry(11, json!({"id": "another-sandbox"}), "").fails(1, &[REFUSAL]);
    let reservation = |name| record("OverlappingRangeIPReservation", name, json!({"podref": "a/b"}));
    let pool = |name, range| record("IPPool", name, json!({"range": range, "allocations": {"1": entry("new")}}));
    for fenced in [reservation("10.7.0.13"), reservation("fd00-7--9"), pool("10.7.0.0-23", "10.7.0.0/23")] {
        world.try_create(&fenced).fails(1, &[REFUSAL]);
    }
    for free in [
        reservation("10.8.0.13"),
        reservation("red-10.7.0.13"),
        pool("10.8.0.0-24", "10.8.0.0/24"),
        pool("fd00-8---64", "fd00:8::/64"),
        pool("red-10.7.0.0-24", "10.7.0.0/24"),
    ] {
        world.try_create(&free).ok();
    }

    // Its DEL goes to whereabouts, so only the pods controller can free it.
    let _agent = world.cluster.agent(&world.server, "--controllers pods --reclaim-after 200ms");
    world.set_entry(10, Value::Null, "").ok();
    world.kubectl("delete pod web --force").ok();
    becomes("", async || world.server.held_by("cni/kubernetes/n1/whereabouts/storage/c-web/net1").await).await;
    let leaks = async || world.server.ctl("list -l cidrd.io/suspected-leak").ok().contains("10.7.0.11");
    becomes(true, leaks).await;
    assert!(world.addresses().await.contains(&"10.7.0.12/32".into()));

    let sliced =
        json!({"type": "whereabouts", "range": "10.8.0.0/24", "node_slice_size": "/28", "network_name": "red"});
    world.network("sliced", &config(sliced));
    world.apply(&pool("red-n1-10.8.0.16-28", "10.8.0.16/28"));
    assert_mentions(world.run("--apply").ok(), &["10.8.0.17: pod default/new", "resumed sliced"]);
    world.try_create(&pool("red-n2-10.8.0.32-28", "10.8.0.32/28")).fails(1, &[REFUSAL]);
    world.try_create(&pool("n2-10.8.0.32-28", "10.8.0.32/28")).ok();
    world.run("--back --apply").fails(1, &["node_slice_size"]);

    world.server.ctl("pool update storage --paused").ok();
    assert_mentions(world.run("--apply").ok(), &["Nothing to do"]);
    assert!(!world.cidrd_may_grant().await, "an operator's pause stays");
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn a_move_that_is_killed_in_either_direction_goes_on_and_renumbers_no_pod() {
    let world = World::start().await;
    for step in ["paused", "fenced", "rewrote"] {
        // The last kill may have come too late to leave anything to rewrite.
        world.network("storage", &storage());
        world.kill_after(step, "--apply").await;
    }
    world.run("--apply").ok();
    assert_eq!(world.addresses().await, ADOPTED);

    // A new pod gets the address of a stale entry, and a printer is given one too.
    world.server.ctl("release --owner-prefix cni/kubernetes/unknown/ --yes").ok();
    let request =
        AllocateRequest::new("cni/kubernetes/n1/host/storage/c-new/net1").label("cidrd.io/pod", "default/new");
    let uid = {
        world.pod("new", &["10.7.0.11", "fd00:7::2"]);
        world.kubectl("get pod new -o jsonpath={.metadata.uid}").ok()
    };
    let granted = world.server.client().allocate(request.label("cidrd.io/pod-uid", uid).pool("storage")).await.unwrap();
    assert_eq!(blocks(&granted), "10.7.0.11/32,fd00:7::2/128");
    world.server.ctl("adopt printer 10.7.0.13").ok();
    let held = world.addresses().await;

    assert_mentions(world.run("--back").ok(), &["10.7.0.11: pod default/new", "10.7.0.13: printer"]);
    assert!(world.cidrd_may_grant().await);
    for step in ["paused", "gave"] {
        world.kill_after(step, "--back --apply").await;
    }
    world.run("--back --apply").ok();
    becomes(true, async || world.whereabouts_can_grant()).await;
    assert!(!world.cidrd_may_grant().await);
    let (entries, definition) = (world.entries(V4_POOL), world.definition("storage"));
    let pods = ["10", "11", "12", "13"].map(|offset| entries[offset]["podref"].as_str().unwrap());
    assert_eq!(pods, ["default/web", "default/new", "default/lost", ""]);
    assert_eq!(world.entries("fd00-7---64"), json!({"1": entry("web"), "2": entry("new")}));
    let reserved = world.kubectl("-n kube-system get overlappingrangeipreservations fd00-7--2 -o json").json();
    assert_eq!(reserved["spec"]["podref"], "default/new");
    assert_eq!(
        (&definition["spec"]["config"], &definition["metadata"]["annotations"]),
        (&storage().into(), &Value::Null)
    );
    assert_eq!(world.kubectl("get validatingadmissionpolicies,validatingadmissionpolicybindings -o name").ok(), "");
    assert_mentions(world.run("--back --apply").ok(), &["Nothing to do"]);

    world.set_entry(15, entry("later"), "").ok();
    world.run("--apply").ok();
    assert_eq!(world.addresses().await, [&held[..], &["10.7.0.15/32".into()]].concat());
    assert!(world.cidrd_may_grant().await && !world.whereabouts_can_grant());
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn a_move_that_could_harm_a_pod_is_refused_before_whereabouts_is_stopped() {
    let mut world = World::start().await;
    world.pod("twin", &["10.7.0.10"]);
    world.run("--apply").fails(1, &["pods default/web and default/twin both have 10.7.0.10"]);
    world.kubectl("delete pod twin --force").ok();

    world.network("other", &config(json!({"type": "whereabouts", "range": "10.7.0.100-10.7.0.200/24"})));
    world.run("--apply --network default/storage").fails(2, &["default/other, default/storage share a subnet"]);
    world.run("--apply --network storage").fails(2, &["storage is not one of"]);
    let addresses = json!([{"address": "10.8.0.7/24"}]);
    world.network("other", &config(json!({"type": "whereabouts", "range": "10.8.0.0/24", "addresses": addresses})));
    world.run("--apply").fails(1, &["--drop-static-addresses"]);

    world.server.ctl("pool create taken 10.7.0.128/25 --kind addresses").ok();
    world.run("--apply --network default/storage").fails(1, &["overlaps", "taken"]);
    world.server.ctl("pool delete taken").ok();

    let chart = "template cidrd deploy/helm/cidrd -n kube-system --set cni.auto=true --set cni.pools={wb-*} \
                 --set server.nodeName=n1 -s templates/cni.yaml -s templates/cni-access.yaml";
    let objects = run(words("helm", chart).current_dir(env!("CARGO_MANIFEST_DIR")), "").ok();
    world.cluster.kubectl("apply -f -", &objects).ok();
    world.run("--apply --network default/storage").fails(1, &["the hosts may not use pool storage"]);
    world.run("--apply --cluster-name east").fails(2, &["the chart's clusterName is kubernetes"]);
    assert!(world.server.client().list_pools(None).await.unwrap().items.is_empty());

    let access = world.server.scratch.path().join("access.yaml");
    let callers = "issuers: [{name: own, audience: cidrd, keys_file: keys}]\ncallers:\n\
        - {name: host, role: host, issuer: own, subject: 'system:serviceaccount:a:b', cluster: kubernetes, pools: [wb-*]}\n\
        - {name: admin, role: admin, token: a-token-for-the-admin}\n";
    std::fs::write(&access, callers).unwrap();
    std::fs::write(access.with_file_name("keys"), Signer::keys(&[&Signer::new()])).unwrap();
    std::fs::write(access.with_extension("token"), "a-token-for-the-admin").unwrap();
    world.server.flags = format!("--access-file {}", access.display());
    world.server.restart().await;
    let flags = format!(
        "--apply --network default/storage --pool-prefix wb- --token-file {}",
        access.with_extension("token").display()
    );
    world.run(&flags).fails(2, &["waits for kubernetes (its pods controller has not said"]);
    assert!(world.whereabouts_can_grant());
    assert_eq!(world.definition("storage")["spec"]["config"], storage());
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn a_run_after_a_restore_brings_back_what_the_backup_lacks() {
    let mut world = World::start().await;
    world.server.ctl("pool create lan 10.7.0.0/24 fd00:7::/64 --kind addresses --gateway 10.7.0.1").ok();
    let before_the_move = world.server.ctl("export").ok();
    world.run("--apply").ok();
    let after_the_move = world.server.ctl("export").ok();
    assert_mentions(world.run("--back --apply").ok(), &["kube-system/10.7.0.0-24"]);
    becomes(true, async || world.whereabouts_can_grant()).await;
    world.set_entry(13, entry("later"), "").ok();
    world.pod("later", &["10.7.0.13"]);
    world.run("--apply").ok();
    let held = world.addresses().await;
    assert_eq!(held, [&ADOPTED[..], &["10.7.0.13/32"]].concat());

    for (backup, said, may_grant) in
        [(after_the_move, "left storage paused", false), (before_the_move, "resumed storage", true)]
    {
        world.server.process.kill();
        std::fs::remove_dir_all(&world.server.data_dir).unwrap();
        world.server.restart().await;
        world.server.ctl_with("import -", &backup).ok();
        assert_mentions(world.run("--apply").ok(), &[said]);
        assert_eq!((&world.addresses().await, world.cidrd_may_grant().await), (&held, may_grant));
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn an_adopted_address_is_freed_once_its_pod_has_a_new_sandbox() {
    let world = World::start().await;
    world.run("--apply").ok();
    let uid = world.kubectl("get pod web -o jsonpath={.metadata.uid}").ok();
    let request = AllocateRequest::new("cni/kubernetes/n1/host/storage/c-rebooted/net1").pool("storage");
    let request = request.label("cidrd.io/pod", "default/web").label("cidrd.io/pod-uid", uid);
    world.server.client().allocate(request).await.unwrap();
    let _agent = world.cluster.agent(&world.server, "--controllers pods --reclaim-after 200ms");
    becomes("", async || world.server.held_by("cni/kubernetes/n1/whereabouts/storage/c-web/net1").await).await;
    assert_eq!(world.addresses().await, ["10.7.0.11/32", "10.7.0.12/32", "10.7.0.13/32,fd00:7::2/128"]);
}

#[tokio::test]
async fn a_pool_that_has_not_moved_is_resumed_only_by_name_and_force() {
    let server = Server::start("").await;
    let stages = ["moved", "moving", "moving-back", "moved-back"];
    for (at, stage) in stages.iter().enumerate() {
        server.ctl(&format!("pool create {stage} 10.{at}.0.0/16 --paused --label cidrd.io/whereabouts={stage}")).ok();
    }
    for line in ["pool resume --all", "pool resume --all --force"] {
        let ran = server.ctl(line);
        assert_mentions(&ran.stderr, &["pool moving stays paused", "pool moved-back stays paused"]);
        ran.ok();
    }
    server.ctl("allocate a --pool moved").ok();
    for stage in &stages[1..] {
        for verb in ["resume", "reopen"] {
            server.ctl(&format!("pool {verb} {stage}")).fails(6, &["from-whereabouts", "--force"]);
        }
        server.ctl(&format!("allocate {stage} --pool {stage}")).fails(6, &["paused"]);
        server.ctl(&format!("pool resume {stage} --force")).ok();
        server.ctl(&format!("allocate {stage} --pool {stage}")).ok();
    }
}
