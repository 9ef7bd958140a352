//! What the manual leaves to a person: the plan, backups, restores, and retiring hosts that are gone.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use futures::future::join_all;
use tokio::{sync::RwLock, time::sleep};

use crate::{
    oracle::{Breach, Held, Prefix},
    setup::POOLS,
    system::System,
};

/// Another team's, in no pool.
pub const STRAY_BLOCK: &str = "192.0.2.0/28";

/// An entry in the operator's log of what people were granted.
#[derive(Clone, Copy)]
pub struct Reservation {
    pub since: Instant,
    pub expires: bool,
}

#[derive(Default)]
pub struct Operator {
    /// People share it for each change, and wait while the operator has it.
    pub desk: RwLock<()>,
    /// By owner.
    pub reservations: RefCell<BTreeMap<String, Reservation>>,
    /// When the latest backup began.
    backup_time: Cell<Option<Instant>>,
    /// When the latest restore began.
    restore_time: Cell<Option<Instant>>,
    /// Counts each start and end of a restore, so it is odd during one.
    pub restore_steps: Cell<u32>,
    /// How often the operator released something by hand, by why.
    pub releases: RefCell<BTreeMap<&'static str, u32>>,
}

impl System {
    async fn create_pools(&self, flags: &str) {
        for pool in POOLS {
            self.insist(&format!("pool create {pool} {flags}"), &[0, 4]).await;
        }
    }

    pub async fn make_plan(&self) {
        self.create_pools("").await;
        for (owner, line) in [
            ("kept/printer", "allocate kept/printer --pool lan"),
            ("kept/site", "allocate kept/site --pool pods"),
            ("kept/stray", &format!("adopt kept/stray {STRAY_BLOCK}")),
        ] {
            let (held, life) =
                (self.insist(&format!("{line} -o json"), &[0]).await.json(), self.oracle.begin(owner, None, None));
            self.oracle.add_owned(life, Held::of(&held).blocks, owner, owner);
            let reservation = Reservation { since: Instant::now(), expires: false };
            self.operator.reservations.borrow_mut().insert(owner.into(), reservation);
        }
    }

    pub fn is_restoring(&self) -> bool {
        self.operator.restore_steps.get() % 2 == 1
    }

    /// A restore ends only when every host has reported to one run of the server, and endless faults can prevent that.
    pub fn restore_needs_calm(&self) -> bool {
        self.is_restoring() && self.operator.restore_time.get().is_some_and(|it| it.elapsed().as_secs() >= 10)
    }

    /// A team's admin makes one too, which lacks most.
    pub async fn back_up(&self) {
        let (started, path) = (Instant::now(), |name| self.setup.files.path(name));
        self.insist(&format!("export {}", path("backup")), &[0]).await;
        self.insist(&format!("export {} --token-file {}", path("team-backup"), path("team")), &[0]).await;
        self.operator.backup_time.set(Some(started));
    }

    /// Why the manual has the operator release this, if it does.
    fn reason_to_release(&self, held: &Held) -> Option<&'static str> {
        let (uses, kind) = (self.oracle.uses(), held.owner.split('/').next().unwrap());
        let is_used = |block: Prefix| uses.values().any(|it| it.owner() == Some(&held.owner) && it.block == block);
        let has_it = |host: &&crate::host::Host| {
            held.labels["cidrd.io/host"].as_str().is_some_and(|id| host.dead_ids.borrow().contains(id))
        };
        if held.blocks.iter().any(|&block| is_used(block))
            || self.operator.reservations.borrow().contains_key(&held.owner)
        {
            return None;
        }
        if kind == "kept" || held.owner.contains("/spare-") || (kind == "brief" && self.is_restoring()) {
            return Some("a person's, whose release was lost");
        }
        if self.hosts().find(has_it).is_some_and(|host| !host.has_daemon || kind == "cni-block") {
            return Some("of a retired host");
        }
        // The agent never frees the address of a machine's claim that it finds gone, as it does in an old backup.
        if kind == "capi" && !held.labels["cidrd.io/suspected-leak"].is_null() {
            return Some("a suspected leak");
        }
        let is_in_the_way = uses.values().any(|it| match it.owner() {
            Some(owner) => owner == held.owner || held.blocks.iter().any(|block| block.overlaps(it.block)),
            None => false,
        });
        (self.is_restoring() && matches!(kind, "cni-stable" | "cni-block" | "capi") && is_in_the_way)
            .then_some("in a restore's way")
    }

    pub async fn release_by_hand(&self, record: &[Held]) {
        for (held @ Held { space, owner, revision, .. }, why) in
            record.iter().filter_map(|it| Some((it, self.reason_to_release(it)?)))
        {
            if self.ctl(&format!("release {owner} --space {space} --revision {revision}")).await.code == Some(0) {
                self.oracle.note(format_args!("the operator released {} of {owner}: {why}", held.blocks[0]));
                *self.operator.releases.borrow_mut().entry(why).or_default() += 1;
            }
        }
    }

    /// The steps of docs/backup.md, while the load and the other faults go on.
    pub async fn restore(&self, has_backup: bool) {
        let backup_time = self.operator.backup_time.get().filter(|_| has_backup);
        let _desk = self.operator.desk.write().await;
        let agents = || self.sites.iter().flat_map(|site| site.agents.iter().map(move |agent| (site, agent)));
        let busy = join_all(agents().map(|(_, agent)| agent.busy.lock())).await;
        self.operator.restore_steps.update(|steps| steps + 1);
        self.operator.restore_time.set(Some(Instant::now()));

        self.oracle.note("restore: 1. stop the agents and the old server");
        join_all(agents().map(|(_, agent)| agent.program.stop())).await;
        self.servers.start_empty().await;
        while backup_time.is_some() && !self.import().await {
            self.servers.start_empty().await;
        }
        self.oracle.note("restore: 4. record the grants made since the backup");
        self.create_pools("--paused").await;
        self.adopt_reservations(backup_time).await;
        agents().for_each(|(site, agent)| site.start_agent(agent));
        let is_serving = |log: String| log.contains("serving Nodes") && log.contains("serving claims");
        let are_serving = || self.sites.iter().all(|site| site.agents.iter().any(|it| is_serving(it.program.log())));
        self.wait_for("the agents to serve", async || are_serving()).await;
        drop(busy);
        let without_daemon = self.hosts().filter(|host| !host.has_daemon);
        join_all(without_daemon.map(|host| self.wait_for("cidrd-cni adopt", async || host.adopt().await))).await;

        self.oracle.note("restore: 5. resume the pools");
        let resume = async || {
            let ran = self.ctl("pool resume --all --all-spaces").await;
            self.oracle.note(format_args!("resume: {}", ran.stderr.replace('\n', " ")));
            ran.code == Some(0)
        };
        self.wait_for("the pools to resume", resume).await;
        self.operator.restore_steps.update(|steps| steps + 1);
        self.audit().await;
    }

    /// A tired operator first tries the wrong file. Returns false if the store is not empty, or may not be.
    async fn import(&self) -> bool {
        self.insist("pool list", &[0]).await;
        for file in ["team-backup", "backup"] {
            let ran = self.ctl(&format!("import {}", self.setup.files.path(file))).await;
            if !ran.stderr.contains("partial") || ran.code == Some(0) {
                return ran.code == Some(0);
            }
        }
        self.oracle.report(Breach::Failure, "the whole backup counts as partial".into());
        true
    }

    /// Networks come from a spreadsheet with a column for the mask, and all else one block at a time.
    async fn adopt_reservations(&self, since: Option<Instant>) {
        let record = Held::all_in(&self.insist(Self::LIST, &[0]).await.stdout);
        self.release_by_hand(&record).await;
        let log = self.operator.reservations.borrow().clone();
        for used in self.oracle.uses().into_values().filter(|it| !it.is_in(&record)) {
            let Some(entry) = log.get(&used.user).filter(|it| Some(it.since) >= since) else { continue };
            let (owner, block, ttl) = (&used.user, used.block, if entry.expires { "--ttl 2s" } else { "" });
            let line = if block.first.is_ipv4() && block.length < 32 {
                let mask = Ipv4Addr::from(u32::MAX << (32 - block.length));
                format!(
                    "-f {}",
                    self.setup.files.write("sheet", &format!("owner,cidr,mask\n{owner},{},{mask}\n", block.first))
                )
            } else {
                format!("{owner} {block} --keep-held")
            };
            self.insist(&format!("adopt {line} {ttl}"), &[0]).await;
        }
    }

    /// The clock is put right again. The manual promises no ttl through that, so nobody relies on one meanwhile.
    pub async fn jump_clock(&self, days: i32) {
        let _locks = (self.operator.desk.write().await, self.servers.busy.lock().await);
        self.oracle.end_all_with_a_ttl();
        for days in [days, 0] {
            self.servers.set_clock(days);
            // libfaketime counts the age of its cache in whole seconds, so it can take two to look again.
            sleep(Duration::from_millis(2200)).await;
        }
    }
}
