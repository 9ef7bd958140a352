//! The server's life: listen, recover, serve, stop.

use std::time::Duration;

use anyhow::{Context, bail};
use cidrd::{program::stop_signal, proto::DESCRIPTORS};
use tokio::{
    sync::watch,
    task::{JoinSet, spawn_blocking},
};
use tokio_util::sync::CancellationToken;
use tonic::{server::NamedService, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};
use tracing::info;

use crate::{
    access::Access,
    api::{Api, Guarded},
    engine::{self, Engine},
    first_pools,
    flags::Flags,
    listen::Listener,
    metrics::Monitor,
    store::{Archive, DataDir, SledStore},
};

/// How long calls under way may take to end once the server stops.
const GRACE: Duration = Duration::from_secs(3);

/// Whether calls are served, as the API and health checks see it.
struct Gate {
    slot: watch::Sender<Option<Engine>>,
    health: HealthReporter,
}

impl Gate {
    async fn set(&self, engine: Option<Engine>) {
        let status = if engine.is_some() { ServingStatus::Serving } else { ServingStatus::NotServing };
        self.slot.send_replace(engine);
        for service in ["", Guarded::NAME] {
            self.health.set_service_status(service, status).await;
        }
    }
}

pub async fn run(flags: Flags) -> anyhow::Result<()> {
    if let Some(id) = flags.prepare_for {
        let hand_over = || std::os::unix::fs::chown(&flags.data_dir, Some(id), Some(id));
        return hand_over().with_context(|| format!("cannot give {} to user {id}", flags.data_dir.display()));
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
    let folder = DataDir::claim(&flags.data_dir)?;

    let (health, health_service) = tonic_health::server::health_reporter();
    let gate = Gate { slot: watch::Sender::new(None), health };
    gate.set(None).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(Guarded::new(Api::new(gate.slot.subscribe(), access.clone())))
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);

    let monitor = Monitor { slot: gate.slot.subscribe(), data_dir: flags.data_dir.clone() };
    cidrd::monitoring::start(flags.metrics_listen, monitor).await?;
    let (stop, mut listeners) = (CancellationToken::new(), JoinSet::new());
    for address in &flags.listen {
        let listener = Listener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        info!(address = %listener.address()?, "listening");
        listeners.spawn(listener.serve(routes.clone(), access.clone(), stop.clone().cancelled_owned()));
    }

    let outcome = tokio::select! {
        outcome = serve_store(folder, &flags, &gate) => outcome,
        ended = listeners.join_next() => Err(anyhow::anyhow!("a listener stopped: {ended:?}")),
        never = access.keep_current() => match never {},
        () = signal => Ok(()),
    };
    gate.set(None).await;
    stop.cancel();
    // Every reply was durable before it was sent, so cutting off the stragglers loses nothing.
    tokio::time::timeout(GRACE, listeners.join_all()).await.ok();
    info!("stopped");
    outcome
}

/// Recovers the store and serves it. It returns only if the store fails.
async fn serve_store(folder: DataDir, flags: &Flags, gate: &Gate) -> anyhow::Result<()> {
    let (mut archive, mut ledger) = spawn_blocking(|| Archive::open(Box::new(SledStore::open(folder)?))).await??;
    first_pools::create(&mut ledger, &flags.pool);
    archive.commit(ledger.take_writes())?;
    let revision = ledger.log().revision().clone();
    let (engine, writer) = engine::new(archive, ledger, flags.retention());
    let writer = spawn_blocking(|| writer.run());
    gate.set(Some(engine)).await;
    info!(epoch = revision.epoch(), revision = revision.number(), "serving");
    writer.await?.context("stopping, so that the next start reads what was really stored")
}
