//! Which pool and which block answer a request. Nothing here changes anything.

use std::cmp::Reverse;

use cidrd::{AllocateRequest, Allocation, BlockRequest, Cidr, Family, PoolKind, PoolSpec, cidr_index::CidrIndex};

use super::{Cursor, Refusal, free_space::Wanted, limits, pool_rules::covers, pool_state::PoolState, space::Space};

pub struct Choice {
    pub cidr: Cidr,
    /// Set when the pool's strategy chose the block. A pinned or returned one leaves the rotation alone.
    pub cursor: Option<Cursor>,
}

pub struct Chooser<'a> {
    space: &'a Space,
    request: &'a AllocateRequest,
    last_held: Option<&'a Allocation>,
    avoid: CidrIndex<()>,
    may_choose: &'a dyn Fn(&str) -> bool,
}

impl<'a> Chooser<'a> {
    pub fn new(
        space: &'a Space,
        request: &'a AllocateRequest,
        last_held: Option<&'a Allocation>,
        may_choose: &'a dyn Fn(&str) -> bool,
    ) -> Self {
        Self { may_choose, space, request, last_held, avoid: request.avoid.iter().map(|&cidr| (cidr, ())).collect() }
    }

    /// Every block of the request, or a refusal. The blocks are of different families, so they cannot collide.
    pub fn choose(&self) -> Result<Vec<Choice>, Refusal> {
        let mut wanted = Vec::new();
        if self.request.blocks.is_empty() {
            let pools = self.candidates(None)?;
            wanted.extend(
                self.families_of(&pools)?.into_iter().map(|family| (BlockRequest::of(family), family, pools.clone())),
            );
        }
        for block in &self.request.blocks {
            let pools = self.candidates(block.pool.as_ref())?;
            let family = match block.family.or(block.cidr.map(Cidr::family)) {
                Some(family) => family,
                None => match self.families_of(&pools)?[..] {
                    [only] => only,
                    _ => {
                        return Err(Refusal::invalid("blocks.family", "is required, since both families are on offer"));
                    }
                },
            };
            block
                .prefix_length
                .iter()
                .try_for_each(|&length| limits::prefix_length("blocks.prefix_length", family, length))?;
            wanted.push((block.clone(), family, pools));
        }
        limits::one_per_family("blocks", wanted.iter().map(|(_, family, _)| *family))?;
        wanted.iter().map(|(block, family, pools)| self.choose_among(pools, block, *family)).collect()
    }

    /// The pools to try, in order.
    fn candidates(&self, named: Option<&String>) -> Result<Vec<&'a PoolState>, Refusal> {
        let find = |pool: &String| {
            self.space
                .pool(pool)
                .ok_or_else(|| Refusal::PoolNotFound { space: self.request.space.clone(), pool: pool.clone() })
        };
        if let Some(name) = named.or(self.request.pool.as_ref()) {
            return Ok(vec![find(name)?]);
        }
        let selects = |spec: &PoolSpec| {
            (self.may_choose)(&spec.name)
                && !spec.draining
                && self.request.match_kind.is_none_or(|kind| kind == spec.kind)
                && spec.selector.matches(&self.request.match_labels)
        };
        let mut pools: Vec<_> = self.space.auto_selected().filter(|state| selects(state.spec())).collect();
        // The sort is stable, and the pools came by name.
        pools.sort_by_key(|state| Reverse((state.spec().priority, state.spec().selector.len())));
        pools.extend(self.request.fallback_pool.as_ref().map(find).transpose()?);
        Ok(pools)
    }

    fn families_of(&self, pools: &[&PoolState]) -> Result<Vec<Family>, Refusal> {
        let on_offer = |family: &Family| pools.iter().any(|state| state.spec().families().any(|has| has == *family));
        let families: Vec<_> = Family::ALL.iter().copied().filter(on_offer).collect();
        if families.is_empty() { Err(self.no_match("a range".into())) } else { Ok(families) }
    }

    fn choose_among(&self, pools: &[&PoolState], block: &BlockRequest, family: Family) -> Result<Choice, Refusal> {
        let is_named = block.pool.is_some() || self.request.pool.is_some();
        let mut first_refusal = None;
        for state in pools {
            let is_home =
                |cidr| self.space.home_of(cidr).is_some_and(|(_, home)| home.spec().name == state.spec().name);
            if !is_named && block.cidr.is_some_and(|cidr| !is_home(cidr)) {
                continue;
            }
            match self.choose_from(state, block, family) {
                Err(Refusal::PoolMismatch { .. }) if !is_named => {}
                Err(refusal @ (Refusal::PoolExhausted { .. } | Refusal::PoolDraining { .. })) => {
                    first_refusal.get_or_insert(refusal);
                }
                // A paused pool is not skipped: the pause is brief, and a block from the next pool would be kept for good.
                outcome => return outcome,
            }
        }
        let wanted = || block.cidr.map_or_else(|| format!("{family} blocks of that size"), |cidr| cidr.to_string());
        Err(first_refusal.unwrap_or_else(|| self.no_match(wanted())))
    }

    fn choose_from(&self, state: &PoolState, block: &BlockRequest, family: Family) -> Result<Choice, Refusal> {
        let spec = state.spec();
        let length = block.cidr.map(Cidr::prefix_length).or(block.prefix_length).unwrap_or(spec.prefix_length(family));
        if spec.kind == PoolKind::Addresses && length != family.width() {
            let problem = format!("grants single addresses, not a /{length}; leave the length out");
            return Err(Refusal::PoolMismatch { pool: spec.name.clone(), problem });
        }
        check_open(spec, family)?;
        if let Some(cidr) = block.cidr {
            return self.check_exact(state, cidr).map(|()| Choice { cidr, cursor: None });
        }
        let former = self.last_held.and_then(|allocation| allocation.block(family)).map(|block| block.cidr);
        if let Some(cidr) =
            former.filter(|&cidr| cidr.prefix_length() == length && self.check_exact(state, cidr).is_ok())
        {
            return Ok(Choice { cidr, cursor: None });
        }
        let cidr = next_block(state, &Wanted { family, length, avoid: &self.avoid })?;
        Ok(Choice { cidr, cursor: Some(Cursor { space: spec.space.clone(), pool: spec.name.clone(), last: cidr }) })
    }

    /// Whether this very block may go to this owner.
    fn check_exact(&self, state: &PoolState, cidr: Cidr) -> Result<(), Refusal> {
        if let Some((block, holder)) = self.space.held().overlapping(cidr).next() {
            return Err(Refusal::BlockTaken { cidr, block, holder: holder.to_string() });
        }
        if state.grantable.containing(cidr).is_none()
            && let Some((_, child)) = self.space.children_in(&state.spec().name, cidr).next()
        {
            return Err(Refusal::BlockDelegated { cidr, child: child.spec().name.clone() });
        }
        let is_asked_for = self.request.blocks.iter().any(|block| block.cidr == Some(cidr));
        let mut cooling =
            self.space.cooling().overlapping(cidr).filter(|_| !(self.request.ignore_cooldown && is_asked_for));
        let why = if state.grantable.containing(cidr).is_none() {
            self.why_not_grantable(state, cidr)
        } else if let Some((_, end)) = cooling.find(|(block, _)| block.owner != self.request.owner) {
            format!("was freed by another owner, and cools down until {}", humantime::format_rfc3339_seconds(*end))
        } else if let Some((avoided, ())) = self.avoid.overlapping(cidr).next() {
            format!("overlaps {avoided}, which the request avoids")
        } else {
            return Ok(());
        };
        Err(Refusal::BlockUnavailable { cidr, why })
    }

    fn why_not_grantable(&self, state: &PoolState, cidr: Cidr) -> String {
        let spec = state.spec();
        let mut exclusions = self.space.lineage(&spec.name).flat_map(|state| &state.spec().exclusions);
        if !covers(spec, cidr) {
            format!("is not within a range of pool {:?}", spec.name)
        } else if let Some(span) = exclusions.find(|span| span.overlaps(cidr)) {
            format!("overlaps the exclusion {span}")
        } else if self.space.subnet_of(state).is_some_and(|subnet| subnet.reserved_in(cidr).next().is_some()) {
            "is a network, broadcast or gateway address".into()
        } else {
            "is in a draining range".into()
        }
    }

    fn no_match(&self, wanted: String) -> Refusal {
        Refusal::NoMatchingPool { space: self.request.space.clone(), wanted }
    }
}

/// Whether a pool makes new grants of a family.
pub fn check_open(spec: &PoolSpec, family: Family) -> Result<(), Refusal> {
    let pool = || spec.name.clone();
    if !spec.families().any(|has| has == family) {
        Err(Refusal::PoolMismatch {
            pool: pool(),
            problem: format!("has no {family} range; add one, or use another pool"),
        })
    } else if spec.draining || !spec.open_ranges().any(|range| range.family() == family) {
        Err(Refusal::PoolDraining { pool: pool(), family })
    } else if spec.paused {
        Err(Refusal::PoolPaused { pool: pool() })
    } else {
        Ok(())
    }
}

pub fn next_block(state: &PoolState, wanted: &Wanted) -> Result<Cidr, Refusal> {
    state.next_block(wanted).ok_or_else(|| Refusal::PoolExhausted {
        pool: state.spec().name.clone(),
        family: wanted.family,
        length: wanted.length,
        largest: state.free.largest(wanted.family),
    })
}
