//! sled itself.
//!
//! It keeps a page of over a quarter of a segment in a file of its own, which it never syncs, and in
//! recovery it skips one that is lost. So no page may grow that large: a long value is stored in pieces.

use std::{
    collections::HashSet,
    fs, io,
    mem::ManuallyDrop,
    ops::Range,
    path::{Path, PathBuf},
};

use sled::IVec;

use super::{DataDir, Key, StoreError, commit_count, data_dir::sync, keys, sled_sync, wal::Change, watchdog::Watchdog};

/// Reads come from the ledger, so only the pages that a checkpoint rewrites need to be at hand. sled's default is 1 GiB.
const CACHE_BYTES: u64 = 16 << 20;
/// An inner page has about 256 keys of up to 1.3 KiB, and a leaf about 16 keys and pieces.
const SEGMENT_BYTES: usize = 2 << 20;
const PIECE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Atomicity {
    AllOrNone,
    /// Enough for what the next start can finish from the write-ahead log. A batch would lock every reader out.
    KeyByKey,
}

pub struct SledWriter {
    /// Never closed: every commit is durable already, and after a failed write sled's `drop` can hang.
    db: ManuallyDrop<sled::Db>,
    /// [`keys::pieces_of`] each long value.
    long_values: HashSet<Key>,
    watchdog: Watchdog,
    path: PathBuf,
}

impl SledWriter {
    /// With the number of the last commit that it has all of.
    pub fn open(folder: &DataDir, acknowledged: u64) -> Result<(Self, u64), StoreError> {
        let path = folder.sled_path();
        prepare_for_recovery(&path, acknowledged).map_err(StoreError::io(&path))?;
        let (watchdog, failed) = (Watchdog::start(path.clone()), |error| failure(&path, error));
        let config = sled::Config::new().path(&path).segment_size(SEGMENT_BYTES).cache_capacity(CACHE_BYTES);
        // Its own flusher would sync an idle store without end.
        let db = ManuallyDrop::new(config.flush_every_ms(None).open().map_err(failed)?);
        [&path.join("conf"), &path, folder.path()].into_iter().try_for_each(sync)?;

        let commits = db.get(keys::COMMITS).map_err(failed)?.and_then(|bytes| commit_count::decode(&bytes));
        let pieces = db.scan_prefix(keys::PIECES).keys();
        let long_values = pieces.map(|key| Ok(key?.split_last().map_or_else(Key::new, |(_, start)| start.to_vec())));
        let long_values = long_values.collect::<Result<_, _>>().map_err(failed)?;
        Ok((Self { db, long_values, watchdog, path }, commits.unwrap_or(0)))
    }

    pub fn reader(&self) -> SledReader {
        SledReader { db: sled::Db::clone(&self.db), path: self.path.clone() }
    }

    /// Makes the changes up to a commit durable. No two of them have one key.
    pub fn write(
        &mut self,
        changes: impl Iterator<Item = Change>,
        last_commit: u64,
        atomicity: Atomicity,
    ) -> Result<(), StoreError> {
        let _armed = self.watchdog.arm();
        let write = || {
            let mut writes = Vec::new();
            changes.into_iter().try_for_each(|change| self.split(change, &mut writes))?;
            // Last, since sled recovers its writes in order.
            writes.push((keys::COMMITS.into(), Some(commit_count::encode(last_commit).into())));
            let mut batch = sled::Batch::default();
            for (key, value) in writes {
                match (atomicity, value) {
                    (Atomicity::AllOrNone, Some(value)) => batch.insert(key, value),
                    (Atomicity::AllOrNone, None) => batch.remove(key),
                    (Atomicity::KeyByKey, Some(value)) => {
                        self.db.insert(&key, &value)?;
                        charge_cache(&self.db, &key, &value)?;
                    }
                    (Atomicity::KeyByKey, None) => drop(self.db.remove(key)?),
                }
            }
            if atomicity == Atomicity::AllOrNone {
                self.db.apply_batch(batch)?;
            }
            self.db.flush()?;
            let unsynced = || io::Error::other("this build of cidrd cannot make sled sync").into();
            if sled_sync::is_in_force() { Ok(()) } else { Err(unsynced()) }
        };
        write().map_err(|error| failure(&self.path, error))
    }

    /// Adds what sled must do for a change, in order.
    fn split(&mut self, (key, value): Change, writes: &mut Vec<Change>) -> sled::Result<()> {
        if !self.long_values.is_empty() && self.long_values.remove(&keys::pieces_of(&key)) {
            for piece in self.db.scan_prefix(keys::pieces_of(&key)).keys() {
                writes.push((piece?, None));
            }
        }
        let Some((first, rest)) = value.as_ref().and_then(|value| value.split_at_checked(PIECE_BYTES)) else {
            writes.push((key, value));
            return Ok(());
        };
        for (number, piece) in rest.chunks(PIECE_BYTES).enumerate() {
            let number = u8::try_from(number).map_err(io::Error::other)?;
            writes.push(([keys::pieces_of(&key), vec![number]].concat().into(), Some(piece.into())));
            self.long_values.insert(keys::pieces_of(&key));
        }
        writes.push((key, Some(first.into())));
        Ok(())
    }
}

#[derive(Clone)]
pub struct SledReader {
    db: sled::Db,
    path: PathBuf,
}

impl SledReader {
    pub fn range(&self, range: Range<Key>) -> impl Iterator<Item = Result<(IVec, IVec), StoreError>> {
        let whole = |(key, first): (IVec, IVec)| {
            charge_cache(&self.db, &key, &first)?;
            if first.len() < PIECE_BYTES {
                return Ok((key, first));
            }
            let rest = self.db.scan_prefix(keys::pieces_of(&key)).values().collect::<Result<Vec<_>, _>>()?;
            Ok((key, [&*first, &rest.concat()].concat().into()))
        };
        self.db.range(range).map(move |entry| entry.and_then(whole).map_err(|error| failure(&self.path, error)))
    }
}

/// sled looks at the size of its cache only after so many accesses, and so could keep 16,000 pages however large they are.
/// This makes an access for each KiB.
fn charge_cache(db: &sled::Db, key: &[u8], value: &[u8]) -> sled::Result<()> {
    (0..value.len() >> 10).try_for_each(|_| db.contains_key(key).map(drop))
}

/// Cleans up what a killed server can leave behind, and sled's own recovery would misread.
fn prepare_for_recovery(folder: &Path, acknowledged: u64) -> io::Result<()> {
    if !folder.exists() {
        return Ok(());
    }
    if acknowledged == 0 {
        // The first start may have been cut short within sled's own set-up. Any commit is still in the write-ahead log.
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
