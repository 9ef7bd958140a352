//! IPAddressClaims, IPAddresses and Clusters, in v1beta2 and v1beta1.

use std::collections::{BTreeMap, HashMap};

use cidrd::{Cidr, parse_address};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    kube::custom::{Custom, Kind},
    resources::{
        objects::ADDRESS_POOL,
        view::{ClaimId, Shown},
    },
};

const fn ipam(name: &'static str, plural: &'static str) -> [Kind; 2] {
    [
        Kind { api_version: "ipam.cluster.x-k8s.io/v1beta2", name, plural },
        Kind { api_version: "ipam.cluster.x-k8s.io/v1beta1", name, plural },
    ]
}

pub const CLAIM_VERSIONS: &[Kind] = &ipam("IPAddressClaim", "ipaddressclaims");
pub const ADDRESS_VERSIONS: &[Kind] = &ipam("IPAddress", "ipaddresses");
pub const CLUSTER_VERSIONS: &[Kind] = &[
    Kind { api_version: "cluster.x-k8s.io/v1beta2", name: "Cluster", plural: "clusters" },
    Kind { api_version: "cluster.x-k8s.io/v1beta1", name: "Cluster", plural: "clusters" },
];

pub const PAUSED: &str = "cluster.x-k8s.io/paused";
pub const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";
const CLUSTER_NAME_LABEL: &str = "cluster.x-k8s.io/cluster-name";

/// Its status differs between the versions, and has conditions that are not ours.
pub type Claim = Custom<ClaimSpec, Value>;
pub type Address = Custom<AddressSpec>;
pub type WorkloadCluster = Custom<ClusterSpec>;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ClaimSpec {
    pub pool_ref: PoolRef,
    cluster_name: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AddressSpec {
    pub pool_ref: PoolRef,
    pub address: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct ClusterSpec {
    paused: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PoolRef {
    pub api_group: String,
    pub kind: String,
    pub name: String,
}

impl PoolRef {
    pub fn is_address_pool(&self) -> bool {
        self.api_group == ADDRESS_POOL.group() && self.kind == ADDRESS_POOL.name
    }
}

impl Claim {
    pub fn cluster_name(&self) -> Option<&str> {
        let names = [Some(&self.spec.cluster_name), self.labels().get(CLUSTER_NAME_LABEL)];
        names.into_iter().flatten().map(String::as_str).find(|name| !name.is_empty())
    }

    /// Whether it has told its machine of an address.
    pub fn is_served(&self) -> bool {
        self.status["addressRef"]["name"].as_str().is_some_and(|name| !name.is_empty())
    }
}

impl Address {
    pub fn block(&self) -> Option<Cidr> {
        parse_address(&self.spec.address).ok().map(Cidr::from)
    }

    /// The claim that it was made for, which a later claim of that name is not.
    pub fn claim(&self) -> Option<&OwnerReference> {
        self.owner_references().iter().find(|owner| owner.kind == CLAIM_VERSIONS[0].name)
    }

    pub fn is_for(&self, claim: &Claim) -> bool {
        self.spec.pool_ref == claim.spec.pool_ref && self.claim().is_none_or(|owner| owner.uid == claim.uid())
    }
}

impl WorkloadCluster {
    pub fn is_paused(&self) -> bool {
        self.spec.paused || self.annotation(PAUSED).is_some()
    }
}

/// Those of other providers too, since they can stand in the way. An IPAddress is named like its claim.
pub struct Objects {
    pub claim_kind: Kind,
    pub address_kind: Kind,
    pub claims: BTreeMap<ClaimId, Claim>,
    pub addresses: BTreeMap<ClaimId, Address>,
    /// Whether each Cluster is paused, by namespace and name.
    pub clusters: HashMap<(String, String), bool>,
    /// Their watch is down, so one that has just been moved here may be missing.
    pub are_addresses_stale: bool,
}

impl Default for Objects {
    fn default() -> Self {
        let (claims, addresses, clusters, are_addresses_stale) = Default::default();
        Self {
            claim_kind: CLAIM_VERSIONS[0],
            address_kind: ADDRESS_VERSIONS[0],
            claims,
            addresses,
            clusters,
            are_addresses_stale,
        }
    }
}

impl Objects {
    pub fn shown(&self, id: &ClaimId) -> Option<Shown> {
        let address = self.addresses.get(id).filter(|address| address.spec.pool_ref.is_address_pool())?;
        // One that a move left behind goes with its pool, and so must not keep the pool from going.
        let pools = self.claims.contains_key(id).then(|| address.spec.pool_ref.name.clone());
        Some(Shown { blocks: vec![address.block()?], pools: pools.into_iter().collect() })
    }
}
