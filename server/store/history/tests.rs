//! Seeded random changes, with every answer of history compared to a copy of each past state.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use cidrd::{AdoptRequest, Cidr, Family, Filter, PoolSpec, ReleaseRequest, TransferRequest, UpdateAllocationRequest};
use fastrand::Rng;

use super::{View, coverage::Coverage};
use crate::{
    ledger::{Call, Ledger, OwnerKey, Retention},
    store::{LedgerStore, MemoryStore},
};

/// Each owner's blocks and description.
type Holdings = BTreeMap<String, (Vec<Cidr>, String)>;

struct Rig {
    store: MemoryStore,
    storage: LedgerStore,
    ledger: Ledger,
    retention: Retention,
    now: SystemTime,
}

impl Rig {
    /// With the pools `quiet`, 10.0.0.0/28, and `busy`, 10.0.0.16/28.
    fn new(events: usize, bytes: usize, age: Duration) -> Self {
        let store = MemoryStore::default();
        let (storage, ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
        let mut rig =
            Self { store, storage, ledger, retention: Retention { events, age, bytes }, now: SystemTime::now() };
        for (name, range) in [("quiet", "10.0.0.0/28"), ("busy", "10.0.0.16/28")] {
            let mut spec = PoolSpec::new(name, [range.parse().unwrap()]);
            spec.ipv4_prefix_length = Some(32);
            rig.change(|ledger, call| drop(ledger.create_pool(call, spec.into()).unwrap()));
        }
        rig
    }

    /// One round of the writer, a second after the last.
    fn change(&mut self, command: impl FnOnce(&mut Ledger, &Call)) {
        self.now += Duration::from_secs(1);
        command(&mut self.ledger, &Call { now: self.now, caller: String::new() });
        self.storage.commit(self.ledger.take_writes()).unwrap();
        self.storage.maintain(&self.ledger, &self.retention, self.now).unwrap();
    }

    fn restart(&mut self) {
        (self.storage, self.ledger) = LedgerStore::open(Box::new(self.store.clone())).unwrap();
    }

    fn view(&self) -> View {
        self.storage.history().borrow().clone()
    }

    fn holdings(&self) -> Holdings {
        let backup = self.ledger.backup();
        backup.allocations().map(|it| (it.owner.clone(), (it.cidrs().collect(), it.description.clone()))).collect()
    }

    /// `None` if history says that it does not know.
    fn whois(&self, address: Cidr, at: SystemTime) -> Option<Holdings> {
        let (view, mut filter, start) = (self.view(), Filter::default(), OwnerKey::default());
        filter.address = Some(address);
        view.check_time(&filter, at).ok()?;
        let snapshot = self.ledger.snapshot(None);
        let holders =
            view.holders("default", address, view.revision_at(at).unwrap(), snapshot.matching(&filter, &start));
        Some(
            holders
                .unwrap()
                .into_iter()
                .map(|(owner, it)| (owner, (it.cidrs().collect(), it.description.clone())))
                .collect(),
        )
    }

    fn revisions(&self) -> Vec<u64> {
        let (view, mut revisions, mut position) = (self.view(), Vec::new(), 0);
        while position < self.ledger.log().revision().number() {
            let events;
            (events, position) = view.events_after(position, "").unwrap();
            revisions.extend(events.iter().map(|event| event.revision.number()));
        }
        revisions
    }

    /// Of every key but those of pools and allocations.
    fn stored_bytes(&self) -> usize {
        let is_history = |key: &[u8]| key.get(9).is_some_and(|tag| b"estuv".contains(tag));
        self.store
            .0
            .lock()
            .unwrap()
            .iter()
            .filter(|(key, _)| is_history(key))
            .map(|(key, value)| key.len() + value.len())
            .sum()
    }
}

fn block(random: &mut Rng) -> Cidr {
    Cidr::from_bits(Family::Ipv4, 0x0a00_0000 + random.u128(..40), 32 - random.choice([0, 0, 0, 1, 2, 5]).unwrap())
}

fn random_change(random: &mut Rng, ledger: &mut Ledger, call: &Call) {
    let (owner, other) = (format!("owner-{}", random.u8(..12)), format!("owner-{}", random.u8(..12)));
    match random.u8(..8) {
        0..4 => drop(ledger.adopt(call, &AdoptRequest::new(owner, [block(random)])).unwrap()),
        4 => drop(ledger.transfer(call, TransferRequest::new(owner, other))),
        5 => {
            let mut update = UpdateAllocationRequest::new(owner);
            update.description = Some("x".repeat(random.usize(..1000)));
            drop(ledger.update_allocation(call, update));
        }
        _ => drop(ledger.release(call, &ReleaseRequest::new(owner))),
    }
}

#[test]
fn whois_is_right_or_says_that_it_does_not_know_and_the_bounds_hold() {
    let (mut known, mut unknown) = (0, 0);
    for seed in 0..12 {
        let mut random = Rng::with_seed(seed);
        let (events, bytes, age) =
            [(150, usize::MAX, 9999), (9999, 40_000, 9999), (9999, usize::MAX, 70), (9999, usize::MAX, 9999)]
                [seed as usize % 4];
        let (mut rig, mut past) = (Rig::new(events, bytes, Duration::from_secs(age)), Vec::new());
        for round in 0..200 {
            // A large round fills the tail.
            let changes = if round % 90 == 50 && seed % 4 == 3 { 1400 } else { random.usize(1..4) };
            rig.change(|ledger, call| (0..changes).for_each(|_| random_change(&mut random, ledger, call)));
            past.push((rig.now, rig.holdings()));
            if random.u8(..40) == 0 {
                rig.restart();
            }
            let ((at, then), address) = (random.choice(&past).unwrap(), block(&mut random));
            let mut expected = then.clone();
            expected.retain(|_, (cidrs, _)| cidrs.iter().any(|cidr| cidr.overlaps(address)));
            match rig.whois(address, *at) {
                Some(answer) => {
                    assert_eq!(answer, expected, "seed {seed}, round {round}, {address}");
                    known += 1;
                }
                None => unknown += 1,
            }
            assert!(seed % 4 != 3 || rig.whois(address, *at).is_some(), "nothing was trimmed");
            assert!(rig.stored_bytes() <= bytes, "seed {seed}");
        }
        let (revisions, last) = (rig.revisions(), rig.ledger.log().revision().number());
        assert!(revisions.len() <= events && revisions.is_sorted(), "seed {seed}");
        assert!(revisions.ends_with(&Vec::from_iter(rig.view().trimmed_revision() + 1..=last)), "seed {seed}");

        rig.retention.events = 0;
        (0..3).for_each(|_| rig.change(|_, _| ()));
        assert_eq!(rig.stored_bytes(), 0, "seed {seed} leaves keys behind");
    }
    assert!(known > 1000 && unknown > 300, "{known} known and {unknown} unknown");
}

#[test]
fn a_busy_pool_is_trimmed_and_a_quiet_one_keeps_its_past() {
    let (mut rig, node, pod) =
        (Rig::new(100, usize::MAX, Duration::MAX), "10.0.0.1/32".parse().unwrap(), "10.0.0.17/32".parse().unwrap());
    let come_and_go = |rig: &mut Rig, owner: &str, block: Cidr| {
        rig.change(|ledger, call| drop(ledger.adopt(call, &AdoptRequest::new(owner, [block])).unwrap()));
        let held_at = rig.now;
        rig.change(|ledger, call| drop(ledger.release(call, &ReleaseRequest::new(owner))));
        held_at
    };
    let early = come_and_go(&mut rig, "node", node);
    (0..300).for_each(|_| _ = come_and_go(&mut rig, "pod", pod));
    rig.restart();
    assert_eq!(Vec::from_iter(rig.whois(node, early).unwrap().into_keys()), ["node"]);
    assert_eq!(rig.whois(pod, early), None);
    assert_eq!(rig.revisions()[..3], [1, 3, 4]);
    let reach = |pool| rig.view().reach(&Filter::default().pool(pool)).0;
    assert!(reach("quiet") < early && early < reach("busy"));
}

#[test]
fn a_pool_lacks_what_was_trimmed_from_the_other_pool_of_a_dual_stack_owner() {
    let mut rig = Rig::new(20, usize::MAX, Duration::MAX);
    let six = PoolSpec::new("six", ["fd00::/48".parse().unwrap()]);
    rig.change(|ledger, call| drop(ledger.create_pool(call, six.into()).unwrap()));
    let (early, blocks) = (rig.now, ["10.0.0.17/32", "fd00::/64"].map(|it| it.parse().unwrap()));
    for _ in 0..30 {
        rig.change(|ledger, call| drop(ledger.adopt(call, &AdoptRequest::new("pod", blocks)).unwrap()));
        rig.change(|ledger, call| drop(ledger.release(call, &ReleaseRequest::new("pod"))));
    }
    for _ in 0..2 {
        let [quiet, busy, six] = ["quiet", "busy", "six"].map(|pool| rig.view().complete_since("default", pool));
        assert!(quiet < early && early < busy && busy == six);
        rig.restart();
    }
}

#[test]
fn a_change_under_a_clock_that_jumped_spoils_no_other_time() {
    let (mut rig, address) = (Rig::new(3000, usize::MAX, Duration::MAX), "10.0.0.1/32".parse().unwrap());
    let fill = |rig: &mut Rig, count: usize| {
        let pod = |at| AdoptRequest::new("pod", [Cidr::from_bits(Family::Ipv4, 0x0a00_0011 + at as u128 % 2, 32)]);
        rig.change(|ledger, call| (0..count).for_each(|at| drop(ledger.adopt(call, &pod(at)).unwrap())));
    };
    rig.change(|ledger, call| drop(ledger.adopt(call, &AdoptRequest::new("alice", [address])).unwrap()));
    let (alices_time, month) = (rig.now, Duration::from_secs(30 * 86_400));
    rig.change(|ledger, call| drop(ledger.transfer(call, TransferRequest::new("alice", "bob")).unwrap()));
    rig.now += month;
    fill(&mut rig, 2048);
    rig.now -= month;
    for _ in 0..3 {
        fill(&mut rig, 1024);
        let holder = |address, at| rig.whois(address, at).unwrap().into_keys().collect::<String>();
        assert_eq!([holder(address, alices_time), holder(address, rig.now)], ["alice", "bob"]);
        assert_eq!(holder("10.0.0.18/32".parse().unwrap(), rig.now), "pod");
    }
}

#[test]
fn the_reach_counts_trimmed_changes_to_pools_and_pools_that_are_forgotten() {
    let (mut rig, mut filter) = (Rig::new(0, usize::MAX, Duration::from_secs(5)), Filter::default());
    filter.address = Some("10.0.0.1/32".parse().unwrap());
    assert_eq!(rig.view().reach(&filter).1, 1);
    assert_eq!(rig.whois(filter.address.unwrap(), rig.now - Duration::from_secs(2)), Some(Holdings::new()));

    rig.retention.events = 9;
    rig.change(|ledger, call| drop(ledger.adopt(call, &AdoptRequest::new("a", filter.address)).unwrap()));
    (0..9).for_each(|_| rig.change(|_, _| ()));
    rig.restart();
    assert_eq!((rig.view().trimmed().len(), rig.view().reach(&filter).1), (0, 3));
}

#[test]
fn a_coverage_covers_all_that_was_added_and_spares_what_lies_between_dense_ranges() {
    let (mut random, mut coverage, mut added) = (Rng::with_seed(1), Coverage::default(), Vec::new());
    for _ in 0..2000 {
        let (family, start) = random
            .choice([(Family::Ipv4, 0x0a00_0000), (Family::Ipv4, 0x0a02_0000), (Family::Ipv6, 0xfd << 120)])
            .unwrap();
        added.push(Cidr::from_bits(family, start + random.u128(..1 << 16), family.width()));
        coverage.add(added[added.len() - 1]);
    }
    assert!(coverage.cidrs().len() <= 32 && added.into_iter().all(|cidr| coverage.overlaps(cidr)));
    assert!(!coverage.overlaps("10.1.0.0/16".parse().unwrap()));
}
