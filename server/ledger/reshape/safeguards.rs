//! What keeps unheld addresses from being granted must outlast a change of pools: a pause, a drain, a cooldown or an
//! exclusion.

use cidrd::{Cidr, PoolSpec, Span};

use super::{draft::Draft, handover::name_of};
use crate::ledger::{
    Refusal, choose,
    pool_rules::{covers, draining_ranges, ranges_of},
    pool_state::clipped,
    walk,
};

impl Draft<'_> {
    /// The addresses in `window`, which is in `range` of `to`, were those of `from`.
    pub(super) fn check_addresses(
        &self,
        window: Cidr,
        range: Cidr,
        from: &PoolSpec,
        to: &PoolSpec,
    ) -> Result<(), Refusal> {
        let after = self.after(&from.name);
        let carved = after.filter(|from| covers(from, window));
        let is_taken = carved.is_some() || self.gains(to, window);
        if !is_taken && !self.is_strict {
            return Ok(());
        }
        let refuse = |refusal| self.refuse(if is_taken { &to.name } else { &from.name }, refusal);
        // Carving is a grant. With consent, or for a range that moves, it is enough that nothing opens.
        if let Some(parent) = carved.filter(|_| !self.consent(&to.name).absorbs) {
            return check_open(parent, window, range).and_then(|()| self.check_cool(window, range, to)).map_err(refuse);
        }
        // A range is drained so that it can be removed.
        let is_retired = !is_taken && after.is_some();
        let ends_drain = drain(carved.unwrap_or(from), window).filter(|_| !is_retired && drain(to, window).is_none());
        let ends_pause = after.unwrap_or(from).paused && !to.paused;
        if (ends_drain.is_none() && !ends_pause) || self.is_filled_by_smaller_ranges(window) {
            return Ok(());
        }
        let pool = from.name.clone();
        match (ends_drain, carved) {
            (Some(_), Some(parent)) => check_open(parent, window, range),
            (Some(draining), None) => {
                let fix = "drain it there too, or end the drain first";
                let problem = format!("is draining {draining}, and the pool that gets it would grant from it; {fix}");
                Err(Refusal::PoolMismatch { pool, problem })
            }
            (None, _) => Err(Refusal::PoolPaused { pool }),
        }
        .map_err(refuse)
    }

    /// Those ranges either keep their addresses, or have windows of their own.
    fn is_filled_by_smaller_ranges(&self, window: Cidr) -> bool {
        let before = self.space.ranges().within(window).map(|(range, _)| range);
        let ranges = before.chain(self.overlapping(window).map(|(range, _)| range));
        walk::without(&[window], &Vec::from_iter(ranges.filter(|range| !range.contains(window)))).is_empty()
    }

    /// A range that is granted to `to` has nothing that is cooling.
    fn check_cool(&self, window: Cidr, range: Cidr, to: &PoolSpec) -> Result<(), Refusal> {
        let is_taken = |cidr| name_of(self.home_of(cidr).map(|(_, home)| home)) == Some(&to.name);
        let mut cooling = self.space.cooling().overlapping(window).map(|(block, _)| block.cidr);
        match cooling.find(|&cidr| cidr.contains(window) || is_taken(cidr)) {
            Some(cidr) => {
                Err(Refusal::BlockUnavailable { cidr: range, why: format!("overlaps {cidr}, which is cooling down") })
            }
            None => Ok(()),
        }
    }

    /// A block cools for as long as the pool that contains it says. So one that is cut in two may stop at once.
    pub(super) fn check_cooldowns(&self, window: Cidr) -> Result<(), Refusal> {
        for (cooling, end) in self.space.cooling().overlapping(window) {
            let cidr = cooling.cidr;
            let Some(from) = self.home_before(cidr) else { continue };
            let to = self.home_of(cidr).map(|(_, home)| home);
            let lasts = cooling.since + to.map(|to| to.cooldown).unwrap_or_default() >= *end;
            if lasts || name_of(to) == Some(&from.name) || self.overlapping(cidr).next().is_none() {
                continue;
            }
            let (pool, fix) = match to.filter(|to| self.gains(to, cidr)) {
                Some(to) => (&to.name, "give it as long a cooldown"),
                None => (&from.name, "keep that block whole in a pool with as long a cooldown"),
            };
            let end = humantime::format_rfc3339_seconds(*end);
            let problem = format!("would free {cidr} before its cooldown ends at {end}; wait, or {fix}");
            return Err(self.refuse(pool, Refusal::PoolMismatch { pool: pool.clone(), problem }));
        }
        Ok(())
    }

    /// Where a pool's children or another pool carry on with addresses that it gives up, its exclusions must too.
    /// Those of addresses that only go back to the parent end, as they do when a pool is deleted.
    pub(super) fn check_exclusions(&self, name: &str) -> Result<(), Refusal> {
        let Some(state) = self.space.pool(name).filter(|state| !state.spec().exclusions.is_empty()) else {
            return Ok(());
        };
        let (before, after) = (&state.spec().ranges[..], ranges_of(self.after(name)));
        let given_up = if before == after { Vec::new() } else { walk::without(before, after) };
        let ancestors = Vec::from_iter(self.space.lineage(name).map(|state| &state.spec().name));
        if given_up.iter().flat_map(|&it| self.overlapping(it)).all(|(_, pool)| ancestors.contains(&&pool.name)) {
            return Ok(());
        }
        for window in given_up {
            let excluded = Vec::from_iter(state.exclusions_in(window).flat_map(Span::cidrs));
            if excluded.is_empty() {
                continue;
            }
            let kept = self.overlapping(window).flat_map(|(range, pool)| {
                pool.exclusions.iter().filter_map(move |&span| clipped(clipped(span, range)?, window))
            });
            let lost = walk::without(&excluded, &Vec::from_iter(kept.flat_map(Span::cidrs)));
            let opened = lost.into_iter().find(|&cidr| self.overlapping(cidr).next().is_some());
            if let Some(span) = opened.and_then(|cidr| state.spec().exclusions.iter().find(|it| it.overlaps(cidr))) {
                let fix = "exclude it in a pool that has those addresses afterwards, or remove the exclusion first";
                let problem = format!("excludes {span}, which another pool would then grant; {fix}");
                return Err(self.refuse(name, Refusal::PoolMismatch { pool: name.to_owned(), problem }));
            }
        }
        Ok(())
    }
}

fn drain(spec: &PoolSpec, window: Cidr) -> Option<Cidr> {
    draining_ranges(spec).iter().copied().find(|range| range.overlaps(window))
}

/// Whether `parent` grants in `window`, which is in a child's `range`.
fn check_open(parent: &PoolSpec, window: Cidr, range: Cidr) -> Result<(), Refusal> {
    choose::check_open(parent, window.family())?;
    match drain(parent, window) {
        Some(draining) => {
            Err(Refusal::BlockUnavailable { cidr: range, why: format!("is in the draining range {draining}") })
        }
        None => Ok(()),
    }
}
