//! What the leader does: load the store, and run its writer.

use std::convert::Infallible;

use cidrd::PoolSpec;
use tokio::task::spawn_blocking;

use super::{
    first_pools,
    role::{Leadership, ReplicaRole, TermSecret},
};
use crate::{
    engine,
    ledger::Retention,
    store::{LedgerStore, Store, StoreError},
};

pub struct Leader<'a> {
    pub leadership: &'a Leadership,
    pub retention: Retention,
    /// Those of `--pool`, until they have been created.
    pub first_pools: Vec<PoolSpec>,
}

impl Leader<'_> {
    /// Loads a store, and serves it until it fails.
    pub async fn serve<S: Store + 'static>(
        &mut self,
        open: impl FnOnce() -> Result<S, StoreError> + Send + 'static,
        secret: Option<TermSecret>,
    ) -> Result<Infallible, StoreError> {
        let pools = self.first_pools.clone();
        let load = move || {
            let (mut storage, mut ledger) = LedgerStore::open(Box::new(open()?))?;
            // An idle server would keep what only the loading needed.
            mimalloc::collect(true);
            first_pools::create(&mut ledger, &pools);
            storage.commit(ledger.take_writes()).map(|()| (storage, ledger))
        };
        let unreadable = |failure| StoreError::Damaged(format!("it cannot be read: {failure}"));
        let (storage, ledger) = spawn_blocking(load).await.map_err(unreadable)??;
        self.first_pools.clear();

        let revision = ledger.log().revision().clone();
        let (engine, writer) = engine::new(storage, ledger, self.retention.clone());
        let writer = spawn_blocking(|| writer.run());
        self.leadership.set(ReplicaRole::Leader(engine.clone(), secret));
        tracing::info!(epoch = revision.epoch(), revision = revision.number(), "serving");
        // The role holds an engine, so the writer ends only by failing.
        tokio::select! {
            ended = writer => Err(ended.ok().and_then(Result::err).unwrap_or(StoreError::WriterEnded)),
            never = engine.tick() => match never {},
        }
    }
}
