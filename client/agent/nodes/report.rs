//! Tells the operator what the controller did: in the log, in metrics, and in events on Nodes.

use cidrd::{Family, wire::listed};
use tracing::{debug, info, warn};

use super::{
    decide::{
        action::{Action, Reply},
        pass::Pass,
        problem::Problem,
        warnings::{self, Reason, Warning},
    },
    metrics::METRICS,
    model::state::State,
};
use crate::kube::events::{Recorder, Subject};

/// For a call that worked.
pub fn call(state: &State, events: &Recorder, pass: &Pass, action: &Action, reply: &Reply) {
    match (action, reply) {
        (Action::SetPodCidrs { node, grant }, _) => {
            info!(node = node.name, blocks = listed(grant.cidrs()), "assigned");
            METRICS.assigned(&state.settings, &Vec::from_iter(grant.cidrs()), state.nodes.known_for(&node.name));
        }
        (Action::AdoptInUse { node, request, unused_grant }, _) => {
            let blocks = listed(&request.blocks);
            if let Some(grant) = unused_grant {
                let question = "is another allocator running, such as kube-controller-manager's?";
                let message =
                    format!("the Node has {blocks} in place of its grant {}; {question}", listed(grant.cidrs()));
                emit(events, Warning::new(node, Reason::AssignedElsewhere, message));
            }
            info!(node = node.name, blocks, "adopted");
        }
        (Action::Release { held, taken }, Reply::Done) => {
            if let Some((block, holder)) = taken {
                let message = "the server granted a block that a Node has; asking again";
                warn!(node = pass.name, holder = holder.name, %block, "{message}");
            }
            info!(node = pass.name, blocks = listed(held.cidrs()), "released");
            METRICS.released(&state.settings, held.cidrs());
        }
        (Action::CreatePool(spec), _) => {
            let (range, length) = (listed(&spec.ranges), spec.prefix_length(Family::Ipv6));
            info!(pool = spec.name, %range, "created a pool for a host's prefix");
            if let Some(size) = state.settings.mask_sizes.get(&Family::Ipv6).filter(|&&size| size != length) {
                warn!(pool = spec.name, "its blocks are /{length}, since a /{size} cannot split the host's prefix");
            }
        }
        (Action::SetAddresses { node, .. }, _) => info!(node = node.name, "wrote the Node's addresses"),
        _ => {}
    }
}

pub fn finished_pass(state: &State, events: &Recorder, pass: &Pass, problem: Option<&Problem>) {
    warnings::after(state, pass, problem).into_iter().for_each(|warning| emit(events, warning));
    let Some(problem) = problem else { return };
    if Reason::of(problem).is_none() {
        debug!(node = pass.name, "trying again: {problem}");
    } else if state.nodes.get(&pass.name).is_none() {
        warn!(node = pass.name, "cannot release the blocks of a deleted Node yet: {problem}");
    }
}

/// Queues an event and logs it, unless the same one was reported lately.
fn emit(events: &Recorder, Warning { node, reason, message }: Warning) {
    let subject =
        Subject { api_version: "v1", kind: "Node", namespace: None, name: node.name.clone(), uid: node.uid.clone() };
    if let Some(message) = events.warn(subject, reason.as_str(), &message) {
        warn!(node = node.name, reason = %reason.as_str(), "{message}");
    }
}
