//! One cluster: a real API server, two agents and three hosts. The load stands in for its kubelets and controllers.

use std::{cell::RefCell, sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::{sync::Mutex, time::sleep};

use crate::{
    host::Host,
    link::Link,
    oracle::{Life, Oracle, Prefix},
    program::Program,
    setup::Setup,
    support::{
        cluster::Cluster,
        objects::{DEPLOY, definition, list, minimal_cluster_api, pool_with},
        proxy::Proxy,
        words,
    },
};

pub const NODES: &str = "/api/v1/nodes";
pub const PODS: &str = "/api/v1/namespaces/default/pods";

pub struct Agent {
    pub program: Program,
    pub release: RefCell<String>,
    pub to_server: Link,
    pub to_api_server: Link,
    pub proxy: Proxy,
    /// A fault holds it.
    pub busy: Mutex<()>,
    name: String,
}

pub struct Site {
    pub name: &'static str,
    pub agents: Vec<Agent>,
    pub hosts: Vec<Host>,
    pub cluster: Cluster,
    /// A fault holds it.
    pub api_server_busy: Mutex<()>,
    setup: Arc<Setup>,
}

impl Site {
    pub async fn start(setup: &Arc<Setup>, name: &'static str, servers: &[String]) -> Self {
        let cluster = Cluster::start().await;
        let mut definitions = minimal_cluster_api("v1beta2");
        for kind in ["VirtualMachine", "VirtualMachineInstance"] {
            definitions.push(definition("kubevirt.io/v1", kind, &format!("{}s", kind.to_lowercase()), "Namespaced"));
        }
        definitions.push(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}));
        cluster.kubectl(&format!("create -f {DEPLOY}/crds -f -"), &list(&definitions)).ok();
        cluster.define(&[]).await;
        cluster.apply(&[pool_with("lan", json!({"namespaceSelector": {}}))]);

        let (mut agents, mut hosts) = (Vec::new(), Vec::new());
        for at in 0..2 {
            let (name, proxy) = (format!("{name}-agent-{at}"), Proxy::start(&cluster).await);
            agents.push(Agent {
                program: setup.program(&name),
                release: setup.programs.clone().into(),
                to_server: Link::to(servers).await,
                to_api_server: Link::to(std::slice::from_ref(&proxy.address)).await,
                proxy,
                busy: Mutex::new(()),
                name,
            });
        }
        for at in 0..3 {
            let has_daemon = at < 2 && !setup.is_upgrade;
            hosts.push(Host::new(setup, &cluster, name, format!("h{at}"), has_daemon, servers).await);
        }
        Self { name, agents, hosts, cluster, api_server_busy: Mutex::new(()), setup: setup.clone() }
    }

    pub fn give_token(&self, agent: &Agent, has_expired: bool) -> String {
        self.setup.files.write(&agent.name, &self.setup.token(self.name, None, has_expired))
    }

    pub fn start_agent(&self, agent: &Agent) {
        let later = "--controllers nodes,pods,resources,cluster-api --reclaim-after 2s";
        let line = format!(
            "--server {} --ca-file {} --server-name cidrd --token-file {} --cluster-name {} --pool pods --sweep-interval 5s \
             --leader-elect-lease-duration 2s --leader-elect-renew-deadline 1500ms --leader-elect-retry-period 400ms {}",
            agent.to_server.urls("https"),
            self.setup.files.path("ca.crt"),
            self.give_token(agent, false),
            self.name,
            if self.setup.is_upgrade { "" } else { later }
        );
        let kubeconfig = self.cluster.kubeconfig_for(&agent.to_api_server.urls("http"), "unused");
        let mut command = words(&format!("{}/cidrd-agent", agent.release.borrow()), &line);
        agent.program.start(command.env("KUBECONFIG", kubeconfig).env("CIDRD_PLANTED_BUG", self.setup.bug));
    }

    /// Null if there is no such object.
    async fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let request = http::Request::builder().method(method).uri(path).header("content-type", "application/json");
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        match self.cluster.client.request(request.body(body).unwrap()).await {
            Err(kube::Error::Api(status)) if status.code == 404 && method != "POST" => Value::Null,
            outcome => outcome.unwrap_or_else(|error| panic!("{method} {path}: {error}")),
        }
    }

    /// Returns its UID.
    pub async fn create(&self, collection: &str, object: Value) -> String {
        self.call("POST", collection, object).await["metadata"]["uid"].as_str().unwrap().into()
    }

    pub async fn get(&self, collection: &str, name: &str) -> Value {
        self.call("GET", &format!("{collection}/{name}"), Value::Null).await
    }

    /// It waits for any finalizer.
    pub async fn delete(&self, collection: &str, name: &str) {
        let left = self.call("DELETE", &format!("{collection}/{name}?gracePeriodSeconds=0"), Value::Null).await;
        while !left["metadata"]["finalizers"].is_null() && !self.get(collection, name).await.is_null() {
            sleep(Duration::from_millis(150)).await;
        }
    }

    /// A restore waits for each Node that could run the daemon, so the others say that they cannot.
    pub async fn create_node(&self, oracle: &Oracle, name: &str, has_daemon: bool) -> Node {
        let labels = json!({"kubernetes.io/os": if has_daemon { "linux" } else { "other" }});
        let uid = self.create(NODES, json!({"metadata": {"name": name, "labels": labels}})).await;
        let user = format!("Node {}/{name} {uid}", self.name);
        oracle.note(format_args!("create {user}"));
        Node {
            life: oracle.begin(&user, None, None),
            owner: format!("node/{}/{name}", self.name),
            name: name.into(),
            user,
        }
    }

    /// Tells the oracle of a Node's ranges, and returns whether it has any.
    pub async fn read_node(&self, oracle: &Oracle, node: &Node) -> bool {
        let object = self.get(NODES, &node.name).await;
        let ranges = object["spec"]["podCIDRs"].as_array();
        let blocks = ranges.into_iter().flatten().map(|range| Prefix::of(range.as_str().unwrap()));
        oracle.add_owned(node.life, blocks, &node.user, &node.owner);
        ranges.is_some()
    }

    pub async fn delete_node(&self, oracle: &Oracle, node: &Node) {
        oracle.end(node.life);
        oracle.note(format_args!("delete {}", node.user));
        self.delete(NODES, &node.name).await;
    }
}

#[derive(Clone, Default)]
pub struct Node {
    pub name: String,
    pub life: Life,
    pub user: String,
    pub owner: String,
}
