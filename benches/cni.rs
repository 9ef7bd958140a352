//! Times ADD in both modes, interleaved with the real host-local: `cargo bench --bench cni -- PATH_TO_HOST_LOCAL`.

use std::{
    collections::HashSet,
    io::Write,
    process::{Command, Stdio},
    time::Instant,
};

use serde_json::{Value, json};

const RUNS: usize = 5;
const FILLS: [usize; 2] = [110, 1000];
/// How many ADDs before each fill count towards it.
const WINDOW: usize = 110;

/// The address, and the milliseconds from the start of the process to its end.
fn add(program: &str, ipam: &Value, container: usize) -> (String, f64) {
    let config = json!({"cniVersion": "1.0.0", "name": "bench", "ipam": ipam}).to_string();
    let started = Instant::now();
    let mut command = Command::new(program);
    command.env_clear().envs([
        ("CNI_COMMAND", "ADD"),
        ("CNI_IFNAME", "eth0"),
        ("CNI_NETNS", "/none"),
        ("CNI_PATH", "/none"),
    ]);
    let mut call = command
        .env("CNI_CONTAINERID", format!("pod-{container}"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    call.stdin.take().unwrap().write_all(config.as_bytes()).unwrap();
    let output = call.wait_with_output().unwrap();
    let elapsed = started.elapsed().as_secs_f64() * 1000.0;
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    (result["ips"][0]["address"].as_str().unwrap_or_else(|| panic!("{program}: {result}")).to_owned(), elapsed)
}

/// The time of every ADD of one run: host-local's, and then each mode's.
fn run(host_local: &str) -> [Vec<f64>; 3] {
    let folder = tempfile::tempdir().unwrap();
    let (path, server) = (|name| folder.path().join(name), "127.0.0.1:17439");
    let mut daemon = Command::new(env!("CARGO_BIN_EXE_cidrd"));
    let mut daemon =
        daemon.args(["--log-level", "warn", "--listen", server, "--data-dir"]).arg(path("server")).spawn().unwrap();
    for pool in ["addresses 10.1.0.0/20 --kind addresses", "blocks 10.2.0.0/16 --ipv4-prefix-length 20"] {
        let mut create = Command::new(env!("CARGO_BIN_EXE_cidrctl"));
        assert!(
            create
                .args(["--server", server, "pool", "create"])
                .args(pool.split(' '))
                .output()
                .unwrap()
                .status
                .success()
        );
    }
    let plugin = env!("CARGO_BIN_EXE_cidrd-cni");
    let rivals = [
        (host_local, json!({"type": "host-local", "subnet": "10.0.0.0/20", "dataDir": path("a")})),
        (plugin, json!({"server": server, "pool": "addresses", "dataDir": path("b")})),
        (plugin, json!({"server": server, "pool": "blocks", "dataDir": path("c"), "mode": "node-block"})),
    ];
    let (mut times, mut given) = (<[Vec<f64>; 3]>::default(), HashSet::new());
    for container in 0..FILLS[1] {
        for at in (0..3).map(|turn| (turn + container) % 3) {
            let (address, milliseconds) = add(rivals[at].0, &rivals[at].1, container);
            assert!(given.insert(address), "an address was given twice");
            times[at].push(milliseconds);
        }
    }
    daemon.kill().unwrap();
    daemon.wait().unwrap();
    times
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn main() {
    let host_local = std::env::args().nth(1).filter(|it| it != "--bench").expect("give the path of host-local");
    let runs: Vec<_> = (0..RUNS).map(|_| run(&host_local)).collect();
    println!("| addresses | plugin | median ms | ratio to host-local (lowest to highest run) |\n|---|---|---|---|");
    for fill in FILLS {
        let median = |times: &[f64]| sorted(times[fill - WINDOW..fill].iter().copied())[WINDOW / 2];
        for (at, name) in ["host-local", "cluster-wide", "node-block"].into_iter().enumerate() {
            let milliseconds = sorted(runs.iter().map(|run| median(&run[at])))[RUNS / 2];
            let ratios = sorted(runs.iter().map(|run| median(&run[at]) / median(&run[0])));
            println!(
                "| {fill} | {name} | {milliseconds:.1} | {:.2} ({:.2} to {:.2}) |",
                ratios[RUNS / 2],
                ratios[0],
                ratios[RUNS - 1]
            );
        }
    }
}
