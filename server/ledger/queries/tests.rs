//! The questions, asked of seeded random plans and checked address by address; and forecasts of made-up histories.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    sync::Arc,
    time::{Duration, SystemTime},
};

use cidrd::{
    AddressState, AdoptRequest, Allocation, AllocationQuery, Block, Cause, Change, Cidr, Event, EventKind, Family,
    Filter, Forecast, FreeBlock, FreeQuery, Order, Outlook, Pool, PoolField, PoolKind, PoolSpec, ReleaseRequest,
    Revision, UpdatePoolRequest, Usage,
};
use fastrand::Rng;

use super::{CellState, Growth, Period, Place, PoolQuery, TreeQuery};
use crate::ledger::{Call, Facts, Ledger, OwnerKey};

/// A plan within the 64 addresses at the bottom or the very top of each family.
struct Plan {
    random: Rng,
    at_top: bool,
    ledger: Ledger,
}

impl Plan {
    fn new(seed: u64) -> Self {
        let mut plan = Self {
            random: Rng::with_seed(seed),
            at_top: seed.is_multiple_of(2),
            ledger: Ledger::new(Facts::default()),
        };
        (0..60).for_each(|_| plan.change());
        plan
    }

    fn whole(&self, family: Family) -> Cidr {
        Cidr::from_bits(family, if self.at_top { family.host_mask(0) } else { 0 }, family.width() - 6)
    }

    fn block(&mut self, family: Family, host_bits: std::ops::Range<u8>) -> Cidr {
        let start = self.whole(family).first_bits() + self.random.u128(..64);
        Cidr::from_bits(family, start, family.width() - self.random.u8(host_bits))
    }

    fn any_block(&mut self, host_bits: std::ops::Range<u8>) -> Cidr {
        let family = Family::ALL[self.random.usize(..2)];
        self.block(family, host_bits)
    }

    fn pool_name(&mut self) -> String {
        format!("pool-{}", self.random.u8(..8))
    }

    /// Many are refused, which is as good as any other outcome here.
    fn change(&mut self) {
        let call = Call { now: SystemTime::UNIX_EPOCH, caller: String::new() };
        let owner = format!("owner-{}", self.random.u8(..16));
        let mut spec = PoolSpec::new(self.pool_name(), (0..self.random.u8(1..3)).map(|_| self.any_block(2..6)));
        spec.parent = self.ledger.pools_around("default", spec.ranges[0]).first().map(|&name| name.to_owned());
        if self.random.u8(..3) == 0 {
            spec.kind = PoolKind::Addresses;
            spec.gateways.extend(self.random.bool().then(|| addresses(spec.ranges[0]).nth(1).unwrap().address()));
        } else {
            Family::ALL.iter().for_each(|&family| spec.set_prefix_length(family, family.width() - 1));
        }
        spec.exclusions.push(self.block(spec.ranges[0].family(), 0..3).into());
        spec.cooldown = Duration::from_secs(self.random.u64(..2));
        spec.draining = self.random.u8(..8) == 0;
        let blocks = [self.block(Family::Ipv4, 0..3), self.block(Family::Ipv6, 0..2)];
        let blocks = [&blocks[..], &blocks[..1], &blocks[1..]][self.random.usize(..3)].to_vec();
        match self.random.u8(..10) {
            0..4 => drop(self.ledger.create_pool(&call, spec.into())),
            4 => drop(
                self.ledger.update_pool(&call, UpdatePoolRequest::new(spec, [PoolField::Ranges, PoolField::Draining])),
            ),
            5..8 => drop(self.ledger.adopt(&call, &AdoptRequest::new(owner, blocks))),
            _ => drop(self.ledger.release(&call, &ReleaseRequest::new(owner))),
        }
    }

    /// From the facts alone. `None` if it is held.
    fn state_of(&self, address: Cidr) -> Option<(AddressState, Option<String>)> {
        let facts = self.ledger.backup();
        if facts.allocations().any(|held| held.cidrs().any(|block| block.contains(address))) {
            return None;
        }
        let specs = facts.pools.iter().map(|pool| &pool.spec);
        let around = Vec::from_iter(specs.filter(|spec| spec.ranges.iter().any(|range| range.contains(address))));
        let Some(home) = around.iter().find(|spec| around.iter().all(|it| it.parent.as_ref() != Some(&spec.name)))
        else {
            return Some((AddressState::OutsidePools, None));
        };
        let is_slice = |spec: &PoolSpec| {
            around.iter().any(|it| it.kind == PoolKind::Addresses && spec.parent.as_ref() == Some(&it.name))
        };
        let subnet = around.iter().find(|spec| spec.kind == PoolKind::Addresses && !is_slice(spec));
        let states = [
            (AddressState::Gateway, subnet.is_some_and(|it| it.gateways.contains(&address.address()))),
            (
                AddressState::Reserved,
                subnet.is_some_and(|it| it.reserved_addresses().any(|it| it == address.address())),
            ),
            (AddressState::Excluded, around.iter().flat_map(|it| &it.exclusions).any(|span| span.overlaps(address))),
            (AddressState::Cooling, facts.cooling().any(|block| block.cidr.contains(address))),
            (AddressState::Draining, home.draining),
            (AddressState::Free, true),
        ];
        states.into_iter().find(|(_, holds)| *holds).map(|(state, _)| (state, Some(home.name.clone())))
    }

    fn free(&self, query: &FreeQuery, page_size: usize) -> Vec<FreeBlock> {
        let page = |start| self.ledger.free_blocks(query, |_| true, start, page_size).unwrap();
        iter::successors(Some(page(None)), |last| Some(page(Some(last.end?)))).flat_map(|page| page.blocks).collect()
    }
}

fn addresses(block: Cidr) -> impl Iterator<Item = Cidr> {
    (block.first_bits()..=block.last_bits()).map(move |bits| Cidr::from_bits(block.family(), bits, 128))
}

#[test]
fn each_address_is_what_the_facts_make_it_and_free_space_is_all_the_free_ones() {
    let mut seen = BTreeSet::new();
    for (seed, &family) in (0..60).flat_map(|seed| iter::repeat(seed).zip(Family::ALL)) {
        let mut plan = Plan::new(seed);
        let whole = plan.whole(family);
        let states = BTreeMap::from_iter(addresses(whole).map(|address| (address, plan.state_of(address))));
        for (&address, expected) in &states {
            let found = plan.ledger.unheld("default", address).map(|it| (it.state, it.pool));
            assert_eq!(found, *expected, "seed {seed}: {address}");
        }
        let block = plan.block(family, 1..4);
        if let Some(found) = plan.ledger.unheld("default", block) {
            let is_free = |address| states[&address].as_ref().is_some_and(|it| it.0 == AddressState::Free);
            assert!(found.state != AddressState::Free || addresses(block).all(is_free), "seed {seed}: {block}");
            seen.insert(found.state);
        }
        seen.extend(states.values().flatten().map(|it| it.0));

        let mut query = FreeQuery::new("default").within(if seed % 3 == 0 { whole } else { plan.block(family, 3..6) });
        query.pool =
            Some(plan.pool_name()).filter(|name| seed % 5 < 2 && plan.ledger.get_pool("default", name).is_ok());
        let expected = addresses(query.within.unwrap()).filter_map(|address| match states[&address].clone()? {
            (AddressState::Free | AddressState::OutsidePools, pool) if query.pool.is_none() || query.pool == pool => {
                Some((address, pool))
            }
            _ => None,
        });
        let expected = Vec::from_iter(expected);
        let largest = plan.free(&query, 100);
        assert_eq!(plan.free(&query, 1), largest, "seed {seed}");
        let singles = plan.free(&query.clone().prefix_length(family.width()), 3);
        for blocks in [&largest, &singles] {
            let found = blocks.iter().flat_map(|block| addresses(block.cidr).map(|it| (it, block.pool.clone())));
            assert_eq!(Vec::from_iter(found), expected, "seed {seed}");
        }
        for [low, high] in largest.array_windows() {
            let both = Cidr::from_bits(family, low.cidr.first_bits(), low.cidr.prefix_length() - 1);
            let are_halves = low.cidr.prefix_length() == high.cidr.prefix_length() && both.contains(high.cidr);
            let is_one_range = plan.ledger.pools_around("default", both).first().copied() == low.pool.as_deref();
            assert!(!(are_halves && low.pool == high.pool && is_one_range), "seed {seed}: {both} came in halves");
        }
    }
    assert_eq!(seen.len(), AddressState::ALL.len() - 1, "only the service withholds: {seen:?}");
}

#[test]
fn a_search_that_runs_out_of_steps_goes_on_where_it_stopped() {
    let plan = Plan::new(1);
    let everything = FreeQuery::new("default").within("::/0".parse().unwrap());
    assert!(plan.ledger.free_blocks(&everything, |_| true, None, 1000).unwrap().end.is_some());
    let (inside, rest): (Vec<_>, Vec<_>) =
        plan.free(&everything, 1000).into_iter().partition(|block| plan.whole(Family::Ipv6).contains(block.cidr));
    assert_eq!(inside, plan.free(&everything.within(plan.whole(Family::Ipv6)), 1000));
    assert_eq!(Vec::from_iter(rest.iter().map(|block| block.cidr.prefix_length())), Vec::from_iter((1..=122).rev()));
}

#[test]
fn every_page_of_a_list_shows_the_first_revision_while_the_plan_changes() {
    let mut lengths = [0; 3];
    for seed in 0..300 {
        let mut plan = Plan::new(seed);
        let mut filter = Filter::default();
        filter.address = plan.random.bool().then(|| plan.any_block(0..7));
        filter.pool = (plan.random.u8(..3) == 0).then(|| plan.pool_name());
        let query = AllocationQuery::from(filter.clone()).order(Order::Address);
        let (facts, revision) = (plan.ledger.backup(), plan.ledger.log().revision().clone());
        let held = Vec::from_iter(facts.allocations().filter(|held| query.matches(held)));
        let mut by_address =
            Vec::from_iter(held.iter().filter_map(|it| Some((query.first_block(it)?, it.owner.clone()))));
        by_address.sort();

        let (mut found, mut start) = (Vec::new(), None);
        loop {
            let mut stretch = plan.ledger.stretch(&filter, start, usize::MAX);
            let end = stretch.end.map(|block| Place { block, owner: None });
            let page = stretch.at(&revision, &query).unwrap().take(2).map(|(block, it)| (block, it.owner.clone()));
            let page = Vec::from_iter(page);
            start = page.get(1).cloned().map(|(block, owner)| Place { block, owner: Some(owner) }).or(end);
            found.extend(page);
            plan.change();
            if start.is_none() {
                break;
            }
        }
        assert_eq!(found, by_address, "seed {seed}");

        let (mut owners, mut start) = (Vec::new(), OwnerKey::default());
        loop {
            let mut snapshot = plan.ledger.snapshot_for(&filter);
            snapshot.rewind(&revision, &filter).unwrap();
            let Some(next) = snapshot.matching(&filter, &start).next().map(|it| it.owner.clone()) else { break };
            owners.push(next.clone());
            start = ("default".into(), next);
            plan.change();
        }
        assert_eq!(owners, Vec::from_iter(held.iter().map(|it| it.owner.clone())), "seed {seed}");

        let query = PoolQuery { filter, parent: (seed % 4 == 0).then(|| plan.pool_name()) };
        let is_child = |pool: &Pool| query.parent.is_none() || pool.spec.parent == query.parent;
        let expected = facts.pools.iter().filter(|pool| query.filter.matches_pool(pool) && is_child(pool));
        let (mut specs, mut start) = (Vec::new(), Some(OwnerKey::default()));
        while let Some(after) = start {
            let page = plan.ledger.pools_at(&query, |_| true, &revision, &after, 1).unwrap();
            specs.extend(page.pools.into_iter().map(|pool| pool.spec));
            start = page.end;
            plan.change();
        }
        assert_eq!(specs, Vec::from_iter(expected.map(|pool| pool.spec.clone())), "seed {seed}");
        lengths = [lengths[0] + found.len(), lengths[1] + owners.len(), lengths[2] + specs.len()];
    }
    assert!(lengths.iter().all(|&length| length > 200), "the lists were too short to tell: {lengths:?}");
}

#[test]
fn a_search_that_overflows_in_one_space_is_not_tried_in_the_next() {
    let (mut ledger, call) =
        (Ledger::new(Facts::default()), Call { now: SystemTime::UNIX_EPOCH, caller: String::new() });
    for (space, count) in [("a", 2), ("b", 4), ("c", 1)] {
        for host in 0..count {
            let request = AdoptRequest::new(format!("o{host}"), [Cidr::from_bits(Family::Ipv4, 256 + host, 32)]);
            ledger.adopt(&call, &request.space(space)).unwrap();
        }
    }
    let mut filter = Filter::all_spaces();
    filter.address = "0.0.1.0/24".parse().ok();
    let snapshot = ledger.snapshot_for(&filter);
    assert_eq!(snapshot.narrowed_spaces(), ["a"]);
    assert_eq!(snapshot.matching(&filter, &OwnerKey::default()).count(), 7);
}

#[test]
fn the_count_of_cooling_blocks_follows_the_pools() {
    let mut counted = 0;
    for seed in 0..100 {
        let mut plan = Plan::new(seed);
        for _ in 0..60 {
            plan.change();
            let facts = plan.ledger.backup();
            for name in facts.pools.iter().map(|pool| &*pool.spec.name) {
                let is_own = |cidr| plan.ledger.pools_around("default", cidr).first() == Some(&name);
                let expected = facts.cooling().filter(|block| is_own(block.cidr)).count() as u64;
                let usage = plan.ledger.get_pool("default", name).unwrap().usage;
                assert_eq!(usage.iter().map(|usage| usage.cooling).sum::<u64>(), expected, "seed {seed}: {name}");
                counted += expected;
            }
        }
    }
    assert!(counted > 500, "too few blocks cooled down to tell: {counted}");
}

#[test]
fn a_map_shows_each_address_as_the_facts_make_it() {
    let mut seen = Vec::new();
    for seed in 0..100 {
        let plan = Plan::new(seed);
        let facts = plan.ledger.backup();
        for (spec, &range) in facts.pools.iter().flat_map(|it| iter::repeat(&it.spec).zip(&it.spec.ranges)) {
            let has = |spec: &PoolSpec, address| spec.ranges.iter().any(|range| range.contains(address));
            let holders = |address| facts.allocations().filter(move |it| it.cidrs().any(|it| it.contains(address)));
            let expected = |address| match plan.state_of(address).map(|it| it.0) {
                _ if !has(spec, address) => CellState::Outside,
                _ if facts
                    .pools
                    .iter()
                    .any(|it| it.spec.parent == Some(spec.name.clone()) && has(&it.spec, address)) =>
                {
                    CellState::Child
                }
                None if holders(address).count() > 1 => CellState::Conflict,
                None => CellState::Held,
                _ if facts.cooling().any(|block| block.cidr.contains(address)) => CellState::Cooling,
                Some(AddressState::Free) => CellState::Free,
                _ if spec.draining => CellState::Draining,
                _ => CellState::Excluded,
            };
            let map = |window| plan.ledger.map("default", &spec.name, window).unwrap();
            for cell in map(plan.whole(range.family())) {
                let states = Vec::from_iter(addresses(cell.cidr).map(expected));
                if cell.state == CellState::PartlyHeld {
                    assert_eq!(states.iter().filter(|&&it| it == CellState::Free).count(), 1, "seed {seed}: {cell:?}");
                } else {
                    assert!(states.contains(&cell.state), "seed {seed}: {cell:?} is {states:?}");
                }
                seen.extend((!seen.contains(&cell.state)).then_some(cell.state));
                for inner in has(spec, cell.cidr).then(|| map(cell.cidr)).into_iter().flatten() {
                    assert_eq!(inner.state, expected(inner.cidr), "seed {seed}: {inner:?}");
                }
            }
        }
    }
    assert_eq!(seen.len(), 9, "{seen:?}");
}

#[test]
fn pages_and_collapsed_rows_of_the_tree_lead_to_each_visible_pool_once() {
    for (seed, most) in (0..100).flat_map(|seed| iter::repeat(seed).zip([1, 3, 50])) {
        let (ledger, is_bounded) = (Plan::new(seed).ledger, seed % 3 == 0);
        let is_visible = |name: &str| !is_bounded || name < "pool-5";
        let (mut found, mut pages) = (Vec::new(), vec![(None::<String>, None)]);
        while let Some((pool, after)) = pages.pop() {
            let query = TreeQuery { space: "default", pool: pool.as_deref(), after, most, is_bounded };
            let tree = ledger.tree(&query, is_visible).unwrap();
            assert!(tree.rows.len() <= most + usize::from(pool.is_some()), "seed {seed}");
            let mut path = Vec::new();
            for (at, row) in tree.rows.iter().enumerate() {
                let PoolSpec { name, parent, .. } = &row.pool.spec;
                path.truncate(row.depth as usize);
                assert!(path.is_empty() || path.last().copied() == parent.as_ref(), "seed {seed}: {name}");
                path.push(name);
                found.extend((at > 0 || pool.is_none()).then(|| name.clone()));
                pages.extend(row.is_collapsed.then(|| (Some(name.clone()), None)));
            }
            pages.extend(tree.end.map(|end| (pool, Some(end))));
        }
        found.sort();
        let facts = ledger.backup();
        let all = facts.pools.iter().map(|pool| pool.spec.name.clone());
        assert_eq!(found, Vec::from_iter(all.filter(|name| is_visible(name))), "seed {seed}");
    }
}

const TODAY: u32 = 1000;

fn noon(day: u32) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_hours(24) * day + Duration::from_hours(12)
}

/// The history of a pool of /24s, of which 100 are free today.
#[derive(Default)]
struct Story(Vec<Event>);

impl Story {
    /// On each of these days ago, `count` events in one minute.
    fn with(
        mut self,
        days_ago: impl IntoIterator<Item = u32>,
        count: usize,
        kind: EventKind,
        cause: Option<Cause>,
    ) -> Self {
        for ago in days_ago {
            let mut event = Event::new(Revision::default(), noon(TODAY - ago), String::new(), kind);
            let mut held = Allocation::new("default".into(), String::new(), event.time);
            held.blocks = vec![Block::from("10.0.0.0/24".parse::<Cidr>().unwrap())];
            held.blocks[0].pool = Some("pods".into());
            let mut spec = PoolSpec::new("child", ["10.1.0.0/22".parse().unwrap()]);
            spec.parent = Some("pods".into());
            match kind {
                EventKind::PoolCreated => {
                    event.pool = Some(Change::Created(Pool::new(spec, Revision::default()).into()))
                }
                EventKind::Released => event.allocation = Some(Change::Removed(held.into())),
                _ => event.allocation = Some(Change::Created(held.into())),
            }
            event.cause = cause;
            self.0.extend(iter::repeat_n(event, count));
        }
        self
    }

    fn granted(self, days_ago: impl IntoIterator<Item = u32>, count: usize) -> Self {
        self.with(days_ago, count, EventKind::Allocated, None)
    }

    /// Moves the events so far to another pool.
    fn elsewhere(mut self) -> Self {
        for event in &mut self.0 {
            let mut held = Allocation::clone(event.allocation.as_ref().unwrap().subject());
            held.blocks[0].pool = Some("other".into());
            event.allocation = Some(Change::Created(held.into()));
        }
        self
    }

    fn created(mut self, ago: u32) -> Self {
        let mut event = Event::new(Revision::default(), noon(TODAY - ago), String::new(), EventKind::PoolCreated);
        event.pool = Some(Change::Created(Arc::new(Pool::new(PoolSpec::new("pods", []), Revision::default()))));
        self.0.insert(0, event);
        self
    }

    fn forecast(mut self, period: &Period) -> Forecast {
        let mut growth = Growth::default();
        self.0.sort_by_key(|event| event.time);
        self.0.iter().for_each(|event| growth.note(event));
        growth.advance(period.now);
        growth.prune(period.now);
        let mut usage = Usage::empty(Family::Ipv4, 24);
        (usage.total, usage.free) = (1000.into(), 100.into());
        growth.forecast(&Pool::new(PoolSpec::new("pods", []), Revision::default()), &usage, period)
    }
}

#[test]
fn growth_is_what_keeps_happening() {
    use EventKind::{Adopted, PoolCreated, Released};
    let period = Period { now: noon(TODAY), days: 20, since: SystemTime::UNIX_EPOCH, gaps: &[] };
    let (new, steady) = (Story::default, || Story::default().granted(0..40, 2));
    for (case, story, expected) in [
        ("steady", steady(), Some(2.0)),
        ("quiet", new(), Some(0.0)),
        ("churn", new().granted(0..40, 50).with(0..40, 50, Released, Some(Cause::Expired)), Some(0.0)),
        ("shrinking", new().with(0..40, 1, Released, None), Some(-1.0)),
        ("hosts that are recorded as they come", new().with(0..40, 10, Adopted, None), Some(10.0)),
        ("children", new().with([3, 6, 9, 12, 15], 1, PoolCreated, None), Some(1.0)),
        ("an import over two days", steady().with(3..5, 11, Adopted, None), Some(2.0)),
        ("an imported plan", new().with(3..5, 11, PoolCreated, None), None),
        ("bursts on three days", new().with(3..6, 20, Adopted, None), Some(3.0)),
        ("daily bursts", new().with(0..40, 12, Adopted, None).with(0..40, 2, Released, None), Some(10.0)),
        ("an import into a shrinking pool", new().with([5], 50, Adopted, None).with(0..40, 2, Released, None), None),
        ("a migration into a shrinking pool", new().granted([5], 300).with(0..40, 2, Released, None), None),
        (
            "carves beside imports elsewhere",
            new().with(0..40, 50, Adopted, None).elsewhere().with(0..40, 1, PoolCreated, None),
            Some(4.0),
        ),
        ("an import that was undone", steady().with([9], 500, Adopted, None).with([8], 500, Released, None), Some(2.0)),
        ("a migration", steady().granted([5], 300), Some(2.0)),
        ("large steps that keep coming", steady().granted([1, 8, 15], 100), Some(17.0)),
        ("transfers", new().with(0..40, 1, Adopted, Some(Cause::Transferred)), Some(0.0)),
        ("a new pool's first fill", new().created(11).granted([11], 9).granted(0..11, 1), Some(1.0)),
        ("two grants", new().granted([4, 9], 1), None),
        ("six whole days", new().created(7).granted(0..7, 1), None),
    ] {
        assert_eq!(story.forecast(&period).blocks_per_day, expected, "{case}");
    }
    let forecast = steady().forecast(&period);
    assert_eq!((forecast.outlook, forecast.days, forecast.full_time), (Outlook::Growing, 20, Some(noon(TODAY + 50))));
}

#[test]
fn days_that_history_lacks_are_not_taken_for_quiet_ones() {
    let gaps = [noon(TODAY - 12)..noon(TODAY - 8)];
    let period = Period { now: noon(TODAY), days: 90, since: noon(TODAY - 21), gaps: &gaps };
    let forecast =
        Story::default().granted((0..8).chain(13..21), 2).with([8], 9, EventKind::Adopted, None).forecast(&period);
    assert_eq!((forecast.days, forecast.blocks_per_day), (15, Some(2.0)));
}
