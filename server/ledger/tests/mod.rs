//! Seeded random commands, run on the ledger and on a naive model, and through a store and back.

mod model;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::discriminant,
    ops::Range,
    time::Duration,
};

use cidrd::{
    AdoptRequest, AllocateRequest, BlockRequest, CreatePoolRequest, Family, Filter, PoolField, PoolKind, PoolSpec,
    ReleaseRequest, Span, Strategy, UpdatePoolRequest,
};
use fastrand::Rng;

use self::model::Model;
use super::*;
use crate::store::{LedgerStore, MemoryStore};

const RETENTION: Retention = Retention { events: 25, age: Duration::MAX, bytes: usize::MAX };
const POOLS: [&str; 4] = ["p", "q", "r", "s"];

/// Makes commands within 64 addresses of each family, at the bottom or the very top of it.
struct Dice {
    random: Rng,
    at_top: bool,
}

impl Dice {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn sometimes<T>(&mut self, one_in: u8, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.random.u8(..one_in) == 0).then(|| make(self))
    }

    fn length(&mut self, family: Family, host_bits: Range<u8>) -> u8 {
        family.width() - self.random.u8(host_bits)
    }

    fn block(&mut self, family: Family, host_bits: Range<u8>) -> Cidr {
        let base = if self.at_top { family.host_mask(0) - 63 } else { 0 };
        Cidr::from_bits(family, base + self.random.u128(..64), self.length(family, host_bits))
    }

    fn any_block(&mut self, host_bits: Range<u8>) -> Cidr {
        let family = self.pick(Family::ALL);
        self.block(family, host_bits)
    }

    fn families(&mut self) -> Vec<Family> {
        use Family::{Ipv4, Ipv6};
        self.pick(&[vec![Ipv4], vec![Ipv6], vec![Ipv4, Ipv6], vec![Ipv6, Ipv4]])
    }

    fn owner(&mut self) -> String {
        format!("owner-{}", self.random.u8(..10))
    }

    fn pool(&mut self) -> PoolSpec {
        let ranges: Vec<_> = (0..self.random.u8(1..4)).map(|_| self.any_block(2..6)).collect();
        let mut spec = PoolSpec::new(self.pick(&POOLS), ranges);
        spec.kind = self.sometimes(5, |_| PoolKind::Addresses).unwrap_or_default();
        for &family in Family::ALL.iter().filter(|_| spec.kind == PoolKind::Blocks).collect::<Vec<_>>() {
            spec.set_prefix_length(family, self.length(family, 0..3));
        }
        let (family, gateway) = (self.pick(Family::ALL), spec.ranges[0].last_address());
        let ends = [self.block(family, 0..1).address(), self.block(family, 0..1).address()];
        spec.exclusions.extend(self.sometimes(4, |_| Span::new(ends[0].min(ends[1]), ends[0].max(ends[1])).unwrap()));
        spec.exclusions.extend(self.sometimes(3, |dice| Span::from(dice.any_block(0..2))));
        spec.gateways.extend(self.sometimes(2, |_| gateway).filter(|_| spec.kind == PoolKind::Addresses));
        spec.draining_ranges.extend(self.sometimes(6, |_| spec.ranges[0]));
        (spec.draining, spec.paused) = (self.random.u8(..12) == 0, self.random.u8(..12) == 0);
        spec.strategy = self.pick(Strategy::ALL);
        spec.cooldown = Duration::from_secs(self.pick(&[0, 0, 5, 30]));
        (spec.auto_select, spec.priority) = (self.random.u8(..4) > 0, self.random.i32(0..2));
        spec.selector = self.pick(&["", "", "rack=a", "rack,!spot"]).parse().unwrap();
        spec.parent = self.sometimes(3, |dice| dice.pick(&POOLS).to_owned());
        spec
    }

    fn request(&mut self) -> AllocateRequest {
        let mut request = AllocateRequest::new(self.owner());
        request.pool = self.sometimes(2, |dice| dice.pick(&POOLS).to_owned());
        request.match_labels.insert("rack", self.pick(&["a", "b"]));
        request.avoid.extend(self.sometimes(4, |dice| dice.any_block(0..4)));
        for family in self.sometimes(2, Self::families).unwrap_or_default() {
            let (exact, length) = (self.block(family, 0..3), self.length(family, 0..4));
            request.blocks.push(self.pick(&[
                BlockRequest::of(family),
                BlockRequest::sized(family, length),
                BlockRequest::exact(exact),
            ]));
        }
        request
    }
}

/// Runs one random command on both, and checks that they answer alike. Returns the refusal, if any.
fn step(dice: &mut Dice, ledger: &mut Ledger, model: &mut Model, call: &Call) -> Option<Refusal> {
    match dice.random.u8(..20) {
        0..3 => {
            let mut request = CreatePoolRequest::from(dice.pool());
            if let Some(parent) =
                request.spec.parent.as_ref().and_then(|parent| model.pools.get(parent)).filter(|_| dice.random.bool())
            {
                let family = parent.ranges[0].family();
                (request.spec.ranges, request.spec.gateways, request.spec.draining_ranges) = Default::default();
                request.carve = vec![(family, dice.length(family, 2..4))];
            }
            let carved = request
                .carve
                .first()
                .map(|&(family, length)| model.next_block(request.spec.parent.as_ref().unwrap(), family, length, &[]));
            let saved = ledger.create_pool(call, request).map(|saved| saved.pool.spec);
            if let (Ok(spec), Some(carved)) = (&saved, carved) {
                assert_eq!(Some(spec.ranges[0]), carved);
                model.cursors.insert((spec.parent.clone().unwrap(), spec.ranges[0].family()), spec.ranges[0]);
            }
            saved.map(|spec| model.set_pool(&spec.name.clone(), Some(spec))).err()
        }
        3..5 => {
            let fields: Vec<_> = PoolField::ALL.iter().copied().filter(|_| dice.random.u8(..4) == 0).collect();
            let mut request = UpdatePoolRequest::new(dice.pool(), fields);
            request.allow_stranded_blocks = dice.random.bool();
            ledger
                .update_pool(call, request)
                .map(|saved| model.set_pool(&saved.pool.spec.name.clone(), Some(saved.pool.spec)))
                .err()
        }
        5 => {
            let name = dice.pick(&POOLS);
            let outcome = ledger.delete_pool(call, "default", name, None);
            assert_eq!(outcome.is_ok(), model.can_delete(name));
            outcome.map(|()| model.set_pool(name, None)).err()
        }
        6..14 => {
            let request = dice.request();
            let held = model.held.get(&request.owner).cloned();
            let outcome =
                ledger.allocate(call, &request, &|_| true).map(|allocation| Vec::from_iter(allocation.cidrs()));
            match held {
                Some(held) => assert!(outcome == Ok(held) || matches!(outcome, Err(Refusal::OwnerConflict { .. }))),
                None => {
                    assert_eq!(outcome.clone().ok(), model.allocate(&request, call.now), "{request:?} gave {outcome:?}")
                }
            }
            outcome.err()
        }
        14 => {
            let blocks: Vec<_> = dice.families().into_iter().map(|family| dice.block(family, 0..4)).collect();
            let request = AdoptRequest::new(dice.owner(), blocks);
            ledger.adopt(call, &request).unwrap();
            model.set_blocks(&request.owner, Some(request.blocks), call.now);
            None
        }
        _ => {
            let owner = dice.owner();
            assert_eq!(
                ledger.release(call, &ReleaseRequest::new(&owner)).is_released(),
                model.held.contains_key(&owner)
            );
            model.set_blocks(&owner, None, call.now);
            None
        }
    }
}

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
        for block in &ledger.get_allocation("default", owner).unwrap().blocks {
            assert_eq!(
                (block.pool.as_ref(), block.conflict),
                (model.home_of(block.cidr), model.is_conflict(owner, block.cidr))
            );
        }
    }
    for name in POOLS {
        assert_eq!(ledger.get_pool("default", name).ok().map(|pool| pool.usage), model.usage(name), "usage of {name}");
    }
}

#[test]
fn the_ledger_agrees_with_a_naive_model_through_restarts() {
    let (mut refusals, mut changes) = (std::collections::HashSet::new(), BTreeSet::new());
    for seed in 0..60 {
        println!("seed {seed}");
        let mut dice = Dice { random: Rng::with_seed(seed), at_top: seed % 2 == 0 };
        let store = MemoryStore::default();
        let (mut storage, mut ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
        let (mut model, mut past) = (Model::default(), BTreeMap::new());
        for second in 0..250 {
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
            ledger.end_cooldowns(now);
            ledger.trim(&RETENTION, now);
            model.advance(now, RETENTION.events);

            let (call, is_dry_run) = (Call { now, caller: String::new() }, dice.random.u8(..8) == 0);
            let mut changed = model.clone();
            changed.revision = ledger.log().revision().number();
            let mode = if is_dry_run { Mode::DryRun } else { Mode::Single };
            let outcome =
                ledger.transaction(mode, |ledger| step(&mut dice, ledger, &mut changed, &call).map_or(Ok(()), Err));
            refusals.extend(outcome.err().as_ref().map(discriminant));
            model = if is_dry_run { model } else { changed };
            model.revision = ledger.log().revision().number();
            changes.extend(ledger.log().events().next_back().map(|event| event.kind));

            storage.commit(ledger.take_writes()).unwrap();
            if dice.random.u8(..25) == 0 {
                (storage, ledger) = LedgerStore::open(Box::new(store.clone())).unwrap();
            }
            assert_alike(&ledger, &model);
            past.insert(model.revision, model.held.clone());
            let floor = ledger.log().floor();
            assert_eq!(held_at(&ledger, &floor), past.get(&floor.number()).cloned().unwrap_or_default());
        }
    }
    assert_eq!(changes.len(), cidrd::EventKind::ALL.len());
    assert!(refusals.len() >= 15, "the commands met only {} kinds of refusal", refusals.len());
}
