//! From errors to gRPC statuses, each with a stable reason.

use std::collections::HashMap;

use cidrd::{
    Reason,
    wire::{listed, string},
};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::{backup::BackupError, engine::Unavailable, ledger::Refusal};

const DOMAIN: &str = "cidrd.io";

pub fn status(code: Code, reason: Reason, message: impl ToString, metadata: Vec<(&str, String)>) -> Status {
    let metadata: HashMap<_, _> = metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
    Status::with_error_details(
        code,
        message.to_string(),
        ErrorDetails::with_error_info(reason.as_str(), DOMAIN, metadata),
    )
}

impl From<Refusal> for Status {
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
            Refusal::Denied(_) => (Code::PermissionDenied, Reason::PermissionDenied, vec![]),
            Refusal::PoolNotFound { pool, .. } => (NotFound, Reason::PoolNotFound, vec![("pool", pool)]),
            Refusal::AllocationNotFound { .. } => (NotFound, Reason::AllocationNotFound, vec![]),
            Refusal::PoolExists { pool, .. } => (AlreadyExists, Reason::PoolExists, vec![("pool", pool)]),
            Refusal::PoolOverlap { pool, .. } => (AlreadyExists, Reason::PoolOverlap, vec![("pool", pool)]),
            Refusal::PoolInUse { pool, .. } => (FailedPrecondition, Reason::PoolInUse, vec![("pool", pool)]),
            Refusal::PoolHasChildren { pool, .. } => {
                (FailedPrecondition, Reason::PoolHasChildren, vec![("pool", pool)])
            }
            Refusal::RangeInUse { holder, .. } => (FailedPrecondition, Reason::RangeInUse, vec![("holder", holder)]),
            Refusal::OwnerConflict { held, .. } => (AlreadyExists, Reason::OwnerConflict, vec![("held", listed(held))]),
            Refusal::UidConflict { held_uid, revision, .. } => {
                (AlreadyExists, Reason::UidConflict, vec![("uid", held_uid), ("revision", revision.to_string())])
            }
            Refusal::BlockTaken { holder, .. } => (AlreadyExists, Reason::BlockTaken, vec![("holder", holder)]),
            Refusal::RevisionMismatch { .. } => (Aborted, Reason::RevisionMismatch, vec![]),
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
            Refusal::HistoryUnavailable { oldest, .. } => (
                OutOfRange,
                Reason::HistoryUnavailable,
                vec![("oldest_time", humantime::format_rfc3339(oldest).to_string())],
            ),
            Refusal::StoreNotEmpty => (FailedPrecondition, Reason::StoreNotEmpty, vec![]),
        };
        status(code, reason, message, metadata)
    }
}

impl From<Unavailable> for Status {
    fn from(unavailable: Unavailable) -> Self {
        let reason = match unavailable {
            Unavailable::Overloaded => Reason::Overloaded,
            Unavailable::NotServing => Reason::NotServing,
            Unavailable::OutcomeUnknown => Reason::OutcomeUnknown,
        };
        status(Code::Unavailable, reason, unavailable, vec![])
    }
}

impl From<BackupError> for Status {
    fn from(error: BackupError) -> Self {
        status(Code::InvalidArgument, Reason::InvalidBackup, format!("{error}; nothing was imported"), vec![])
    }
}

impl From<crate::access::Unknown> for Status {
    fn from(unknown: crate::access::Unknown) -> Self {
        status(Code::Unauthenticated, Reason::Unauthenticated, unknown, vec![])
    }
}
