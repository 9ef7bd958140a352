//! Why an object is not ready, and the conditions that say so.

use super::objects::Condition;

#[derive(Debug, Clone, PartialEq)]
pub struct Problem {
    pub cause: Cause,
    pub message: String,
}

macro_rules! causes {
    ($($(#[$comment:meta])* $cause:ident,)+) => {
        /// Its name is the reason in conditions and events.
        #[derive(Debug, Clone, Copy, PartialEq)]
        pub enum Cause {
            $($(#[$comment])* $cause,)+
        }

        impl Cause {
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$cause => stringify!($cause),)+
                }
            }
        }
    };
}

causes! {
    /// The agent is about to learn or write something that the object needs. Nobody is told.
    Pending,
    PoolNotFound,
    PoolNotReady,
    PoolPaused,
    PoolExhausted,
    NamespaceNotSelected,
    QuotaExceeded,
    BlockUnavailable,
    /// It is being deleted, and something still needs it.
    InUse,
    ClusterNotFound,
    /// A copy of it in another cluster holds the address now.
    Moved,
    /// Its block is another owner's too.
    Conflict,
    /// Its owner's name has an allocation that is not its own.
    NameTaken,
    ManagedElsewhere,
    Refused,
}

impl Cause {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { cause: self, message: message.into() }
    }

    /// Whether it is about the pool or the namespace, and so the same for many claims.
    pub fn is_shared(self) -> bool {
        let of_pool = matches!(self, Self::PoolNotFound | Self::PoolNotReady | Self::PoolPaused | Self::PoolExhausted);
        of_pool || matches!(self, Self::Pending | Self::NamespaceNotSelected | Self::QuotaExceeded)
    }

    /// Whether waiting will not help.
    fn is_stalled(self) -> bool {
        matches!(self, Self::Conflict | Self::NameTaken | Self::ManagedElsewhere | Self::Refused | Self::Moved)
    }
}

impl Condition {
    /// It keeps the time of the condition in `before` that it replaces, if the status is the same.
    pub fn new(kind: &str, holds: bool, reason: &str, message: &str, before: &[Self], now: &str) -> Self {
        let status = if holds { "True" } else { "False" };
        let earlier = before.iter().find(|it| it.r#type == kind && it.status == status);
        Self {
            r#type: kind.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
            last_transition_time: earlier.map_or(now, |it| &it.last_transition_time).into(),
            observed_generation: None,
        }
    }
}

/// As kstatus reads them: Reconciling and Stalled are present only while they are true.
pub fn conditions(problem: Option<&Problem>, generation: i64, before: &[Condition], now: &str) -> Vec<Condition> {
    let (reason, message) = problem.map_or(("Ready", ""), |it| (it.cause.as_str(), &it.message));
    let waiting = problem.map(|it| (if it.cause.is_stalled() { "Stalled" } else { "Reconciling" }, true));
    let condition = |(kind, holds)| Condition {
        observed_generation: Some(generation),
        ..Condition::new(kind, holds, reason, message, before, now)
    };
    [("Ready", problem.is_none())].into_iter().chain(waiting).map(condition).collect()
}
