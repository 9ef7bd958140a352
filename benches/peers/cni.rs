//! ADD in each set-up, by turns with the real host-local.

use std::{collections::HashSet, env};

use serde_json::json;

use crate::{
    RUNS,
    plugins::{Plugin, as_the_chart_sets_it_up},
    report::{Report, Target},
    support::{Server, pki::Authority, plugin::PLUGIN},
};

/// As many as a kubelet runs by default. host-local gets slower with each.
const PODS: usize = 110;
const SET_UPS: [(&str, f64); 4] =
    [("as the chart sets it up", 1.0), ("over TLS", 1.5), ("without TLS", 1.0), ("from the Node's block", 1.0)];

/// The mean milliseconds of each set-up's ADD, and last those of host-local's.
async fn fill() -> [f64; 5] {
    let (files, chart_files) = (Authority::new(), Authority::new());
    let (chart, _server, _host) = as_the_chart_sets_it_up(&chart_files).await;
    let plain = Server::start("--pool blocks=10.2.0.0/16").await;
    plain.ctl("pool create addresses 10.3.0.0/24 --kind addresses").ok();
    let secret = "secret".repeat(6);
    let (token, socket) = (files.write("token", &secret), format!("unix:{}", files.path("socket")));
    let access = files.write("access", &format!("callers: [{{name: host, role: allocator, token: {secret}}}]"));
    let tls =
        Server::start(&format!("{} --access-file {access} --listen {socket}", files.flags("tls-", "cidrd"))).await;
    tls.ctl(&format!("pool create addresses 10.4.0.0/24 --kind addresses --server {socket}")).ok();
    let ours = |ipam| Plugin { program: PLUGIN.into(), ipam };
    let plugins = [
        chart,
        ours(json!({
            "server": format!("https://{}", tls.address), "serverName": "cidrd", "caFile": files.path("ca.crt"),
            "tokenFile": token, "pool": "addresses", "dataDir": files.path("a"),
        })),
        ours(json!({"server": plain.url(), "pool": "addresses", "dataDir": files.path("b")})),
        ours(json!({"server": plain.url(), "pool": "blocks", "dataDir": files.path("c"), "mode": "node-block"})),
        Plugin {
            program: env::var("CIDRD_HOST_LOCAL").expect("use benches/run"),
            ipam: json!({"type": "host-local", "subnet": "10.0.0.0/24", "dataDir": files.path("d")}),
        },
    ];
    let (mut means, mut given) = ([0.0; 5], HashSet::new());
    for pod in 0..PODS {
        for at in (0..plugins.len()).map(|turn| (turn + pod) % plugins.len()) {
            means[at] += plugins[at].time([format!("pod-{pod}")].into_iter(), &mut given) / PODS as f64;
        }
    }
    means
}

pub async fn add(report: &mut Report) {
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        runs.push(fill().await);
    }
    for (at, (set_up, target)) in SET_UPS.into_iter().enumerate() {
        let pairs = runs.iter().map(|means| (means[at], means[SET_UPS.len()]));
        report.add(&format!("CNI ADD {set_up}, ms"), "host-local", Target::AtMost(target), pairs);
    }
}
