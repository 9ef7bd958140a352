//! The changes as one transaction.

use std::collections::{BTreeMap, BTreeSet};

use cidrd::{
    Allocation, ApplyPoolsRequest, Block, Error, Family, Operation, Outcome, Reason, SavedPool, UpdateAllocationRequest,
};

use super::{
    changes::Changes,
    declared::{Key, key},
    pools,
    reservations::{Action, gains_a_block},
};
use crate::{failure::Failure, session::Session, terminal::note};

/// Returns the pools that were created or updated, as the server has them now.
pub async fn run(session: &Session, changes: &Changes<'_>) -> Result<BTreeMap<Key, SavedPool>, Failure> {
    let (operations, mut saved) = (operations(changes)?, BTreeMap::new());
    if operations.is_empty() {
        return Ok(saved);
    }
    let outcomes = session.client.transact(operations.iter().cloned()).await;
    for outcome in outcomes.map_err(|error| explained(session, changes, &operations, error))? {
        match outcome {
            Outcome::ApplyPools(applied) => {
                for it in applied.created.into_iter().chain(applied.updated) {
                    let spec = &it.pool.spec;
                    it.warnings.iter().for_each(|warning| note(format_args!("warning: pool {}: {warning}", spec.name)));
                    saved.insert(key(&spec.space, &spec.name), it);
                }
            }
            Outcome::Adopt(adopted) => {
                let Allocation { owner, blocks, .. } = adopted.allocation;
                for (cidr, doubt) in blocks.iter().filter_map(|block| Some((block.cidr, doubt(block)?))) {
                    note(format_args!("warning: reservation {owner}: {cidr} {doubt}"));
                }
            }
            _ => {}
        }
    }
    Ok(saved)
}

/// Why a reserved block may be a mistake.
fn doubt(block: &Block) -> Option<String> {
    let Some(subnet) = block.subnet else { return block.pool.is_none().then(|| "is in no pool".into()) };
    let has_edges = subnet.prefix_length() < subnet.family().width() - 1;
    let special = [
        ("gateway", block.gateway),
        ("network address", has_edges.then(|| subnet.address())),
        ("broadcast address", (has_edges && subnet.family() == Family::Ipv4).then(|| subnet.last_address())),
    ];
    let (what, _) =
        special.into_iter().find(|(_, address)| address.is_some_and(|it| block.cidr.contains(it.into())))?;
    Some(format!("{} the {what} of {subnet}", if block.cidr.is_single_address() { "is" } else { "contains" }))
}

/// First the pools, then the reservations in them, and last the carves, which must not land on a reservation.
fn operations(changes: &Changes) -> Result<Vec<Operation>, Failure> {
    let mut reservations = Vec::<Operation>::new();
    for step in &changes.reservations {
        match &step.action {
            Action::Create(wanted) => reservations.push(wanted.clone().into()),
            Action::Update(held, wanted) => {
                let mut update = UpdateAllocationRequest::new(&held.owner).space(&held.space);
                (update.labels, update.description) = (Some(wanted.labels.clone()), Some(wanted.description.clone()));
                (update.ttl, update.revision) = (Some(None), Some(held.revision.clone()));
                reservations.push(update.into());
                reservations.extend(gains_a_block(held, &wanted.blocks).then(|| wanted.clone().into()));
            }
            Action::Refuse(reason) => {
                note("nothing was changed");
                return Err(Failure::Conflict(format!("{}: {reason}", reservation(changes, step.key))));
            }
            Action::Unchanged | Action::InUse | Action::Keep(_) => {}
        }
    }
    let [early, late] = pool_requests(changes, reservations.iter().any(|it| matches!(it, Operation::Adopt(_))));
    check_size(early.len() + late.len(), ApplyPoolsRequest::MOST_POOLS, "changes to pools")?;
    let [early, late] = [early, late].map(|request| (!request.is_empty()).then(|| request.into()));
    let operations = Vec::from_iter(early.into_iter().chain(reservations).chain(late));
    check_size(operations.len(), Operation::MOST_IN_A_TRANSACTION, "operations, one for each reservation")?;
    Ok(operations)
}

fn check_size(count: usize, most: usize, what: &str) -> Result<(), Failure> {
    if count > most {
        let fix = "apply a part of the file first";
        return Err(Failure::input(format!("this takes {count} {what}, and a transaction has room for {most}; {fix}")));
    }
    Ok(())
}

/// With `carves_late`, the second request has the pools that are wholly carved, and those below them.
fn pool_requests(changes: &Changes, carves_late: bool) -> [ApplyPoolsRequest; 2] {
    let (mut requests, mut late) = (<[ApplyPoolsRequest; 2]>::default(), BTreeSet::new());
    for pools::Step { key: own @ (space, _), action } in &changes.pools {
        let parent = changes.comparison.declared.pools.get(own).and_then(|pool| pool.value.parent.as_ref());
        let is_carved = matches!(action, pools::Action::Create(request) if request.spec.ranges.is_empty());
        let is_late = carves_late && (is_carved || parent.is_some_and(|parent| late.contains(&key(space, parent))));
        late.extend(is_late.then_some(*own));
        let request = &mut requests[usize::from(is_late)];
        match action {
            pools::Action::Create(create) => request.create.push(create.clone()),
            pools::Action::Update(_, update) => request.update.push(update.clone()),
            pools::Action::Delete(delete) => request.delete.push(delete.clone()),
            pools::Action::Unchanged | pools::Action::Keep(_) => {}
        }
    }
    requests
}

/// Says what became of the changes, and where in the file the refused one stands.
fn explained(session: &Session, changes: &Changes, operations: &[Operation], error: Error) -> Failure {
    let operation = error.operation().and_then(|index| operations.get(index));
    for step in &changes.pools {
        if let pools::Action::Keep(reason) = &step.action
            && error.metadata("pool") == Some(&step.key.1)
        {
            note(format_args!("pool {} is not pruned, since {reason}", step.key.1));
        }
    }
    if error.reason() == Reason::PoolPaused {
        note(
            "a paused pool's addresses go only to a paused pool: write `ranges` for any new `carve`, and apply with --paused --absorb",
        );
    }
    note(match error.reason() {
        _ if error.is_unavailable() && !session.dry_run => {
            "either all of the changes were made, or none; run it again, with a longer --timeout if the plan is large"
        }
        Reason::RevisionMismatch => "nothing was changed, since someone else made a change meanwhile; run it again",
        _ => "nothing was changed",
    });
    let place = match operation {
        Some(Operation::Adopt(it)) => reservation(changes, &key(&it.space, &it.owner)),
        Some(Operation::UpdateAllocation(it)) => reservation(changes, &key(&it.space, &it.owner)),
        None => return error.into(),
        Some(_) => {
            let refused = error.metadata("in_space").zip(error.metadata("in_pool"));
            let declared = refused.and_then(|(space, name)| changes.comparison.declared.pools.get(&key(space, name)));
            declared.map_or("the plan".into(), |pool| pool.place.to_string())
        }
    };
    Failure::At(place, error)
}

fn reservation(changes: &Changes, key: &Key) -> String {
    format!("{}: reservation {}", changes.comparison.declared.reservations[key].place, key.1)
}
