//! The embedded store.
//!
//! sled keeps a page of over a quarter of a segment in a file of its own, which it never syncs, and in
//! recovery it skips one that is lost. So no page may grow that large: a long value is stored in pieces.

use std::{
    collections::HashSet,
    fs, io,
    mem::ManuallyDrop,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Capacity, DataDir, Entries, Key, Op, Reader, Store, StoreError, Visit,
    commit_count::{self, CommitCount},
    data_dir::sync,
    keys, sled_sync,
    watchdog::Watchdog,
};
use crate::planted::Bug;

/// Reads come from the ledger, so only the pages that a commit rewrites need to be at hand. sled's default is 1 GiB.
const CACHE_BYTES: u64 = 64 << 20;
/// An inner page has about 256 keys of up to 1.3 KiB, and a leaf about 16 keys and pieces.
const SEGMENT_BYTES: usize = 2 << 20;
const PIECE_BYTES: usize = 16 << 10;
/// sled's background flush also empties one old segment. At its default of 500, that falls behind a busy writer.
const CLEAN_EVERY_MS: u64 = 100;

pub struct SledStore {
    /// Never closed: every commit is durable already, and after a failed write sled's `drop` can hang.
    db: ManuallyDrop<sled::Db>,
    /// [`keys::pieces_of`] each long value.
    long_values: HashSet<Key>,
    watchdog: Watchdog,
    path: PathBuf,
    commit_count: CommitCount,
    commits: u64,
    _folder: DataDir,
}

impl SledStore {
    pub fn open(folder: DataDir) -> Result<Self, StoreError> {
        let (path, (commit_count, acknowledged)) = (folder.sled_path(), CommitCount::open(folder.path())?);
        prepare_for_recovery(&path, acknowledged).map_err(StoreError::io(&path))?;
        let (watchdog, failed) = (Watchdog::start(path.clone()), |error| failure(&path, error));
        let config = sled::Config::new().path(&path).segment_size(SEGMENT_BYTES).cache_capacity(CACHE_BYTES);
        let db = ManuallyDrop::new(config.flush_every_ms(Some(CLEAN_EVERY_MS)).open().map_err(failed)?);
        [&path.join("conf"), &path, folder.path()].into_iter().try_for_each(sync)?;

        let commits =
            db.get(keys::COMMITS).map_err(failed)?.and_then(|bytes| commit_count::decode(&bytes)).unwrap_or(0);
        if commits < acknowledged {
            return Err(StoreError::Damaged(format!("it has {commits} of {acknowledged} commits")));
        }
        // A killed server may have stored a commit and not counted it. Callers will now see it, so it must count.
        commit_count.set(commits).map_err(StoreError::io(&path))?;
        let pieces = db.scan_prefix(keys::PIECES).keys();
        let long_values = pieces.map(|key| Ok(key?.split_last().map_or_else(Key::new, |(_, start)| start.to_vec())));
        let long_values = long_values.collect::<Result<_, _>>().map_err(failed)?;
        Ok(Self { db, long_values, watchdog, path, commit_count, commits, _folder: folder })
    }

    fn write(&mut self, ops: Vec<Op>) -> sled::Result<()> {
        let mut batch = sled::Batch::default();
        for op in ops {
            match op {
                Op::Put(key, value) => self.put(&mut batch, key, &value)?,
                Op::Delete(key) => self.delete(&mut batch, &key)?,
                Op::DeleteRange(range) => {
                    self.db.range(range).keys().try_for_each(|key| self.delete(&mut batch, &key?))?
                }
            }
        }
        self.commits += 1;
        batch.insert(keys::COMMITS, commit_count::encode(self.commits));
        self.db.apply_batch(batch)?;
        self.db.flush()?;
        if !sled_sync::is_in_force() {
            return Err(io::Error::other("this build of cidrd cannot make sled sync").into());
        }
        if Bug::SkippedSync.is_planted() { Ok(()) } else { Ok(self.commit_count.set(self.commits)?) }
    }

    fn put(&mut self, batch: &mut sled::Batch, key: Key, value: &[u8]) -> sled::Result<()> {
        self.delete_pieces(batch, &key)?;
        let (first, rest) = value.split_at(value.len().min(PIECE_BYTES));
        for (number, piece) in rest.chunks(PIECE_BYTES).enumerate() {
            let number = u8::try_from(number).map_err(io::Error::other)?;
            batch.insert([keys::pieces_of(&key), vec![number]].concat(), piece);
            self.long_values.insert(keys::pieces_of(&key));
        }
        batch.insert(key, first);
        Ok(())
    }

    fn delete(&mut self, batch: &mut sled::Batch, key: &[u8]) -> sled::Result<()> {
        batch.remove(key);
        self.delete_pieces(batch, key)
    }

    fn delete_pieces(&mut self, batch: &mut sled::Batch, key: &[u8]) -> sled::Result<()> {
        if self.long_values.is_empty() || !self.long_values.remove(&keys::pieces_of(key)) {
            return Ok(());
        }
        self.db.scan_prefix(keys::pieces_of(key)).keys().try_for_each(|piece| piece.map(|piece| batch.remove(piece)))
    }
}

impl Store for SledStore {
    fn capacity(&self) -> Capacity {
        Capacity { ops: 4096, bytes: 32 << 20 }
    }

    fn scan(&self, range: Range<Key>, visit: Visit) -> Result<(), StoreError> {
        SledReader { db: sled::Db::clone(&self.db), path: self.path.clone() }.visit(range, usize::MAX, visit)
    }

    fn reader(&self) -> Arc<dyn Reader> {
        Arc::new(SledReader { db: sled::Db::clone(&self.db), path: self.path.clone() })
    }

    fn commit(&mut self, ops: Vec<Op>) -> Result<(), StoreError> {
        let _armed = self.watchdog.arm();
        self.write(ops).map_err(|error| failure(&self.path, error))
    }

    /// The folder's lock keeps every other writer out.
    fn confirm(&self) -> Result<(), StoreError> {
        Ok(())
    }
}

struct SledReader {
    db: sled::Db,
    path: PathBuf,
}

impl SledReader {
    fn visit(&self, range: Range<Key>, limit: usize, visit: Visit) -> Result<(), StoreError> {
        let failed = |error| failure(&self.path, error);
        self.db.range(range).take(limit).try_for_each(|entry| {
            let (key, first) = entry.map_err(failed)?;
            if first.len() < PIECE_BYTES {
                return visit(&key, &first);
            }
            let rest: Result<Vec<_>, _> = self.db.scan_prefix(keys::pieces_of(&key)).values().collect();
            visit(&key, &[&*first, &rest.map_err(failed)?.concat()].concat())
        })
    }
}

impl Reader for SledReader {
    fn read(&self, range: Range<Key>, limit: usize) -> Result<Entries, StoreError> {
        let mut entries = Vec::new();
        self.visit(range, limit, &mut |key, value| {
            entries.push((key.to_vec(), value.to_vec()));
            Ok(())
        })?;
        Ok(entries)
    }
}

/// Cleans up what a killed server can leave behind, and sled's own recovery would misread.
fn prepare_for_recovery(folder: &Path, acknowledged: u64) -> io::Result<()> {
    if !folder.exists() {
        return Ok(());
    }
    if acknowledged == 0 {
        // The first start was cut short, perhaps within sled's own set-up.
        return fs::remove_dir_all(folder);
    }
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "generating") {
            // sled would take a half-written snapshot for the latest.
            fs::remove_file(path)?;
        } else if path.ends_with("db") {
            // The next snapshot must not refer to writes that a power cut could still undo.
            fs::File::open(path)?.sync_all()?;
        }
    }
    Ok(())
}

fn failure(path: &Path, error: sled::Error) -> StoreError {
    match error {
        sled::Error::Io(cause)
            if !matches!(cause.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData) =>
        {
            StoreError::Io { path: path.to_owned(), cause }
        }
        other => StoreError::Damaged(format!("sled says: {other}")),
    }
}
