//! Gives blocks to a Node that has none.

use std::rc::Rc;

use cidrd::{AdoptRequest, Allocation, Cidr, Family, Labels, wire::listed};

use super::{
    action::Action,
    adopt::adopt,
    pass::{Origin, Pass, Stop},
    problem::Problem,
    request::{self, Plan},
};
use crate::nodes::model::{node::Node, state::State};

pub fn assign(state: &State, pass: &Pass, node: &Rc<Node>) -> Result<(), Stop> {
    // The usual Node holds nothing yet, and is spared the read.
    let seems_new = pass.origin() == Origin::Cache && pass.held(&node.name).is_none() && !pass.holds_something_else;
    let held = if seems_new { None } else { pass.read_allocation(state, &node.name)? };
    match held {
        Some(held) if held.uid.as_ref() == Some(&node.uid) => use_grant(state, pass, node, held)?,
        Some(held) if held.uid.is_none() && !state.is_ours(held) => use_reservation(state, pass, node, held)?,
        // An earlier Node of this name left it. It is freed even if this Node cannot be served yet.
        Some(held) => return release(state, pass, node, held, None),
        None if pass.holds_something_else => return Err(Problem::Outdated.into()),
        None => {}
    }

    let Plan { request, families, from_cloud } = request::plan(state, pass, node)?;
    let from_pools = held.filter(|_| pass.origin() == Origin::Allocate);
    let action = match from_pools {
        None if from_cloud.is_empty() || !request.blocks.is_empty() => Action::Allocate(request),
        Some(grant) if from_cloud.is_empty() => Action::SetPodCidrs { node: node.clone(), grant: grant.clone() },
        _ => {
            let blocks = from_pools.iter().flat_map(|grant| grant.cidrs()).chain(from_cloud.iter().copied());
            let labels = state.labels(node, from_cloud.iter().copied());
            adopt_unused(state, node, in_order(blocks, &families), labels, from_pools)
        }
    };
    Err(action.into())
}

/// For an allocation of this very Node. `Ok` means that the request must still be made, or completed by the cloud.
fn use_grant(state: &State, pass: &Pass, node: &Rc<Node>, held: &Rc<Allocation>) -> Result<(), Stop> {
    if let Some((block, holder)) = state.nodes.other_holder(node, held.cidrs()) {
        // The server must know of the holder first, or it would grant the same block again.
        record_holder(state, pass, holder)?;
        if held.source(block.family()).is_some() {
            return Err(Problem::cloud_overlap(&state.owner(&holder.name)).into());
        }
        return release(state, pass, node, held, Some((block, holder.clone())));
    }
    check_no_conflict(pass, held)?;
    if pass.origin() != Origin::Adopt && !pass.holds_something_else {
        return Ok(());
    }
    // A grant that has only the pools' half was never sent to the Node.
    let is_lacking = |family| state.settings.source_of(node, family).cloud().is_some() && held.block(family).is_none();
    let is_unsent = pass.origin() == Origin::Read && state.nodes.blocks_in_use(&node.name).is_empty();
    if is_unsent && state.families(node).into_iter().any(is_lacking) {
        return release(state, pass, node, held, None);
    }
    // If it was granted under earlier flags it stands all the same, since a patch with it may be on its way.
    Err(Action::SetPodCidrs { node: node.clone(), grant: held.clone() }.into())
}

/// For blocks that an operator recorded under the Node's name. `Ok` means that Allocate may take them over, which
/// it does if they fit the request.
fn use_reservation(state: &State, pass: &Pass, node: &Node, held: &Rc<Allocation>) -> Result<(), Stop> {
    check_no_conflict(pass, held)?;
    let refused = |why: String| {
        Problem::Refused(format!("{} is reserved for the Node, {why}; change or release that", listed(held.cidrs())))
    };
    if let Some(range) = state.service_ranges().iter().find(|range| held.cidrs().any(|block| block.overlaps(**range))) {
        return Err(refused(format!("but overlaps the service range {range}")).into());
    }
    // Recording the cloud's blocks would drop a reserved block without a word.
    let families = state.families(node);
    let from_cloud = request::cloud_blocks(state, pass, node, &families)?;
    let is_dropped = |block: Cidr| match from_cloud.iter().find(|chosen| chosen.family() == block.family()) {
        Some(&chosen) => chosen != block,
        None => !families.contains(&block.family()),
    };
    if !from_cloud.is_empty() && held.cidrs().any(is_dropped) {
        return Err(refused(format!("but its cloud gives it {}", listed(from_cloud))).into());
    }
    if !pass.holds_something_else {
        return Ok(());
    }
    let blocks = in_order(held.cidrs(), &families);
    if !families.is_empty() && !blocks.iter().map(|block| block.family()).eq(families.iter().copied()) {
        return Err(refused(format!("which needs {}", listed(families))).into());
    }
    Err(adopt_unused(state, node, blocks, state.labels(node, []), Some(held)).into())
}

/// A block that is flagged as a conflict stays held, since another agent's patch with it may be on its way.
fn check_no_conflict(pass: &Pass, held: &Allocation) -> Result<(), Stop> {
    let Some(block) = held.blocks.iter().find(|block| block.conflict) else { return Ok(()) };
    let other = pass.read_holders(block.cidr)?.allocations.iter().find(|other| other.owner != held.owner);
    let holder = other.map_or("an owner out of scope".into(), |other| format!("{:?}", other.owner));
    let overlap = format!("{} is recorded for the Node, but overlaps a block that {holder} holds", block.cidr);
    Err(Problem::Conflict(format!("{overlap}; the Node waits until one is released")).into())
}

/// Adopts a Node that has a block of another's grant. If it cannot be adopted, requests avoid its blocks instead.
fn record_holder(state: &State, pass: &Pass, holder: &Rc<Node>) -> Result<(), Stop> {
    let is_adoptable = match pass.read_allocation(state, &holder.name) {
        Err(Stop::Problem(Problem::Refused(_))) => false,
        read => read.map(|_| true)?,
    };
    // With two agents the holder may be gone already, and the other agent may be writing this very grant.
    pass.confirm_exists(state, holder)?;
    if is_adoptable { adopt(state, pass, holder) } else { Ok(()) }
}

/// Frees what the Node's name holds, once a live read has shown that the Node still has no blocks.
fn release(
    state: &State,
    pass: &Pass,
    node: &Node,
    held: &Rc<Allocation>,
    taken: Option<(Cidr, Rc<Node>)>,
) -> Result<(), Stop> {
    if pass.released.is_some() {
        return Err(Problem::Outdated.into());
    }
    pass.confirm_exists(state, node)?;
    Err(Action::Release { held: held.clone(), taken }.into())
}

fn adopt_unused(
    state: &State,
    node: &Node,
    blocks: Vec<Cidr>,
    labels: Labels,
    held: Option<&Rc<Allocation>>,
) -> Action {
    let mut request = AdoptRequest::new(state.owner(&node.name), blocks).space(&state.settings.space).uid(&node.uid);
    (request.labels, request.revision) = (labels, held.map(|held| held.revision.clone()));
    // An older server ignores this, and flags the overlap in its reply.
    request.refuse_overlap = true;
    Action::AdoptUnused(request)
}

fn in_order(blocks: impl Iterator<Item = Cidr>, families: &[Family]) -> Vec<Cidr> {
    let mut blocks = Vec::from_iter(blocks);
    blocks.sort_by_key(|block| families.iter().position(|&family| family == block.family()));
    blocks
}
