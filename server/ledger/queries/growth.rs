//! How fast pools fill, from their events, and when they will be full at that rate.
//!
//! Growth is net: a pool whose pods come and go has only young allocations, and still does not grow.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
    time::{Duration, SystemTime},
};

use cidrd::{Allocation, Cause, Change, Cidr, Count, Event, EventKind, Family, Forecast, Outlook, Pool, Usage};

pub const MOST_DAYS: u32 = 90;
/// A whole week, so that every weekday is in it.
const LEAST_DAYS: u32 = 7;
const LEAST_DAYS_OF_GROWTH: usize = 3;
/// A caller that adopts in one pool, or changes its children, more often than this in one minute makes a burst. That is
/// an import of what was there before, unless bursts keep coming.
const MOST_RECORDED_IN_A_MINUTE: usize = 10;
const LEAST_DAYS_OF_BURSTS: usize = 3;
/// A day that changes more than this many times the median is a one-off, unless such days keep coming.
const ONE_OFF_FACTOR: f64 = 10.0;
const MOST_ONE_OFFS: usize = 2;
const FARTHEST_DAYS: f64 = 36_525.0;
const DAY_SECONDS: u64 = 86_400;

/// Whole days since 1970, in UTC.
type Day = u64;
/// A space and a pool in it.
type PoolKey = (String, String);
/// Addresses that a pool gave out, or with a minus got back.
type Step = (PoolKey, Family, f64);

#[derive(Default)]
pub struct Growth {
    pools: HashMap<PoolKey, Record>,
    /// The minute of the latest event.
    minute: u64,
    /// By pool and caller, the events of that minute that may yet turn out to be a burst.
    recorded: HashMap<PoolKey, HashMap<String, Recorded>>,
    pruned_on: Day,
}

#[derive(Default)]
struct Recorded {
    events: usize,
    addresses: BTreeMap<Family, f64>,
}

#[derive(Default)]
struct Record {
    created_on: Day,
    /// In addresses, without the bursts.
    net: BTreeMap<(Family, Day), f64>,
    bursts: BTreeMap<(Family, Day), f64>,
}

/// The time that a forecast may draw on.
#[derive(Clone)]
pub struct Period<'a> {
    pub now: SystemTime,
    pub days: u32,
    /// The pool's history is complete from here on, but for `gaps`.
    pub since: SystemTime,
    pub gaps: &'a [Range<SystemTime>],
}

impl Period<'_> {
    pub const DAYS: std::ops::RangeInclusive<u32> = LEAST_DAYS..=MOST_DAYS;

    /// The whole days that history has. A pool's first day is spent on filling it with what there was before.
    fn days_after(&self, created_on: Day) -> impl Iterator<Item = Day> {
        let today = day(self.now);
        let first = today.saturating_sub(self.days.into()).max(day(self.since).max(created_on) + 1);
        (first..today).filter(|it| !self.gaps.iter().any(|gap| (day(gap.start)..=day(gap.end)).contains(it)))
    }
}

impl Growth {
    /// Takes events in the order of their revisions.
    pub fn note(&mut self, event: &Event) {
        self.advance(event.time);
        if let Some(change) = &event.pool {
            let key = (change.subject().spec.space.clone(), change.subject().spec.name.clone());
            match change {
                Change::Created(_) => {
                    drop(self.pools.insert(key, Record { created_on: day(event.time), ..Record::default() }))
                }
                Change::Removed(_) => drop(self.pools.remove(&key)),
                Change::Updated { .. } => {}
            }
        }
        let mut steps = Vec::from_iter(event.allocation.iter().flat_map(|change| steps_of(change, held_blocks)));
        steps.extend(event.pool.iter().flat_map(|change| steps_of(change, carved_ranges)));
        match (event.kind, event.cause) {
            _ if steps.is_empty() => {}
            (_, Some(Cause::Transferred)) => {}
            (EventKind::Allocated | EventKind::Released, None | Some(Cause::Expired)) => {
                self.add(day(event.time), steps)
            }
            _ => {
                let mut seen = BTreeSet::new();
                for (pool, family, addresses) in steps {
                    let recorded =
                        self.recorded.entry(pool.clone()).or_default().entry(event.caller.clone()).or_default();
                    recorded.events += usize::from(seen.insert(pool));
                    *recorded.addresses.entry(family).or_default() += addresses;
                }
            }
        }
    }

    /// Closes the last minute if `now` is in another.
    pub fn advance(&mut self, now: SystemTime) {
        let minute = seconds(now) / 60;
        if minute != self.minute {
            for (pool, by_caller) in std::mem::take(&mut self.recorded) {
                let record = self.pools.entry(pool).or_default();
                for Recorded { events, addresses } in by_caller.into_values() {
                    let days = if events > MOST_RECORDED_IN_A_MINUTE { &mut record.bursts } else { &mut record.net };
                    for (family, addresses) in addresses {
                        *days.entry((family, self.minute * 60 / DAY_SECONDS)).or_default() += addresses;
                    }
                }
            }
            self.minute = minute;
        }
    }

    /// Forgets the days that no forecast can reach. It goes by the clock, since an event can be dated wrongly.
    pub fn prune(&mut self, now: SystemTime) {
        if std::mem::replace(&mut self.pruned_on, day(now)) != day(now) {
            let oldest = day(now).saturating_sub(MOST_DAYS.into());
            let all = self.pools.values_mut().flat_map(|record| [&mut record.net, &mut record.bursts]);
            all.for_each(|days| days.retain(|&(_, day), _| day >= oldest));
        }
    }

    fn add(&mut self, day: Day, steps: Vec<Step>) {
        for (pool, family, addresses) in steps {
            *self.pools.entry(pool).or_default().net.entry((family, day)).or_default() += addresses;
        }
    }

    /// What was held or carved at the end of each day that history has, and now, in blocks of the default size.
    pub fn past_use(&self, Pool { spec, .. }: &Pool, usage: &Usage, period: &Period) -> Vec<f64> {
        let (key, family, today) = ((spec.space.clone(), spec.name.clone()), usage.family, day(period.now));
        let record = self.pools.get(&key);
        let unsettled = self.recorded.get(&key).into_iter().flat_map(HashMap::values);
        let unsettled: f64 = unsettled.filter_map(|recorded| recorded.addresses.get(&family)).sum();
        let change = |on: Day| {
            let days = record.into_iter().flat_map(|record| [&record.net, &record.bursts]);
            let settled: f64 = days.filter_map(|days| days.get(&(family, on))).sum();
            (settled + if on == today { unsettled } else { 0.0 }) / size(family, usage.prefix_length)
        };
        let after_gaps = period.gaps.iter().map(|gap| day(gap.end)).max().unwrap_or_default();
        let known_from = day(period.since).max(after_gaps).max(record.map_or(0, |record| record.created_on));
        let used = &(&(&usage.total - &usage.excluded) - &usage.draining) - &usage.free;
        let mut levels = vec![(used.to_f64() - usage.cooling as f64).max(0.0)];
        for on in (today.saturating_sub(period.days.into()).max(known_from) + 1..=today).rev() {
            levels.push(levels[levels.len() - 1] - change(on));
        }
        levels.into_iter().rev().map(|level| level.max(0.0)).collect()
    }

    pub fn forecast(&self, Pool { spec, .. }: &Pool, usage: &Usage, period: &Period) -> Forecast {
        let quiet = Record::default();
        let record = self.pools.get(&(spec.space.clone(), spec.name.clone())).unwrap_or(&quiet);
        let block = size(usage.family, usage.prefix_length);
        let [daily, bursts] = [&record.net, &record.bursts].map(|days| {
            let blocks = |day| days.get(&(usage.family, day)).map_or(0.0, |addresses| addresses / block);
            Vec::from_iter(period.days_after(record.created_on).map(blocks))
        });
        let all = Vec::from_iter(daily.iter().zip(&bursts).map(|(net, burst)| net + burst));
        let bursts_recur = bursts.iter().filter(|&&burst| burst != 0.0).count() >= LEAST_DAYS_OF_BURSTS;
        // A pool that grew only by what is left out cannot be said not to grow.
        let rate = rate(if bursts_recur { &all } else { &daily });
        let rate = rate.filter(|&rate| rate > 0.0 || all.iter().sum::<f64>() <= 0.0);
        let outlook = match rate {
            _ if usage.fullness().is_none() => Outlook::Closed,
            _ if usage.free == Count::default() => Outlook::Full,
            None => Outlook::TooLittleHistory,
            Some(rate) if rate > 0.0 => Outlook::Growing,
            Some(_) => Outlook::NotGrowing,
        };
        let days_left = rate.filter(|_| outlook == Outlook::Growing).map(|rate| usage.free.to_f64() / rate);
        let left = days_left.filter(|&days| days <= FARTHEST_DAYS).map(|days| (days * DAY_SECONDS as f64) as u64);
        let mut forecast = Forecast::new(spec, usage, outlook);
        (forecast.days, forecast.blocks_per_day) = (daily.len() as u32, rate);
        forecast.full_time = left.and_then(|seconds| period.now.checked_add(Duration::from_secs(seconds)));
        forecast
    }
}

/// The mean of the days that are no one-offs, or `None` if they are too little to go on.
fn rate(daily: &[f64]) -> Option<f64> {
    let mut sizes = Vec::from_iter(daily.iter().map(|net| net.abs()).filter(|&size| size > 0.0));
    sizes.sort_by(f64::total_cmp);
    let median = sizes.get(sizes.len().saturating_sub(1) / 2).copied().unwrap_or_default();
    let is_large = |net: f64| net.abs() > ONE_OFF_FACTOR * median;
    let are_one_offs = sizes.iter().filter(|&&size| is_large(size)).count() <= MOST_ONE_OFFS;
    let usual = Vec::from_iter(daily.iter().copied().filter(|&net| !(are_one_offs && is_large(net))));
    let rate = usual.iter().sum::<f64>() / usual.len() as f64;
    let is_trend = rate <= 0.0 || usual.iter().filter(|&&net| net > 0.0).count() >= LEAST_DAYS_OF_GROWTH;
    (daily.len() >= LEAST_DAYS as usize && is_trend).then_some(rate)
}

/// A space, a pool in it, and a block that is taken from that pool.
type Taken<'a> = BTreeSet<(&'a str, &'a str, Cidr)>;

fn held_blocks(held: &Allocation) -> Taken<'_> {
    held.blocks.iter().filter_map(|block| Some((&*held.space, block.pool.as_deref()?, block.cidr))).collect()
}

fn carved_ranges(Pool { spec, .. }: &Pool) -> Taken<'_> {
    spec.ranges.iter().filter_map(|&range| Some((&*spec.space, spec.parent.as_deref()?, range))).collect()
}

fn steps_of<T>(change: &Change<T>, taken: fn(&T) -> Taken<'_>) -> Vec<Step> {
    let [before, after] = [change.before(), change.after()].map(|side| side.map(|it| taken(it)).unwrap_or_default());
    let step = |taken @ &(space, pool, cidr): &(&str, &str, Cidr)| {
        let sign = if after.contains(taken) { 1.0 } else { -1.0 };
        ((space.to_owned(), pool.to_owned()), cidr.family(), sign * size(cidr.family(), cidr.prefix_length()))
    };
    before.symmetric_difference(&after).map(step).collect()
}

fn size(family: Family, prefix_length: u8) -> f64 {
    2f64.powi(family.width().saturating_sub(prefix_length).into())
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn day(time: SystemTime) -> Day {
    seconds(time) / DAY_SECONDS
}
