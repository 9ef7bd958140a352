//! Everything that decisions are based on, apart from the calls of one pass.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
};

use cidrd::{Allocation, Block, Cidr, Event, Family, Labels, Pool, kubernetes::CLUSTER_ID_LABEL};

use super::{
    index::NodeIndex,
    instance::{Answer, InstanceId},
    node::{Node, NodeAddress},
    settings::Settings,
};

pub struct State {
    pub settings: Settings,
    pub cluster_id: String,
    pub nodes: NodeIndex,
    /// The ranges of each ServiceCIDR object.
    pub service_cidrs: BTreeMap<String, Vec<Cidr>>,
    pub cache: ServerCache,
    /// Nodes whose allocation is another cluster's, or out of the agent's scope. The server may not know their
    /// blocks, so every request avoids those.
    pub unadoptable: BTreeSet<String>,
    /// By Node name. The Node's next pass uses it up.
    pub cloud_answers: HashMap<String, Answer>,
    /// Kept until the next sweep, so that a change to a Node costs no lookup.
    pub cloud_addresses: HashMap<InstanceId, Vec<NodeAddress>>,
}

/// What the server has, as far as its watch has told. It can lag, so no grant is taken from it, and a change that
/// is based on it carries a revision for the server to check.
#[derive(Default)]
pub struct ServerCache {
    /// The ID of the store that was swept.
    pub epoch: String,
    /// By Node name.
    pub allocations: BTreeMap<String, Rc<Allocation>>,
    pub pools: BTreeMap<String, Pool>,
}

impl State {
    pub fn new(settings: Settings, cluster_id: String) -> Self {
        let (nodes, service_cidrs, cache, unadoptable, cloud_answers, cloud_addresses) = Default::default();
        Self { settings, cluster_id, nodes, service_cidrs, cache, unadoptable, cloud_answers, cloud_addresses }
    }

    /// Replaces the cache with fresh lists.
    pub fn load_cache(&mut self, epoch: &str, allocations: Vec<Allocation>, pools: Vec<Pool>) {
        let by_node = |held: Allocation| Some((self.node_of(&held.owner)?.to_owned(), Rc::new(held)));
        let allocations = allocations.into_iter().filter_map(by_node).collect();
        let pools = pools.into_iter().map(|pool| (pool.spec.name.clone(), pool)).collect();
        self.cache = ServerCache { epoch: epoch.to_owned(), allocations, pools };
    }

    /// Follows one change on the server. Returns the name of the Node that it concerns, if any.
    pub fn update_cache(&mut self, event: &Event) -> Option<String> {
        if let Some(change) = &event.pool {
            let name = change.subject().spec.name.clone();
            match change.after() {
                Some(pool) => self.cache.pools.insert(name, Pool::clone(pool)),
                None => self.cache.pools.remove(&name),
            };
        }
        let change = event.allocation.as_ref()?;
        let node = self.node_of(&change.subject().owner)?.to_owned();
        match change.after() {
            Some(allocation) => self.cache.allocations.insert(node.clone(), Allocation::clone(allocation).into()),
            None => self.cache.allocations.remove(&node),
        };
        Some(node)
    }

    pub fn add_cloud_answer(&mut self, node: String, answer: Answer) {
        if let Ok(Ok(addresses)) = answer.instance.as_ref().map(|instance| &instance.addresses) {
            self.cloud_addresses.insert(answer.id.clone(), addresses.clone());
        }
        self.nodes.mark_changed(node.clone());
        self.cloud_answers.insert(node, answer);
    }

    /// The owner under which a Node's blocks are recorded.
    pub fn owner(&self, node: &str) -> String {
        self.settings.owner_prefix() + node
    }

    /// The name of this cluster's Node that an owner stands for, if any.
    pub fn node_of<'a>(&self, owner: &'a str) -> Option<&'a str> {
        owner.strip_prefix(&self.settings.owner_prefix())
    }

    /// The labels of a Node's allocation: the cluster's ID, and the source of each of `blocks` that is a cloud's.
    pub fn labels(&self, node: &Node, blocks: impl IntoIterator<Item = Cidr>) -> Labels {
        let mut labels = Labels::from_iter([(CLUSTER_ID_LABEL, &self.cluster_id)]);
        for family in blocks.into_iter().map(Cidr::family) {
            if let Some(cloud) = self.settings.source_of(node, family).cloud() {
                labels.insert(Allocation::source_label(family), cloud);
            }
        }
        labels
    }

    pub fn is_ours(&self, allocation: &Allocation) -> bool {
        allocation.labels.get(CLUSTER_ID_LABEL) == Some(&self.cluster_id)
    }

    /// The ID of the other cluster that an allocation belongs to, if it does.
    pub fn other_cluster<'a>(&self, allocation: &'a Allocation) -> Option<&'a str> {
        allocation.labels.get(CLUSTER_ID_LABEL).filter(|id| *id != self.cluster_id)
    }

    /// Whether an allocation has exactly the blocks that this very Node has, or may have.
    pub fn is_record_of(&self, held: &Allocation, node: &Node) -> bool {
        let blocks = self.nodes.blocks_in_use(&node.name).iter().copied();
        self.is_ours(held) && held.uid.as_ref() == Some(&node.uid) && held.cidrs().eq(blocks)
    }

    pub fn manages(&self, pool: &Pool) -> bool {
        pool.spec.management.as_ref().is_some_and(|management| management.manager == self.cluster_id)
    }

    /// The message for when another cluster has this one's name.
    pub fn name_clash(&self, other_id: &str) -> String {
        format!(
            "the name {:?} belongs to the cluster with ID {other_id}, and this cluster has ID {}; give this one another \
             --cluster-name or, if it is that cluster rebuilt, --cluster-id={other_id}",
            self.settings.cluster_name, self.cluster_id
        )
    }

    /// From the flag and from ServiceCIDR objects.
    pub fn service_ranges(&self) -> Vec<Cidr> {
        let all = self.settings.service_ranges.iter().chain(self.service_cidrs.values().flatten());
        Vec::from_iter(BTreeSet::from_iter(all.copied()))
    }

    pub fn is_in_a_pool(&self, block: Cidr) -> bool {
        self.cache.pools.values().any(|pool| pool.spec.ranges.iter().any(|range| range.contains(block)))
    }

    /// Whether a block is in no pool, and did not come from a cloud either.
    pub fn is_outside_pools(&self, held: &Allocation, block: &Block) -> bool {
        block.pool.is_none() && held.source(block.cidr.family()).is_none() && !self.is_in_a_pool(block.cidr)
    }

    /// The families that a Node should have, in order. Empty if that depends on which pools select it.
    pub fn families(&self, node: &Node) -> Vec<Family> {
        let name = self.settings.pool.as_ref().filter(|_| !self.settings.manages_pool());
        let operators_pool = name.and_then(|name| self.cache.pools.get(name));
        self.settings.families(node, operators_pool.iter().flat_map(|pool| pool.spec.families()))
    }

    /// The families that a Node with blocks should have, and has not.
    pub fn missing_families(&self, node: &Node) -> Vec<Family> {
        let is_missing = |&family: &Family| node.blocks.iter().all(|block| block.family() != family);
        self.families(node).into_iter().filter(is_missing).collect()
    }
}
