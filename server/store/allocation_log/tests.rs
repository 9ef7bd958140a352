//! Compaction, with changes between its steps and a start after each.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use cidrd::{AdoptRequest, Allocation, Cidr, Family, ReleaseRequest};
use fastrand::Rng;
use prost::Message;

use crate::{
    ledger::{Call, Ledger, Retention},
    store::{Key, LedgerStore, MemoryStore, StoreError, keys::Generation, record},
};

const OWNERS: u32 = 400;

fn held(ledger: &Ledger) -> Vec<Arc<Allocation>> {
    ledger.backup().allocations().collect()
}

fn open_copy(store: &MemoryStore) -> Result<Ledger, StoreError> {
    let copy = MemoryStore(Arc::new(Mutex::new(store.0.lock().unwrap().clone())));
    Ok(LedgerStore::open(Box::new(copy))?.1)
}

fn start_of_allocations() -> Key {
    Generation(0).allocation_page(0).split_inclusive(|&byte| byte == b'a').next().unwrap().to_vec()
}

fn keys_of_allocations(store: &MemoryStore) -> Vec<Key> {
    let start = start_of_allocations();
    store.0.lock().unwrap().keys().filter(|key| key.starts_with(&start)).cloned().collect()
}

/// The records are large, so that a compaction takes several steps of each kind.
fn change(storage: &mut LedgerStore, ledger: &mut Ledger, random: &mut Rng) {
    let (call, number) = (Call { now: SystemTime::now(), caller: String::new() }, random.u32(..OWNERS));
    let (space, owner) = (["a", "b"][number as usize % 2], format!("owner-{number}"));
    if random.u8(..4) == 0 {
        ledger.release(&call, &ReleaseRequest::new(owner).space(space));
    } else {
        let mut request = AdoptRequest::new(owner, [Cidr::from_bits(Family::Ipv4, number.into(), 32)]).space(space);
        request.description = "x".repeat(random.usize(2000..4000));
        ledger.adopt(&call, &request).unwrap();
    }
    storage.commit(ledger.take_writes()).unwrap();
}

fn maintain(storage: &mut LedgerStore, ledger: &Ledger) -> bool {
    let retention = Retention { events: 5, age: Duration::MAX, bytes: usize::MAX };
    storage.maintain(ledger, &retention, SystemTime::now()).unwrap();
    storage.maintenance_due(&retention).is_some_and(|due| due == SystemTime::UNIX_EPOCH)
}

#[test]
fn a_start_finds_every_allocation_at_any_step_and_the_log_stays_short() {
    let (store, mut random, mut steps) = (MemoryStore::default(), Rng::with_seed(1), 0);
    let (mut storage, mut ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
    for _ in 0..400 {
        (0..8).for_each(|_| change(&mut storage, &mut ledger, &mut random));
        if maintain(&mut storage, &ledger) {
            steps += 1;
            assert!(held(&open_copy(&store).unwrap()) == held(&ledger));
            if random.bool() {
                (storage, ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
            }
        }
        assert!(keys_of_allocations(&store).len() < 3 * OWNERS as usize);
    }
    assert!(steps > 15, "only {steps} steps were tried");
}

#[test]
fn the_records_of_format_1_move_into_pages_and_a_lost_page_is_noticed() {
    let (store, mut random) = (MemoryStore::default(), Rng::with_seed(2));
    let (mut storage, mut ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
    (0..OWNERS).for_each(|_| change(&mut storage, &mut ledger, &mut random));
    let pages = keys_of_allocations(&store);
    for lost in [pages.len() / 2, pages.len() - 1] {
        let value = store.0.lock().unwrap().remove(&pages[lost]).unwrap();
        assert!(matches!(open_copy(&store), Err(StoreError::Damaged(_))));
        store.0.lock().unwrap().insert(pages[lost].clone(), value);
    }

    store.0.lock().unwrap().retain(|key, _| !pages.contains(key));
    for held in held(&ledger) {
        let key = [start_of_allocations(), format!("{}\0{}", held.space, held.owner).into()].concat();
        store.0.lock().unwrap().insert(key, record::Allocation::from(&*held).encode_to_vec());
    }
    let (mut storage, mut migrated) = LedgerStore::open(Box::new(store.clone())).unwrap();
    assert!(held(&migrated) == held(&ledger));
    for _ in 0..100 {
        (0..8).for_each(|_| change(&mut storage, &mut migrated, &mut random));
        if maintain(&mut storage, &migrated) {
            assert!(held(&open_copy(&store).unwrap()) == held(&migrated));
        }
    }
    assert!(keys_of_allocations(&store).iter().all(|key| key.contains(&u8::MAX)));
}

#[test]
fn a_grant_outlives_a_compaction_that_had_left_no_page() {
    let (store, mut random) = (MemoryStore::default(), Rng::with_seed(3));
    let (mut storage, mut ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
    (0..200).for_each(|_| change(&mut storage, &mut ledger, &mut random));
    let call = Call { now: SystemTime::now(), caller: String::new() };
    held(&ledger).iter().for_each(|held| drop(ledger.release(&call, &ReleaseRequest::of(held))));
    storage.commit(ledger.take_writes()).unwrap();
    while !keys_of_allocations(&store).is_empty() {
        // After a start, the compaction takes one step at a time.
        (storage, ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
        assert!(maintain(&mut storage, &ledger));
    }
    (storage, ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
    (0..5).for_each(|_| change(&mut storage, &mut ledger, &mut random));
    while maintain(&mut storage, &ledger) {}
    assert!(!held(&ledger).is_empty() && held(&open_copy(&store).unwrap()) == held(&ledger));
}
