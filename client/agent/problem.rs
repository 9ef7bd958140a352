//! Why a Node was not dealt with.

use std::time::Duration;

use cidrd::{Cidr, Reason, wire::listed};

use crate::{events::Warning, kube::cluster::ApiError, sources::instance::InstanceId};

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error(transparent)]
    Server(#[from] cidrd::Error),
    #[error(transparent)]
    Cluster(#[from] ApiError),
    #[error("cannot write {} from pool {pools} to the Node: {error}", listed(blocks))]
    Patch { blocks: Vec<Cidr>, pools: String, error: ApiError },
    /// Nothing to do until the Node or a pool changes.
    #[error("{0}")]
    NotAvailable(String),
    /// The same, because of something that a person must put right.
    #[error("{0}")]
    Refused(String),
    /// A cloud has no answer for now, and will not say when it has.
    #[error("{0}")]
    Cloud(String),
    /// The blocks that are recorded for a Node that waits overlap another owner's.
    #[error("{0}")]
    Conflict(String),
    #[error("the cloud must be asked first")]
    NeedsLookup(InstanceId),
    /// A reply came from another store than the one that was swept.
    #[error("its store was replaced, so the Nodes must be adopted again")]
    EpochChanged,
    /// What was read is out of date, and the next try will see that.
    #[error("something changed meanwhile")]
    Outdated,
}

/// What to do about a problem.
pub enum Remedy {
    /// Wait for the server, and then start over with a sweep.
    Reconnect,
    LookUp(InstanceId),
    /// Wait with the Nodes that want the same thing, until there may be room.
    Park {
        wanted: String,
    },
    Backoff {
        first: Duration,
    },
}

impl Problem {
    pub fn remedy(&self) -> Remedy {
        match self {
            Self::Server(error) if error.is_unavailable() => Remedy::Reconnect,
            Self::Server(error) if is_shortage(error) => {
                let details = ["pool", "family", "prefix_length"].map(|key| error.metadata(key).unwrap_or_default());
                Remedy::Park { wanted: format!("{} {}", error.reason(), details.join(" ")) }
            }
            Self::EpochChanged => Remedy::Reconnect,
            Self::NeedsLookup(id) => Remedy::LookUp(id.clone()),
            Self::NotAvailable(_) | Self::Refused(_) | Self::Conflict(_) => Remedy::Park { wanted: String::new() },
            Self::Server(_) | Self::Cluster(_) | Self::Patch { .. } | Self::Outdated => {
                Remedy::Backoff { first: Duration::from_millis(10) }
            }
            Self::Cloud(_) => Remedy::Backoff { first: Duration::from_millis(250) },
        }
    }

    /// The event that the Node gets, if any.
    pub fn warning(&self) -> Option<Warning> {
        match self {
            Self::Outdated | Self::EpochChanged | Self::NeedsLookup(_) => None,
            Self::Conflict(_) => Some(Warning::Conflict),
            Self::Server(error) if error.is_unavailable() || error.reason() == Reason::RevisionMismatch => None,
            Self::Server(error) if is_shortage(error) => Some(Warning::NotAvailable),
            Self::NotAvailable(_) | Self::Cloud(_) => Some(Warning::NotAvailable),
            Self::Server(_) | Self::Cluster(_) | Self::Patch { .. } | Self::Refused(_) => {
                Some(Warning::AssignmentFailed)
            }
        }
    }
}

fn is_shortage(error: &cidrd::Error) -> bool {
    matches!(
        error.reason(),
        Reason::PoolExhausted
            | Reason::PoolDraining
            | Reason::PoolPaused
            | Reason::PoolNotFound
            | Reason::PoolMismatch
            | Reason::NoMatchingPool
            | Reason::BlockTaken
            | Reason::BlockUnavailable
    )
}
