//! What to do about one AddressClaim, or about what its name holds when there is no such claim.

use cidrd::{Allocation, BlockRequest, Cidr, Reason, ReleaseRequest};
use serde_json::json;

use super::{
    claimant::{
        Claimant, FINALIZER, is_kept, is_open_to, is_reserved, mark_as_leak, wait_for_other_finalizers,
        was_claimed_here,
    },
    objects::{ADDRESS_CLAIM, AddressClaim, AddressClaimStatus, ReclaimPolicy},
    problem::{Cause, Problem, conditions},
    step::{Call, Decision, Pass, Stop},
    view::{ClaimId, Shown, View},
};
use crate::kube::custom::Write;

/// Its blocks, each with the name of its AddressPool.
fn blocks(claim: &AddressClaim) -> Vec<(Cidr, &str)> {
    let pool = |at: usize| claim.spec.blocks.get(at).and_then(|it| it.pool.as_deref()).unwrap_or(&claim.spec.pool);
    let granted = claim.status.blocks.iter().enumerate();
    granted.filter_map(|(at, block)| Some((block.cidr.parse().ok()?, pool(at)))).collect()
}

pub fn shown(claim: &AddressClaim) -> Option<Shown> {
    let (blocks, pools): (Vec<_>, _) = blocks(claim).into_iter().map(|(block, pool)| (block, pool.to_owned())).unzip();
    (!blocks.is_empty()).then_some(Shown { blocks, pools })
}

pub fn decide(view: &View, id: &ClaimId, claim: Option<&AddressClaim>, pass: &Pass) -> Decision {
    let Some(claim) = claim else { return without_claim(view, id, pass) };
    let (retains, seen) = (claim.spec.reclaim_policy == ReclaimPolicy::Retain, vec![ADDRESS_CLAIM.seen(claim)]);
    let claimant = Claimant {
        view,
        pass,
        id,
        uid: claim.uid(),
        pool: &claim.spec.pool,
        retains,
        is_reserved: claim.status.reserved,
        seen,
    };
    let outcome = if claim.is_deleted() { delete(&claimant, claim) } else { serve(&claimant, claim) };
    Decision::of(outcome, |problem| write_status(&claimant, claim, problem))
}

/// The claim was force-deleted, or was retained, or has yet to reach a rebuilt cluster.
fn without_claim(view: &View, id: &ClaimId, pass: &Pass) -> Decision {
    if let Some(refusal) = pass.refusals.last() {
        return Decision { call: None, problem: Some(refusal.into()) };
    }
    let absent = [ADDRESS_CLAIM.absent(Some(&id.namespace), &id.name)];
    let call = |held: &Allocation| {
        if was_claimed_here(view, held) {
            Some(Call::change(ReleaseRequest::of(held), &absent))
        } else {
            mark_as_leak(view, held, "the rebuilt cluster does not have its AddressClaim", &absent)
        }
    };
    view.held(id).filter(|held| is_open_to(view, held) && !is_kept(held)).find_map(call).into()
}

fn serve(claimant: &Claimant, claim: &AddressClaim) -> Result<(), Stop> {
    let protect = || {
        let call = Call::set_finalizer(ADDRESS_CLAIM, claim, FINALIZER, true);
        if claim.has_finalizer(FINALIZER) { Ok(()) } else { Err(Stop::from(call)) }
    };
    record(claimant, claim)?;
    let Some(held) = claimant.own() else {
        let blocks = claim.spec.blocks.iter().map(BlockRequest::try_from).collect::<Result<_, _>>();
        let request = claimant.grant(blocks.map_err(|error| Cause::Refused.because(error))?)?;
        protect()?;
        // A claim of this name was force-deleted, and had other blocks.
        if let ([refusal], Some(left)) = (&claimant.pass.refusals[..], claimant.held())
            && refusal.reason == Reason::OwnerConflict
            && was_claimed_here(claimant.view, left)
            && !is_kept(left)
        {
            return Err(Call::change(ReleaseRequest::of(left), &claimant.seen).into());
        }
        return Err(claimant.allocate(request, false));
    };
    protect()?;
    claimant.set_labels(held, claimant.labels(Some(held)))?;
    claimant.check_for_conflict(held, claim.status.conditions.iter().any(|it| it.reason == Cause::Conflict.as_str()))
}

/// Makes the server know the blocks that the status shows.
fn record(claimant: &Claimant, claim: &AddressClaim) -> Result<(), Stop> {
    let blocks = blocks(claim);
    let shown = Vec::from_iter(blocks.iter().map(|it| it.0));
    match claimant.own() {
        _ if shown.is_empty() => Ok(()),
        Some(held) if shown.iter().all(|block| held.cidrs().any(|it| it == *block)) => Ok(()),
        Some(held) => Err(claimant.mismatch(held, &shown).into()),
        None => {
            claimant.held().map_or(Ok(()), |held| claimant.check_is_open(held))?;
            Err(claimant.adopt(claimant.adoption(&blocks)?))
        }
    }
}

fn delete(claimant: &Claimant, claim: &AddressClaim) -> Result<(), Stop> {
    let in_use = wait_for_other_finalizers(claim);
    // What cannot be recorded must not keep the claim from going.
    if (claimant.retains || in_use.is_err())
        && let Err(call @ Stop::Call(_)) = record(claimant, claim)
    {
        return Err(call);
    }
    in_use?;
    match claimant.own() {
        Some(held) if claimant.retains || is_reserved(held) => {
            claimant.set_labels(held, claimant.labels(Some(held)))?
        }
        Some(held) => return Err(claimant.unless_refused(Call::change(ReleaseRequest::of(held), &claimant.seen))),
        None => {}
    }
    if claim.has_finalizer(FINALIZER) {
        return Err(Call::set_finalizer(ADDRESS_CLAIM, claim, FINALIZER, false).into());
    }
    Err(Cause::InUse.because("the claim is being deleted").into())
}

fn write_status(claimant: &Claimant, claim: &AddressClaim, problem: Option<&Problem>) -> Option<Call> {
    let (before, generation) = (&claim.status, claim.metadata.generation.unwrap_or_default());
    let granted = claimant.own().filter(|_| before.blocks.is_empty() && problem.is_none());
    let status = AddressClaimStatus {
        observed_generation: generation,
        blocks: granted.map_or_else(|| before.blocks.clone(), |held| held.blocks.iter().map(Into::into).collect()),
        reserved: before.reserved || granted.is_some_and(is_reserved),
        conditions: conditions(problem, generation, &before.conditions, &claimant.pass.now),
    };
    (status != *before).then(|| Call::Write(ADDRESS_CLAIM.seen(claim), Write::Status(json!(status))))
}
