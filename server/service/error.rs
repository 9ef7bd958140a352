//! Why a call failed: a canonical code, a stable reason, and a message for people.

use std::{fmt::Display, time::Duration};

use cidrd::{
    Reason,
    wire::{FieldError, listed, string},
};
use http::StatusCode;
use tonic::Code;

use crate::{
    access::{Denied, Unauthenticated},
    backup::BackupError,
    engine::Unavailable,
    ledger::Refusal,
    store::StoreError,
};

#[derive(Debug, Clone)]
pub struct Error {
    pub code: Code,
    /// A [`Reason`], or one that only a newer leader knows. `None` if the call never became a request.
    pub reason: Option<String>,
    pub message: String,
    pub metadata: Vec<(String, String)>,
}

impl Error {
    /// Of the `ErrorInfo` that carries the reason.
    pub const DOMAIN: &str = "cidrd.io";

    pub fn new(code: Code, reason: Reason, message: impl ToString, metadata: Vec<(&str, String)>) -> Self {
        let metadata = metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        Self { reason: Some(reason.to_string()), metadata, ..Self::without_reason(code, message) }
    }

    pub fn without_reason(code: Code, message: impl ToString) -> Self {
        Self { code, reason: None, message: message.to_string(), metadata: Vec::new() }
    }

    pub fn unknown_method() -> Self {
        Self::without_reason(Code::Unimplemented, "this cidrd has no such method")
    }

    pub fn incomplete() -> Self {
        Self::without_reason(Code::DeadlineExceeded, "the request did not arrive whole")
    }

    pub fn unread(patience: Duration) -> Self {
        Self::without_reason(Code::DeadlineExceeded, format!("the reply was not read for {patience:?}; call again"))
    }

    pub fn malformed(problem: impl Display) -> Self {
        Refusal::invalid("request", problem).into()
    }

    pub fn too_large(limit: usize, unit: &str) -> Self {
        let message = format!("request: the message is over the limit of {limit} {unit}");
        let metadata = vec![("field", "request".to_owned()), ("limit", limit.to_string())];
        Self::new(Code::InvalidArgument, Reason::LimitExceeded, message, metadata)
    }

    /// Says which operation of a transaction was refused.
    pub fn in_operation(mut self, index: usize) -> Self {
        self.message = format!("operation {index}: {}", self.message);
        self.metadata.push(("operation".into(), index.to_string()));
        self
    }

    pub fn is(&self, reason: Reason) -> bool {
        self.reason.as_deref() == Some(reason.as_str())
    }

    /// As the Connect protocol has them: the code's name, and its HTTP status.
    pub fn for_http(&self) -> (&'static str, StatusCode) {
        match self.code {
            Code::InvalidArgument => ("invalid_argument", StatusCode::BAD_REQUEST),
            Code::FailedPrecondition => ("failed_precondition", StatusCode::BAD_REQUEST),
            Code::OutOfRange => ("out_of_range", StatusCode::BAD_REQUEST),
            Code::Unauthenticated => ("unauthenticated", StatusCode::UNAUTHORIZED),
            Code::PermissionDenied => ("permission_denied", StatusCode::FORBIDDEN),
            Code::NotFound => ("not_found", StatusCode::NOT_FOUND),
            Code::AlreadyExists => ("already_exists", StatusCode::CONFLICT),
            Code::Aborted => ("aborted", StatusCode::CONFLICT),
            Code::ResourceExhausted => ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS),
            Code::Unimplemented => ("unimplemented", StatusCode::NOT_IMPLEMENTED),
            Code::Unavailable => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
            Code::DeadlineExceeded => ("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT),
            _ => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
        }
    }

    pub fn not_serving(why: &str) -> Self {
        Self::new(Code::Unavailable, Reason::NotServing, format!("{why}; retry"), vec![])
    }
}

impl From<FieldError> for Error {
    fn from(error: FieldError) -> Self {
        Refusal::from(error).into()
    }
}

/// From a read of history. A failed write ends the writer, and never reaches a caller this way.
impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::not_serving(&format!("cannot read history: {error}"))
    }
}

impl From<Denied> for Error {
    fn from(denied: Denied) -> Self {
        Self::new(Code::PermissionDenied, Reason::PermissionDenied, denied, vec![])
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        use Code::{
            Aborted, AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, OutOfRange, ResourceExhausted,
        };
        let message = refusal.to_string();
        let (code, reason, metadata) = match refusal {
            Refusal::Invalid(error) => (InvalidArgument, Reason::InvalidValue, vec![("field", error.field.into())]),
            Refusal::OverLimit { field, limit, .. } => {
                (InvalidArgument, Reason::LimitExceeded, vec![("field", field.into()), ("limit", limit.to_string())])
            }
            Refusal::PoolNotFound { pool, .. } => (NotFound, Reason::PoolNotFound, vec![("pool", pool)]),
            Refusal::AllocationNotFound { .. } => (NotFound, Reason::AllocationNotFound, vec![]),
            Refusal::PoolExists { pool, .. } => (AlreadyExists, Reason::PoolExists, vec![("pool", pool)]),
            Refusal::InPool { space, pool, refusal } => {
                let mut error = Self { message, ..Self::from(*refusal) };
                error.metadata.extend([("in_space".into(), space), ("in_pool".into(), pool)]);
                return error;
            }
            Refusal::PoolOverlap { pool, .. } | Refusal::PoolPartlyInside { pool, .. } => {
                (AlreadyExists, Reason::PoolOverlap, vec![("pool", pool)])
            }
            Refusal::PoolInUse { pool, .. } => (FailedPrecondition, Reason::PoolInUse, vec![("pool", pool)]),
            Refusal::PoolHasChildren { pool, .. } => {
                (FailedPrecondition, Reason::PoolHasChildren, vec![("pool", pool)])
            }
            Refusal::RangeInUse { holder, .. } => (FailedPrecondition, Reason::RangeInUse, vec![("holder", holder)]),
            Refusal::OwnerConflict { held, .. } => (AlreadyExists, Reason::OwnerConflict, vec![("held", listed(held))]),
            Refusal::UidConflict { held_uid, revision, .. } | Refusal::UidMismatch { held_uid, revision, .. } => {
                (AlreadyExists, Reason::UidConflict, vec![("uid", held_uid), ("revision", revision.to_string())])
            }
            Refusal::BlockTaken { holder, .. }
            | Refusal::BlockPartlyInside { holder, .. }
            | Refusal::BlockNotAbsorbed { holder, .. } => (AlreadyExists, Reason::BlockTaken, vec![("holder", holder)]),
            Refusal::RevisionMismatch { .. } | Refusal::EpochMismatch => (Aborted, Reason::RevisionMismatch, vec![]),
            Refusal::PoolExhausted { pool, family, length, largest } => {
                let wanted = [("pool", pool), ("family", family.to_string()), ("prefix_length", length.to_string())];
                (
                    ResourceExhausted,
                    Reason::PoolExhausted,
                    [&wanted[..], &[("largest_free_block", string(largest))]].concat(),
                )
            }
            Refusal::PoolDraining { pool, .. } => (FailedPrecondition, Reason::PoolDraining, vec![("pool", pool)]),
            Refusal::PoolPaused { pool } => (FailedPrecondition, Reason::PoolPaused, vec![("pool", pool)]),
            Refusal::PoolMismatch { pool, .. } => (FailedPrecondition, Reason::PoolMismatch, vec![("pool", pool)]),
            Refusal::NoMatchingPool { .. } => (FailedPrecondition, Reason::NoMatchingPool, vec![]),
            Refusal::BlockUnavailable { .. } | Refusal::BlockDelegated { .. } => {
                (FailedPrecondition, Reason::BlockUnavailable, vec![])
            }
            Refusal::RevisionUnavailable { .. } => (OutOfRange, Reason::RevisionUnavailable, vec![]),
            Refusal::HistoryUnavailable { oldest, .. } | Refusal::HistoryGap { restore: oldest, .. } => (
                OutOfRange,
                Reason::HistoryUnavailable,
                vec![("oldest_time", humantime::format_rfc3339(oldest).to_string())],
            ),
            Refusal::StoreNotEmpty => (FailedPrecondition, Reason::StoreNotEmpty, vec![]),
        };
        Self::new(code, reason, message, metadata)
    }
}

impl From<Unavailable> for Error {
    fn from(unavailable: Unavailable) -> Self {
        let reason = match unavailable {
            Unavailable::Overloaded => Reason::Overloaded,
            Unavailable::NotServing => Reason::NotServing,
            Unavailable::OutcomeUnknown => Reason::OutcomeUnknown,
        };
        Self::new(Code::Unavailable, reason, unavailable, vec![])
    }
}

impl From<BackupError> for Error {
    fn from(error: BackupError) -> Self {
        Self::new(Code::InvalidArgument, Reason::InvalidBackup, format!("{error}; nothing was imported"), vec![])
    }
}

impl From<Unauthenticated> for Error {
    fn from(unknown: Unauthenticated) -> Self {
        Self::new(Code::Unauthenticated, Reason::Unauthenticated, unknown, vec![])
    }
}
