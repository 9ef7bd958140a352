//! Seeded random commands, run on the ledger and on a naive model, and through a store and back.

mod commands;
mod dice;
mod model;
mod reshapes;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    mem::discriminant,
    time::Duration,
};

use cidrd::{AdoptRequest, Cause, Filter};
use fastrand::Rng;

use self::{
    commands::Trial,
    dice::{Dice, OWNERS, POOLS},
    model::{Details, Model},
};
use super::*;

const RETENTION: Retention = Retention { events: 25, age: Duration::MAX, bytes: usize::MAX };

fn held_at(ledger: &Ledger, revision: &Revision) -> BTreeMap<String, Vec<Cidr>> {
    let (mut snapshot, filter, start) = (ledger.snapshot(None), Filter::all_spaces(), OwnerKey::default());
    snapshot.rewind(revision, &filter).unwrap();
    snapshot
        .matching(&filter, &start)
        .map(|allocation| (allocation.owner.clone(), allocation.cidrs().collect()))
        .collect()
}

fn assert_alike(ledger: &Ledger, model: &Model) {
    assert_eq!(held_at(ledger, ledger.log().revision()), model.held);
    model.assert_pools_nest();
    for owner in model.held.keys() {
        let Allocation { blocks, uid, labels, description, expiry, .. } =
            Allocation::clone(&ledger.get_allocation("default", owner).unwrap());
        assert_eq!(Details { uid, labels, description, expiry }, model.details[owner], "{owner}");
        for block in &blocks {
            assert_eq!(
                (block.pool.as_ref(), block.conflict),
                (model.home_of(block.cidr), model.is_conflict(owner, block.cidr))
            );
            assert_eq!((block.subnet, block.gateway), model.network_of(block.cidr));
        }
    }
    for name in POOLS {
        assert_eq!(ledger.get_pool("default", name).ok().map(|pool| pool.usage), model.usage(name), "usage of {name}");
    }
}

/// All that a transaction can change, whether it is a fact or derived.
fn state(ledger: &Ledger) -> impl PartialEq + Debug + use<> {
    let last_held = |number| ledger.released_owners.last_held("default", &format!("owner-{number}")).cloned();
    (
        Vec::from_iter(ledger.spaces.iter().map(|(name, space)| (name.clone(), space.state()))),
        (ledger.log().revision().clone(), ledger.log().bytes(), Vec::from_iter(ledger.log().events().cloned())),
        Vec::from_iter((0..OWNERS).map(last_held)),
        (ledger.next_cooldown_end, ledger.writes.len()),
    )
}

/// Runs a random transaction. One that is undone must leave no trace, and any other must be stored as one.
fn transact(trial: &mut Trial, ledger: &mut Ledger) {
    let mode = trial.dice.pick(&[Mode::Single, Mode::Single, Mode::Single, Mode::Atomic, Mode::Atomic, Mode::DryRun]);
    let commands = if mode == Mode::Single { 1 } else { trial.dice.random.u8(1..9) };
    // Few long lists would get to their end unless refused commands were left out of some.
    let (skips_refused, fails_at_end) =
        (trial.dice.random.bool(), mode == Mode::Atomic && trial.dice.random.u8(..4) == 0);
    let (before, model, writes) = (state(ledger), trial.model.clone(), ledger.writes.len());
    let outcome = ledger.transaction(mode, |ledger| {
        for _ in 0..commands {
            if let Err(refusal) = trial.run_command(ledger) {
                trial.refusals.insert(discriminant(&refusal));
                if mode == Mode::Single || !skips_refused {
                    return Err(());
                }
            }
        }
        if fails_at_end {
            let mut elsewhere = AdoptRequest::new("owner-0", [trial.dice.any_block(0..1)]).space("new");
            elsewhere.ttl = trial.dice.ttl();
            ledger.adopt(&trial.call, &elsewhere).unwrap();
            return Err(());
        }
        Ok(())
    });
    let has_many_events = trial.model.revision > model.revision + 2;
    if outcome.is_err() || mode == Mode::DryRun {
        assert_eq!(state(ledger), before);
        trial.model = model;
        trial.saw("a long transaction undone", has_many_events);
    } else {
        assert!(ledger.writes.len() <= writes + 1);
        trial.saw("a long transaction kept", has_many_events);
    }
}

fn expire(trial: &mut Trial, ledger: &mut Ledger) {
    let (now, most, before) = (trial.call.now, trial.dice.pick(&[1, 100]), ledger.log().revision().clone());
    let expected = trial.model.expire(now, most);
    assert!(
        expected.is_empty() || ledger.next_expiry().is_some_and(|next| next <= now),
        "an idle server would sleep on"
    );
    ledger.expire(now, most);
    let events = ledger.log().after(&before).unwrap();
    let released = events.map(|it| (it.kind, it.cause, it.allocation.as_ref().unwrap().subject().owner.clone()));
    let expected = expected.into_iter().map(|owner| (EventKind::Released, Some(Cause::Expired), owner));
    assert_eq!(Vec::from_iter(released), Vec::from_iter(expected));
    trial.saw("an expiry", *ledger.log().revision() != before);
    trial.saw("an expiry held back by a pause", trial.model.due(now).iter().any(|it| trial.model.is_paused(it)));
}

#[test]
fn the_ledger_agrees_with_a_naive_model_through_restarts() {
    // Only here, since the simulation builds the ledger without a store.
    use crate::store::{LedgerStore, MemoryStore};

    let (mut trial, mut changes) = (Trial::new(), BTreeSet::new());
    for seed in 0..std::env::var("CIDRD_MODEL_SEEDS").map_or(60, |seeds| seeds.parse().unwrap()) {
        println!("seed {seed}");
        (trial.dice, trial.model) = (Dice { random: Rng::with_seed(seed), at_top: seed % 2 == 0 }, Model::default());
        let (store, mut past) = (MemoryStore::default(), BTreeMap::from([(0, BTreeMap::new())]));
        let (mut storage, mut ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
        for second in 0..150 {
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
            ledger.end_cooldowns(now);
            ledger.trim(&RETENTION, now);
            trial.model.advance(now, RETENTION.events);
            trial.call.now = now;
            for step in [expire, transact] {
                step(&mut trial, &mut ledger);
                assert_eq!(trial.model.revision, ledger.log().revision().number());
                past.insert(trial.model.revision, trial.model.held.clone());
            }
            changes.extend(ledger.log().events().next_back().map(|event| event.kind));

            storage.commit(ledger.take_writes()).unwrap();
            if trial.dice.random.u8(..25) == 0 {
                // What was kept in step edit by edit is what a start works out at once.
                let spaces = |ledger: &Ledger| Vec::from_iter(ledger.spaces.values().map(Space::state));
                let kept_in_step = spaces(&ledger);
                (storage, ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
                assert_eq!(kept_in_step, spaces(&ledger));
            }
            assert_alike(&ledger, &trial.model);
            let (&oldest, held) = past.range(ledger.log().floor().number()..).next().unwrap();
            assert_eq!(held_at(&ledger, &ledger.log().revision().with_number(oldest)), *held);
        }
    }
    assert_eq!(changes.len(), cidrd::EventKind::ALL.len());
    assert!(trial.refusals.len() >= 18, "the commands met only {} kinds of refusal", trial.refusals.len());
    println!("{:#?}", trial.cases);
    assert!(trial.cases.values().all(|&count| count >= 10), "a case is too rare");
}
