//! ADD in both modes, by turns with the real host-local.

use std::{
    collections::HashSet,
    env,
    io::Write,
    process::{Command, Stdio},
    time::Instant,
};

use serde_json::{Value, json};

use crate::{
    RUNS,
    report::{Report, Target},
    support::{Server, plugin::PLUGIN},
};

const FILLS: [usize; 2] = [110, 1000];

/// The address, and the milliseconds from the start of the process to its end.
fn call(program: &str, ipam: &Value, container: usize) -> (String, f64) {
    let config = json!({"cniVersion": "1.0.0", "name": "bench", "ipam": ipam}).to_string();
    let mut command = Command::new(program);
    command.env_clear().envs([
        ("CNI_COMMAND", "ADD"),
        ("CNI_IFNAME", "eth0"),
        ("CNI_NETNS", "/none"),
        ("CNI_PATH", "/none"),
    ]);
    command.env("CNI_CONTAINERID", format!("pod-{container}")).stdin(Stdio::piped()).stdout(Stdio::piped());
    let started = Instant::now();
    let mut call = command.spawn().unwrap();
    call.stdin.take().unwrap().write_all(config.as_bytes()).unwrap();
    let output = call.wait_with_output().unwrap();
    let elapsed = started.elapsed().as_secs_f64() * 1000.0;
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    (result["ips"][0]["address"].as_str().unwrap_or_else(|| panic!("{program}: {result}")).to_owned(), elapsed)
}

/// The time of every ADD: host-local's, and then each mode's.
async fn fill() -> [Vec<f64>; 3] {
    let host_local = env::var("CIDRD_HOST_LOCAL").expect("use benches/run");
    let server = Server::start("").await;
    server.ctl("pool create addresses 10.1.0.0/20 --kind addresses").ok();
    server.ctl("pool create blocks 10.2.0.0/16 --ipv4-prefix-length 20").ok();
    let path = |name| server.scratch.path().join(name);
    let rivals = [
        (&*host_local, json!({"type": "host-local", "subnet": "10.0.0.0/20", "dataDir": path("a")})),
        (PLUGIN, json!({"server": server.url(), "pool": "addresses", "dataDir": path("b")})),
        (PLUGIN, json!({"server": server.url(), "pool": "blocks", "dataDir": path("c"), "mode": "node-block"})),
    ];
    let (mut times, mut given) = (<[Vec<f64>; 3]>::default(), HashSet::new());
    for container in 0..FILLS[1] {
        for at in (0..3).map(|turn| (turn + container) % 3) {
            let (address, milliseconds) = call(rivals[at].0, &rivals[at].1, container);
            assert!(given.insert(address), "an address was given twice");
            times[at].push(milliseconds);
        }
    }
    times
}

pub async fn add(report: &mut Report) {
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        runs.push(fill().await);
    }
    for (at, mode) in [(1, "cluster-wide"), (2, "node-block")] {
        for count in FILLS {
            let mean = |times: &[f64]| times[..count].iter().sum::<f64>() / count as f64;
            let means = runs.iter().map(|run| (mean(&run[at]), mean(&run[0])));
            report.add(&format!("CNI ADD, {mode}, filling to {count}, ms"), "host-local", Target::AtMost(1.0), means);
        }
    }
}
