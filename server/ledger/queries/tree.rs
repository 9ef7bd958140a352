//! The top of the tree of pools. It costs what it shows, however much lies below.

use std::{collections::VecDeque, iter};

use cidrd::{Cidr, Family, Pool};

use crate::ledger::{Ledger, Refusal, pool_state::PoolState, pool_weight, space::Space, walk::first_after};

const MOST_ROWS: usize = 1000;
/// A page takes no more pools once it passes this.
const MOST_BYTES: usize = 2 << 20;
/// After this many pools whose children did not fit, the rest stay collapsed.
const MOST_MISSES: usize = 3;

pub struct TreeQuery<'a> {
    pub space: &'a str,
    pub pool: Option<&'a str>,
    /// The lowest range of the last sibling of the page before.
    pub after: Option<Cidr>,
    pub most: usize,
    /// Whether `is_visible` hides any pool.
    pub is_bounded: bool,
}

pub struct TreeRow {
    pub pool: Pool,
    pub depth: u32,
    pub is_collapsed: bool,
}

#[derive(Default)]
pub struct Tree {
    pub rows: Vec<TreeRow>,
    /// The `after` of the next page, if there is one.
    pub end: Option<Cidr>,
    pub ancestors: Vec<String>,
}

impl Ledger {
    /// The spaces that have a pool or an allocation, each with the names of its pools.
    pub fn spaces(&self) -> impl Iterator<Item = (&str, impl Iterator<Item = &str>)> {
        self.spaces.iter().map(|(name, space)| (&**name, space.pools().map(|state| &*state.spec().name)))
    }

    /// One page of siblings, and below them as many levels as there is room for.
    pub fn tree(&self, query: &TreeQuery, is_visible: impl Fn(&str) -> bool) -> Result<Tree, Refusal> {
        let top = query.pool.map(|name| self.find_pool(query.space, name)).transpose()?.map(|(_, state)| state);
        let Some(space) = self.spaces.get(query.space) else { return Ok(Tree::default()) };
        let most = query.most.clamp(1, MOST_ROWS);
        let shown = |parent, after| children(space, parent, after).filter(|it| is_visible(&it.spec().name));
        let mut first: Vec<_> = match top {
            None if query.is_bounded => {
                let is_top = |it: &&PoolState| it.spec().parent.as_deref().is_none_or(|parent| !is_visible(parent));
                let tops = space.pools().filter(|it| is_visible(&it.spec().name)).filter(is_top);
                let mut tops = Vec::from_iter(tops.filter(|it| lowest(it) > query.after));
                tops.sort_by_cached_key(|it| lowest(it));
                tops
            }
            parent => shown(parent, query.after).take(most + 1).collect(),
        };
        let (mut count, mut bytes) = (0, 0);
        while count < most.min(first.len()) && bytes < MOST_BYTES {
            (count, bytes) = (count + 1, bytes + pool_weight(&first[count].pool));
        }
        let end = first.get(count).and_then(|_| lowest(first[count - 1]));
        first.truncate(count);

        // Each pool, with where its children stand in this list once they are in it.
        let mut nodes = Vec::from_iter(first.iter().map(|&state| (state, 0..0)));
        let (mut waiting, mut misses) = (VecDeque::from_iter(0..nodes.len()), 0);
        while let Some(at) = waiting.pop_front().filter(|_| misses < MOST_MISSES) {
            let (start, room) = (nodes.len(), most - nodes.len());
            let below = Vec::from_iter(shown(Some(nodes[at].0), None).take(room + 1));
            let with_them = bytes + below.iter().map(|state| pool_weight(&state.pool)).sum::<usize>();
            if below.len() > room || (!below.is_empty() && with_them > MOST_BYTES) {
                misses += 1;
                continue;
            }
            bytes = with_them;
            nodes.extend(below.into_iter().map(|state| (state, 0..0)));
            nodes[at].1 = start..nodes.len();
            waiting.extend(start..nodes.len());
        }

        let mut rows = Vec::from_iter(top.map(|it| TreeRow { pool: space.report(it), depth: 0, is_collapsed: false }));
        let mut stack = Vec::from_iter((0..first.len()).rev().map(|at| (at, u32::from(top.is_some()))));
        while let Some((at, depth)) = stack.pop() {
            let (state, below) = nodes[at].clone();
            let is_collapsed = below.is_empty() && shown(Some(state), None).next().is_some();
            rows.push(TreeRow { pool: space.report(state), depth, is_collapsed });
            stack.extend(below.rev().map(|child| (child, depth + 1)));
        }
        let around = query.pool.into_iter().flat_map(|name| space.lineage(name).skip(1));
        let mut ancestors = Vec::from_iter(around.map(|it| it.spec().name.clone()).filter(|name| is_visible(name)));
        ancestors.reverse();
        Ok(Tree { rows, end, ancestors })
    }
}

/// Where a pool stands among its siblings.
fn lowest(state: &PoolState) -> Option<Cidr> {
    state.spec().ranges.iter().min().copied()
}

/// In address order. What lies below each child is passed over with one search.
fn children<'a>(
    space: &'a Space,
    parent: Option<&'a PoolState>,
    after: Option<Cidr>,
) -> impl Iterator<Item = &'a PoolState> {
    let everything = || Family::ALL.iter().map(|&family| Cidr::from_bits(family, 0, 0)).collect();
    let mut windows = parent.map_or_else(everything, |parent| parent.spec().ranges.clone());
    windows.sort();
    let name = parent.map(|parent| &parent.spec().name);
    let ranges = windows.into_iter().flat_map(move |window| {
        let mut from = Some(after.map_or(window, |after| after.max(window)));
        iter::from_fn(move || {
            let inside = space.ranges().starting_at(from?).take_while(|&(range, _)| window.contains(range));
            let mut pools = inside.filter_map(|(range, name)| Some((range, space.pool(name)?)));
            let (range, child) = pools.find(|(_, state)| state.spec().parent.as_ref() == name)?;
            from = first_after(range);
            Some((range, child))
        })
    });
    ranges.filter(move |&(range, child)| Some(range) == lowest(child) && Some(range) > after).map(|(_, child)| child)
}
