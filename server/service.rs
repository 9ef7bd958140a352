//! The server's life: listen, recover, serve, stop.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context, bail};
use cidrd::{program::stop_signal, proto::DESCRIPTORS};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tracing::info;

#[cfg(feature = "etcd")]
use crate::replica::Replica;
use crate::{
    access::Access,
    api::{Api, Guarded},
    duty::Gate,
    first_pools,
    flags::Flags,
    lead::Lead,
    listen::{Address, Listener},
    metrics::Monitor,
    store::{DataDir, SledStore},
};

/// How long calls under way may take to end once the server stops.
const GRACE: Duration = Duration::from_secs(3);

enum Backing {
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
    let access = Access::load(&flags.access)?;
    first_pools::check(&flags.pool)?;
    let signal = stop_signal()?;
    let mut backing = Backing::claim(&flags)?;

    let (gate, routes) = routes(&access).await?;
    let data_dir = flags.etcd.etcd_endpoints.is_none().then(|| flags.data_dir.clone());
    cidrd::monitoring::start(flags.metrics_listen, Monitor { duties: gate.duties(), data_dir }).await?;
    let (stop, mut listeners, mut addresses) = (CancellationToken::new(), JoinSet::new(), Vec::new());
    for address in &flags.listen {
        let listener = Listener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let address = listener.address()?;
        info!(%address, "listening");
        addresses.push(address);
        listeners.spawn(listener.serve(routes.clone(), access.clone(), stop.clone().cancelled_owned()));
    }

    let lead = Lead { gate: &gate, retention: flags.retention(), first_pools: flags.pool.clone() };
    let outcome = tokio::select! {
        failure = backing.serve(lead, &addresses) => failure.map(|never| match never {}),
        ended = listeners.join_next() => Err(anyhow::anyhow!("a listener stopped: {ended:?}")),
        never = access.keep_current() => match never {},
        () = signal => Ok(()),
    };
    gate.close().await;
    #[cfg(feature = "etcd")]
    if let Backing::Etcd(replica) = &mut backing {
        replica.leave().await;
    }
    stop.cancel();
    // Every reply was durable before it was sent, so cutting off the stragglers loses nothing.
    tokio::time::timeout(GRACE, listeners.join_all()).await.ok();
    info!("stopped");
    outcome
}

async fn routes(access: &Access) -> anyhow::Result<(Gate, Routes)> {
    let (health, health_service) = tonic_health::server::health_reporter();
    let gate = Gate::new(health).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(Guarded::new(Api::new(gate.duties(), access.clone())))
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    Ok((gate, routes))
}

impl Backing {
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
    async fn serve(&mut self, mut lead: Lead<'_>, addresses: &[Address]) -> anyhow::Result<Infallible> {
        match self {
            Self::Sled(folder) => {
                let folder = folder.take().context("the store is open already")?;
                Ok(lead.serve(|| SledStore::open(folder), None).await?)
            }
            #[cfg(feature = "etcd")]
            Self::Etcd(replica) => replica.serve(lead, addresses).await,
        }
    }
}
