//! What the clusters and people do, for ever. When asked to settle, each stops at a point where it has its addresses.

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::{FutureExt, future::LocalBoxFuture};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    host::Host,
    operator::Reservation,
    oracle::{Held, Life, Prefix},
    runtime::{Network, Pod, Sandbox},
    site::{PODS, Site},
    support::objects::{claim, object},
    system::{System, millis},
};

const STATEFUL_SETS: &str = "/apis/apps/v1/namespaces/default/statefulsets";
const VMS: &str = "/apis/kubevirt.io/v1/namespaces/default/virtualmachines";
const CLAIMS: &str = "/apis/cidrd.io/v1/namespaces/default/addressclaims";
const MACHINE_CLAIMS: &str = "/apis/ipam.cluster.x-k8s.io/v1beta2/namespaces/default/ipaddressclaims";
const MACHINE_ADDRESSES: &str = "/apis/ipam.cluster.x-k8s.io/v1beta2/namespaces/default/ipaddresses";
const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub fn actors<'a>(system: &'a System, random: &mut Rng) -> Vec<LocalBoxFuture<'a, ()>> {
    let mut actors = vec![reservations(system, random.fork(), false).boxed_local()];
    for site in &system.sites {
        let mut load = || Load { system, site, random: random.fork() };
        actors.extend(site.hosts.iter().map(|host| load().host_node(host).boxed_local()));
        actors.extend(["n0", "n1"].map(|name| load().nodes(name).boxed_local()));
        actors.extend(["p0", "p1", "p2"].map(|name| load().pods(name).boxed_local()));
        if !system.setup.is_upgrade {
            actors.extend([load().stateful_sets().boxed_local(), load().vms().boxed_local()]);
            actors.extend([false, true].map(|is_of_machine| load().claims(is_of_machine).boxed_local()));
        }
    }
    if !system.setup.is_upgrade {
        actors.push(reservations(system, random.fork(), true).boxed_local());
    }
    actors
}

pub struct Load<'a> {
    pub system: &'a System,
    pub site: &'a Site,
    pub random: Rng,
}

fn owned_by(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"ownerReferences": [{"apiVersion": api_version, "kind": kind, "name": name, "uid": "1", "controller": true}]})
}

fn containers() -> Value {
    json!([{"name": "a", "image": "a"}])
}

impl<'a> Load<'a> {
    async fn hold(&mut self, life: Life) {
        self.system.hold(life, &mut self.random).await;
    }

    async fn host_node(self, host: &Host) {
        let oracle = &self.system.oracle;
        loop {
            let node = host.node.borrow().clone();
            if oracle.is_live(node.life) && self.site.read_node(oracle, &node).await {
                self.system.rest_while(|| oracle.is_live(node.life)).await;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Nodes with no host, each under the name of the last. Some go before they are served.
    async fn nodes(mut self, name: &str) {
        let oracle = &self.system.oracle;
        loop {
            let node = self.site.create_node(oracle, name, false).await;
            while self.random.u8(..8) > 0 {
                sleep(millis(&mut self.random, 20..300)).await;
                if self.site.read_node(oracle, &node).await {
                    self.hold(node.life).await;
                    break;
                }
            }
            self.site.delete_node(oracle, &node).await;
        }
    }

    async fn pick_host(&mut self, fits: impl Fn(&Host) -> bool) -> &'a Host {
        loop {
            let host = self.random.choice(&self.site.hosts).unwrap();
            if fits(host) && self.system.oracle.is_live(host.pods.get()) {
                return host;
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    async fn create_pod(&self, host: &Host, name: &str, mut metadata: Value) -> Pod {
        metadata["name"] = name.into();
        let spec = json!({"nodeName": host.name, "automountServiceAccountToken": false, "containers": containers()});
        let uid = self.site.create(PODS, json!({"metadata": metadata, "spec": spec})).await;
        Pod { name: name.into(), uid, workload_owner: None, user: None }
    }

    /// As a kubelet does, it tries again.
    async fn start(&mut self, host: &Host, pod: &Pod, network: Network) -> Option<Sandbox> {
        for _ in 0..3 {
            if let Some(sandbox) = host.start_sandbox(&self.system.oracle, pod, network).await {
                return Some(sandbox);
            }
            sleep(2 * RETRY_PAUSE).await;
        }
        None
    }

    /// Runs a pod in one sandbox after another, and deletes it.
    async fn run(&mut self, host: &Host, pod: Pod, network: Network) {
        while let Some(sandbox) = self.start(host, &pod, network).await {
            self.hold(sandbox.life).await;
            host.stop_sandbox(&self.system.oracle, sandbox).await;
            if self.random.u8(..3) > 0 {
                break;
            }
        }
        self.site.delete(PODS, &pod.name).await;
    }

    async fn pods(mut self, name: &str) {
        loop {
            let host = self.pick_host(|_| true).await;
            let (pod, network) =
                (self.create_pod(host, name, json!({})).await, *self.random.choice(host.networks()).unwrap());
            self.run(host, pod, network).await;
        }
    }

    /// Pods that start one after another, at a moment that a fault has chosen.
    pub async fn burst(self, host: &Host, networks: &[Network]) {
        let (oracle, mut started) = (&self.system.oracle, Vec::new());
        for &network in networks {
            let pod = self.create_pod(host, &format!("burst-{}", oracle.next_serial()), json!({})).await;
            started.push((host.start_sandbox(oracle, &pod, network).await, pod));
        }
        self.system.audit().await;
        for (sandbox, pod) in started {
            if let Some(sandbox) = sandbox {
                host.stop_sandbox(oracle, sandbox).await;
            }
            self.site.delete(PODS, &pod.name).await;
        }
    }

    async fn stateful_sets(mut self) {
        let labels = json!({"a": "b"});
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers()}});
        let spec = json!({"replicas": 1, "selector": {"matchLabels": labels}, "template": template});
        loop {
            let name = format!("db{}", self.random.u8(..3));
            self.site.create(STATEFUL_SETS, object("apps/v1", "StatefulSet", &name, spec.clone())).await;
            for _ in 0..self.random.u8(1..4) {
                let host = self.pick_host(|host| host.has_daemon).await;
                let mut pod =
                    self.create_pod(host, &format!("{name}-0"), owned_by("apps/v1", "StatefulSet", &name)).await;
                pod.workload_owner = Some(format!("cni-stable/{}/default/pod/{name}-0/stable", self.site.name));
                self.run(host, pod, Network::Stable).await;
            }
            self.site.delete(STATEFUL_SETS, &name).await;
        }
    }

    /// Each start of a VM is another user. It migrates a few times, with the two pods side by side for a moment.
    async fn vms(mut self) {
        let oracle = &self.system.oracle;
        loop {
            let (name, user) = (format!("vm{}", self.random.u8(..2)), format!("VM start {}", oracle.next_serial()));
            self.site.create(VMS, object("kubevirt.io/v1", "VirtualMachine", &name, json!({}))).await;
            let mut running: Option<(&Host, Pod, Sandbox)> = None;
            for _ in 0..self.random.u8(1..4) {
                let host = self
                    .pick_host(|it| it.has_daemon && running.as_ref().is_none_or(|(from, ..)| from.name != it.name))
                    .await;
                let mut metadata = owned_by("kubevirt.io/v1", "VirtualMachineInstance", &name);
                metadata["labels"] = json!(running.as_ref().map(|_| json!({"kubevirt.io/migrationJobUID": "1"})));
                let mut pod = self.create_pod(host, &format!("launcher-{}", oracle.next_serial()), metadata).await;
                pod.workload_owner = Some(format!("cni-stable/{}/default/vm/{name}/stable", self.site.name));
                pod.user = Some(user.clone());
                let Some(sandbox) = self.start(host, &pod, Network::Stable).await else {
                    self.site.delete(PODS, &pod.name).await;
                    continue;
                };
                let life = sandbox.life;
                self.end(running.replace((host, pod, sandbox))).await;
                self.hold(life).await;
            }
            self.end(running).await;
            self.site.delete(VMS, &name).await;
        }
    }

    async fn end(&self, running: Option<(&Host, Pod, Sandbox)>) {
        if let Some((host, pod, sandbox)) = running {
            host.stop_sandbox(&self.system.oracle, sandbox).await;
            self.site.delete(PODS, &pod.name).await;
        }
    }

    /// AddressClaims, or Cluster API's. Some go before they are served.
    async fn claims(mut self, is_of_machine: bool) {
        let oracle = &self.system.oracle;
        loop {
            let name = format!("c{}", self.random.u8(..2));
            let (collection, kind, claim) = if is_of_machine {
                let spec = json!({"poolRef": {"apiGroup": "cidrd.io", "kind": "AddressPool", "name": "lan"}});
                (MACHINE_CLAIMS, "capi", object("ipam.cluster.x-k8s.io/v1beta2", "IPAddressClaim", &name, spec))
            } else {
                (CLAIMS, "claim", claim(&name, json!({"pool": "lan"})))
            };
            let owner = format!("{kind}/{}/default/{name}", self.site.name);
            let user = format!("{owner} {}", self.site.create(collection, claim).await);
            let life = oracle.begin(&user, None, None);
            oracle.note(format_args!("create {user}"));
            while self.random.u8(..12) > 0 {
                sleep(millis(&mut self.random, 20..400)).await;
                let status = self.site.get(collection, &name).await["status"].take();
                let mut shown =
                    Vec::from_iter(status["blocks"].as_array().into_iter().flatten().map(|it| it["cidr"].clone()));
                if let Some(address) = status["addressRef"]["name"].as_str() {
                    shown.push(self.site.get(MACHINE_ADDRESSES, address).await["spec"]["address"].take());
                }
                let blocks = Vec::from_iter(shown.iter().filter_map(Value::as_str).map(Prefix::of));
                if !blocks.is_empty() {
                    oracle.add_owned(life, blocks, &user, &owner);
                    self.hold(life).await;
                    break;
                }
            }
            oracle.end(life);
            oracle.note(format_args!("delete {user}"));
            self.site.delete(collection, &name).await;
        }
    }
}

/// What people ask for with `cidrctl`. They release it, or leave it to expire.
async fn reservations(system: &System, mut random: Rng, expire: bool) {
    let (oracle, ttl) = (&system.oracle, Duration::from_secs(2));
    loop {
        let owner = format!("{}/{}", if expire { "brief" } else { "kept" }, oracle.next_serial());
        let (desk, since) = (system.operator.desk.read().await, Instant::now());
        let life = oracle.begin(&owner, None, expire.then_some(since + ttl));
        system.operator.reservations.borrow_mut().insert(owner.clone(), Reservation { since, expires: expire });
        let pool = random.choice(["lan", "pods", "blocks"]).unwrap();
        let granted = system
            .ctl(&format!("allocate {owner} --pool {pool} -o json {}", if expire { "--ttl 2s" } else { "" }))
            .await;
        if granted.code == Some(0) {
            oracle.add_owned(life, Held::of(&granted.json()).blocks, &owner, &owner);
            drop(desk);
            if expire { system.rest_while(|| oracle.is_live(life)).await } else { system.hold(life, &mut random).await }
        } else {
            drop(desk);
            sleep(2 * RETRY_PAUSE).await;
        }
        oracle.end(life);
        system.operator.reservations.borrow_mut().remove(&owner);
        if expire {
            system.rest_while(|| system.is_settling.get()).await;
        } else {
            let _desk = system.operator.desk.read().await;
            system.ctl(&format!("release {owner}")).await;
        }
    }
}
