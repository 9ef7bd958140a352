//! What the plugin makes of the answers that it gets. Nothing here does I/O, so the simulation runs the same rules.

use cidrd::{Allocation, Cidr, Labels, ReleaseOutcome, kubernetes::User};
use serde::{Deserialize, Serialize};

pub const BOOT_LABEL: &str = "cidrd.io/boot";
const NODE_UID_LABEL: &str = "cidrd.io/node-uid";

/// The host's Node, as the API server has it.
#[derive(Clone, Serialize, Deserialize)]
pub struct LiveNode {
    pub uid: String,
    pub pod_cidrs: Vec<Cidr>,
}

/// That the server had these blocks for the host, in this boot and under this Node.
#[derive(Clone, Serialize, Deserialize)]
pub struct Confirmation {
    pub boot: String,
    /// `None` if the Node was not read.
    pub node_uid: Option<String>,
    pub blocks: Vec<Cidr>,
}

/// A sandbox that has a stable address, or wants it.
pub struct Sandbox<'a> {
    pub node: &'a str,
    pub user: User,
    pub is_migration_target: bool,
}

pub enum Take {
    /// The sandbox is the user.
    Done,
    /// Another may still have the address. Its `user` is `None` if the label cannot be read.
    Wait { node: String, user: Option<User> },
    /// Set these labels, at the revision that was read.
    Relabel(Labels),
}

pub fn is_of_earlier_boot(held: &Allocation, boot: &str) -> bool {
    held.labels.get(BOOT_LABEL).is_some_and(|own| own != boot)
}

/// What is left to free after an attachment's own grant was released by its uid. With no later incarnation, whatever
/// else the owner holds is dead too: an earlier one, or an operator's record.
pub fn leftover(outcome: &ReleaseOutcome, is_superseded: bool) -> Option<&Allocation> {
    match outcome {
        ReleaseOutcome::Stale(held) if !is_superseded => Some(held),
        _ => None,
    }
}

pub fn holds_all(held: &Allocation, blocks: &[Cidr]) -> bool {
    blocks.iter().all(|&block| held.cidrs().any(|own| own == block))
}

/// The blocks to go on with, now that the server has said what their owner holds. Empty if one is lost.
pub fn blocks_to_keep(known: &[Cidr], held: Option<&Allocation>) -> Vec<Cidr> {
    match held.filter(|held| holds_all(held, known)) {
        None => Vec::new(),
        Some(held) if held.blocks.iter().any(|block| block.conflict && !known.contains(&block.cidr)) => known.to_vec(),
        Some(held) => held.cidrs().collect(),
    }
}

impl LiveNode {
    /// A Node's name can still hold the block of an earlier Node, which the agent is about to free.
    pub fn lacks(&self, blocks: &[Cidr]) -> Option<Cidr> {
        blocks.iter().copied().find(|block| !self.pod_cidrs.contains(block))
    }
}

impl Confirmation {
    /// A host's blocks go to others when its Node is deleted, as it may have been since an earlier confirmation.
    pub fn covers(&self, wanted: &Self) -> bool {
        (&self.boot, &self.blocks) == (&wanted.boot, &wanted.blocks)
            && (wanted.node_uid.is_none() || self.node_uid == wanted.node_uid)
    }

    /// The labels to give the host's own block, if they change. That makes a new revision, and so stops a release which
    /// the pods controller decided on while the Node was gone.
    pub fn labels(&self, held: &Allocation) -> Option<Labels> {
        let uid = self.node_uid.as_deref().filter(|&uid| held.labels.get(NODE_UID_LABEL) != Some(uid))?;
        let mut labels = held.labels.clone();
        labels.insert(NODE_UID_LABEL, uid);
        Some(labels)
    }
}

impl Sandbox<'_> {
    /// In this boot or an earlier one.
    pub fn is_user_of(&self, held: &Allocation) -> bool {
        let User { host, container, interface, .. } = &self.user;
        User::on(&held.labels, self.node)
            .is_some_and(|it| (&it.host, &it.container, &it.interface) == (host, container, interface))
    }

    pub fn added_to(&self, mut labels: Labels) -> Labels {
        labels.insert(User::key(self.node), self.user.to_string());
        labels
    }

    pub fn take(&self, held: &Allocation) -> Take {
        if self.is_user_of(held) && User::on(&held.labels, self.node).is_some_and(|it| it.boot == self.user.boot) {
            return Take::Done;
        }
        // A kubelet stops a pod's sandbox before it starts the next.
        let has_ended = |node: &str, other: &User| {
            let is_of_earlier_boot = other.host == self.user.host && other.boot != self.user.boot;
            node == self.node && (is_of_earlier_boot || other.pod_uid == self.user.pod_uid)
        };
        let may_run = |(node, user): &(&str, Option<User>)| !user.as_ref().is_some_and(|user| has_ended(node, user));
        let mut others = Vec::from_iter(User::all(&held.labels).filter(may_run));
        if self.is_migration_target && matches!(others[..], [(node, _)] if node != self.node) {
            others.clear();
        }
        match others.into_iter().next() {
            Some((node, user)) => Take::Wait { node: node.into(), user },
            None => Take::Relabel(self.added_to(held.labels.clone())),
        }
    }
}
