//! The holders of an address at a past time, kept from one page of a lookup to the next.
//!
//! History is indexed by address and a lookup is listed by owner, so any page needs every allocation that has ended.

use std::{
    collections::{BTreeMap, VecDeque},
    iter,
    ops::Bound,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use cidrd::{Allocation, Cidr, Filter, Revision};

use crate::{
    ledger::{OwnerKey, Snapshot},
    store::{
        StoreError,
        history::{View, start_revision},
    },
};

/// A lookup that is dropped for either reason is worked out again by its next page.
const MOST_KEPT: usize = 4;
const KEPT_FOR: Duration = Duration::from_secs(30);

#[derive(PartialEq)]
pub struct Question {
    pub filter: Filter,
    pub address: Cidr,
    pub time: SystemTime,
    pub revision: Revision,
}

/// Every holder at that time, not yet filtered by the caller's scope.
pub struct PastHolders {
    pub question: Question,
    present: Snapshot,
    ended: BTreeMap<String, Arc<Allocation>>,
}

impl PastHolders {
    /// `present` is not later than `view`.
    pub fn find(view: &View, present: Snapshot, question: Question) -> Result<Self, StoreError> {
        let space = question.filter.space.as_deref().unwrap_or_default();
        let ended = view.holders(space, question.address, question.revision.number(), iter::empty())?;
        Ok(Self { question, present, ended })
    }

    /// By owner.
    pub fn after<'a>(&'a self, start: &'a OwnerKey) -> impl Iterator<Item = Arc<Allocation>> {
        let was_held = |held: &Arc<Allocation>| {
            start_revision(held) <= self.question.revision.number() && !self.ended.contains_key(&held.owner)
        };
        let mut present = self.present.matching(&self.question.filter, start).filter(was_held).peekable();
        let ended = self.ended.range::<String, _>((Bound::Excluded(&start.1), Bound::Unbounded));
        let mut ended = ended.map(|(_, held)| held.clone()).peekable();
        iter::from_fn(move || {
            ended.next_if(|held| present.peek().is_none_or(|next| held.owner < next.owner)).or_else(|| present.next())
        })
    }
}

/// The lookups that have more pages, oldest first.
#[derive(Default)]
pub struct OpenLookups(Mutex<VecDeque<(Instant, PastHolders)>>);

impl OpenLookups {
    pub fn take(&self, question: &Question) -> Option<PastHolders> {
        let mut open = self.lock();
        let at = open.iter().position(|(_, holders)| holders.question == *question)?;
        open.remove(at).map(|(_, holders)| holders)
    }

    pub fn keep(self: &Arc<Self>, holders: PastHolders) {
        let mut open = self.lock();
        if open.len() == MOST_KEPT {
            open.pop_front();
        }
        open.push_back((Instant::now(), holders));
        // A reader may never come back.
        let lookups = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(KEPT_FOR).await;
            lookups.lock().retain(|(since, _)| since.elapsed() < KEPT_FOR);
        });
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(Instant, PastHolders)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
