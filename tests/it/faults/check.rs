//! Holds a history against a model that shares no code with the server.
//!
//! The watches propose an order of changes, which spares a search. Nothing in it is trusted: the model must
//! allow each change, a call must have caused it, and each answer must be true at some revision that lies
//! between all that was known before the call began and all that was asked after it ended. A revision within a
//! transaction never counts.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{
    history::{Answer, Call, Change, Delivery, History, Moment, Question},
    model::{Breach, Model, Verdict, ensure},
};

/// The changes that the watches agree on.
fn log_of(history: &History) -> Verdict<Vec<&Delivery>> {
    let mut log = Vec::new();
    for watch in &history.watches {
        for (at, seen) in watch.deliveries.iter().enumerate() {
            ensure(seen.revision == at as u64 + 1, Breach::WatchGap, seen)?;
            if at == log.len() {
                log.push(seen);
            }
            ensure((&log[at].change, log[at].time) == (&seen.change, seen.time), Breach::Fork, seen)?;
        }
        ensure(watch.failure.is_none(), Breach::Fork, &watch.failure)?;
    }
    // The run may have ended between two messages of a watch.
    log.pop_if(|seen| matches!(seen.change, Change::HandedOver { .. }));
    Ok(log)
}

/// For a run that a server's end cut short. Only what the watches had already brought can be judged.
pub fn check_so_far(history: &History) -> Verdict {
    let model = Model::replay(&log_of(history)?)?;
    history.calls.iter().try_for_each(|call| match &call.answer {
        Answer::Held(grant) if grant.revision <= model.log.len() as u64 => model.acknowledged(call, None).map(drop),
        _ => model.applied(call).map(drop),
    })
}

pub fn check(history: &History) -> Verdict {
    let model = Model::replay(&log_of(history)?)?;
    let mut calls: Vec<_> = history.calls.iter().collect();
    calls.sort_by_key(|call| call.began);
    let applied = calls.iter().map(|call| model.applied(call)).collect::<Verdict<Vec<_>>>()?;
    let made = calls.iter().zip(&applied).map(|(call, applied)| model.acknowledged(call, applied.as_ref()));
    let made = made.collect::<Verdict<Vec<_>>>()?;
    let within: HashSet<u64> = applied.iter().flatten().flat_map(|it| it.start + 1..it.end).collect();

    // For each call: the last revision before any change that it, or a later call, made.
    let mut ceilings = vec![model.log.len() as u64; calls.len() + 1];
    for at in (0..calls.len()).rev() {
        ceilings[at] = ceilings[at + 1].min(made[at].map_or(u64::MAX, |(first, _)| first - 1));
    }
    // When each revision became known to a client. Taking the lowest that fits an answer leaves the most room for others.
    let deliveries = history.watches.iter().flat_map(|watch| &watch.deliveries);
    let mut news: BTreeMap<Moment, u64> = deliveries.map(|seen| (seen.at, seen.revision)).collect();
    let (mut floor, mut explained, mut in_doubt) = (0, HashSet::new(), Vec::new());
    for ((&call, made), applied) in calls.iter().zip(made).zip(applied) {
        while let Some(entry) = news.first_entry().filter(|entry| *entry.key() < call.began) {
            floor = entry.remove().max(floor);
        }
        let ceiling = ceilings[calls.partition_point(|later| later.began < call.ended)];
        let revision = match (made, &call.answer) {
            (_, Answer::NotApplied) => continue,
            (_, Answer::Unknown) => {
                in_doubt.push((call, floor));
                explained.extend(applied.iter().filter(|it| floor <= it.start).flat_map(|it| it.start + 1..=it.end));
                continue;
            }
            (Some((first, last)), _) => {
                (floor < first && last <= ceiling && (first..=last).all(|it| explained.insert(it))).then_some(last)
            }
            (None, _) => (floor..=ceiling).find(|at| !within.contains(at) && model.would_answer(call, *at)),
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
            Change::Pool { call: None } | Change::Expired(_) => true,
            Change::Renewed(_) | Change::HandedOver { .. } | Change::Received { .. } => false,
            Change::Pool { call: Some(call) } => {
                matches!(by_name.remove(call), Some((Question::UpdatePool, floor)) if floor < revision)
            }
            Change::Granted(grant) => {
                grant.expiry.is_none()
                    && matches!(by_name.remove(&grant.call), Some((Question::Allocate { owner } | Question::Adopt { owner }, floor)) if *owner == grant.owner && floor < revision)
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

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use cidrd::Expiry;

    use super::{
        super::history::{Grant, Refusal, Step, Watch},
        *,
    };
    use crate::support::cidr;

    fn grant(owner: &str, blocks: &str, revision: u64, call: Moment) -> Grant {
        let blocks = blocks.split(',').map(cidr).collect();
        Grant { owner: owner.into(), blocks, revision, call, transfer: None, expiry: None }
    }

    fn call(began: Moment, question: Question, answer: Answer) -> Call {
        Call { began, ended: began + 1, question, answer }
    }

    fn second(number: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(number)
    }

    type Tamper<'a> = &'a dyn Fn(&mut Vec<Call>, &mut Vec<Delivery>);

    /// Judges a history after a change to it.
    fn judge(calls: Vec<Call>, changes: Vec<(u64, Change)>) -> impl Fn(Tamper) -> Option<Breach> {
        let deliver = |((time, change), revision)| Delivery { at: 90 + revision, revision, time: second(time), change };
        let deliveries = changes.into_iter().zip(1..).map(deliver).collect();
        let sound = History { calls, watches: vec![Watch { deliveries, failure: None }] };
        move |tamper| {
            let mut history = sound.clone();
            tamper(&mut history.calls, &mut history.watches[0].deliveries);
            check(&history).err().map(|(breach, _)| breach)
        }
    }

    #[test]
    fn breaches_in_transactions_transfers_and_expiry_are_told_from_a_sound_history() {
        let (ttl, owner) = (Duration::from_secs(5), String::from);
        let marker = grant("moving/0", "128.0.0.10/32,fd03::a/128", 1, 10);
        let a = grant("hot/a", "10.0.0.0/24,fd00::/64", 2, 10);
        let expiry = Some(Expiry::new(ttl, second(5)));
        let b = Grant { owner: owner("hot/b"), revision: 4, transfer: Some(10), expiry, ..a.clone() };
        let transfer = Step::Transfer { owner: owner("hot/a"), new_owner: owner("hot/b"), ttl: Some(ttl) };
        let steps = vec![
            Step::Adopt { owner: owner("moving/0") },
            Step::Allocate { owner: owner("hot/a"), ttl: None },
            transfer.clone(),
        ];
        let transact = |steps| Question::Transact { steps, is_dry_run: false };
        let calls = vec![
            call(10, transact(steps), Answer::Unknown),
            call(20, Question::Get { owner: owner("hot/a") }, Answer::NotHeld),
            call(30, transact(vec![transfer]), Answer::Refused { step: 0, why: Refusal::NotHeld }),
        ];
        let breach_after = judge(
            calls,
            vec![
                (0, Change::Granted(marker.clone())),
                (0, Change::Granted(a.clone())),
                (0, Change::HandedOver { grant: a.clone(), to: owner("hot/b") }),
                (0, Change::Received { grant: b.clone(), from: owner("hot/a") }),
                (5, Change::Expired(b.clone())),
            ],
        );
        let done = |last: &Grant| Answer::Done(vec![Some(marker.clone()), Some(a.clone()), Some(last.clone())]);
        let cut_after = |log: &mut Vec<Delivery>, kept: usize| {
            log[kept..].iter_mut().for_each(|seen| seen.change = Change::Pool { call: None });
        };
        let refused = |why| Answer::Refused { step: 0, why };
        assert_eq!(breach_after(&|_, _| {}), None);
        assert_eq!(breach_after(&|calls, _| calls[0].answer = done(&b)), None);
        assert_eq!(breach_after(&|calls, _| calls[0].answer = done(&a)), Some(Breach::Lost));
        assert_eq!(breach_after(&|_, log| cut_after(log, 0)), None);
        for kept in 1..4 {
            assert_eq!(breach_after(&|_, log| cut_after(log, kept)), Some(Breach::Partial));
        }
        assert_eq!(breach_after(&|calls, _| calls[0].answer = refused(Refusal::PoolFull)), Some(Breach::Unexplained));
        // Only true in the middle of the transaction.
        assert_eq!(breach_after(&|calls, _| calls[1].answer = Answer::Held(a.clone())), Some(Breach::Stale));
        assert_eq!(breach_after(&|calls, _| calls[2].answer = refused(Refusal::NewOwnerHolds)), Some(Breach::Stale));
        assert_eq!(breach_after(&|_, log| log[4].time = second(4)), Some(Breach::EarlyExpiry));
        assert_eq!(
            breach_after(&|_, log| (log[4].time, log[4].change) = (second(8), Change::Freed(b.clone()))),
            Some(Breach::LateExpiry)
        );
    }

    #[test]
    fn each_kind_of_breach_is_told_from_a_sound_history() {
        let (a, b) = (grant("a", "10.0.0.0/24,fd00::/64", 1, 10), grant("b", "10.0.0.0/24,fd00::/64", 3, 30));
        let calls = vec![
            call(10, Question::Allocate { owner: "a".into() }, Answer::Held(a.clone())),
            call(20, Question::Release { owner: "a".into(), revision: None }, Answer::Unknown),
            call(30, Question::Allocate { owner: "b".into() }, Answer::Held(b.clone())),
            call(40, Question::Get { owner: "a".into() }, Answer::NotHeld),
        ];
        let changes = [Change::Granted(a.clone()), Change::Freed(a.clone()), Change::Granted(b)];
        let breach_after = judge(calls, changes.map(|change| (0, change)).into());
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
}
