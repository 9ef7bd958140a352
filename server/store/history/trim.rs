//! Drops events from the archive: those that are too old, and then the oldest of whichever pool has the most.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use cidrd::Event;

use super::{
    History,
    archive::{BATCH_BYTES, BATCH_EVENTS, cost, ended_blocks},
    record::{PoolHistory, SegmentLink},
    view::{PoolKey, split_events},
};
use crate::{
    ledger::Retention,
    store::{Op, StoreError, damaged, decode, record::unix_nanos},
};

/// Pools come and go. Past this many that have no event left, what they lost is taken to hold for every pool.
const EMPTY_POOLS: usize = 4096;

/// What is left of a pool's oldest segment.
struct Front {
    link: SegmentLink,
    events: VecDeque<(Vec<u8>, Arc<Event>)>,
    is_changed: bool,
}

struct Trim<'a> {
    history: &'a mut History,
    now: SystemTime,
    events_left: usize,
    /// For each pool that lost an event. `None` once it has none left.
    fronts: BTreeMap<PoolKey, Option<Front>>,
    /// How many segments each batch lost, by its time and number.
    deleted: BTreeMap<(u64, u64), usize>,
    ops: Vec<Op>,
}

impl History {
    /// Drops up to `most` events from the state, and returns what drops them from the store.
    pub(super) fn trim(&mut self, retention: &Retention, now: SystemTime, most: usize) -> Result<Vec<Op>, StoreError> {
        // Each bound is undercut by a little, so that the next trim is not due at the very next change.
        let age = retention.age - (retention.age / 64).min(Duration::from_secs(3600));
        let events = (retention.events - (retention.events / 64).min(BATCH_EVENTS)) as u64;
        let bytes = (retention.bytes - (retention.bytes / 64).min(2 * BATCH_BYTES)) as u64;
        let oldest_kept = now.checked_sub(age).map_or(0, unix_nanos);
        let is_over = self.is_over(retention);

        let (fronts, deleted, ops) = Default::default();
        let mut trim = Trim { history: self, now, events_left: most, fronts, deleted, ops };
        trim.drop_while(|_, pool| pool.oldest_unix_nanos < oldest_kept, |pool| u64::MAX - pool.oldest_unix_nanos)?;
        trim.drop_while(|history, _| is_over && history.archived.events > events, |pool| pool.events)?;
        trim.drop_while(|history, _| is_over && history.archived.bytes > bytes, |pool| pool.bytes)?;
        trim.finish(oldest_kept)
    }
}

impl Trim<'_> {
    /// Takes the oldest event of the pool that ranks highest, again and again.
    fn drop_while(
        &mut self,
        goes_on: impl Fn(&History, &PoolHistory) -> bool,
        rank: fn(&PoolHistory) -> u64,
    ) -> Result<(), StoreError> {
        let entry = |key: PoolKey, pool: &PoolHistory| {
            (pool.events > 0).then(|| (rank(pool), Reverse(pool.oldest_unix_nanos), key))
        };
        let candidates = self.history.state.pools.iter().filter(|(_, pool)| goes_on(self.history, &pool.record));
        let mut pools: BinaryHeap<_> = candidates.filter_map(|(key, pool)| entry(key.clone(), &pool.record)).collect();
        while self.events_left > 0
            && let Some((.., key)) = pools.pop()
            && goes_on(self.history, &self.history.state.pools[&key].record)
        {
            self.drop_oldest(&key)?;
            self.events_left -= 1;
            pools.extend(entry(key.clone(), &self.history.state.pools[&key].record));
        }
        Ok(())
    }

    fn drop_oldest(&mut self, key: &PoolKey) -> Result<(), StoreError> {
        let (generation, id) = (self.history.state.generation, self.history.state.pools[key].record.id);
        let front = match self.fronts.remove(key) {
            Some(front) => front,
            None => self.read_front(id, 0)?,
        };
        let missing = || damaged("its history lacks a segment");
        let mut front = front.ok_or_else(missing)?;
        let (encoded, event) = front.events.pop_front().ok_or_else(missing)?;
        let (revision, link, bytes) = (event.revision.number(), front.link, cost(&event, encoded.len()));
        self.ops.extend(
            ended_blocks(&event)
                .map(|(ended, block)| Op::Delete(generation.version(&ended.space, block.cidr, revision))),
        );
        let front = if front.events.is_empty() {
            self.ops.push(Op::Delete(generation.segment(link.batch, id, link.first_revision)));
            self.ops.push(Op::Delete(generation.segment_link(id, link.first_revision)));
            *self.deleted.entry((link.batch_unix_nanos, link.batch)).or_default() += 1;
            self.read_front(id, link.first_revision + 1)?
        } else {
            Some(Front { is_changed: true, ..front })
        };

        let history = &mut *self.history;
        history.archived.events = history.archived.events.saturating_sub(1);
        history.archived.bytes = history.archived.bytes.saturating_sub(bytes);
        let floor = Arc::make_mut(&mut history.state.floor);
        floor.trimmed_revision = floor.trimmed_revision.max(Some(revision));
        let pool = history.pool_mut(key.0.clone(), key.1.clone());
        (pool.record.events, pool.record.bytes) = (pool.record.events - 1, pool.record.bytes.saturating_sub(bytes));
        pool.record.oldest_unix_nanos =
            front.as_ref().and_then(|it| it.events.front()).map_or(0, |(_, next)| unix_nanos(next.time));
        pool.note_trimmed(&event, self.now);
        self.fronts.insert(key.clone(), front);
        Ok(())
    }

    /// A pool's first segment that starts at or after a revision.
    fn read_front(&self, pool_id: u64, revision: u64) -> Result<Option<Front>, StoreError> {
        let (view, generation) = (&self.history.state, self.history.state.generation);
        let links = generation.segment_link(pool_id, revision)..generation.segment_link(pool_id + 1, 0);
        let Some((_, link)) = view.reader.read(links, 1)?.pop() else { return Ok(None) };
        let link: SegmentLink = decode(&link)?;
        let segment = view.read_segment(&link)?;
        let events = split_events(&segment)?.into_iter().map(|encoded| Ok((encoded.to_vec(), view.decode(encoded)?)));
        Ok(Some(Front { link, events: events.collect::<Result<_, StoreError>>()?, is_changed: false }))
    }

    fn finish(self, oldest_kept: u64) -> Result<Vec<Op>, StoreError> {
        let Self { history, fronts, deleted, mut ops, .. } = self;
        let generation = history.state.generation;
        for ((unix_nanos, batch), count) in deleted {
            if history.state.reader.read(generation.batch(batch), count + 1)?.len() <= count {
                ops.push(Op::Delete(generation.batch_time(unix_nanos, batch)));
            }
        }

        let empty = history.state.pools.iter().filter(|(_, pool)| pool.record.events == 0);
        let empty: BTreeSet<_> =
            empty.map(|(key, pool)| (pool.record.reach.unix_nanos, pool.record.id, key.clone())).collect();
        let excess = empty.len().saturating_sub(EMPTY_POOLS);
        for (_, (unix_nanos, id, key)) in
            empty.into_iter().enumerate().take_while(|(at, it)| *at < excess || it.0 < oldest_kept)
        {
            let floor = Arc::make_mut(&mut history.state.floor);
            floor.unix_nanos = floor.unix_nanos.max(unix_nanos);
            let forgotten = history.state.pools.remove(&key).map_or(0, |pool| pool.record.reach.revision);
            floor.forgotten_revision = floor.forgotten_revision.max(forgotten);
            ops.push(Op::Delete(generation.pool_history(id)));
        }

        for (key, front) in fronts {
            ops.extend(history.state.pools.get(&key).map(|pool| pool.put(generation)));
            if let Some(Front { link, events, is_changed: true }) = front {
                let rest = events.into_iter().flat_map(|(encoded, _)| encoded).collect();
                ops.push(Op::Put(generation.segment(link.batch, link.pool_id, link.first_revision), rest));
            }
        }
        ops.push(history.put_floor());
        Ok(ops)
    }
}
