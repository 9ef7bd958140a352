//! Reads a generation's facts at start, and checks that none is missing.

use std::{collections::VecDeque, sync::Arc};

use cidrd::{Event, Revision};

use super::{
    Store, StoreError,
    allocation_log::AllocationLog,
    damaged, decode,
    history::{History, View, record::Floor, split_events},
    keys::{self, Generation},
    record::{self, Head},
};
use crate::ledger::{Ledger, Loader, Retention, event_weight};

pub struct Loaded {
    pub ledger: Ledger,
    pub head: Head,
    pub allocations: AllocationLog,
    pub history: History,
}

/// `epoch` is any revision of the store's epoch.
pub fn load(store: &dyn Store, generation: Generation, epoch: &Revision) -> Result<Loaded, StoreError> {
    let mut allocations = AllocationLog::new(generation);
    let (mut loader, mut head, mut floor) = (Loader::default(), Head::default(), Floor::default());
    let (mut pools, mut tail, mut found) = (Vec::new(), Vec::new(), Head::default());
    let mut visit = |key: &[u8], value: &[u8]| {
        match generation.tag_of(key) {
            Some(keys::HEAD) => head = decode(value)?,
            Some(keys::FLOOR) => floor = decode(value)?,
            Some(keys::POOL) => {
                let pool = decode::<record::Pool>(value)?.restore(epoch).map_err(damaged)?;
                found.count(&pool.revision);
                loader.add_pool(pool);
            }
            Some(keys::COMPACTION) => allocations.resume(decode(value)?),
            Some(keys::ALLOCATION) => allocations.load(key, value, epoch, &mut loader)?,
            Some(keys::CURSOR) => loader.add_cursor(&decode::<record::Cursor>(value)?.restore().map_err(damaged)?),
            Some(keys::COOLING) => loader.add_cooling(decode::<record::Cooling>(value)?.restore().map_err(damaged)?),
            Some(keys::POOL_HISTORY) => pools.push(decode(value)?),
            Some(keys::EVENT) => tail.extend_from_slice(value),
            _ => return Err(damaged(format!("it has the unknown key {}", key.escape_ascii()))),
        }
        Ok(())
    };
    generation.loaded().into_iter().try_for_each(|range| store.scan(range, &mut visit))?;
    let (archived, mut last) = (floor.revision, floor.revision);
    let mut history = History::new(store, generation, epoch.clone(), floor, pools)?;
    for encoded in split_events(&tail)? {
        let event = history.view().decode(encoded)?;
        // A page stays until the last of its events is archived.
        if event.revision.number() > archived {
            last = check_next(last, &event)?;
            history.push(event, encoded.to_vec());
        }
    }
    if last != head.revision {
        return Err(damaged("its history has a gap"));
    }
    history.publish();
    let ledger = loader.finish(epoch.with_number(last), latest_events(history.view(), last)?, |held| {
        found.count(&held.revision);
        allocations.note_live(held);
    });
    if found.revision_sum != head.revision_sum {
        return Err(damaged("pools or allocations are missing or outdated"));
    }
    Ok(Loaded { ledger, head, allocations, history })
}

/// As many as the log in memory holds.
fn latest_events(view: &View, last: u64) -> Result<Vec<Arc<Event>>, StoreError> {
    let Retention { events: most, bytes: most_bytes, .. } = Retention::IN_MEMORY;
    let (mut events, mut bytes) = (VecDeque::new(), 0);
    let mut position = last.saturating_sub(most as u64).max(view.trimmed_revision());
    while position < last {
        let (batch, _) = view.events_after(position, "")?;
        if batch.is_empty() {
            return Err(damaged("its history has a gap"));
        }
        for event in batch {
            (position, bytes) = (check_next(position, &event)?, bytes + event_weight(&event));
            events.push_back(event);
        }
        while let Some(oldest) = events.pop_front_if(|_| bytes > most_bytes) {
            bytes -= event_weight(&oldest);
        }
    }
    Ok(events.into())
}

fn check_next(revision: u64, event: &Event) -> Result<u64, StoreError> {
    revision
        .checked_add(1)
        .filter(|&next| next == event.revision.number())
        .ok_or_else(|| damaged("its history has a gap"))
}
