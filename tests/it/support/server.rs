//! A real cidrd.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use cidrd::{Client, Credentials, Filter, proto::ipam_service_client::IpamServiceClient};
use tempfile::TempDir;
use tonic::transport::Channel;

use super::{CIDRCTL, CIDRD, PATIENCE, Process, Ran, blocks, own_loopback, run, words};

pub struct Server {
    program: String,
    pub process: Process,
    pub address: String,
    pub data_dir: PathBuf,
    pub flags: String,
    pub scratch: TempDir,
}

impl Server {
    pub async fn start(flags: &str) -> Self {
        Self::start_in(None, flags).await
    }

    pub async fn start_in(data_dir: Option<&Path>, flags: &str) -> Self {
        Self::start_program(CIDRD, data_dir, flags).await
    }

    pub async fn start_program(program: &str, data_dir: Option<&Path>, flags: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let data_dir = data_dir.map_or(scratch.path().join("data"), Path::to_owned);
        let address = format!("{}:17431", own_loopback());
        let mut process = Self::spawn_program(program, &address, &data_dir, flags);
        process.logs("serving").await;
        Self { program: program.to_owned(), process, address, data_dir, flags: flags.to_owned(), scratch }
    }

    pub fn spawn(address: &str, data_dir: &Path, flags: &str) -> Process {
        Self::spawn_program(CIDRD, address, data_dir, flags)
    }

    fn spawn_program(program: &str, address: &str, data_dir: &Path, flags: &str) -> Process {
        let mut command = words(program, flags);
        if !flags.contains("--etcd-endpoints") {
            command.arg("--data-dir").arg(data_dir);
        }
        Process::spawn(command.args(["--listen", address]))
    }

    /// Kills it if it runs, and starts it again, without waiting.
    pub fn respawn(&mut self) {
        self.process.kill();
        self.process = Self::spawn_program(&self.program, &self.address, &self.data_dir, &self.flags);
    }

    pub async fn restart(&mut self) {
        self.respawn();
        self.process.logs("serving").await;
    }

    /// Starts it again on an empty folder, with no flags.
    pub async fn lose_everything(&mut self) {
        self.process.kill();
        std::fs::remove_dir_all(&self.data_dir).unwrap();
        self.flags.clear();
        self.restart().await;
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn client(&self) -> Client {
        Client::new(self.url().parse().unwrap()).with_deadline(PATIENCE)
    }

    /// A client that presents a bearer token.
    pub fn client_with(&self, token: &str) -> Client {
        let mut credentials = Credentials::default();
        std::fs::write(
            credentials.token_file.insert(self.scratch.path().join(&token[token.len().saturating_sub(80)..])),
            token,
        )
        .unwrap();
        Client::with_credentials(self.url().parse().unwrap(), credentials).unwrap().with_deadline(PATIENCE)
    }

    pub fn channel(&self) -> Channel {
        Channel::from_shared(self.url()).unwrap().connect_lazy()
    }

    /// The generated client, for what the handwritten one cannot send.
    pub fn raw(&self) -> IpamServiceClient<Channel> {
        IpamServiceClient::new(self.channel())
    }

    pub fn ctl(&self, line: &str) -> Ran {
        self.ctl_with(line, "")
    }

    pub fn ctl_with(&self, line: &str, input: impl AsRef<[u8]>) -> Ran {
        let mut command = words(CIDRCTL, line);
        run(command.env("CIDRD_SERVER", self.url()).env("CIDRD_TIMEOUT", "60s").current_dir(&self.scratch), input)
    }

    /// Each owner's blocks, in every space.
    pub async fn held(&self) -> BTreeMap<String, String> {
        let list = self.client().list_allocations(&Filter::all_spaces()).await.unwrap();
        list.items.iter().map(|allocation| (allocation.owner.clone(), blocks(allocation))).collect()
    }

    pub async fn held_by(&self, owner: &str) -> String {
        self.client().get_allocation("default", owner).await.unwrap().as_ref().map(blocks).unwrap_or_default()
    }
}
