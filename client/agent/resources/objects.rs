//! The types of AddressPool and AddressClaim. `kubectl explain` shows the comments on their fields.

use std::{collections::BTreeMap, net::IpAddr};

use cidrd::{Block, BlockRequest, Cidr, Family, Usage, pool_document::PoolDocument};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::kube::custom::{Custom, Kind};

pub const ADDRESS_POOL: Kind = Kind { api_version: "cidrd.io/v1", name: "AddressPool", plural: "addresspools" };
pub const ADDRESS_CLAIM: Kind = Kind { name: "AddressClaim", plural: "addressclaims", ..ADDRESS_POOL };

pub type AddressPool = Custom<AddressPoolSpec, AddressPoolStatus>;
pub type AddressClaim = Custom<AddressClaimSpec, AddressClaimStatus>;

/// With ranges or carve, the pool to create and keep so. With neither, an existing pool to open to claims.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AddressPoolSpec {
    /// The pool's name on the server. The default is this object's name. It cannot change.
    pub name: Option<String>,
    /// The routing domain. The default is the agent's --space. It cannot change.
    pub space: Option<String>,
    /// The namespaces that may claim from the pool. {} selects all of them. If it is left out, none may.
    #[schemars(with = "Option<NamespaceSelector>")]
    pub namespace_selector: Option<LabelSelector>,
    /// How much each namespace may hold of each family, in addresses or in blocks of the default size.
    #[schemars(range(max = 2_147_483_647))]
    pub namespace_quota: Option<u32>,
    /// The other keys of a [`PoolDocument`], in camelCase. They are parsed later, so that one bad object cannot
    /// spoil the list of all.
    #[serde(flatten)]
    #[schemars(skip)]
    pub settings: Map<String, Value>,
}

impl AddressPoolSpec {
    pub fn declares_a_pause(&self) -> bool {
        self.settings.get("paused") == Some(&true.into())
    }

    /// `None` if the object only refers to a pool.
    pub fn document(&self, space: &str, name: &str) -> Option<Result<PoolDocument, serde_json::Error>> {
        let settings = self.settings.iter().map(|(key, value)| (snake_case(key), value.clone()));
        let place = [("space".into(), space.into()), ("name".into(), name.into())];
        (!self.settings.is_empty()).then(|| serde_json::from_value(Value::Object(settings.chain(place).collect())))
    }
}

fn snake_case(key: &str) -> String {
    key.chars().flat_map(|c| c.is_uppercase().then_some('_').into_iter().chain(c.to_lowercase())).collect()
}

pub fn camel_case(key: &str) -> String {
    let capital = |word: &str| word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect();
    key.split('_').enumerate().map(|(at, word)| if at == 0 { word.to_owned() } else { capital(word) }).collect()
}

#[derive(JsonSchema)]
#[schemars(rename_all = "camelCase")]
#[expect(dead_code, reason = "it only describes a LabelSelector")]
struct NamespaceSelector {
    /// Labels that the namespace must have. Each has kubernetes.io/metadata.name, with its own name.
    match_labels: Option<BTreeMap<String, String>>,
    /// Requirements that its labels must all meet.
    #[schemars(length(max = 64))]
    match_expressions: Option<Vec<Requirement>>,
}

#[derive(JsonSchema)]
#[expect(dead_code, reason = "it only describes a LabelSelectorRequirement")]
struct Requirement {
    /// The label's key.
    key: String,
    /// In and NotIn need values. Exists and DoesNotExist take none.
    #[schemars(extend("enum" = ["In", "NotIn", "Exists", "DoesNotExist"]))]
    operator: String,
    /// The label's values.
    values: Option<Vec<String>>,
}

/// The pool as the server has it.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct AddressPoolStatus {
    /// The generation of the spec that this status is about, or -1 before the agent has seen the object.
    pub observed_generation: i64,
    /// The ID of the store in which the pool was last seen. In any other store, it is created paused.
    pub epoch: Option<String>,
    /// Its ranges, with those that were carved.
    pub ranges: Vec<String>,
    /// How full it is, for each family. This is up to 5 seconds old.
    pub usage: Vec<FamilyUsage>,
    /// Ready, and while that is False either Reconciling or Stalled.
    pub conditions: Vec<Condition>,
}

/// Counts are text, since those of IPv6 can outgrow any integer.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct FamilyUsage {
    /// IPv4 or IPv6.
    family: String,
    /// The default block size.
    prefix_length: i64,
    /// How many blocks of that size the ranges have.
    total: String,
    /// How many blocks are held, of any size and by anyone.
    held: String,
    /// How many blocks of that size could be granted now.
    free: String,
}

impl From<&Usage> for FamilyUsage {
    fn from(Usage { family, prefix_length, total, held, free, .. }: &Usage) -> Self {
        let (family, prefix_length) = (family.to_string(), (*prefix_length).into());
        Self { family, prefix_length, total: total.to_string(), held: held.to_string(), free: free.to_string() }
    }
}

/// What is asked for. Only reclaimPolicy can change.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AddressClaimSpec {
    /// The name of an AddressPool that selects this namespace.
    #[schemars(length(min = 1, max = 253))]
    pub pool: String,
    /// At most one for each family. If left out: one address, or block of the default size, of each that the pool has.
    #[serde(default)]
    #[schemars(length(max = 2))]
    pub blocks: Vec<WantedBlock>,
    /// What deleting the claim does. Release frees its blocks. Retain keeps them for the next claim of this name.
    #[serde(default)]
    #[schemars(with = "String", extend("enum" = ["Release", "Retain"]))]
    pub reclaim_policy: ReclaimPolicy,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
pub enum ReclaimPolicy {
    #[default]
    Release,
    Retain,
}

#[derive(Debug, Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WantedBlock {
    /// It may be left out with cidr, or if the pool has only one family.
    #[schemars(length(max = 11), extend("enum" = ["IPv4", "IPv6", "ipv4", "ipv6", "FAMILY_IPV4", "FAMILY_IPV6"]))]
    pub family: Option<String>,
    /// The block's size. The default is the pool's.
    #[schemars(range(max = 128))]
    pub prefix_length: Option<u8>,
    /// Exactly this address or block.
    #[schemars(length(max = 49))]
    pub cidr: Option<String>,
    /// Another AddressPool of the same space, for this block.
    #[schemars(length(min = 1, max = 253))]
    pub pool: Option<String>,
}

impl TryFrom<&WantedBlock> for BlockRequest {
    type Error = String;

    /// Its `pool` names an object, and not yet a pool of the server.
    fn try_from(wanted: &WantedBlock) -> Result<Self, String> {
        let mut request = Self::default();
        let family = wanted.family.as_deref().map(|word| word.trim_start_matches("FAMILY_").parse::<Family>());
        request.family = family.transpose().map_err(|error| error.to_string())?;
        request.cidr = wanted.cidr.as_deref().map(Cidr::parse_block).transpose().map_err(|error| error.to_string())?;
        (request.prefix_length, request.pool) = (wanted.prefix_length, wanted.pool.clone());
        Ok(request)
    }
}

/// What was granted.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct AddressClaimStatus {
    /// The generation of the spec that this status is about, or -1 before the agent has seen the object.
    pub observed_generation: i64,
    /// The claim's blocks. Once written, they never change.
    pub blocks: Vec<GrantedBlock>,
    /// The blocks were reserved for the claim's name, so deleting the claim does not free them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub reserved: bool,
    /// Ready, and while that is False either Reconciling or Stalled.
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct GrantedBlock {
    /// A single address is a /32 or a /128.
    pub cidr: String,
    /// In an address pool: the subnet that the address was in when it was granted.
    #[serde(skip_serializing_if = "Option::is_none")]
    subnet: Option<String>,
    /// In an address pool: the gateway that this subnet had then.
    #[serde(skip_serializing_if = "Option::is_none")]
    gateway: Option<String>,
}

impl From<&Block> for GrantedBlock {
    fn from(block: &Block) -> Self {
        let (subnet, gateway) = (block.subnet.as_ref().map(Cidr::to_string), block.gateway.as_ref());
        Self { cidr: block.cidr.to_string(), subnet, gateway: gateway.map(IpAddr::to_string) }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// Which condition this is.
    pub r#type: String,
    /// True or False.
    pub status: String,
    /// The cause, as one word for programs.
    #[serde(default)]
    pub reason: String,
    /// The cause, and what to do about it.
    #[serde(default)]
    pub message: String,
    /// When the status last changed.
    #[serde(default)]
    #[schemars(extend("format" = "date-time"))]
    pub last_transition_time: String,
    /// The generation of the spec that it is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}
