//! The latest events, in memory: for watches, the later pages of a list, and returning owners.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use cidrd::{Allocation, Change, Event, Labels, Pool, Revision};

use super::{Refusal, is_same_epoch};

/// History is trimmed to whichever of these it reaches first.
#[derive(Debug, Clone)]
pub struct Retention {
    pub events: usize,
    pub age: Duration,
    pub bytes: usize,
}

impl Retention {
    /// However much the store keeps, memory has no more than this.
    pub const IN_MEMORY: Self = Self { events: 100_000, age: Duration::MAX, bytes: 64 << 20 };

    pub(super) fn in_memory(&self) -> Self {
        Self {
            events: self.events.min(Self::IN_MEMORY.events),
            age: self.age,
            bytes: self.bytes.min(Self::IN_MEMORY.bytes),
        }
    }
}

/// The latest events, with consecutive revisions. A clone is a snapshot, and costs next to nothing.
#[derive(Debug, Clone)]
pub struct Log {
    events: imbl::Vector<Arc<Event>>,
    revision: Revision,
    bytes: usize,
}

impl Log {
    pub(super) fn new(revision: Revision, events: Vec<Arc<Event>>) -> Self {
        let bytes = events.iter().map(|event| weight(event)).sum();
        Self { events: events.into_iter().collect(), revision, bytes }
    }

    pub fn revision(&self) -> &Revision {
        &self.revision
    }

    /// Roughly the memory that its events take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The earliest revision that the log can continue from.
    pub fn floor(&self) -> Revision {
        self.revision.with_number(self.revision.number() - self.events.len() as u64)
    }

    pub fn events(&self) -> impl DoubleEndedIterator<Item = &Arc<Event>> {
        self.events.iter()
    }

    /// Every event after `revision`, or a refusal if there would be a gap.
    pub fn after(
        &self,
        revision: &Revision,
    ) -> Result<impl DoubleEndedIterator<Item = &Arc<Event>> + use<'_>, Refusal> {
        self.check_epoch(revision)?;
        let (floor, number) = (self.floor().number(), revision.number());
        if number < floor {
            let why = format!("is older than the recent changes, which start after revision {floor}");
            return Err(Refusal::RevisionUnavailable { revision: number, why });
        }
        Ok(((number - floor) as usize..self.events.len()).map(|at| &self.events[at]))
    }

    /// Whether this store has ever been at a revision.
    pub fn check_epoch(&self, revision: &Revision) -> Result<(), Refusal> {
        if !is_same_epoch(revision, &self.revision) {
            return Err(Refusal::another_epoch(revision));
        }
        if revision.number() > self.revision.number() {
            let why = format!("is ahead of the store, which is at revision {}", self.revision);
            return Err(Refusal::RevisionUnavailable { revision: revision.number(), why });
        }
        Ok(())
    }

    pub(super) fn push(&mut self, event: Arc<Event>) {
        self.revision = event.revision.clone();
        self.bytes += weight(&event);
        self.events.push_back(event);
    }

    /// Drops the events that are past retention, and returns them.
    pub(super) fn trim(&mut self, retention: &Retention, now: SystemTime) -> Vec<Arc<Event>> {
        let mut trimmed = Vec::new();
        while let Some(oldest) = self.events.front()
            && (self.events.len() > retention.events
                || self.bytes > retention.bytes
                || now.duration_since(oldest.time).is_ok_and(|age| age > retention.age))
        {
            self.bytes -= weight(oldest);
            trimmed.extend(self.events.pop_front());
        }
        trimmed
    }
}

const RECORD_BYTES: usize = 512;
const ITEM_BYTES: usize = 64;

/// Roughly the memory that an event keeps alive.
pub fn weight(event: &Event) -> usize {
    let allocations = event.allocation.iter().flat_map(Change::sides).map(allocation_weight);
    let pools = event.pool.iter().flat_map(Change::sides).map(pool_weight);
    event.caller.len() + event.other_owner.as_ref().map_or(0, String::len) + allocations.chain(pools).sum::<usize>()
}

/// Roughly the memory that it takes.
pub fn allocation_weight(allocation: &Allocation) -> usize {
    let pools = allocation.blocks.iter().flat_map(|block| block.pool.iter().chain(&block.former_pool));
    let texts = [&allocation.space, &allocation.owner, &allocation.description].into_iter().chain(&allocation.uid);
    RECORD_BYTES + texts.chain(pools).map(String::len).sum::<usize>() + labels_weight(&allocation.labels)
}

/// Roughly the memory that it takes.
pub fn pool_weight(Pool { spec, .. }: &Pool) -> usize {
    let managed = spec.management.as_ref().map_or(0, |it| it.ranges.len() + it.exclusions.len());
    let items = spec.ranges.len() + spec.draining_ranges.len() + spec.gateways.len() + spec.exclusions.len() + managed;
    let texts = [&spec.space, &spec.name, &spec.description, &spec.selector.to_string()].map(String::len);
    RECORD_BYTES
        + ITEM_BYTES * (items + spec.selector.len())
        + texts.iter().sum::<usize>()
        + labels_weight(&spec.labels)
}

fn labels_weight(labels: &Labels) -> usize {
    labels.iter().map(|(key, value)| ITEM_BYTES + key.len() + value.len()).sum()
}

/// An entry of [`ReleasedOwners`] as it was before an event.
pub struct Displaced((String, String), Option<Arc<Event>>);

/// What each absent owner held last, for as long as the log has its release.
#[derive(Default)]
pub struct ReleasedOwners(HashMap<(String, String), Arc<Event>>);

impl ReleasedOwners {
    pub fn last_held(&self, space: &str, owner: &str) -> Option<&Allocation> {
        let event = self.0.get(&(space.to_owned(), owner.to_owned()))?;
        Some(event.allocation.as_ref()?.subject())
    }

    pub fn note(&mut self, event: &Arc<Event>) -> Option<Displaced> {
        let change = event.allocation.as_ref()?;
        let key = key(change.subject());
        match change {
            Change::Removed(_) => Some(Displaced(key.clone(), self.0.insert(key, event.clone()))),
            Change::Created(_) => self.0.remove(&key).map(|release| Displaced(key, Some(release))),
            Change::Updated { .. } => None,
        }
    }

    pub fn put_back(&mut self, Displaced(key, release): Displaced) {
        match release {
            Some(release) => self.0.insert(key, release),
            None => self.0.remove(&key),
        };
    }

    pub fn forget(&mut self, event: &Arc<Event>) {
        if let Some(Change::Removed(freed)) = &event.allocation
            && self.0.get(&key(freed)).is_some_and(|noted| Arc::ptr_eq(noted, event))
        {
            self.0.remove(&key(freed));
        }
    }
}

fn key(allocation: &Allocation) -> (String, String) {
    (allocation.space.clone(), allocation.owner.clone())
}
