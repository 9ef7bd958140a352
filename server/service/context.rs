//! What an operation runs with on the leader.

use std::{sync::Arc, time::SystemTime};

use super::{
    error::Error,
    load::{LargeReply, Load, Permit},
};
use crate::{
    access::{Denied, Scope},
    engine::{Engine, Unavailable},
    ledger::{Call, Ledger, Refusal},
};

pub struct Context {
    pub engine: Engine,
    pub scope: Arc<Scope>,
    pub load: Arc<Load>,
    /// Work goes on after its caller has hung up, so these go with the work.
    permits: Vec<Arc<Permit>>,
}

/// The fields that every changing request has.
pub struct Change {
    pub space: String,
    /// Empty for any.
    pub epoch: String,
    pub validate_only: bool,
}

impl Change {
    /// With a revision, the epoch is part of that precondition. Without one, it is a precondition of its own.
    pub fn new(space: &str, revision: u64, epoch: &str, validate_only: bool) -> Self {
        let epoch = if revision == 0 { epoch.trim().to_owned() } else { String::new() };
        Self { space: cidrd::wire::decode_space(space), epoch, validate_only }
    }
}

impl Context {
    pub fn new(engine: Engine, scope: Arc<Scope>, load: Arc<Load>, admission: Permit) -> Self {
        Self { engine, scope, load, permits: vec![admission.into()] }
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

    /// Authorizes a request and applies it, in one step of the writer, so that nothing changes in between.
    pub async fn change<Request: Send + 'static, T: Send + 'static>(
        &self,
        Change { space, epoch, validate_only }: Change,
        request: Request,
        authorize: fn(&Scope, &Ledger, &Request) -> Result<(), Denied>,
        apply: fn(&mut Ledger, &Call, &Scope, Request) -> Result<T, Refusal>,
    ) -> Result<(T, String), Error> {
        self.run(move |ledger, scope, now| {
            authorize(scope, ledger, &request)?;
            if !epoch.is_empty() && epoch != ledger.epoch() {
                return Err(Refusal::EpochMismatch.into());
            }
            let call = Call { now, caller: scope.name.clone(), validate_only };
            Ok(apply(ledger, &call, scope, request).map_err(|refusal| scope.redact_refusal(ledger, &space, refusal))?)
        })
        .await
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
