//! Every past change, in the store and not in memory.
//!
//! A commit appends its events to the **tail**, which costs no key of its own for each. Once the tail is long enough it
//! moves to the **archive**, as one **batch**: each pool's events go into **segments** of their own, so that one pool
//! can be trimmed and another left alone. The archive also indexes each version of an allocation that has ended, by its
//! address, so that finding a past holder takes a few reads however long history is.

mod archive;
mod coverage;
mod holders;
pub mod record;
#[cfg(test)]
mod tests;
mod trim;
mod view;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use cidrd::{Event, Revision};
use prost::Message;
use tokio::sync::watch;

pub use self::{
    archive::start_revision,
    view::{View, split_events},
};
use self::{
    archive::{BATCH_BYTES, BATCH_EVENTS, batches, cost, pool_of},
    record::{Floor, Gap, PoolHistory, Trimmed},
};
use super::{
    Op, Store, StoreError, journal,
    keys::Generation,
    record::{time, unix_nanos},
};
use crate::ledger::Retention;

/// The history in a backup.
#[derive(Default)]
pub struct Imported {
    /// Oldest first, each with its length in front. Decoded, they would take several times the memory.
    pub events: Vec<u8>,
    pub trimmed: Vec<Trimmed>,
    pub since_unix_nanos: u64,
    pub gaps: Vec<Gap>,
}

pub struct History {
    state: View,
    published: watch::Sender<View>,
    /// Of the archive.
    archived: Size,
    /// Each event of the tail as it is stored, and what they all count towards the bound on bytes.
    encoded_tail: Vec<Vec<u8>>,
    tail_bytes: u64,
    /// The time of the archive's oldest event.
    oldest_unix_nanos: Option<u64>,
    next_pool_id: u64,
}

#[derive(Clone, Copy, Default)]
struct Size {
    events: u64,
    bytes: u64,
}

impl History {
    pub fn new(
        store: &dyn Store,
        generation: Generation,
        epoch: Revision,
        floor: Floor,
        pools: Vec<PoolHistory>,
    ) -> Result<Self, StoreError> {
        let next_pool_id = pools.iter().map(|pool| pool.id + 1).max().unwrap_or_default();
        let state = View::new(store.reader(), generation, epoch, floor, pools)?;
        let (archived, encoded_tail, tail_bytes, oldest_unix_nanos) = Default::default();
        let mut history = Self {
            published: watch::Sender::new(state.clone()),
            state,
            archived,
            encoded_tail,
            tail_bytes,
            oldest_unix_nanos,
            next_pool_id,
        };
        history.add_up();
        Ok(history)
    }

    /// Writes a backup's history to a generation that is not live yet. It returns with the floor still to be written.
    pub fn import(
        store: &mut dyn Store,
        generation: Generation,
        revision: &Revision,
        imported: Imported,
    ) -> Result<Self, StoreError> {
        let mut history = Self::new(store, generation, revision.clone(), Floor::default(), Vec::new())?;
        let Imported { events, trimmed, since_unix_nanos: unix_nanos, gaps } = imported;
        for Trimmed { space, pool, reach } in trimmed {
            history.pool_mut(space, pool).set_reach(reach)?;
        }
        let mut pools: Vec<_> = history.state.pools.values().map(|pool| pool.put(generation)).collect();
        for encoded in batches(split_events(&events)?, |encoded| encoded.len()) {
            let decode = |encoded| Ok((history.state.decode(encoded)?, encoded));
            let events = encoded.into_iter().map(decode).collect::<Result<Vec<_>, StoreError>>()?;
            journal::commit_in_parts(store, std::mem::take(&mut pools).into_iter())?;
            journal::commit_in_parts(store, history.archive_batch(&events)?.into_iter())?;
        }
        journal::commit_in_parts(store, pools.into_iter())?;
        let number = revision.number();
        history.state.floor =
            Floor { revision: number, trimmed_revision: Some(number), unix_nanos, gaps, forgotten_revision: 0 }.into();
        history.add_up();
        Ok(history)
    }

    /// Takes the place of another history, for those who read that one too.
    pub fn replace_with(&mut self, mut other: Self) {
        std::mem::swap(&mut self.published, &mut other.published);
        *self = other;
        self.publish();
    }

    pub fn view(&self) -> &View {
        &self.state
    }

    pub fn subscribe(&self) -> watch::Receiver<View> {
        self.published.subscribe()
    }

    pub fn put_floor(&self) -> Op {
        Op::Put(self.state.generation.floor(), self.state.floor.encode_to_vec())
    }

    /// Notes an event that is being committed to the tail, and how it is stored.
    pub fn push(&mut self, event: Arc<Event>, encoded: Vec<u8>) {
        self.tail_bytes += cost(&event, encoded.len());
        self.encoded_tail.push(encoded);
        self.state.tail.push_back(event);
    }

    pub fn publish(&self) {
        self.published.send_replace(self.state.clone());
    }

    /// What publishes it as it is now.
    pub fn publish_later(&self) -> impl FnOnce() + use<> {
        let (published, state) = (self.published.clone(), self.state.clone());
        move || drop(published.send_replace(state))
    }

    /// When [`Self::maintain`] next has work.
    pub fn due(&self, retention: &Retention) -> Option<SystemTime> {
        if self.is_over(retention) || self.is_tail_full() {
            return Some(SystemTime::UNIX_EPOCH);
        }
        let oldest =
            self.oldest_unix_nanos.map(time).into_iter().chain(self.state.tail.front().map(|event| event.time));
        oldest.min()?.checked_add(retention.age.checked_add(Duration::from_nanos(1))?)
    }

    /// Archives the tail and trims the archive, as far as either is needed.
    pub fn maintain(
        &mut self,
        store: &mut dyn Store,
        retention: &Retention,
        now: SystemTime,
    ) -> Result<(), StoreError> {
        if self.due(retention).is_none_or(|due| now < due) {
            return Ok(());
        }
        // The tail is about to be published.
        store.finish_commits()?;
        let oldest_kept = now.checked_sub(retention.age).map_or(0, unix_nanos);
        let has_old_event = self.state.tail.front().is_some_and(|event| unix_nanos(event.time) < oldest_kept);
        let arrived = self.state.tail.len();
        if has_old_event || self.is_over(retention) || self.is_tail_full() {
            self.archive_tail(store)?;
        }
        if self.is_over(retention) || self.oldest_unix_nanos.is_some_and(|oldest| oldest < oldest_kept) {
            // Enough to keep up, and little enough that lowering a bound holds no call up for long.
            let ops = self.trim(retention, now, 2 * arrived + 4 * BATCH_EVENTS)?;
            self.add_up();
            // Before the events go, so that a reader who misses one learns that it was trimmed.
            self.publish();
            journal::commit(store, ops)?;
        }
        Ok(())
    }

    fn archive_tail(&mut self, store: &mut dyn Store) -> Result<(), StoreError> {
        let (generation, encoded) = (self.state.generation, std::mem::take(&mut self.encoded_tail));
        let tail = self.state.tail.clone().into_iter().zip(encoded.iter().map(Vec::as_slice));
        for events in batches(tail, |(_, encoded)| encoded.len()) {
            let (mut ops, first) = (self.archive_batch(&events)?, self.state.floor.revision + 1);
            let last = first + events.len() as u64 - 1;
            Arc::make_mut(&mut self.state.floor).revision = last;
            ops.extend([Op::DeleteRange(generation.events(first)..generation.events(last + 1)), self.put_floor()]);
            journal::commit(store, ops)?;
        }
        (self.state.tail, self.tail_bytes) = Default::default();
        self.add_up();
        self.publish();
        Ok(())
    }

    fn is_tail_full(&self) -> bool {
        self.state.tail.len() >= BATCH_EVENTS || self.tail_bytes >= 2 * BATCH_BYTES as u64
    }

    fn is_over(&self, retention: &Retention) -> bool {
        self.archived.events + self.state.tail.len() as u64 > retention.events as u64
            || self.archived.bytes + self.tail_bytes > retention.bytes as u64
    }

    fn add_up(&mut self) {
        self.state.index_trimmed();
        let pools = || self.state.pools.values().map(|pool| &pool.record);
        self.archived = Size { events: pools().map(|it| it.events).sum(), bytes: pools().map(|it| it.bytes).sum() };
        self.oldest_unix_nanos = pools().filter(|it| it.events > 0).map(|it| it.oldest_unix_nanos).min();
    }

    fn pool_mut(&mut self, space: String, pool: String) -> &mut view::Pool {
        let new = || {
            self.next_pool_id += 1;
            let record = PoolHistory {
                id: self.next_pool_id - 1,
                space: space.clone(),
                pool: pool.clone(),
                ..Default::default()
            };
            Arc::new(view::Pool::new(record))
        };
        Arc::make_mut(self.state.pools.entry((space.clone(), pool.clone())).or_insert_with(new))
    }

    fn pool_mut_for(&mut self, event: &Event) -> &mut view::Pool {
        let (space, pool) = pool_of(event);
        self.pool_mut(space.to_owned(), pool.to_owned())
    }
}
