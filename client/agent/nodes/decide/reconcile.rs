//! The next thing to do about a Node.

use std::rc::Rc;

use super::{
    action::Action,
    adopt::adopt,
    assign::assign,
    host_prefix,
    pass::{Goal, Pass, Stop},
    problem::Problem,
    status,
};
use crate::nodes::model::{instance::InstanceId, node::Node, state::State};

#[derive(Debug)]
pub enum Decision {
    Call(Box<Action>),
    Finish(Outcome),
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub problem: Option<Problem>,
    /// The instance to ask the cloud about. The Node needs another pass when the answer is there.
    pub lookup: Option<InstanceId>,
}

pub fn decide(state: &State, pass: &Pass) -> Decision {
    let mut outcome = Outcome::default();
    // A problem with one part does not stop the other: a Node that waits for blocks still gets its addresses.
    for part in [reconcile_blocks, status::reconcile] {
        match part(state, pass) {
            Ok(()) => {}
            Err(Stop::Call(action)) => return Decision::Call(action),
            Err(Stop::AskCloud(id)) => outcome.lookup = Some(id),
            Err(Stop::Problem(problem)) => _ = outcome.problem.get_or_insert(problem),
        }
    }
    Decision::Finish(outcome)
}

/// [`decide`], for a caller that will make the call. Blocks count as the Node's from before its patch is sent.
pub fn decide_and_claim(state: &mut State, pass: &Pass) -> Decision {
    let decision = decide(state, pass);
    if let Decision::Call(action) = &decision
        && let Action::SetPodCidrs { node, grant } = &**action
    {
        state.nodes.claim(node, grant.cidrs().collect());
    }
    decision
}

fn reconcile_blocks(state: &State, pass: &Pass) -> Result<(), Stop> {
    if let Some(problem) = &pass.blocks_problem {
        return Err(problem.clone().into());
    }
    host_prefix::delete_emptied_pool(state, pass)?;
    if let Some(Err(_)) = pass.patch {
        // The patch may have been applied all the same. The grant stays, and the Node shows what happened.
        pass.read_live_uid(state, &pass.name)?;
    }
    let node = state.nodes.get(&pass.name);
    if node.map(|node| &node.uid) != pass.uid.as_ref() {
        return Err(Problem::Outdated.into());
    }
    match (node, &pass.patch) {
        (Some(node), _) if pass.goal == Goal::Adopt => adopt(state, pass, node),
        (None, _) if pass.goal == Goal::Adopt => Ok(()),
        (None, _) => release_if_gone(state, pass),
        (Some(node), _) if !node.blocks.is_empty() => {
            adopt(state, pass, node).and_then(|()| inspect(state, pass, node))
        }
        (Some(_), Some(Err(problem))) => Err(problem.clone().into()),
        // It keeps any grant until it is gone, since a patch may still land.
        (Some(node), _) if node.is_terminating => Ok(()),
        (Some(node), _) => assign(state, pass, node),
    }
}

fn release_if_gone(state: &State, pass: &Pass) -> Result<(), Stop> {
    let Some(held) = pass.held(&pass.name).filter(|held| state.is_ours(held)) else { return Ok(()) };
    match pass.read_live_uid(state, &pass.name)? {
        None => Err(Action::Release { held: held.clone(), taken: None }.into()),
        // The watch has yet to bring the Node. If it is deleted before that, the next sweep frees its blocks.
        Some(_) => Ok(()),
    }
}

/// For a Node whose blocks are recorded: restores its host's pool, and reads what the warnings need.
fn inspect(state: &State, pass: &Pass, node: &Rc<Node>) -> Result<(), Stop> {
    let Some(held) = pass.held(&node.name) else { return Ok(()) };
    for block in &held.blocks {
        if state.is_outside_pools(held, block) {
            host_prefix::restore_pool(state, pass, node, block.cidr)?;
        }
        if block.conflict {
            pass.read_holders(block.cidr)?;
        }
    }
    Ok(())
}
