//! Makes up transactions, and sends them.

use std::time::Duration;

use cidrd::{
    AdoptRequest, AllocateRequest, Client, Error, Operation, Outcome, Reason, ReleaseOutcome, ReleaseRequest,
    TransferRequest, UpdateAllocationRequest,
};
use fastrand::Rng;

use super::{
    history::{Answer, Moment, Question, Refusal, Step},
    load::{grant_of, labels},
    model::{CONTENDERS, MOVERS, blocks_adopted_by},
};

/// A large transaction's grants each have this many long labels, so that two fill a page of the store.
const LONG_LABELS: usize = 4;
/// More than the 127 pages of one commit on etcd.
pub const TOO_LARGE_FOR_ETCD: usize = 150;
/// More than the MiB of one commit on sled.
pub const TOO_LARGE_FOR_SLED: usize = 350;
pub const LONGEST_TTL: Duration = Duration::from_millis(200);

pub fn contender(random: &mut Rng) -> String {
    format!("{CONTENDERS}{}", random.u8(..28))
}

pub fn mover(random: &mut Rng) -> String {
    format!("{MOVERS}{}", random.u8(..4))
}

/// Short enough to run out, at times, before someone releases the owner.
fn ttl(random: &mut Rng) -> Option<Duration> {
    random.bool().then(|| Duration::from_millis(1).max(LONGEST_TTL.mul_f64(random.f64().powi(3))))
}

pub fn transfer_or_renewal(random: &mut Rng) -> Step {
    let (owner, new_owner, ttl) = (contender(random), contender(random), ttl(random));
    if owner == new_owner || random.bool() {
        Step::Renew { owner, ttl }
    } else {
        Step::Transfer { owner, new_owner, ttl }
    }
}

/// A few steps that compete with every other call, so that many are refused half way.
pub fn small(random: &mut Rng) -> Question {
    let mut steps = vec![Step::Adopt { owner: mover(random) }];
    steps.extend((0..random.u8(1..6)).map(|_| match random.u8(..5) {
        0 | 1 => Step::Allocate { owner: contender(random), ttl: ttl(random) },
        2 | 3 => Step::Release { owner: contender(random) },
        _ => transfer_or_renewal(random),
    }));
    Question::Transact { steps, is_dry_run: random.u8(..8) == 0 }
}

/// Grants to new owners, which then expire all at once.
pub fn large(grants: usize, random: &mut Rng) -> Question {
    let name = random.u32(..);
    let grant = |number| Step::Allocate { owner: format!("kept/{name:x}-{number}"), ttl: Some(LONGEST_TTL) };
    let steps = [Step::Adopt { owner: mover(random) }].into_iter().chain((0..grants).map(grant)).collect();
    Question::Transact { steps, is_dry_run: false }
}

fn operation(step: &Step, call: Moment, long_labels: usize) -> Operation {
    match step {
        Step::Allocate { owner, ttl } => {
            let mut request = AllocateRequest::new(owner).pool(owner.split('/').next().unwrap());
            (request.labels, request.ttl) = (labels(call, long_labels), *ttl);
            request.into()
        }
        Step::Adopt { owner } => {
            let mut request = AdoptRequest::new(owner, blocks_adopted_by(call));
            request.labels = labels(call, 0);
            request.into()
        }
        Step::Release { owner } => ReleaseRequest::new(owner).into(),
        Step::Renew { owner, ttl } => {
            let mut request = UpdateAllocationRequest::new(owner);
            (request.labels, request.ttl) = (Some(labels(call, 0)), Some(*ttl));
            request.into()
        }
        Step::Transfer { owner, new_owner, ttl } => {
            let mut request = TransferRequest::new(owner, new_owner);
            (request.new_uid, request.ttl) = (Some(call.to_string()), *ttl);
            request.into()
        }
    }
}

/// A transfer or a renewal that is alone goes through its own RPC.
pub async fn send(client: &Client, call: Moment, steps: &[Step], is_dry_run: bool) -> Result<Answer, Error> {
    let client = client.clone().validate_only(is_dry_run);
    let long_labels = if steps.len() < TOO_LARGE_FOR_ETCD { 0 } else { LONG_LABELS };
    let operations = Vec::from_iter(steps.iter().map(|step| operation(step, call, long_labels)));
    let outcomes = match &operations[..] {
        [Operation::Transfer(it)] => client.transfer(it.clone()).await.map(|it| vec![Outcome::Transfer(it)]),
        [Operation::UpdateAllocation(it)] => {
            client.update_allocation(it.clone()).await.map(|it| vec![Outcome::UpdateAllocation(it)])
        }
        _ => client.transact(operations).await,
    };
    let result = |outcome: &Outcome| match outcome {
        Outcome::Allocate(held) | Outcome::UpdateAllocation(held) | Outcome::Transfer(held) => Some(grant_of(held)),
        Outcome::Adopt(adopted) => Some(grant_of(&adopted.allocation)),
        Outcome::Release(ReleaseOutcome::Released(freed)) => Some(grant_of(freed)),
        _ => None,
    };
    match outcomes {
        Ok(_) if is_dry_run => Ok(Answer::Valid),
        Ok(outcomes) => Ok(Answer::Done(outcomes.iter().map(result).collect())),
        Err(error) => {
            let why = match error.reason() {
                Reason::PoolExhausted => Refusal::PoolFull,
                Reason::AllocationNotFound => Refusal::NotHeld,
                Reason::OwnerConflict => Refusal::NewOwnerHolds,
                _ => return Err(error),
            };
            Ok(Answer::Refused { step: error.operation().unwrap_or(0), why })
        }
    }
}
