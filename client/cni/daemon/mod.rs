//! `cidrd-cni daemon`: what a host must do between the runtime's calls.
//!
//! - `relay` passes the plugin's calls to the server, with the Node's token and on one connection that stays open.
//! - `objects` reads pods and the Node from the API server, for the plugin.
//! - `sweep` frees what the runtime no longer has, and records what the server lacks.

mod cluster_dir;
mod objects;
mod relay;
mod sweep;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use cidrd::{
    Client,
    program::{LogFlags, period, stop_signal},
    wire::given,
};
use tokio::{
    net::{UnixListener, UnixStream},
    task::JoinSet,
    time::{Instant, sleep},
};
use tracing::{info, warn};

use self::{cluster_dir::ClusterDir, objects::Objects, relay::Relay, sweep::Sweeper};
use crate::{
    config::{
        default_data_dir,
        node::{self, Node},
    },
    files::{self, Survive},
};

const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Flags {
    /// As the agent has it
    #[arg(long, env = "CIDRD_CLUSTER_NAME", default_value = "kubernetes", value_name = "NAME", value_parser = cidrd::program::cluster_name)]
    cluster_name: String,
    /// The Node that this host is
    #[arg(long, env = "CIDRD_NODE_NAME", value_name = "NAME")]
    node_name: String,
    /// The agent's pool. A network that names it serves pods from the Node's block
    #[arg(long, env = "CIDRD_NODE_POOL", value_name = "NAME")]
    node_pool: Option<String>,
    /// Where the ConfigMap of `cidrd-agent advertise` is mounted
    #[arg(long, env = "CIDRD_CLUSTER_DIR", value_name = "DIR")]
    cluster_dir: PathBuf,
    /// The ServiceAccount token for the cidrd server
    #[arg(long, env = "CIDRD_TOKEN_FILE", value_name = "FILE")]
    token_file: PathBuf,
    /// The name that the server's certificate must have, in place of its host
    #[arg(long, env = "CIDRD_SERVER_NAME", value_name = "NAME")]
    server_name: Option<String>,
    /// Has the token and ca.crt for the API server, from which pods and the Node are read
    #[arg(long, default_value = "/var/run/secrets/kubernetes.io/serviceaccount", value_name = "DIR")]
    service_account_dir: PathBuf,
    /// The `kubernetes` Service, which is asked too if the API server in --cluster-dir does not answer
    #[arg(long, env = "KUBERNETES_SERVICE_HOST", value_name = "HOST")]
    api_service_host: Option<String>,
    /// Its port
    #[arg(long, env = "KUBERNETES_SERVICE_PORT", default_value_t = 443, value_name = "PORT")]
    api_service_port: u16,
    /// The plugin's dataDir
    #[arg(long, default_value_os_t = default_data_dir(), value_name = "DIR")]
    data_dir: PathBuf,
    /// First copy this program into the runtime's plugin folder
    #[arg(long, value_name = "DIR")]
    pub install: Option<PathBuf>,
    /// How often to call the server
    #[arg(long, env = "CIDRD_INTERVAL", default_value = "5s", value_name = "DURATION", value_parser = period)]
    interval: Duration,
    /// How long the runtime must have been without an attachment before it is freed
    #[arg(long, env = "CIDRD_GRACE", default_value = "1m", value_name = "DURATION", value_parser = period)]
    grace: Duration,
    #[command(flatten)]
    pub log: LogFlags,
}

pub async fn run(flags: Flags) -> anyhow::Result<()> {
    ensure!(flags.data_dir.is_absolute(), "--data-dir must be an absolute path");
    let stop = stop_signal()?;
    tokio::select! {
        outcome = serve_plugin(&flags) => outcome,
        outcome = report_and_sweep(&flags) => outcome,
        () = stop => Ok(()),
    }
}

/// Follows the ConfigMap, and makes the plugin's files again if `dataDir` is wiped.
async fn serve_plugin(flags: &Flags) -> anyhow::Result<()> {
    let (relay, objects) = (Arc::new(Relay::default()), Arc::new(Objects::new(flags)));
    let sockets = [node::server_socket(&flags.data_dir), node::api_socket(&flags.data_dir)];
    let (mut known, mut listeners) = (None, JoinSet::new());
    let mut round = async || {
        let cluster = ClusterDir::read(&flags.cluster_dir)?;
        let (cluster_id, name, pool) = (cluster.id.clone(), flags.node_name.clone(), flags.node_pool.clone());
        Node { cluster: flags.cluster_name.clone(), cluster_id, name, pool }.write(&flags.data_dir)?;
        if known.as_ref() != Some(&cluster) {
            info!(server = %cluster.server, node = flags.node_name, "serving the plugin");
            relay.connect(&cluster, flags)?;
            known = Some(cluster);
        }
        if listeners.is_empty() || !sockets.iter().all(|socket| socket.exists()) {
            listeners.shutdown().await;
            let (relay, objects) = (relay.clone(), objects.clone());
            listeners.spawn(accept(bind(&sockets[0])?, move |socket| relay.clone().serve(socket)));
            listeners.spawn(accept(bind(&sockets[1])?, move |socket| objects.clone().serve(socket)));
        }
        anyhow::Ok(())
    };
    loop {
        // A wipe or a change of the ConfigMap can come in the middle of a round, and then fails only that one.
        if round().await.is_err() {
            sleep(RETRY_PAUSE).await;
            round().await?;
        }
        sleep(flags.interval.min(Duration::from_secs(1))).await;
    }
}

/// Only root can reach it, by the mode of its folder.
fn bind(path: &Path) -> anyhow::Result<UnixListener> {
    files::remove(path)?;
    UnixListener::bind(path).with_context(|| format!("cannot listen on {}", path.display()))
}

async fn accept<F: Future<Output = ()> + Send + 'static>(listener: UnixListener, serve: impl Fn(UnixStream) -> F) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => drop(tokio::spawn(serve(socket))),
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    }
}

/// A new epoch means a restore. The host reports it only once the server has all that the host uses.
async fn report_and_sweep(flags: &Flags) -> anyhow::Result<()> {
    let server = Client::new(node::server(&flags.data_dir)?);
    let epoch_file = node::folder(&flags.data_dir).join("recorded-epoch");
    let mut sweeper = Sweeper::new(&flags.data_dir, flags.grace);
    let (mut problem, mut next_sweep) = (String::new(), Instant::now());
    loop {
        let recorded: String = files::read(&epoch_file).ok().flatten().unwrap_or_default();
        let outcome = match server.report_host(&recorded, &problem).await {
            Err(error) => error.to_string(),
            Ok(epoch) if epoch == recorded && problem.is_empty() && Instant::now() < next_sweep => String::new(),
            Ok(epoch) => {
                let errors = Vec::from_iter(sweeper.sweep(epoch != recorded).await.into_iter().map(|it| it.message));
                next_sweep = Instant::now() + flags.grace / 2;
                if errors.is_empty() && epoch != recorded && files::write(&epoch_file, &epoch, Survive::Kill).is_ok() {
                    info!(epoch, "the server has all of this host's addresses");
                    problem.clear();
                    continue;
                }
                errors.join("; ")
            }
        };
        if outcome != problem {
            given(&outcome).map_or_else(|| info!("all is well again"), |outcome| warn!("{outcome}"));
            problem = outcome;
        }
        sleep(flags.interval).await;
    }
}
