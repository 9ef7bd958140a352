//! A host's container runtime: it calls the plugin, keeps namespaces and cached results, and can be made to err.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs,
    net::Ipv4Addr,
    process::Stdio,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::sleep,
};

use crate::{
    host::Host,
    oracle::{Life, Oracle, Prefix, Recorded, Use},
    program::{append_to, signal},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Network {
    /// Cluster-wide. A host without the daemon speaks CNI 0.2.0 on it.
    Lan,
    /// Cluster-wide, with a gateway that the bridge chooses.
    Bridged,
    Stable,
    NodeBlock,
    OwnBlock,
}

pub const NETWORKS: [Network; 4] = [Network::Lan, Network::NodeBlock, Network::OwnBlock, Network::Bridged];

/// What befalls the host's next call, or its next DEL.
#[derive(Clone, Copy)]
pub enum Mishap {
    Kill {
        after: Duration,
    },
    Pause {
        after: Duration,
        time: Duration,
    },
    LateDel(Duration),
    /// Its cached result stays for this long.
    LostDel(Duration),
    RepeatedDel(Duration),
}

pub struct Pod {
    pub name: String,
    pub uid: String,
    /// On a stable network.
    pub workload_owner: Option<String>,
    /// Set if it shares its address with another pod.
    pub user: Option<String>,
}

#[derive(Clone)]
pub struct Sandbox {
    id: String,
    pub network: Network,
    arguments: Vec<(&'static str, String)>,
    pub life: Life,
}

#[derive(Default)]
pub struct Runtime {
    /// Those that it has not yet tried to stop.
    pub sandboxes: RefCell<BTreeMap<String, Sandbox>>,
    /// Each is to be cleared away at its time, and with a DEL or without.
    leftovers: RefCell<Vec<(Instant, Sandbox, bool)>>,
    pub mishap: Cell<Option<Mishap>>,
}

impl Network {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Host {
    /// The first release gave a pod the address of its bridge.
    pub fn networks(&self) -> &'static [Network] {
        &NETWORKS[..if self.setup.is_upgrade { 3 } else { 4 }]
    }

    fn config(&self, network: Network) -> Value {
        let mut ipam = match network {
            Network::Lan => json!({"pool": "lan"}),
            Network::Bridged => json!({"pool": "bridged", "space": "lab"}),
            Network::Stable => json!({"pool": "lan", "stable": true}),
            Network::NodeBlock if self.has_daemon => json!({"pool": "pods"}),
            Network::NodeBlock => json!({"pool": "pods", "mode": "node-block", "blockOwner": self.node.borrow().owner}),
            Network::OwnBlock => json!({"pool": "blocks", "mode": "node-block"}),
        };
        (ipam["type"], ipam["timeout"]) = ("cidrd-cni".into(), "2s".into());
        if !self.has_daemon {
            let token = if network == Network::NodeBlock { "cni-reader" } else { "cni" };
            (ipam["server"], ipam["serverName"]) = (self.to_server.urls("https").into(), "cidrd".into());
            (ipam["caFile"], ipam["tokenFile"]) =
                (self.setup.files.path("ca.crt").into(), self.setup.files.path(token).into());
        }
        let is_old = network == Network::Lan && !self.has_daemon && !self.setup.is_upgrade;
        json!({
            "cniVersion": if is_old { "0.2.0" } else { "1.1.0" }, "name": network.name(),
            "type": "bridge", "isGateway": network == Network::Bridged, "ipam": ipam,
        })
    }

    /// What the plugin prints, or `None` if it fails or the host is off. The caller holds `calls`.
    async fn call(&self, line: &str, variables: &[(&str, &str)], input: &Value) -> Option<String> {
        let mut is_on = self.is_on.subscribe();
        if !*is_on.borrow() {
            return None;
        }
        let log = append_to(&self.setup.logs().join(format!("{}-plugin.log", self.title())));
        let mut command = tokio::process::Command::from(self.plugin(line));
        command.envs(variables.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = command.stderr(log.try_clone().unwrap()).spawn().unwrap();
        let (id, mishap) = (child.id().unwrap(), &self.runtime.mishap);
        child.stdin.take().unwrap().write_all(input.to_string().as_bytes()).await.ok();
        let strike = async {
            if let Some(Mishap::Kill { after } | Mishap::Pause { after, .. }) = mishap.get() {
                sleep(after).await;
                match mishap.take() {
                    Some(Mishap::Kill { .. }) => return,
                    Some(Mishap::Pause { time, .. }) => {
                        signal(id, libc::SIGSTOP);
                        sleep(time).await;
                        signal(id, libc::SIGCONT);
                    }
                    other => mishap.set(other),
                }
            }
            std::future::pending().await
        };
        let status = tokio::select! {
            biased;
            _ = is_on.wait_for(|is_on| !is_on) => None,
            status = child.wait() => Some(status.unwrap()),
            () = strike => None,
        };
        child.kill().await.ok();
        let mut printed = String::new();
        child.stdout.take().unwrap().read_to_string(&mut printed).await.unwrap();
        let (time, call) = (humantime::format_rfc3339_micros(std::time::SystemTime::now()), variables.get(..2));
        let entry =
            format!("{time} {} {line}{call:?} {:?} {}\n", input["name"], status.map(|it| it.code()), printed.trim());
        std::io::Write::write_all(&mut &log, entry.as_bytes()).unwrap();
        (status?.success() && *is_on.borrow()).then_some(printed)
    }

    async fn call_for(&self, command: &str, sandbox: &Sandbox) -> Option<String> {
        let arguments = Vec::from_iter(sandbox.arguments.iter().map(|(key, value)| format!("{key}={value}"))).join(";");
        let variables = [
            ("CNI_COMMAND", command),
            ("CNI_CONTAINERID", &sandbox.id),
            ("CNI_IFNAME", "eth0"),
            ("CNI_NETNS", &format!("/run/netns/{}", sandbox.id)),
            ("CNI_ARGS", &arguments),
        ];
        self.call("", &variables, &self.config(sandbox.network)).await
    }

    fn cached_result(&self, sandbox: &Sandbox) -> std::path::PathBuf {
        self.in_var(&format!("results/{}-{}-eth0", sandbox.network.name(), sandbox.id))
    }

    /// One try to give a pod a sandbox.
    pub async fn start_sandbox(&self, oracle: &Oracle, pod: &Pod, network: Network) -> Option<Sandbox> {
        let calls = self.calls.read().await;
        let id = format!("s{}", oracle.next_serial());
        let life = oracle.begin(&format!("{id} of pod {} on {}", pod.name, self.title()), Some(self.pods.get()), None);
        if !oracle.is_live(life) {
            return None;
        }
        let arguments = vec![
            ("K8S_POD_NAMESPACE", "default".into()),
            ("K8S_POD_NAME", pod.name.clone()),
            ("K8S_POD_UID", pod.uid.clone()),
        ];
        let sandbox = Sandbox { id: id.clone(), network, arguments, life };
        fs::write(self.in_run(&format!("netns/{id}")), "").unwrap();
        self.runtime.sandboxes.borrow_mut().insert(id.clone(), sandbox.clone());
        let Some(result) = self.call_for("ADD", &sandbox).await else {
            drop(calls);
            self.stop_sandbox(oracle, sandbox).await;
            return None;
        };
        let (result, config): (Value, _) = (serde_json::from_str(&result).unwrap(), self.config(network));
        let conflist = json!({"cniVersion": config["cniVersion"], "name": config["name"], "plugins": [config]});
        let cached = json!({
            "kind": "cniCacheV1", "containerId": id, "ifName": "eth0", "networkName": network.name(), "result": result,
            "netns": format!("/run/netns/{id}"), "cniArgs": sandbox.arguments, "config": STANDARD.encode(conflist.to_string()),
        });
        fs::write(self.cached_result(&sandbox), cached.to_string()).unwrap();
        let addresses = result["ips"].as_array().into_iter().flatten().map(|it| &it["address"]);
        let addresses =
            Vec::from_iter(addresses.chain([&result["ip4"]["ip"], &result["ip6"]["ip"]]).filter_map(Value::as_str));
        assert!(!addresses.is_empty(), "{result}");
        addresses.into_iter().for_each(|address| self.show(oracle, pod, &sandbox, address));
        Some(sandbox)
    }

    /// Tells the oracle what an address in a result puts to use, and under which owner the manual says it is recorded.
    fn show(&self, oracle: &Oracle, pod: &Pod, sandbox: &Sandbox, address: &str) {
        let (block, subnet) = (Prefix::of(address.split('/').next().unwrap()), Prefix::of(address));
        let (id, network, node) = (self.id().unwrap(), sandbox.network.name(), self.node.borrow());
        let host = if self.has_daemon { format!("{}/{}/{id}", self.cluster, self.name) } else { id };
        let recorded = match sandbox.network {
            Network::Lan | Network::Bridged => Recorded::As(format!("cni/{host}/{network}/{}/eth0", sandbox.id)),
            Network::Stable => Recorded::As(pod.workload_owner.clone().unwrap()),
            Network::NodeBlock => {
                oracle.add_owned(sandbox.life, [subnet], &node.user, &node.owner);
                Recorded::Within(node.user.clone())
            }
            Network::OwnBlock => {
                let owner = format!("cni-block/{host}/{network}");
                oracle.add_owned(sandbox.life, [subnet], &owner, &owner);
                // With the daemon, a host may give up a block that has no pod.
                if !self.has_daemon && oracle.is_live(sandbox.life) {
                    oracle.add_owned(self.idle_blocks.get(), [subnet], &owner, &owner);
                }
                Recorded::Within(owner)
            }
        };
        if sandbox.network == Network::Bridged {
            let gateway =
                Ipv4Addr::from(subnet.first.to_string().parse::<Ipv4Addr>().unwrap().to_bits() + 1).to_string();
            oracle.add_owned(sandbox.life, [Prefix::of(&gateway)], "the bridges", &format!("cni/gateway/{gateway}"));
        }
        let user = pod.user.clone().unwrap_or_else(|| format!("{} on {}", sandbox.id, self.title()));
        oracle.add(sandbox.life, Use { block, user, recorded });
    }

    pub async fn stop_sandbox(&self, oracle: &Oracle, sandbox: Sandbox) {
        let was_live = oracle.is_live(sandbox.life);
        oracle.end(sandbox.life);
        self.runtime.sandboxes.borrow_mut().remove(&sandbox.id);
        let later = |time, sends_del| {
            fs::remove_file(self.in_run(&format!("netns/{}", sandbox.id))).ok();
            self.runtime.leftovers.borrow_mut().push((Instant::now() + time, sandbox.clone(), sends_del));
        };
        match self.runtime.mishap.take() {
            Some(Mishap::LateDel(time)) => return later(time, true),
            Some(Mishap::LostDel(time)) => return later(time, false),
            Some(Mishap::RepeatedDel(time)) => {
                self.runtime.leftovers.borrow_mut().push((Instant::now() + time, sandbox.clone(), true))
            }
            other => self.runtime.mishap.set(other),
        }
        // Of the sandboxes that went with a boot or a Node, the runtime remembers only some.
        let sends_del = was_live || sandbox.id.ends_with(['0', '2', '4', '6', '8']);
        if !self.clear_away(&sandbox, sends_del).await {
            later(Duration::ZERO, sends_del);
        }
    }

    async fn clear_away(&self, sandbox: &Sandbox, sends_del: bool) -> bool {
        let _calls = self.calls.read().await;
        let is_done = *self.is_on.borrow() && (!sends_del || self.call_for("DEL", sandbox).await.is_some());
        if is_done {
            fs::remove_file(self.cached_result(sandbox)).ok();
            fs::remove_file(self.in_run(&format!("netns/{}", sandbox.id))).ok();
        }
        is_done
    }

    /// Sends the late DELs. On a host with no daemon it also sends GC, as nothing else frees what got no DEL.
    pub async fn tidy(&self) {
        for network in self.networks().iter().cycle() {
            for _ in 0..7 {
                sleep(Duration::from_millis(100)).await;
                let due =
                    Vec::from_iter(self.runtime.leftovers.borrow_mut().extract_if(.., |it| it.0 <= Instant::now()));
                for (time, sandbox, sends_del) in due {
                    if !self.clear_away(&sandbox, sends_del).await {
                        self.runtime.leftovers.borrow_mut().push((time, sandbox, sends_del));
                    }
                }
            }
            let Some(_calls) = self.calls.try_write().ok().filter(|_| *self.is_on.borrow()) else { continue };
            self.remove_forgotten_results();
            if !self.has_daemon {
                let valid = Vec::from_iter(
                    self.runtime.sandboxes.borrow().keys().map(|id| json!({"containerID": id, "ifname": "eth0"})),
                );
                let mut config = self.config(*network);
                (config["cniVersion"], config["cni.dev/valid-attachments"]) = ("1.1.0".into(), valid.into());
                self.call("", &[("CNI_COMMAND", "GC"), ("CNI_PATH", "/")], &config).await;
            }
        }
    }

    /// A power cut can bring back the cached result of a sandbox that had ended, or leave its file empty.
    fn remove_forgotten_results(&self) {
        let (sandboxes, leftovers) = (self.runtime.sandboxes.borrow(), self.runtime.leftovers.borrow());
        let known =
            Vec::from_iter(sandboxes.values().chain(leftovers.iter().map(|it| &it.1)).map(|it| self.cached_result(it)));
        for path in fs::read_dir(self.in_var("results")).unwrap().map(|entry| entry.unwrap().path()) {
            if !known.contains(&path) {
                fs::remove_file(path).unwrap();
            }
        }
    }

    /// `cidrd-cni adopt` for each network. Returns whether all succeeded.
    pub async fn adopt(&self) -> bool {
        if !*self.is_on.borrow() && self.is_blank.get() {
            return true;
        }
        // A call that began before the restore must have ended.
        drop(self.calls.write().await);
        for &network in self.networks() {
            let file = self.setup.files.write(&format!("{}.conf", self.title()), &self.config(network).to_string());
            let _calls = self.calls.read().await;
            if self.call(&format!("adopt {file}"), &[], &Value::Null).await.is_none() {
                return false;
            }
        }
        true
    }
}
