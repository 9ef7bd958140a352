//! What an operation runs with on the leader.

use std::{sync::Arc, time::SystemTime};

use tokio::sync::Mutex;

use super::{
    error::Error,
    host_reports::HostReports,
    load::{LargeReply, Load, Permit},
    past_holders::OpenLookups,
    trends::Trends,
};
use crate::{
    access::{Access, Scope},
    engine::{Engine, Unavailable},
    ledger::Ledger,
};

/// What outlives a call, beside the ledger.
pub struct Shared {
    pub access: Access,
    pub trends: Arc<Mutex<Trends>>,
    pub lookups: Arc<OpenLookups>,
    pub hosts: HostReports,
}

pub struct Context {
    pub engine: Engine,
    pub scope: Arc<Scope>,
    pub load: Arc<Load>,
    pub shared: Arc<Shared>,
    /// Work goes on after its caller has hung up, so these go with the work.
    permits: Vec<Arc<Permit>>,
}

impl Context {
    pub fn new(engine: Engine, scope: Arc<Scope>, load: Arc<Load>, shared: Arc<Shared>, admission: Permit) -> Self {
        Self { engine, scope, load, shared, permits: vec![admission.into()] }
    }

    /// Waits until there is memory to build a reply, and keeps it for the rest of the call.
    pub async fn reserve(&mut self, reply: LargeReply) -> Result<(), Error> {
        self.permits.push(self.load.reserve(reply).await?.into());
        Ok(())
    }

    /// Runs a command in the writer, and returns its result with the epoch that it ran in.
    pub async fn run<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Ledger, &Scope, SystemTime) -> Result<T, Error> + Send + 'static,
    ) -> Result<(T, String), Error> {
        let (scope, permits) = (self.scope.clone(), self.permits.clone());
        let with_epoch = move |ledger: &mut Ledger, now| {
            (command(ledger, &scope, now).map(|result| (result, ledger.epoch().to_owned())), permits)
        };
        self.engine.run(with_epoch).await?.0
    }

    /// Runs long work away from both the writer and the threads that serve calls.
    pub async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Scope) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        let (scope, permits) = (self.scope.clone(), self.permits.clone());
        let finished = tokio::task::spawn_blocking(move || (work(&scope), permits)).await;
        finished.map(|(result, _)| result).map_err(|_| Unavailable::NotServing)
    }
}
