//! A host with the daemon: its kubelet, and the plugin's calls around its real decisions.
//!
//! A plugin that is killed looks like one whose call gets no reply. Addresses within a block are not modelled.

use std::cell::{Cell, RefCell};

use cidrd::{
    AllocateRequest, Allocation, Cidr, Labels, ReleaseRequest,
    kubernetes::{POD_LABEL, POD_UID_LABEL, User, WORKLOAD_LABEL},
};

use crate::{
    programs::plugin::{self, BOOT_LABEL, Confirmation, LiveNode, Sandbox, Take},
    world::{Running, Simulation, node_owner, now, yield_now},
};

pub const STABLE_OWNER: &str = "cni-stable/kubernetes/default/pod/db-0/net";

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    ClusterWide,
    Stable,
    NodeBlock,
    OwnBlock,
}

#[derive(Clone)]
pub struct Attachment {
    id: u64,
    mode: Mode,
    user: User,
}

#[derive(Default)]
pub struct Machine {
    pub node: &'static str,
    pub boot: Cell<u64>,
    /// The Node's blocks, and its own.
    known: [RefCell<Vec<Cidr>>; 2],
    confirmed: RefCell<Option<Confirmation>>,
    /// The attachments whose DEL is yet to come.
    pub ended: RefCell<Vec<Attachment>>,
}

async fn get(simulation: &Simulation, owner: &str) -> Option<Option<Allocation>> {
    let owner = owner.to_owned();
    simulation.call(move |world| world.held(&owner)).await
}

async fn allocate(simulation: &Simulation, request: AllocateRequest) -> Option<Allocation> {
    let granted = simulation.call(move |world| world.ledger.allocate(&now(), &request, &|_| true)).await?;
    granted.ok().map(std::sync::Arc::unwrap_or_clone)
}

async fn relabel(simulation: &Simulation, held: Allocation, labels: Labels) -> Option<bool> {
    simulation.call(move |world| world.relabel(&held, labels)).await
}

impl Machine {
    pub fn new(node: &'static str) -> Self {
        Self { node, ..Self::default() }
    }

    fn owner(&self, attachment: &Attachment) -> String {
        match attachment.mode {
            Mode::ClusterWide => format!("cni/kubernetes/{}/host/net/{}/eth0", self.node, attachment.id),
            Mode::Stable => STABLE_OWNER.into(),
            Mode::NodeBlock => node_owner(self.node),
            Mode::OwnBlock => format!("cni-block/kubernetes/{}/host/net", self.node),
        }
    }

    fn sandbox(&self, attachment: &Attachment) -> Sandbox<'_> {
        Sandbox { node: self.node, user: attachment.user.clone(), is_migration_target: false }
    }

    /// Creates a pod, runs it in one sandbox or two, and deletes it.
    pub async fn run_pod(&self, simulation: &Simulation, mode: Mode) {
        let pod_uid = format!("uid-{}", simulation.new_id());
        let pod = if mode == Mode::Stable { "db-0" } else { &pod_uid }.to_owned();
        if simulation.world.borrow().pods.contains_key(&pod) {
            return;
        }
        simulation.world.borrow_mut().pods.insert(pod.clone(), pod_uid.clone());
        let place = || simulation.world.borrow().nodes.get(self.node).map(|node| (node.uid.clone(), self.boot.get()));
        for _ in 0..=simulation.below(2) {
            let (Some(began_on), id) = (place(), simulation.new_id()) else { break };
            let (host, boot, container) = (self.node.into(), self.boot.get().to_string(), id.to_string());
            let (pod, pod_uid, interface) = (pod.clone(), pod_uid.clone(), "eth0".into());
            let user = User { pod, pod_uid, host, boot, container, interface, netns: String::new() };
            let attachment = Attachment { id, mode, user };
            let granted = self.add(simulation, &attachment).await;
            if let Some(block) = granted.filter(|_| place() == Some(began_on)) {
                let owner = self.owner(&attachment);
                simulation.world.borrow_mut().running.push(Running { id, node: self.node, block, owner });
                simulation.count(match mode {
                    Mode::ClusterWide => "a pod with an address of its own",
                    Mode::Stable => "a pod with a stable address",
                    Mode::NodeBlock => "a pod in its Node's block",
                    Mode::OwnBlock => "a pod in its host's block",
                });
                for _ in 0..simulation.below(16) + 1 {
                    yield_now().await;
                }
                simulation.world.borrow_mut().running.retain(|it| it.id != id);
            }
            // The DEL is lost, or comes once or twice.
            self.ended.borrow_mut().extend(vec![attachment; simulation.below(3)]);
        }
        simulation.world.borrow_mut().pods.remove(&pod);
    }

    async fn add(&self, simulation: &Simulation, attachment: &Attachment) -> Option<Cidr> {
        let (request, User { pod, pod_uid, boot, .. }) =
            (AllocateRequest::new(self.owner(attachment)), &attachment.user);
        match attachment.mode {
            Mode::ClusterWide => {
                let request = request.pool("lan").uid(attachment.id.to_string()).label(BOOT_LABEL, boot);
                let request = request.label(POD_LABEL, format!("default/{pod}")).label(POD_UID_LABEL, pod_uid);
                allocate(simulation, request).await?.cidrs().next()
            }
            Mode::Stable => self.take_stable(simulation, self.sandbox(attachment), request.pool("lan")).await,
            Mode::NodeBlock | Mode::OwnBlock => {
                self.serve_from_block(simulation, attachment, request.pool("blocks")).await
            }
        }
    }

    async fn take_stable(
        &self,
        simulation: &Simulation,
        sandbox: Sandbox<'_>,
        mut request: AllocateRequest,
    ) -> Option<Cidr> {
        request.labels = sandbox.added_to(Labels::from_iter([(WORKLOAD_LABEL, "db")]));
        loop {
            let Some(held) = get(simulation, STABLE_OWNER).await? else {
                allocate(simulation, request.clone()).await?;
                continue;
            };
            let address = held.cidrs().next();
            match sandbox.take(&held) {
                Take::Done => return address,
                Take::Wait { .. } => {
                    simulation.count("a wait for a stable address");
                    return None;
                }
                Take::Relabel(labels) if relabel(simulation, held.clone(), labels.clone()).await? => return address,
                Take::Relabel(_) => {}
            }
        }
    }

    async fn serve_from_block(
        &self,
        simulation: &Simulation,
        attachment: &Attachment,
        request: AllocateRequest,
    ) -> Option<Cidr> {
        let (name, owner, is_own) = (self.node, request.owner.clone(), attachment.mode == Mode::OwnBlock);
        let node = simulation.call(move |world| world.nodes.get(name).cloned()).await??;
        let (node, known) = (LiveNode { uid: node.uid, pod_cidrs: node.blocks }, &self.known[usize::from(is_own)]);
        let mut blocks = known.borrow().clone();
        if !blocks.is_empty()
            && let Some(held) = get(simulation, &owner).await
        {
            blocks = plugin::blocks_to_keep(&blocks, held.as_ref());
            known.replace(blocks.clone());
        }
        if blocks.is_empty() {
            let held = if is_own { allocate(simulation, request).await? } else { get(simulation, &owner).await?? };
            blocks = Some(held).filter(|held| held.blocks.iter().all(|block| !block.conflict))?.cidrs().collect();
            known.replace(blocks.clone());
        }
        if !is_own {
            return match node.lacks(&blocks) {
                None => Some(blocks[0]),
                Some(_) => {
                    simulation.count("a wait for an earlier Node's block");
                    None
                }
            };
        }
        let wanted =
            Confirmation { boot: attachment.user.boot.clone(), node_uid: Some(node.uid), blocks: blocks.clone() };
        if !self.confirmed.borrow().as_ref().is_some_and(|earlier| earlier.covers(&wanted)) {
            let held = get(simulation, &owner).await?.filter(|held| plugin::holds_all(held, &blocks))?;
            if let Some(labels) = wanted.labels(&held) {
                relabel(simulation, held, labels).await?.then_some(())?;
            }
            self.confirmed.replace(Some(wanted));
        }
        Some(blocks[0])
    }

    /// One that gets no reply is queued again.
    pub async fn del(&self, simulation: &Simulation, attachment: Attachment) {
        let sent = async {
            if attachment.mode == Mode::ClusterWide {
                let mut request = ReleaseRequest::new(self.owner(&attachment)).uid(attachment.id.to_string());
                let outcome = simulation.call(move |world| world.ledger.release(&now(), &request)).await?;
                request = ReleaseRequest::of(match plugin::leftover(&outcome, false) {
                    Some(held) => held,
                    None => return Some(()),
                });
                simulation.call(move |world| world.ledger.release(&now(), &request)).await?;
            } else if attachment.mode == Mode::Stable {
                while let Some(held) =
                    get(simulation, STABLE_OWNER).await?.filter(|it| self.sandbox(&attachment).is_user_of(it))
                {
                    let mut labels = held.labels.clone();
                    labels.remove(&User::key(self.node));
                    relabel(simulation, held, labels).await?;
                }
            }
            Some(())
        };
        if sent.await.is_none() {
            self.ended.borrow_mut().push(attachment);
        }
    }

    pub async fn free_earlier_boots(&self, simulation: &Simulation) {
        let (prefix, boot) = (format!("cni/kubernetes/{}/", self.node), self.boot.get());
        for held in simulation.call(move |world| world.list(&prefix)).await.unwrap_or_default() {
            // A reboot has ended the process.
            if self.boot.get() == boot && plugin::is_of_earlier_boot(&held, &boot.to_string()) {
                simulation.count("a release for an earlier boot");
                simulation.call(move |world| world.ledger.release(&now(), &ReleaseRequest::of(&held))).await;
            }
        }
    }
}
