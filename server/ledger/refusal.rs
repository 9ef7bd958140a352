//! Every way in which the ledger says no. A message gives the offending value and the way out.

use std::time::SystemTime;

use cidrd::{
    Cidr, DEFAULT_SPACE, Family,
    text::rounded_up,
    wire::{FieldError, listed},
};
use humantime::format_rfc3339_seconds as timestamp;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Invalid(#[from] FieldError),
    #[error("{field}: {actual} {unit} is over the limit of {limit}")]
    OverLimit { field: &'static str, actual: usize, limit: usize, unit: &'static str },

    #[error("there is no pool {pool:?} in space {space:?}; create it, or check the name and the space")]
    PoolNotFound { space: String, pool: String },
    #[error("{owner:?} holds nothing in space {space:?}")]
    AllocationNotFound { space: String, owner: String },

    #[error("pool {pool:?} already exists in space {space:?}; update it, or choose another name")]
    PoolExists { space: String, pool: String },
    #[error(
        "range {range} overlaps {other_range} of pool {pool:?}; {}",
        if range.contains(*other_range) {
            "choose another range or space, or absorb that pool"
        } else {
            "choose another range or space, or make it a child of that pool"
        }
    )]
    PoolOverlap { range: Cidr, other_range: Cidr, pool: String },
    #[error(
        "pool {pool:?} lies only partly inside: it has {inside}, but also {outside}; take in all of its ranges, or none"
    )]
    PoolPartlyInside { pool: String, inside: Cidr, outside: Cidr },
    #[error("{range} is taken: {holder:?} holds {block}, which lies only partly inside; take in all of it, or none")]
    BlockPartlyInside { range: Cidr, block: Cidr, holder: String },
    #[error("{cidr} is taken: {holder:?} holds {block}; choose another range, or absorb what is held in it")]
    BlockNotAbsorbed { cidr: Cidr, block: Cidr, holder: String },
    /// Says which pool, where a call changes several.
    #[error("pool {pool:?}{}: {refusal}", if space == DEFAULT_SPACE { String::new() } else { format!(" of space {space:?}") })]
    InPool { space: String, pool: String, refusal: Box<Refusal> },
    #[error("pool {pool:?} still holds {held} block(s); release them first, or drain the pool to stop new grants")]
    PoolInUse { pool: String, held: u64 },
    #[error("child pool {child:?} has {range} from pool {pool:?}; delete the child first")]
    PoolHasChildren { pool: String, child: String, range: Cidr },
    #[error(
        "{holder:?} holds {block} in range {range}; drain the range and remove it once it is empty, \
         or allow stranded blocks to leave it held outside the pool"
    )]
    RangeInUse { range: Cidr, block: Cidr, holder: String },

    #[error(
        "{owner:?} already holds {}, which is not what was asked for; release that first, or use another owner",
        listed(held)
    )]
    OwnerConflict { owner: String, held: Vec<Cidr> },
    #[error(
        "{owner:?} holds {} as uid {held_uid:?}; if that incarnation is gone, release it or repeat the call with revision {revision}",
        listed(held)
    )]
    UidConflict { owner: String, held: Vec<Cidr>, held_uid: String, revision: u64 },
    #[error("{owner:?} has the uid {held_uid:?}, and not the one that was given; read it again")]
    UidMismatch { owner: String, held_uid: String, revision: u64 },
    #[error("{cidr} is taken: {holder:?} holds {block}; ask for another block")]
    BlockTaken { cidr: Cidr, block: Cidr, holder: String },
    #[error("{subject:?} is not at revision {expected} of this epoch; read it again, and retry")]
    RevisionMismatch { subject: String, expected: u64 },
    #[error("the store is in another epoch than the request names: it was replaced or restored; read again, and retry")]
    EpochMismatch,

    #[error(
        "pool {pool:?} has no free {family} /{length}: {}; add a range, or release a block",
        largest.map_or("no address is free".into(), |block| format!("its largest free block is {block}"))
    )]
    PoolExhausted { pool: String, family: Family, length: u8, largest: Option<Cidr> },
    #[error(
        "pool {pool:?} is draining and makes no new {family} grants; use another pool, or add a range that is not draining"
    )]
    PoolDraining { pool: String, family: Family },
    #[error("pool {pool:?} is paused, as after a restore; adopt the blocks that are in use, then resume it")]
    PoolPaused { pool: String },
    #[error("pool {pool:?} {problem}")]
    PoolMismatch { pool: String, problem: String },
    #[error(
        "no auto_select pool in space {space:?} matches the request and has {wanted}; name a pool, set auto_select on one, or give the labels that it selects (--match)"
    )]
    NoMatchingPool { space: String, wanted: String },
    #[error("{cidr} cannot be granted: it {why}; ask for another block, or adopt it if it is already in use")]
    BlockUnavailable { cidr: Cidr, why: String },
    #[error("{cidr} cannot be granted: it overlaps the child pool {child:?}; ask that pool, or for another block")]
    BlockDelegated { cidr: Cidr, child: String },

    #[error("revision {revision} {why}; list again, and continue from that list")]
    RevisionUnavailable { revision: u64, why: String },
    #[error("history reaches back only to {}, so who held it at {} is not known", timestamp(rounded_up(*oldest)), timestamp(*time))]
    HistoryUnavailable { time: SystemTime, oldest: SystemTime },
    #[error(
        "who held it at {} is not known: the store was restored at {} from a backup of {}, and lacks what changed between",
        timestamp(*time), timestamp(rounded_up(*restore)), timestamp(*backup)
    )]
    HistoryGap { time: SystemTime, backup: SystemTime, restore: SystemTime },
    #[error("the store has pools or allocations; import into a server started on a new folder, without --pool")]
    StoreNotEmpty,
}

impl Refusal {
    pub fn another_epoch(revision: &cidrd::Revision) -> Self {
        let why = "is of another epoch: the store was replaced or restored".into();
        Self::RevisionUnavailable { revision: revision.number(), why }
    }

    pub fn in_pool(self, space: &str, pool: &str) -> Self {
        Self::InPool { space: space.to_owned(), pool: pool.to_owned(), refusal: Box::new(self) }
    }

    /// A call on one pool needs no telling that it is about that one.
    pub fn for_call_on(self, name: &str) -> Self {
        match self {
            Self::InPool { pool, refusal, .. } if pool == name => *refusal,
            other => other,
        }
    }

    pub fn invalid(field: &'static str, problem: impl std::fmt::Display) -> Self {
        FieldError::new(field, problem).into()
    }
}
