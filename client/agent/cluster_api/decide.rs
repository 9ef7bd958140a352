//! What to do about one IPAddressClaim, or about what its name holds when there is no such claim.

use std::collections::BTreeMap;

use cidrd::{Allocation, BlockRequest, Cidr, Family, PoolKind, ReleaseRequest, parse_address};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use serde_json::json;

use super::{
    objects::{Address, Claim, DELETE_FOR_MOVE, Objects, PAUSED},
    record::{GRANT, record},
    status,
};
use crate::{
    kube::custom::{Custom, Kind, Write},
    resources::{
        claimant::{
            Claimant, FINALIZER, POLICY_LABEL, RESERVED_LABEL, RETAINED_LABEL, is_reserved, mark_as_leak,
            wait_for_other_finalizers, was_claimed_here,
        },
        objects::ADDRESS_POOL,
        problem::{Cause, Problem},
        step::{Call, Decision, Pass, Stop},
        view::{ClaimId, View},
    },
};

const ADDRESS_FINALIZER: &str = "cidrd.io/protect-address";
/// The claim's own UID, by which a copy of it knows that it is one.
const UID: &str = "cidrd.io/claim-uid";
const WANTED_ADDRESS: &str = "cidrd.io/address";
const WANTED_FAMILY: &str = "cidrd.io/family";

pub fn decide(view: &View, objects: &Objects, id: &ClaimId, pass: &Pass) -> Decision {
    let (claim, address) = (objects.claims.get(id), objects.addresses.get(id));
    let seen = vec![
        claim.map_or(objects.claim_kind.absent(Some(&id.namespace), &id.name), |it| objects.claim_kind.seen(it)),
        address.map_or(objects.address_kind.absent(Some(&id.namespace), &id.name), |it| objects.address_kind.seen(it)),
    ];
    let is_own = |address: &&Address| claim.is_none_or(|claim| address.is_for(claim));
    let is_reserved = address.filter(is_own).is_some_and(|address| address.annotation(RESERVED_LABEL).is_some());
    let claimant = Claimant { view, pass, id, uid: "", pool: "", retains: false, is_reserved, seen };
    let Some(claim) = claim.filter(|claim| claim.spec.pool_ref.is_address_pool()) else {
        return without_claim(claimant, objects, address.filter(|it| it.spec.pool_ref.is_address_pool()));
    };
    if claim.annotation(DELETE_FOR_MOVE).or(address.and_then(|it| it.annotation(DELETE_FOR_MOVE))).is_some() {
        return Decision::default();
    }
    // A word that is not understood must not free an address.
    let retains = claim.annotation(POLICY_LABEL).is_some_and(|policy| policy != "Release");
    let claimant = Claimant { uid: claim.uid(), pool: &claim.spec.pool_ref.name, retains, ..claimant };
    let subject = Subject { claimant, objects, claim, address };

    let is_paused = claim.cluster_name().map_or(Ok(false), |name| {
        let missing = || Cause::ClusterNotFound.because(format!("there is no Cluster {name}, so nothing is done"));
        objects.clusters.get(&(id.namespace.clone(), name.into())).copied().ok_or_else(missing)
    });
    if is_paused == Ok(false) && claim.annotation(PAUSED).is_none() {
        let outcome = if claim.is_deleted() { subject.delete() } else { subject.serve() };
        let may_report = !claim.is_deleted();
        return Decision::of(outcome, |problem| {
            may_report.then(|| status::write(objects.claim_kind, claim, problem, &pass.now))?
        });
    }
    let outcome = match subject.record() {
        Err(Stop::Wait(Problem { cause: Cause::Moved, .. })) | Ok(_) => is_paused.map(drop).map_err(Stop::from),
        Err(stop) => Err(stop),
    };
    Decision::of(outcome, |_| None)
}

/// Nothing is freed here. A move strips finalizers, and the machine then runs on under another cluster.
fn without_claim<'a>(mut claimant: Claimant<'a>, objects: &Objects, address: Option<&'a Address>) -> Decision {
    let (view, id) = (claimant.view, claimant.id);
    if let Some(address) = address {
        if address.is_deleted() && address.has_finalizer(ADDRESS_FINALIZER) {
            return Call::set_finalizer(objects.address_kind, address, ADDRESS_FINALIZER, false).into();
        }
        (claimant.uid, claimant.pool) = (address.uid(), &address.spec.pool_ref.name);
        // If it names a claim, a move may have left it behind, and its address may have been freed for good reason.
        let may_be_in_use = address.claim().is_none() || claimant.is_rebuilding();
        if let Some(block) = address.block().filter(|_| may_be_in_use && claimant.held().is_none())
            && let Ok(mut request) = claimant.adoption(&[(block, claimant.pool)])
            && claimant.pass.refusals.is_empty()
        {
            address.annotation(GRANT).into_iter().for_each(|grant| request.labels.insert(GRANT, grant));
            return Call::change(request, &claimant.seen).into();
        }
    }
    let why = "its IPAddressClaim is gone, or has moved to a cluster with another server";
    let is_suspect = |held: &&Allocation| was_claimed_here(view, held) && held.labels.get(RETAINED_LABEL).is_none();
    let call = view.held(id).filter(is_suspect).find_map(|held| mark_as_leak(view, held, why, &claimant.seen));
    call.filter(|_| claimant.pass.refusals.is_empty()).into()
}

struct Subject<'a> {
    claimant: Claimant<'a>,
    objects: &'a Objects,
    claim: &'a Claim,
    /// The IPAddress of its name, which need not be its own.
    address: Option<&'a Address>,
}

impl<'a> Subject<'a> {
    fn own_address(&self) -> Option<&'a Address> {
        self.address.filter(|address| address.is_for(self.claim))
    }

    fn record(&self) -> Result<Option<&'a Allocation>, Stop> {
        self.own_address().map(|address| record(&self.claimant, address, self.claim.is_served())).transpose()
    }

    fn serve(&self) -> Result<(), Stop> {
        let (claimant, recorded) = (&self.claimant, self.record()?);
        if let Some(policy) = self.claim.annotation(POLICY_LABEL).filter(|it| !["Release", "Retain"].contains(it)) {
            return Err(Cause::Refused.because(format!("{POLICY_LABEL}: {policy:?} is not Release or Retain")).into());
        }
        let (Some(address), Some(held)) = (self.address, recorded) else { return Err(self.provide()) };
        self.protect()?;
        let mut labels = claimant.labels(Some(held));
        labels.insert(GRANT, address.annotation(GRANT).or(held.labels.get(GRANT)).unwrap_or(claimant.uid));
        claimant.set_labels(held, labels)?;
        let (owners, annotations) = (self.owners(address.owner_references()), annotations(held));
        let is_whole = address.has_finalizer(ADDRESS_FINALIZER)
            && owners == address.owner_references()
            && annotations.keys().all(|key| address.annotation(key).is_some());
        if !is_whole && !address.is_deleted() {
            let finalizers = address.finalizers_with(ADDRESS_FINALIZER, true);
            let patch =
                json!({"metadata": {"finalizers": finalizers, "ownerReferences": owners, "annotations": annotations}});
            return Err(Call::Write(self.objects.address_kind.seen(address), Write::Patch(patch)).into());
        }
        claimant.check_for_conflict(held, !status::ready_message(self.claim).is_empty() && self.claim.is_served())
    }

    fn protect(&self) -> Result<(), Stop> {
        let claim = self.claim;
        // A copy stays one until it has its address.
        let uid = claim.annotation(UID).filter(|_| self.claimant.own().is_none()).unwrap_or(claim.uid());
        if claim.has_finalizer(FINALIZER) && claim.annotation(UID) == Some(uid) {
            return Ok(());
        }
        let metadata = json!({"finalizers": claim.finalizers_with(FINALIZER, true), "annotations": {UID: uid}});
        Err(Call::Write(self.objects.claim_kind.seen(claim), Write::Patch(json!({"metadata": metadata}))).into())
    }

    /// The next step for a claim that has no IPAddress.
    fn provide(&self) -> Stop {
        let step = match (self.address, self.claimant.own()) {
            (Some(other), _) if other.is_deleted() && other.has_finalizer(ADDRESS_FINALIZER) => {
                Ok(Call::set_finalizer(self.objects.address_kind, other, ADDRESS_FINALIZER, false).into())
            }
            (Some(_), _) => {
                let problem = "the IPAddress of this name is an earlier claim's; delete it if nothing uses it";
                Err(Cause::NameTaken.because(problem).into())
            }
            (None, Some(held)) => self.protect().and_then(|()| self.create_address(held)),
            (None, None) => self.allocate(),
        };
        step.unwrap_or_else(|stop| stop)
    }

    fn allocate(&self) -> Result<Stop, Stop> {
        let (claimant, claim) = (&self.claimant, self.claim);
        if claim.is_served() {
            let problem = "its IPAddress is gone, and another address would renumber its machine; make a new claim";
            return Err(Cause::Refused.because(problem).into());
        }
        if self.objects.are_addresses_stale {
            return Err(Cause::Pending.because("the watch on IPAddresses").into());
        }
        let is_copy = claim.annotation(UID).is_some_and(|uid| uid != claim.uid());
        // A Cluster's pause would say when the move is over.
        if is_copy && claim.cluster_name().is_none() {
            let problem = format!("this copy waits for its IPAddress; if none will come, remove the annotation {UID}");
            return Err(Cause::PoolNotReady.because(problem).into());
        }
        let mut request = claimant.grant(vec![self.wanted()?])?;
        let is_free = |held: &Allocation| held.uid.is_none() || held.labels.get(RETAINED_LABEL).is_some();
        if let Some(held) = claimant.held().filter(|held| !is_free(held) && was_claimed_here(claimant.view, held)) {
            let owner = &held.owner;
            let problem = format!("{owner} is an earlier claim's, which may have moved; release it if nothing uses it");
            return Err(Cause::NameTaken.because(problem).into());
        }
        self.protect()?;
        request.labels.insert(GRANT, claim.uid());
        Ok(claimant.allocate(request, is_copy))
    }

    /// A claim gets one address. Unless it says otherwise, that is what its name holds, or of the pool's first family.
    fn wanted(&self) -> Result<BlockRequest, Problem> {
        let (name, claim) = (self.claimant.pool, self.claim);
        let pool = self.claimant.selected_pool(name)?;
        if pool.kind != PoolKind::Addresses {
            return Err(Cause::Refused.because(format!("AddressPool {name} grants blocks, and not single addresses")));
        }
        let malformed = |key, error: &dyn ToString| Cause::Refused.because(format!("{key}: {}", error.to_string()));
        let address = claim.annotation(WANTED_ADDRESS).map(parse_address).transpose();
        let family = claim.annotation(WANTED_FAMILY).map(str::parse::<Family>).transpose();
        let mut wanted = BlockRequest::default();
        wanted.cidr = address.map_err(|error| malformed(WANTED_ADDRESS, &error))?.map(Cidr::from);
        wanted.family = family.map_err(|error| malformed(WANTED_FAMILY, &error))?;
        let held = self.claimant.held().and_then(|held| held.cidrs().next());
        wanted.family = wanted.family.or(wanted.cidr.or(held).map(Cidr::family)).or(pool.families().next());
        Ok(wanted)
    }

    fn create_address(&self, held: &Allocation) -> Result<Stop, Stop> {
        let (claim, pool) = (self.claim, self.claimant.pool);
        let found = held.blocks.iter().find_map(|it| Some((it, it.subnet?))).filter(|it| it.0.cidr.is_single_address());
        let no_subnet = || Cause::Refused.because(format!("{} is no address of AddressPool {pool}", held.owner));
        let (block, subnet) = found.ok_or_else(no_subnet)?;
        let mut address = json!({
            "metadata": {"labels": claim.labels(), "finalizers": [ADDRESS_FINALIZER], "ownerReferences": self.owners(&[])},
            "spec": {
                "claimRef": {"name": claim.name()},
                "poolRef": {"apiGroup": ADDRESS_POOL.group(), "kind": ADDRESS_POOL.name, "name": pool},
                "address": block.cidr.address(),
                "prefix": subnet.prefix_length(),
            },
        });
        block.gateway.into_iter().for_each(|gateway| address["spec"]["gateway"] = json!(gateway));
        address["metadata"]["annotations"] = json!(annotations(held));
        let absent = self.objects.address_kind.absent(Some(&self.claimant.id.namespace), claim.name());
        Ok(Call::Write(absent, Write::Create(address)).into())
    }

    /// The claim and the pool, after any other owners.
    fn owners(&self, before: &[OwnerReference]) -> Vec<OwnerReference> {
        let pool = self.claimant.view.pools().get(self.claimant.pool);
        // The garbage collector would take it out again.
        let pool = pool.filter(|pool| !pool.is_deleted()).map(|pool| owner(ADDRESS_POOL, pool, false));
        let mut owners = before.to_vec();
        for wanted in [owner(self.objects.claim_kind, self.claim, true)].into_iter().chain(pool) {
            if !owners.iter().any(|it| it.uid == wanted.uid) {
                owners.retain(|it| it.kind != wanted.kind);
                owners.push(wanted);
            }
        }
        owners
    }

    /// The IPAddress goes first, so that it does not show an address that is free.
    fn delete(&self) -> Result<(), Stop> {
        let claimant = &self.claimant;
        if let Err(call @ Stop::Call(_)) = self.record() {
            return Err(call);
        }
        wait_for_other_finalizers(self.claim)?;
        if let Some(address) = self.own_address() {
            return Err(match self.objects.address_kind {
                kind if !address.is_deleted() => Call::Write(kind.seen(address), Write::Delete).into(),
                kind if address.has_finalizer(ADDRESS_FINALIZER) => {
                    Call::set_finalizer(kind, address, ADDRESS_FINALIZER, false).into()
                }
                _ => Cause::InUse.because("deletion waits for the finalizers of its IPAddress").into(),
            });
        }
        match claimant.own() {
            Some(held) if claimant.retains || is_reserved(held) => {
                let mut labels = claimant.labels(Some(held));
                labels.insert(RETAINED_LABEL, "true");
                claimant.set_labels(held, labels)?;
            }
            Some(held) => return Err(claimant.unless_refused(Call::change(ReleaseRequest::of(held), &claimant.seen))),
            None => {}
        }
        let call = Call::set_finalizer(self.objects.claim_kind, self.claim, FINALIZER, false);
        if self.claim.has_finalizer(FINALIZER) { Err(call.into()) } else { Ok(()) }
    }
}

/// What an IPAddress carries of its allocation, to another cluster or another server.
fn annotations(held: &Allocation) -> BTreeMap<&str, &str> {
    held.labels.iter().filter(|(key, _)| [GRANT, RESERVED_LABEL].contains(key)).collect()
}

fn owner<Spec, Status>(kind: Kind, object: &Custom<Spec, Status>, is_controller: bool) -> OwnerReference {
    OwnerReference {
        api_version: kind.api_version.into(),
        kind: kind.name.into(),
        name: object.name().into(),
        uid: object.uid().into(),
        controller: Some(is_controller),
        block_owner_deletion: Some(true),
    }
}
