//! What is known of the AddressPools, the namespaces and the server. Only watches change it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use cidrd::{
    AllocateRequest, Allocation, Cidr, Management, Pool, PoolSpec,
    cidr_index::CidrIndex,
    kubernetes::{ClaimKind, Owner},
    wire::{decode_space, given},
};

use super::{
    objects::AddressPool,
    usage::{Account, Share, Usage},
};

#[derive(Debug, Clone)]
pub struct Identity {
    pub cluster_name: String,
    /// `--cluster-id`, or else the same as `kube_system`.
    pub cluster_id: String,
    /// The UID of that namespace, which a rebuilt cluster does not share with the one that it replaces.
    pub kube_system: String,
    /// For the pools that name none.
    pub space: String,
}

impl Identity {
    pub fn new(name: &str, id: Option<&str>, kube_system: String, space: &str) -> Self {
        let cluster_id = id.and_then(given).unwrap_or_else(|| kube_system.clone());
        Self { cluster_name: name.into(), cluster_id, kube_system, space: decode_space(space) }
    }

    pub fn owner(&self, ClaimId { kind, namespace, name }: &ClaimId) -> String {
        format!("{kind}/{}/{namespace}/{name}", self.cluster_name)
    }

    pub fn claim_of(&self, owner: &str) -> Option<ClaimId> {
        let Owner::Claim { kind, cluster, namespace, name } = Owner::parse(owner)? else { return None };
        (cluster == self.cluster_name).then(|| ClaimId { kind, namespace: namespace.into(), name: name.into() })
    }

    /// Of the pool that the AddressPool of this name declares.
    pub fn management(&self, object: &str) -> Management {
        Management::by(format!("{}{}/{object}", Management::ADDRESS_POOL_PREFIX, self.cluster_id))
    }

    pub fn place_of(&self, pool: &AddressPool) -> Place {
        let space = pool.spec.space.as_deref().map_or_else(|| self.space.clone(), decode_space);
        Place { space, name: pool.spec.name.as_deref().unwrap_or(pool.name()).to_owned() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClaimId {
    pub kind: ClaimKind,
    pub namespace: String,
    pub name: String,
}

/// Where a pool is on the server.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub space: String,
    pub name: String,
}

impl From<&PoolSpec> for Place {
    fn from(spec: &PoolSpec) -> Self {
        Self { space: spec.space.clone(), name: spec.name.clone() }
    }
}

/// The blocks that an object tells its users they have.
#[derive(Debug, Clone, PartialEq)]
pub struct Shown {
    pub blocks: Vec<Cidr>,
    /// The AddressPools that must stay for as long as it does.
    pub pools: Vec<String>,
}

pub struct View {
    pub identity: Identity,
    /// Each namespace's labels.
    pub namespaces: HashMap<String, BTreeMap<String, String>>,
    pub epoch: String,
    pub server_pools: HashMap<Place, Arc<Pool>>,
    pools: BTreeMap<String, AddressPool>,
    pools_by_place: HashMap<Place, BTreeSet<String>>,
    /// More than one for a claim only if its owner's name is used in several spaces.
    allocations: HashMap<ClaimId, Vec<Arc<Allocation>>>,
    usage: Usage,
    /// With the grants that are under way.
    expected_usage: Usage,
    /// The grants that have been asked for and not yet answered.
    under_way: HashMap<ClaimId, Vec<Share>>,
    shown: HashMap<ClaimId, Shown>,
    claims_by_pool: HashMap<String, BTreeSet<ClaimId>>,
    /// What is shown, and is not among its claim's allocations.
    unrecorded: CidrIndex<ClaimId>,
}

impl View {
    pub fn new(identity: Identity) -> Self {
        let (namespaces, epoch, server_pools, pools, pools_by_place, allocations) = Default::default();
        let (usage, expected_usage, under_way, shown, claims_by_pool, unrecorded) = Default::default();
        Self {
            identity,
            namespaces,
            epoch,
            server_pools,
            pools,
            pools_by_place,
            allocations,
            usage,
            expected_usage,
            under_way,
            shown,
            claims_by_pool,
            unrecorded,
        }
    }

    pub fn pools(&self) -> &BTreeMap<String, AddressPool> {
        &self.pools
    }

    /// The AddressPools that declare or refer to a pool.
    pub fn pools_at(&self, place: &Place) -> impl Iterator<Item = &String> {
        self.pools_by_place.get(place).into_iter().flatten()
    }

    pub fn server_pool(&self, pool: &AddressPool) -> Option<&PoolSpec> {
        self.server_pools.get(&self.identity.place_of(pool)).map(|pool| &pool.spec)
    }

    /// Whether the store is not the one in which the pool was last seen.
    pub fn has_lost(&self, pool: &AddressPool) -> bool {
        pool.status.epoch.as_ref().is_some_and(|epoch| *epoch != self.epoch)
    }

    /// Returns the object that it replaces.
    pub fn set_pool(&mut self, name: &str, pool: Option<AddressPool>) -> Option<AddressPool> {
        let before = self.pools.remove(name);
        if let Some(before) = &before {
            remove_from(&mut self.pools_by_place, &self.identity.place_of(before), &name.to_owned());
        }
        if let Some(pool) = pool {
            self.pools_by_place.entry(self.identity.place_of(&pool)).or_default().insert(name.into());
            self.pools.insert(name.into(), pool);
        }
        before
    }

    pub fn held(&self, id: &ClaimId) -> impl Iterator<Item = &Allocation> {
        self.allocations.get(id).into_iter().flatten().map(AsRef::as_ref)
    }

    pub fn holders(&self) -> impl Iterator<Item = &ClaimId> {
        self.allocations.keys()
    }

    /// Forgets all that was known of the server.
    pub fn load(&mut self, epoch: &str, pools: Vec<Pool>, allocations: Vec<Allocation>) {
        self.epoch = epoch.into();
        self.server_pools = pools.into_iter().map(|pool| ((&pool.spec).into(), pool.into())).collect();
        (self.allocations, self.usage, self.expected_usage, self.under_way) = Default::default();
        let shown = self.shown.iter().flat_map(|(id, shown)| shown.blocks.iter().map(|&block| (block, id.clone())));
        self.unrecorded = shown.collect();
        for held in allocations {
            self.set_allocation(&held.into(), true);
        }
    }

    /// Returns whose it is, if that is a claim of this cluster.
    pub fn set_allocation(&mut self, held: &Arc<Allocation>, exists: bool) -> Option<ClaimId> {
        let id = self.identity.claim_of(&held.owner)?;
        self.end_grant(&id);
        let mut all = self.allocations.remove(&id).unwrap_or_default();
        for before in all.extract_if(.., |it| it.space == held.space) {
            for share in shares(&id, &before) {
                self.usage.remove(&share);
                self.expected_usage.remove(&share);
            }
        }
        if exists {
            for share in shares(&id, held) {
                self.usage.add(share.clone());
                self.expected_usage.add(share);
            }
            all.push(held.clone());
        }
        if !all.is_empty() {
            self.allocations.insert(id.clone(), all);
        }
        self.find_unrecorded(&id);
        Some(id)
    }

    pub fn set_shown(&mut self, id: &ClaimId, shown: Option<Shown>) {
        if self.shown.get(id) == shown.as_ref() {
            return;
        }
        if let Some(before) = self.shown.remove(id) {
            before.blocks.iter().for_each(|&block| self.unrecorded.remove(block, id.clone()));
            before.pools.iter().for_each(|pool| remove_from(&mut self.claims_by_pool, pool, id));
        }
        if let Some(shown) = shown {
            for pool in &shown.pools {
                self.claims_by_pool.entry(pool.clone()).or_default().insert(id.clone());
            }
            self.shown.insert(id.clone(), shown);
            self.find_unrecorded(id);
        }
    }

    fn find_unrecorded(&mut self, id: &ClaimId) {
        for &block in self.shown.get(id).map_or(&[][..], |shown| &shown.blocks) {
            if self.allocations.get(id).into_iter().flatten().any(|held| held.cidrs().any(|it| it == block)) {
                self.unrecorded.remove(block, id.clone());
            } else {
                self.unrecorded.insert(block, id.clone());
            }
        }
    }

    pub fn unrecorded(&self) -> &CidrIndex<ClaimId> {
        &self.unrecorded
    }

    /// The claims that show a block of the AddressPool of this name.
    pub fn claims_in(&self, pool: &str) -> impl ExactSizeIterator<Item = &ClaimId> {
        self.claims_by_pool.get(pool).map(BTreeSet::iter).unwrap_or_default()
    }

    /// Without the grants that are under way, and with them.
    pub(super) fn usage(&self) -> [&Usage; 2] {
        [&self.usage, &self.expected_usage]
    }

    /// The blocks that a request would add to a namespace's. Those of pools that are not known are left out.
    pub(super) fn shares_of(&self, namespace: &str, request: &AllocateRequest) -> Vec<Share> {
        let any = [Default::default()];
        let mut shares = Vec::new();
        for block in if request.blocks.is_empty() { &any[..] } else { &request.blocks } {
            let Some(pool) = block.pool.clone().or(request.pool.clone()) else { continue };
            let place = Place { space: request.space.clone(), name: pool };
            let Some(Pool { spec, .. }) = self.server_pools.get(&place).map(AsRef::as_ref) else { continue };
            let wanted = block.cidr.map(Cidr::family).or(block.family);
            for family in spec.families().filter(|&family| wanted.is_none_or(|wanted| wanted == family)) {
                let length = block.cidr.map(Cidr::prefix_length).or(block.prefix_length);
                let (space, pool) = (spec.space.clone(), spec.name.clone());
                let account = Account { namespace: namespace.into(), space, pool, family };
                shares.push(Share { account, prefix_length: length.unwrap_or(spec.prefix_length(family)) });
            }
        }
        shares
    }

    /// Counts a grant against the quota from the moment that it is asked for.
    pub fn start_grant(&mut self, id: &ClaimId, request: &AllocateRequest) {
        self.end_grant(id);
        let shares = self.shares_of(&id.namespace, request);
        shares.iter().for_each(|share| self.expected_usage.add(share.clone()));
        self.under_way.insert(id.clone(), shares);
    }

    pub fn end_grant(&mut self, id: &ClaimId) {
        self.under_way.remove(id).iter().flatten().for_each(|share| self.expected_usage.remove(share));
    }
}

fn shares<'a>(id: &'a ClaimId, held: &'a Allocation) -> impl Iterator<Item = Share> + 'a {
    held.blocks.iter().filter_map(|block| {
        let (namespace, space, pool) = (id.namespace.clone(), held.space.clone(), block.pool.clone()?);
        let account = Account { namespace, space, pool, family: block.cidr.family() };
        Some(Share { account, prefix_length: block.cidr.prefix_length() })
    })
}

fn remove_from<K: Eq + std::hash::Hash, V: Ord>(index: &mut HashMap<K, BTreeSet<V>>, key: &K, value: &V) {
    if index.get_mut(key).is_some_and(|values| values.remove(value) && values.is_empty()) {
        index.remove(key);
    }
}
