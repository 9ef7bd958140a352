//! What becomes of the in-cluster provider's pools and addresses.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result, anyhow, ensure};
use cidrd::{
    AdoptRequest, Allocation, Cidr, CreatePoolRequest, Operation, Pool, PoolKind, ReleaseRequest, Span,
    cidr_index::CidrIndex,
    kubernetes::CLUSTER_ID_LABEL,
    parse_address,
    pool_document::without,
    wire::{listed, strings},
};
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    cluster_api::objects::Address,
    kube::custom::{Custom, Kind},
    resources::{objects::AddressPool, view::Identity},
};

pub const NAMESPACED: Kind =
    Kind { api_version: "ipam.cluster.x-k8s.io/v1alpha2", name: "InClusterIPPool", plural: "inclusterippools" };
pub const GLOBAL: Kind = Kind { name: "GlobalInClusterIPPool", plural: "globalinclusterippools", ..NAMESPACED };
/// On a fenced pool: the `excludedAddresses` that it had.
const EXCLUDED_BEFORE: &str = "cidrd.io/excluded-before";
/// On an AddressPool or an allocation: the old pool that it comes from.
const SOURCE: &str = "cidrd.io/in-cluster-pool";

pub type OldObject = Custom<OldSpec>;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct OldSpec {
    addresses: Vec<String>,
    prefix: u8,
    gateway: String,
    excluded_addresses: Vec<String>,
    #[serde(rename = "allocateReservedIPAddresses")]
    pub allocate_reserved: bool,
    address_reuse_grace_period_seconds: u32,
}

pub struct OldPool {
    pub kind: Kind,
    pub object: OldObject,
    /// What it could grant before it was fenced in.
    ranges: Vec<Cidr>,
    subnet: Cidr,
    gateway: Option<IpAddr>,
    /// Each address in use, with its claim.
    pub in_use: BTreeMap<Cidr, String>,
}

/// `NAMESPACE/NAME`, or `NAME` for a global pool.
pub fn path(object: &OldObject) -> String {
    object.namespace().map_or_else(|| object.name().into(), |namespace| format!("{namespace}/{}", object.name()))
}

/// The provider takes a CIDR with host bits to mean the block around it.
fn blocks<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<CidrIndex<()>> {
    let mut blocks = CidrIndex::default();
    for text in texts {
        let span: Span = if text.contains('/') { Cidr::parse_interface(text)?.1.into() } else { text.parse()? };
        span.cidrs().for_each(|block| blocks.insert(block, ()));
    }
    Ok(blocks)
}

/// As few as can be, in the form that both providers read.
fn spans(blocks: &[Cidr]) -> Vec<String> {
    let runs = blocks.chunk_by(|a, b| a.is_followed_by(*b));
    let text = |run: &[Cidr]| match run {
        [block] => block.to_string(),
        _ => format!("{}-{}", run[0].address(), run[run.len() - 1].last_address()),
    };
    runs.map(text).collect()
}

impl OldPool {
    pub fn read(kind: Kind, object: OldObject, addresses: &[Address]) -> Result<Self> {
        let spec = &object.spec;
        let listed = blocks(spec.addresses.iter().map(String::as_str))?;
        let (first, ()) = listed.iter().next().context("it has no addresses")?;
        let subnet = Cidr::around(first.address(), spec.prefix).context("its prefix is too long")?;
        ensure!(listed.iter().all(|(block, ())| subnet.contains(block)), "not all of its addresses are in {subnet}");
        let mut left_out = match object.annotation(EXCLUDED_BEFORE) {
            Some(before) => blocks(before.split_whitespace())?,
            None => blocks(spec.excluded_addresses.iter().map(String::as_str))?,
        };
        without(subnet, &listed).into_iter().for_each(|block| left_out.insert(block, ()));
        let ranges = without(subnet, &left_out);
        ensure!(!ranges.is_empty(), "all of its addresses are excluded");

        let is_own = |address: &&Address| {
            let pool = &address.spec.pool_ref;
            let is_in_reach = kind == GLOBAL || address.metadata.namespace == object.metadata.namespace;
            is_in_reach && (&*pool.api_group, &*pool.kind, &*pool.name) == (kind.group(), kind.name, object.name())
        };
        let mut in_use = BTreeMap::new();
        for address in addresses.iter().filter(is_own) {
            let claim = format!("{}/{}", address.namespace().unwrap_or_default(), address.name());
            let block = address.block().with_context(|| format!("IPAddress {claim} has no valid address"))?;
            if let Some(other) = in_use.insert(block, claim.clone()) {
                return Err(given_twice(block, &other, &claim));
            }
        }
        let gateway = Some(&*spec.gateway).filter(|it| !it.is_empty()).map(parse_address).transpose()?;
        Ok(Self { kind, ranges, subnet, gateway, in_use, object })
    }

    pub fn new_name(&self) -> String {
        path(&self.object).replace('/', "-")
    }

    /// What the provider can grant as it stands, in use or not.
    fn grantable(&self) -> Result<Vec<Cidr>> {
        let excluded = blocks(self.object.spec.excluded_addresses.iter().map(String::as_str))?;
        let listed = blocks(self.object.spec.addresses.iter().map(String::as_str))?;
        Ok(listed.iter().flat_map(|(block, ())| without(block, &excluded)).collect())
    }

    /// The patch that excludes all that is not in use, if some of it is still open. The provider's webhook refuses to
    /// exclude more.
    pub fn fence(&self) -> Result<Option<Value>> {
        let in_use: CidrIndex<()> = self.in_use.keys().map(|&block| (block, ())).collect();
        if self.grantable()?.into_iter().all(|block| without(block, &in_use).is_empty()) {
            return Ok(None);
        }
        let excluded = self.object.spec.excluded_addresses.join(" ");
        let before = self.object.annotation(EXCLUDED_BEFORE).unwrap_or(&excluded);
        let excluded = spans(&without(self.subnet, &in_use));
        Ok(Some(
            json!({"metadata": {"annotations": {EXCLUDED_BEFORE: before}}, "spec": {"excludedAddresses": excluded}}),
        ))
    }
}

/// The AddressPools to make, parents first. Each old pool becomes a slice of a pool for its subnet, which no namespace may claim from.
pub fn new_objects(old: &[OldPool], objects: &[AddressPool], on_server: &[Pool]) -> Result<Vec<Value>> {
    let (mut new, mut gateways, mut names) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
    for pool in old {
        let (name, source, subnet) = (pool.new_name(), path(&pool.object), pool.subnet);
        ensure!(names.insert(name.clone()), "two pools would be named {name}");
        if let Some(object) = objects.iter().find(|it| it.name() == name) {
            ensure!(object.annotation(SOURCE) == Some(&source), "{source}: an AddressPool named {name} exists already");
            continue;
        }
        let is_subnet = |it: &&Pool| it.spec.kind == PoolKind::Addresses && it.spec.ranges.contains(&subnet);
        let is_slice =
            |it: &&Pool| on_server.iter().filter(is_subnet).any(|up| it.spec.parent.as_ref() == Some(&up.spec.name));
        let existing = on_server.iter().filter(is_subnet).find(|it| !is_slice(it)).map(|it| &it.spec);
        let made_up = format!("subnet-{subnet}").replace(['.', ':', '/'], "-");
        let parent = existing.map_or(&made_up, |spec| &spec.name);
        let has = existing.map(|spec| spec.gateways_by_range().find(|it| it.0 == subnet).map(|it| it.1));
        let is_first = !gateways.contains_key(&subnet);
        let gateway = *gateways.entry(subnet).or_insert(has.unwrap_or(pool.gateway));
        let (theirs, ours) = (listed(gateway), listed(pool.gateway));
        ensure!(
            gateway == pool.gateway,
            "{source} has the gateway [{ours}], and another pool of {subnet} has [{theirs}]"
        );
        if is_first && *parent == made_up && objects.iter().all(|it| it.name() != made_up) {
            let spec = json!({"kind": "addresses", "ranges": [subnet], "gateways": strings(gateway.as_slice())});
            new.push(json!({"metadata": {"name": parent}, "spec": spec}));
        }
        let selector = match pool.object.namespace() {
            Some(namespace) => json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}}),
            None => json!({}),
        };
        let mut spec = json!({"kind": "addresses", "parent": parent, "ranges": spans(&pool.ranges), "namespaceSelector": selector});
        if let seconds @ 1.. = pool.object.spec.address_reuse_grace_period_seconds {
            spec["cooldown"] = format!("{seconds}s").into();
        }
        new.push(json!({"metadata": {"name": name, "annotations": {SOURCE: source}}, "spec": spec}));
    }
    Ok(new)
}

/// The pool that the controller would create for an object.
pub fn creation(identity: &Identity, object: &Value) -> Result<CreatePoolRequest> {
    let object = AddressPool::deserialize(object)?;
    let document = object.spec.document(&identity.space, object.name()).context("it declares no pool")?;
    let mut request = CreatePoolRequest::from(document.with_context(|| format!("pool {}", object.name()))?);
    request.spec.management = Some(identity.management(object.name()));
    Ok(request)
}

pub fn owner_prefix(identity: &Identity) -> String {
    format!("in-cluster/{}/", identity.cluster_name)
}

/// Holds each address that the provider uses, and frees those that it can no longer grant. The pools must be fenced.
pub fn record(identity: &Identity, old: &[OldPool], held: &[Allocation]) -> Result<Vec<Operation>> {
    let (mut operations, mut in_use) = (Vec::new(), BTreeMap::new());
    for (pool, (&block, claim)) in old.iter().flat_map(|pool| pool.in_use.iter().map(move |it| (pool, it))) {
        if let Some((_, other)) = in_use.insert(block, (pool, claim)) {
            return Err(given_twice(block, other, claim));
        }
    }
    for held in held {
        let id = held.labels.get(CLUSTER_ID_LABEL).unwrap_or_default();
        ensure!(id == identity.cluster_id, "{} is of the cluster with ID {id}; give that as --cluster-id", held.owner);
        let Some(block) = held.cidrs().next() else { continue };
        match in_use.get(&block) {
            Some((_, claim)) if held.description == description(claim) => drop(in_use.remove(&block)),
            Some(_) => {}
            None if old.iter().any(|pool| held.labels.get(SOURCE) == Some(&path(&pool.object))) => {
                operations.push(ReleaseRequest::of(held).into());
            }
            // `clusterctl move` takes a pool away with its IPAddresses, while the machines run on.
            None => tracing::warn!("{} is kept, since its pool is gone; release it once its machine is", held.owner),
        }
    }
    for (block, (pool, claim)) in in_use {
        let mut request = AdoptRequest::new(format!("{}{}", owner_prefix(identity), block.address()), [block]);
        (request.description, request.refuse_overlap) = (description(claim), true);
        let request = request.label(CLUSTER_ID_LABEL, &identity.cluster_id).label(SOURCE, path(&pool.object));
        operations.push(request.space(&identity.space).into());
    }
    Ok(operations)
}

fn given_twice(block: Cidr, one: &str, other: &str) -> anyhow::Error {
    anyhow!("both {one} and {other} have {}; replace one of those machines", block.address())
}

fn description(claim: &str) -> String {
    format!("IPAddressClaim {claim}")
}
