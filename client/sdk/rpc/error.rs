//! What can go wrong with a call.

use std::{collections::HashMap, error::Error as _, time::Duration};

use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::{Endpoint, model::text::word_enum, wire::FieldError};

word_enum! {
    /// The stable cause of an error. The proto file says which call gives which.
    #[non_exhaustive]
    Reason {
        InvalidValue = "INVALID_VALUE",
        LimitExceeded = "LIMIT_EXCEEDED",
        InvalidBackup = "INVALID_BACKUP",
        PoolNotFound = "POOL_NOT_FOUND",
        AllocationNotFound = "ALLOCATION_NOT_FOUND",
        PoolExists = "POOL_EXISTS",
        PoolOverlap = "POOL_OVERLAP",
        OwnerConflict = "OWNER_CONFLICT",
        UidConflict = "UID_CONFLICT",
        BlockTaken = "BLOCK_TAKEN",
        RevisionMismatch = "REVISION_MISMATCH",
        PoolExhausted = "POOL_EXHAUSTED",
        PoolInUse = "POOL_IN_USE",
        PoolHasChildren = "POOL_HAS_CHILDREN",
        RangeInUse = "RANGE_IN_USE",
        PoolDraining = "POOL_DRAINING",
        PoolPaused = "POOL_PAUSED",
        PoolMismatch = "POOL_MISMATCH",
        NoMatchingPool = "NO_MATCHING_POOL",
        BlockUnavailable = "BLOCK_UNAVAILABLE",
        StoreNotEmpty = "STORE_NOT_EMPTY",
        /// List again, and watch from the new list's revision.
        RevisionUnavailable = "REVISION_UNAVAILABLE",
        HistoryUnavailable = "HISTORY_UNAVAILABLE",
        Unauthenticated = "UNAUTHENTICATED",
        PermissionDenied = "PERMISSION_DENIED",
        Overloaded = "OVERLOADED",
        NotServing = "NOT_SERVING",
        /// The server failed, or the connection broke. The call may have been applied.
        OutcomeUnknown = "OUTCOME_UNKNOWN",
        /// From the client: no connection could be made.
        Unreachable = "UNREACHABLE",
        /// From the client: the deadline passed. The call may have been applied.
        TimedOut = "TIMED_OUT",
        /// From the client: an answer that this version does not know.
        Other = "OTHER",
        /// From the client: the server is too old for this call.
        Unimplemented = "UNIMPLEMENTED",
    }
}

/// A failed call.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    reason: Reason,
    message: String,
    metadata: HashMap<String, String>,
}

impl Error {
    /// The cause, to match on.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// A detail that the proto file names for this reason, such as `holder`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// In a transaction: the index of the operation that was refused, from 0.
    pub fn operation(&self) -> Option<usize> {
        self.metadata("operation")?.parse().ok()
    }

    /// Whether the server gave no verdict, so the same call may work later.
    pub fn is_unavailable(&self) -> bool {
        self.was_not_delivered() || matches!(self.reason, Reason::OutcomeUnknown | Reason::TimedOut)
    }

    /// Whether this try certainly never reached the ledger.
    pub(crate) fn was_not_delivered(&self) -> bool {
        matches!(self.reason, Reason::Unreachable | Reason::Overloaded | Reason::NotServing)
    }

    pub(crate) fn new(reason: Reason, message: String) -> Self {
        Self { reason, message, metadata: HashMap::new() }
    }

    pub(crate) fn timed_out(server: &Endpoint, deadline: Duration) -> Self {
        Self::new(Reason::TimedOut, format!("{server} did not answer within {deadline:?}"))
    }

    pub(crate) fn from_status(status: &Status, server: &Endpoint) -> Self {
        if let Some(info) = status.get_details_error_info() {
            let reason = info.reason.parse().unwrap_or(Reason::Other);
            return Self { reason, message: status.message().to_owned(), metadata: info.metadata };
        }
        let causes = || std::iter::successors(status.source(), |&cause| cause.source());
        let cause = causes().last().map_or_else(|| status.message().to_owned(), ToString::to_string);
        if causes().any(|cause| cause.is::<tonic::ConnectError>()) {
            return Self::new(Reason::Unreachable, format!("cannot connect to {server}: {cause}"));
        }
        match status.code() {
            code if status.source().is_some() || matches!(code, Code::Unavailable | Code::Cancelled) => {
                Self::new(Reason::OutcomeUnknown, format!("lost the connection to {server}: {cause}"))
            }
            Code::Unauthenticated => Self::new(Reason::Unauthenticated, cause),
            Code::Unimplemented => {
                Self::new(Reason::Unimplemented, format!("{server} does not know this call; upgrade it"))
            }
            Code::OutOfRange => Self::new(Reason::LimitExceeded, cause),
            code => Self::new(Reason::Other, format!("{server} answered {code:?}: {cause}")),
        }
    }
}

impl From<FieldError> for Error {
    fn from(error: FieldError) -> Self {
        Self::new(Reason::Other, format!("cannot read the server's reply: {error}"))
    }
}
