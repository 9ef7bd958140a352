//! What to do about one AddressPool.

use cidrd::{
    Cidr, CreatePoolRequest, DeletePoolRequest, Operation, Pool, PoolField, PoolKind, PoolSpec, Reason,
    UpdatePoolRequest,
    pool_document::{PoolDocument, add_missing},
    wire::{listed, strings},
};
use serde_json::json;

use super::{
    objects::{ADDRESS_POOL, AddressPool, AddressPoolStatus},
    problem::{Cause, Problem, conditions},
    step::{Call, Decision, Pass, Stop},
    view::{Place, View},
};
use crate::kube::custom::Write;

const FINALIZER: &str = "cidrd.io/protect-pool";
/// Names the manager that the pool may be taken from. It is removed once that is done.
const TAKE_OVER: &str = "cidrd.io/take-over";
/// The ranges that the server chose. They are not kept in the status alone, since a move drops that.
const CARVED: &str = "cidrd.io/carved";
/// How many of those who are left a message names.
pub const HOLDERS_SHOWN: usize = 5;

pub fn decide(view: &View, object: &AddressPool, pass: &Pass) -> Decision {
    let place = view.identity.place_of(object);
    let Some(current) = &pass.pool else { return Call::ReadPool { space: place.space, name: place.name }.into() };
    let subject = Subject { view, object, pass, current: current.as_ref(), place };
    let outcome = match &pass.refusals[..] {
        // The pool could not even be read.
        [refusal, ..] if current.is_none() && refusal.reason == Reason::PermissionDenied && !object.is_deleted() => {
            Err(Problem::from(refusal).into())
        }
        _ if object.is_deleted() => subject.delete(),
        _ => subject.keep(),
    };
    Decision::of(outcome, |problem| subject.write_status(problem))
}

/// Whether claims may take the server's pool to be the one that the object means, and not a namesake.
pub fn is_meant(view: &View, object: &AddressPool, pool: &PoolSpec) -> bool {
    let is_own = pool.management.as_ref() == Some(&view.identity.management(object.name()));
    let has_same_ranges = |document: PoolDocument| {
        let ranges = document.ranges.iter().copied().chain(carved(object, &document));
        document.kind == pool.kind && ranges.eq(pool.ranges.iter().copied())
    };
    is_own || object.spec.document(&pool.space, &pool.name).is_none_or(|it| it.is_ok_and(has_same_ranges))
}

/// What was carved for the pool before, if that still fits the document.
fn carved(object: &AddressPool, document: &PoolDocument) -> Vec<Cidr> {
    let ranges = object.annotation(CARVED).unwrap_or_default().split(',').filter_map(|it| it.trim().parse().ok());
    let ranges: Vec<Cidr> = ranges.collect();
    let fits = ranges.iter().map(|range| (range.family(), range.prefix_length())).eq(document.carve.iter().copied());
    if fits { ranges } else { Vec::new() }
}

struct Subject<'a> {
    view: &'a View,
    object: &'a AddressPool,
    pass: &'a Pass,
    place: Place,
    current: Option<&'a Pool>,
}

impl Subject<'_> {
    fn keep(&self) -> Result<(), Stop> {
        if !self.object.has_finalizer(FINALIZER) {
            return Err(Call::set_finalizer(ADDRESS_POOL, self.object, FINALIZER, true).into());
        }
        match (self.document()?, self.current) {
            (Some(document), None) => self.create(document)?,
            (Some(document), Some(current)) => self.update(document, current)?,
            (None, Some(current)) => self.let_go(current)?,
            (None, None) => {
                let Place { space, name } = &self.place;
                let problem = format!("there is no pool {name:?} in space {space:?}; create it, or give ranges here");
                return Err(Cause::PoolNotFound.because(problem).into());
            }
        }
        if self.current.is_some_and(|pool| pool.spec.paused) && !self.object.spec.declares_a_pause() {
            let resume = self.resume_command();
            let problem = format!("the pool is paused; once all that is in use there is recorded, run `{resume}`");
            return Err(Cause::PoolPaused.because(problem).into());
        }
        Ok(())
    }

    fn document(&self) -> Result<Option<PoolDocument>, Problem> {
        let refused = |error: &dyn ToString| Cause::Refused.because(error.to_string());
        if let Some(selector) = self.object.spec.namespace_selector.clone() {
            kube::core::Selector::try_from(selector)
                .map_err(|error| refused(&format!("namespaceSelector: {error}")))?;
        }
        let document = self.object.spec.document(&self.place.space, &self.place.name);
        let Some(document) = document.transpose().map_err(|error| refused(&error))? else { return Ok(None) };
        let parent = document.parent.clone().map(|name| Place { name, space: self.place.space.clone() });
        let is_in_blocks = |it| self.view.server_pools.get(&it).is_some_and(|it| it.spec.kind == PoolKind::Blocks);
        if document.has_spans() && parent.is_none_or(is_in_blocks) {
            return Err(refused(&"FIRST-LAST is for a child of an address pool; write CIDRs"));
        }
        Ok(Some(document))
    }

    fn create(&self, document: PoolDocument) -> Result<(), Stop> {
        let carved = carved(self.object, &document);
        let mut request = CreatePoolRequest::from(document);
        if !carved.is_empty() {
            request.carve.clear();
            request.spec.ranges.extend(carved);
        }
        request.spec.management = Some(self.view.identity.management(self.object.name()));
        if self.view.has_lost(self.object) {
            // Other clusters and hosts may share it, and have yet to record what they use.
            request.spec.paused = true;
            request.absorb = request.spec.parent.is_some() && request.carve.is_empty();
            // Its parent has been drained since it was made. The next pass ends this pool's drain, as drift.
            if matches!(&self.pass.refusals[..], [refusal] if refusal.reason == Reason::PoolDraining) {
                request.spec.draining = true;
                return Err(Call::change(request, &[ADDRESS_POOL.seen(self.object)]).into());
            }
        }
        Err(self.change(request))
    }

    fn update(&self, mut document: PoolDocument, current: &Pool) -> Result<(), Stop> {
        let manager = manager_of(&current.spec);
        if !self.manages(current) && self.object.annotation(TAKE_OVER) != Some(&manager) {
            let name = self.object.name();
            return Err(Cause::ManagedElsewhere
                .because(format!(
                    "the pool exists, and is managed by {manager}; to use it as it is, leave out its settings here; to \
                     take it over, run `kubectl annotate addresspool {name} --overwrite '{TAKE_OVER}={manager}'`"
                ))
                .into());
        }
        document.paused = Some(current.spec.paused || document.paused == Some(true));
        let declared = document.ranges.len();
        // With no manager, nothing is kept that another manager had added.
        let mut unmanaged = current.spec.clone();
        unmanaged.management = None;
        let mut wanted = document.applied_to(&unmanaged).map_err(|error| Cause::Refused.because(error.to_string()))?;
        wanted.management = Some(self.view.identity.management(self.object.name()));
        let (mut fields, reparent) = (current.spec.differences(&wanted), wanted.parent != current.spec.parent);
        if fields.is_empty() && !reparent {
            return self.annotate(&wanted.ranges[declared..]);
        }
        let has_new_ranges = fields.contains(&PoolField::Ranges);
        if has_new_ranges {
            // Otherwise the server drops those of a range that goes.
            add_missing(&mut fields, [PoolField::Gateways, PoolField::DrainingRanges]);
        }
        let mut request = UpdatePoolRequest::new(wanted, fields);
        (request.revision, request.reparent) = (Some(current.revision.clone()), reparent);
        // A backup can predate a range, whose blocks have then been recorded in the parent.
        request.absorb = has_new_ranges && current.spec.paused && self.view.has_lost(self.object);
        Err(self.change(request))
    }

    fn annotate(&self, carved: &[Cidr]) -> Result<(), Stop> {
        let carved = Some(listed(carved)).filter(|text| !text.is_empty());
        if self.object.annotation(CARVED) == carved.as_deref() && self.object.annotation(TAKE_OVER).is_none() {
            return Ok(());
        }
        let patch = json!({"metadata": {"annotations": {CARVED: carved, TAKE_OVER: null}}});
        Err(Call::Write(ADDRESS_POOL.seen(self.object), Write::Patch(patch)).into())
    }

    /// An object that only refers to a pool does not manage it, even if it once did.
    fn let_go(&self, current: &Pool) -> Result<(), Stop> {
        let mut unmanaged = current.spec.clone();
        unmanaged.management.take_if(|_| self.manages(current));
        UpdatePoolRequest::between(current, unmanaged).map_or(Ok(()), |request| Err(self.change(request)))
    }

    fn delete(&self) -> Result<(), Stop> {
        let claims = self.view.claims_in(self.object.name());
        if claims.len() > 0 {
            // The claims cannot be recorded again without their pool.
            if let (Ok(Some(document)), None, []) = (self.document(), self.current, &self.pass.refusals[..]) {
                self.create(document)?;
            }
            return Err(left(claims.len() as u64, claims.map(|id| self.view.identity.owner(id))).into());
        }
        let Some(current) = self.current.filter(|pool| self.manages(pool) && !self.object.spec.settings.is_empty())
        else {
            self.current.map_or(Ok(()), |current| self.let_go(current))?;
            let call = Call::set_finalizer(ADDRESS_POOL, self.object, FINALIZER, false);
            return if self.object.has_finalizer(FINALIZER) { Err(call.into()) } else { Ok(()) };
        };
        let Place { space, name } = self.place.clone();
        let held = current.usage.iter().map(|usage| usage.held).sum();
        if held > 0 {
            let holders = self.pass.holders.as_ref().ok_or(Call::ReadHoldersInPool { space, name })?;
            return Err(left(held, holders.allocations.iter().map(|it| it.owner.clone())).into());
        }
        if current.spec.paused && !self.object.spec.declares_a_pause() {
            let resume = self.resume_command();
            let problem = format!("the pool is paused, so it may only seem empty; deletion waits for `{resume}`");
            return Err(Cause::InUse.because(problem).into());
        }
        let mut request = DeletePoolRequest::new(space, name);
        request.revision = Some(current.revision.clone());
        Err(self.change(request))
    }

    fn change(&self, operation: impl Into<Operation>) -> Stop {
        match self.pass.refusals.last() {
            Some(refusal) => Problem::from(refusal).into(),
            None => Call::change(operation, &[ADDRESS_POOL.seen(self.object)]).into(),
        }
    }

    fn manages(&self, pool: &Pool) -> bool {
        pool.spec.management.as_ref() == Some(&self.view.identity.management(self.object.name()))
    }

    fn resume_command(&self) -> String {
        match &self.place {
            Place { space, name } if space == cidrd::DEFAULT_SPACE => format!("cidrctl pool resume {name}"),
            Place { space, name } => format!("cidrctl pool resume {name} --space {space}"),
        }
    }

    fn write_status(&self, problem: Option<&Problem>) -> Option<Call> {
        let (before, generation) = (&self.object.status, self.object.metadata.generation.unwrap_or_default());
        // The old epoch is what makes the next try a rebuild too.
        let is_rebuilt = self.current.is_some() && (self.pass.refusals.is_empty() || before.epoch.is_none());
        let status = AddressPoolStatus {
            observed_generation: generation,
            epoch: if is_rebuilt { Some(self.view.epoch.clone()) } else { before.epoch.clone() },
            ranges: self.current.map(|pool| strings(&pool.spec.ranges)).unwrap_or_default(),
            usage: self.current.iter().flat_map(|pool| &pool.usage).map(Into::into).collect(),
            conditions: conditions(problem, generation, &before.conditions, &self.pass.now),
        };
        // A list of who is left changes as often as the usage does.
        let is_same_wait = |problem: &Problem| {
            problem.cause == Cause::InUse && before.conditions.iter().any(|it| it.reason == Cause::InUse.as_str())
        };
        let is_urgent = (generation, &status.epoch, &status.ranges)
            != (before.observed_generation, &before.epoch, &before.ranges)
            || (status.conditions != before.conditions && !problem.is_some_and(is_same_wait));
        let is_due = is_urgent || (self.pass.may_write_usage && status != *before);
        is_due.then(|| Call::Write(ADDRESS_POOL.seen(self.object), Write::Status(json!(status))))
    }
}

fn manager_of(pool: &PoolSpec) -> String {
    let of_file = || pool.labels.get(cidrd::kubernetes::PLAN_LABEL).map(|name| format!("plan/{name}"));
    pool.management.as_ref().map(|it| it.manager.clone()).or_else(of_file).unwrap_or("cidrctl".into())
}

fn left(count: u64, owners: impl Iterator<Item = String>) -> Problem {
    let owners = Vec::from_iter(owners.take(HOLDERS_SHOWN));
    let more = if count > owners.len() as u64 { format!(" ({count} in all)") } else { String::new() };
    Cause::InUse.because(format!("deletion waits until the pool is empty; still held by: {}{more}", listed(owners)))
}
