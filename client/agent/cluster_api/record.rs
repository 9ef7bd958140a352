//! Makes the server know the address of an IPAddress that exists, even while its Cluster is paused.
//!
//! During a move two clusters have a copy of one claim. The copy that has never held the allocation takes it over, and
//! notes whom it took it from. The original finds itself in that list, and lets go. Neither has to write an object.

use cidrd::{
    AdoptRequest, Allocation, Cidr, Labels, Operation, Reason, ReleaseRequest, TransferRequest,
    UpdateAllocationRequest,
    kubernetes::{CLUSTER_ID_LABEL, ClaimKind, Owner},
};

use super::objects::Address;
use crate::resources::{
    claimant::{Claimant, UIDS_KEPT, conflict},
    problem::{Cause, Problem},
    step::{Call, Stop},
};

/// On an allocation and on its IPAddress: the UID of the claim that it was granted to. It tells a copy of that IPAddress
/// from another cluster's that only has the same name and address.
pub const GRANT: &str = "cidrd.io/grant";
/// The UIDs of the claims that have held an allocation, the latest first.
const MOVED_FROM_LABEL: &str = "cidrd.io/moved-from";

/// `is_served` says that the claim has told its machine of the address.
pub fn record<'a>(claimant: &Claimant<'a>, address: &Address, is_served: bool) -> Result<&'a Allocation, Stop> {
    let not_an_address = || Cause::Refused.because(format!("{:?} is not an address", address.spec.address));
    let block = address.block().ok_or_else(not_an_address)?;
    // An IPAddress that was adopted lacks the annotation until its claim is served. A reservation has no IPAddress.
    let is_original = |held: &Allocation| {
        let is_a_claims = held.labels.get(CLUSTER_ID_LABEL).is_some();
        is_a_claims && has(held, block) && held.labels.get(GRANT) == address.annotation(GRANT)
    };
    match (claimant.own(), claimant.held()) {
        (Some(held), _) if has(held, block) => return Ok(held),
        (Some(held), _) if is_served => return Err(claimant.mismatch(held, &[block]).into()),
        (None, Some(held)) if is_original(held) && held.uid.is_some() => check_has_not_moved(claimant, held)?,
        (None, Some(held)) => claimant.check_is_open(held)?,
        _ => {}
    }
    let mut request = claimant.adoption(&[(block, claimant.pool)])?;
    request.labels = labels(claimant, address, claimant.held().filter(|held| has(held, block)));
    if !matches!(&claimant.pass.refusals[..], [refusal] if refusal.reason == Reason::BlockTaken) {
        return Err(claimant.adopt(request));
    }
    let read = || Call::ReadHolders { space: request.space.clone(), blocks: vec![block] };
    let holders = claimant.pass.holders.as_ref().ok_or_else(read)?;
    let is_namesake = |held: &Allocation| {
        matches!(Owner::parse(&held.owner), Some(Owner::Claim { kind: ClaimKind::ClusterApi, namespace, name, .. })
            if namespace == claimant.id.namespace && name == claimant.id.name && held.owner != request.owner)
    };
    match holders.allocations.iter().find(|held| is_namesake(held) && is_original(held)) {
        Some(original) => {
            check_has_not_moved(claimant, original)?;
            Err(take_over(claimant, original, labels(claimant, address, Some(original)), &request).into())
        }
        // It may be the other side of a move.
        None if holders.has_withheld => {
            let problem = conflict(&[block]);
            Err(problem.cause.because(format!("{}; this agent may not see that owner", problem.message)).into())
        }
        None => Err(claimant.adopt(request)),
    }
}

fn has(held: &Allocation, block: Cidr) -> bool {
    held.cidrs().any(|it| it == block)
}

fn former_claims(held: &Allocation) -> impl Iterator<Item = &str> {
    held.labels.get(MOVED_FROM_LABEL).unwrap_or_default().split_whitespace()
}

fn check_has_not_moved(claimant: &Claimant, held: &Allocation) -> Result<(), Problem> {
    if former_claims(held).all(|uid| uid != claimant.uid) {
        return Ok(());
    }
    let (theirs, ours) = (&held.owner, claimant.view.identity.owner(claimant.id));
    // Under one name there is nobody to transfer to. The address is recorded again as soon as it is free.
    let undo = if *theirs == ours { format!("release {ours}") } else { format!("transfer {theirs} {ours}") };
    Err(Cause::Moved.because(format!(
        "a copy of this claim in another cluster holds the address; if the move was given up, stop that cluster's \
         agent, and run `cidrctl {undo}`"
    )))
}

fn labels(claimant: &Claimant, address: &Address, original: Option<&Allocation>) -> Labels {
    let mut labels = claimant.labels(original);
    labels.remove(GRANT);
    address.annotation(GRANT).into_iter().for_each(|grant| labels.insert(GRANT, grant));
    if let Some(original) = original.filter(|it| it.uid.is_some()) {
        let former = original.uid.as_deref().into_iter().chain(former_claims(original));
        labels.insert(MOVED_FROM_LABEL, Vec::from_iter(former.take(UIDS_KEPT)).join(" "));
    }
    labels
}

/// The address is never free in between.
fn take_over(claimant: &Claimant, original: &Allocation, labels: Labels, wanted: &AdoptRequest) -> Call {
    let mut transfer = TransferRequest::new(&original.owner, &wanted.owner).space(&original.space);
    (transfer.new_uid, transfer.revision) = (wanted.uid.clone(), Some(original.revision.clone()));
    let mut update = UpdateAllocationRequest::new(&wanted.owner).space(&original.space);
    update.labels = Some(labels);
    let replaced = claimant.held().map(|held| Operation::from(ReleaseRequest::of(held)));
    let operations = replaced.into_iter().chain([transfer.into(), update.into()]).collect();
    Call::Change { operations, rests_on: claimant.seen.clone() }
}
