//! The commands on allocations.

use std::{sync::Arc, time::Duration};

use cidrd::{
    AdoptRequest, Adopted, AllocateRequest, Allocation, Block, BlockRequest, Cause, Change, Cidr, Event, EventKind,
    Labels, ReleaseOutcome, ReleaseRequest, Revision,
};

use super::{Call, Cursor, Ledger, Refusal, Write, choose::Chooser, expiry, is_current, space::Space};

const CONFLICTS_SHOWN: usize = 16;

/// What a request says of its owner.
struct Claim<'a> {
    space: &'a str,
    owner: &'a str,
    uid: &'a Option<String>,
    labels: &'a Labels,
    description: &'a str,
    ttl: Option<Duration>,
    revision: Option<&'a Revision>,
}

impl Ledger {
    pub fn get_allocation(&self, space: &str, owner: &str) -> Result<Arc<Allocation>, Refusal> {
        let not_found = || Refusal::AllocationNotFound { space: space.to_owned(), owner: owner.to_owned() };
        self.held_by(space, owner).ok_or_else(not_found)
    }

    /// `may_choose` limits the pools that are selected for a request that names none.
    pub fn allocate(
        &mut self,
        call: &Call,
        request: &AllocateRequest,
        may_choose: &dyn Fn(&str) -> bool,
    ) -> Result<Arc<Allocation>, Refusal> {
        let AllocateRequest { space, owner, uid, labels, description, .. } = request;
        let claim =
            Claim { space, owner, uid, labels, description, ttl: request.ttl, revision: request.revision.as_ref() };
        let Some(held) = self.held_by(space, owner) else {
            claim.check(None)?;
            let empty = Space::default();
            let last_held = self.released_owners.last_held(space, owner);
            let choices =
                Chooser::new(self.spaces.get(space).unwrap_or(&empty), request, last_held, may_choose).choose()?;
            let allocation = self.draft(call, &claim, None, choices.iter().map(|choice| choice.cidr));
            let cursors = choices.into_iter().filter_map(|choice| choice.cursor).collect();
            return Ok(self.grant(call, EventKind::Allocated, None, allocation, cursors));
        };
        let is_repeat = uid.is_none() || *uid == held.uid;
        if !is_repeat {
            claim.check(Some(&held))?;
        }
        if !satisfies(request, &held) {
            return Err(Refusal::OwnerConflict { owner: owner.clone(), held: held.cidrs().collect() });
        }
        if is_repeat {
            return Ok(held);
        }
        let allocation = self.draft(call, &claim, Some(&held), held.cidrs());
        Ok(self.grant(call, EventKind::Allocated, Some(held), allocation, Vec::new()))
    }

    pub fn adopt(&mut self, call: &Call, request: &AdoptRequest) -> Result<Adopted, Refusal> {
        let AdoptRequest { space, owner, uid, labels, description, .. } = request;
        let claim =
            Claim { space, owner, uid, labels, description, ttl: request.ttl, revision: request.revision.as_ref() };
        let held = self.held_by(space, owner);
        if request.keep_held
            && let Some(held) = held.as_ref().filter(|held| held.cidrs().any(|cidr| !request.blocks.contains(&cidr)))
        {
            return Err(Refusal::OwnerConflict { owner: owner.clone(), held: held.cidrs().collect() });
        }
        if request.refuse_overlap
            && let Some((cidr, block, holder)) = self.conflicts(request).next()
        {
            return Err(Refusal::BlockTaken { cidr, block, holder: holder.to_owned() });
        }
        let draft = self.draft(call, &claim, held.as_deref(), request.blocks.iter().copied());
        let allocation = match held {
            Some(held) if is_unchanged(&held, &draft) => held,
            held => {
                claim.check(held.as_deref())?;
                self.grant(call, EventKind::Adopted, held, draft, Vec::new())
            }
        };
        let conflicts = self.conflicts(request).take(CONFLICTS_SHOWN);
        Ok(Adopted::new(Allocation::clone(&allocation), conflicts.map(|(_, block, holder)| (block, holder.to_owned()))))
    }

    /// Each of the request's blocks that overlaps another owner's, with that block and its holder.
    fn conflicts<'a>(&'a self, request: &'a AdoptRequest) -> impl Iterator<Item = (Cidr, Cidr, &'a str)> {
        let held = self.spaces.get(&request.space).map(Space::held);
        let overlaps = request.blocks.iter().flat_map(move |&cidr| {
            held.into_iter()
                .flat_map(move |held| held.overlapping(cidr))
                .map(move |(block, holder)| (cidr, block, &**holder))
        });
        overlaps.filter(|(_, _, holder)| *holder != request.owner)
    }

    pub fn release(&mut self, call: &Call, request: &ReleaseRequest) -> ReleaseOutcome {
        let Some(held) = self.held_by(&request.space, &request.owner) else { return ReleaseOutcome::NotHeld };
        let allocation = Allocation::clone(&held);
        if (request.uid.is_some() && request.uid != held.uid)
            || request.revision.as_ref().is_some_and(|expected| !is_current(expected, &held.revision))
        {
            return ReleaseOutcome::Stale(allocation);
        }
        self.change_allocation(self.new_event(call, EventKind::Released), Change::Removed(held), Vec::new());
        ReleaseOutcome::Released(allocation)
    }

    pub fn held_by(&self, space: &str, owner: &str) -> Option<Arc<Allocation>> {
        self.spaces.get(space)?.allocations().get(owner)
    }

    /// The allocation as it would be with these blocks. What the request leaves out is kept.
    fn draft(
        &self,
        call: &Call,
        claim: &Claim,
        held: Option<&Allocation>,
        cidrs: impl Iterator<Item = Cidr>,
    ) -> Allocation {
        let new = || Allocation::new(claim.space.to_owned(), claim.owner.to_owned(), call.now);
        let mut allocation = held.cloned().unwrap_or_else(new);
        (allocation.revision, allocation.history_start) = (self.next_revision(), None);
        // A new incarnation did not ask for its predecessor's expiry, and may be a Node that must never lose its range.
        allocation.expiry.take_if(|_| claim.uid.is_some() && *claim.uid != allocation.uid);
        allocation.expiry = claim.ttl.map(|ttl| expiry::after(ttl, call.now)).or(allocation.expiry);
        if !claim.description.is_empty() {
            claim.description.clone_into(&mut allocation.description);
        }
        allocation.uid = claim.uid.clone().or(allocation.uid);
        if !claim.labels.is_empty() {
            allocation.labels = claim.labels.clone();
        }
        // A block that stays keeps its former pool, by which a repeated request may still ask for it.
        let kept = |cidr| held?.blocks.iter().find(|block| block.cidr == cidr).cloned();
        allocation.blocks = cidrs.map(|cidr| kept(cidr).unwrap_or_else(|| Block::from(cidr))).collect();
        allocation.blocks.shrink_to_fit();
        if let Some(space) = self.spaces.get(claim.space) {
            allocation.blocks.iter_mut().for_each(|block| space.describe(claim.owner, block));
            // New blocks take it out of the pause, whose end would have given it a full `ttl`.
            if held.is_some_and(|held| space.is_paused(held)) && !space.is_paused(&allocation) {
                expiry::extend(&mut allocation, call.now);
            }
        }
        allocation
    }

    fn grant(
        &mut self,
        call: &Call,
        kind: EventKind,
        before: Option<Arc<Allocation>>,
        after: Allocation,
        cursors: Vec<Cursor>,
    ) -> Arc<Allocation> {
        let after = Arc::new(after);
        self.change_allocation(self.new_event(call, kind), Change::replacing(before, after.clone()), cursors);
        after
    }

    pub(super) fn change_allocation(&mut self, mut event: Event, change: Change<Allocation>, cursors: Vec<Cursor>) {
        let subject = change.subject();
        let cooling_since = (!matches!(event.cause, Some(Cause::Transferred | Cause::MadePool))).then_some(event.time);
        let mut writes = self.in_space(&subject.space, |space| {
            cursors.iter().for_each(|cursor| space.move_cursor(cursor));
            space.set_allocation(&subject.owner, change.after().cloned(), cooling_since)
        });
        writes.extend(cursors.into_iter().map(Write::Cursor));
        event.allocation = Some(change);
        self.record(event, writes);
    }
}

impl Claim<'_> {
    /// Whether the request may change what is held. A delayed call with an old uid must never take an allocation
    /// back, so a request with a different uid must also give the current revision.
    fn check(&self, held: Option<&Allocation>) -> Result<(), Refusal> {
        if held.zip(self.revision).is_some_and(|(held, expected)| is_current(expected, &held.revision)) {
            return Ok(());
        }
        if let Some(held) = held
            && let (Some(held_uid), Some(uid)) = (&held.uid, self.uid)
            && held_uid != uid
        {
            return Err(Refusal::UidConflict {
                owner: held.owner.clone(),
                held: held.cidrs().collect(),
                held_uid: held_uid.clone(),
                revision: held.revision.number(),
            });
        }
        match self.revision {
            Some(expected) => {
                Err(Refusal::RevisionMismatch { subject: self.owner.to_owned(), expected: expected.number() })
            }
            None => Ok(()),
        }
    }
}

/// Whether an Adopt is a repeat. The same `ttl` again is no renewal.
fn is_unchanged(held: &Allocation, draft: &Allocation) -> bool {
    let ttl = |allocation: &Allocation| allocation.expiry.map(|expiry| expiry.ttl);
    held.cidrs().eq(draft.cidrs())
        && (&held.uid, &held.labels, &held.description, ttl(held))
            == (&draft.uid, &draft.labels, &draft.description, ttl(draft))
}

/// Whether the blocks that are held are the ones that a repeated request asks for.
fn satisfies(request: &AllocateRequest, held: &Allocation) -> bool {
    let agrees = |wanted: &BlockRequest, block: &Block| {
        let pool = wanted.pool.as_ref().or(request.pool.as_ref());
        wanted.family.is_none_or(|family| family == block.cidr.family())
            && wanted.prefix_length.is_none_or(|length| length == block.cidr.prefix_length())
            && wanted.cidr.is_none_or(|cidr| cidr == block.cidr)
            && (pool.is_none()
                || block.pool.is_none()
                || pool == block.pool.as_ref()
                || pool == block.former_pool.as_ref())
    };
    if request.blocks.is_empty() {
        return held.blocks.iter().all(|block| agrees(&BlockRequest::default(), block));
    }
    request.blocks.len() == held.blocks.len()
        && request.blocks.iter().zip(&held.blocks).all(|(wanted, block)| agrees(wanted, block))
}
