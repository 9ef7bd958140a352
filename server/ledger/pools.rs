//! The commands on pools.

use std::sync::Arc;

use cidrd::{
    Allocation, Change, Cidr, CreatePoolRequest, EventKind, Family, Pool, PoolField, PoolSpec, Revision, SavedPool,
    UpdatePoolRequest, cidr_index::CidrIndex,
};

use super::{
    Call, Cursor, Facts, Ledger, Refusal, Write, choose,
    free_space::Wanted,
    is_current, limits,
    pool_rules::{self, covers},
    pool_state::PoolState,
    space::Space,
};

impl Ledger {
    pub fn get_pool(&self, space: &str, name: &str) -> Result<Pool, Refusal> {
        let (space, state) = self.find_pool(space, name, None)?;
        Ok(space.report(state))
    }

    pub fn pool_spec(&self, space: &str, name: &str) -> Option<&PoolSpec> {
        Some(self.spaces.get(space)?.pool(name)?.spec())
    }

    pub fn cooling_in(&self, space: &str, name: &str, most: usize) -> Result<Vec<Cidr>, Refusal> {
        let (space, state) = self.find_pool(space, name, None)?;
        let cooling = state.spec().ranges.iter().flat_map(|&range| space.cooling().overlapping(range));
        Ok(cooling.map(|(block, _)| block.cidr).take(most).collect())
    }

    /// The innermost pool that contains `cidr`, then its parent, and so on up.
    pub fn pools_around(&self, space: &str, cidr: Cidr) -> Vec<&str> {
        let Some(space) = self.spaces.get(space) else { return Vec::new() };
        let lineage = space.home_of(cidr).into_iter().flat_map(|(_, home)| space.lineage(&home.spec().name));
        lineage.map(|state| &*state.spec().name).collect()
    }

    /// The pools that have a range wholly inside `cidr`.
    pub fn pools_covered_by(&self, space: &str, cidr: Cidr) -> impl Iterator<Item = &str> {
        let ranges = self.spaces.get(space).into_iter().flat_map(move |space| space.ranges_overlapping(cidr));
        ranges.filter(move |&(range, _)| cidr.contains(range)).map(|(_, state)| &*state.spec().name)
    }

    /// The allocations with a block that overlaps `range` and is in no pool, each with that block.
    pub fn holders_outside_pools(&self, space: &str, range: Cidr) -> impl Iterator<Item = (Cidr, &Allocation)> {
        self.spaces.get(space).into_iter().flat_map(move |space| {
            let strays = space.held().overlapping(range).filter(|&(block, _)| space.home_of(block).is_none());
            strays.filter_map(|(block, owner)| Some((block, &**space.allocations().get(owner)?)))
        })
    }

    pub fn create_pool(&mut self, call: &Call, request: CreatePoolRequest) -> Result<SavedPool, Refusal> {
        let CreatePoolRequest { mut spec, carve, .. } = request;
        let empty = Space::default();
        let space = self.spaces.get(&spec.space).unwrap_or(&empty);
        if space.pool(&spec.name).is_some() {
            return Err(Refusal::PoolExists { space: spec.space, pool: spec.name });
        }
        let cursors = self.carve(&spec, &carve)?;
        spec.ranges.extend(cursors.iter().map(|cursor| cursor.last));
        pool_rules::validate(&mut spec)?;
        pool_rules::check_nesting(space, &spec)?;
        check_taken_from_parent(space, &spec, None)?;
        Ok(self.save_pool(call, None, spec, cursors))
    }

    pub fn update_pool(&mut self, call: &Call, request: UpdatePoolRequest) -> Result<SavedPool, Refusal> {
        let (space, state) = self.find_pool(&request.spec.space, &request.spec.name, request.revision.as_ref())?;
        let mut spec = updated(state.spec(), &request);
        pool_rules::validate(&mut spec)?;
        if spec == *state.spec() {
            return Ok(saved(space.report(state)));
        }
        pool_rules::check_nesting(space, &spec)?;
        check_taken_from_parent(space, &spec, Some(state.spec()))?;
        if let Some((range, child)) = space.delegations(&spec.name).find(|&(range, _)| !covers(&spec, range)) {
            return Err(Refusal::PoolHasChildren { pool: spec.name.clone(), child: child.spec().name.clone(), range });
        }
        for &range in
            state.spec().ranges.iter().filter(|&&range| !request.allow_stranded_blocks && !covers(&spec, range))
        {
            if let Some((block, holder)) = space.held().within(range).find(|&(block, _)| !covers(&spec, block)) {
                return Err(Refusal::RangeInUse { range, block, holder: holder.to_string() });
            }
        }
        let is_draining =
            |range: Cidr| spec.draining || spec.draining_ranges.iter().any(|draining| draining.contains(range));
        let open_child =
            space.delegations(&spec.name).find(|(range, child)| is_draining(*range) && !child.spec().draining);
        let warning =
            open_child.map(|(range, _)| format!("the child pool with {range} goes on granting; drain it too"));
        let mut saved = self.save_pool(call, Some(state.pool.clone()), spec, Vec::new());
        saved.warnings.extend(warning);
        Ok(saved)
    }

    pub fn delete_pool(
        &mut self,
        call: &Call,
        space_name: &str,
        name: &str,
        revision: Option<&Revision>,
    ) -> Result<(), Refusal> {
        let (space, state) = self.find_pool(space_name, name, revision)?;
        if let Some((range, child)) = space.delegations(name).next() {
            return Err(Refusal::PoolHasChildren { pool: name.to_owned(), child: child.spec().name.clone(), range });
        }
        let held = space.report(state).usage.iter().map(|usage| usage.held).sum();
        if held > 0 {
            return Err(Refusal::PoolInUse { pool: name.to_owned(), held });
        }
        let change = Change::Removed(state.pool.clone());
        self.in_space(space_name, |space| space.set_pool(name, None));
        self.record_pool(call, EventKind::PoolDeleted, change, Vec::new());
        Ok(())
    }

    fn find_pool(&self, space: &str, name: &str, revision: Option<&Revision>) -> Result<(&Space, &PoolState), Refusal> {
        let found = self.spaces.get(space).and_then(|space| Some((space, space.pool(name)?)));
        let (space, state) =
            found.ok_or_else(|| Refusal::PoolNotFound { space: space.to_owned(), pool: name.to_owned() })?;
        match revision.filter(|expected| !is_current(expected, &state.pool.revision)) {
            Some(expected) => Err(Refusal::RevisionMismatch { subject: name.to_owned(), expected: expected.number() }),
            None => Ok((space, state)),
        }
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
            let (_, parent) = self.find_pool(&spec.space, parent, None)?;
            choose::check_open(parent.spec(), family)?;
            let last = choose::next_block(parent, &Wanted { family, length, avoid: &avoid })?;
            Ok(Cursor { space: spec.space.clone(), pool: parent.spec().name.clone(), last })
        };
        sizes.iter().map(carve_one).collect()
    }

    fn save_pool(&mut self, call: &Call, before: Option<Arc<Pool>>, spec: PoolSpec, cursors: Vec<Cursor>) -> SavedPool {
        let pool = Arc::new(Pool::new(spec, self.next_revision()));
        let (name, was_paused) = (&pool.spec.name, before.as_ref().is_some_and(|before| before.spec.paused));
        let (report, mut writes) = self.in_space(&pool.spec.space, |space| {
            let waiting = if was_paused { space.expiring_in(name) } else { Default::default() };
            space.set_pool(name, Some(pool.clone()));
            cursors.iter().for_each(|cursor| space.move_cursor(cursor));
            (space.pool(name).map(|state| space.report(state)), space.extend_resumed(waiting, call.now))
        });
        writes.extend(cursors.into_iter().map(Write::Cursor));
        let kind = if before.is_some() { EventKind::PoolUpdated } else { EventKind::PoolCreated };
        self.record_pool(call, kind, Change::replacing(before, pool), writes);
        saved(report.unwrap_or_default())
    }

    fn record_pool(&mut self, call: &Call, kind: EventKind, change: Change<Pool>, writes: Vec<Write>) {
        let mut event = self.new_event(call, kind);
        event.pool = Some(change);
        self.record(event, writes);
    }
}

impl Facts {
    /// Checks imported pools by the same rules as CreatePool.
    pub fn check_pools(&mut self) -> Result<(), Refusal> {
        let mut spaces = std::collections::BTreeMap::<String, Space>::new();
        let mut waiting: Vec<&mut Pool> = self.pools.iter_mut().collect();
        while !waiting.is_empty() {
            let has_parent = |spec: &PoolSpec| {
                spec.parent
                    .as_ref()
                    .is_none_or(|parent| spaces.get(&spec.space).is_some_and(|s| s.pool(parent).is_some()))
            };
            let mut ready: Vec<_> = waiting.extract_if(.., |pool| has_parent(&pool.spec)).collect();
            // If none is ready, check one anyway, to have its missing parent reported.
            ready.extend(if ready.is_empty() { waiting.pop() } else { None });
            for pool in ready {
                pool_rules::validate(&mut pool.spec)?;
                let space = spaces.entry(pool.spec.space.clone()).or_default();
                if space.pool(&pool.spec.name).is_some() {
                    return Err(Refusal::PoolExists { space: pool.spec.space.clone(), pool: pool.spec.name.clone() });
                }
                pool_rules::check_nesting(space, &pool.spec)?;
                space.index_pool(Arc::new(pool.clone()));
            }
        }
        Ok(())
    }
}

fn saved(pool: Pool) -> SavedPool {
    let mut saved = SavedPool::default();
    saved.warnings = pool_rules::warnings(&pool);
    saved.pool = pool;
    saved
}

/// The settings after an update. A removed range takes its gateway and its drain with it, unless the update sets those.
fn updated(current: &PoolSpec, request: &UpdatePoolRequest) -> PoolSpec {
    let mut spec = current.clone();
    if request.fields.contains(&PoolField::Ranges) {
        let ranges = &request.spec.ranges;
        spec.draining_ranges.retain(|range| ranges.contains(range));
        spec.gateways = pool_rules::gateways_after(current, ranges);
        spec.management.iter_mut().for_each(|management| management.ranges.retain(|range| ranges.contains(range)));
    }
    request.fields.iter().for_each(|&field| spec.copy_field(field, &request.spec));
    spec
}

/// Carving is a grant: the parent must be open, and what a child gains must not be held.
fn check_taken_from_parent(space: &Space, spec: &PoolSpec, before: Option<&PoolSpec>) -> Result<(), Refusal> {
    let Some(parent) = spec.parent.as_ref().and_then(|parent| space.pool(parent)) else { return Ok(()) };
    let is_gained = |cidr: Cidr| before.is_none_or(|before| !covers(before, cidr));
    for &cidr in spec.ranges.iter().filter(|&&range| is_gained(range)) {
        choose::check_open(parent.spec(), cidr.family())?;
        if let Some(range) = parent.spec().draining_ranges.iter().find(|range| range.overlaps(cidr)) {
            return Err(Refusal::BlockUnavailable { cidr, why: format!("is in the draining range {range}") });
        }
        if let Some((cooling, _)) = space.cooling().overlapping(cidr).find(|(block, _)| is_gained(block.cidr)) {
            return Err(Refusal::BlockUnavailable {
                cidr,
                why: format!("overlaps {}, which is cooling down", cooling.cidr),
            });
        }
        if let Some((block, holder)) = space.held().overlapping(cidr).find(|&(block, _)| is_gained(block)) {
            return Err(Refusal::BlockTaken { cidr, block, holder: holder.to_string() });
        }
    }
    Ok(())
}
