//! Turns requests into edits: those of the pool that is named, and those that follow for the pools around it.

use std::collections::BTreeSet;

use cidrd::{CreatePoolRequest, DeletePoolRequest, PoolField, PoolSpec, Revision, Span, UpdatePoolRequest};

use super::draft::{Consent, Draft};
use crate::ledger::{
    Refusal, is_current,
    pool_rules::{self, covers},
    pool_state::PoolState,
    walk,
};

impl<'a> Draft<'a> {
    pub fn create(&mut self, request: CreatePoolRequest) -> Result<(), Refusal> {
        self.check_unused(&request.spec.name)?;
        self.is_strict |= request.absorb;
        self.put(request.spec, Consent { absorbs: request.absorb, ..Consent::default() })
    }

    pub fn check_unused(&self, name: &str) -> Result<(), Refusal> {
        match self.after(name) {
            Some(_) => Err(self.refuse(name, Refusal::PoolExists { space: self.space_name.into(), pool: name.into() })),
            None => Ok(()),
        }
    }

    pub fn update(&mut self, request: &UpdatePoolRequest) -> Result<(), Refusal> {
        let current = self.find(&request.spec.name, request.revision.as_ref())?.spec();
        let consent = Consent { absorbs: request.absorb, strands: request.allow_stranded_blocks, dissolves: false };
        self.is_strict |= request.absorb || request.reparent;
        self.put(updated(current, request), consent)
    }

    pub fn delete(&mut self, request: &DeletePoolRequest) -> Result<(), Refusal> {
        let state = self.find(&request.name, request.revision.as_ref())?;
        self.is_strict |= request.dissolve;
        self.remove(&request.name, Consent { dissolves: request.dissolve, ..Consent::default() });
        if request.dissolve { self.dissolve(state) } else { Ok(()) }
    }

    fn find(&self, name: &str, revision: Option<&Revision>) -> Result<&'a PoolState, Refusal> {
        let not_found = || Refusal::PoolNotFound { space: self.space_name.to_owned(), pool: name.to_owned() };
        let state = self.space.pool(name).ok_or_else(|| self.refuse(name, not_found()))?;
        match revision.filter(|expected| !is_current(expected, &state.pool.revision)) {
            Some(expected) => {
                Err(self
                    .refuse(name, Refusal::RevisionMismatch { subject: name.to_owned(), expected: expected.number() }))
            }
            None => Ok(state),
        }
    }

    /// The children go to the parent. So do the exclusions, or to the children if there is no parent.
    fn dissolve(&mut self, state: &'a PoolState) -> Result<(), Refusal> {
        let (space, PoolSpec { name, parent, .. }) = (self.space, state.spec());
        if space.is_subnet(state) && space.held_in(name) > 0 {
            // Its hosts would lose their mask and gateway.
            return Err(self.refuse(name, Refusal::PoolInUse { pool: name.clone(), held: space.held_in(name) }));
        }
        for child in BTreeSet::from_iter(space.delegations(name).map(|(_, child)| &child.spec().name)) {
            self.amend(child, |child| {
                child.parent.clone_from(parent);
                if parent.is_none() {
                    let inherited = exclusions_over(state, child);
                    exclude(child, inherited);
                }
            })?;
        }
        parent.iter().try_for_each(|parent| self.amend(parent, |it| exclude(it, exclusions_over(state, state.spec()))))
    }

    /// For a pool that moves up: the pools that it leaves give up its ranges, and it takes their exclusions along.
    pub fn leave_parents(&mut self, name: &str) -> Result<(), Refusal> {
        let (Some(before), Some(after)) = (self.before(name), self.after(name)) else { return Ok(()) };
        let ancestors = Vec::from_iter(self.space.lineage(name).skip(1));
        let is_new_parent = |state: &&PoolState| after.parent.as_ref() == Some(&state.spec().name);
        let left = ancestors.iter().position(is_new_parent).or(after.parent.is_none().then_some(ancestors.len()));
        let left = &ancestors[..left.unwrap_or(0)];
        if left.iter().any(|&state| self.space.is_subnet(state)) {
            // A slice that leaves its subnet is refused later, with the reason.
            return Ok(());
        }
        for state in left {
            let spec = state.spec();
            let ranges = walk::without(&spec.ranges, &before.ranges);
            let mut managed = spec.management.iter().flat_map(|management| &management.ranges);
            let problem = if ranges.is_empty() {
                Some("would have no range left; dissolve it instead".to_owned())
            } else {
                managed.find(|range| !ranges.contains(range)).map(|range| {
                    format!("has {range} from the program that manages it, which would put it back; change it there")
                })
            };
            if let Some(problem) = problem {
                return Err(self.refuse(name, Refusal::PoolMismatch { pool: spec.name.clone(), problem }));
            }
            self.amend(name, |moved| exclude(moved, exclusions_over(state, before)))?;
            self.amend(&spec.name, |left| {
                let is_given_up = |span: &Span| {
                    before.ranges.iter().any(|&it| span.overlaps(it)) && !ranges.iter().any(|&it| span.overlaps(it))
                };
                left.exclusions.retain(|span| !is_given_up(span));
                left.draining_ranges = walk::without(&left.draining_ranges, &before.ranges);
                left.ranges = ranges;
            })?;
        }
        Ok(())
    }

    /// Each pool that absorbs becomes the parent of the siblings in what it gains.
    pub fn absorb_siblings(&mut self) -> Result<(), Refusal> {
        let absorbing = self.edits.iter().filter(|(_, edit)| edit.consent.absorbs);
        let mut absorbing = Vec::from_iter(absorbing.map(|(name, _)| (self.lineage(name).count(), name.clone())));
        // Parents first, so that a sibling goes down through each new level.
        absorbing.sort();
        let placed = self.edits.values().filter_map(|edit| edit.spec.as_ref()).filter(|spec| self.is_placed_anew(spec));
        let placed = BTreeSet::from_iter(placed.map(|spec| spec.name.clone()));
        for (_, name) in absorbing {
            for sibling in self.siblings_inside(&name, &placed).map_err(|refusal| self.refuse(&name, refusal))? {
                self.amend(&sibling, |sibling| sibling.parent = Some(name.clone()))?;
            }
        }
        Ok(())
    }

    /// Those in `placed` were given their parent by the request, and keep it.
    fn siblings_inside(&self, name: &str, placed: &BTreeSet<String>) -> Result<BTreeSet<String>, Refusal> {
        let mut siblings = BTreeSet::new();
        let Some(spec) = self.after(name) else { return Ok(siblings) };
        for (range, other) in self.windows(name).into_iter().flat_map(|window| self.overlapping(window)) {
            let is_sibling = other.parent == spec.parent && other.name != name && !placed.contains(&other.name);
            if is_sibling
                && covers(spec, range)
                && siblings.insert(other.name.clone())
                && let Some(&outside) = other.ranges.iter().find(|&&range| !covers(spec, range))
            {
                return Err(Refusal::PoolPartlyInside { pool: other.name.clone(), inside: range, outside });
            }
        }
        Ok(siblings)
    }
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
    if request.reparent {
        spec.parent.clone_from(&request.spec.parent);
    }
    spec
}

/// The parts of a pool's exclusions that lie in the ranges of `spec`.
fn exclusions_over(state: &PoolState, spec: &PoolSpec) -> Vec<Span> {
    spec.ranges.iter().flat_map(|&range| state.exclusions_in(range)).collect()
}

fn exclude(spec: &mut PoolSpec, mut spans: Vec<Span>) {
    let known = BTreeSet::from_iter(spec.exclusions.iter().copied());
    spans.retain(|span| !known.contains(span));
    spec.exclusions.extend(spans);
}
