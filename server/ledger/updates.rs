//! The commands on an allocation that leave its blocks held.

use std::sync::Arc;

use cidrd::{Allocation, Cause, Change, EventKind, Revision, TransferRequest, UpdateAllocationRequest};

use super::{Call, Ledger, Refusal, expiry, is_current};

impl Ledger {
    pub fn update_allocation(
        &mut self,
        call: &Call,
        request: UpdateAllocationRequest,
    ) -> Result<Arc<Allocation>, Refusal> {
        let held = self.get_allocation(&request.space, &request.owner)?;
        check_precondition(&held, &request.uid, &request.revision)?;
        let mut updated = Allocation::clone(&held);
        updated.labels = request.labels.unwrap_or(updated.labels);
        updated.description = request.description.unwrap_or(updated.description);
        updated.expiry = request.ttl.map_or(updated.expiry, |ttl| ttl.map(|ttl| expiry::after(ttl, call.now)));
        if updated == *held {
            return Ok(held);
        }
        let mut event = self.new_event(call, EventKind::Adopted);
        (event.cause, updated.revision, updated.history_start) = (Some(Cause::Updated), event.revision.clone(), None);
        let updated = Arc::new(updated);
        self.change_allocation(event, Change::Updated { before: held, after: updated.clone() }, Vec::new());
        Ok(updated)
    }

    /// Two events of the types that every client knows. Run it in a transaction, which stores them together.
    pub fn transfer(&mut self, call: &Call, request: TransferRequest) -> Result<Arc<Allocation>, Refusal> {
        let TransferRequest { space, owner, new_owner, .. } = &request;
        let held = self.get_allocation(space, owner)?;
        check_precondition(&held, &request.uid, &request.revision)?;
        if let Some(theirs) = self.held_by(space, new_owner) {
            return Err(Refusal::OwnerConflict { owner: new_owner.clone(), held: theirs.cidrs().collect() });
        }
        let mut event = self.new_event(call, EventKind::Released);
        (event.cause, event.other_owner) = (Some(Cause::Transferred), Some(new_owner.clone()));
        self.change_allocation(event, Change::Removed(held.clone()), Vec::new());

        let mut event = self.new_event(call, EventKind::Adopted);
        (event.cause, event.other_owner) = (Some(Cause::Transferred), Some(owner.clone()));
        let mut moved = Allocation::new(space.clone(), new_owner.clone(), call.now);
        (moved.blocks, moved.labels, moved.description) =
            (held.blocks.clone(), held.labels.clone(), held.description.clone());
        (moved.uid, moved.revision) = (request.new_uid, event.revision.clone());
        moved.expiry = request.ttl.map(|ttl| expiry::after(ttl, call.now));
        let moved = Arc::new(moved);
        self.change_allocation(event, Change::Created(moved.clone()), Vec::new());
        Ok(moved)
    }
}

/// Unlike in Allocate and Adopt, a `uid` here never takes an allocation over. It only has to match.
fn check_precondition(held: &Allocation, uid: &Option<String>, revision: &Option<Revision>) -> Result<(), Refusal> {
    if uid.is_some() && *uid != held.uid {
        let (owner, held_uid) = (held.owner.clone(), held.uid.clone().unwrap_or_default());
        return Err(Refusal::UidMismatch { owner, held_uid, revision: held.revision.number() });
    }
    match revision.as_ref().filter(|expected| !is_current(expected, &held.revision)) {
        Some(expected) => Err(Refusal::RevisionMismatch { subject: held.owner.clone(), expected: expected.number() }),
        None => Ok(()),
    }
}
