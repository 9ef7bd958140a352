//! The few fields of a Node that the agent needs. The rest is dropped during parsing, to save memory.

use std::{borrow::Cow, collections::BTreeMap, net::IpAddr};

use cidrd::{Cidr, Labels, parse_address};
use k8s_openapi::ClusterResourceScope;
use kube::api::ObjectMeta;
use prost::{DecodeError, Message, bytes::Bytes};
use serde::{Deserialize, de::IgnoredAny};

use crate::{host::annotation, kube::cidrs::parse_stored};

const OUR_ANNOTATIONS: &str = "cidrd.io/";
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub labels: Labels,
    /// Only those that start with `cidrd.io/`.
    pub annotations: Labels,
    /// `spec.podCIDRs`, which can be written only once.
    pub blocks: Vec<Cidr>,
    /// The Node's own addresses: from its status, and from the prefixes that it published.
    pub addresses: Vec<IpAddr>,
    /// `status.addresses`, as it is written.
    pub reported_addresses: Vec<NodeAddress>,
    pub provider_id: String,
    /// Its NetworkUnavailable condition is there, and False.
    pub is_network_available: bool,
    pub is_terminating: bool,
    /// The cloud controller has yet to fill in its labels and provider ID.
    pub is_uninitialized: bool,
}

/// A [`Node`] with the metadata that the Kubernetes client needs.
#[derive(Debug, Clone, Deserialize)]
#[serde(from = "Fields")]
pub struct NodeObject {
    meta: ObjectMeta,
    pub node: Node,
}

/// The same types read JSON and protobuf. The tags are Kubernetes' own.
#[derive(Deserialize, Message)]
#[serde(default)]
struct Fields {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
    #[prost(message, required, tag = "2")]
    spec: Spec,
    #[prost(message, required, tag = "3")]
    status: Status,
}

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "5")]
    uid: String,
    #[prost(string, optional, tag = "6")]
    resource_version: Option<String>,
    #[prost(message, optional, tag = "9")]
    deletion_timestamp: Option<Anything>,
    #[prost(btree_map = "string, string", tag = "11")]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "12")]
    annotations: BTreeMap<String, String>,
}

#[derive(Deserialize, Message)]
#[serde(from = "IgnoredAny")]
struct Anything {}

impl From<IgnoredAny> for Anything {
    fn from(_: IgnoredAny) -> Self {
        Self {}
    }
}

#[derive(Deserialize, Message)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    #[prost(string, repeated, tag = "7")]
    pod_cidrs: Vec<String>,
    #[serde(rename = "providerID")]
    #[prost(string, tag = "3")]
    provider_id: String,
    #[prost(message, repeated, tag = "5")]
    taints: Vec<Taint>,
}

#[derive(Deserialize, Message)]
struct Taint {
    #[prost(string, tag = "1")]
    key: String,
}

#[derive(Deserialize, Message)]
#[serde(default)]
struct Status {
    #[prost(message, repeated, tag = "5")]
    addresses: Vec<NodeAddress>,
    #[prost(message, repeated, tag = "4")]
    conditions: Vec<Condition>,
}

#[derive(Deserialize, Message)]
#[serde(default)]
struct Condition {
    #[prost(string, tag = "1")]
    r#type: String,
    #[prost(string, tag = "2")]
    status: String,
}

#[derive(Clone, PartialEq, Deserialize, serde::Serialize, Message)]
#[serde(default)]
pub struct NodeAddress {
    #[prost(string, tag = "1")]
    pub r#type: String,
    #[prost(string, tag = "2")]
    pub address: String,
}

impl NodeObject {
    pub fn decode(protobuf: Bytes) -> Result<Self, DecodeError> {
        Fields::decode(protobuf).map(Self::from)
    }
}

impl From<Fields> for NodeObject {
    fn from(Fields { metadata, spec, status }: Fields) -> Self {
        let annotations: Labels =
            metadata.annotations.into_iter().filter(|(key, _)| key.starts_with(OUR_ANNOTATIONS)).collect();
        let published = annotations.get(annotation::KEY).and_then(|text| annotation::parse(text).ok());
        let reported = status.addresses.iter().filter_map(|entry| parse_address(&entry.address).ok());
        let mut addresses: Vec<_> =
            reported.chain(published.into_iter().flatten().map(|(address, _)| address)).collect();
        addresses.sort();
        addresses.dedup();
        let meta = ObjectMeta {
            name: Some(metadata.name.clone()),
            resource_version: metadata.resource_version,
            ..Default::default()
        };
        let node = Node {
            name: metadata.name,
            uid: metadata.uid,
            labels: metadata.labels.into_iter().collect(),
            annotations,
            blocks: spec.pod_cidrs.iter().filter_map(|text| parse_stored(text)).collect(),
            addresses,
            is_network_available: status
                .conditions
                .iter()
                .any(|it| it.r#type == "NetworkUnavailable" && it.status == "False"),
            reported_addresses: status.addresses,
            provider_id: spec.provider_id,
            is_terminating: metadata.deletion_timestamp.is_some(),
            is_uninitialized: spec.taints.iter().any(|taint| taint.key == UNINITIALIZED),
        };
        Self { meta, node }
    }
}

impl kube::Resource for NodeObject {
    type DynamicType = ();
    type Scope = ClusterResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Node".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "nodes".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
