//! The single writer.
//!
//! One thread owns the ledger. It takes every waiting command, applies each in memory, commits what
//! they wrote as one batch, and only then replies. Reads take the same path, so that nothing
//! uncommitted is ever shown. There is no timer: a batch is whatever arrived during the last commit.
//! Where a store can have several commits in flight, a busy writer applies the next batch meanwhile.

#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    time::{Duration, SystemTime},
};

use tokio::sync::{mpsc, oneshot, watch};

use crate::{
    ledger::{Ledger, Log, Refusal, Retention},
    metrics::METRICS,
    store::{
        LedgerStore, StoreError,
        history::{Imported, View},
    },
};

/// Commands that may wait. Past this, callers are told to retry.
pub const QUEUE_DEPTH: usize = 4096;
/// Bounds how long the first command of a batch waits for the last.
const BATCH_COMMANDS: usize = 512;
/// With this many commands waiting, the writer goes on during a commit. With fewer, that only makes the commits smaller,
/// and each has a cost of its own.
const BACKLOG: usize = 128;

/// The most that expire in one round, so that a mass expiry holds no call up for long.
const EXPIRIES: usize = 2048;
/// How often an idle server looks at the clock. Sleeping until the next expiry would miss a jump of the clock.
const TICK: Duration = Duration::from_millis(200);

/// Why the engine gave no verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    #[error("the server is overloaded; retry with backoff")]
    Overloaded,
    #[error("the server is starting, stopping or failing over; retry")]
    NotServing,
    #[error("the server could not confirm the call, which may or may not have been applied; retry")]
    OutcomeUnknown,
}

/// Sends a command's result. Dropped instead, it tells the caller that the outcome is unknown.
type Reply = Box<dyn FnOnce() + Send>;
type Apply = Box<dyn FnOnce(&mut Ledger, SystemTime) -> Reply + Send>;

enum Command {
    Apply(Apply),
    Replace(Box<(Ledger, Imported)>, oneshot::Sender<Result<(), Refusal>>),
}

/// A handle to the writer, which stops once every handle is gone.
#[derive(Clone)]
pub struct Engine {
    queue: mpsc::Sender<Command>,
    log: watch::Receiver<Log>,
    history: watch::Receiver<View>,
    /// When the writer next has work of its own.
    due: watch::Receiver<Option<SystemTime>>,
}

pub struct Writer {
    ledger: Ledger,
    storage: LedgerStore,
    retention: Retention,
    queue: mpsc::Receiver<Command>,
    log: watch::Sender<Log>,
    due: watch::Sender<Option<SystemTime>>,
}

pub fn new(storage: LedgerStore, ledger: Ledger, retention: Retention) -> (Engine, Writer) {
    let (commands, queue) = mpsc::channel(QUEUE_DEPTH);
    let (publisher, log) = watch::channel(ledger.log().clone());
    let due = watch::Sender::new(next_work(&ledger, &storage, &retention));
    (
        Engine { queue: commands, log, history: storage.history(), due: due.subscribe() },
        Writer { ledger, storage, retention, queue, log: publisher, due },
    )
}

fn next_work(ledger: &Ledger, storage: &LedgerStore, retention: &Retention) -> Option<SystemTime> {
    ledger.next_expiry().into_iter().chain(storage.maintenance_due(retention)).min()
}

impl Engine {
    /// Runs `command` on the ledger, and returns its result once all that it saw and did is durable.
    /// Dropping the future does not cancel it.
    pub async fn run<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Ledger, SystemTime) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        let (sender, receiver) = oneshot::channel();
        let apply: Apply = Box::new(move |ledger, now| {
            let result = command(ledger, now);
            Box::new(move || drop(sender.send(result)))
        });
        self.submit(Command::Apply(apply), receiver).await
    }

    /// Puts a restored ledger in the place of an empty one.
    pub async fn replace(&self, ledger: Ledger, history: Imported) -> Result<Result<(), Refusal>, Unavailable> {
        let (sender, receiver) = oneshot::channel();
        self.submit(Command::Replace(Box::new((ledger, history)), sender), receiver).await
    }

    /// Wakes the writer whenever something has come due. Calls wake it too, so this matters on an idle server.
    pub async fn tick(&self) -> Infallible {
        loop {
            let is_due = self.due.borrow().is_some_and(|due| due <= SystemTime::now());
            if !is_due || self.run(|_, _| ()).await.is_err() {
                tokio::time::sleep(TICK).await;
            }
        }
    }

    /// The committed log. Readers follow it at their own pace, and never hold the writer up.
    pub fn log(&self) -> watch::Receiver<Log> {
        self.log.clone()
    }

    /// The committed history. It has every change that a command which has returned could see.
    pub fn history(&self) -> watch::Receiver<View> {
        self.history.clone()
    }

    async fn submit<T>(&self, command: Command, reply: oneshot::Receiver<T>) -> Result<T, Unavailable> {
        self.queue.try_send(command).map_err(|error| match error {
            mpsc::error::TrySendError::Full(_) => Unavailable::Overloaded,
            mpsc::error::TrySendError::Closed(_) => Unavailable::NotServing,
        })?;
        reply.await.map_err(|_| Unavailable::OutcomeUnknown)
    }
}

impl Writer {
    /// Blocks until every [`Engine`] is gone. After an error, memory may be ahead of the store, so
    /// the ledger is dropped with the writer, and only the store can say what is true.
    pub fn run(mut self) -> Result<(), StoreError> {
        let mut commands = Vec::new();
        while self.queue.blocking_recv_many(&mut commands, BATCH_COMMANDS) > 0 {
            self.storage.maintain(&self.ledger, &self.retention, SystemTime::now())?;
            let now = SystemTime::now();
            self.ledger.end_cooldowns(now);
            self.ledger.trim(&self.retention, now);
            self.ledger.expire(now, EXPIRIES);
            let mut replies = Vec::new();
            for command in commands.drain(..) {
                match command {
                    Command::Apply(apply) => replies.push(apply(&mut self.ledger, now)),
                    Command::Replace(restored, sender) => {
                        let outcome = self.replace(*restored)?;
                        replies.push(Box::new(move || drop(sender.send(outcome))));
                    }
                }
            }
            self.commit(replies)?;
        }
        Ok(())
    }

    /// Nothing of the batch shows until it is durable.
    fn commit(&mut self, replies: Vec<Reply>) -> Result<(), StoreError> {
        let (writes, started) = (self.ledger.take_writes(), std::time::Instant::now());
        let (count, committed, log) = (writes.len(), self.ledger.log().clone(), self.log.clone());
        let on_durable = move || {
            if count > 0 {
                METRICS.commit_seconds.observe(started.elapsed().as_secs_f64());
                METRICS.commit_commands.observe(count as f64);
            }
            if log.borrow().revision() != committed.revision() {
                log.send_replace(committed);
            }
            replies.into_iter().for_each(|reply| reply());
        };
        // Before the replies, after one of which the tick looks again. The commit's own events can bring work nearer.
        self.due.send_replace(next_work(&self.ledger, &self.storage, &self.retention));
        self.storage.start_commit(writes, Box::new(on_durable))?;
        self.due.send_replace(next_work(&self.ledger, &self.storage, &self.retention));
        if self.queue.len() < BACKLOG { self.storage.finish_commits() } else { Ok(()) }
    }

    fn replace(&mut self, (ledger, history): (Ledger, Imported)) -> Result<Result<(), Refusal>, StoreError> {
        if !self.ledger.is_empty() {
            return Ok(Err(Refusal::StoreNotEmpty));
        }
        self.commit(Vec::new())?;
        self.storage.replace(&ledger, history)?;
        self.ledger = ledger;
        Ok(Ok(()))
    }
}
