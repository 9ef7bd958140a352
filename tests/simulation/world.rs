//! The ledger and the cluster, what must always hold of them, and the calls that reach them.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    task::Poll,
    time::SystemTime,
};

use cidrd::{Allocation, Cidr, Filter, Labels, PoolKind, PoolSpec, Revision, UpdateAllocationRequest};
use fastrand::Rng;

use crate::{
    ledger::{Call, Facts, Ledger},
    nodes::model::node::Node,
};

pub const CLUSTER_ID: &str = "ours";
pub const SPACE: &str = "default";
pub const NODES: [&str; 3] = ["a", "b", "c"];
pub const NODE_POOL: &str = "kubernetes-pods";
pub const NODE_RANGE: &str = "10.0.0.0/22";

/// A running sandbox.
#[derive(Debug)]
pub struct Running {
    pub id: u64,
    pub node: &'static str,
    /// Its address, or the block that this is in.
    pub block: Cidr,
    pub owner: String,
}

pub struct World {
    pub ledger: Ledger,
    pub nodes: BTreeMap<&'static str, Node>,
    /// Each one's UID.
    pub pods: BTreeMap<String, String>,
    pub has_stateful_set: bool,
    pub running: Vec<Running>,
}

pub fn now() -> Call {
    Call { now: SystemTime::UNIX_EPOCH, caller: String::new() }
}

pub fn node_owner(name: &str) -> String {
    format!("node/kubernetes/{name}")
}

pub fn empty_ledger(epoch: u64) -> Ledger {
    let mut ledger = Ledger::new(Facts { revision: Revision::new(epoch.to_string(), 0), ..Facts::default() });
    for (name, range) in [(NODE_POOL, NODE_RANGE), ("blocks", "10.1.0.0/22"), ("lan", "10.2.0.0/29")] {
        let mut pool = PoolSpec::new(name, [range.parse().unwrap()]);
        pool.kind = if name == "lan" { PoolKind::Addresses } else { PoolKind::Blocks };
        ledger.create_pool(&now(), pool.into()).unwrap();
    }
    ledger
}

impl World {
    pub fn held(&self, owner: &str) -> Option<Allocation> {
        self.ledger.held_by(SPACE, owner).map(std::sync::Arc::unwrap_or_clone)
    }

    pub fn list(&self, owner_prefix: &str) -> Vec<Allocation> {
        let (filter, start) = (Filter::space(SPACE).owner_prefix(owner_prefix), Default::default());
        self.ledger.snapshot(None).matching(&filter, &start).map(std::sync::Arc::unwrap_or_clone).collect()
    }

    /// Returns whether the allocation was still at the revision that was read.
    pub fn relabel(&mut self, held: &Allocation, labels: Labels) -> bool {
        let mut request = UpdateAllocationRequest::new(&held.owner).revision(held.revision.clone());
        request.labels = Some(labels);
        self.ledger.update_allocation(&now(), request).is_ok()
    }

    /// `is_whole` is false where the store can be lost.
    pub fn check(&self, is_whole: bool) {
        let holds = |owner: &str, block| self.held(owner).is_some_and(|held| held.cidrs().any(|own| own == block));
        for (name, node) in &self.nodes {
            let Some(&block) = node.blocks.first() else { continue };
            assert!(
                self.nodes.values().all(|it| it.name == *name || it.blocks != node.blocks),
                "two Nodes have {block}"
            );
            assert!(!is_whole || holds(&node_owner(name), block), "the record lacks {block} of Node {name}");
        }
        for sandbox @ Running { id, node, block, owner } in &self.running {
            assert!(holds(owner, *block), "the record lacks the address of {sandbox:?}");
            let may_share = |other: &Running| other.id == *id || (other.node == *node && block.prefix_length() < 32);
            let twin = self.running.iter().find(|other| other.block == *block && !may_share(other));
            assert!(twin.is_none(), "{sandbox:?} and {twin:?} have one address");
        }
    }
}

type LateCall = Box<dyn FnOnce(&mut World)>;

pub struct Simulation {
    pub world: RefCell<World>,
    pub random: RefCell<Rng>,
    pub has_faults: Cell<bool>,
    /// Those whose callers have given up. `None` if such calls never arrive.
    pub late_calls: RefCell<Option<Vec<LateCall>>>,
    pub counts: RefCell<BTreeMap<String, u64>>,
}

/// Lets the schedule run something else.
pub async fn yield_now() {
    let mut has_yielded = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut has_yielded, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

impl Simulation {
    pub fn below(&self, bound: usize) -> usize {
        self.random.borrow_mut().usize(..bound)
    }

    pub fn new_id(&self) -> u64 {
        self.random.borrow_mut().u64(..)
    }

    pub fn count(&self, what: &str) {
        let mut counts = self.counts.borrow_mut();
        match counts.get_mut(what) {
            Some(count) => *count += 1,
            None => _ = counts.insert(what.into(), 1),
        }
    }

    /// Anything can happen before the call takes effect, and before its reply arrives. `None` if no reply does.
    pub async fn call<T>(&self, call: impl FnOnce(&mut World) -> T + 'static) -> Option<T> {
        yield_now().await;
        let fate = if self.has_faults.get() { self.below(24) } else { usize::MAX };
        if fate < 2 {
            let late: LateCall = Box::new(move |world| drop(call(world)));
            if let Some(late_calls) = &mut *self.late_calls.borrow_mut() {
                late_calls.extend((fate == 0).then_some(late));
            }
            return None;
        }
        let reply = call(&mut self.world.borrow_mut());
        yield_now().await;
        (fate != 2).then_some(reply)
    }
}
