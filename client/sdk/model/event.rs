//! Changes, as Watch and history report them.

use std::{sync::Arc, time::SystemTime};

use crate::{Allocation, Pool, Revision, model::text::word_enum};

word_enum! {
    /// What happened.
    #[non_exhaustive]
    EventKind {
        PoolCreated = "pool-created",
        PoolUpdated = "pool-updated",
        PoolDeleted = "pool-deleted",
        Allocated = "allocated",
        Adopted = "adopted",
        Released = "released",
    }
}

word_enum! {
    /// Why an allocation changed, where the [`EventKind`] does not say it all.
    #[non_exhaustive]
    Cause {
        /// It was released because its `ttl` ran out.
        Expired = "expired",
        /// Its labels, description or expiry were updated. The kind is [`EventKind::Adopted`].
        Updated = "updated",
        /// It was released by its old owner, or adopted by its new one. The two events come in that order.
        Transferred = "transferred",
        /// A change to the pools put a block in another pool, or in none. The kind is [`EventKind::Adopted`], and the
        /// allocation keeps its revision.
        Moved = "moved",
        /// It was released because its blocks became the ranges of a new pool.
        MadePool = "made-pool",
    }
}

/// One change.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Its place in history.
    pub revision: Revision,
    /// When it was made, by the server's clock.
    pub time: SystemTime,
    /// Who made the call.
    pub caller: String,
    /// What happened.
    pub kind: EventKind,
    /// Set if it happened to an allocation.
    pub allocation: Option<Change<Allocation>>,
    /// Set if it happened to a pool.
    pub pool: Option<Change<Pool>>,
    /// `None` if the kind says it all.
    pub cause: Option<Cause>,
    /// In a transfer: the owner that the blocks went to, or came from.
    pub other_owner: Option<String>,
}

impl Event {
    #[doc(hidden)]
    pub fn new(revision: Revision, time: SystemTime, caller: String, kind: EventKind) -> Self {
        Self { revision, time, caller, kind, allocation: None, pool: None, cause: None, other_owner: None }
    }
}

/// A thing before and after a change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change<T> {
    /// It did not exist before.
    Created(Arc<T>),
    /// It was replaced.
    Updated {
        /// What it was.
        before: Arc<T>,
        /// What it is.
        after: Arc<T>,
    },
    /// It no longer exists.
    Removed(Arc<T>),
}

impl<T> Change<T> {
    #[doc(hidden)]
    pub fn replacing(before: Option<Arc<T>>, after: Arc<T>) -> Self {
        match before {
            Some(before) => Self::Updated { before, after },
            None => Self::Created(after),
        }
    }

    /// What there was before.
    pub fn before(&self) -> Option<&Arc<T>> {
        match self {
            Self::Created(_) => None,
            Self::Updated { before, .. } | Self::Removed(before) => Some(before),
        }
    }

    /// What there is after.
    pub fn after(&self) -> Option<&Arc<T>> {
        match self {
            Self::Created(after) | Self::Updated { after, .. } => Some(after),
            Self::Removed(_) => None,
        }
    }

    /// What there is after or, if nothing, what was removed.
    pub fn subject(&self) -> &Arc<T> {
        match self {
            Self::Created(subject) | Self::Updated { after: subject, .. } | Self::Removed(subject) => subject,
        }
    }

    /// What an update replaced.
    pub fn replaced(&self) -> Option<&Arc<T>> {
        self.before().filter(|_| self.after().is_some())
    }

    /// Before, then after, as far as they exist.
    pub fn sides(&self) -> impl Iterator<Item = &T> {
        self.before().into_iter().chain(self.after()).map(AsRef::as_ref)
    }
}

/// Past changes.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct History {
    /// Oldest first.
    pub events: Vec<Event>,
    /// What the filter asked for is complete from this time on, but for `gaps`.
    pub oldest_time: Option<SystemTime>,
    /// Each from a backup up to its import. What changed then is not known.
    pub gaps: Vec<std::ops::Range<SystemTime>>,
    /// The revision that it was read at.
    pub revision: Revision,
}
