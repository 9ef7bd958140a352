//! The server's life: listen, recover, serve, stop.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use cidrd::program::stop_signal;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

#[cfg(feature = "etcd")]
use crate::replica::Replica;
use crate::{
    access::Access,
    address::Address,
    flags::Flags,
    grpc,
    monitor::Monitor,
    net::{Budget, Listener, Routes},
    replica::{Leader, Leadership, first_pools},
    service::Service,
    store::{DataDir, SledStore},
};

/// How long calls under way may take to end once the server stops.
const GRACE: Duration = Duration::from_secs(3);

enum Backend {
    /// `None` once the store has it.
    Sled(Option<DataDir>),
    #[cfg(feature = "etcd")]
    Etcd(Box<Replica>),
}

pub async fn run(flags: Flags) -> anyhow::Result<()> {
    if let Some(group) = flags.prepare_for_group {
        return Ok(DataDir::share(&flags.data_dir, group)?);
    }
    if let Some(address) = flags.listen.iter().find(|address| !address.is_local() && !flags.access.allows_other_hosts())
    {
        bail!(
            "refusing to listen on {address} without TLS and authentication; give --tls-cert-file, --tls-key-file and \
             --access-file, or listen on loopback or a Unix socket, or pass --insecure"
        );
    }
    let has_tcp = flags.listen.iter().any(|address| matches!(address, Address::Tcp(_)));
    flags.access.warnings(has_tcp, flags.listen.iter().all(Address::is_local)).for_each(|warning| warn!("{warning}"));
    let data_dir = flags.etcd.etcd_endpoints.is_none().then(|| flags.data_dir.clone());
    let access = Access::load(&flags.access, data_dir.as_ref())?;
    first_pools::check(&flags.pool)?;
    let signal = stop_signal()?;
    let mut backend = Backend::claim(&flags)?;

    let (leadership, budget) = (Leadership::default(), Arc::new(Budget::default()));
    let service = Service::new(access.clone(), leadership.changes());
    let grpc = grpc::routes(service.clone(), leadership.changes())?.prepare();
    let routes = Routes { grpc, http: crate::router::build(&flags.http, &service) };
    cidrd::monitoring::start(flags.metrics_listen, Monitor { roles: leadership.changes(), data_dir }).await?;
    let (stop, mut listeners, mut addresses) = (CancellationToken::new(), JoinSet::new(), Vec::new());
    for address in &flags.listen {
        let listener = Listener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let address = listener.address()?;
        info!(%address, "listening");
        addresses.push(address);
        listeners.spawn(listener.serve(routes.clone(), access.clone(), budget.clone(), stop.clone().cancelled_owned()));
    }

    let leader = Leader { leadership: &leadership, retention: flags.retention(), first_pools: flags.pool.clone() };
    let outcome = tokio::select! {
        failure = backend.serve(leader, &addresses) => failure.map(|never| match never {}),
        ended = listeners.join_next() => Err(anyhow::anyhow!("a listener stopped: {ended:?}")),
        never = access.keep_current() => match never {},
        () = signal => Ok(()),
    };
    leadership.stop().await;
    #[cfg(feature = "etcd")]
    if let Backend::Etcd(replica) = &mut backend {
        replica.leave().await;
    }
    stop.cancel();
    // Every reply was durable before it was sent, so cutting off the stragglers loses nothing.
    tokio::time::timeout(GRACE, listeners.join_all()).await.ok();
    info!("stopped");
    outcome
}

impl Backend {
    fn claim(flags: &Flags) -> anyhow::Result<Self> {
        match &flags.etcd.etcd_endpoints {
            None => Ok(Self::Sled(Some(DataDir::claim(&flags.data_dir)?))),
            #[cfg(feature = "etcd")]
            Some(endpoints) => Ok(Self::Etcd(Replica::new(endpoints, &flags.etcd, flags.access.has_tls())?.into())),
            #[cfg(not(feature = "etcd"))]
            Some(_) => bail!("this cidrd was built without etcd; build it with --features etcd"),
        }
    }

    /// Returns only if the server cannot go on.
    #[cfg_attr(not(feature = "etcd"), expect(unused_variables))]
    async fn serve(&mut self, mut leader: Leader<'_>, addresses: &[Address]) -> anyhow::Result<Infallible> {
        match self {
            Self::Sled(folder) => {
                let folder = folder.take().context("the store is open already")?;
                Ok(leader.serve(|| SledStore::open(folder), None).await?)
            }
            #[cfg(feature = "etcd")]
            Self::Etcd(replica) => replica.serve(leader, addresses).await,
        }
    }
}
