//! A Node's host: the daemon, and the plugin as a runtime calls it.

use std::{fs, path::PathBuf};

use serde_json::json;

use super::{
    Process, Ran, becomes,
    plugin::{Network, PLUGIN, addresses},
    run, words,
};

pub struct Host {
    pub network: Network,
    pub daemon: Process,
    pub flags: String,
}

impl Host {
    /// On the network `net`, of the pool `lan`. `files` are more of those that the kubelet would mount.
    pub async fn start(cluster: &str, node: &str, server: &str, token: &str, files: &[(&str, &str)]) -> Self {
        let flags = format!("--cluster-name {cluster} --node-name {node} --node-pool {cluster}-pods");
        Self::start_with(format!("{flags} --interval 50ms --grace 300ms"), server, token, files).await
    }

    pub async fn start_with(flags: String, server: &str, token: &str, files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let usual =
            [("cluster/server.0", server), ("cluster/cluster-id", "an-id"), ("token", token), ("netns/.keep", "")];
        for (name, text) in usual.iter().chain(files) {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let ipam = json!({"type": "cidrd-cni", "pool": "lan", "dataDir": folder.path().join("data"), "timeout": "1m"});
        let config = json!({"cniVersion": "1.1.0", "name": "net", "type": "macvlan", "ipam": ipam});
        let network = Network { config, mounts: String::new(), folder: folder.into() };
        let host = Self { daemon: Self::spawn(&network, &flags), network, flags };
        host.wait_for_daemon().await;
        host
    }

    fn spawn(network: &Network, flags: &str) -> Process {
        let dir = network.folder.path().display();
        let line = format!(
            "daemon {flags} --cluster-dir {dir}/cluster --token-file {dir}/token --service-account-dir {dir}/account \
             --data-dir {dir}/data"
        );
        let mut command = match &*network.mounts {
            "" => words(PLUGIN, &line),
            mounts => words("unshare", &format!("--mount sh -ec '{mounts}; exec {PLUGIN} {line}'")),
        };
        // The tests may themselves run in a pod.
        Process::spawn(command.env_remove("KUBERNETES_SERVICE_HOST"))
    }

    pub async fn wait_for_daemon(&self) {
        let socket = self.network.data_dir().join("node/api.sock");
        becomes(true, async || std::os::unix::net::UnixStream::connect(&socket).is_ok()).await;
    }

    pub async fn restart_daemon(&mut self) {
        self.daemon.kill();
        self.daemon = Self::spawn(&self.network, &self.flags);
        self.wait_for_daemon().await;
    }

    /// A file stands in for the sandbox's namespace.
    pub fn netns(&self, sandbox: &str) -> PathBuf {
        self.network.folder.path().join("netns").join(sandbox)
    }

    /// `arguments` are those of CNI_ARGS.
    pub fn try_add_on(&self, network: &Network, sandbox: &str, arguments: &str) -> Ran {
        fs::write(self.netns(sandbox), "").unwrap();
        let mut command = network.command("ADD", sandbox);
        run(command.env("CNI_NETNS", self.netns(sandbox)).env("CNI_ARGS", arguments), network.config.to_string())
    }

    pub fn try_add(&self, sandbox: &str, arguments: &str) -> Ran {
        self.try_add_on(&self.network, sandbox, arguments)
    }

    #[track_caller]
    pub fn add(&self, sandbox: &str, arguments: &str) -> String {
        addresses(self.try_add(sandbox, arguments))
    }

    #[track_caller]
    pub fn del(&self, sandbox: &str) {
        self.network.del(sandbox);
        fs::remove_file(self.netns(sandbox)).unwrap();
    }
}
