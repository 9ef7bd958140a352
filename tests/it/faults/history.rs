//! What clients asked, and what they were told.

use cidrd::Cidr;

/// A place in the one order of everything that the clients did and saw.
pub type Moment = u64;

#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    pub owner: String,
    pub blocks: Vec<Cidr>,
    pub revision: u64,
    /// The call that made it, from a label.
    pub call: Moment,
}

#[derive(Debug, Clone)]
pub enum Question {
    Allocate { owner: String },
    Adopt { owner: String },
    Release { owner: String, revision: Option<u64> },
    Get { owner: String },
    List { prefix: &'static str },
    UpdatePool,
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
    /// With no call for those that set the run up.
    Pool {
        call: Option<Moment>,
    },
}

#[derive(Debug, Clone)]
pub struct Delivery {
    pub at: Moment,
    pub revision: u64,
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
