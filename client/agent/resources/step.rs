//! A pass over one object is a few reads and at most one write that works. The write's own event starts the next pass.

use cidrd::{Allocation, Cidr, Operation, Pool, Reason};
use serde_json::json;

use super::problem::{Cause, Problem};
use crate::kube::custom::{Custom, Kind, Seen, Write};

#[derive(Debug, Clone, PartialEq)]
pub enum Call {
    ReadPool {
        space: String,
        name: String,
    },
    /// The first few that hold something in a pool.
    ReadHoldersInPool {
        space: String,
        name: String,
    },
    ReadHolders {
        space: String,
        blocks: Vec<Cidr>,
    },
    /// Changes the record, all or nothing, once the API server confirms that the objects are still as they were seen.
    /// The operations were made before that, so their revisions guard against whatever happens after it.
    Change {
        operations: Vec<Operation>,
        rests_on: Vec<Seen>,
    },
    Write(Seen, Write),
}

impl Call {
    pub fn change(operation: impl Into<Operation>, rests_on: &[Seen]) -> Self {
        Self::Change { operations: vec![operation.into()], rests_on: rests_on.to_vec() }
    }

    pub fn set_finalizer<Spec, Status>(kind: Kind, object: &Custom<Spec, Status>, name: &str, is_wanted: bool) -> Self {
        let patch = json!({"metadata": {"finalizers": object.finalizers_with(name, is_wanted)}});
        Self::Write(kind.seen(object), Write::Patch(patch))
    }
}

/// What a pass has learnt so far.
#[derive(Debug, Clone, Default)]
pub struct Pass {
    /// When it began, for conditions.
    pub now: String,
    /// It only records what is in use, at the start of a sweep.
    pub is_sweep: bool,
    pub may_write_usage: bool,
    /// The outer `None` means that it has not been read.
    pub pool: Option<Option<Pool>>,
    pub holders: Option<Holders>,
    /// What the server has refused, oldest first.
    pub refusals: Vec<Refusal>,
}

#[derive(Debug, Clone, Default)]
pub struct Holders {
    pub allocations: Vec<Allocation>,
    /// Some are outside the agent's scope.
    pub has_withheld: bool,
}

#[derive(Debug, Clone)]
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
}

impl From<&Refusal> for Problem {
    fn from(Refusal { reason, message }: &Refusal) -> Self {
        match reason {
            Reason::PoolExhausted => Cause::PoolExhausted.because(message),
            Reason::PoolPaused => Cause::PoolPaused.because(message),
            Reason::PoolNotFound => Cause::PoolNotFound.because(message),
            Reason::PoolDraining => Cause::PoolNotReady.because(message),
            Reason::PoolInUse | Reason::PoolHasChildren | Reason::RangeInUse => Cause::InUse.because(message),
            _ => Cause::Refused.because(message),
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Decision {
    /// `None` ends the pass.
    pub call: Option<Call>,
    pub problem: Option<Problem>,
}

impl From<Call> for Decision {
    fn from(call: Call) -> Self {
        Self { call: Some(call), problem: None }
    }
}

impl From<Option<Call>> for Decision {
    fn from(call: Option<Call>) -> Self {
        Self { call, problem: None }
    }
}

/// Why a decision goes no further than some rule.
#[derive(Debug)]
pub enum Stop {
    Call(Box<Call>),
    Wait(Problem),
}

impl From<Call> for Stop {
    fn from(call: Call) -> Self {
        Self::Call(call.into())
    }
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Wait(problem)
    }
}

impl Decision {
    /// Makes the call that a rule stopped at. Otherwise `report` says how to write down that all is well, or what is not.
    pub fn of(outcome: Result<(), Stop>, report: impl FnOnce(Option<&Problem>) -> Option<Call>) -> Self {
        match outcome {
            Ok(()) => report(None).into(),
            Err(Stop::Call(call)) => (*call).into(),
            Err(Stop::Wait(problem)) => {
                let call = if problem.cause == Cause::Pending { None } else { report(Some(&problem)) };
                Self { call, problem: Some(problem) }
            }
        }
    }
}
