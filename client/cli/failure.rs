//! How a command can fail, and the exit code of each way.

use std::{fmt::Display, io};

use cidrd::Reason;

pub const EXIT_CODES: &str = "Exit codes:
  1  findings, or drift     4  conflict             7  server unavailable
  2  bad usage or input     5  pool full            8  history does not reach
  3  not found              6  refused for now      9  any other failure
                                                   10  access denied";

/// How many problems of one file are shown.
const SHOWN: usize = 50;

#[derive(Debug)]
pub enum Failure {
    Server(cidrd::Error),
    /// The server refused one of many changes, which the text names.
    At(String, cidrd::Error),
    /// The server is too old for this setting.
    Unsupported(&'static str),
    Findings(usize),
    /// The server differs from a file in so many pools and reservations.
    Drift(usize),
    Input(Vec<String>),
    NotFound(String),
    Conflict(String),
    /// It can be done later, or in another way.
    Refused(String),
    Declined,
    Io(String),
    /// The reader has seen enough, which is no error.
    ClosedPipe,
}

impl Failure {
    pub fn input(problem: impl Display) -> Self {
        Self::Input(vec![problem.to_string()])
    }

    pub fn io(doing: impl Display) -> impl FnOnce(io::Error) -> Self {
        move |error| match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::Io(format!("cannot {doing}: {error}")),
        }
    }

    pub fn lines(&self) -> Vec<String> {
        match self {
            Self::Server(error) => vec![error.to_string()],
            Self::At(place, error) => {
                let (message, index) = (error.to_string(), error.operation().unwrap_or_default());
                vec![format!("{place}: {}", message.trim_start_matches(&format!("operation {index}: ")))]
            }
            Self::Unsupported(setting) => {
                vec![format!("the server is too old to store {setting}, so nothing was changed; upgrade it")]
            }
            Self::Findings(count) => vec![format!("{count} finding(s)")],
            Self::Drift(count) => vec![format!("{count} difference(s) from the file")],
            Self::Input(problems) => {
                let more = problems.len().checked_sub(SHOWN).filter(|&more| more > 0);
                problems.iter().take(SHOWN).cloned().chain(more.map(|more| format!("and {more} more"))).collect()
            }
            Self::NotFound(message) | Self::Conflict(message) | Self::Refused(message) | Self::Io(message) => {
                vec![message.clone()]
            }
            Self::Declined => vec!["nothing was released; answer y, or give --yes".into()],
            Self::ClosedPipe => Vec::new(),
        }
    }

    pub fn exit_code(&self) -> u8 {
        use Reason::*;
        match self {
            Self::ClosedPipe => 0,
            Self::Findings(_) | Self::Drift(_) => 1,
            Self::Input(_) => 2,
            Self::NotFound(_) => 3,
            Self::Conflict(_) => 4,
            Self::Refused(_) | Self::Declined => 6,
            Self::Io(_) | Self::Unsupported(_) => 9,
            Self::Server(error) | Self::At(_, error) if error.is_unavailable() => 7,
            Self::Server(error) | Self::At(_, error) => match error.reason() {
                InvalidValue | LimitExceeded | InvalidBackup => 2,
                PoolNotFound | AllocationNotFound => 3,
                PoolExists | PoolOverlap | OwnerConflict | UidConflict | BlockTaken | RevisionMismatch => 4,
                PoolExhausted => 5,
                PoolInUse | PoolHasChildren | RangeInUse | PoolDraining | PoolPaused | PoolMismatch
                | NoMatchingPool | BlockUnavailable | StoreNotEmpty => 6,
                RevisionUnavailable | HistoryUnavailable => 8,
                Unauthenticated | PermissionDenied => 10,
                _ => 9,
            },
        }
    }
}

impl From<cidrd::Error> for Failure {
    fn from(error: cidrd::Error) -> Self {
        Self::Server(error)
    }
}
