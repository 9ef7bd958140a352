//! Runs a Pod's containers as its spec says: arguments, environment, volumes, user, capabilities and read-only root.
//!
//! It stands in for a kubelet where a test decides when each pod starts and dies. `nodes` has real kubelets.
//! The programs are those just built, and the host's network is a namespace.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    process::Command,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;
use tempfile::TempDir;

use super::{CIDRD, Process, becomes, cluster::Cluster, netns::Netns, run};

pub struct Kubelet<'a> {
    pub cluster: &'a Cluster,
    pub node: &'a str,
    pub address: String,
    pub network: &'a Netns,
    /// What host paths are under.
    pub disk: TempDir,
}

pub struct Pod<'a> {
    pub containers: Vec<Process>,
    pub object: Value,
    kubelet: &'a Kubelet<'a>,
    volumes: TempDir,
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

impl Kubelet<'_> {
    /// Waits for the scheduler to put a component's Pod here, and starts it.
    pub async fn start(&self, component: &str) -> Pod<'_> {
        let line = format!(
            "get pods -n kube-system -o json -l app.kubernetes.io/component={component} --field-selector spec.nodeName={}",
            self.node
        );
        let find = || self.cluster.kubectl(&line, "").json()["items"][0].clone();
        becomes(false, async || find().is_null()).await;
        let mut pod =
            Pod { containers: Vec::new(), object: find(), kubelet: self, volumes: tempfile::tempdir().unwrap() };
        let spec = pod.object["spec"].clone();
        assert_eq!(
            (&spec["hostNetwork"], &spec["dnsPolicy"]),
            (&true.into(), &"Default".into()),
            "it needs a pod network"
        );
        each(&spec["volumes"]).for_each(|volume| pod.create(volume));
        for container in each(&spec["initContainers"]) {
            run(&mut pod.command(container, None), "").ok();
        }
        pod.containers = each(&spec["containers"]).map(|it| Process::spawn(&mut pod.command(it, None))).collect();
        pod
    }

    pub fn host_path(&self, path: &str) -> PathBuf {
        self.disk.path().join(path.trim_start_matches('/'))
    }
}

impl Pod<'_> {
    pub async fn becomes_ready(&mut self) {
        for (container, process) in each(&self.object["spec"]["containers"]).zip(&mut self.containers) {
            let probes = ["livenessProbe", "readinessProbe"].map(|probe| &container[probe]["httpGet"]);
            for get in probes.into_iter().filter(|get| !get.is_null()) {
                let url = format!("http://{}:{}{}", text(&get["host"]), get["port"], text(&get["path"]));
                let probe = async || {
                    assert!(process.is_running());
                    run(&mut self.kubelet.network.command(&format!("curl --fail --noproxy * {url}")), "").code
                };
                becomes(Some(0), probe).await;
            }
        }
    }

    /// As `kubectl exec` would, in the first container.
    pub fn exec(&self, line: &str) -> String {
        run(&mut self.command(&self.object["spec"]["containers"][0], Some(line)), "").ok()
    }

    pub fn token(&self) -> String {
        let (account, pod) = (text(&self.object["spec"]["serviceAccountName"]), text(&self.object["metadata"]["name"]));
        let line = format!("create token {account} -n kube-system --bound-object-kind Pod --bound-object-name {pod}");
        self.kubelet.cluster.kubectl(&line, "").ok().trim().to_owned()
    }

    fn folder(&self, volume: &Value) -> PathBuf {
        let own = || self.volumes.path().join(text(&volume["name"]));
        volume["hostPath"]["path"].as_str().map_or_else(own, |path| self.kubelet.host_path(path))
    }

    fn create(&self, volume: &Value) {
        let (folder, cluster) = (self.folder(volume), self.kubelet.cluster);
        fs::create_dir_all(&folder).unwrap();
        if let Some(name) = volume["secret"]["secretName"].as_str() {
            let secret = cluster.kubectl(&format!("get secret {name} -n kube-system -o json"), "").json();
            for (key, value) in secret["data"].as_object().unwrap() {
                fs::write(folder.join(key), STANDARD.decode(text(value)).unwrap()).unwrap();
            }
        } else if volume["projected"].is_object() {
            fs::write(folder.join("token"), self.token()).unwrap();
            fs::write(folder.join("namespace"), "kube-system").unwrap();
            fs::copy(cluster.folder.path().join("ca.crt"), folder.join("ca.crt")).unwrap();
        } else if volume["emptyDir"].is_object() {
            chown(&folder, None, self.object["spec"]["securityContext"]["fsGroup"].as_u64().map(|id| id as u32))
                .unwrap();
            fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        }
    }

    fn command(&self, container: &Value, instead: Option<&str>) -> Command {
        let security = &container["securityContext"];
        assert_eq!(security["capabilities"]["drop"], serde_json::json!(["ALL"]));
        let added: String =
            each(&security["capabilities"]["add"]).map(|it| format!(",+{}", text(it).to_lowercase())).collect();
        assert_eq!(
            (&security["readOnlyRootFilesystem"], &security["allowPrivilegeEscalation"]),
            (&true.into(), &false.into())
        );
        let mut command = self.kubelet.network.command(
            "bwrap --unshare-pid --die-with-parent --clearenv --setenv PATH /programs:/usr/bin --ro-bind /usr /usr \
             --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev --ro-bind /sys /sys --chdir /",
        );
        command.arg("--ro-bind").arg(Path::new(CIDRD).parent().unwrap()).arg("/programs");
        for mount in each(&container["volumeMounts"]) {
            let volume = each(&self.object["spec"]["volumes"]).find(|volume| volume["name"] == mount["name"]).unwrap();
            let (how, path) =
                (if mount["readOnly"] == true { "--ro-bind" } else { "--bind" }, text(&mount["mountPath"]));
            command.args(["--dir", path, how]).arg(self.folder(volume)).arg(path);
        }
        let mut arguments: Vec<_> = match instead {
            Some(line) => line.split(' ').map(str::to_owned).collect(),
            None => each(&container["command"]).chain(each(&container["args"])).map(|it| text(it).to_owned()).collect(),
        };
        for variable in each(&container["env"]) {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                Some("status.hostIP") => &self.kubelet.address,
                Some("spec.nodeName") => self.kubelet.node,
                _ => text(&variable["value"]),
            };
            let name = text(&variable["name"]);
            command.args(["--setenv", name, value]);
            arguments.iter_mut().for_each(|argument| *argument = argument.replace(&format!("$({name})"), value));
        }
        let identity = format!("--reuid {} --regid {}", security["runAsUser"], security["runAsGroup"]);
        let last = format!(
            "--remount-ro / setpriv {identity} --clear-groups --bounding-set -all{added} --inh-caps -all --no-new-privs"
        );
        command.args(last.split(' ')).args(arguments);
        command
    }
}
