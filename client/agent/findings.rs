//! What is wrong with blocks that a Node already has. They cannot be changed, so the Node is only flagged.

use cidrd::{Allocation, Family, wire::listed};

use crate::{
    context::Context,
    events::Warning,
    node::Node,
    problem::Problem,
    sources::{self, host_prefix},
};

/// How many other parties a warning names.
const NAMED: usize = 4;

pub async fn report(context: &Context<'_>, node: &Node, held: &Allocation) -> Result<(), Problem> {
    for block in &held.blocks {
        let cidr = block.cidr;
        let is_expected = block.pool.is_some() || held.source(cidr.family()).is_some() || context.is_in_a_pool(cidr);
        if !is_expected && !host_prefix::rebuild_pool(context, node, cidr).await? {
            context.events.warn(
                node,
                Warning::OutsidePool,
                format!("{cidr} is outside every pool; it stays held while the Node exists"),
            );
        }
        if block.conflict {
            report_conflict(context, node, held, cidr).await?;
        }
    }
    let missing: Vec<Family> =
        sources::families(context, node).into_iter().filter(|&family| held.block(family).is_none()).collect();
    if !missing.is_empty() {
        let message = format!(
            "the Node has no {} block, and pod ranges cannot be changed; recreate it to get one",
            listed(missing)
        );
        context.events.warn(node, Warning::FamilyMissing, message);
    }
    addresses_in_blocks(context, node);
    ignored_annotations(context, node, Some(held));
    Ok(())
}

pub fn ignored_annotations(context: &Context<'_>, node: &Node, held: Option<&Allocation>) {
    for message in sources::pins::ignored_annotations(context.settings, node, held) {
        context.events.warn(node, Warning::AnnotationIgnored, message);
    }
}

async fn report_conflict(
    context: &Context<'_>,
    node: &Node,
    held: &Allocation,
    cidr: cidrd::Cidr,
) -> Result<(), Problem> {
    let holders = context.server.lookup(&held.space, cidr, None).await?;
    if holders.has_withheld {
        context.events.warn(
            node,
            Warning::Conflict,
            format!("{cidr} overlaps a block that is outside this agent's scope"),
        );
    }
    let prefix = context.settings.owner_prefix();
    for other in holders.items.iter().filter(|other| other.owner != held.owner).take(NAMED) {
        let Some(theirs) = other.block(cidr.family()).map(|block| block.cidr) else { continue };
        let overlap = |ours, theirs, owner: &str| {
            format!("{ours} overlaps {theirs}, which {owner:?} holds; recreate one of them")
        };
        context.events.warn(node, Warning::Conflict, overlap(cidr, theirs, &other.owner));
        if let Some(peer) = other.owner.strip_prefix(&prefix).and_then(|name| context.nodes.borrow().get(name)) {
            context.events.warn(&peer, Warning::Conflict, overlap(theirs, cidr, &held.owner));
        }
    }
    Ok(())
}

/// Warns both Nodes when one's own address lies in the other's block.
pub fn addresses_in_blocks(context: &Context<'_>, node: &Node) {
    let nodes = context.nodes.borrow();
    for &address in &node.addresses {
        for (block, holder) in
            nodes.holders_of(address.into()).filter(|(_, holder)| holder.name != node.name).take(NAMED)
        {
            let message = format!(
                "{address}, an address of Node {}, lies in {block}, the pod range of Node {}",
                node.name, holder.name
            );
            context.events.warn(node, Warning::AddressInBlock, &message);
            context.events.warn(holder, Warning::AddressInBlock, &message);
        }
    }
}
