//! Why a pass could not finish its work, and what to do then.

use std::time::Duration;

use cidrd::Reason;

use super::action::CallError;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    /// The server cannot grant for now. `wanted` is the same for all Nodes that wait for the same thing.
    #[error("{message}")]
    NoRoom { wanted: String, message: String },
    /// Nothing can be done until the Node or a pool changes.
    #[error("{0}")]
    NotAvailable(String),
    /// Nothing can be done until a person corrects something.
    #[error("{0}")]
    Refused(String),
    /// The Node has no blocks yet, and those that are recorded for it overlap another owner's.
    #[error("{0}")]
    Conflict(String),
    /// The cloud has no usable answer. It will not say when it has one, so it must be asked again.
    #[error("{0}")]
    Cloud(String),
    #[error("{0}")]
    CallFailed(String),
    /// What was read is out of date. The next pass will see the change.
    #[error("something changed meanwhile")]
    Outdated,
    #[error("{0}")]
    ServerUnavailable(String),
    /// A reply came from another store than the one that was swept.
    #[error("its store was replaced, so the Nodes must be adopted again")]
    EpochChanged,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Stop serving, wait for the server, and start again with a sweep.
    Sweep,
    /// Wait with the Nodes that want the same thing, until there may be room.
    Park { wanted: String },
    /// Try again after a pause, which doubles each time.
    Retry { first_pause: Duration },
}

impl Problem {
    pub fn remedy(&self) -> Remedy {
        match self {
            Self::ServerUnavailable(_) | Self::EpochChanged => Remedy::Sweep,
            Self::NoRoom { wanted, .. } => Remedy::Park { wanted: wanted.clone() },
            Self::NotAvailable(_) | Self::Refused(_) | Self::Conflict(_) => Remedy::Park { wanted: String::new() },
            Self::CallFailed(_) | Self::Outdated => Remedy::Retry { first_pause: Duration::from_millis(10) },
            Self::Cloud(_) => Remedy::Retry { first_pause: Duration::from_millis(250) },
        }
    }

    /// A cloud can give a range to a new instance before the old one's Node is deleted.
    pub fn cloud_overlap(holder: &str) -> Self {
        let holder = if holder.is_empty() { "an owner out of scope" } else { holder };
        Self::Cloud(format!("the cloud's block overlaps one that {holder} holds; waiting for that to be released"))
    }
}

impl From<CallError> for Problem {
    fn from(error: CallError) -> Self {
        match error.reason {
            _ if error.is_unavailable => Self::ServerUnavailable(error.message),
            Some(Reason::RevisionMismatch) => Self::Outdated,
            Some(
                reason @ (Reason::PoolExhausted
                | Reason::PoolDraining
                | Reason::PoolPaused
                | Reason::PoolNotFound
                | Reason::PoolMismatch
                | Reason::NoMatchingPool
                | Reason::BlockTaken
                | Reason::BlockUnavailable),
            ) => {
                let details = ["pool", "family", "prefix_length"].map(|key| error.detail(key)).join(" ");
                Self::NoRoom { wanted: format!("{reason} {details}"), message: error.message }
            }
            _ => Self::CallFailed(error.message),
        }
    }
}
