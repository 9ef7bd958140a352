//! Holds a history against a model that shares no code with the server.
//!
//! The watches propose an order of changes, which spares a search. Nothing in it is trusted: the model must
//! allow each change, a call must have caused it, and each answer must be true at some revision that lies
//! between all that was known before the call began and all that was asked after it ended.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use cidrd::Cidr;

use super::history::{Answer, Call, Change, Grant, History, Moment, Question};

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

fn ensure(holds: bool, breach: Breach, what: &impl std::fmt::Debug) -> Verdict {
    if holds { Ok(()) } else { Err((breach, format!("{what:?}"))) }
}

/// The state at every revision.
#[derive(Default)]
struct Model<'a> {
    log: Vec<&'a Change>,
    /// What each owner held from each revision on.
    holdings: BTreeMap<&'a str, BTreeMap<u64, Option<&'a Grant>>>,
    /// By revision.
    contenders_served: Vec<usize>,
}

impl<'a> Model<'a> {
    fn replay(log: Vec<&'a Change>) -> Verdict<Self> {
        let (mut model, mut taken, mut served) =
            (Self { contenders_served: vec![0], ..Self::default() }, BTreeMap::new(), 0);
        for (&change, revision) in log.iter().zip(1..) {
            match change {
                Change::Granted(grant) => {
                    ensure(
                        matches!(grant.blocks[..], [a, b] if a.address().is_ipv4() && b.address().is_ipv6()),
                        Breach::HalfGrant,
                        change,
                    )?;
                    let is_allowed = if grant.owner.starts_with(MOVERS) {
                        grant.blocks == blocks_adopted_by(grant.call)
                    } else {
                        model.held(&grant.owner, revision).is_none()
                    };
                    ensure(grant.revision == revision && is_allowed, Breach::Unexplained, change)?;
                    for block in &grant.blocks {
                        let before = taken.range(..=block.last_address()).next_back();
                        ensure(before.is_none_or(|(_, last)| *last < block.address()), Breach::TwoOwners, change)?;
                        taken.insert(block.address(), block.last_address());
                    }
                    served += usize::from(grant.owner.starts_with(CONTENDERS));
                    model.holdings.entry(&grant.owner).or_default().insert(revision, Some(grant));
                }
                Change::Freed(grant) => {
                    ensure(model.held(&grant.owner, revision) == Some(grant), Breach::Unexplained, change)?;
                    for block in &grant.blocks {
                        taken.remove(&block.address());
                    }
                    served -= usize::from(grant.owner.starts_with(CONTENDERS));
                    model.holdings.entry(&grant.owner).or_default().insert(revision, None);
                }
                Change::Pool { .. } => {}
            }
            model.contenders_served.push(served);
        }
        Ok(Self { log, ..model })
    }

    fn held(&self, owner: &str, revision: u64) -> Option<&'a Grant> {
        *self.holdings.get(owner)?.range(..=revision).next_back()?.1
    }

    fn has(&self, grant: &Grant) -> bool {
        self.held(&grant.owner, grant.revision) == Some(grant)
    }

    fn end_of(&self, grant: &Grant) -> Option<u64> {
        self.holdings.get(&*grant.owner)?.range(grant.revision + 1..).next().map(|(&revision, _)| revision)
    }

    /// Whether a call that changed nothing would be answered so at a revision.
    fn would_answer(&self, Call { question, answer, .. }: &Call, at: u64) -> bool {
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
            _ => false,
        }
    }

    /// The revision of the change that a call's answer says it made.
    fn acknowledged(&self, call: &Call) -> Verdict<Option<u64>> {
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
            (_, Answer::Held(grant)) => (self.has(grant), Some(grant.revision).filter(|_| grant.call == call.began)),
            (_, &Answer::PoolUpdated { revision }) => {
                (self.log.get(revision as usize - 1) == Some(&&Change::Pool { call: Some(call.began) }), Some(revision))
            }
            _ => (true, None),
        };
        ensure(lasted, Breach::Lost, call).map(|()| revision)
    }
}

/// The changes that the watches agree on.
fn log_of(history: &History) -> Verdict<Vec<&Change>> {
    let mut log = Vec::new();
    for watch in &history.watches {
        for (at, seen) in watch.deliveries.iter().enumerate() {
            ensure(seen.revision == at as u64 + 1, Breach::WatchGap, seen)?;
            if at == log.len() {
                log.push(&seen.change);
            }
            ensure(*log[at] == seen.change, Breach::Fork, seen)?;
        }
        ensure(watch.failure.is_none(), Breach::Fork, &watch.failure)?;
    }
    Ok(log)
}

pub fn check(history: &History) -> Verdict {
    let model = Model::replay(log_of(history)?)?;
    let mut calls: Vec<_> = history.calls.iter().collect();
    calls.sort_by_key(|call| call.began);
    let made = calls.iter().map(|call| model.acknowledged(call)).collect::<Verdict<Vec<_>>>()?;

    // For each call: the last revision before any change that it, or a later call, made.
    let mut ceilings = vec![model.log.len() as u64; calls.len() + 1];
    for at in (0..calls.len()).rev() {
        ceilings[at] = ceilings[at + 1].min(made[at].map_or(u64::MAX, |revision| revision - 1));
    }
    // When each revision became known to a client. Taking the lowest that fits an answer leaves the most room for others.
    let deliveries = history.watches.iter().flat_map(|watch| &watch.deliveries);
    let mut news: BTreeMap<Moment, u64> = deliveries.map(|seen| (seen.at, seen.revision)).collect();
    let (mut floor, mut explained, mut in_doubt) = (0, HashSet::new(), Vec::new());
    for (&call, made) in calls.iter().zip(made) {
        while let Some(entry) = news.first_entry().filter(|entry| *entry.key() < call.began) {
            floor = entry.remove().max(floor);
        }
        let ceiling = ceilings[calls.partition_point(|later| later.began < call.ended)];
        let revision = match (made, &call.answer) {
            (_, Answer::NotApplied) => continue,
            (_, Answer::Unknown) => {
                in_doubt.push((call, floor));
                continue;
            }
            (Some(revision), _) => Some(revision).filter(|&it| floor < it && it <= ceiling && explained.insert(it)),
            (None, _) => (floor..=ceiling).find(|&at| model.would_answer(call, at)),
        };
        news.insert(
            call.ended,
            revision.ok_or_else(|| (Breach::Stale, format!("{call:?}, from {floor} to {ceiling}")))?,
        );
    }
    explain_the_rest(&model, &explained, in_doubt)
}

/// Each change that nobody acknowledged needs a call of its own with no answer, begun before the change was known.
fn explain_the_rest(model: &Model, explained: &HashSet<u64>, in_doubt: Vec<(&Call, u64)>) -> Verdict {
    let (mut by_name, mut releases) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
    for (call, floor) in in_doubt {
        match &call.question {
            Question::Release { owner, revision } => releases.entry((owner, *revision)).or_default().push(floor),
            question => drop(by_name.insert(call.began, (question, floor))),
        }
    }
    releases.values_mut().for_each(|floors| floors.reverse());
    for (change, revision) in model.log.iter().zip(1..).filter(|(_, revision)| !explained.contains(revision)) {
        let has_cause = match change {
            Change::Pool { call: None } => true,
            Change::Pool { call: Some(call) } => {
                matches!(by_name.remove(call), Some((Question::UpdatePool, floor)) if floor < revision)
            }
            Change::Granted(grant) => {
                matches!(by_name.remove(&grant.call), Some((Question::Allocate { owner } | Question::Adopt { owner }, floor)) if *owner == grant.owner && floor < revision)
            }
            Change::Freed(grant) => [Some(grant.revision), None].into_iter().any(|precondition| {
                releases
                    .get_mut(&(&grant.owner, precondition))
                    .and_then(|floors| floors.pop_if(|floor| *floor < revision))
                    .is_some()
            }),
        };
        ensure(has_cause, Breach::Unexplained, &(revision, change))?;
    }
    Ok(())
}

#[test]
fn each_kind_of_breach_is_told_from_a_sound_history() {
    use super::history::{Delivery, Watch};
    use crate::support::cidr;

    let grant = |owner: &str, blocks: &str, revision, call| Grant {
        owner: owner.into(),
        blocks: blocks.split(',').map(cidr).collect(),
        revision,
        call,
    };
    let (a, b) = (grant("a", "10.0.0.0/24,fd00::/64", 1, 10), grant("b", "10.0.0.0/24,fd00::/64", 3, 30));
    let call = |began, question, answer| Call { began, ended: began + 1, question, answer };
    let calls = vec![
        call(10, Question::Allocate { owner: "a".into() }, Answer::Held(a.clone())),
        call(20, Question::Release { owner: "a".into(), revision: None }, Answer::Unknown),
        call(30, Question::Allocate { owner: "b".into() }, Answer::Held(b.clone())),
        call(40, Question::Get { owner: "a".into() }, Answer::NotHeld),
    ];
    let changes = [Change::Granted(a.clone()), Change::Freed(a.clone()), Change::Granted(b)];
    let deliveries =
        changes.into_iter().zip(1..).map(|(change, revision)| Delivery { at: 50 + revision, revision, change });
    let sound = History { calls, watches: vec![Watch { deliveries: deliveries.collect(), failure: None }] };
    let breach_after = |tamper: &dyn Fn(&mut Vec<Call>, &mut Vec<Delivery>)| {
        let mut history = sound.clone();
        tamper(&mut history.calls, &mut history.watches[0].deliveries);
        check(&history).err().map(|(breach, _)| breach)
    };
    assert_eq!(breach_after(&|_, _| {}), None);
    assert_eq!(breach_after(&|_, log| drop(log.remove(1))), Some(Breach::WatchGap));
    assert_eq!(breach_after(&|_, log| drop(log.pop())), Some(Breach::Lost));
    assert_eq!(breach_after(&|_, log| log[1].change = Change::Pool { call: None }), Some(Breach::TwoOwners));
    assert_eq!(
        breach_after(&|_, log| log[2].change = Change::Granted(grant("b", "10.0.0.0/24", 3, 30))),
        Some(Breach::HalfGrant)
    );
    assert_eq!(breach_after(&|calls, _| calls[1].answer = Answer::NotApplied), Some(Breach::Unexplained));
    assert_eq!(breach_after(&|calls, _| calls[1].began = 35), Some(Breach::Unexplained));
    assert_eq!(breach_after(&|calls, _| calls[3].answer = Answer::Held(a.clone())), Some(Breach::Stale));
}
