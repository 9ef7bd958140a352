//! The write path, on a store whose commits the test holds back.

use std::{ops::Range, sync::mpsc};

use cidrd::{AdoptRequest, Cidr};
use futures::FutureExt;

use super::*;
use crate::{
    ledger::Call,
    store::{Capacity, Key, Op, Store, Visit},
};

/// Reports the allocations in each commit, and then waits to be told how it ends.
struct HeldStore {
    started: mpsc::Sender<usize>,
    verdicts: mpsc::Receiver<Result<(), StoreError>>,
}

impl Store for HeldStore {
    fn scan(&self, _: Range<Key>, _: Visit) -> Result<(), StoreError> {
        Ok(())
    }

    fn capacity(&self) -> Capacity {
        Capacity { ops: usize::MAX, bytes: usize::MAX }
    }

    fn reader(&self) -> std::sync::Arc<dyn crate::store::Reader> {
        crate::store::MemoryStore::default().reader()
    }

    fn confirm(&mut self) -> Result<(), StoreError> {
        Ok(())
    }

    fn commit(&mut self, ops: Vec<Op>) -> Result<(), StoreError> {
        let allocations = |op: &Op| match op {
            Op::Put(key, page) if key.contains(&u8::MAX) => page.windows(7).filter(|part| part == b"default").count(),
            _ => 0,
        };
        self.started.send(ops.iter().map(allocations).sum()).unwrap();
        self.verdicts.recv().unwrap_or(Ok(()))
    }
}

struct Rig {
    engine: Engine,
    commits: mpsc::Receiver<usize>,
    verdicts: mpsc::Sender<Result<(), StoreError>>,
    writer: std::thread::JoinHandle<Result<(), StoreError>>,
}

impl Rig {
    fn new() -> Self {
        let ((started, commits), (verdicts, receiver)) = (mpsc::channel(), mpsc::channel());
        verdicts.send(Ok(())).unwrap();
        let (storage, ledger) = LedgerStore::open(Box::new(HeldStore { started, verdicts: receiver })).unwrap();
        commits.recv().unwrap();
        let retention = Retention { events: 1000, age: std::time::Duration::MAX, bytes: usize::MAX };
        let (engine, writer) = new(storage, ledger, retention);
        Self { engine, commits, verdicts, writer: std::thread::spawn(|| writer.run()) }
    }

    /// Queues a change, and returns its reply to wait for.
    fn adopt(&self, owner: &str) -> impl Future<Output = Result<bool, Unavailable>> + Unpin + use<> {
        let (engine, request) =
            (self.engine.clone(), AdoptRequest::new(owner, [Cidr::parse_block("10.0.0.1").unwrap()]));
        let adopt =
            move |ledger: &mut Ledger, now| ledger.adopt(&Call { now, caller: String::new() }, &request).is_ok();
        let mut reply = Box::pin(futures::future::maybe_done(async move { engine.run(adopt).await }));
        reply.as_mut().now_or_never();
        Box::pin(async move {
            reply.as_mut().await;
            reply.as_mut().take_output().unwrap()
        })
    }
}

#[tokio::test]
async fn what_arrives_during_a_commit_shares_the_next_and_nothing_shows_before_its_own() {
    let rig = Rig::new();
    let mut first = rig.adopt("first");
    assert_eq!(rig.commits.recv(), Ok(1));
    let (mut repeat, cancelled, second) = (rig.adopt("first"), rig.adopt("cancelled"), rig.adopt("second"));
    drop(cancelled);
    assert_eq!(((&mut first).now_or_never(), (&mut repeat).now_or_never()), (None, None));
    assert_eq!(rig.engine.log().borrow().revision().number(), 0);

    rig.verdicts.send(Ok(())).unwrap();
    assert_eq!((first.await, rig.commits.recv()), (Ok(true), Ok(2)));
    rig.verdicts.send(Ok(())).unwrap();
    assert_eq!((repeat.await, second.await), (Ok(true), Ok(true)));
    assert_eq!(rig.engine.log().borrow().revision().number(), 3);
}

#[tokio::test]
async fn a_failed_commit_acknowledges_nothing_and_stops_the_writer() {
    let rig = Rig::new();
    let doomed = rig.adopt("a");
    rig.verdicts.send(Err(StoreError::Damaged("test".into()))).unwrap();
    assert_eq!(doomed.await, Err(Unavailable::OutcomeUnknown));
    assert!(rig.writer.join().unwrap().is_err());
    assert_eq!(rig.engine.run(|_, _| ()).await, Err(Unavailable::NotServing));
}

#[tokio::test]
async fn a_full_queue_refuses_at_once() {
    let rig = Rig::new();
    let _stuck = rig.adopt("first");
    rig.commits.recv().unwrap();
    let _waiting: Vec<_> = (0..QUEUE_DEPTH).map(|_| rig.adopt("first")).collect();
    assert_eq!(rig.adopt("late").now_or_never(), Some(Err(Unavailable::Overloaded)));
}
