//! A real etcd and kube-apiserver on loopback, with RBAC and no kubelet.

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Event, Namespace, Node};
use kube::{
    Api,
    api::{ListParams, Patch},
    config::Kubeconfig,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    AGENT, Process, Ran, Server, assert_disjoint, becomes, cidr, etcd::Etcd, netns::Lan, own_loopback, run, words,
};

pub const API_PORT: u16 = 16443;

pub struct Cluster {
    pub client: kube::Client,
    pub kubeconfig: PathBuf,
    pub address: String,
    pub api_server: Process,
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    pub etcd: Etcd,
    pub folder: TempDir,
}

impl Cluster {
    pub async fn start() -> Self {
        let (folder, host) = (tempfile::tempdir().unwrap(), own_loopback());
        let dir = folder.path().display();
        let key = rcgen::KeyPair::generate().unwrap();
        let certificate = rcgen::CertificateParams::new([host.to_string(), Lan::address(0), Lan::address(1)])
            .unwrap()
            .self_signed(&key)
            .unwrap();
        for (name, text) in [("key", key.serialize_pem()), ("pub", key.public_key_pem()), ("ca.crt", certificate.pem())]
        {
            fs::write(folder.path().join(name), text).unwrap();
        }
        fs::write(folder.path().join("tokens"), "admin-token,admin,admin,system:masters\n").unwrap();
        let etcd = Etcd::start("");
        let clients = &etcd.url;
        let api_server = format!(
            "--etcd-servers {clients} --bind-address {host} --advertise-address {host} --secure-port {API_PORT} \
             --tls-cert-file {dir}/ca.crt --tls-private-key-file {dir}/key --endpoint-reconciler-type none \
             --service-cluster-ip-range 10.96.0.0/16 --authorization-mode RBAC --token-auth-file {dir}/tokens --allow-privileged \
             --service-account-issuer https://kubernetes.default.svc --service-account-key-file {dir}/pub \
             --service-account-signing-key-file {dir}/key"
        );
        let api_server = Process::spawn(&mut words("kube-apiserver", &api_server));

        let kubeconfig = write_kubeconfig(&folder, &format!("https://{host}:{API_PORT}"), "admin-token");
        let config =
            kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(&kubeconfig).unwrap(), &Default::default())
                .await;
        let client = kube::Client::try_from(config.unwrap()).unwrap();
        let get = async |path| {
            client.request_text(http::Request::get(path).body(Vec::new()).unwrap()).await.map_err(|e| e.to_string())
        };
        becomes(Ok::<_, String>("ok".to_owned()), async || get("/readyz").await).await;
        becomes(true, async || get("/api/v1/namespaces/default").await.is_ok()).await;
        Self { client, kubeconfig, address: format!("{host}:{API_PORT}"), api_server, etcd, folder }
    }

    pub fn kubeconfig_for(&self, url: &str, token: &str) -> PathBuf {
        write_kubeconfig(&self.folder, url, token)
    }

    /// The administrator's kubeconfig with another user, and with these keys of the cluster changed.
    pub fn kubeconfig_with(&self, cluster: &Value, user: &Value) -> PathBuf {
        let path = self.kubeconfig_for(&format!("https://{}", self.address), "");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        config["clusters"][0]["cluster"].as_object_mut().unwrap().extend(cluster.as_object().unwrap().clone());
        config["users"][0]["user"] = user.clone();
        fs::write(&path, config.to_string()).unwrap();
        path
    }

    pub fn agent_command(&self, server: &Server, flags: &str) -> Command {
        let mut command = words(AGENT, flags);
        command.env("KUBECONFIG", &self.kubeconfig).env("CIDRD_SERVER", server.url());
        command.env("CIDRD_LEADER_ELECT", "false");
        command
    }

    pub fn agent(&self, server: &Server, flags: &str) -> Process {
        Process::spawn(&mut self.agent_command(server, flags))
    }

    pub fn kubectl(&self, line: &str, input: &str) -> Ran {
        run(
            words("kubectl", line)
                .env("KUBECONFIG", &self.kubeconfig)
                .env("KUBECACHEDIR", self.folder.path().join("cache")),
            input,
        )
    }

    pub async fn id(&self) -> String {
        Api::<Namespace>::all(self.client.clone()).get("kube-system").await.unwrap().metadata.uid.unwrap()
    }

    pub fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    /// Creates a Node from part of one, and returns its UID.
    pub async fn create(&self, name: &str, mut node: Value) -> String {
        node["metadata"]["name"] = name.into();
        self.nodes()
            .create(&Default::default(), &serde_json::from_value(node).unwrap())
            .await
            .unwrap()
            .metadata
            .uid
            .unwrap()
    }

    pub async fn join(&self, name: &str) -> String {
        self.create(name, json!({})).await
    }

    pub async fn join_all(&self, names: impl IntoIterator<Item = String>) {
        stream::iter(names).for_each_concurrent(16, async |name| drop(self.join(&name).await)).await;
    }

    pub async fn join_with(&self, name: &str, blocks: &str) -> String {
        self.create(name, json!({"spec": {"podCIDRs": Vec::from_iter(blocks.split(','))}})).await
    }

    pub async fn patch(&self, name: &str, patch: Value) {
        self.nodes().patch(name, &Default::default(), &Patch::Merge(patch)).await.unwrap();
    }

    pub async fn delete(&self, name: &str) {
        self.nodes().delete(name, &Default::default()).await.unwrap();
    }

    pub async fn blocks(&self, name: &str) -> String {
        blocks_of(&self.nodes().get(name).await.unwrap())
    }

    /// Waits for a Node's blocks.
    pub async fn served(&self, name: &str) -> String {
        becomes(false, async || self.blocks(name).await.is_empty()).await;
        self.blocks(name).await
    }

    /// Has a Node join, and waits for its blocks.
    pub async fn serve(&self, name: &str) -> String {
        self.join(name).await;
        self.served(name).await
    }

    /// Each Node's blocks, by the owner that it is in a cluster of this name.
    pub async fn by_owner(&self, cluster_name: &str) -> BTreeMap<String, String> {
        let nodes = self.nodes().list(&ListParams::default()).await.unwrap();
        nodes
            .iter()
            .map(|node| (format!("node/{cluster_name}/{}", node.metadata.name.as_ref().unwrap()), blocks_of(node)))
            .collect()
    }

    /// Waits until every Node has blocks and the server has exactly those, and checks that none overlap.
    pub async fn agrees_with(&self, server: &Server) -> BTreeMap<String, String> {
        let differences = async || {
            let (nodes, held) = (self.by_owner("kubernetes").await, server.held().await);
            let differing = nodes.keys().chain(held.keys()).filter(|owner| nodes.get(*owner) != held.get(*owner));
            differing
                .take(5)
                .map(|owner| format!("{owner}: {:?} and {:?}", nodes.get(owner), held.get(owner)))
                .collect::<String>()
        };
        becomes("", differences).await;
        let held = server.held().await;
        assert_disjoint(held.values().flat_map(|blocks| blocks.split(',')).map(cidr));
        held
    }

    pub async fn warnings(&self, node: &str, reason: &str) -> Vec<String> {
        let fields = format!("involvedObject.kind=Node,involvedObject.name={node},reason={reason},type=Warning");
        let events = Api::<Event>::all(self.client.clone()).list(&ListParams::default().fields(&fields)).await.unwrap();
        events.into_iter().filter_map(|event| event.message).collect()
    }

    /// Waits for a Warning event whose message has these parts.
    pub async fn warns(&self, node: &str, reason: &str, parts: &[&str]) {
        let lacking = async || {
            let messages = self.warnings(node, reason).await;
            let is_found = messages.iter().any(|message| parts.iter().all(|part| message.contains(part)));
            (!is_found).then(|| format!("no {reason} on {node} with {parts:?} in {messages:?}"))
        };
        becomes(None, lacking).await;
    }
}

fn blocks_of(node: &Node) -> String {
    node.spec.as_ref().and_then(|spec| spec.pod_cidrs.as_ref()).map(|blocks| blocks.join(",")).unwrap_or_default()
}

fn write_kubeconfig(folder: &TempDir, url: &str, token: &str) -> PathBuf {
    let path = folder.path().join(format!("kubeconfig-{}", fastrand::u32(..)));
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": folder.path().join("ca.crt")}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    });
    fs::write(&path, config.to_string()).unwrap();
    path
}
