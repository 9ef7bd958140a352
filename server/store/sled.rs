//! The embedded store.
//!
//! On Linux sled's `flush()` only starts writeback, so each commit also syncs sled's files itself.

use std::{
    collections::HashSet,
    ffi::OsString,
    fs::{self, File},
    io::{self, ErrorKind},
    mem::ManuallyDrop,
    ops::Range,
    path::PathBuf,
};

use super::{DataDir, Key, Op, Store, StoreError, Visit, data_dir::sync, watchdog::Watchdog};

/// The ledger is in memory anyway, and sled's default is 1 GiB.
const CACHE_BYTES: u64 = 4 << 20;

pub struct SledStore {
    /// Never closed: every commit is durable already, and after a failed write sled's `drop` can hang.
    db: ManuallyDrop<sled::Db>,
    watchdog: Watchdog,
    path: PathBuf,
    /// Our own handle to sled's log.
    log: File,
    synced_blobs: HashSet<OsString>,
    _folder: DataDir,
}

impl SledStore {
    pub fn open(folder: DataDir) -> Result<Self, StoreError> {
        let path = folder.path().join("sled");
        let db = sled::Config::new()
            .path(&path)
            .cache_capacity(CACHE_BYTES)
            .open()
            .map_err(|error| failure(&path, error))?;
        let (db, watchdog) = (ManuallyDrop::new(db), Watchdog::start(path.clone()));
        let log = File::open(path.join("db")).map_err(StoreError::io(&path))?;
        [&path.join("conf"), &path.join("blobs"), &path, folder.path()].into_iter().try_for_each(sync)?;
        let mut store = Self { db, watchdog, path, log, synced_blobs: HashSet::new(), _folder: folder };
        // A killed predecessor may have left writes that are readable but not yet durable.
        let _armed = store.watchdog.arm();
        store.sync()?;
        Ok(store)
    }

    fn sync(&mut self) -> Result<(), StoreError> {
        self.db.flush().map_err(|error| failure(&self.path, error))?;
        self.sync_blobs().and_then(|()| self.log.sync_data()).map_err(StoreError::io(&self.path))
    }

    /// sled writes each large page to a file of its own, and never syncs those.
    fn sync_blobs(&mut self) -> io::Result<()> {
        let folder = self.path.join("blobs");
        let blobs: HashSet<_> =
            fs::read_dir(&folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
        for name in blobs.difference(&self.synced_blobs) {
            match File::open(folder.join(name)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                blob => blob?.sync_data()?,
            }
        }
        if !blobs.is_subset(&self.synced_blobs) {
            File::open(&folder)?.sync_all()?;
        }
        self.synced_blobs = blobs;
        Ok(())
    }
}

impl Store for SledStore {
    fn scan(&self, range: Range<Key>, visit: Visit) -> Result<(), StoreError> {
        self.db.range(range).try_for_each(|entry| {
            let (key, value) = entry.map_err(|error| failure(&self.path, error))?;
            visit(&key, &value)
        })
    }

    fn commit(&mut self, commands: Vec<Vec<Op>>) -> Result<(), StoreError> {
        if commands.is_empty() {
            return Ok(());
        }
        let _armed = self.watchdog.arm();
        let mut batch = sled::Batch::default();
        let mut put = Vec::new();
        for op in commands.into_iter().flatten() {
            match op {
                Op::Put(key, value) => {
                    batch.insert(&*key, value);
                    put.push(key);
                }
                Op::Delete(key) => batch.remove(key),
                Op::DeleteRange(range) => {
                    put.iter().filter(|key| range.contains(*key)).for_each(|key| batch.remove(&**key));
                    self.scan(range, &mut |key, _| {
                        batch.remove(key);
                        Ok(())
                    })?;
                }
            }
        }
        self.db.apply_batch(batch).map_err(|error| failure(&self.path, error))?;
        self.sync()
    }
}

fn failure(path: &std::path::Path, error: sled::Error) -> StoreError {
    match error {
        sled::Error::Io(cause) => StoreError::Io { path: path.to_owned(), cause },
        other => StoreError::Damaged(format!("sled says: {other}")),
    }
}
