//! What the ledger needs of any store. The one suite runs on each.

use std::time::SystemTime;

use cidrd::{AllocateRequest, Cidr, Family, PoolField, PoolSpec, ReleaseRequest, UpdatePoolRequest};

use super::{DataDir, Key, LedgerStore, Op, SledStore, Store};
use crate::ledger::{Call, Ledger, Retention, limits};

/// Opens what the last store of this name left, as a restart would.
type Open<'a> = &'a dyn Fn(&str) -> Box<dyn Store>;

fn contents(store: &dyn Store, start: &[u8], end: &[u8]) -> Vec<(Key, Vec<u8>)> {
    let mut found = Vec::new();
    let mut note = |key: &[u8], value: &[u8]| {
        found.push((key.to_vec(), value.to_vec()));
        Ok(())
    };
    store.scan(start.to_vec()..end.to_vec(), &mut note).unwrap();
    found
}

fn commits_last_and_scans_are_ordered_and_whole(open: Open) {
    let key = |number: u16| [b"a\0".as_slice(), &number.to_be_bytes()].concat();
    let mut store = open("bytes");
    for numbers in Vec::from_iter((0..1000).rev()).chunks(100) {
        store
            .commit(numbers.iter().map(|&number| Op::Put(key(number), vec![0xff; usize::from(number % 3)])).collect())
            .unwrap();
    }
    store.commit(vec![Op::Delete(key(0)), Op::Delete(key(2000)), Op::DeleteRange(key(10)..key(20))]).unwrap();
    store.confirm().unwrap();
    let (ended, order) = std::sync::mpsc::channel();
    for number in 0..100 {
        // The large ones take longer to arrive, so the next may overtake them.
        let (ended, value) = (ended.clone(), vec![number; if number % 2 == 0 { 200_000 } else { 1 }]);
        let on_durable = Box::new(move || ended.send(number).unwrap());
        store.start_commit(vec![Op::Put(b"c".into(), value)], on_durable).unwrap();
    }
    store.finish_commits().unwrap();
    assert!(order.try_iter().eq(0..100));
    assert_eq!(contents(&*store, b"c", b"d"), [(b"c".into(), vec![99])]);
    for length in [100_000, 16_384, 40_000] {
        store.commit(vec![Op::Put(b"b".into(), vec![7; length])]).unwrap();
        drop(store);
        store = open("bytes");
        assert!(contents(&*store, b"b", b"c") == [(b"b".into(), vec![7; length])]);
    }
    let expected = (1..10).chain(20..1000).map(|number| (key(number), vec![0xff; usize::from(number % 3)]));
    assert_eq!(contents(&*store, b"a", b"b"), Vec::from_iter(expected));
    assert_eq!(contents(&*store, &key(8), &key(21)).len(), 3);
    assert_eq!(store.reader().read(key(8)..key(21), 2).unwrap(), contents(&*store, &key(8), &key(10)));
    assert!(store.reader().read(b"b".into()..b"c".into(), usize::MAX).unwrap() == contents(&*store, b"b", b"c"));
}

/// A pool at every limit, with the longest text for each entry.
fn largest_pool() -> PoolSpec {
    let long = |bits: u128, length| {
        Cidr::from_bits(Family::Ipv6, 0xfdff_ffff_ffff_ffff_ffff_ffff_1000_1000 + (bits << 16), length)
    };
    let ranges: Vec<_> = (0..limits::RANGES as u128).map(|at| long(at, 120)).collect();
    let span =
        |at| format!("{0}1-{0}6", long(at, 120).address().to_string().strip_suffix('0').unwrap()).parse().unwrap();
    let mut spec = PoolSpec::new("p".repeat(limits::NAME_BYTES), ranges.clone());
    spec.ipv6_prefix_length = Some(128);
    spec.kind = cidrd::PoolKind::Addresses;
    spec.gateways = ranges.iter().map(|range| range.last_address()).collect();
    spec.draining_ranges.clone_from(&ranges);
    spec.exclusions = (0..limits::EXCLUSIONS as u128).map(span).collect();
    let key = |at| format!("{}/{at:063}", vec!["k".repeat(62); 4].join("."));
    spec.labels = (0..limits::LABELS).map(|at| (key(at), "v".repeat(limits::LABEL_VALUE_BYTES))).collect();
    let management = spec.management.insert(cidrd::Management::by("m".repeat(limits::UID_BYTES)));
    (management.ranges, management.exclusions) = (ranges, spec.exclusions[..limits::MANAGED_EXCLUSIONS].to_vec());
    limits::pool(&spec).unwrap();
    spec
}

fn facts(ledger: &Ledger) -> String {
    let backup = ledger.backup();
    let allocations = Vec::from_iter(backup.allocations());
    format!(
        "{:?} {allocations:?} {:?} {:?} {:?}",
        backup.pools,
        backup.cursors,
        Vec::from_iter(backup.cooling()),
        ledger.log().revision()
    )
}

fn a_ledger_comes_back_after_any_batch_and_after_an_import(open: Open) {
    let (mut storage, mut ledger) = LedgerStore::open(open("ledger")).unwrap();
    let call = Call { now: SystemTime::now(), caller: "test".into() };
    let mut spec = largest_pool();
    ledger.create_pool(&call, spec.clone().into()).unwrap();
    for priority in 1..4 {
        spec.priority = priority;
        ledger.update_pool(&call, UpdatePoolRequest::new(spec.clone(), [PoolField::Priority])).unwrap();
    }
    let mut pods = PoolSpec::new("pods", ["10.0.0.0/8".parse().unwrap(), "fd00::/32".parse().unwrap()]);
    pods.cooldown = limits::COOLDOWN;
    ledger.create_pool(&call, pods.into()).unwrap();
    for at in 0..600 {
        let mut request = AllocateRequest::new(format!("owner-{at}")).pool("pods");
        if at < 40 {
            request.labels = spec.labels.clone();
        }
        let granted = ledger.allocate(&call, &request, &|_| true).unwrap();
        if at % 3 == 0 {
            ledger.release(&call, &ReleaseRequest::of(&granted));
        }
    }
    storage.commit(ledger.take_writes()).unwrap();
    let retention = Retention { events: 50, age: limits::COOLDOWN, bytes: usize::MAX };
    storage.maintain(&ledger, &retention, call.now).unwrap();
    drop(storage);
    let (_, reopened) = LedgerStore::open(open("ledger")).unwrap();
    // The other four are the first pool's, which has the least history.
    ledger.trim(&Retention { events: 46, ..retention }, call.now);
    assert!(facts(&reopened) == facts(&ledger) && reopened.log().events().eq(ledger.log().events()));

    LedgerStore::open(open("imported")).unwrap().0.replace(&ledger, Default::default()).unwrap();
    assert!(facts(&LedgerStore::open(open("imported")).unwrap().1) == facts(&ledger));
}

fn conforms(open: Open) {
    commits_last_and_scans_are_ordered_and_whole(open);
    a_ledger_comes_back_after_any_batch_and_after_an_import(open);
}

#[test]
fn sled_conforms() {
    let folder = tempfile::tempdir().unwrap();
    let open = |name: &str| -> Box<dyn Store> {
        // A store never closes sled, so its successor gets a copy of the files.
        let (path, old) = (folder.path().join(name), folder.path().join(uuid::Uuid::new_v4().to_string()));
        if std::fs::rename(&path, &old).is_ok() {
            assert!(std::process::Command::new("cp").arg("-a").args([&old, &path]).status().unwrap().success());
        }
        Box::new(SledStore::open(DataDir::claim(&path).unwrap()).unwrap())
    };
    conforms(&open);

    let mut store = open("longest");
    let key =
        |number: u32| [vec![b'a'; limits::NAME_BYTES + limits::OWNER_BYTES], number.to_be_bytes().into()].concat();
    for numbers in Vec::from_iter(0..5000).chunks(500) {
        store
            .commit(numbers.iter().map(|&it| Op::Put(key(it), vec![1; if it < 100 { 100_000 } else { 1 }])).collect())
            .unwrap();
    }
    for name in ["longest", "ledger", "imported"] {
        assert_eq!(
            std::fs::read_dir(folder.path().join(name).join("sled/blobs")).unwrap().count(),
            0,
            "a page is too large"
        );
    }
}

#[cfg(feature = "etcd")]
#[test]
#[ignore = "needs etcd; run tests/run"]
fn etcd_conforms_and_fences_a_former_leader() {
    use std::{process, time::Duration};

    use super::{
        StoreError,
        etcd::{
            Etcd, EtcdError, EtcdStore, Keys,
            messages::{RequestOp, TxnRequest},
        },
    };

    struct Killed(process::Child);
    impl Drop for Killed {
        fn drop(&mut self) {
            self.0.kill().and_then(|()| self.0.wait()).unwrap();
        }
    }

    let (folder, [.., high, low]) = (tempfile::tempdir().unwrap(), process::id().to_be_bytes());
    let (url, peer) = (format!("http://127.255.{high}.{low}:12379"), format!("http://127.255.{high}.{low}:12380"));
    let flags = format!("--listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peer}");
    let mut command = process::Command::new("etcd");
    let _etcd =
        Killed(command.args(flags.split(' ')).current_dir(&folder).stderr(process::Stdio::null()).spawn().unwrap());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _entered = runtime.enter();
    let etcd = Etcd::new(&url.parse().unwrap(), Default::default(), None, Duration::from_secs(120));
    let is_up = |_| {
        runtime.block_on(etcd.get(b"x".into())).inspect_err(|_| std::thread::sleep(Duration::from_millis(100))).is_ok()
    };
    assert!((0..1200).any(is_up));

    let write =
        |operation| runtime.block_on(etcd.write(TxnRequest { compare: vec![], success: vec![operation] })).unwrap();
    let open = |name: &str| -> Box<dyn Store> {
        let keys = Keys::under(&format!("{name:/>256}"));
        write(RequestOp::delete(keys.leader(), Key::new()));
        let term = write(RequestOp::put(keys.leader(), vec![], 0)).revision();
        Box::new(EtcdStore::open(etcd.clone(), keys, term).unwrap())
    };
    conforms(&open);

    let (mut former, current) = (open("fence"), open("fence"));
    for outcome in [former.confirm(), former.commit(vec![Op::Put(b"a".into(), vec![])])] {
        assert!(matches!(outcome, Err(StoreError::Etcd(EtcdError::Deposed))));
    }
    assert_eq!(contents(&*current, b"a", b"b"), []);
}
