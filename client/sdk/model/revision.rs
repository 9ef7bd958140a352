//! Points in a store's history.

use std::{fmt, sync::Arc};

/// A numbered change within an epoch: the random ID that a store gets when it is created or restored.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Revision {
    epoch: Arc<str>,
    number: u64,
}

impl Revision {
    /// A revision from its parts. With an empty epoch, the server compares the number alone.
    pub fn new(epoch: impl Into<Arc<str>>, number: u64) -> Self {
        Self { epoch: epoch.into(), number }
    }

    /// The store's ID. Revisions of different epochs have nothing to do with each other.
    pub fn epoch(&self) -> &str {
        &self.epoch
    }

    /// Counts up with every change.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Another revision of the same epoch.
    pub fn with_number(&self, number: u64) -> Self {
        Self { epoch: self.epoch.clone(), number }
    }
}

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}
