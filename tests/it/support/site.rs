//! A real API server, whose ServiceAccount tokens a server trusts.

use std::fs;

use serde_json::{Value, json};

use super::{Process, Server, cluster::Cluster, host::Host, pki::Authority, signer::DAEMON};

pub const ROOT: &str = "the-token-of-root";

pub struct Site {
    pub name: &'static str,
    pub cluster: Cluster,
    /// What any ServiceAccount's pod has, for calls to the API server.
    account_token: String,
}

/// A server for these clusters, with the pool `lan`. Its own `cidrctl` and `held` need `root`.
pub async fn server(sites: &[&Site], files: &Authority) -> Server {
    let (mut issuers, mut callers) = (Vec::new(), vec![json!({"name": "root", "role": "admin", "token": ROOT})]);
    for Site { name, cluster, account_token } in sites {
        issuers.push(json!({
            "name": name, "audience": "cidrd", "keys_url": format!("https://{}/openid/v1/jwks", cluster.address),
            "ca_file": cluster.folder.path().join("ca.crt"), "token_file": files.write(name, account_token),
        }));
        let agent = "system:serviceaccount:kube-system:cidrd-agent";
        callers.push(json!({"name": "host", "role": "host", "issuer": name, "subject": DAEMON, "cluster": name, "pools": ["lan", "blocks"]}));
        callers.push(json!({"name": "agent", "role": "admin", "issuer": name, "subject": agent, "cluster": name}));
    }
    let access = files.write("access.yaml", &json!({"issuers": issuers, "callers": callers}).to_string());
    let server = Server::start(&format!("--access-file {access}")).await;
    fs::write(server.scratch.path().join("root"), ROOT).unwrap();
    server.ctl("pool create lan 10.1.0.0/24 --kind addresses --gateway 10.1.0.1 --cooldown 1h --token-file root").ok();
    server
}

/// Each owner in short: a pod's attachment is CLUSTER/SANDBOX.
pub async fn owners(server: &Server) -> String {
    let all = server.client_with(ROOT).list_allocations(&cidrd::Filter::all_spaces()).await.unwrap().items;
    let mut names = Vec::from_iter(all.iter().map(|held| match Vec::from_iter(held.owner.split('/'))[..] {
        ["cni", cluster, _, _, _, sandbox, _] => format!("{cluster}/{sandbox}"),
        ["cni-block", cluster, node, _, _] => format!("{cluster}/block-of-{node}"),
        ["cni-stable", _, _, kind, name, ..] => format!("{kind}/{name}"),
        _ => held.owner.clone(),
    }));
    names.sort();
    names.join(" ")
}

impl Site {
    pub async fn start(name: &'static str) -> Self {
        let cluster = Cluster::start().await;
        for line in [
            "-n default create serviceaccount default",
            "-n kube-system create serviceaccount cidrd-agent",
            "-n kube-system create serviceaccount cidrd-cni",
            "create clusterrole cidrd-cni --verb get --resource pods,nodes",
            "create clusterrolebinding cidrd-cni --clusterrole cidrd-cni --serviceaccount kube-system:cidrd-cni",
        ] {
            cluster.kubectl(line, "").ok();
        }
        let account_token = cluster.kubectl("-n kube-system create token cidrd-cni", "").ok();
        Self { name, cluster, account_token }
    }

    pub fn create(&self, object: &Value) -> String {
        let created = self.cluster.kubectl("create -f - -o json", &object.to_string()).json();
        created["metadata"]["uid"].as_str().unwrap().to_owned()
    }

    /// Creates a pod in the namespace default, and returns the CNI_ARGS that a runtime would give.
    pub fn pod(&self, name: &str, mut metadata: Value) -> String {
        metadata["name"] = name.into();
        let spec = json!({"containers": [{"name": "a", "image": "a"}]});
        let uid = self.create(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
        format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME={name};K8S_POD_UID={uid}")
    }

    pub fn delete(&self, object: &str) {
        self.cluster.kubectl(&format!("delete {object} --force"), "").ok();
    }

    /// The token of a new pod on a Node.
    pub fn token(&self, namespace: &str, account: &str, node: &str) -> String {
        let spec =
            json!({"nodeName": node, "serviceAccountName": account, "containers": [{"name": "a", "image": "a"}]});
        let name = format!("{account}-{node}");
        self.create(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": namespace}, "spec": spec}));
        let line = format!(
            "-n {namespace} create token {account} --audience cidrd --bound-object-kind Pod --bound-object-name {name}"
        );
        self.cluster.kubectl(&line, "").ok()
    }

    /// Has a Node join.
    pub async fn host(&self, node: &str, server: &Server) -> Host {
        self.cluster.join(node).await;
        let files = [
            ("cluster/cluster-id", &*self.cluster.id().await),
            ("cluster/api-server", &format!("https://{}", self.cluster.address)),
            ("account/token", &self.account_token),
            ("account/ca.crt", &fs::read_to_string(self.cluster.folder.path().join("ca.crt")).unwrap()),
        ];
        Host::start(self.name, node, &server.url(), &self.token("kube-system", "cidrd-cni", node), &files).await
    }

    pub fn controller(&self, server: &Server, flags: &str) -> Process {
        let token = self.cluster.folder.path().join("agent-token");
        fs::write(&token, self.cluster.kubectl("-n kube-system create token cidrd-agent --audience cidrd", "").ok())
            .unwrap();
        self.cluster.agent(
            server,
            &format!("--controllers pods --cluster-name {} --token-file {} {flags}", self.name, token.display()),
        )
    }
}
