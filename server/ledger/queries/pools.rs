//! Lists pools, a page at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    sync::Arc,
};

use cidrd::{Filter, Pool, Revision};

use crate::ledger::{Ledger, OwnerKey, Refusal, pool_weight, space::Space};

/// Usage is worked out in the writer, so a page ends at either of these.
const MOST_POOLS: usize = 1000;
const MOST_BYTES: usize = 4 << 20;

pub struct PoolQuery {
    pub filter: Filter,
    pub parent: Option<String>,
}

pub struct PoolPage {
    pub pools: Vec<Pool>,
    /// The last of them, if more follow.
    pub end: Option<OwnerKey>,
}

impl From<Filter> for PoolQuery {
    fn from(filter: Filter) -> Self {
        Self { filter, parent: None }
    }
}

impl PoolQuery {
    fn matches(&self, pool: &Pool) -> bool {
        self.filter.matches_pool(pool) && (self.parent.is_none() || pool.spec.parent == self.parent)
    }

    /// By name: at least the pools of a space that pass and come after `start`.
    fn candidates<'a>(&'a self, space: &'a Space, start: &'a str) -> Box<dyn Iterator<Item = &'a Arc<Pool>> + 'a> {
        let mut names: BTreeSet<&str> = match (&self.filter.pool, &self.parent, self.filter.address) {
            (Some(name), ..) => [&**name].into(),
            (_, Some(parent), _) => space.delegations(parent).map(|(_, child)| &*child.spec().name).collect(),
            (.., Some(address)) => space.ranges().overlapping(address).map(|(_, name)| &**name).collect(),
            _ => return Box::new(space.pools_from(start).map(|state| &state.pool)),
        };
        Box::new(names.split_off(start).into_iter().filter_map(|name| Some(&space.pool(name)?.pool)))
    }
}

impl Ledger {
    /// By name, and without their usage.
    pub fn pools_in(&self, space: &str) -> Vec<Arc<Pool>> {
        self.spaces.get(space).into_iter().flat_map(Space::pools).map(|state| state.pool.clone()).collect()
    }

    /// Up to `most` of the pools after `start`, by space and name. They are as they were at `revision`, with today's usage.
    pub fn pools_at(
        &self,
        query: &PoolQuery,
        is_visible: impl Fn(&Pool) -> bool,
        revision: &Revision,
        start: &OwnerKey,
        most: usize,
    ) -> Result<PoolPage, Refusal> {
        // The first change to a pool knows what it was at the revision.
        let changes = self.log.after(revision)?.rev().filter_map(|event| event.pool.as_ref());
        let changed = BTreeMap::from_iter(changes.map(|change| (key(change.subject()), change.before())));
        let spaces = self.spaces_named(query.filter.space.as_deref()).filter(|(name, _)| **name >= start.0);
        let current =
            spaces.flat_map(|(name, space)| query.candidates(space, if *name == start.0 { &start.1 } else { "" }));
        let is_wanted =
            |pool: &&Arc<Pool>| key(pool) > (&*start.0, &*start.1) && query.matches(pool) && is_visible(pool);
        let mut unchanged = current.filter(|pool| !changed.contains_key(&key(pool))).filter(is_wanted).peekable();
        let mut earlier = changed.values().copied().flatten().filter(is_wanted).peekable();
        let mut merged = iter::from_fn(|| {
            earlier
                .next_if(|pool| unchanged.peek().is_none_or(|next| key(pool) < key(next)))
                .or_else(|| unchanged.next())
        });

        let (mut pools, mut bytes) = (Vec::new(), 0);
        while pools.len() < most.min(MOST_POOLS)
            && bytes < MOST_BYTES
            && let Some(then) = merged.next()
        {
            let mut pool = self.get_pool(&then.spec.space, &then.spec.name).unwrap_or_default();
            if changed.contains_key(&key(then)) {
                (pool.spec, pool.revision) = (then.spec.clone(), then.revision.clone());
            }
            bytes += pool_weight(&pool);
            pools.push(pool);
        }
        let last = pools.last().filter(|_| merged.next().is_some());
        Ok(PoolPage { end: last.map(|last| (last.spec.space.clone(), last.spec.name.clone())), pools })
    }
}

fn key(pool: &Pool) -> (&str, &str) {
    (&pool.spec.space, &pool.spec.name)
}
