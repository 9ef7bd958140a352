//! The embedded store: sled, behind a write-ahead log.
//!
//! A commit is one write to the log and one sync. Its changes then wait in memory, where readers find them, until half
//! of the log is full. A checkpoint writes them to sled on another thread, and that half is used again only once sled has
//! synced them. A start takes from the log what sled lacks.

use std::{
    collections::BTreeMap,
    iter, mem,
    ops::{Bound, Range},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
};

use sled::IVec;

use super::{
    Capacity, DataDir, Entries, Key, Op, Reader, Store, StoreError, Visit,
    commit_count::CommitCount,
    damaged,
    sled_files::{Atomicity, SledReader, SledWriter},
    wal::{self, Change, Wal},
    watchdog::Watchdog,
};

type Changes = BTreeMap<IVec, Option<IVec>>;

pub struct SledStore {
    wal: Wal,
    watchdog: Watchdog,
    contents: Contents,
    sled: Arc<Mutex<SledWriter>>,
    checkpoint: Option<JoinHandle<Result<(), StoreError>>>,
    commit_count: Arc<CommitCount>,
    commits: u64,
    folder: DataDir,
}

#[derive(Clone)]
struct Contents {
    sled: SledReader,
    recent: Arc<Mutex<Recent>>,
}

/// What sled may lack.
#[derive(Default)]
struct Recent {
    in_checkpoint: Arc<Changes>,
    since: Changes,
}

impl SledStore {
    pub fn open(folder: DataDir) -> Result<Self, StoreError> {
        let (commit_count, acknowledged) = CommitCount::open(folder.path())?;
        let (mut sled, stored) = SledWriter::open(&folder, acknowledged)?;
        let logged = Wal::read(folder.path(), stored)?;
        let commits = stored + logged.len() as u64;
        if commits < acknowledged {
            return Err(damaged(format!("it has {commits} of {acknowledged} commits")));
        }
        if commits > stored {
            sled.write(Changes::from_iter(logged.into_iter().flatten()).into_iter(), commits, Atomicity::KeyByKey)?;
        }
        // A killed server may have stored a commit and not counted it. Callers will now see it, so it must count.
        commit_count.set(commits)?;
        commit_count.sync()?;
        folder.create_file(wal::FILE, &wal::empty())?;
        let (wal, contents) = (Wal::open(folder.path())?, Contents { sled: sled.reader(), recent: Arc::default() });
        let (sled, commit_count) = (Arc::new(sled.into()), commit_count.into());
        let watchdog = Watchdog::start(folder.path().to_owned());
        Ok(Self { wal, watchdog, contents, sled, checkpoint: None, commit_count, commits, folder })
    }

    /// With each key of a range by name, so that replaying them does the same whatever sled has.
    fn changes(&self, ops: Vec<Op>) -> Result<Vec<Change>, StoreError> {
        let mut changes = Vec::with_capacity(ops.len());
        for op in ops {
            match op {
                Op::Put(key, value) => changes.push((key.into(), Some(value.into()))),
                Op::Delete(key) => changes.push((key.into(), None)),
                Op::DeleteRange(range) => {
                    self.contents.range(range).try_for_each(|entry| entry.map(|(key, _)| changes.push((key, None))))?
                }
            }
        }
        Ok(changes)
    }

    fn start_checkpoint(&mut self) -> Result<(), StoreError> {
        self.finish_checkpoint()?;
        self.wal.switch_halves();
        let changes = lock(&self.contents.recent).freeze();
        let (sled, recent, commit_count, commits) =
            (self.sled.clone(), self.contents.recent.clone(), self.commit_count.clone(), self.commits);
        let checkpoint = thread::Builder::new().name("checkpoint".into()).spawn(move || {
            let each = changes.iter().map(|(key, value)| (key.clone(), value.clone()));
            lock(&sled).write(each, commits, Atomicity::KeyByKey)?;
            lock(&recent).in_checkpoint = Arc::default();
            commit_count.sync()
        });
        self.checkpoint = Some(checkpoint.map_err(StoreError::io(self.folder.path()))?);
        Ok(())
    }

    fn finish_checkpoint(&mut self) -> Result<(), StoreError> {
        self.checkpoint.take().map_or(Ok(()), |thread| thread.join().unwrap_or(Err(StoreError::WriterEnded)))
    }
}

impl Store for SledStore {
    fn capacity(&self) -> Capacity {
        Capacity { ops: 4096, bytes: wal::COMMIT_BYTES }
    }

    fn scan(&self, range: Range<Key>, visit: Visit) -> Result<(), StoreError> {
        self.contents.range(range).try_for_each(|entry| entry.and_then(|(key, value)| visit(&key, &value)))
    }

    fn reader(&self) -> Arc<dyn Reader> {
        Arc::new(self.contents.clone())
    }

    fn commit(&mut self, ops: Vec<Op>) -> Result<(), StoreError> {
        let _armed = self.watchdog.arm();
        let (changes, number) = (self.changes(ops)?, self.commits + 1);
        let record = self.wal.encode(number, &changes);
        if record.as_ref().is_none_or(|record| !self.wal.has_room_for(record)) {
            self.start_checkpoint()?;
        }
        self.commits = number;
        let Some(record) = record else {
            // The journal splits any other large change, so this is one huge value, or a range of very many keys.
            self.finish_checkpoint()?;
            lock(&self.sled).write(changes.into_iter(), number, Atomicity::AllOrNone)?;
            self.commit_count.set(number)?;
            return self.commit_count.sync();
        };
        self.wal.append(&record).map_err(StoreError::io(self.folder.path()))?;
        lock(&self.contents.recent).since.extend(changes);
        self.commit_count.set(number)
    }

    /// The folder's lock keeps every other writer out.
    fn confirm(&mut self) -> Result<(), StoreError> {
        Ok(())
    }
}

impl Contents {
    fn range(&self, range: Range<Key>) -> impl Iterator<Item = Result<(IVec, IVec), StoreError>> {
        // Before sled is read, which by then has whatever has left them.
        let mut recent = lock(&self.recent).within(&range).into_iter().peekable();
        let mut stored = self.sled.range(range).peekable();
        let merged = iter::from_fn(move || {
            let is_first =
                |(key, _): &Change| stored.peek().is_none_or(|next| matches!(next, Ok(next) if *key <= next.0));
            let Some((key, value)) = recent.next_if(is_first) else { return stored.next().map(Some) };
            stored.next_if(|outdated| matches!(outdated, Ok(outdated) if outdated.0 == key));
            Some(value.map(|value| Ok((key, value))))
        });
        merged.flatten()
    }
}

impl Reader for Contents {
    fn read(&self, range: Range<Key>, limit: usize) -> Result<Entries, StoreError> {
        self.range(range).take(limit).map(|entry| entry.map(|(key, value)| (key.to_vec(), value.to_vec()))).collect()
    }
}

impl Recent {
    fn freeze(&mut self) -> Arc<Changes> {
        self.in_checkpoint = mem::take(&mut self.since).into();
        self.in_checkpoint.clone()
    }

    fn within(&self, Range { start, end }: &Range<Key>) -> Changes {
        let bounds = (Bound::Included(&start[..]), Bound::Excluded(&end.max(start)[..]));
        let both = self.in_checkpoint.range::<[u8], _>(bounds).chain(self.since.range::<[u8], _>(bounds));
        both.map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[test]
fn a_reader_sees_every_commit_whether_or_not_sled_has_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = SledStore::open(DataDir::claim(folder.path()).unwrap()).unwrap();
    let (mut model, mut random) = (super::MemoryStore::default(), fastrand::Rng::with_seed(1));
    for round in 0..300 {
        let (low, high) = (random.u8(..30), random.u8(30..60));
        // The log fills every few dozen rounds, and one commit is too large for it.
        let value = vec![round as u8; if round == 150 { 2 << 20 } else { random.usize(..40_000) }];
        let mut ops = vec![Op::Put(vec![b'a', low], value), Op::Put(vec![b'a', high], vec![round as u8])];
        ops.extend(random.bool().then(|| Op::DeleteRange(vec![b'a', low + 1]..vec![b'a', high.min(low + 4)])));
        store.commit(ops.clone()).and_then(|()| model.commit(ops)).unwrap();
        let (range, limit) = (vec![b'a', random.u8(..30)]..vec![b'b'], random.usize(..60));
        assert!(store.reader().read(range.clone(), limit).unwrap() == model.read(range, limit).unwrap(), "{round}");
    }
    store.finish_checkpoint().unwrap();
}
