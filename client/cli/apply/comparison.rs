//! The two sides that `apply` and `diff` compare: the file, and what the server has of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use cidrd::{Allocation, Cidr, Filter, Pool};
use futures::{StreamExt, TryStreamExt, stream};

use super::{
    cooling,
    declared::{Declared, Key, key},
    mark::{self, Marks},
};
use crate::{
    failure::Failure,
    session::{AT_ONCE, Session},
};

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Options {
    /// Also delete the pools that this file made and no longer names, if they are empty
    #[arg(long)]
    pub prune: bool,
    /// Let new and grown pools take in the blocks and the pools that lie wholly inside them
    #[arg(long)]
    pub absorb: bool,
    /// Count all that the file names as made by it, so that it can prune it later
    #[arg(long)]
    pub claim: bool,
    /// Pause the pools that are new or gain addresses, and resume none, as a restore needs
    #[arg(long)]
    pub paused: bool,
}

pub struct Comparison {
    pub declared: Declared,
    pub marks: Marks,
    pub options: Options,
    pub pools: BTreeMap<Key, Pool>,
    /// What the file's owners hold. With `--prune`, also every other reservation.
    pub allocations: BTreeMap<Key, Allocation>,
    /// The reservations that would end a cooldown, each with the reason to refuse it.
    pub cooling: BTreeMap<Key, String>,
}

impl Comparison {
    pub async fn read(session: &Session, path: &Path, options: Options) -> Result<Self, Failure> {
        let declared = Declared::read(path, &session.space)?;
        let marks = Marks::of_file(path, declared.name.as_deref(), &session.space);
        if marks.own().is_none() && (options.prune || options.claim) {
            let flag = if options.prune { "--prune" } else { "--claim" };
            return Err(Failure::input(format!("{flag} cannot tell which file is in a pipe; add a line `name: NAME`")));
        }

        // What is to be pruned may be in a space that the file no longer names.
        let spaces = BTreeSet::from_iter(declared.pools.keys().map(|(space, _)| &**space));
        let space = spaces.first().copied().filter(|_| spaces.len() == 1 && !options.prune);
        let pools = session.client.list_pools(space).await?.items;
        let pools = pools.into_iter().map(|pool| (key(&pool.spec.space, &pool.spec.name), pool)).collect();

        let calls = stream::iter(&declared.reservations).map(|((space, owner), entry)| async move {
            session.client.get_allocation(space, owner).await.map_err(|it| Failure::At(entry.place.to_string(), it))
        });
        let named: Vec<_> = calls.buffered(AT_ONCE).try_collect().await?;
        let others = if options.prune { reservations(session, None).await? } else { Vec::new() };
        let allocations = named.into_iter().flatten().chain(others).map(|held| (key(&held.space, &held.owner), held));
        let mut comparison =
            Self { allocations: allocations.collect(), cooling: BTreeMap::new(), declared, marks, options, pools };
        comparison.cooling = cooling::refusals(session, comparison.new_blocks(), &comparison.pools).await?;
        Ok(comparison)
    }

    /// The blocks of the file's reservations that their owners do not hold yet.
    pub fn new_blocks(&self) -> impl Iterator<Item = (&Key, Cidr)> {
        let blocks = self.declared.reservations.iter();
        let blocks = blocks.flat_map(|(key, entry)| entry.value.blocks.iter().map(move |&block| (key, block)));
        blocks.filter(|&(key, block)| self.allocations.get(key).is_none_or(|held| held.cidrs().all(|it| it != block)))
    }

    /// Whether the file or the server shows the caller a pool of this name.
    pub fn knows_pool(&self, space: &str, name: &str) -> bool {
        let key = key(space, name);
        self.declared.pools.contains_key(&key) || self.pools.contains_key(&key)
    }

    /// The mark for something that exists with this one. Naming it does not make it this file's.
    pub fn mark_after<'a>(&'a self, mark: Option<&'a str>) -> Option<&'a str> {
        if self.options.claim || self.marks.contains(mark) { self.marks.own() } else { mark }
    }
}

/// What files have reserved in one space, or in all for `None`.
pub async fn reservations(session: &Session, space: Option<&str>) -> Result<Vec<Allocation>, Failure> {
    let selector = mark::LABEL.parse().expect("a label's key is a selector");
    let filter = space.map_or_else(Filter::all_spaces, Filter::space).selector(selector);
    let mut labelled = session.client.list_allocations(&filter).await?.items;
    labelled.retain(|held| mark::of_allocation(held).is_some());
    Ok(labelled)
}
