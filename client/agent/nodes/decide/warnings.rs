//! The Warning events that a finished pass calls for. A Node's blocks cannot change, so most only tell the operator.

use std::rc::Rc;

use cidrd::{Allocation, Cidr, wire::listed};

use super::{action::Holders, annotations, host_prefix, pass::Pass, problem::Problem};
use crate::nodes::model::{node::Node, state::State};

/// The most other holders that are named for one block or address.
const MAX_NAMED: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    NotAvailable,
    AssignmentFailed,
    AssignedElsewhere,
    OutsidePool,
    Conflict,
    FamilyMissing,
    HoldsNodeAddress,
    AnnotationIgnored,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NotAvailable => "CIDRNotAvailable",
            Self::AssignmentFailed => "CIDRAssignmentFailed",
            Self::AssignedElsewhere => "CIDRAssignedElsewhere",
            Self::OutsidePool => "CIDROutsidePool",
            Self::Conflict => "CIDRConflict",
            Self::FamilyMissing => "CIDRFamilyMissing",
            Self::HoldsNodeAddress => "CIDRHoldsNodeAddress",
            Self::AnnotationIgnored => "CIDRAnnotationIgnored",
        }
    }

    /// `None` for a problem that is not the Node's, or that goes away by itself.
    pub fn of(problem: &Problem) -> Option<Self> {
        match problem {
            Problem::NoRoom { .. } | Problem::NotAvailable(_) | Problem::Cloud(_) => Some(Self::NotAvailable),
            Problem::Refused(_) | Problem::CallFailed(_) => Some(Self::AssignmentFailed),
            Problem::Conflict(_) => Some(Self::Conflict),
            Problem::Outdated | Problem::ServerUnavailable(_) | Problem::EpochChanged => None,
        }
    }
}

pub struct Warning {
    pub node: Rc<Node>,
    pub reason: Reason,
    pub message: String,
}

impl Warning {
    pub fn new(node: &Rc<Node>, reason: Reason, message: impl Into<String>) -> Self {
        Self { node: node.clone(), reason, message: message.into() }
    }
}

pub fn after(state: &State, pass: &Pass, problem: Option<&Problem>) -> Vec<Warning> {
    let Some(node) = state.nodes.get(&pass.name) else { return Vec::new() };
    let mut warnings = Vec::new();
    let held = pass.held(&node.name).filter(|held| !node.blocks.is_empty() && state.is_record_of(held, node));
    if let Some(held) = held {
        warnings.extend(of_blocks(state, pass, node, held));
    }
    if held.is_some() || (node.blocks.is_empty() && !node.is_terminating) {
        warnings.extend(of_addresses(state, node));
        let ignored = annotations::ignored(&state.settings, node, held.map(Rc::as_ref));
        warnings.extend(ignored.into_iter().map(|message| Warning::new(node, Reason::AnnotationIgnored, message)));
    }
    warnings.extend(problem.and_then(|problem| Some(Warning::new(node, Reason::of(problem)?, problem.to_string()))));
    warnings
}

fn of_blocks(state: &State, pass: &Pass, node: &Rc<Node>, held: &Allocation) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for block in &held.blocks {
        let cidr = block.cidr;
        if state.is_outside_pools(held, block) && !host_prefix::is_of_host(&state.settings, node, cidr) {
            let message = format!("{cidr} is outside every pool; it stays held while the Node exists");
            warnings.push(Warning::new(node, Reason::OutsidePool, message));
        }
        if let Some(holders) = pass.holders.get(&cidr) {
            warnings.extend(of_conflict(state, node, cidr, holders));
        }
    }
    let missing = state.missing_families(node);
    if !missing.is_empty() {
        let advice = "and pod ranges cannot be changed; recreate it to get one";
        let message = format!("the Node has no {} block, {advice}", listed(missing));
        warnings.push(Warning::new(node, Reason::FamilyMissing, message));
    }
    warnings
}

/// Warns the other holder too, if it is a Node of this cluster.
fn of_conflict(state: &State, node: &Rc<Node>, cidr: Cidr, holders: &Holders) -> Vec<Warning> {
    let withheld = holders.has_withheld.then(|| format!("{cidr} overlaps a block that is outside this agent's scope"));
    let mut warnings = Vec::from_iter(withheld.map(|message| Warning::new(node, Reason::Conflict, message)));
    let overlap = |node, ours, theirs, owner: &str| {
        let message = format!("{ours} overlaps {theirs}, which {owner:?} holds; recreate one of them");
        Warning::new(node, Reason::Conflict, message)
    };
    let owner = state.owner(&node.name);
    for other in holders.allocations.iter().filter(|other| other.owner != owner).take(MAX_NAMED) {
        let Some(theirs) = other.block(cidr.family()).map(|block| block.cidr) else { continue };
        warnings.push(overlap(node, cidr, theirs, &other.owner));
        let peer = state.node_of(&other.owner).and_then(|name| state.nodes.get(name));
        warnings.extend(peer.map(|peer| overlap(peer, theirs, cidr, &owner)));
    }
    warnings
}

/// Warns both Nodes when one's own address lies in the other's block.
fn of_addresses(state: &State, node: &Rc<Node>) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for &address in &node.addresses {
        let holders = state.nodes.holders_of(address.into()).filter(|(_, holder)| holder.name != node.name);
        for (block, holder) in holders.take(MAX_NAMED) {
            let message = format!(
                "{address}, an address of Node {}, lies in {block}, the pod range of Node {}",
                node.name, holder.name
            );
            warnings.extend([node, holder].map(|node| Warning::new(node, Reason::HoldsNodeAddress, &message)));
        }
    }
    warnings
}
