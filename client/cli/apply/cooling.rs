//! Finds the new reservations that would take a block that another owner has just freed.
//!
//! A reservation is an Adopt, which the server accepts whatever is cooling, since it records what is already in use.

use std::collections::BTreeMap;

use cidrd::{AddressState, Cidr, Pool, cidr_index::CidrIndex, wire::string};

use super::declared::Key;
use crate::{failure::Failure, session::Session, tables};

/// The server lists no more of a pool's cooling blocks.
const MOST_LISTED: usize = 50_000;

/// Each such reservation, with the reason to refuse it.
pub async fn refusals<'a>(
    session: &Session,
    new_blocks: impl Iterator<Item = (&'a Key, Cidr)>,
    pools: &BTreeMap<Key, Pool>,
) -> Result<BTreeMap<Key, String>, Failure> {
    let mut wanted = BTreeMap::<&str, CidrIndex<&Key>>::new();
    for (key, block) in new_blocks {
        wanted.entry(&key.0).or_default().insert(block, key);
    }
    let mut refusals = BTreeMap::new();
    for ((space, name), pool) in pools.iter().filter(|(_, it)| it.usage.iter().any(|it| it.cooling > 0)) {
        let Some(wanted) = wanted.get(&**space) else { continue };
        let inside = Vec::from_iter(pool.spec.ranges.iter().flat_map(|&it| wanted.overlapping(it)).map(|it| it.0));
        if inside.is_empty() {
            continue;
        }
        let mut suspects = session.client.cooling_blocks(space, name).await?;
        if suspects.len() >= MOST_LISTED {
            suspects.extend(inside);
        }
        for cidr in suspects {
            for key in Vec::from_iter(wanted.overlapping(cidr).map(|(_, &key)| key)) {
                if !refusals.contains_key(key) {
                    refusals.extend(refusal(session, key, cidr).await?.map(|reason| (key.clone(), reason)));
                }
            }
        }
    }
    Ok(refusals)
}

async fn refusal(session: &Session, (space, owner): &Key, cidr: Cidr) -> Result<Option<String>, Failure> {
    let unheld = session.client.lookup(space, cidr, None).await?.unheld;
    let is_clear = unheld.as_ref().is_some_and(|it| {
        it.last_owner.as_ref() == Some(owner) || matches!(it.state, AddressState::Free | AddressState::Draining)
    });
    let until = string(unheld.and_then(|it| it.cooldown_end).map(|end| format!(" until {}", tables::time(end))));
    let fix = "wait, choose another address, or `cidrctl adopt` it first if this owner already uses it";
    Ok((!is_clear).then(|| format!("{cidr} was freed, and is cooling down{until}; {fix}")))
}
