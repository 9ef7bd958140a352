//! Records the blocks that a Node already has.

use std::rc::Rc;

use cidrd::{AdoptRequest, Cidr};

use super::{
    action::Action,
    pass::{Pass, Stop},
};
use crate::nodes::model::{node::Node, state::State};

/// They replace whatever the Node's name held. They are in use, so they are recorded even if they are a conflict.
pub fn adopt(state: &State, pass: &Pass, node: &Rc<Node>) -> Result<(), Stop> {
    let blocks = state.nodes.blocks_in_use(&node.name);
    if blocks.is_empty() || pass.held(&node.name).is_some_and(|held| state.is_record_of(held, node)) {
        return Ok(());
    }
    let held = pass.read_allocation(state, &node.name)?;
    let mut request =
        AdoptRequest::new(state.owner(&node.name), blocks.to_vec()).space(&state.settings.space).uid(&node.uid);
    // A block inside a pool was granted by that pool, before the source became a cloud. GCE is the exception: its
    // alias ranges lie inside the cluster's range too.
    let may_be_a_clouds = |block: &Cidr| !state.is_in_a_pool(*block) || node.provider_id.starts_with("gce://");
    request.labels = state.labels(node, blocks.iter().copied().filter(may_be_a_clouds));
    let unused_grant = match held {
        None => None,
        Some(held) if held.uid.as_ref() != Some(&node.uid) => {
            pass.confirm_exists(state, node)?;
            request.revision = Some(held.revision.clone());
            None
        }
        // The blocks are only those of a patch that may never have landed. Another agent may be using this grant.
        Some(_) if node.blocks.is_empty() => return Ok(()),
        Some(held) => Some(held.clone()).filter(|held| !held.cidrs().eq(blocks.iter().copied())),
    };
    Err(Action::AdoptInUse { node: node.clone(), request, unused_grant }.into())
}
