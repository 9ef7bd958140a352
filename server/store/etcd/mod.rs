//! The store on etcd, as one leader sees it during one term.
//!
//! Every transaction, reads too, is fenced: it holds only if the leader's key is still the one that began
//! this term, and etcd has had exactly the commits that come before it. So several can be in flight, and still
//! take effect only in order. No read is of a past revision, so compaction cannot disturb one.

mod client;
pub mod messages;

use std::{collections::VecDeque, ops::Range, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::runtime::Handle;

pub use self::client::{Etcd, EtcdError, Login};
use self::messages::{Compare, RangeResponse, RequestOp, TxnRequest};
use super::{Capacity, Entries, Key, OnDurable, Op, Reader, Store, StoreError, Visit};

/// etcd's defaults, less room for the fence and for framing.
const CAPACITY: Capacity = Capacity { ops: 128 - 1, bytes: (1536 - 48) << 10 };
/// A page of a scan grows towards this size.
const PAGE_BYTES: usize = 4 << 20;
/// Each that overtakes the one before it is sent twice.
const IN_FLIGHT: usize = 2;

type Commit = Shared<BoxFuture<'static, Result<(), EtcdError>>>;

#[derive(Clone)]
pub struct Keys {
    prefix: String,
}

impl Keys {
    pub fn under(prefix: &str) -> Self {
        Self { prefix: format!("{}/", prefix.trim().trim_end_matches('/')) }
    }

    pub fn leader(&self) -> Key {
        format!("{}leader", self.prefix).into()
    }

    /// Written by every commit.
    fn last_commit(&self) -> Key {
        format!("{}commit", self.prefix).into()
    }

    fn data(&self, key: &[u8]) -> Key {
        [self.prefix.as_bytes(), b"data/", key].concat()
    }
}

#[derive(Clone)]
pub struct EtcdStore {
    etcd: Etcd,
    keys: Keys,
    runtime: Handle,
    term: i64,
    /// The version that the key `last_commit` has once those in flight have landed.
    commits: i64,
    in_flight: VecDeque<Commit>,
}

impl EtcdStore {
    /// It blocks, as its methods do, and needs a Tokio runtime around it.
    pub fn open(etcd: Etcd, keys: Keys, term: i64) -> Result<Self, StoreError> {
        let runtime = Handle::current();
        let (entry, _) = runtime.block_on(etcd.get(keys.last_commit()))?;
        Ok(Self { etcd, keys, runtime, term, commits: entry.map_or(0, |it| it.version), in_flight: VecDeque::new() })
    }

    /// Waits until no more than so many commits are in flight.
    fn wait_for_all_but(&mut self, left: usize) -> Result<(), EtcdError> {
        while let Some(oldest) = self.in_flight.front().filter(|it| self.in_flight.len() > left || it.peek().is_some())
        {
            // One that failed stays, and so fails every later call.
            self.runtime.block_on(oldest.clone())?;
            self.in_flight.pop_front();
        }
        Ok(())
    }

    fn fenced(&self, success: Vec<RequestOp>) -> TxnRequest {
        let compare = vec![
            Compare::created_at(self.keys.leader(), self.term),
            Compare::has_version(self.keys.last_commit(), self.commits),
        ];
        TxnRequest { compare, success }
    }

    fn read_fenced(&self, read: RequestOp) -> Result<RangeResponse, EtcdError> {
        self.range_of(self.fenced(vec![read]))
    }

    fn range_of(&self, txn: TxnRequest) -> Result<RangeResponse, EtcdError> {
        let mut outcome = self.runtime.block_on(self.etcd.read(txn))?;
        outcome
            .responses
            .pop()
            .and_then(|response| response.response_range)
            .filter(|_| outcome.succeeded)
            .ok_or(EtcdError::Deposed)
    }
}

/// Fenced by the term alone, since the writer commits meanwhile.
impl Reader for EtcdStore {
    fn read(&self, range: Range<Key>, limit: usize) -> Result<Entries, StoreError> {
        let read =
            RequestOp::read(self.keys.data(&range.start), self.keys.data(&range.end), limit.try_into().unwrap_or(0));
        let txn = TxnRequest { compare: vec![Compare::created_at(self.keys.leader(), self.term)], success: vec![read] };
        let prefix = self.keys.data(b"").len();
        Ok(self
            .range_of(txn)?
            .kvs
            .into_iter()
            .map(|mut entry| (entry.key.split_off(prefix.min(entry.key.len())), entry.value))
            .collect())
    }
}

impl Store for EtcdStore {
    fn reader(&self) -> Arc<dyn Reader> {
        Arc::new(Self { in_flight: VecDeque::new(), ..self.clone() })
    }

    fn capacity(&self) -> Capacity {
        Capacity { bytes: CAPACITY.bytes - CAPACITY.ops * self.keys.prefix.len(), ..CAPACITY }
    }

    fn scan(&self, range: Range<Key>, visit: Visit) -> Result<(), StoreError> {
        let (mut start, end, prefix) = (self.keys.data(&range.start), self.keys.data(&range.end), self.keys.data(b""));
        let mut limit = 256;
        loop {
            let page = self.read_fenced(RequestOp::read(start, end.clone(), limit))?;
            for entry in &page.kvs {
                visit(entry.key.strip_prefix(&*prefix).unwrap_or_default(), &entry.value)?;
            }
            let Some(last) = page.kvs.last().filter(|_| page.more) else { return Ok(()) };
            start = [&*last.key, b"\0"].concat();
            let bytes: usize = page.kvs.iter().map(|entry| entry.value.len()).sum();
            limit = if bytes < PAGE_BYTES { limit * 2 } else { limit / 2 }.clamp(16, 16_384);
        }
    }

    fn commit(&mut self, ops: Vec<Op>) -> Result<(), StoreError> {
        self.start_commit(ops, Box::new(|| ()))?;
        self.finish_commits()
    }

    fn start_commit(&mut self, ops: Vec<Op>, on_durable: OnDurable) -> Result<(), StoreError> {
        self.wait_for_all_but(IN_FLIGHT - 1)?;
        let keys = &self.keys;
        let operations = ops.into_iter().map(|op| match op {
            Op::Put(key, value) => RequestOp::put(keys.data(&key), value, 0),
            Op::Delete(key) => RequestOp::delete(keys.data(&key), Key::new()),
            Op::DeleteRange(range) => RequestOp::delete(keys.data(&range.start), keys.data(&range.end)),
        });
        let txn = self.fenced(operations.chain([RequestOp::put(keys.last_commit(), Vec::new(), 0)]).collect());
        let (etcd, earlier) = (self.etcd.clone(), self.in_flight.back().cloned());
        let commit = async move { write_after(&etcd, earlier, txn).await.map(|()| on_durable()) };
        let commit = commit.boxed().shared();
        self.runtime.spawn(commit.clone());
        self.in_flight.push_back(commit);
        self.commits += 1;
        Ok(())
    }

    fn finish_commits(&mut self) -> Result<(), StoreError> {
        Ok(self.wait_for_all_but(0)?)
    }

    fn confirm(&mut self) -> Result<(), StoreError> {
        self.finish_commits()?;
        self.read_fenced(RequestOp::read(self.keys.last_commit(), Key::new(), 0))?;
        Ok(())
    }
}

/// Sends a transaction at once, and ends only after the one before it.
async fn write_after(etcd: &Etcd, earlier: Option<Commit>, txn: TxnRequest) -> Result<(), EtcdError> {
    if let Some(earlier) = earlier {
        let outcome = etcd.write(txn.clone()).await;
        earlier.await?;
        // If not, it may only have overtaken the earlier one.
        if outcome?.succeeded {
            return Ok(());
        }
    }
    if etcd.write(txn).await?.succeeded { Ok(()) } else { Err(EtcdError::Deposed) }
}
