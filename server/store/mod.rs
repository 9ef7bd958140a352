//! Where the ledger's facts are kept.
//!
//! A [`Store`] is an ordered, durable map of bytes. The [`LedgerStore`] lays the facts out in one, as the
//! messages of [`record`].

mod allocation_log;
mod batch;
mod commit_count;
#[cfg(test)]
mod conformance;
mod data_dir;
#[cfg(feature = "etcd")]
pub mod etcd;
pub mod history;
mod journal;
mod keys;
mod ledger_store;
mod load;
#[cfg(test)]
mod memory;
pub mod record;
mod sled;
mod sled_files;
mod sled_sync;
mod wal;
mod watchdog;

use std::{fmt::Display, io, ops::Range, path::PathBuf, sync::Arc};

#[cfg(test)]
pub use self::memory::MemoryStore;

pub use self::{data_dir::DataDir, ledger_store::LedgerStore, sled::SledStore};

/// The layout of keys and records. A release opens every earlier version, and refuses a later one.
pub const FORMAT_VERSION: u32 = 2;

pub type Key = Vec<u8>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Op {
    Put(Key, Vec<u8>),
    Delete(Key),
    DeleteRange(Range<Key>),
}

impl Op {
    /// With what a store needs around it.
    fn bytes(&self) -> usize {
        const FRAMING_BYTES: usize = 32;
        FRAMING_BYTES
            + match self {
                Self::Put(key, value) => key.len() + value.len(),
                Self::Delete(key) => key.len(),
                Self::DeleteRange(range) => range.start.len() + range.end.len(),
            }
    }
}

pub type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<(), StoreError>;

/// Is called once a commit and every earlier one are durable. If one fails, a later call to the store returns the error.
pub type OnDurable = Box<dyn FnOnce() + Send>;

/// The most that one commit may hold.
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    pub ops: usize,
    pub bytes: usize,
}

pub trait Store: Send {
    fn capacity(&self) -> Capacity;

    /// Visits the keys in a range, in order.
    fn scan(&self, range: Range<Key>, visit: Visit) -> Result<(), StoreError>;

    /// Applies all of the operations or none, and returns once they would survive a power cut. No two of
    /// them touch one key. After an error, it is unknown whether they were applied.
    fn commit(&mut self, ops: Vec<Op>) -> Result<(), StoreError>;

    /// Like [`Self::commit`], but it may return sooner. Commits take effect in order, and none after one that failed.
    fn start_commit(&mut self, ops: Vec<Op>, on_durable: OnDurable) -> Result<(), StoreError> {
        self.commit(ops).map(|()| on_durable())
    }

    /// Waits for the commits that have been started.
    fn finish_commits(&mut self) -> Result<(), StoreError> {
        Ok(())
    }

    /// Succeeds if this is still the store's only writer, so that the ledger in memory is current.
    fn confirm(&mut self) -> Result<(), StoreError>;

    fn reader(&self) -> Arc<dyn Reader>;
}

pub type Entries = Vec<(Key, Vec<u8>)>;

/// Reads a store from any thread, beside its writer. It fails once that is no longer the store's only writer.
pub trait Reader: Send + Sync {
    /// The first `limit` keys in a range, in order, with their values.
    fn read(&self, range: Range<Key>, limit: usize) -> Result<Entries, StoreError>;
}

fn decode<T: prost::Message + Default>(value: &[u8]) -> Result<T, StoreError> {
    T::decode(value).map_err(damaged)
}

fn damaged(problem: impl Display) -> StoreError {
    StoreError::Damaged(problem.to_string())
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{} is in use by another cidrd; stop that one, or choose another --data-dir", .0.display())]
    InUse(PathBuf),
    #[error(
        "the store has format version {0}, and this cidrd reads up to version {FORMAT_VERSION}; \
         run the newer cidrd that wrote it. Nothing was changed. If there was none, the store is damaged: \
         restore a backup with `cidrctl import`"
    )]
    NewerFormat(u32),
    #[error("cannot use {}: {cause}{}", path.display(), advice(cause))]
    Io { path: PathBuf, cause: io::Error },
    #[error(
        "the store is damaged ({0}), so it may lack grants and is not served; move it aside, start cidrd \
         on a new store without --pool, and restore a backup with `cidrctl import`"
    )]
    Damaged(String),
    #[error("the writer ended; the next start reads what was stored")]
    WriterEnded,
    #[cfg(feature = "etcd")]
    #[error(transparent)]
    Etcd(#[from] etcd::EtcdError),
}

impl StoreError {
    fn io(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}

fn advice(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "; the disk is full. Make room and start cidrd again: every acknowledged grant is kept"
        }
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            "; make the folder writable for this user, or choose another --data-dir"
        }
        _ => "",
    }
}
