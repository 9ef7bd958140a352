//! What the server does with a call, as the API, health checks and metrics see it.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;
use tonic::server::NamedService;
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{
    api::{Guarded, Leader, TermSecret},
    engine::Engine,
};

#[derive(Clone)]
pub enum Duty {
    /// Refuses it, for this reason.
    Idle(Arc<str>),
    /// Answers it. Other replicas prove themselves with the secret.
    Leading(Engine, Option<TermSecret>),
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    Forwarding(Leader),
}

pub type Duties = watch::Receiver<Duty>;

impl Duty {
    pub fn engine(&self) -> Option<Engine> {
        if let Self::Leading(engine, _) = self { Some(engine.clone()) } else { None }
    }

    pub fn is_serving(&self) -> bool {
        !matches!(self, Self::Idle(_))
    }
}

pub struct Gate {
    duty: watch::Sender<Duty>,
    health: HealthReporter,
}

impl Gate {
    pub async fn new(health: HealthReporter) -> Self {
        let starting = Duty::Idle("the server is starting".into());
        let gate = Self { duty: watch::Sender::new(starting.clone()), health };
        gate.set(starting).await;
        gate
    }

    pub fn duties(&self) -> Duties {
        self.duty.subscribe()
    }

    pub async fn set(&self, duty: Duty) {
        let status = if duty.is_serving() { ServingStatus::Serving } else { ServingStatus::NotServing };
        self.duty.send_replace(duty);
        for service in ["", Guarded::NAME] {
            self.health.set_service_status(service, status).await;
        }
    }

    /// Takes no more calls, and gives those that are queued a moment to commit.
    pub async fn close(&self) {
        let engine = self.duty.borrow().engine();
        self.set(Duty::Idle("the server is stopping".into())).await;
        if let Some(engine) = engine {
            tokio::time::timeout(Duration::from_millis(500), engine.run(|_, _| ())).await.ok();
        }
    }
}
