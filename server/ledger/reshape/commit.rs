//! Checks a draft as a whole, and then makes it the ledger's, with its events.

use std::{collections::BTreeSet, sync::Arc};

use cidrd::{Allocation, Cause, Change, Cidr, EventKind, Pool, PoolKind, PoolSpec};

use super::draft::Draft;
use crate::ledger::{
    Call, Cursor, Ledger, Refusal, Write,
    packed::Owner,
    space::{Pools, Space},
};

/// What a draft that passed every check changes.
struct Checked {
    /// Parents first.
    saved: Vec<PoolSpec>,
    /// Children first.
    deleted: Vec<Arc<Pool>>,
    moved: Vec<Arc<Allocation>>,
    /// The owners with an expiry whose pause may end.
    paused: BTreeSet<Owner>,
    /// Where the mask or the gateway of addresses changes.
    subnets: Vec<Cidr>,
}

impl Ledger {
    /// The one way in which pools change. It refuses before it changes anything. `cursors` are those of its carves.
    pub(super) fn reshape(
        &mut self,
        call: &Call,
        space: &str,
        cursors: Vec<Cursor>,
        edit: impl FnOnce(&mut Draft) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let empty = Space::default();
        let mut draft = Draft::new(space, self.spaces.get(space).unwrap_or(&empty));
        edit(&mut draft)?;
        let Checked { saved, deleted, moved, paused, subnets } = draft.check()?;

        let (next, first_write) = (self.next_revision(), self.writes.len());
        let number = |(spec, revision)| Arc::new(Pool::new(spec, next.with_number(revision)));
        let saved = Vec::from_iter(saved.into_iter().zip(next.number()..).map(number));
        let after = saved.iter().map(|pool| (pool.spec.name.clone(), Some(pool.clone())));
        let after: Pools = after.chain(deleted.iter().map(|pool| (pool.spec.name.clone(), None))).collect();
        let mut before = self.in_space(space, |space| space.set_pools(after));
        for pool in saved {
            let before = before.remove(&pool.spec.name).flatten();
            let kind = if before.is_some() { EventKind::PoolUpdated } else { EventKind::PoolCreated };
            self.record_pool(call, kind, Change::replacing(before, pool));
        }
        moved.into_iter().for_each(|held| self.record_move(call, held));
        deleted.into_iter().for_each(|pool| self.record_pool(call, EventKind::PoolDeleted, Change::Removed(pool)));
        let mut writes = self.in_space(space, |space| {
            cursors.iter().for_each(|cursor| space.move_cursor(cursor));
            subnets.into_iter().for_each(|range| space.redescribe(range));
            space.extend_resumed(paused, call.now)
        });
        writes.extend(cursors.into_iter().map(Write::Cursor));
        // They are stored together, even outside a transaction.
        let writes = Vec::from_iter(self.writes.drain(first_write..).flatten().chain(writes));
        self.writes.extend((!writes.is_empty()).then_some(writes));
        Ok(())
    }

    fn record_pool(&mut self, call: &Call, kind: EventKind, change: Change<Pool>) {
        let mut event = self.new_event(call, kind);
        event.pool = Some(change);
        self.record(event, Vec::new());
    }

    /// The allocation keeps its revision, so that a precondition of its owner's still holds.
    fn record_move(&mut self, call: &Call, before: Arc<Allocation>) {
        let mut event = self.new_event(call, EventKind::Adopted);
        event.cause = Some(Cause::Moved);
        let mut after = Allocation::clone(&before);
        after.history_start = event.revision.number().try_into().ok();
        if let Some(space) = self.spaces.get(&before.space) {
            after.blocks.iter_mut().for_each(|block| space.describe(&before.owner, block));
        }
        self.change_allocation(event, Change::Updated { before, after: Arc::new(after) }, Vec::new());
    }
}

impl Draft<'_> {
    fn check(mut self) -> Result<Checked, Refusal> {
        self.absorb_siblings()?;
        self.check_nesting()?;
        let moved = self.check_handovers()?;
        self.edits.keys().try_for_each(|name| self.check_exclusions(name))?;

        let space = self.space;
        let waiting = moved.iter().filter(|held| held.expiry.is_some() && space.is_paused(held));
        let mut paused = BTreeSet::from_iter(waiting.map(|held| held.owner.as_str().into()));
        let (mut saved, mut deleted, mut subnets) = (Vec::new(), Vec::new(), Vec::new());
        for name in self.edits.keys() {
            let (before, after) = (self.before(name), self.after(name));
            if before.zip(after).is_some_and(|(before, after)| before.paused && !after.paused) {
                paused.extend(space.expiring_in(name));
            }
            subnets.extend(subnets_of(before).symmetric_difference(&subnets_of(after)).map(|&(range, _)| range));
            match after {
                _ if before == after => {}
                Some(after) => saved.push(after.clone()),
                None => deleted.extend(space.pool(name).map(|state| state.pool.clone())),
            }
        }
        saved.sort_by_cached_key(|spec| self.lineage(&spec.name).count());
        deleted.sort_by_cached_key(|pool| std::cmp::Reverse(space.lineage(&pool.spec.name).count()));
        Ok(Checked { saved, deleted, moved, paused, subnets })
    }
}

/// An address pool's ranges, and each again with its gateway.
fn subnets_of(spec: Option<&PoolSpec>) -> BTreeSet<(Cidr, Option<std::net::IpAddr>)> {
    let Some(spec) = spec.filter(|spec| spec.kind == PoolKind::Addresses) else { return BTreeSet::new() };
    let gateways = spec.gateways_by_range().map(|(range, gateway)| (range, Some(gateway)));
    spec.ranges.iter().map(|&range| (range, None)).chain(gateways).collect()
}
