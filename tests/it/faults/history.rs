//! What clients asked, and what they were told.

use std::time::{Duration, SystemTime};

use cidrd::{Cidr, Expiry};

/// A place in the one order of everything that the clients did and saw.
pub type Moment = u64;

#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    pub owner: String,
    pub blocks: Vec<Cidr>,
    pub revision: u64,
    /// The call that made or last renewed it, from a label.
    pub call: Moment,
    /// The call that transferred it, from its uid.
    pub transfer: Option<Moment>,
    pub expiry: Option<Expiry>,
}

/// An operation in a transaction.
#[derive(Debug, Clone)]
pub enum Step {
    Allocate { owner: String, ttl: Option<Duration> },
    Adopt { owner: String },
    Release { owner: String },
    Renew { owner: String, ttl: Option<Duration> },
    Transfer { owner: String, new_owner: String, ttl: Option<Duration> },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Refusal {
    PoolFull,
    NotHeld,
    NewOwnerHolds,
}

#[derive(Debug, Clone)]
pub enum Question {
    Allocate {
        owner: String,
    },
    Adopt {
        owner: String,
    },
    Release {
        owner: String,
        revision: Option<u64>,
    },
    Get {
        owner: String,
    },
    List {
        prefix: &'static str,
    },
    UpdatePool,
    /// The first step is an Adopt, a Renew or a Transfer, whose change names the call. That shows where it begins.
    Transact {
        steps: Vec<Step>,
        is_dry_run: bool,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    Held(Grant),
    NotHeld,
    PoolFull,
    Freed(Grant),
    Listed {
        revision: u64,
        grants: Vec<Grant>,
    },
    PoolUpdated {
        revision: u64,
    },
    /// For each step of a transaction: the grant that it left or freed.
    Done(Vec<Option<Grant>>),
    /// A dry run that nothing refused.
    Valid,
    Refused {
        step: usize,
        why: Refusal,
    },
    /// Refused in a way that promises that nothing happened.
    NotApplied,
    /// It may have happened, or may yet.
    Unknown,
    Unexpected(String),
}

#[derive(Debug, Clone)]
pub struct Call {
    /// Also its name.
    pub began: Moment,
    pub ended: Moment,
    pub question: Question,
    pub answer: Answer,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    Granted(Grant),
    Freed(Grant),
    Renewed(Grant),
    Expired(Grant),
    /// The two halves of a transfer.
    HandedOver {
        grant: Grant,
        to: String,
    },
    Received {
        grant: Grant,
        from: String,
    },
    /// With no call for those that set the run up.
    Pool {
        call: Option<Moment>,
    },
}

#[derive(Debug, Clone)]
pub struct Delivery {
    pub at: Moment,
    pub revision: u64,
    /// By the server's clock.
    pub time: SystemTime,
    pub change: Change,
}

#[derive(Debug, Clone, Default)]
pub struct Watch {
    pub deliveries: Vec<Delivery>,
    pub failure: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub struct History {
    pub calls: Vec<Call>,
    /// Each from revision 0 to the end of the run.
    pub watches: Vec<Watch>,
}

impl History {
    pub fn lines(&self) -> String {
        let mut lines: Vec<_> = self.calls.iter().map(|call| (call.began, format!("{call:?}\n"))).collect();
        for (number, watch) in self.watches.iter().enumerate() {
            lines.extend(watch.deliveries.iter().map(|seen| (seen.at, format!("watch {number}: {seen:?}\n"))));
        }
        lines.sort();
        lines.into_iter().map(|(_, line)| line).collect()
    }
}
