//! All the programs of a run, and the checks of the record against the oracle.

use std::{
    cell::Cell,
    fs::File,
    ops::Range,
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures::future::join_all;
use tokio::time::sleep;

use crate::{
    host::Host,
    operator::Operator,
    oracle::{Breach, Held, Life, Oracle},
    program::Program,
    servers::Servers,
    setup::Setup,
    site::Site,
    support::{PATIENCE, Ran, words},
};

/// After the faults stop, the record must equal what is in use within this time.
pub const SETTLE_WITHIN: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(50);

pub struct System {
    pub sites: Vec<Site>,
    pub servers: Servers,
    pub oracle: Oracle,
    pub operator: Operator,
    pub is_settling: Cell<bool>,
    /// How many actors of the load have their addresses, and will not go on while it is settling.
    resting: Cell<usize>,
    pub setup: Arc<Setup>,
}

pub fn millis(random: &mut Rng, range: Range<u64>) -> Duration {
    Duration::from_millis(random.u64(range))
}

impl System {
    pub const LIST: &str = "list --all-spaces --selector !bulk -o json";

    pub async fn start(setup: Setup) -> Self {
        setup.write_files();
        let (oracle, setup) = (Oracle::new(File::create(setup.logs().join("history")).unwrap()), Arc::new(setup));
        let servers = Servers::start(&setup).await;
        let addresses = servers.addresses();
        let sites = join_all(setup.clusters.iter().map(|name| Site::start(&setup, name, &addresses))).await;
        let (operator, is_settling, resting) = Default::default();
        Self { sites, servers, oracle, operator, is_settling, resting, setup }
    }

    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.sites.iter().flat_map(|site| &site.hosts)
    }

    pub fn casualty(&self) -> Option<String> {
        let agents = self.sites.iter().flat_map(|site| &site.agents).map(|agent| &agent.program);
        let servers =
            self.servers.all.iter().map(|it| &it.program).chain(self.servers.members.iter().map(|it| &it.program));
        agents.chain(servers).chain(self.hosts().map(|host| &host.daemon)).find_map(Program::casualty)
    }

    /// The operator's `cidrctl` is as old as the hosts' plugin.
    pub async fn ctl(&self, line: &str) -> Ran {
        let servers = Vec::from_iter(self.servers.addresses().iter().map(|it| format!("https://{it}"))).join(",");
        let program = format!("{}/cidrctl", self.sites[0].hosts[0].release.borrow());
        let mut command = tokio::process::Command::from(words(&program, line));
        command.stdin(Stdio::null()).kill_on_drop(true).envs([
            ("CIDRD_SERVER", &*servers),
            ("CIDRD_CA_FILE", &self.setup.files.path("ca.crt")),
            ("CIDRD_SERVER_NAME", "cidrd"),
            ("CIDRD_TOKEN_FILE", &self.setup.files.path("root")),
            ("CIDRD_TIMEOUT", "2s"),
            ("CIDRD_PLANTED_BUG", self.setup.bug),
        ]);
        let (output, text) = (command.output().await.unwrap(), |bytes| String::from_utf8(bytes).unwrap());
        let ran = Ran { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) };
        assert!(!ran.stderr.contains("panicked"), "cidrctl {line}: {}", ran.stderr);
        ran
    }

    /// Repeats a command until it exits with one of these codes.
    pub async fn insist(&self, line: &str, codes: &[i32]) -> Ran {
        let mut last = None;
        let attempt = async || {
            let ran = self.ctl(line).await;
            self.oracle.note(format_args!(
                "cidrctl {line}: {:?} {}",
                ran.code,
                ran.stderr.lines().last().unwrap_or_default()
            ));
            last.insert(ran).code.is_some_and(|code| codes.contains(&code))
        };
        self.wait_for(line, attempt).await;
        last.unwrap()
    }

    /// If it takes too long, the run ends with a breach.
    pub async fn wait_for(&self, what: &str, mut is_done: impl AsyncFnMut() -> bool) {
        let started = Instant::now();
        while !is_done().await {
            if started.elapsed() > PATIENCE {
                self.oracle.report(Breach::Failure, format!("waited in vain for {what}"));
                std::future::pending::<()>().await;
            }
            sleep((started.elapsed() / 4).clamp(TICK, 10 * TICK)).await;
        }
    }

    pub async fn wait_for_log(&self, program: &Program, text: &str) {
        self.wait_for(text, async || program.log().contains(text)).await;
    }

    pub async fn rest_while(&self, goes_on: impl Fn() -> bool) {
        self.resting.update(|count| count + 1);
        while goes_on() {
            sleep(TICK).await;
        }
        self.resting.update(|count| count - 1);
    }

    /// Lets a thing live for a while. Most outlive a restore that begins meanwhile.
    pub async fn hold(&self, life: Life, random: &mut Rng) {
        let longest = if random.u8(..8) == 0 { 6000 } else { 1200 };
        let (mut until, outlives) = (Instant::now() + millis(random, 0..longest), random.u8(..4) > 0);
        while self.oracle.is_live(life) && Instant::now() < until {
            sleep(TICK).await;
            if outlives && self.is_restoring() {
                until = until.max(Instant::now() + 20 * TICK);
            }
        }
        self.rest_while(|| self.is_settling.get() && self.oracle.is_live(life)).await;
    }

    /// Outside a restore, the record must have all that is in use. Returns it, if the server answers.
    pub async fn audit(&self) -> Option<Vec<Held>> {
        let (before, steps) = (self.oracle.uses(), self.operator.restore_steps.get());
        let ran = self.ctl(Self::LIST).await;
        let record =
            (ran.code == Some(0) && steps == self.operator.restore_steps.get()).then(|| Held::all_in(&ran.stdout))?;
        if !self.is_restoring() {
            self.oracle.check_nothing_is_lost(&before, &record);
        }
        Some(record)
    }

    /// Has the load stop with everything served, and waits until the record has exactly that. Returns how long it took.
    pub async fn settle(&self, actors: usize) -> Duration {
        self.oracle.note("settle");
        self.is_settling.set(true);
        // The plugin never releases a gateway, or the block of a host that has not been retired.
        let may_be_idle = |held: &Held| {
            let is_of_host = |host: &Host| host.known_ids().iter().any(|id| held.labels["cidrd.io/host"] == **id);
            held.owner.starts_with("cni/gateway/")
                || (held.owner.starts_with("cni-block/") && self.hosts().any(is_of_host))
        };
        let started = Instant::now();
        loop {
            let differences = match self.audit().await {
                Some(record) if self.resting.get() == actors => self.oracle.differences(&record, may_be_idle),
                Some(_) => vec![format!("{} of the load still wait for an address", actors - self.resting.get())],
                None => vec!["the server does not answer".into()],
            };
            if differences.is_empty() {
                self.is_settling.set(false);
                return started.elapsed();
            }
            if started.elapsed() > SETTLE_WITHIN {
                self.oracle.report(Breach::Unsettled, differences.join("; "));
            }
            sleep(10 * TICK).await;
        }
    }
}
