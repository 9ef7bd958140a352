//! The rules for any claim, whatever its kind: what it may ask for, what is its own, and what may be freed.

use cidrd::{
    AdoptRequest, AllocateRequest, Allocation, BlockRequest, Cidr, Labels, PoolSpec, Reason, UpdateAllocationRequest,
    kubernetes::{CLUSTER_ID_LABEL, LEAK_LABEL},
    limits::AVOIDED,
    wire::listed,
};
use kube::core::{Selector, SelectorExt};

use super::{
    objects::AddressPool,
    pool,
    problem::{Cause, Problem},
    step::{Call, Pass, Stop},
    view::{ClaimId, View},
};
use crate::kube::custom::{Custom, Seen};

pub const FINALIZER: &str = "cidrd.io/release-address";
/// `Retain`, or absent. It is on the allocation too, since a claim can vanish without a word.
pub const POLICY_LABEL: &str = "cidrd.io/reclaim-policy";
/// On what an operator had reserved for the claim's name. It is never freed. Its object says so too, for a
/// server that has to learn it again.
pub const RESERVED_LABEL: &str = "cidrd.io/reserved";
/// On what was kept when its claim was deleted.
pub const RETAINED_LABEL: &str = "cidrd.io/retained";
/// The UIDs of kube-system in the rebuilt clusters that have held it, the latest first.
const REBUILT_LABEL: &str = "cidrd.io/rebuilt-as";
/// As many UIDs as a label has room for.
pub const UIDS_KEPT: usize = 12;

/// Whether it is this cluster's, or waits for whichever claim has its name.
pub fn is_open_to(view: &View, held: &Allocation) -> bool {
    // A cluster that has been replaced, and still runs, must not take it back.
    let is_replaced = || homes(held).skip(1).any(|home| home == view.identity.kube_system);
    held.uid.is_none() || (held.labels.get(CLUSTER_ID_LABEL) == Some(&view.identity.cluster_id) && !is_replaced())
}

/// The clusters that have held it, the latest first.
fn homes(held: &Allocation) -> impl Iterator<Item = &str> {
    held.labels.get(REBUILT_LABEL).unwrap_or_default().split_whitespace().chain(held.labels.get(CLUSTER_ID_LABEL))
}

/// Whether its claim was in this very cluster. A rebuilt cluster may only not have the claim yet.
pub fn was_claimed_here(view: &View, held: &Allocation) -> bool {
    held.uid.is_some() && is_open_to(view, held) && homes(held).next() == Some(&view.identity.kube_system)
}

pub fn is_reserved(held: &Allocation) -> bool {
    held.uid.is_none() || held.labels.get(RESERVED_LABEL).is_some()
}

/// Whether it outlives its claim.
pub fn is_kept(held: &Allocation) -> bool {
    is_reserved(held) || held.labels.get(POLICY_LABEL).is_some()
}

pub fn relabel(held: &Allocation, labels: Labels, rests_on: &[Seen]) -> Option<Call> {
    let mut request = UpdateAllocationRequest::new(&held.owner).space(&held.space).revision(held.revision.clone());
    request.labels = Some(labels).filter(|labels| *labels != held.labels);
    request.labels.is_some().then(|| Call::change(request, rests_on))
}

/// Has `cidrctl check` report it.
pub fn mark_as_leak(view: &View, held: &Allocation, why: &str, rests_on: &[Seen]) -> Option<Call> {
    let mut labels = held.labels.clone();
    labels.insert(LEAK_LABEL, format!("{}: {why}", view.identity.cluster_name));
    relabel(held, labels, rests_on)
}

/// Whoever else has a finalizer on a claim may still use its address.
pub fn wait_for_other_finalizers<Spec, Status>(claim: &Custom<Spec, Status>) -> Result<(), Problem> {
    let mut others = claim.finalizers_with(FINALIZER, false);
    others.retain(|it| !["foregroundDeletion", "orphan"].contains(it));
    let problem = || Cause::InUse.because(format!("deletion waits for the finalizers {}", listed(&others)));
    if others.is_empty() { Ok(()) } else { Err(problem()) }
}

pub struct Claimant<'a> {
    pub view: &'a View,
    pub pass: &'a Pass,
    pub id: &'a ClaimId,
    pub uid: &'a str,
    /// The name of its AddressPool.
    pub pool: &'a str,
    pub retains: bool,
    /// Its object says that it took up a reservation.
    pub is_reserved: bool,
    /// Its objects, as they were seen.
    pub seen: Vec<Seen>,
}

impl<'a> Claimant<'a> {
    /// Its own allocation, or else what its name holds in its pool's space.
    pub fn held(&self) -> Option<&'a Allocation> {
        let space = || Some(self.view.identity.place_of(self.view.pools().get(self.pool)?).space);
        self.own().or_else(|| self.view.held(self.id).find(|held| Some(&held.space) == space().as_ref()))
    }

    pub fn own(&self) -> Option<&'a Allocation> {
        self.view.held(self.id).find(|held| held.uid.as_deref() == Some(self.uid) && is_open_to(self.view, held))
    }

    /// The labels that its allocation should have. Those that people gave are kept.
    pub fn labels(&self, held: Option<&Allocation>) -> Labels {
        let (identity, mut labels) = (&self.view.identity, held.map(|it| it.labels.clone()).unwrap_or_default());
        if self.is_reserved || held.is_some_and(|it| it.uid.is_none() && it.labels.get(CLUSTER_ID_LABEL).is_none()) {
            labels.insert(RESERVED_LABEL, "true");
        }
        [RETAINED_LABEL, POLICY_LABEL, REBUILT_LABEL].into_iter().for_each(|key| labels.remove(key));
        // On its own allocation, the mark is that of a cluster which is to replace this one.
        if held.is_some_and(|held| held.uid.as_deref() != Some(self.uid)) {
            labels.remove(LEAK_LABEL);
        }
        labels.insert(CLUSTER_ID_LABEL, &identity.cluster_id);
        if identity.kube_system != identity.cluster_id {
            let of_this_line = held.filter(|held| held.labels.get(CLUSTER_ID_LABEL) == Some(&identity.cluster_id));
            let earlier = of_this_line.into_iter().flat_map(homes);
            let earlier = earlier.filter(|&it| it != identity.kube_system && it != identity.cluster_id);
            let all = [&*identity.kube_system].into_iter().chain(earlier).take(UIDS_KEPT);
            labels.insert(REBUILT_LABEL, Vec::from_iter(all).join(" "));
        }
        if self.retains {
            labels.insert(POLICY_LABEL, "Retain");
        }
        labels
    }

    pub fn set_labels(&self, held: &Allocation, labels: Labels) -> Result<(), Stop> {
        relabel(held, labels, &self.seen).map_or(Ok(()), |call| Err(self.unless_refused(call)))
    }

    /// Makes the call, unless the server has refused one in this pass.
    pub fn unless_refused(&self, call: Call) -> Stop {
        let Some(refusal) = self.pass.refusals.last() else { return call.into() };
        Stop::Wait(match refusal.reason {
            // The server's words would name another namespace's claim.
            Reason::BlockTaken => Cause::BlockUnavailable.because("another owner holds the block that is asked for"),
            Reason::BlockUnavailable => Cause::BlockUnavailable.because(&refusal.message),
            Reason::OwnerConflict => Cause::NameTaken.because(format!(
                "{} still holds {} from before, which is not what is asked for; ask for that, or release it",
                self.view.identity.owner(self.id),
                listed(self.held().into_iter().flat_map(Allocation::cidrs)),
            )),
            _ => refusal.into(),
        })
    }

    pub fn check_is_open(&self, held: &Allocation) -> Result<(), Problem> {
        if is_open_to(self.view, held) {
            return Ok(());
        }
        Err(Cause::NameTaken.because(match held.labels.get(CLUSTER_ID_LABEL) {
            Some(other) if other == self.view.identity.cluster_id => {
                format!("{} has gone to a cluster that was rebuilt to replace this one", held.owner)
            }
            Some(other) => format!(
                "{} belongs to the cluster with ID {other}; give this agent another --cluster-name or, if this is that \
                 cluster rebuilt, --cluster-id={other}",
                held.owner
            ),
            None => format!("{} has a uid, so it is no reservation; release it, or rename the claim", held.owner),
        }))
    }

    fn pool_object(&self, name: &str) -> Result<&'a AddressPool, Problem> {
        self.view
            .pools()
            .get(name)
            .ok_or_else(|| Cause::PoolNotFound.because(format!("there is no AddressPool {name}")))
    }

    /// The server's pool behind an AddressPool, if that selects the claim's namespace.
    pub fn selected_pool(&self, name: &str) -> Result<&'a PoolSpec, Problem> {
        let (object, namespace) = (self.pool_object(name)?, &self.id.namespace);
        let labels = self.view.namespaces.get(namespace).ok_or_else(|| Cause::Pending.because(namespace))?;
        let selector = object.spec.namespace_selector.clone().and_then(|it| Selector::try_from(it).ok());
        if !selector.is_some_and(|selector| selector.matches(labels)) {
            let problem = format!("the namespaceSelector of AddressPool {name} does not select {namespace}");
            return Err(Cause::NamespaceNotSelected.because(problem));
        }
        self.view.server_pool(object).filter(|spec| pool::is_meant(self.view, object, spec)).ok_or_else(|| {
            let is_new = Some(object.status.observed_generation) != object.metadata.generation;
            let cause = if is_new { Cause::Pending } else { Cause::PoolNotReady };
            cause.because(format!("AddressPool {name} is not ready; its conditions say why"))
        })
    }

    /// Likewise, if it also makes new grants.
    fn open_pool(&self, name: &str) -> Result<&'a PoolSpec, Problem> {
        let (spec, object) = (self.selected_pool(name)?, self.pool_object(name)?);
        if object.is_deleted() {
            return Err(Cause::PoolNotReady.because(format!("AddressPool {name} is being deleted")));
        }
        // A new exclusion must come first. And with no epoch in its status, a lost pool would come back unpaused.
        if Some(object.status.observed_generation) != object.metadata.generation || object.status.epoch.is_none() {
            return Err(Cause::Pending.because(name));
        }
        Ok(spec)
    }

    /// Asks for blocks, whose `pool`s name AddressPools, or takes over what its name holds.
    pub fn grant(&self, mut blocks: Vec<BlockRequest>) -> Result<AllocateRequest, Problem> {
        self.held().map_or(Ok(()), |held| self.check_is_open(held))?;
        let (pool, mut objects) = (self.open_pool(self.pool)?, vec![self.pool.to_owned()]);
        for name in blocks.iter_mut().filter_map(|block| block.pool.as_mut()) {
            let other = self.open_pool(name)?;
            if other.space != pool.space {
                return Err(Cause::Refused.because(format!("AddressPools {} and {name} are in two spaces", self.pool)));
            }
            objects.push(std::mem::replace(name, other.name.clone()));
        }
        let owner = self.view.identity.owner(self.id);
        let mut request = AllocateRequest::new(owner).space(&pool.space).pool(&pool.name).uid(self.uid);
        (request.blocks, request.labels) = (blocks, self.labels(self.held()));
        if let Some(held) = self.held() {
            return Ok(request.revision(held.revision.clone()));
        }
        for name in &objects {
            self.check_quota(name, &request)?;
            let ranges = &self.selected_pool(name)?.ranges;
            let in_use = ranges.iter().flat_map(|&range| self.view.unrecorded().overlapping(range));
            request.avoid.extend(in_use.map(|(block, _)| block).take(AVOIDED + 1));
        }
        if request.avoid.len() > AVOIDED {
            let problem = format!("over {AVOIDED} blocks in AddressPool {} have yet to be recorded", self.pool);
            return Err(Cause::PoolNotReady.because(problem));
        }
        Ok(request)
    }

    fn check_quota(&self, name: &str, request: &AllocateRequest) -> Result<(), Problem> {
        let Some(quota) = self.pool_object(name)?.spec.namespace_quota else { return Ok(()) };
        let (pool, namespace) = (self.selected_pool(name)?, &self.id.namespace);
        for share in self.view.shares_of(namespace, request).iter().filter(|it| it.account.pool == pool.name) {
            let (family, length) = (share.account.family, share.prefix_length);
            let [held, with_under_way] = self.view.usage().map(|usage| usage.with(share, pool.prefix_length(family)));
            if held <= quota.into() && with_under_way > quota.into() {
                return Err(Cause::Pending.because(format!("the grants of {namespace} in {name}")));
            }
            if held > quota.into() {
                return Err(Cause::QuotaExceeded.because(format!(
                    "an {family} /{length} would put {namespace} over the namespaceQuota of AddressPool {name}, which \
                     is {quota}; retained blocks count too"
                )));
            }
        }
        Ok(())
    }

    /// With `is_in_doubt`, the API server must first confirm what was seen.
    pub fn allocate(&self, request: AllocateRequest, is_in_doubt: bool) -> Stop {
        // An agent that lags must not take an allocation back from a later claim of the same name.
        let rests_on = if is_in_doubt || request.revision.is_some() { &self.seen[..] } else { &[] };
        self.unless_refused(Call::change(request, rests_on))
    }

    /// Whether the record of its pool is being rebuilt. Then what objects show outweighs what the server has.
    pub fn is_rebuilding(&self) -> bool {
        let is_rebuilding = |pool: &AddressPool| match self.view.server_pool(pool) {
            Some(spec) => spec.paused && !pool.spec.declares_a_pause(),
            None => self.view.has_lost(pool),
        };
        self.view.pools().get(self.pool).is_some_and(is_rebuilding)
    }

    /// Records blocks that its object shows, each with the name of its AddressPool.
    pub fn adoption(&self, blocks: &[(Cidr, &str)]) -> Result<AdoptRequest, Problem> {
        let space = self.view.identity.place_of(self.pool_object(self.pool)?).space;
        // Otherwise whoever can write such an object could take any address.
        for (block, name) in blocks {
            let pool = if self.is_rebuilding() {
                self.view.server_pool(self.pool_object(name)?)
            } else {
                Some(self.selected_pool(name)?)
            };
            if pool.is_some_and(|pool| !pool.ranges.iter().any(|range| range.contains(*block))) {
                return Err(Cause::Refused.because(format!("{block} is not in AddressPool {name}")));
            }
        }
        let (owner, held) = (self.view.identity.owner(self.id), self.held());
        let mut request = AdoptRequest::new(owner, blocks.iter().map(|it| it.0)).uid(self.uid);
        request.space = held.map_or(space, |held| held.space.clone());
        (request.labels, request.revision) = (self.labels(held), held.map(|held| held.revision.clone()));
        request.refuse_overlap = true;
        Ok(request)
    }

    pub fn adopt(&self, mut request: AdoptRequest) -> Stop {
        // A sweep adopts thousands, and a grant too many for a claim that has just gone harms nobody.
        let rests_on = if self.pass.is_sweep && request.revision.is_none() { &[] } else { &self.seen[..] };
        match &self.pass.refusals[..] {
            [refusal] if refusal.reason == Reason::BlockTaken && self.is_rebuilding() => {
                request.refuse_overlap = false;
                Call::change(request, rests_on).into()
            }
            [refusal] if refusal.reason == Reason::BlockTaken => conflict(&request.blocks).into(),
            _ => self.unless_refused(Call::change(request, rests_on)),
        }
    }

    /// A conflict can begin or end with no event on this allocation, so the server is asked.
    pub fn check_for_conflict(&self, held: &Allocation, was_reported: bool) -> Result<(), Stop> {
        if !was_reported && held.blocks.iter().all(|block| !block.conflict) {
            return Ok(());
        }
        let read = || Call::ReadHolders { space: held.space.clone(), blocks: held.cidrs().collect() };
        let holders = self.pass.holders.as_ref().ok_or_else(read)?;
        let is_alone = !holders.has_withheld && holders.allocations.iter().all(|it| it.owner == held.owner);
        if is_alone { Ok(()) } else { Err(conflict(&Vec::from_iter(held.cidrs())).into()) }
    }

    pub fn mismatch(&self, held: &Allocation, shown: &[Cidr]) -> Problem {
        let (owner, held, shown) = (&held.owner, listed(held.cidrs()), listed(shown));
        Cause::Conflict.because(format!("the server has {held} for {owner}, and not {shown}; adopt what is in use"))
    }
}

pub fn conflict(blocks: &[Cidr]) -> Problem {
    Cause::Conflict.because(format!("{} overlaps another owner's block; `cidrctl whois` shows whose", listed(blocks)))
}
