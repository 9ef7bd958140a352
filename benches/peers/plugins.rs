//! Times the ADD of any IPAM plugin.

use std::{
    collections::HashSet,
    io::Write,
    process::{Child, Command, Stdio},
    time::Instant,
};

use serde_json::{Value, json};

use crate::support::{
    Server,
    host::Host,
    pki::Authority,
    signer::{DAEMON, Signer},
};

pub struct Plugin {
    pub program: String,
    pub ipam: Value,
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
    pub fn time(&self, pods: impl Iterator<Item = String>, given: &mut HashSet<Value>) -> f64 {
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

/// With TLS, a signed token, the daemon, and the image's plugin.
pub async fn as_the_chart_sets_it_up(files: &Authority) -> (Plugin, Server, Host) {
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
    let program = std::env::var("CIDRD_STATIC_PLUGIN").expect("use benches/run");
    (Plugin { program, ipam: host.network.config["ipam"].clone() }, server, host)
}
