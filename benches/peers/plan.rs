//! Every `cidrctl` command and a start, on a plan and on one of ten times its size.

use std::{
    fmt::Write,
    fs,
    net::Ipv4Addr,
    process::Stdio,
    time::{Duration, Instant},
};

use crate::{
    report::{Report, Target, median},
    support::{CIDRCTL, Server, words},
};

/// The prefix lengths of the eight levels. The last is of address pools.
const LEVELS: [u32; 8] = [8, 10, 12, 14, 16, 19, 22, 24];
const FIRST: u32 = 0x0a00_0000;

#[derive(Clone, Copy)]
pub struct Size {
    /// The levels above them make 1.285 pools of each.
    pub subnets: u32,
    /// Spread evenly over the subnets, and in address order.
    pub hosts: u32,
    /// All in one pool beside the tree.
    pub pods: u32,
    /// All on the top pool.
    pub exclusions: u32,
    /// Owners of one and the same address.
    pub sharers: u32,
    /// Released blocks of the pods' pool that are cooling down.
    pub cooling: u32,
}

pub const SMALL: Size = Size { subnets: 156, hosts: 156, pods: 100, exclusions: 1, sharers: 1, cooling: 1 };

/// What grows, and the size at a given number of tenths.
type Dimension = (&'static str, fn(u32) -> Size);

fn dimensions() -> [Dimension; 6] {
    [
        ("20,000 pools", |n| Size { subnets: 1560 * n, ..SMALL }),
        ("A million allocations in one pool", |n| Size { pods: 100_000 * n, ..SMALL }),
        ("4,000 exclusions over 5,000 pools", |n| Size { subnets: 4000, exclusions: 400 * n, ..SMALL }),
        ("20,000 owners of one address", |n| Size { sharers: 2000 * n, ..SMALL }),
        ("100,000 cooling blocks", |n| Size { cooling: 10_000 * n, ..SMALL }),
        ("20,000 pools with a million allocations", |n| Size { subnets: 1560 * n, hosts: 100_000 * n, ..SMALL }),
    ]
}

const QUESTIONS: [&str; 23] = [
    "apply -f plan.yaml",
    "diff -f plan.yaml",
    "plan",
    "pool list",
    "pool list -o csv",
    "pool get p8-0",
    "tree",
    "tree 10.0.0.0/24",
    "free --pool p8-0",
    "free --within 10.0.0.0/8 --prefix-length 24",
    "forecast",
    "check",
    "whois 192.0.2.1",
    "whois 10.0.0.254",
    "whois 100.64.0.0/10",
    "list --sort address",
    "map p8-0",
    "list",
    "list -o json",
    "list -o csv",
    "list --address 10.0.0.0/24",
    "history --owner host-0",
    "export",
];

/// Together they leave the plan as it was. None moves more than one subnet's hosts, or 16 pools.
const EDITS: [&str; 33] = [
    "allocate one --pool pods",
    "update one --label team=web",
    "transfer one two",
    "release two",
    "adopt three 192.0.2.1",
    "release three",
    "pool update p8-0 --label team=web",
    "pool update p8-0 --remove-label team",
    "pool update p8-0 --exclude 10.0.0.253",
    "pool update p8-0 --remove-exclusion 10.0.0.253",
    "pool update p8-0 --exclude 10.0.0.0/20",
    "pool update p8-0 --remove-exclusion 10.0.0.0/20",
    "pool update pods --exclude 100.64.0.9",
    "pool update pods --remove-exclusion 100.64.0.9",
    "pool update p8-0 --remove-range 10.0.0.0/8 --add-range 10.0.0.0/7",
    "pool update p8-0 --remove-range 10.0.0.0/7 --add-range 10.0.0.0/8",
    "pool update pods --add-range 100.128.0.0/16",
    "pool update pods --remove-range 100.128.0.0/16",
    "pool update p8-0 --paused",
    "pool resume p8-0",
    "pool drain p8-0",
    "pool reopen p8-0",
    "pool drain pods",
    "pool reopen pods",
    "pool create new --parent p8-0 --carve ipv4/20",
    "pool delete new",
    "pool create level 10.0.0.0/9 --parent p8-0 --absorb",
    "pool dissolve level",
    "pool create slice 10.0.0.2-10.0.0.99 --parent p24-0 --absorb",
    "pool dissolve slice",
    "allocate planned --pool p8-0",
    "pool create new --from-reservation planned",
    "pool delete new",
];

impl Size {
    pub fn plan(self) -> String {
        let exclusion =
            |at| format!("{}-{}", subnet_address(at % self.subnets, 200), subnet_address(at % self.subnets, 210));
        let exclusions = Vec::from_iter((0..self.exclusions).map(exclusion)).join(", ");
        let mut file = format!("pools:\n- {{name: p8-0, ranges: [10.0.0.0/8], exclusions: [{exclusions}]}}\n");
        file += "- {name: pods, kind: addresses, ranges: [100.64.0.0/10], cooldown: 24h}\n";
        for [above, length] in LEVELS.array_windows() {
            for at in 0..self.subnets.div_ceil(1 << (24 - length)) {
                let (start, parent) = (FIRST + (at << (32 - length)), at >> (length - above));
                let range = format!("{}/{length}", Ipv4Addr::from_bits(start));
                let kind = format!(", kind: addresses, gateways: [{}]", Ipv4Addr::from_bits(start + 1));
                let kind = if *length == 24 { &kind } else { "" };
                writeln!(file, "- {{name: p{length}-{at}, parent: p{above}-{parent}, ranges: [{range}]{kind}}}")
                    .unwrap();
            }
        }
        file
    }

    pub fn allocations(self) -> String {
        let each = self.hosts.div_ceil(self.subnets);
        let host = |at| format!("host-{at},{}\n", subnet_address(at / each, 2 + at % each));
        let pod = |at| format!("pod-{at},{}\n", Ipv4Addr::from_bits(0x6440_0001 + at));
        let rows = (0..self.hosts).map(host).chain((0..self.pods).map(pod));
        let sharers = (0..self.sharers).map(|at| format!("sharer-{at},192.0.2.1\n"));
        let gone = (0..self.cooling).map(|at| format!("gone-{at},{}\n", Ipv4Addr::from_bits(0x6460_0000 + at)));
        ["owner,cidr\n".to_owned()].into_iter().chain(rows).chain(sharers).chain(gone).collect()
    }
}

fn subnet_address(subnet: u32, host: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST + (subnet << 8) + host)
}

/// In milliseconds, from the start of `cidrctl` to its end.
pub fn time(server: &Server, line: &str) -> f64 {
    let mut command = words(CIDRCTL, &format!("--server {} --timeout 10m {line}", server.url()));
    command.current_dir(&server.scratch).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    let (started, output) = (Instant::now(), command.output().unwrap());
    let has_findings = line == "check" && output.status.code() == Some(1);
    assert!(output.status.success() || has_findings, "{line}: {}", String::from_utf8_lossy(&output.stderr));
    started.elapsed().as_secs_f64() * 1e3
}

/// Each command with its time. The edits come last.
async fn measure(size: Size) -> Vec<(&'static str, f64)> {
    let mut server = Server::start("").await;
    let folder: &std::path::Path = server.scratch.as_ref();
    fs::write(folder.join("plan.yaml"), size.plan()).unwrap();
    fs::write(folder.join("held.csv"), size.allocations()).unwrap();
    let mut times = vec![("the first apply", time(&server, "apply -f plan.yaml"))];
    times.push(("adopt -f", time(&server, "adopt -f held.csv")));
    times.push(("release --owner-prefix", time(&server, "release --owner-prefix gone- --yes")));

    server.process.terminate().await;
    let started = Instant::now();
    server.respawn();
    while !server.process.log().contains("serving") {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    times.push(("start-up", started.elapsed().as_secs_f64() * 1e3));

    // Only this one reads all of history.
    times.push(("the first forecast", time(&server, "forecast")));

    for line in QUESTIONS {
        let first = time(&server, line);
        let again = (0..if first < 1000.0 { 2 } else { 0 }).map(|_| time(&server, line));
        times.push((line, median(again.chain([first]))));
    }
    let rounds = [(); 3].map(|()| EDITS.map(|line| time(&server, line)));
    times.extend(EDITS.iter().enumerate().map(|(at, &line)| (line, median(rounds.map(|round| round[at])))));
    times
}

pub async fn ten_times(report: &mut Report) {
    for (dimension, size) in dimensions() {
        let (small, large) = (measure(size(1)).await, measure(size(10)).await);
        let times =
            Vec::from_iter(large.into_iter().zip(small).map(|((line, large), (_, small))| (line, large, small)));
        for (line, large, small) in &times {
            eprintln!("{dimension}: {line}: {large:.0} ms, {small:.0} ms at a tenth, ratio {:.1}", large / small);
        }
        let (line, large, small) = times.iter().max_by(|a, b| (a.1 / a.2).total_cmp(&(b.1 / b.2))).unwrap();
        let work = format!("{dimension}, the command that grows most (`{line}`), ms");
        report.add(&work, "a tenth", Target::AtMost(15.0), [(*large, *small)]);
        let (line, slowest, _) = times[times.len() - EDITS.len()..].iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
        let work = format!("{dimension}, the slowest edit (`{line}`), ms");
        report.add(&work, "the limit", Target::AtMost(1.0), [(*slowest, 100.0)]);
    }
}
