//! The commands on pools.
//!
//! A command puts its edits in a [`Draft`], which is checked as a whole: the pools must nest, and addresses may change
//! pools only where that is safe. So only the result of several edits has to be a valid plan.

mod commit;
mod draft;
mod edits;
mod handover;
mod nesting;
mod safeguards;

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
};

use cidrd::{
    AppliedPools, ApplyPoolsRequest, Cause, Change, Cidr, CreatePoolRequest, DeletePoolRequest, EventKind, Family,
    PoolSpec, SavedPool, UpdatePoolRequest, cidr_index::CidrIndex,
};

use self::draft::Draft;
use super::{Call, Cursor, Facts, Ledger, Refusal, choose, free_space::Wanted, limits, pool_rules, space::Space};

/// How the owners of Nodes, of the CNI plugin and of what was taken over from other allocators start. Not all have a uid.
const PROGRAMS: [&str; 6] = ["node/", "cni/", "cni-block/", "cni-stable/", "in-cluster/", "whereabouts/"];

impl Ledger {
    /// With a reservation, run it in a transaction, which undoes the release if the pool is refused.
    pub fn create_pool(&mut self, call: &Call, request: CreatePoolRequest) -> Result<SavedPool, Refusal> {
        let (space, name) = key(&request.spec);
        self.add_pool(call, request).map_err(|refusal| refusal.for_call_on(&name))?;
        self.saved(&space, &name)
    }

    pub fn update_pool(&mut self, call: &Call, request: UpdatePoolRequest) -> Result<SavedPool, Refusal> {
        let PoolSpec { space, name, .. } = &request.spec;
        let edit = |draft: &mut Draft| draft.update(&request).and_then(|()| draft.leave_parents(name));
        self.reshape(call, space, Vec::new(), edit).map_err(|refusal| refusal.for_call_on(name))?;
        self.saved(space, name)
    }

    pub fn delete_pool(&mut self, call: &Call, request: &DeletePoolRequest) -> Result<(), Refusal> {
        let outcome = self.reshape(call, &request.space, Vec::new(), |draft| draft.delete(request));
        outcome.map_err(|refusal| refusal.for_call_on(&request.name))
    }

    /// Run it in a transaction, which undoes the first spaces and carves if a later one is refused.
    pub fn apply_pools(&mut self, call: &Call, request: ApplyPoolsRequest) -> Result<AppliedPools, Refusal> {
        let created = Vec::from_iter(request.create.iter().map(|request| key(&request.spec)));
        let updated = Vec::from_iter(request.update.iter().map(|request| key(&request.spec)));
        let (at_once, afterwards) = by_when_ranges_are_known(request.create);
        let mut spaces = BTreeMap::<String, ApplyPoolsRequest>::new();
        at_once.into_iter().for_each(|it| spaces.entry(it.spec.space.clone()).or_default().create.push(it));
        request.update.into_iter().for_each(|it| spaces.entry(it.spec.space.clone()).or_default().update.push(it));
        request.delete.into_iter().for_each(|it| spaces.entry(it.space.clone()).or_default().delete.push(it));
        for (space, requests) in spaces {
            self.reshape(call, &space, Vec::new(), |draft| {
                draft.is_strict = true;
                requests.create.into_iter().try_for_each(|request| draft.create(request))?;
                requests.update.iter().try_for_each(|request| draft.update(request))?;
                requests.delete.iter().try_for_each(|request| draft.delete(request))
            })?;
        }
        afterwards.into_iter().try_for_each(|request| self.add_pool(call, request))?;

        let saved = |keys: Vec<(String, String)>| -> Result<Vec<_>, Refusal> {
            keys.iter().map(|(space, name)| self.saved(space, name)).collect()
        };
        let mut applied = AppliedPools::default();
        (applied.created, applied.updated) = (saved(created)?, saved(updated)?);
        Ok(applied)
    }

    fn add_pool(&mut self, call: &Call, mut request: CreatePoolRequest) -> Result<(), Refusal> {
        let (space, name) = key(&request.spec);
        let refuse = |refusal: Refusal| refusal.in_pool(&space, &name);
        self.spaces.get(&space).into_iter().try_for_each(|it| Draft::new(&space, it).check_unused(&name))?;
        if let Some(owner) = &request.reservation {
            self.take_reservation(call, owner, &mut request.spec).map_err(refuse)?;
        }
        let cursors = self.carve(&request.spec, &request.carve).map_err(refuse)?;
        request.spec.ranges.extend(cursors.iter().map(|cursor| cursor.last));
        self.reshape(call, &space, cursors, |draft| draft.create(request))
    }

    /// Releases an owner with no cooldown, and gives its blocks to a pool as ranges.
    fn take_reservation(&mut self, call: &Call, owner: &str, spec: &mut PoolSpec) -> Result<(), Refusal> {
        let held = self.get_allocation(&spec.space, owner)?;
        let parent = held.blocks.first().and_then(|block| block.pool.clone());
        let problem = if held.uid.is_some() || PROGRAMS.iter().any(|prefix| owner.starts_with(prefix)) {
            "belongs to a program that uses its blocks, and the pool would grant their addresses again"
        } else if held.blocks.iter().any(|block| block.conflict) {
            "has a block that another owner holds too; end that conflict first"
        } else if held.blocks.iter().any(|block| block.pool != parent) {
            "has blocks in different pools, and a pool has one parent"
        } else if spec.parent.is_some() && spec.parent != parent {
            "has its blocks in another pool than the parent that is named; leave the parent out"
        } else {
            spec.parent = parent;
            spec.ranges.extend(held.cidrs());
            let mut event = self.new_event(call, EventKind::Released);
            event.cause = Some(Cause::MadePool);
            self.change_allocation(event, Change::Removed(held), Vec::new());
            return Ok(());
        };
        Err(Refusal::invalid("reservation", format!("{owner:?} {problem}")))
    }

    /// Chooses a child's ranges as its parent would choose blocks.
    fn carve(&self, spec: &PoolSpec, sizes: &[(Family, u8)]) -> Result<Vec<Cursor>, Refusal> {
        limits::one_per_family("carve", sizes.iter().map(|&(family, _)| family))?;
        // No request could name a range inside this one.
        let ipv4_mapped = Cidr::from_bits(Family::Ipv6, 0xffff << 32, 96);
        let avoid: CidrIndex<()> = spec.ranges.iter().chain([&ipv4_mapped]).map(|&range| (range, ())).collect();
        let carve_one = |&(family, length): &(Family, u8)| {
            limits::prefix_length("carve.prefix_length", family, length)?;
            let parent = spec.parent.as_ref().ok_or_else(|| Refusal::invalid("parent", "is required with carve"))?;
            let (_, parent) = self.find_pool(&spec.space, parent)?;
            choose::check_open(parent.spec(), family)?;
            let last = choose::next_block(parent, &Wanted { family, length, avoid: &avoid })?;
            Ok(Cursor { space: spec.space.clone(), pool: parent.spec().name.clone(), last })
        };
        sizes.iter().map(carve_one).collect()
    }

    fn saved(&self, space: &str, name: &str) -> Result<SavedPool, Refusal> {
        let (space, state) = self.find_pool(space, name)?;
        let mut saved = SavedPool::default();
        saved.pool = space.report(state);
        saved.warnings = pool_rules::warnings(&saved.pool);
        let mut drained = pool_rules::draining_ranges(state.spec()).iter().flat_map(|&it| space.children_in(name, it));
        let open_child = drained.find(|(_, child)| !child.spec().draining);
        let warning =
            open_child.map(|(range, _)| format!("the child pool with {range} goes on granting; drain it too"));
        saved.warnings.extend(warning);
        Ok(saved)
    }
}

fn key(spec: &PoolSpec) -> (String, String) {
    (spec.space.clone(), spec.name.clone())
}

/// The pools whose ranges are given, and then the others with the pools below them, in the order to make them in:
/// parents first, carves after their siblings and largest first, and otherwise by name. So the order of a request
/// changes nothing.
fn by_when_ranges_are_known(requests: Vec<CreatePoolRequest>) -> (Vec<CreatePoolRequest>, Vec<CreatePoolRequest>) {
    let by_name = BTreeMap::from_iter(requests.iter().map(|it| ((&it.spec.space, &it.spec.name), it)));
    let levels = Vec::from_iter(requests.iter().map(|request| {
        let parent = |it: &&CreatePoolRequest| by_name.get(&(&it.spec.space, it.spec.parent.as_ref()?)).copied();
        let lineage = Vec::from_iter(iter::successors(Some(request), parent).take(limits::DEPTH));
        lineage.iter().any(|it| !it.carve.is_empty() || it.reservation.is_some()).then_some(lineage.len())
    }));
    let (mut at_once, mut afterwards) = (Vec::new(), Vec::new());
    for (request, level) in requests.into_iter().zip(levels) {
        match level {
            Some(level) => afterwards.push((level, request)),
            None => at_once.push(request),
        }
    }
    afterwards.sort_by_cached_key(|(level, it)| (*level, BTreeSet::from_iter(it.carve.clone()), key(&it.spec)));
    (at_once, afterwards.into_iter().map(|(_, request)| request).collect())
}

impl Facts {
    /// Checks imported pools by the same rules as CreatePool.
    pub fn check_pools(&mut self) -> Result<(), Refusal> {
        self.pools.iter_mut().try_for_each(|pool| pool_rules::validate(&mut pool.spec))?;
        let (empty, mut drafts) = (Space::default(), BTreeMap::new());
        for spec in self.pools.iter().map(|pool| &pool.spec) {
            drafts.entry(&spec.space).or_insert_with(|| Draft::new(&spec.space, &empty)).create(spec.clone().into())?;
        }
        drafts.values().try_for_each(Draft::check_nesting)
    }
}
