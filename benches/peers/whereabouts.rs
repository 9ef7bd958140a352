//! ADD as the chart sets it up, by turns with the whereabouts program that `CIDRD_WHEREABOUTS` names.

use std::{
    collections::HashSet,
    env,
    io::Write,
    process::{Child, Command, Stdio},
    time::Instant,
};

use serde_json::{Value, json};

use crate::{
    RUNS,
    report::{Report, Target},
    support::{
        Server,
        cluster::Cluster,
        host::Host,
        pki::Authority,
        plugin::PLUGIN,
        signer::{DAEMON, Signer},
    },
};

const IN_TURN: usize = 50;
const AT_ONCE: usize = 100;

struct Plugin {
    program: String,
    ipam: Value,
}

impl Plugin {
    fn start(&self, pod: &str) -> Child {
        let arguments = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={pod};K8S_POD_UID=uid-{pod}");
        let mut command = Command::new(&self.program);
        command.env_clear().envs([("CNI_COMMAND", "ADD"), ("CNI_IFNAME", "net1"), ("CNI_PATH", "/none")]);
        command.envs([("CNI_CONTAINERID", pod), ("CNI_ARGS", &arguments), ("CNI_NETNS", "/none/none")]);
        let mut call = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let config = json!({"cniVersion": "1.0.0", "name": "bench", "ipam": self.ipam});
        call.stdin.take().unwrap().write_all(config.to_string().as_bytes()).unwrap();
        call
    }

    /// Starts them all, and returns the milliseconds until the last has ended.
    fn time(&self, pods: impl Iterator<Item = String>, given: &mut HashSet<Value>) -> f64 {
        let started = Instant::now();
        let calls = Vec::from_iter(pods.map(|pod| self.start(&pod)));
        let outputs = Vec::from_iter(calls.into_iter().map(|call| call.wait_with_output().unwrap()));
        let elapsed = started.elapsed().as_secs_f64() * 1e3;
        for output in outputs {
            let result: Value = serde_json::from_slice(&output.stdout).unwrap();
            assert!(output.status.success() && given.insert(result["ips"][0]["address"].clone()), "{result}");
        }
        elapsed
    }
}

/// The definitions have no schema, since the API server only has to store what it is sent.
fn whereabouts(program: String, cluster: &Cluster, files: &Authority) -> Plugin {
    for kind in ["IPPool", "OverlappingRangeIPReservation"] {
        let (plural, group) = (format!("{}s", kind.to_lowercase()), "whereabouts.cni.cncf.io");
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let versions = [json!({"name": "v1alpha1", "served": true, "storage": true, "schema": schema})];
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions},
        });
        cluster.kubectl("create -f -", &definition.to_string()).ok();
    }
    cluster.kubectl("wait crd --all --for condition=Established", "").ok();
    let defaults = json!({"kubernetes": {"kubeconfig": cluster.kubeconfig}}).to_string();
    let ipam = json!({"type": "whereabouts", "range": "10.2.0.0/22", "configuration_path": files.write("defaults", &defaults)});
    Plugin { program, ipam }
}

/// With TLS, a signed token and the daemon.
async fn cidrd(files: &Authority) -> (Plugin, Server, Host) {
    let signer = Signer::new();
    files.write("keys", &Signer::keys(&[&signer]));
    let host =
        format!("{{name: host, role: host, issuer: own, subject: '{DAEMON}', cluster: kubernetes, pools: [lan]}}");
    let access = files
        .write("access", &format!("issuers: [{{name: own, audience: cidrd, keys_file: keys}}]\ncallers: [{host}]"));
    let (tls, socket) = (files.flags("tls-", "cidrd"), format!("unix:{}", files.path("socket")));
    let server = Server::start(&format!("{tls} --access-file {access} --listen {socket}")).await;
    server.ctl(&format!("pool create lan 10.1.0.0/22 --kind addresses --server {socket}")).ok();
    let (url, authority) =
        (format!("https://{}", server.address), std::fs::read_to_string(files.path("ca.crt")).unwrap());
    let flags = "--node-name node1 --server-name cidrd".into();
    let host = Host::start_with(flags, &url, &signer.token_of("node1"), &[("cluster/ca.crt", &authority)]).await;
    (Plugin { program: PLUGIN.into(), ipam: host.network.config["ipam"].clone() }, server, host)
}

pub async fn add(report: &mut Report, was_asked_for: bool) {
    let Ok(program) = env::var("CIDRD_WHEREABOUTS") else {
        assert!(!was_asked_for, "set CIDRD_WHEREABOUTS to the path of the whereabouts program");
        return eprintln!("the part whereabouts is left out, since CIDRD_WHEREABOUTS is not set");
    };
    let (mut in_turn, mut at_once) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        let (files, cluster) = (Authority::new(), Cluster::start().await);
        let (ours, _server, _host) = cidrd(&files).await;
        let plugins = [ours, whereabouts(program.clone(), &cluster, &files)];
        let (mut given, mut sums) = (HashSet::new(), [0.0; 2]);
        for pod in 0..IN_TURN {
            for at in [pod % 2, 1 - pod % 2] {
                sums[at] += plugins[at].time([format!("one-{pod}")].into_iter(), &mut given);
            }
        }
        in_turn.push(sums.map(|sum| sum / IN_TURN as f64).into());
        at_once
            .push(plugins.map(|plugin| plugin.time((0..AT_ONCE).map(|pod| format!("many-{pod}")), &mut given)).into());
    }
    report.add("CNI ADD, as the chart sets it up, ms", "whereabouts", Target::AtMost(0.1), in_turn);
    report.add(&format!("{AT_ONCE} such ADDs at once, ms"), "whereabouts", Target::AtMost(0.1), at_once);
}
