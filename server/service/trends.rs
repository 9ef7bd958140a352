//! The pools' growth, kept up to date from history. Only the first forecast after a start reads all of it.

use std::time::{Duration, SystemTime};

use cidrd::Revision;

use crate::{
    ledger::{Growth, MOST_DAYS},
    store::{StoreError, history::View},
};

/// One call reads no more than this many batches, so that it does not time out.
const BATCHES_A_CALL: usize = 32;

#[derive(Default)]
pub struct Trends {
    pub growth: Growth,
    /// The last change that it has seen.
    read: Option<Revision>,
}

impl Trends {
    /// Reads on towards `wanted`, and tells whether it got there. The store is at `current`.
    pub fn catch_up(
        &mut self,
        view: &View,
        wanted: &Revision,
        current: &Revision,
        now: SystemTime,
    ) -> Result<bool, StoreError> {
        let is_this_store = |read: &Revision| read.epoch() == current.epoch() && read.number() <= current.number();
        let mut position = match self.read.take().filter(is_this_store) {
            Some(read) => read.number(),
            None => {
                self.growth = Growth::default();
                let oldest = now.checked_sub(Duration::from_hours(24) * (MOST_DAYS + 1));
                oldest
                    .filter(|&oldest| oldest > SystemTime::UNIX_EPOCH)
                    .map_or(Ok(0), |oldest| view.revision_at(oldest))?
            }
        };
        for _ in 0..BATCHES_A_CALL {
            if position >= wanted.number() {
                break;
            }
            let (events, end) = view.events_after(position, "")?;
            let events = events.iter().filter(|event| event.revision.number() <= current.number());
            events.for_each(|event| self.growth.note(event));
            position = end.min(current.number());
        }
        self.read = Some(current.with_number(position));
        if position >= current.number() {
            self.growth.advance(now);
        }
        self.growth.prune(now);
        Ok(position >= wanted.number())
    }
}
