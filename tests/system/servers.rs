//! One server on a disk that can lose power, or two replicas on three members of etcd.

use std::{
    cell::{Cell, RefCell},
    fs,
    sync::Arc,
    time::Duration,
};

use serde_json::Value;
use tokio::{sync::Mutex, task::spawn_blocking, time::sleep};

use crate::{
    link::Link,
    program::Program,
    setup::{Setup, Store},
    support::{disk::Disk, etcd::member_flags, own_loopback, run, words},
};

pub struct Server {
    pub program: Program,
    pub address: String,
    /// The folder with its programs.
    pub release: RefCell<String>,
    pub to_etcd: Link,
}

pub struct Member {
    pub program: Program,
    host: String,
}

pub struct Servers {
    pub all: Vec<Server>,
    pub members: Vec<Member>,
    disk: Option<Arc<Disk>>,
    /// Counts the stores that were begun empty.
    generation: Cell<u32>,
    /// A fault holds it.
    pub busy: Mutex<()>,
    setup: Arc<Setup>,
}

impl Servers {
    pub async fn start(setup: &Arc<Setup>) -> Self {
        let (servers, members) = if setup.store == Store::Sled { (1, 0) } else { (2, 3) };
        let member = |at| Member { program: setup.program(&format!("etcd-{at}")), host: own_loopback().to_string() };
        let (members, mut all) = (Vec::from_iter((0..members).map(member)), Vec::new());
        for at in 0..servers {
            all.push(Server {
                program: setup.program(&format!("server-{at}")),
                address: format!("{}:17431", own_loopback()),
                release: setup.programs.clone().into(),
                to_etcd: Link::to(&Vec::from_iter(members.iter().map(|it| format!("{}:12379", it.host)))).await,
            });
        }
        let disk = members.is_empty().then(|| Arc::new(Disk::ext4()));
        let servers = Self { all, members, disk, generation: Cell::new(0), busy: Mutex::new(()), setup: setup.clone() };
        servers.set_clock(0);
        (0..servers.members.len()).for_each(|at| servers.start_member(at));
        servers.all.iter().for_each(|server| servers.start_server(server));
        servers
    }

    pub fn addresses(&self) -> Vec<String> {
        self.all.iter().map(|server| server.address.clone()).collect()
    }

    pub fn start_member(&self, at: usize) {
        let url = |at: usize, port| format!("http://{}:{port}", self.members[at].host);
        let flags = member_flags(&format!("m{at}"), &url(at, 12379), &url(at, 12380));
        let all = Vec::from_iter((0..self.members.len()).map(|at| format!("m{at}={}", url(at, 12380)))).join(",");
        let line = format!("{flags} --initial-cluster {all} --pre-vote --snapshot-count 2000 --log-level error");
        self.members[at].program.start(words("etcd", &line).current_dir(self.setup.files.path("")));
    }

    fn prefix(&self) -> String {
        format!("/cidrd-{}/", self.generation.get())
    }

    pub fn start_server(&self, server: &Server) {
        let (folder, generation) = (self.setup.files.path(""), self.generation.get());
        let store = match &self.disk {
            Some(disk) => format!("--data-dir {}/data-{generation}", disk.path.display()),
            None => format!(
                "--etcd-endpoints {} --etcd-prefix {} --etcd-lease 2s --replica-ca-file {folder}ca.crt --replica-server-name cidrd",
                server.to_etcd.urls("http"),
                self.prefix()
            ),
        };
        let access = format!(
            "--tls-cert-file {folder}cidrd.crt --tls-key-file {folder}cidrd.key --access-file {folder}access.yaml"
        );
        let line = format!("--listen {} {store} {access}", server.address);
        server.program.start(words(&format!("{}/cidrd", server.release.borrow()), &line).envs([
            ("CIDRD_PLANTED_BUG", self.setup.bug),
            ("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1"),
            ("FAKETIME_TIMESTAMP_FILE", &self.setup.files.path("clock")),
            ("FAKETIME_CACHE_DURATION", "1"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ("FAKETIME_FORCE_MONOTONIC_FIX", "0"),
            ("FAKETIME_DISABLE_SHM", "1"),
        ]));
    }

    pub fn set_clock(&self, days: i32) {
        self.setup.files.write("clock", &format!("{days:+}d\n"));
    }

    /// Kills a server, and starts it again. Only one on sled has a disk whose power can be cut.
    pub async fn crash(&self, server: &Server, with_power: bool) {
        let disk = self.disk.clone().filter(|_| with_power);
        disk.iter().for_each(|disk| disk.cut_power());
        server.program.kill();
        if let Some(disk) = disk {
            spawn_blocking(move || disk.restore_power()).await.unwrap();
        }
        self.start_server(server);
    }

    pub async fn fill_disk(&self, time: Duration) {
        let (disk, server) = (&self.disk.as_ref().unwrap().path, &self.all[0]);
        run(words("fallocate", "--length 1T").arg(disk.join("filler")), "").fails(1, &["No space left"]);
        server.program.may_end.set(true);
        sleep(time).await;
        server.program.kill();
        fs::remove_file(disk.join("filler")).unwrap();
        run(words("sync", "--file-system").arg(disk), "").ok();
        self.start_server(server);
    }

    /// Stops every server, and starts it on an empty store.
    pub async fn start_empty(&self) {
        let _busy = self.busy.lock().await;
        self.all.iter().for_each(|server| server.program.kill());
        match &self.disk {
            Some(disk) => _ = fs::remove_dir_all(disk.path.join(format!("data-{}", self.generation.get()))),
            None => _ = self.etcdctl(&format!("del --prefix {}", self.prefix())).await,
        }
        self.generation.update(|generation| generation + 1);
        self.all.iter().for_each(|server| self.start_server(server));
    }

    async fn etcdctl(&self, line: &str) -> Option<Value> {
        let all = Vec::from_iter(self.members.iter().map(|it| format!("http://{}:12379", it.host))).join(",");
        let mut command = words("etcdctl", &format!("--endpoints {all} --write-out json {line}"));
        let ran = spawn_blocking(move || run(&mut command, "")).await.unwrap();
        (ran.code == Some(0)).then(|| serde_json::from_str(&ran.stdout).unwrap_or_default())
    }

    /// Takes the leader's key, and does not tell it. Returns whether there was one.
    pub async fn depose(&self) -> bool {
        self.etcdctl(&format!("del {}leader", self.prefix())).await.is_some_and(|reply| reply["deleted"] == 1)
    }

    pub async fn compact(&self) -> bool {
        let Some(reply) = self.etcdctl("get none").await else { return false };
        self.etcdctl(&format!("compact {}", reply["header"]["revision"])).await.is_some()
    }
}
