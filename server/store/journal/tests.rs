//! Cuts the power at every commit of a large change or an upgrade, and again at every commit of the starts that follow.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    ops::Range,
    process::Command,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use cidrd::{AllocateRequest, PoolSpec, ReleaseRequest, TransferRequest};
use prost::Message;
use tempfile::TempDir;

use crate::{
    ledger::{Call, Ledger, Mode, Refusal},
    store::{
        Capacity, DataDir, FORMAT_VERSION, Key, LedgerStore, MemoryStore, Op, Reader, SledStore, Store, StoreError,
        Visit, keys, record::Meta, wal,
    },
};

type Contents = BTreeMap<Key, Vec<u8>>;

/// A store that keeps its contents after each commit. A power cut leaves one of them: a commit that it strikes is
/// either applied or not, and none follows.
#[derive(Clone)]
struct Recording {
    store: MemoryStore,
    states: Arc<Mutex<Vec<Contents>>>,
}

impl Recording {
    fn of(contents: &Contents) -> Self {
        let store = MemoryStore(Arc::new(Mutex::new(contents.clone())));
        Self { store, states: Arc::new(Mutex::new(vec![contents.clone()])) }
    }

    fn contents(&self) -> Contents {
        self.store.0.lock().unwrap().clone()
    }

    /// From before the first commit to after the last. It starts over from there.
    fn take(&self) -> Vec<Contents> {
        std::mem::replace(&mut self.states.lock().unwrap(), vec![self.contents()])
    }
}

impl Store for Recording {
    fn capacity(&self) -> Capacity {
        self.store.capacity()
    }

    fn scan(&self, range: Range<Key>, visit: Visit) -> Result<(), StoreError> {
        self.store.scan(range, visit)
    }

    fn commit(&mut self, ops: Vec<Op>) -> Result<(), StoreError> {
        // One record may be larger than this small store's commits.
        let (bytes, most) = (ops.iter().map(Op::bytes).sum::<usize>(), self.capacity());
        assert!(ops.len() == 1 || (ops.len() <= most.ops && bytes <= most.bytes), "a commit is too large");
        self.store.commit(ops)?;
        self.states.lock().unwrap().push(self.contents());
        Ok(())
    }

    fn confirm(&mut self) -> Result<(), StoreError> {
        self.store.confirm()
    }

    fn reader(&self) -> Arc<dyn Reader> {
        self.store.reader()
    }
}

/// Runs `start` on what a cut left, and on all that any number of cuts within `start` can leave. Each must give the
/// same result. Returns that, and the contents that were tried.
fn start_through_cuts<T: PartialEq>(left: &Contents, start: impl Fn(Recording) -> T) -> (T, BTreeSet<Contents>) {
    let (expected, mut tried, mut waiting) = (start(Recording::of(left)), BTreeSet::new(), vec![left.clone()]);
    while let Some(contents) = waiting.pop() {
        if tried.insert(contents.clone()) {
            let store = Recording::of(&contents);
            assert!(start(store.clone()) == expected, "a cut during the start changed the outcome");
            waiting.extend(store.take());
        }
    }
    (expected, tried)
}

/// The cuts up to some commit must give `nothing`, and every later one `all`.
fn assert_all_or_nothing<T: PartialEq>(cuts: &[Contents], nothing: &T, all: &T, start: impl Fn(Recording) -> T) {
    let (outcomes, tried): (Vec<_>, Vec<_>) = cuts.iter().map(|left| start_through_cuts(left, &start)).unzip();
    let decisive = outcomes.iter().take_while(|outcome| *outcome == nothing).count();
    assert!(outcomes[decisive..].iter().all(|outcome| outcome == all), "a cut left a part of the change");
    assert!(decisive > 2 && cuts.len() - decisive > 3, "the change is too small to need many commits");
    assert!(tried[decisive].len() > 3, "its recovery is too short to be cut");
}

fn facts(ledger: &Ledger) -> String {
    let (backup, events) = (ledger.backup(), Vec::from_iter(ledger.log().events()));
    let (allocations, cooling) = (Vec::from_iter(backup.allocations()), Vec::from_iter(backup.cooling()));
    format!("{:?} {:?} {allocations:?} {:?} {cooling:?} {events:?}", backup.revision, backup.pools, backup.cursors)
}

fn open(store: impl Store + 'static) -> String {
    facts(&LedgerStore::open(Box::new(store)).unwrap().1)
}

#[test]
fn a_large_commit_is_all_or_nothing_and_leaves_no_journal() {
    let key = |number: u8| vec![b'a', number];
    let before = Contents::from_iter((0..40).map(|number| (key(number), vec![1])));
    let mut ops = vec![Op::DeleteRange(key(0)..key(10)), Op::Delete(key(10)), Op::Put(key(11), Vec::new())];
    ops.extend((30..60).map(|number| Op::Put(key(number), vec![number; 300])));
    let mut after = before.clone().split_off(&key(12));
    after.extend((30..60).map(|number| (key(number), vec![number; 300])).chain([(key(11), Vec::new())]));

    let mut store = Recording::of(&before);
    super::commit(&mut store, ops).unwrap();
    let cuts = store.take();
    assert!(cuts.last() == Some(&after));
    assert_all_or_nothing(&cuts, &before, &after, |mut store| {
        super::recover(&mut store).unwrap();
        store.contents()
    });
}

#[test]
fn a_large_transaction_reopens_as_all_or_nothing() {
    let (store, call) = (Recording::of(&Contents::new()), Call { now: SystemTime::now(), caller: "test".into() });
    let (mut storage, mut ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
    let allocate = |ledger: &mut Ledger, owner: String| {
        ledger.allocate(&call, &AllocateRequest::new(owner).pool("pods").ttl(Duration::from_secs(60)), &|_| true)
    };
    let mut pods = PoolSpec::new("pods", ["10.0.0.0/8".parse().unwrap()]);
    pods.cooldown = Duration::from_secs(60);
    ledger.create_pool(&call, pods.into()).unwrap();
    (0..10).for_each(|number| drop(allocate(&mut ledger, format!("old-{number}")).unwrap()));
    storage.commit(ledger.take_writes()).unwrap();
    let nothing = facts(&ledger);
    store.take();

    let change = |ledger: &mut Ledger| -> Result<(), Refusal> {
        for number in 0..5 {
            assert!(ledger.release(&call, &ReleaseRequest::new(format!("old-{number}"))).is_released());
            ledger.transfer(&call, TransferRequest::new(format!("old-{}", number + 5), format!("heir-{number}")))?;
        }
        (0..40).try_for_each(|number| allocate(ledger, format!("new-{number}")).map(drop))
    };
    ledger.transaction(Mode::Atomic, change).unwrap();
    storage.commit(ledger.take_writes()).unwrap();
    assert_all_or_nothing(&store.take(), &nothing, &facts(&ledger), open);
}

fn folder_of_format_1() -> TempDir {
    let (folder, archive) =
        (tempfile::tempdir().unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/store-v1.tar.gz"));
    assert!(Command::new("tar").args(["-xzf", archive, "-C"]).arg(folder.path()).status().unwrap().success());
    folder
}

/// Without the keys that sled keeps for itself.
fn contents_of(store: &SledStore) -> Contents {
    let mut contents = Contents::new();
    let mut note = |key: &[u8], value: &[u8]| {
        contents.insert(key.to_vec(), value.to_vec());
        Ok(())
    };
    store.scan(vec![0]..keys::COMMITS.to_vec(), &mut note).unwrap();
    contents
}

#[test]
fn an_upgrade_from_format_1_survives_a_cut_at_any_point() {
    let format_of = |contents: &Contents| Meta::decode(&*contents[keys::META]).unwrap().format_version;
    let current = format!("{FORMAT_VERSION}\n");
    // The files that come first, as they are written. A cut leaves some of them.
    let (log, text) = (wal::empty(), current.as_bytes());
    let files = [("wal.new", &log[..99]), ("wal", &log), ("format.new", b""), ("format.new", text), ("format", text)];
    let outcomes = [0, 1, 2, 3, 4, 5].map(|written| {
        let folder = folder_of_format_1();
        files[..written].iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
        let claimed = DataDir::claim(folder.path()).unwrap();
        assert_eq!(fs::read_to_string(folder.path().join("format")).unwrap(), current);
        let store = SledStore::open(claimed).unwrap();
        (contents_of(&store), open(store))
    });
    let (original, whole) = &outcomes[0];
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
    assert!(format_of(original) == 1 && whole.contains("web-01"));

    let (outcome, tried) = start_through_cuts(original, |store| (open(store.clone()), format_of(&store.contents())));
    assert_eq!(outcome, (whole.clone(), FORMAT_VERSION));
    // etcd has no `format` file, so an earlier cidrd may lead for as long as the store says 1.
    for contents in tried.iter().filter(|contents| format_of(contents) == 1) {
        assert!(original.iter().all(|(key, value)| contents.get(key) == Some(value)));
    }
}
