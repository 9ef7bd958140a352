//! Errors, with the codes of the CNI specification.

use std::{
    fmt::Display,
    io::{self, Write},
    path::Path,
};

use cidrd::Reason;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Code {
    Version = 1,
    Environment = 4,
    Io = 5,
    Decoding = 6,
    Configuration = 7,
    TryAgainLater = 11,

    Full = 100,
    AddressUnavailable = 101,
    NotHeld = 102,
    Refused = 103,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
    /// The server may have applied the call that failed.
    pub is_in_doubt: bool,
}

/// Reports what does not fail the call. Runtimes copy stderr to their log.
pub fn warn(problem: impl Display) {
    io::stderr().write_all(format!("cidrd-cni: warning: {problem}\n").as_bytes()).ok();
}

impl Error {
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string(), is_in_doubt: false }
    }

    pub fn config(key: &str, problem: impl Display) -> Self {
        Self::new(Code::Configuration, format!("{key}: {problem}"))
    }

    pub fn io(path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::new(Code::Io, format!("cannot use {}: {error}", path.as_ref().display()))
    }
}

impl From<cidrd::Error> for Error {
    fn from(error: cidrd::Error) -> Self {
        let code = match error.reason() {
            _ if error.is_unavailable() => Code::TryAgainLater,
            Reason::PoolPaused | Reason::RevisionMismatch | Reason::UidConflict => Code::TryAgainLater,
            Reason::PoolNotFound | Reason::PoolMismatch => return Self::config("ipam.pool", error),
            Reason::InvalidValue | Reason::LimitExceeded => Code::Configuration,
            Reason::PoolExhausted | Reason::PoolDraining => Code::Full,
            Reason::BlockTaken | Reason::BlockUnavailable | Reason::OwnerConflict => Code::AddressUnavailable,
            _ => Code::Refused,
        };
        let is_in_doubt = matches!(error.reason(), Reason::TimedOut | Reason::OutcomeUnknown | Reason::Other);
        Self { is_in_doubt, ..Self::new(code, error) }
    }
}
