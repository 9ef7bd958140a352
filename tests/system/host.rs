//! A Node's machine: a disk that can lose power, and a mount namespace with its own /var/lib, /run, boot and firmware.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    fs,
    path::PathBuf,
    process::Command,
    sync::Arc,
    time::Duration,
};

use serde_json::Value;
use tempfile::TempDir;
use tokio::{
    sync::{Mutex, RwLock, watch},
    task::spawn_blocking,
    time::sleep,
};

use crate::{
    link::Link,
    oracle::{Life, Oracle},
    program::Program,
    runtime::Runtime,
    setup::Setup,
    site::Node,
    support::{cluster::Cluster, disk::Disk, plugin::machine, run, words},
};

pub struct Host {
    pub cluster: &'static str,
    pub name: String,
    /// Without it, each network names the server.
    pub has_daemon: bool,
    pub daemon: Program,
    /// Keeps the namespace.
    init: Program,
    pub release: RefCell<String>,
    pub to_server: Link,
    pub node: RefCell<Node>,
    /// Every pod ends with it. No pod starts while it has ended.
    pub pods: Cell<Life>,
    /// Until `dataDir` forgets them, the host keeps its blocks even with no pod.
    pub idle_blocks: Cell<Life>,
    pub runtime: Runtime,
    pub is_on: watch::Sender<bool>,
    /// Each call to the plugin shares it.
    pub calls: RwLock<()>,
    /// A fault holds it.
    pub busy: Mutex<()>,
    /// Every ID that `dataDir` had since the machine was installed.
    ids: RefCell<BTreeSet<String>>,
    /// The ID that it was installed with, which is another host's.
    copied_id: RefCell<Option<String>>,
    /// Those that the operator must retire.
    pub dead_ids: RefCell<BTreeSet<String>>,
    firmware: Cell<u64>,
    /// It is newly installed, and has yet to boot.
    pub is_blank: Cell<bool>,
    disk: Arc<Disk>,
    folder: TempDir,
    pub setup: Arc<Setup>,
}

impl Host {
    pub async fn new(
        setup: &Arc<Setup>,
        api: &Cluster,
        cluster: &'static str,
        name: String,
        has_daemon: bool,
        servers: &[String],
    ) -> Self {
        let (folder, to_server) = (tempfile::tempdir().unwrap(), Link::to(servers).await);
        for (name, text) in [
            ("cluster/server.0", to_server.urls("https")),
            ("cluster/cluster-id", api.id().await),
            ("cluster/api-server", format!("https://{}", api.address)),
            ("cluster/ca.crt", fs::read_to_string(setup.files.path("ca.crt")).unwrap()),
            ("account/ca.crt", fs::read_to_string(api.folder.path().join("ca.crt")).unwrap()),
            ("account/token", "admin-token".into()),
        ] {
            fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
            fs::write(folder.path().join(name), text).unwrap();
        }
        let (node, pods, idle_blocks, runtime, is_on, calls, busy, ids, copied_id, dead_ids) = Default::default();
        Self {
            daemon: setup.program(&format!("{cluster}-{name}-daemon")),
            init: setup.program(&format!("{cluster}-{name}-init")),
            release: setup.programs.clone().into(),
            firmware: Cell::new(fastrand::u64(..)),
            is_blank: Cell::new(true),
            disk: spawn_blocking(Disk::ext4).await.unwrap().into(),
            setup: setup.clone(),
            cluster,
            name,
            has_daemon,
            to_server,
            node,
            pods,
            idle_blocks,
            runtime,
            is_on,
            calls,
            busy,
            ids,
            copied_id,
            dead_ids,
            folder,
        }
    }

    pub fn title(&self) -> String {
        format!("{}-{}", self.cluster, self.name)
    }

    /// Where the harness finds what the host has in /var/lib/cni.
    pub fn in_var(&self, path: &str) -> PathBuf {
        self.disk.path.join("cni").join(path)
    }

    /// Likewise for /run.
    pub fn in_run(&self, path: &str) -> PathBuf {
        self.folder.path().join("run").join(path)
    }

    pub fn plugin(&self, line: &str) -> Command {
        let (init, release) = (self.init.id().unwrap(), self.release.borrow());
        let mut command = words("/usr/bin/nsenter", &format!("--mount --target {init} {release}/cidrd-cni {line}"));
        command.env_clear().env("CIDRD_PLANTED_BUG", self.setup.bug);
        command
    }

    pub fn id(&self) -> Option<String> {
        let identity: Value = serde_json::from_slice(&fs::read(self.in_var("cidrd/host")).ok()?).ok()?;
        identity["id"].as_str().map(str::to_owned)
    }

    /// Call it before anything that can lose the ID.
    fn remember_id(&self) {
        self.ids.borrow_mut().extend(self.id().filter(|id| Some(id) != self.copied_id.borrow().as_ref()));
    }

    /// Those that are not dead.
    pub fn known_ids(&self) -> BTreeSet<String> {
        self.remember_id();
        self.ids.borrow().clone()
    }

    pub fn give_token(&self, has_expired: bool) -> String {
        self.setup.files.write(&self.title(), &self.setup.token(self.cluster, Some(&self.name), has_expired))
    }

    pub fn start_daemon(&self) {
        let (Self { cluster, name, .. }, folder) = (self, self.folder.path().display());
        if self.has_daemon {
            self.daemon.start(&mut self.plugin(&format!(
                "daemon --cluster-name {cluster} --node-name {name} --node-pool pods --cluster-dir {folder}/cluster \
                 --service-account-dir {folder}/account --token-file {} --server-name cidrd --interval 400ms --grace 3s",
                self.give_token(false)
            )));
        }
    }

    pub async fn boot(&self, oracle: &Oracle) {
        let id = self.id();
        self.dead_ids.borrow_mut().extend(self.ids.borrow_mut().extract_if(.., |known| Some(known) != id.as_ref()));
        fs::remove_dir_all(self.in_run("")).ok();
        [self.in_run("netns"), self.in_var("results")].iter().try_for_each(fs::create_dir_all).unwrap();
        let mounts = machine(&format!("boot-{}", oracle.next_serial()), &self.firmware.get().to_string(), &[]);
        let (disk, run) = (self.disk.path.display(), self.in_run(""));
        let script = format!(
            "{mounts}; mount -n --bind {disk} /var/lib; mount -n --bind {} /run; echo up; exec sleep infinity",
            run.display()
        );
        self.init.start(words("unshare", "--mount --propagation slave sh -ec").arg(script));
        while !self.init.log().contains("up\n") {
            assert_eq!(self.init.casualty(), None);
            sleep(Duration::from_millis(10)).await;
        }
        self.is_on.send_replace(true);
        self.is_blank.set(false);
        if !oracle.is_live(self.idle_blocks.get()) {
            self.idle_blocks.set(oracle.begin(&self.title(), None, None));
        }
    }

    pub fn admit_pods(&self, oracle: &Oracle) {
        self.pods.set(oracle.begin(&self.title(), Some(self.node.borrow().life), None));
    }

    pub async fn switch_off(&self, oracle: &Oracle, cuts_power: bool) {
        oracle.end(self.pods.get());
        self.is_on.send_replace(false);
        if cuts_power {
            self.remember_id();
            self.disk.cut_power();
        }
        self.daemon.kill();
        let _calls = self.calls.write().await;
        self.init.kill();
        if cuts_power {
            let disk = self.disk.clone();
            spawn_blocking(move || disk.restore_power()).await.unwrap();
        }
        self.remember_id();
    }

    fn remove_data_dir(&self, oracle: &Oracle) {
        oracle.end(self.idle_blocks.get());
        self.remember_id();
        if fs::rename(self.in_var("cidrd"), self.in_var("wiped")).is_ok() {
            // The daemon can be about to finish a file in it.
            while fs::remove_dir_all(self.in_var("wiped")).is_err() {}
        }
    }

    fn sync(&self) {
        run(words("sync", "--file-system").arg(&self.disk.path), "").ok();
    }

    /// While pods run, and no call does.
    pub async fn wipe(&self, oracle: &Oracle) {
        let _calls = self.calls.write().await;
        self.remove_data_dir(oracle);
        self.sync();
        self.idle_blocks.set(oracle.begin(&self.title(), None, None));
    }

    /// Makes the host, which is off, another machine. Its `dataDir` is empty, or a copy of a running host's.
    pub fn install(&self, oracle: &Oracle, image: Option<&Self>) {
        self.remove_data_dir(oracle);
        self.is_blank.set(true);
        self.firmware.set(fastrand::u64(..));
        if let Some(image) = image {
            // It fails for a file that goes meanwhile, and an image of a running machine would lack that too.
            run(words("cp", "--archive").args([image.in_var("cidrd"), self.in_var("cidrd")]), "");
        }
        self.copied_id.replace(self.id());
        self.sync();
    }
}
