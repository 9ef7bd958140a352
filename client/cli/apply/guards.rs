//! What the server would accept, but the file's author is unlikely to mean. To `diff` it is only drift.

use std::collections::{BTreeMap, BTreeSet};

use cidrd::{Cidr, PoolKind, PoolSpec, cidr_index::CidrIndex, pool_document::without};
use futures::{StreamExt, TryStreamExt, stream};

use super::{
    changes::Changes,
    comparison::Comparison,
    declared::key,
    mark,
    pools::{Action, Step},
};
use crate::{
    failure::Failure,
    pool::awaited,
    session::{AT_ONCE, Session},
    terminal::note,
};

pub async fn check(session: &Session, changes: &Changes<'_>) -> Result<(), Failure> {
    let outcome = async {
        check_pause(changes)?;
        check_new_reservations(changes)?;
        check_new_pools(session, changes).await?;
        check_resumed(session, changes).await
    };
    outcome.await.inspect_err(|_| note("nothing was changed"))
}

async fn check_resumed(session: &Session, changes: &Changes<'_>) -> Result<(), Failure> {
    let resumed = changes.pools.iter().filter_map(|step| match &step.action {
        Action::Update(current, request) if !request.spec.paused => Some(awaited::check(session, current)),
        _ => None,
    });
    stream::iter(resumed).buffered(AT_ONCE).try_collect().await
}

/// The ranges of the pools that `wanted` picks, by space.
fn ranges(comparison: &Comparison, wanted: impl Fn(&cidrd::Pool) -> bool) -> BTreeMap<&str, CidrIndex<&str>> {
    let mut ranges = BTreeMap::<&str, CidrIndex<&str>>::new();
    for ((space, name), pool) in comparison.pools.iter().filter(|(_, pool)| wanted(pool)) {
        pool.spec.ranges.iter().for_each(|&range| ranges.entry(space).or_default().insert(range, name));
    }
    ranges
}

/// A restore pauses only the pools that the backup has. One that was made after it may have granted addresses too.
fn check_pause(changes: &Changes) -> Result<(), Failure> {
    let Comparison { declared, pools, .. } = changes.comparison;
    let paused = pools.iter().rev().filter(|(_, pool)| pool.spec.paused);
    let paused = BTreeMap::from_iter(paused.map(|((space, name), _)| (space, name)));
    let known = ranges(changes.comparison, |pool| paused.contains_key(&pool.spec.space));
    for Step { key: own @ (space, name), action } in &changes.pools {
        let (Some(spec), Some(paused), Some(known)) = (action.sent(), paused.get(space), known.get(&**space)) else {
            continue;
        };
        let entry = &declared.pools[own];
        // The server judges what comes from a pool that exists, even one that the caller cannot see.
        let is_in_other_pool = spec.parent.as_ref().is_some_and(|it| !declared.pools.contains_key(&key(space, it)));
        if spec.paused || entry.value.paused.is_some() || is_in_other_pool {
            continue;
        }
        if let Some(range) = spec.ranges.iter().find_map(|&range| without(range, known).into_iter().next()) {
            return Err(Failure::Refused(format!(
                "{}: pool {name} would grant from {range} at once, while pool {paused} is paused, as after a restore \
                 or an import; apply with --paused, adopt any address that is in use there, and run `cidrctl pool \
                 resume {name}`; or write `paused: false` if none is",
                entry.place
            )));
        }
    }
    Ok(())
}

/// A file from before `pool create --from-reservation` would reserve all of that pool again.
fn check_new_reservations(changes: &Changes) -> Result<(), Failure> {
    let comparison = changes.comparison;
    let blocks = Vec::from_iter(comparison.new_blocks().filter(|(_, block)| !block.is_single_address()));
    let spaces = BTreeSet::from_iter(blocks.iter().map(|((space, _), _)| space));
    let existing = ranges(comparison, |pool| spaces.contains(&pool.spec.space));
    let actions = BTreeMap::from_iter(changes.pools.iter().map(|step| (step.key, &step.action)));
    for (own @ (space, owner), block) in blocks {
        let keeps_it = |name: &str| match actions.get(&key(space, name)) {
            Some(Action::Delete(_)) => false,
            action => action.and_then(|it| it.sent()).is_none_or(|spec| spec.ranges.contains(&block)),
        };
        let mut around = existing.get(&**space).into_iter().flat_map(|ranges| ranges.containing(block));
        if let Some((_, pool)) = around.find(|&(range, name)| range == block && keeps_it(name)) {
            return Err(Failure::Conflict(format!(
                "{}: reservation {owner}: {block} is a whole range of pool {pool}; if the reservation became that \
                 pool, put the pool in its place in the file, and apply with --claim; to reserve it all the same, \
                 run `cidrctl adopt {owner} {block}` first",
                comparison.declared.reservations[own].place
            )));
        }
    }
    Ok(())
}

/// A pool that absorbed the reservation of its very range would have nothing to grant.
async fn check_new_pools(session: &Session, changes: &Changes<'_>) -> Result<(), Failure> {
    let in_use = ranges(changes.comparison, |pool| pool.usage.iter().any(|usage| usage.held > 0));
    let mut suspects = Vec::<(&PoolSpec, Cidr)>::new();
    for step in &changes.pools {
        if let (Action::Create(request), Some(in_use)) = (&step.action, in_use.get(&*step.key.0)) {
            let may_be_held = |range: &Cidr| !range.is_single_address() && in_use.containing(*range).next().is_some();
            suspects.extend(request.spec.ranges.iter().copied().filter(may_be_held).map(|it| (&request.spec, it)));
        }
    }
    let calls = stream::iter(suspects).map(|(spec, range)| async move {
        let holders = session.client.lookup(&spec.space, range.address().into(), None).await?.items;
        let Some(held) =
            holders.iter().find(|it| mark::of_allocation(it).is_some() && it.cidrs().any(|it| it == range))
        else {
            return Ok(());
        };
        let (name, owner) = (&spec.name, &held.owner);
        let kind = if spec.kind == PoolKind::Addresses { " --kind addresses" } else { "" };
        Err(Failure::Conflict(format!(
            "{}: pool {name}: {range} is the reservation {owner}, and apply never frees an address; run `cidrctl pool \
             create {name} --from-reservation {owner}{kind} --paused`, take the reservation out of the file, apply \
             with --claim, and resume the pool",
            changes.comparison.declared.pools[&key(&spec.space, name)].place
        )))
    });
    calls.buffered(AT_ONCE).try_collect().await
}
