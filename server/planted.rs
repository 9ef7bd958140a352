//! Bugs that the fault harness must catch, to show that it can.
//!
//! They exist only in a build with `--cfg planted_bugs`, where `CIDRD_PLANTED_BUG` turns one on.

#[derive(Debug, Clone, Copy)]
pub enum Bug {
    SkippedSync,
    EarlyReply,
    WatchGap,
    SplitTransaction,
    MissingUndo,
    CopiedTransfer,
    StaleExpiry,
    #[cfg(feature = "etcd")]
    MissingFence,
    #[cfg(feature = "etcd")]
    StaleRead,
}

impl Bug {
    #[cfg(planted_bugs)]
    pub fn is_planted(self) -> bool {
        std::env::var("CIDRD_PLANTED_BUG").is_ok_and(|name| name == format!("{self:?}"))
    }

    #[cfg(not(planted_bugs))]
    pub const fn is_planted(self) -> bool {
        false
    }
}
