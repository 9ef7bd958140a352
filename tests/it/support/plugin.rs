//! Calls cidrd-cni as a runtime would.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Ran, Server, run, words};

pub const PLUGIN: &str = env!("CARGO_BIN_EXE_cidrd-cni");
pub const MODES: [&str; 2] = ["cluster-wide", "node-block"];

/// One host's use of one network.
pub struct Network {
    pub config: Value,
    /// Shell commands that change what the plugin sees of the machine, in a mount namespace of its own.
    pub mounts: String,
    pub folder: std::sync::Arc<TempDir>,
}

/// A server with a pool for each mode, named after it. The first pod gets 10.1.0.2 or 10.2.0.2.
pub async fn server(flags: &str) -> Server {
    let server = Server::start(flags).await;
    server.ctl("pool create cluster-wide 10.1.0.0/20 fd01::/64 --kind addresses --gateway 10.1.0.1,fd01::1").ok();
    server.ctl("pool create node-block 10.2.0.0/16 fd02::/48 --ipv4-prefix-length 20").ok();
    server
}

impl Network {
    pub fn new(server: &Server, mode: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut ipam =
            json!({"type": "cidrd-cni", "server": server.url(), "pool": mode, "dataDir": folder.path().join("data")});
        (ipam["mode"], ipam["timeout"]) = (mode.into(), "2m".into());
        Self {
            config: json!({"cniVersion": "1.1.0", "name": "net", "type": "bridge", "ipam": ipam}),
            mounts: String::new(),
            folder: folder.into(),
        }
    }

    /// The same host and state, with a part of the configuration replaced.
    pub fn with(&self, path: &str, value: impl Into<Value>) -> Self {
        let mut config = self.config.clone();
        *path.split(' ').fold(&mut config, |config, key| &mut config[key]) = value.into();
        Self { config, mounts: self.mounts.clone(), folder: self.folder.clone() }
    }

    pub fn impatient(&self) -> Self {
        self.with("ipam timeout", "500ms")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.config["ipam"]["dataDir"].as_str().unwrap().into()
    }

    /// How many releases wait for the server.
    pub fn queued_releases(&self) -> usize {
        self.count_files("*/pending/*")
    }

    /// How many paths in `dataDir` match a pattern.
    pub fn count_files(&self, pattern: &str) -> usize {
        run(words("find", "").arg(self.data_dir()).args(["-path", pattern]), "").ok().lines().count()
    }

    /// A CHECK with these addresses, as [`Self::add`] returns them, in the previous result.
    pub fn check(&self, container: &str, addresses: &str) -> Ran {
        let ips = Vec::from_iter(addresses.split(',').map(|address| json!({"address": address})));
        self.with("prevResult ips", ips).call("CHECK", container)
    }

    /// The host's stand-in for /var/lib/cni/results.
    pub fn results(&self) -> PathBuf {
        self.folder.path().join("cni/results")
    }

    /// Keeps the result of an ADD as a runtime does, and returns the file.
    pub fn cache(&self, container: &str, result: Value) -> PathBuf {
        let network = self.config["name"].as_str().unwrap();
        let path = self.results().join(format!("{network}-{container}-eth0"));
        let cached = json!({"kind": "cniCacheV1", "containerId": container, "ifName": "eth0", "networkName": network, "result": result});
        fs::create_dir_all(self.results()).unwrap();
        fs::write(&path, cached.to_string()).unwrap();
        path
    }

    /// Likewise, with the configuration that the result came from, and any namespace.
    pub fn cache_with(&self, container: &str, result: Value, config: &Value, netns: Option<&str>) {
        let path = self.cache(container, result);
        let mut cached: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        (cached["config"], cached["netns"]) = (STANDARD.encode(config.to_string()).into(), netns.into());
        fs::write(path, cached.to_string()).unwrap();
    }

    /// Has the plugin find [`Self::results`] in the usual place. It needs root.
    pub fn mount_results(&mut self) {
        self.mounts = format!("/bin/mount --bind {} /var/lib", self.folder.path().display());
    }

    pub fn adopt(&self) -> Ran {
        let file = self.folder.path().join("adopt.conf");
        fs::write(&file, self.config.to_string()).unwrap();
        fs::create_dir_all(self.results()).unwrap();
        run(Command::new(PLUGIN).arg("adopt").arg(file).arg(self.results()), "")
    }

    pub fn command(&self, command: &str, container: &str) -> Command {
        let mut call = match &*self.mounts {
            "" => Command::new(PLUGIN),
            mounts => words("/usr/bin/unshare", &format!("--mount /bin/sh -ec '{mounts}; exec {PLUGIN}'")),
        };
        call.env_clear().envs([("CNI_COMMAND", command), ("CNI_CONTAINERID", container), ("CNI_IFNAME", "eth0")]);
        call
    }

    pub fn call(&self, command: &str, container: &str) -> Ran {
        run(&mut self.command(command, container), self.config.to_string())
    }

    /// The addresses of an ADD.
    #[track_caller]
    pub fn add(&self, container: &str) -> String {
        addresses(self.call("ADD", container))
    }

    #[track_caller]
    pub fn del(&self, container: &str) {
        assert_eq!(self.call("DEL", container).ok(), "");
    }
}

/// Makes a file look as it does after the clock has jumped forward.
pub fn backdate(path: &Path) {
    run(words("touch", "-d 2000-01-01").arg(path), "").ok();
}

/// The folder of the reference plugins, such as bridge and host-local.
pub fn reference_plugins() -> PathBuf {
    Path::new(run(&mut words("which", "cnitool"), "").ok().trim()).with_file_name("../lib/cni")
}

/// For [`Network::mounts`]: a machine with this boot ID, firmware ID and network cards.
pub fn machine(boot: &str, firmware: &str, cards: &[&str]) -> String {
    let mut files = vec![("dmi/id".to_owned(), "product_uuid", firmware), (String::new(), "boot", boot)];
    for card in cards {
        let facts = [("device", ""), ("addr_assign_type", "0"), ("address", card)];
        files.extend(facts.map(|(name, text)| (format!("net/{card}"), name, text)));
    }
    let write =
        |(folder, name, text)| format!("; /bin/mkdir -p /sys/class/{folder}; echo {text} >/sys/class/{folder}/{name}");
    let files: String = files.into_iter().map(write).collect();
    format!(
        "/bin/mount -t tmpfs none /sys/class{files}; /bin/mount --bind /sys/class/boot /proc/sys/kernel/random/boot_id"
    )
}

#[track_caller]
pub fn addresses(ran: Ran) -> String {
    ran.json()["ips"].as_array().unwrap().iter().map(|ip| ip["address"].as_str().unwrap()).collect::<Vec<_>>().join(",")
}

#[track_caller]
pub fn assert_error(ran: Ran, code: u16, part: &str) {
    let error: Value = serde_json::from_str(&ran.fails(1, &[part])).unwrap();
    assert_eq!(error["code"], code, "{error}");
}
