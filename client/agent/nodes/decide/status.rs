//! What a cloud's own allocator would write to a Node's status. Every pass checks it, so a crash loses no write.

use std::rc::Rc;

use cidrd::wire::listed;

use super::{
    action::Action,
    pass::{Goal, Pass, Stop},
    problem::Problem,
    request::{cloud_blocks, instance, instance_id},
};
use crate::nodes::model::{node::Node, source::Source, state::State};

pub fn reconcile(state: &State, pass: &Pass) -> Result<(), Stop> {
    if let Some(problem) = &pass.status_problem {
        return Err(problem.clone().into());
    }
    let Some(node) = state.nodes.get(&pass.name).filter(|_| pass.goal == Goal::Reconcile) else { return Ok(()) };
    gce_network_condition(state, pass, node)?;
    aws_addresses(state, pass, node)
}

fn gce_network_condition(state: &State, pass: &Pass, node: &Rc<Node>) -> Result<(), Stop> {
    let blocks = node.blocks.iter().filter(|block| state.settings.source_of(node, block.family()) == Source::Gce);
    let blocks = Vec::from_iter(blocks.copied());
    if blocks.is_empty() || node.is_network_available || pass.has_set_network {
        return Ok(());
    }
    let routed = cloud_blocks(state, pass, node, &Vec::from_iter(blocks.iter().map(|block| block.family())))?;
    if routed != blocks {
        let why = format!("the Node has {}, but Compute Engine routes {} to it", listed(blocks), listed(routed));
        return Err(Problem::Refused(why).into());
    }
    Err(Action::SetNetworkAvailable(node.clone()).into())
}

fn aws_addresses(state: &State, pass: &Pass, node: &Rc<Node>) -> Result<(), Stop> {
    if !state.settings.cloud.aws_node_addresses || !node.provider_id.starts_with("aws://") || pass.has_set_addresses {
        return Ok(());
    }
    let id = instance_id(node, Source::Aws)?;
    let addresses = match state.cloud_addresses.get(&id) {
        Some(addresses) => addresses.clone(),
        None => instance(pass, id)?.addresses.clone().map_err(Problem::Cloud)?,
    };
    if node.reported_addresses == addresses {
        return Ok(());
    }
    Err(Action::SetAddresses { node: node.clone(), addresses }.into())
}
