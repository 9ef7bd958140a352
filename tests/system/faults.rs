//! What can go wrong. Each fault returns once its cause is gone again.

use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    host::Host,
    link::{Flow, Link},
    load::Load,
    operator::{Reservation, STRAY_BLOCK},
    oracle::{Breach, Held},
    runtime::{Mishap, Network},
    site::{NODES, Site},
    system::{System, millis},
};

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    Server(OfServer),
    Agent(OfAgent),
    Host(OfHost),
    Operator(OfOperator),
}

/// What any program can suffer.
#[derive(Debug, Clone, Copy)]
pub enum Harm {
    Kill,
    Stop,
    Pause,
    CutOff,
    /// Servers have no token.
    ExpiredToken,
}

#[derive(Debug, Clone, Copy)]
pub enum OfServer {
    Program(Harm),
    KillInRecovery,
    PowerCut,
    PowerCutInRecovery,
    FullDisk,
    Depose,
    KillMember,
    PauseMember,
    LoseQuorum,
    Compact,
}

#[derive(Debug, Clone, Copy)]
pub enum OfAgent {
    Program(Harm),
    CutOffFromApiServer,
    StaleWatch,
    PauseApiServer,
}

#[derive(Debug, Clone, Copy)]
pub enum OfHost {
    Daemon(Harm),
    CutOff,
    KillPlugin,
    PausePlugin,
    LateDel,
    LostDel,
    RepeatedDel,
    Reboot,
    PowerCut,
    WipedDataDir,
    ClonedDataDir,
    /// Its host is switched off first.
    NodeDeleted,
    /// Its host stays on, and its pods end. Its daemon may end too, and it may be cut off.
    NodeRecreated,
}

#[derive(Debug, Clone, Copy)]
pub enum OfOperator {
    PlanChange,
    /// A Node that has yet to join is given the blocks of another owner.
    MistakenReservation,
    /// A team's admin tries to take another team's block.
    Trespass,
    ClockJump,
    CrashInLargeTransaction,
    /// The backup is as old as the last restore.
    Restore,
    LostStore,
}

/// Each with what undoes it.
const PLAN_CHANGES: [(&str, &str); 6] = [
    ("update lan --exclude 10.1.0.4-10.1.0.9", "update lan --remove-exclusion 10.1.0.4-10.1.0.9"),
    ("drain lan 10.1.0.0/28", "reopen lan 10.1.0.0/28"),
    ("update blocks --paused", "resume blocks --force"),
    ("update lan --cooldown 1s --strategy rotate", "update lan --cooldown 0s --strategy pack"),
    ("create half 10.0.0.0/26 --parent pods --absorb --ipv4-prefix-length 29", "dissolve half"),
    ("update pods --strategy pack", "update pods --strategy rotate"),
];

/// Mostly shorter than a lease or a call's timeout, and sometimes longer.
fn outage(random: &mut Rng) -> Duration {
    let longest = if random.u8(..5) == 0 { 3000 } else { 500 };
    millis(random, 0..longest)
}

async fn cut(link: &Link, random: &mut Rng) {
    link.flow.send_replace(if random.bool() { Flow::Cut } else { Flow::OneWay });
    sleep(outage(random)).await;
    if random.bool() {
        link.reset();
    }
    link.flow.send_replace(Flow::Open);
}

async fn harm(
    harm: Harm,
    program: &crate::program::Program,
    link: &Link,
    start: impl Fn(),
    give_token: impl Fn(bool) -> String,
    random: &mut Rng,
) {
    match harm {
        Harm::Kill | Harm::Stop => {
            if matches!(harm, Harm::Kill) {
                program.kill()
            } else {
                program.stop().await
            }
            sleep(outage(random) / 2).await;
            start();
        }
        Harm::Pause => program.pause(outage(random)).await,
        Harm::CutOff => cut(link, random).await,
        Harm::ExpiredToken => {
            give_token(true);
            sleep(outage(random)).await;
            give_token(false);
        }
    }
}

impl System {
    /// Returns false if it found nothing to strike.
    pub async fn inject(&self, fault: Fault, random: &mut Rng) -> bool {
        let site = random.choice(&self.sites).unwrap();
        match fault {
            Fault::Server(fault) => self.strike_server(fault, random).await,
            Fault::Agent(fault) => self.strike_agent(fault, site, random).await,
            Fault::Host(fault) => self.strike_host(fault, site, random).await,
            Fault::Operator(fault) => self.operate(fault, site, random).await,
        }
    }

    async fn strike_server(&self, fault: OfServer, random: &mut Rng) -> bool {
        let (servers, _busy) = (&self.servers, self.servers.busy.lock().await);
        let (server, member) = (random.choice(&servers.all).unwrap(), random.usize(..3));
        self.oracle.note(format_args!("fault {fault:?} of the server at {}", server.address));
        match fault {
            OfServer::Program(it) => {
                let start = || servers.start_server(server);
                harm(it, &server.program, &server.to_etcd, start, |_| unreachable!(), random).await;
            }
            OfServer::PowerCut => servers.crash(server, true).await,
            OfServer::KillInRecovery | OfServer::PowerCutInRecovery => {
                // One whole start shows how long recovery takes.
                servers.crash(server, false).await;
                let started = Instant::now();
                self.wait_for_log(&server.program, "serving").await;
                for pause in [started.elapsed().mul_f64(random.f64()), Duration::ZERO] {
                    servers.crash(server, matches!(fault, OfServer::PowerCutInRecovery)).await;
                    sleep(pause).await;
                }
            }
            OfServer::FullDisk => servers.fill_disk(outage(random) + Duration::from_millis(300)).await,
            OfServer::Depose => return servers.depose().await,
            OfServer::Compact => return servers.compact().await,
            OfServer::PauseMember => servers.members[member].program.pause(outage(random)).await,
            OfServer::KillMember | OfServer::LoseQuorum => {
                let lost = &[member, (member + 1) % 3][..if matches!(fault, OfServer::LoseQuorum) { 2 } else { 1 }];
                lost.iter().for_each(|&at| servers.members[at].program.kill());
                sleep(outage(random)).await;
                lost.iter().for_each(|&at| servers.start_member(at));
            }
        }
        true
    }

    async fn strike_agent(&self, fault: OfAgent, site: &Site, random: &mut Rng) -> bool {
        let at = random.usize(..site.agents.len());
        let (agent, _busy) = (&site.agents[at], site.agents[at].busy.lock().await);
        self.oracle.note(format_args!("fault {fault:?} of {}-agent-{at}", site.name));
        match fault {
            OfAgent::Program(it) => {
                let (start, give_token) =
                    (|| site.start_agent(agent), |has_expired| site.give_token(agent, has_expired));
                harm(it, &agent.program, &agent.to_server, start, give_token, random).await;
            }
            OfAgent::CutOffFromApiServer => cut(&agent.to_api_server, random).await,
            OfAgent::StaleWatch => {
                agent.proxy.hold_watches(true);
                sleep(2 * outage(random)).await;
                agent.proxy.hold_watches(false);
            }
            OfAgent::PauseApiServer => {
                let Ok(_busy) = site.api_server_busy.try_lock() else { return false };
                site.cluster.api_server.signal(libc::SIGSTOP);
                sleep(outage(random)).await;
                site.cluster.api_server.signal(libc::SIGCONT);
            }
        }
        true
    }

    async fn strike_host(&self, fault: OfHost, site: &Site, random: &mut Rng) -> bool {
        let needs_daemon = matches!(fault, OfHost::Daemon(_) | OfHost::NodeRecreated);
        let host =
            *random.choice(&Vec::from_iter(site.hosts.iter().filter(|it| it.has_daemon || !needs_daemon))).unwrap();
        let (Ok(_busy), oracle) = (host.busy.try_lock(), &self.oracle) else { return false };
        oracle.note(format_args!("fault {fault:?} of {}", host.title()));
        let (load, after) = (Load { system: self, site, random: random.fork() }, millis(random, 0..40));
        match fault {
            OfHost::Daemon(it) => {
                harm(it, &host.daemon, &host.to_server, || host.start_daemon(), |it| host.give_token(it), random).await;
            }
            OfHost::CutOff => cut(&host.to_server, random).await,
            OfHost::KillPlugin => return befall(host, Mishap::Kill { after }, load).await,
            OfHost::PausePlugin => return befall(host, Mishap::Pause { after, time: outage(random) }, load).await,
            OfHost::LateDel => return befall(host, Mishap::LateDel(2 * outage(random)), load).await,
            OfHost::LostDel => return befall(host, Mishap::LostDel(2 * outage(random)), load).await,
            OfHost::RepeatedDel => return befall(host, Mishap::RepeatedDel(2 * outage(random)), load).await,
            OfHost::Reboot | OfHost::PowerCut | OfHost::ClonedDataDir => {
                host.switch_off(oracle, matches!(fault, OfHost::PowerCut)).await;
                if matches!(fault, OfHost::ClonedDataDir) {
                    let others =
                        Vec::from_iter(site.hosts.iter().filter(|it| it.name != host.name && *it.is_on.borrow()));
                    host.install(oracle, random.choice(others));
                }
                self.switch_on(host, random).await;
            }
            OfHost::WipedDataDir => {
                host.wipe(oracle).await;
                let in_blocks = |it: &Network| matches!(it, Network::NodeBlock | Network::OwnBlock);
                let running = host.runtime.sandboxes.borrow().values().map(|it| it.network).find(in_blocks);
                if let Some(network) = running {
                    load.burst(host, &[network; 3]).await;
                }
            }
            OfHost::NodeDeleted => {
                host.switch_off(oracle, false).await;
                let node = host.node.borrow().clone();
                site.delete_node(oracle, &node).await;
                sleep(outage(random)).await;
                if !host.has_daemon {
                    // The manual's rule for a host that cannot read its Node.
                    host.install(oracle, None);
                    let is_freed =
                        async || !self.is_restoring() && self.ctl(&format!("get {}", node.owner)).await.code == Some(3);
                    self.wait_for("a deleted Node's release", is_freed).await;
                }
                host.node.replace(site.create_node(oracle, &host.name, host.has_daemon).await);
                self.switch_on(host, random).await;
            }
            OfHost::NodeRecreated => {
                let node = host.node.borrow().clone();
                let earlier = site.get(NODES, &node.name).await["spec"]["podCIDR"].take();
                site.delete_node(oracle, &node).await;
                let keeps_daemon = random.bool();
                if !keeps_daemon {
                    host.daemon.kill();
                }
                sleep(outage(random)).await;
                // Unless someone takes it meanwhile, the new Node gets the same block. The operator releases this later.
                if let Some(block) = earlier.as_str().filter(|_| random.u8(..4) > 0) {
                    self.ctl(&format!("allocate kept/{} --pool pods --cidr {block}", oracle.next_serial())).await;
                }
                host.node.replace(site.create_node(oracle, &host.name, true).await);
                host.admit_pods(oracle);
                // A host that cannot reach the server serves from the blocks that it knows.
                let cut_off = Duration::from_millis(if random.bool() { 1000 } else { 0 });
                let cut = async {
                    host.to_server.flow.send_replace(Flow::Cut);
                    sleep(cut_off).await;
                    host.to_server.flow.send_replace(Flow::Open);
                };
                let start_daemon = async {
                    sleep(outage(random)).await;
                    (!keeps_daemon).then(|| host.start_daemon())
                };
                tokio::join!(cut, load.burst(host, &[Network::NodeBlock, Network::OwnBlock]), start_daemon);
            }
        }
        true
    }

    /// Pods can start before the daemon does.
    pub async fn switch_on(&self, host: &Host, random: &mut Rng) {
        host.boot(&self.oracle).await;
        host.admit_pods(&self.oracle);
        sleep(millis(random, 0..150)).await;
        host.start_daemon();
    }

    async fn operate(&self, fault: OfOperator, site: &Site, random: &mut Rng) -> bool {
        self.oracle.note(format_args!("fault {fault:?}"));
        match fault {
            OfOperator::PlanChange => {
                let (change, undo) = random.choice(PLAN_CHANGES).unwrap();
                self.insist(&format!("pool {change}"), &[0, 4]).await;
                sleep(outage(random)).await;
                self.insist(&format!("pool {undo}"), &[0, 2, 3]).await;
            }
            OfOperator::MistakenReservation => self.reserve_by_mistake(site, random).await,
            OfOperator::Trespass => {
                let as_team = format!("--token-file {}", self.setup.files.path("team"));
                for line in [&format!("pool create team-a {STRAY_BLOCK} --ipv4-prefix-length 28"), "release kept/stray"]
                {
                    self.insist(&format!("{line} {as_team}"), &[0, 10]).await;
                }
                self.audit().await;
            }
            OfOperator::ClockJump => self.jump_clock(random.i32(1..30) * if random.bool() { 1 } else { -1 }).await,
            OfOperator::CrashInLargeTransaction => self.crash_in_large_transaction(random).await,
            OfOperator::Restore | OfOperator::LostStore => {
                self.restore(matches!(fault, OfOperator::Restore)).await;
                sleep(outage(random)).await;
                self.back_up().await;
            }
        }
        true
    }

    async fn reserve_by_mistake(&self, site: &Site, random: &mut Rng) {
        let (oracle, record) = (&self.oracle, Held::all_in(&self.insist(Self::LIST, &[0]).await.stdout));
        let victims =
            Vec::from_iter(record.iter().filter(|it| it.owner.starts_with("node/") || it.owner == "kept/site"));
        let blocks = Vec::from_iter(random.choice(victims).unwrap().blocks.iter().map(ToString::to_string)).join(" ");
        let name = format!("spare-{}", oracle.next_serial());
        let owner = format!("node/{}/{name}", site.name);
        let entry = Reservation { since: std::time::Instant::now(), expires: false };
        self.operator.reservations.borrow_mut().insert(owner.clone(), entry);
        self.insist(&format!("adopt {owner} {blocks}"), &[0]).await;
        let node = site.create_node(oracle, &name, false).await;
        for _ in 0..4 {
            sleep(Duration::from_millis(200)).await;
            site.read_node(oracle, &node).await;
        }
        site.delete_node(oracle, &node).await;
        self.operator.reservations.borrow_mut().remove(&owner);
        self.insist(&format!("release {owner}"), &[0]).await;
    }

    /// It is too large for one commit of either store, and must be there whole or not at all.
    async fn crash_in_large_transaction(&self, random: &mut Rng) {
        const COUNT: usize = 200;
        let labels = serde_json::Map::from_iter(
            (0..8).map(|at| (format!("k{at}"), json!("v".repeat(500)))).chain([("bulk".into(), json!("a"))]),
        );
        let entry = |at| json!({"owner": format!("bulk/{at}"), "blocks": [format!("10.9.0.{at}")], "labels": labels});
        let file = self
            .setup
            .files
            .write("bulk.yaml", &json!({"reservations": Vec::from_iter((0..COUNT).map(entry))}).to_string());
        let (apply, list) =
            (format!("apply -f {file} --space bulk --timeout 20s"), "list --space bulk -o json --timeout 20s");
        let _busy = self.servers.busy.lock().await;
        // A dry run shows how long it takes to get to the commit.
        let started = Instant::now();
        self.insist(&format!("{apply} --dry-run"), &[0]).await;
        let crash = async {
            sleep(started.elapsed().mul_f64(0.7 + 0.6 * random.f64())).await;
            self.servers.crash(random.choice(&self.servers.all).unwrap(), random.bool()).await;
        };
        let (applied, ()) = tokio::join!(self.ctl(&apply), crash);
        let count = Held::all_in(&self.insist(list, &[0]).await.stdout).len();
        if count != COUNT && (count > 0 || applied.code == Some(0)) {
            self.oracle.report(Breach::Lost, format!("{count} of a transaction's {COUNT} grants are there"));
        }
        self.insist("release --space bulk --owner-prefix bulk/ --yes --timeout 20s", &[0]).await;
    }
}

/// If no call comes to suffer it soon, a pod is started and stopped.
async fn befall(host: &Host, mishap: Mishap, mut load: Load<'_>) -> bool {
    host.runtime.mishap.set(Some(mishap));
    sleep(Duration::from_millis(300)).await;
    if host.runtime.mishap.get().is_some() {
        let network = *load.random.choice(host.networks()).unwrap();
        load.burst(host, &[network]).await;
    }
    host.runtime.mishap.take().is_none()
}
