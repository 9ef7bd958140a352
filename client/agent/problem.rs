//! Why a Node was not dealt with.

use std::time::Duration;

use cidrd::{Cidr, Reason, wire::listed};

use crate::{cluster::ClusterError, events::Warning};

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error(transparent)]
    Server(#[from] cidrd::Error),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error("cannot write {} from pool {pools} to the Node: {error}", listed(blocks))]
    Patch { blocks: Vec<Cidr>, pools: String, error: ClusterError },
    /// Nothing to do until the Node or a pool changes.
    #[error("{0}")]
    NotAvailable(String),
    /// The same, because of something that a person must put right.
    #[error("{0}")]
    Refused(String),
    /// A cloud has no answer for now, and will not say when it has.
    #[error("{0}")]
    Cloud(String),
    /// What was read is out of date, and the next try will see that.
    #[error("something changed meanwhile")]
    Outdated,
}

/// What to do about a problem.
pub enum Remedy {
    /// Wait for the server, and then start over with a sweep.
    Reconnect,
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
            Self::NotAvailable(_) | Self::Refused(_) => Remedy::Park { wanted: String::new() },
            Self::Server(_) | Self::Cluster(_) | Self::Patch { .. } | Self::Outdated => {
                Remedy::Backoff { first: Duration::from_millis(10) }
            }
            Self::Cloud(_) => Remedy::Backoff { first: Duration::from_millis(250) },
        }
    }

    /// The event that the Node gets, if any.
    pub fn warning(&self) -> Option<Warning> {
        match self {
            Self::Outdated => None,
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
