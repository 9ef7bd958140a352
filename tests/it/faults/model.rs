//! The rules that the load may rely on, and the state at every revision. It shares no code with the server.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::{Duration, SystemTime},
};

use cidrd::Cidr;

use super::history::{Answer, Call, Change, Delivery, Grant, Moment, Question, Refusal, Step};

/// How late an expiry may be, by the server's clock.
const LATENESS: Duration = Duration::from_secs(2);
/// After this many expiries at once, the server may answer calls before it goes on.
const MASS_EXPIRY: usize = 1000;

/// The owners that compete for a pool with room for only so many.
pub const CONTENDERS: &str = "hot/";
pub const ROOM: usize = 16;
/// The owners whose blocks each Adopt replaces.
pub const MOVERS: &str = "moving/";

/// Outside every pool, and no other call's.
pub fn blocks_adopted_by(call: Moment) -> [Cidr; 2] {
    let ipv4 = Ipv4Addr::from_bits(0x8000_0000 + u32::try_from(call).unwrap());
    [IpAddr::from(ipv4).into(), IpAddr::from(Ipv6Addr::from_bits((0xfd03 << 112) + u128::from(call))).into()]
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Breach {
    WatchGap,
    /// The store went back, or two watches saw different changes at one revision.
    Fork,
    TwoOwners,
    HalfGrant,
    /// A part of a transaction or of a transfer, without the rest.
    Partial,
    /// Before its time, or with no `ttl`.
    EarlyExpiry,
    LateExpiry,
    /// A change that the model forbids, or that no call can have caused.
    Unexplained,
    /// An acknowledged change that did not last.
    Lost,
    /// An answer that was never true while its call was open.
    Stale,
    /// A server ended, or refused a call, with no cause.
    Failure,
}

pub type Verdict<T = ()> = Result<T, (Breach, String)>;

pub fn ensure(holds: bool, breach: Breach, what: &impl std::fmt::Debug) -> Verdict {
    if holds { Ok(()) } else { Err((breach, format!("{what:?}"))) }
}

#[derive(Default)]
pub struct Model<'a> {
    pub log: Vec<&'a Change>,
    /// What each owner held from each revision on.
    holdings: BTreeMap<&'a str, BTreeMap<u64, Option<&'a Grant>>>,
    /// By revision.
    contenders_served: Vec<usize>,
    /// The revision just before the first change that names each call.
    starts: HashMap<Moment, u64>,
}

/// A transaction, as the log has it.
pub struct Applied {
    /// The revisions before it and after it.
    pub start: u64,
    pub end: u64,
    /// Fewer than its steps only if the log ends within it.
    pub results: Vec<Option<Grant>>,
}

impl<'a> Model<'a> {
    pub fn replay(log: &[&'a Delivery]) -> Verdict<Self> {
        let (mut model, mut served) = (Self { contenders_served: vec![0], ..Self::default() }, 0);
        let mut taken = BTreeMap::new();
        for &seen in log {
            let (Delivery { change, revision, .. }, is_contender) =
                (seen, |grant: &Grant| usize::from(grant.owner.starts_with(CONTENDERS)));
            match change {
                Change::Granted(grant) | Change::Received { grant, .. } => {
                    let is_whole = matches!(grant.blocks[..], [a, b] if a.address().is_ipv4() && b.address().is_ipv6());
                    ensure(is_whole, Breach::HalfGrant, change)?;
                    for block in &grant.blocks {
                        let before = taken.range(..=block.last_address()).next_back();
                        ensure(before.is_none_or(|(_, last)| *last < block.address()), Breach::TwoOwners, change)?;
                        taken.insert(block.address(), block.last_address());
                    }
                    served += is_contender(grant);
                }
                Change::Freed(grant) | Change::Expired(grant) | Change::HandedOver { grant, .. } => {
                    ensure(model.held(&grant.owner, *revision) == Some(grant), Breach::Unexplained, change)?;
                    grant.blocks.iter().for_each(|block| _ = taken.remove(&block.address()));
                    served -= is_contender(grant);
                }
                Change::Renewed(_) | Change::Pool { .. } => {}
            }
            model.allow(seen)?;
            model.push(seen);
            model.contenders_served.push(served);
        }
        check_expiries(log).map(|()| model)
    }

    /// Whether a change may follow the last one.
    fn allow(&self, seen @ Delivery { change, revision, time, .. }: &Delivery) -> Verdict {
        let is_paired = match (self.log.last(), change) {
            (Some(Change::HandedOver { grant: old, to }), Change::Received { grant, from }) => {
                (&old.owner, to, &old.blocks, old.call) == (from, &grant.owner, &grant.blocks, grant.call)
            }
            (Some(Change::HandedOver { .. }), _) | (_, Change::Received { .. }) => false,
            _ => true,
        };
        ensure(is_paired, Breach::Partial, seen)?;
        let (Change::Granted(grant) | Change::Received { grant, .. } | Change::Renewed(grant)) = change else {
            return Ok(());
        };
        let held = self.held(&grant.owner, *revision);
        let is_allowed = match change {
            Change::Renewed(_) => held.is_some_and(|it| (&it.blocks, it.transfer) == (&grant.blocks, grant.transfer)),
            _ if grant.owner.starts_with(MOVERS) => grant.blocks == blocks_adopted_by(grant.call),
            _ => held.is_none(),
        };
        let has_full_ttl = grant.expiry.is_none_or(|expiry| expiry.time == *time + expiry.ttl);
        ensure(grant.revision == *revision && is_allowed && has_full_ttl, Breach::Unexplained, seen)
    }

    fn push(&mut self, Delivery { change, revision, .. }: &'a Delivery) {
        self.log.push(change);
        let (grant, is_held, start) = match change {
            Change::Granted(grant) | Change::Renewed(grant) => (grant, true, Some((grant.call, revision - 1))),
            Change::Received { grant, .. } => (grant, true, grant.transfer.map(|call| (call, revision - 2))),
            Change::Freed(grant) | Change::Expired(grant) | Change::HandedOver { grant, .. } => (grant, false, None),
            Change::Pool { .. } => return,
        };
        self.holdings.entry(&grant.owner).or_default().insert(*revision, is_held.then_some(grant));
        if let Some((call, start)) = start {
            self.starts.entry(call).or_insert(start);
        }
    }

    /// Finds a transaction in the log. If its first change is there, each of the others must follow at once.
    pub fn applied(&self, call: &Call) -> Verdict<Option<Applied>> {
        let (Question::Transact { steps, is_dry_run }, Some(&start)) = (&call.question, self.starts.get(&call.began))
        else {
            return Ok(None);
        };
        ensure(!is_dry_run && matches!(call.answer, Answer::Done(_) | Answer::Unknown), Breach::Unexplained, call)?;
        let mut applied = Applied { start, end: start, results: Vec::new() };
        for (number, step) in steps.iter().enumerate() {
            match self.follow(call.began, step, applied.end) {
                Some((changes, result)) => {
                    applied.end += changes;
                    applied.results.push(result.cloned());
                }
                None if applied.end == self.log.len() as u64 => break,
                None => {
                    let (call, at) = (call.began, applied.end);
                    return Err((Breach::Partial, format!("call {call} lacks step {number}, {step:?}, after {at}")));
                }
            }
        }
        Ok(Some(applied))
    }

    /// If the log goes on after a revision as a step demands: how many changes are the step's, and its result.
    fn follow(&self, call: Moment, step: &Step, at: u64) -> Option<(u64, Option<&'a Grant>)> {
        let is_as_asked = |grant: &Grant, owner: &str, ttl: &Option<Duration>| {
            grant.owner == owner && grant.expiry.map(|expiry| expiry.ttl) == *ttl
        };
        let is_ours = |grant: &Grant, owner, ttl| grant.call == call && is_as_asked(grant, owner, ttl);
        let held = |owner| self.held(owner, at);
        match (step, &self.log[at as usize..]) {
            (Step::Allocate { owner, .. }, _) if held(owner).is_some() => Some((0, held(owner))),
            (Step::Release { owner }, _) if held(owner).is_none() => Some((0, None)),
            (Step::Renew { owner, ttl }, _) if held(owner).is_some_and(|it| is_ours(it, owner, ttl)) => {
                Some((0, held(owner)))
            }
            (Step::Allocate { owner, ttl }, [Change::Granted(grant), ..])
            | (Step::Renew { owner, ttl }, [Change::Renewed(grant), ..]) => {
                is_ours(grant, owner, ttl).then_some((1, Some(grant)))
            }
            (Step::Adopt { owner }, [Change::Granted(grant), ..]) => {
                is_ours(grant, owner, &None).then_some((1, Some(grant)))
            }
            (Step::Release { owner }, [Change::Freed(grant), ..]) => {
                (grant.owner == *owner).then_some((1, Some(grant)))
            }
            (Step::Transfer { owner, new_owner, ttl }, [_, Change::Received { grant, from }, ..]) => {
                let is_ours = from == owner && grant.transfer == Some(call) && is_as_asked(grant, new_owner, ttl);
                is_ours.then_some((2, Some(grant)))
            }
            _ => None,
        }
    }

    /// The answer to a dry run of some steps at a revision.
    fn try_out(&self, steps: &[Step], at: u64) -> Answer {
        let (mut changed, mut served) = (HashMap::new(), self.contenders_served[at as usize]);
        for (number, step) in steps.iter().enumerate() {
            let holds = |owner: &String| changed.get(owner).copied().unwrap_or_else(|| self.held(owner, at).is_some());
            let refused = |why| Answer::Refused { step: number, why };
            match step {
                Step::Allocate { owner, .. } if owner.starts_with(CONTENDERS) && !holds(owner) => {
                    if served == ROOM {
                        return refused(Refusal::PoolFull);
                    }
                    served += 1;
                    changed.insert(owner, true);
                }
                Step::Release { owner } if holds(owner) => {
                    served -= 1;
                    changed.insert(owner, false);
                }
                Step::Renew { owner, .. } | Step::Transfer { owner, .. } if !holds(owner) => {
                    return refused(Refusal::NotHeld);
                }
                Step::Transfer { new_owner, .. } if holds(new_owner) => return refused(Refusal::NewOwnerHolds),
                Step::Transfer { owner, new_owner, .. } => changed.extend([(owner, false), (new_owner, true)]),
                _ => {}
            }
        }
        Answer::Valid
    }

    fn held(&self, owner: &str, revision: u64) -> Option<&'a Grant> {
        *self.holdings.get(owner)?.range(..=revision).next_back()?.1
    }

    fn has(&self, grant: &Grant) -> bool {
        self.held(&grant.owner, grant.revision) == Some(grant)
    }

    /// The revision at which a call released it.
    fn end_of(&self, grant: &Grant) -> Option<u64> {
        let (&revision, _) = self.holdings.get(&*grant.owner)?.range(grant.revision + 1..).next()?;
        matches!(self.log[revision as usize - 1], Change::Freed(_)).then_some(revision)
    }

    /// Whether a call that changed nothing would be answered so at a revision.
    pub fn would_answer(&self, Call { question, answer, .. }: &Call, at: u64) -> bool {
        use {Answer::*, Question::*};
        match (question, answer) {
            (Allocate { owner } | Get { owner }, Held(grant)) => self.held(owner, at) == Some(grant),
            (Release { owner, revision: Some(given) }, Held(grant)) => {
                *given != grant.revision && self.held(owner, at) == Some(grant)
            }
            (Release { owner, .. } | Get { owner }, NotHeld) => self.held(owner, at).is_none(),
            (Allocate { owner }, PoolFull) => {
                self.held(owner, at).is_none() && self.contenders_served[at as usize] == ROOM
            }
            (List { prefix }, Listed { revision, grants }) => {
                let owners =
                    self.holdings.range(*prefix..).map(|(owner, _)| owner).take_while(|it| it.starts_with(prefix));
                *revision == at && owners.filter_map(|owner| self.held(owner, at)).eq(grants)
            }
            (Transact { steps, .. }, Valid | Refused { .. }) => self.try_out(steps, at) == *answer,
            _ => false,
        }
    }

    /// The first and the last revision that a call's answer says it made.
    pub fn acknowledged(&self, call: &Call, applied: Option<&Applied>) -> Verdict<Option<(u64, u64)>> {
        let (lasted, revision) = match (&call.question, &call.answer) {
            (_, Answer::Unexpected(_)) => return Err((Breach::Failure, format!("{call:?}"))),
            (Question::Release { owner, revision }, Answer::Freed(grant)) => {
                ensure(
                    *owner == grant.owner && revision.is_none_or(|it| it == grant.revision),
                    Breach::Unexplained,
                    call,
                )?;
                (self.has(grant) && self.end_of(grant).is_some(), self.end_of(grant))
            }
            (_, Answer::Done(results)) => {
                let applied = applied.filter(|applied| applied.results == *results);
                return ensure(applied.is_some(), Breach::Lost, call)
                    .map(|()| applied.map(|it| (it.start + 1, it.end)));
            }
            (_, Answer::Held(grant)) => {
                let is_new = grant.call == call.began;
                ensure(!is_new || grant.expiry.is_none(), Breach::Unexplained, call)?;
                (self.has(grant), is_new.then_some(grant.revision))
            }
            (_, &Answer::PoolUpdated { revision }) => {
                (self.log.get(revision as usize - 1) == Some(&&Change::Pool { call: Some(call.began) }), Some(revision))
            }
            _ => (true, None),
        };
        ensure(lasted, Breach::Lost, call).map(|()| revision.map(|revision| (revision, revision)))
    }
}

/// Nothing expires before its time, and no call changes anything long after that time while the grant is still held.
/// Only the server's own times are compared, so this holds through a jump of its clock.
fn check_expiries(log: &[&Delivery]) -> Verdict {
    let (mut due, mut time_of) = (BTreeSet::new(), HashMap::new());
    let mut expired_at = HashMap::<SystemTime, usize>::new();
    for &seen in log {
        let (grant, is_held) = match &seen.change {
            Change::Granted(grant) | Change::Renewed(grant) | Change::Received { grant, .. } => (grant, true),
            Change::Freed(grant) | Change::Expired(grant) | Change::HandedOver { grant, .. } => (grant, false),
            Change::Pool { .. } => continue,
        };
        if let Change::Expired(_) = seen.change {
            ensure(grant.expiry.is_some_and(|expiry| expiry.time <= seen.time), Breach::EarlyExpiry, seen)?;
            *expired_at.entry(seen.time).or_default() += 1;
        } else if expired_at.get(&seen.time).is_none_or(|&count| count < MASS_EXPIRY) {
            let overdue = due.first().filter(|&&(time, _)| time + LATENESS < seen.time);
            ensure(overdue.is_none(), Breach::LateExpiry, &(overdue, seen))?;
        }
        if let Some(time) = time_of.remove(&grant.owner) {
            due.remove(&(time, &grant.owner));
        }
        if let Some(expiry) = grant.expiry.filter(|_| is_held) {
            due.insert((expiry.time, &grant.owner));
            time_of.insert(&grant.owner, expiry.time);
        }
    }
    Ok(())
}
