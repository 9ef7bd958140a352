//! What a sweep has to do, once it has listed the server's records.

use std::rc::Rc;

use crate::nodes::model::{node::Node, state::State};

/// Another cluster has allocations under this one's name.
pub struct NameClash {
    pub message: String,
    /// If both clusters already have Nodes under the name, stopping one agent would help neither.
    pub is_fatal: bool,
}

pub fn name_clash(state: &State) -> Option<NameClash> {
    let all = || state.cache.allocations.values();
    let other = all().find_map(|held| state.other_cluster(held))?;
    Some(NameClash { message: state.name_clash(other), is_fatal: !all().any(|held| state.is_ours(held)) })
}

/// The names of the Nodes that have, or may have, blocks that the server is not known to have.
pub fn unrecorded(state: &State) -> Vec<String> {
    let is_unrecorded = |node: &&Rc<Node>| {
        !state.nodes.blocks_in_use(&node.name).is_empty()
            && state.cache.allocations.get(&node.name).is_none_or(|held| !state.is_record_of(held, node))
    };
    state.nodes.iter().filter(is_unrecorded).map(|node| node.name.clone()).collect()
}
