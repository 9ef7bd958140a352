//! History as of one moment, for reading on any thread while the writer goes on.
//!
//! The archive is not a snapshot: a trim can take events away during a read. So read first, and then ask the latest
//! view how far back history reaches.

use std::{collections::HashMap, sync::Arc, time::SystemTime};

use cidrd::{
    Change, Cidr, Event, Filter, Revision,
    wire::{decode_cidr, strings},
};
use prost::Message;

use super::{
    coverage::Coverage,
    record::{EventTime, Floor, Gap, PoolHistory, Reach, SegmentLink, Trimmed},
};
use crate::{
    ledger::Refusal,
    store::{
        Op, Reader, StoreError, damaged,
        keys::{self, Generation},
        record::{self, time, unix_nanos},
    },
};

/// A space, and a pool in it.
pub type PoolKey = (String, String);

#[derive(Clone)]
pub struct View {
    pub(super) reader: Arc<dyn Reader>,
    pub(super) generation: Generation,
    /// Any revision of the store's epoch.
    epoch: Revision,
    pub(super) floor: Arc<Floor>,
    pub(super) pools: imbl::OrdMap<PoolKey, Arc<Pool>>,
    /// By pool, up to when events about it may have been trimmed from another pool's history.
    trimmed_elsewhere: Arc<HashMap<PoolKey, u64>>,
    pub(super) tail: imbl::Vector<Arc<Event>>,
}

/// A [`PoolHistory`], with the CIDRs of its reach parsed.
#[derive(Clone)]
pub struct Pool {
    pub record: PoolHistory,
    blocks: Coverage,
    ranges: Coverage,
}

impl Pool {
    pub fn new(record: PoolHistory) -> Self {
        Self { record, blocks: Coverage::default(), ranges: Coverage::default() }
    }

    pub fn set_reach(&mut self, reach: Reach) -> Result<(), StoreError> {
        for (coverage, cidrs) in [(&mut self.blocks, &reach.cidrs), (&mut self.ranges, &reach.ranges)] {
            cidrs.iter().try_for_each(|cidr| decode_cidr(cidr).map(|cidr| coverage.add(cidr))).map_err(damaged)?;
        }
        self.record.reach = Reach { cidrs: Vec::new(), ranges: Vec::new(), ..reach };
        Ok(())
    }

    /// An event that a wrong clock dated in the future still happened before `now`.
    pub fn note_trimmed(&mut self, event: &Event, now: SystemTime) {
        event
            .pool
            .iter()
            .flat_map(Change::sides)
            .flat_map(|pool| &pool.spec.ranges)
            .for_each(|&range| self.ranges.add(range));
        let reach = &mut self.record.reach;
        (reach.revision, reach.unix_nanos) =
            (reach.revision.max(event.revision.number()), reach.unix_nanos.max(unix_nanos(event.time.min(now))));
        for block in event.allocation.iter().flat_map(Change::sides).flat_map(|allocation| &allocation.blocks) {
            self.blocks.add(block.cidr);
            let other =
                block.pool.clone().filter(|pool| *pool != self.record.pool && !reach.other_pools.contains(pool));
            reach.other_pools.extend(other);
        }
    }

    fn reach(&self) -> Reach {
        Reach { cidrs: strings(self.blocks.cidrs()), ranges: strings(self.ranges.cidrs()), ..self.record.reach.clone() }
    }

    pub fn put(&self, generation: Generation) -> Op {
        let record = PoolHistory { reach: self.reach(), ..self.record.clone() };
        Op::Put(generation.pool_history(record.id), record.encode_to_vec())
    }
}

/// The events of a segment or a page, each with its length in front.
pub fn split_events(mut bytes: &[u8]) -> Result<Vec<&[u8]>, StoreError> {
    let mut events = Vec::new();
    while !bytes.is_empty() {
        let length = prost::decode_length_delimiter(bytes).map_err(damaged)?;
        let whole = length.saturating_add(prost::length_delimiter_len(length));
        events.push(bytes.split_off(..whole).ok_or_else(|| damaged("an event is cut short"))?);
    }
    Ok(events)
}

impl View {
    pub(super) fn new(
        reader: Arc<dyn Reader>,
        generation: Generation,
        epoch: Revision,
        mut floor: Floor,
        records: Vec<PoolHistory>,
    ) -> Result<Self, StoreError> {
        floor.trimmed_revision.get_or_insert(floor.revision);
        let mut pools = imbl::OrdMap::new();
        for record in records {
            let (key, reach) = ((record.space.clone(), record.pool.clone()), record.reach.clone());
            let mut pool = Pool::new(record);
            pool.set_reach(reach)?;
            pools.insert(key, Arc::new(pool));
        }
        let (trimmed_elsewhere, tail) = Default::default();
        Ok(Self { reader, generation, epoch, floor: floor.into(), pools, trimmed_elsewhere, tail })
    }

    pub fn epoch(&self) -> &str {
        self.epoch.epoch()
    }

    /// No event after this one is missing.
    pub fn trimmed_revision(&self) -> u64 {
        self.floor.trimmed_revision.unwrap_or_default()
    }

    /// Nothing is known of the time before this, in any pool.
    pub fn since_unix_nanos(&self) -> u64 {
        self.floor.unix_nanos
    }

    pub fn gaps(&self) -> &[Gap] {
        &self.floor.gaps
    }

    pub fn trimmed(&self) -> Vec<Trimmed> {
        let pools = self.pools.iter().filter(|(_, pool)| pool.record.reach.revision > 0);
        pools
            .map(|((space, name), pool)| Trimmed { space: space.clone(), pool: name.clone(), reach: pool.reach() })
            .collect()
    }

    /// History has every event about a pool from this time on.
    pub fn complete_since(&self, space: &str, pool: &str) -> SystemTime {
        let key = (space.to_owned(), pool.to_owned());
        let own = self.pools.get(&key).map(|pool| pool.record.reach.unix_nanos);
        time(own.into_iter().chain(self.trimmed_elsewhere.get(&key).copied()).fold(self.floor.unix_nanos, u64::max))
    }

    pub(super) fn index_trimmed(&mut self) {
        let mut index = HashMap::<PoolKey, u64>::new();
        for PoolHistory { space, reach, .. } in self.pools.values().map(|pool| &pool.record) {
            for other in &reach.other_pools {
                let latest = index.entry((space.clone(), other.clone())).or_default();
                *latest = reach.unix_nanos.max(*latest);
            }
        }
        self.trimmed_elsewhere = index.into();
    }

    /// Every event that passes a filter is there from this time on, and after this revision.
    pub fn reach(&self, filter: &Filter) -> (SystemTime, u64) {
        self.reach_of(filter, |pool, address| pool.blocks.overlaps(address) || pool.ranges.overlaps(address))
    }

    fn reach_of(&self, filter: &Filter, lost: fn(&Pool, Cidr) -> bool) -> (SystemTime, u64) {
        let is_relevant = |pool: &&Pool| {
            let PoolHistory { pool: name, reach, .. } = &pool.record;
            filter.pool.as_ref().is_none_or(|wanted| wanted == name || reach.other_pools.contains(wanted))
                && filter.address.is_none_or(|address| lost(pool, address))
        };
        let reaches = self.pools_in(filter.space.as_deref()).filter(is_relevant).map(|pool| &pool.record.reach);
        let (nanos, revision) = reaches
            .fold((self.floor.unix_nanos, self.floor.forgotten_revision), |(nanos, revision), reach| {
                (nanos.max(reach.unix_nanos), revision.max(reach.revision))
            });
        (time(nanos), revision)
    }

    /// Whether history can tell who held what passes a filter at a time.
    pub fn check_time(&self, filter: &Filter, at: SystemTime) -> Result<(), Refusal> {
        let (oldest, _) = self.reach_of(filter, |pool, address| pool.blocks.overlaps(address));
        let gap = self
            .gaps()
            .iter()
            .map(|gap| time(gap.start_unix_nanos)..time(gap.end_unix_nanos))
            .find(|gap| gap.contains(&at));
        match gap {
            _ if at < oldest => Err(Refusal::HistoryUnavailable { time: at, oldest }),
            Some(gap) => Err(Refusal::HistoryGap { time: at, backup: gap.start, restore: gap.end }),
            None => Ok(()),
        }
    }

    pub(super) fn pools_in(&self, space: Option<&str>) -> impl Iterator<Item = &Pool> {
        let from = self.pools.range((space.unwrap_or_default().to_owned(), String::new())..);
        from.take_while(move |((found, _), _)| space.is_none_or(|space| space == found)).map(|(_, pool)| &**pool)
    }

    /// The revision that was current at a time. Where events were trimmed, it may be a later one that differs only by those.
    pub fn revision_at(&self, at: SystemTime) -> Result<u64, StoreError> {
        // A scan and not a binary search, since the clock may have been set back.
        if let Some(event) = self.tail.iter().rfind(|event| event.time <= at) {
            return Ok(event.revision.number());
        }
        let (nanos, archived) = (unix_nanos(at), self.floor.revision);
        let found = self.reader.read(self.generation.batch_times(nanos).0, 1)?.pop();
        let batch = found.map_or(0, |(key, _)| !keys::last_number(&key));
        let mut events = self.times_in(batch)?;
        // Trimmed events may follow the last that is left of that time. So take all that precede the next that is left.
        let last =
            events.iter().filter(|event| event.unix_nanos <= nanos).map(|event| event.revision).max().unwrap_or(0);
        events.retain(|event| event.revision > last);
        if events.is_empty()
            && let Some(next) = self.batch_after(batch)?
        {
            events = self.times_in(next)?;
        }
        Ok(events.iter().map(|event| event.revision - 1).fold(archived, u64::min))
    }

    fn times_in(&self, batch: u64) -> Result<Vec<EventTime>, StoreError> {
        let mut events = Vec::new();
        for (_, segment) in self.reader.read(self.generation.batch(batch), usize::MAX)? {
            for encoded in split_events(&segment)? {
                events.push(EventTime::decode_length_delimited(encoded).map_err(damaged)?);
            }
        }
        Ok(events)
    }

    /// The first batch that ends after a revision, and still has an event.
    fn batch_after(&self, revision: u64) -> Result<Option<u64>, StoreError> {
        if revision >= self.floor.revision {
            return Ok(None);
        }
        let later = self.generation.batch(revision + 1).start..self.generation.batch(self.floor.revision).end;
        Ok(self.reader.read(later, 1)?.pop().map(|(key, _)| keys::first_number(&key)))
    }

    /// The next events after a revision, in order, and the revision up to which that is all of them. Events that do not
    /// have the text `hint` may be left out, which saves decoding them.
    pub fn events_after(&self, revision: u64, hint: &str) -> Result<(Vec<Arc<Event>>, u64), StoreError> {
        let archived = self.floor.revision;
        let Some(batch) = self.batch_after(revision)? else {
            let skipped = usize::try_from(revision.saturating_sub(archived)).unwrap_or(usize::MAX);
            let events: Vec<_> = self.tail.iter().skip(skipped).take(1024).cloned().collect();
            let last = events.last().map_or(revision.max(archived), |last| last.revision.number());
            return Ok((events, last));
        };
        let has_hint =
            |encoded: &&[u8]| hint.is_empty() || encoded.windows(hint.len()).any(|part| part == hint.as_bytes());
        let mut events = Vec::new();
        for (_, segment) in self.reader.read(self.generation.batch(batch), usize::MAX)? {
            for encoded in split_events(&segment)?.into_iter().filter(has_hint) {
                events.extend(Some(self.decode(encoded)?).filter(|event| event.revision.number() > revision));
            }
        }
        events.sort_by_key(|event| event.revision.number());
        Ok((events, batch))
    }

    /// Empty if it was trimmed away.
    pub(super) fn read_segment(&self, link: &SegmentLink) -> Result<Vec<u8>, StoreError> {
        let key = |first| self.generation.segment(link.batch, link.pool_id, first);
        Ok(self.reader.read(key(link.first_revision)..key(link.first_revision + 1), 1)?.pop().unwrap_or_default().1)
    }

    pub(in crate::store) fn decode(&self, encoded: &[u8]) -> Result<Arc<Event>, StoreError> {
        Ok(record::Event::decode_length_delimited(encoded)
            .map_err(damaged)?
            .restore(&self.epoch)
            .map_err(damaged)?
            .into())
    }
}
