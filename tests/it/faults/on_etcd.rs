//! Three hosts, each with a replica and a member of etcd. Clients reach every replica, even one that is cut off.

use std::time::Duration;

use fastrand::Rng;
use tokio::time::{Instant, sleep};

use super::{
    Site,
    load::Recorder,
    program::Program,
    transaction::{LONGEST_TTL, TOO_LARGE_FOR_ETCD},
};
use crate::support::{Process, Ran, becomes, etcd::member_flags, netns::Lan, run};

const HOSTS: usize = 3;
/// The shortest that etcd grants.
const LEASE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    /// While it works on a transaction that needs the journal.
    KillLeader,
    StopLeader,
    PauseLeader,
    /// The leader loses its key and is not told, while it gets every kind of call, or only reads.
    Depose,
    DeposeUnderReads,
    KillMember,
    LoseQuorum,
    CutOffLeader,
    CutOffAnyHost,
    Compact,
    ClockJump,
}

pub const ROUND: [Fault; 11] = {
    use Fault::*;
    [
        KillLeader,
        StopLeader,
        PauseLeader,
        Depose,
        DeposeUnderReads,
        KillMember,
        LoseQuorum,
        CutOffLeader,
        CutOffAnyHost,
        Compact,
        ClockJump,
    ]
};

pub struct OnEtcd {
    replicas: Vec<Process>,
    members: Vec<Process>,
    program: Program,
    lan: Lan,
}

fn url(host: usize, port: u16) -> String {
    format!("http://{}:{port}", Lan::address(host % HOSTS))
}

/// Starting with the host's own.
fn endpoints(host: usize) -> String {
    Vec::from_iter((0..HOSTS).map(|step| url(host + step, 2379))).join(",")
}

impl OnEtcd {
    pub fn start(program: Program) -> Self {
        let mut site = Self { replicas: Vec::new(), members: Vec::new(), program, lan: Lan::new(HOSTS) };
        site.members = (0..HOSTS).map(|host| site.member(host)).collect();
        site.replicas = (0..HOSTS).map(|host| site.replica(host)).collect();
        site
    }

    fn member(&self, host: usize) -> Process {
        let flags = member_flags(&format!("m{host}"), &url(host, 2379), &url(host, 2380));
        let all = Vec::from_iter((0..HOSTS).map(|host| format!("m{host}={}", url(host, 2380)))).join(",");
        let line = format!("etcd {flags} --initial-cluster {all} --pre-vote --snapshot-count 2000");
        Process::spawn(self.lan.hosts[host].command(&line).current_dir(&self.program.folder))
    }

    fn replica(&self, host: usize) -> Process {
        let (path, address) = (&self.program.path, Lan::address(host));
        let line = format!(
            "{path} --insecure --listen {address}:7431 --etcd-lease {LEASE:?} --etcd-endpoints {}",
            endpoints(host)
        );
        Process::spawn(self.program.complete(&mut self.lan.hosts[host].command(&line), host))
    }

    fn etcdctl(&self, line: &str) -> Ran {
        run(&mut self.lan.hosts[0].command(&format!("etcdctl --endpoints {} {line}", endpoints(0))), "")
    }

    async fn leader(&self) -> usize {
        let mut leader = None;
        let mut look = || {
            let record = self.etcdctl("get /cidrd/leader").stdout;
            leader = (0..HOSTS).find(|&host| record.contains(&url(host, 7431)));
            leader.is_some()
        };
        becomes(true, async || look()).await;
        leader.unwrap()
    }
}

impl Site for OnEtcd {
    type Fault = Fault;

    fn servers(&self) -> Vec<String> {
        (0..HOSTS).map(|host| self.program.socket(host)).collect()
    }

    fn casualty(&mut self) -> Option<String> {
        self.replicas.iter_mut().chain(&mut self.members).find_map(|it| (!it.is_running()).then(|| it.log()))
    }

    async fn inject(&mut self, fault: Fault, random: &mut Rng, recorder: &Recorder) {
        // Shorter than the lease, or longer.
        let (leader, any, outage) =
            (self.leader().await, random.usize(..HOSTS), LEASE.mul_f64(0.2 + 2.0 * random.f64()));
        match fault {
            Fault::KillLeader | Fault::StopLeader => {
                match fault {
                    Fault::KillLeader => {
                        // A first one shows how long it takes.
                        let (server, started) = (self.program.socket(leader), Instant::now());
                        recorder.send_large(&server, 3 * TOO_LARGE_FOR_ETCD, random).await.unwrap();
                        let call = recorder.send_large(&server, 3 * TOO_LARGE_FOR_ETCD, random);
                        sleep(started.elapsed().mul_f64(0.3 + 0.6 * random.f64())).await;
                        self.replicas[leader].kill();
                        call.await.unwrap();
                    }
                    _ => self.replicas[leader].terminate().await,
                }
                sleep(outage / 4).await;
                self.replicas[leader] = self.replica(leader);
            }
            Fault::PauseLeader => {
                self.replicas[leader].signal(libc::SIGSTOP);
                sleep(LEASE + outage / 2).await;
                self.replicas[leader].signal(libc::SIGCONT);
            }
            Fault::Depose => drop(self.etcdctl("del /cidrd/leader")),
            Fault::DeposeUnderReads => {
                // A change would tell it, even an expiry or one that another replica forwards.
                recorder.state().only_read = (0..HOSTS).collect();
                sleep(LEASE / 10 + LONGEST_TTL).await;
                self.etcdctl("del /cidrd/leader");
                self.leader().await;
                sleep(LEASE / 10).await;
                recorder.state().only_read = vec![leader];
                sleep(LEASE / 2).await;
                recorder.state().only_read.clear();
            }
            Fault::KillMember | Fault::LoseQuorum => {
                let lost = &[any, (any + 1) % HOSTS][..if matches!(fault, Fault::LoseQuorum) { 2 } else { 1 }];
                lost.iter().for_each(|&host| self.members[host].kill());
                sleep(outage).await;
                lost.iter().for_each(|&host| self.members[host] = self.member(host));
            }
            Fault::CutOffLeader | Fault::CutOffAnyHost => {
                let host = if matches!(fault, Fault::CutOffLeader) { leader } else { any };
                self.lan.cut_off(host);
                sleep(LEASE / 2 + outage).await;
                self.lan.connect(host);
            }
            Fault::Compact => {
                let compact = || {
                    let reply: serde_json::Value =
                        serde_json::from_str(&self.etcdctl("get none -w json").stdout).ok()?;
                    self.etcdctl(&format!("compact {}", reply["header"]["revision"])).code
                };
                becomes(Some(0), async || compact()).await;
            }
            Fault::ClockJump => (0..HOSTS).for_each(|host| self.program.jump_clock(host, random)),
        }
    }
}
