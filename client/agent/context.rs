//! What the agent's tasks share. They all run on one thread, and no borrow is held across an await.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
};

use cidrd::{AdoptRequest, Adopted, Allocation, Cidr, Client, Event, Labels, Pool, Revision};
use tokio::sync::{Notify, watch};

use crate::{
    events::Events, kube::cluster::Cluster, node::NodeAddress, nodes::Nodes, problem::Problem, settings::Settings,
    sources::lookups::Answer,
};

/// Marks an allocation as one cluster's.
pub const CLUSTER_LABEL: &str = "cidrd.io/cluster-id";

pub struct Context<'a> {
    pub settings: &'a Settings,
    pub cluster: &'a Cluster,
    pub cluster_id: String,
    pub server: Client,
    pub events: Events,
    /// By Node name. Each is used once.
    pub cloud_answers: RefCell<HashMap<String, Answer>>,
    /// By provider ID, until the next sweep.
    pub cloud_addresses: RefCell<HashMap<String, Vec<NodeAddress>>>,
    /// Whether the Nodes have been listed, and their watch is connected.
    pub has_current_nodes: watch::Sender<bool>,
    pub nodes: RefCell<Nodes>,
    pub nodes_changed: Notify,
    /// Counts the complete lists of Nodes. A watch can miss deletions, so each calls for a sweep.
    pub node_lists: watch::Sender<u64>,
    /// The ranges of the ServiceCIDR objects, once they are known.
    pub service_cidrs: watch::Sender<Option<Vec<Cidr>>>,
    pub record: RefCell<Record>,
    /// Nodes whose name another cluster holds. The server cannot know their blocks, so every request avoids them.
    pub unadoptable: RefCell<BTreeSet<String>>,
}

/// What the server has, as of its watch. It can lag, so it only ever decides that there is nothing to do,
/// or supplies a revision for the server to check.
#[derive(Default)]
pub struct Record {
    pub epoch: String,
    /// By Node name.
    pub allocations: HashMap<String, Rc<Allocation>>,
    pub pools: BTreeMap<String, Pool>,
}

impl<'a> Context<'a> {
    pub fn new(settings: &'a Settings, cluster: &'a Cluster, cluster_id: String, server: Client) -> Self {
        let (events, nodes, nodes_changed, node_lists, service_cidrs, record, unadoptable) = Default::default();
        Self {
            settings,
            cluster,
            cluster_id,
            server,
            events,
            cloud_answers: RefCell::default(),
            cloud_addresses: RefCell::default(),
            has_current_nodes: watch::Sender::default(),
            nodes,
            nodes_changed,
            node_lists,
            service_cidrs,
            record,
            unadoptable,
        }
    }

    /// Fails for a reply from another store than the one that was swept, which may not know the Nodes' blocks.
    pub fn check_epoch(&self, revision: &Revision) -> Result<(), Problem> {
        if revision.epoch() == self.record.borrow().epoch { Ok(()) } else { Err(Problem::EpochChanged) }
    }

    /// Adopts blocks that are not in use yet. An older server records an overlap, which then shows as a conflict.
    pub async fn adopt_unshared(&self, mut request: AdoptRequest) -> Result<Allocation, Problem> {
        request.refuse_overlap = true;
        let Adopted { mut allocation, conflicts, .. } = self.server.adopt(request).await?;
        for block in &mut allocation.blocks {
            block.conflict |= conflicts.iter().any(|conflict| conflict.cidr.overlaps(block.cidr));
        }
        Ok(allocation)
    }

    pub fn owner(&self, node: &str) -> String {
        self.settings.owner_prefix() + node
    }

    pub fn labels(&self) -> Labels {
        Labels::from_iter([(CLUSTER_LABEL, &self.cluster_id)])
    }

    pub fn is_ours(&self, allocation: &Allocation) -> bool {
        allocation.labels.get(CLUSTER_LABEL) == Some(&self.cluster_id)
    }

    /// The ID of the other cluster that an allocation belongs to, if it does.
    pub fn other_cluster<'b>(&self, allocation: &'b Allocation) -> Option<&'b str> {
        allocation.labels.get(CLUSTER_LABEL).filter(|id| *id != self.cluster_id)
    }

    pub fn manages(&self, pool: &Pool) -> bool {
        pool.spec.management.as_ref().is_some_and(|management| management.manager == self.cluster_id)
    }

    pub fn name_clash(&self, other_id: &str) -> String {
        format!(
            "the name {:?} belongs to the cluster with ID {other_id}, and this cluster has ID {}; give this one another \
             --cluster-name or, if it is that cluster rebuilt, --cluster-id={other_id}",
            self.settings.cluster_name, self.cluster_id
        )
    }

    /// From the flag and from ServiceCIDR objects.
    pub fn service_ranges(&self) -> Vec<Cidr> {
        let mut ranges = self.settings.service_ranges.clone();
        ranges.extend(self.service_cidrs.borrow().iter().flatten());
        ranges.sort();
        ranges.dedup();
        ranges
    }

    pub fn recorded(&self, node: &str) -> Option<Rc<Allocation>> {
        self.record.borrow().allocations.get(node).cloned()
    }

    pub fn is_in_a_pool(&self, block: Cidr) -> bool {
        self.record.borrow().pools.values().any(|pool| pool.spec.ranges.iter().any(|range| range.contains(block)))
    }

    pub fn pool(&self, name: &str) -> Option<Pool> {
        self.record.borrow().pools.get(name).cloned()
    }
}

impl Record {
    /// Follows one change. Returns the Node that it concerns, if any.
    pub fn apply(&mut self, event: &Event, owner_prefix: &str) -> Option<String> {
        if let Some(change) = &event.pool {
            let name = change.subject().spec.name.clone();
            match change.after() {
                Some(pool) => self.pools.insert(name, Pool::clone(pool)),
                None => self.pools.remove(&name),
            };
        }
        let change = event.allocation.as_ref()?;
        let node = change.subject().owner.strip_prefix(owner_prefix)?.to_owned();
        match change.after() {
            Some(allocation) => self.allocations.insert(node.clone(), Allocation::clone(allocation).into()),
            None => self.allocations.remove(&node),
        };
        Some(node)
    }
}
