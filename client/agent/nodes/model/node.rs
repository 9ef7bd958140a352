//! The few fields of a Node that the agent needs. The rest is dropped during parsing, to save memory.

use std::{borrow::Cow, collections::BTreeMap, net::IpAddr};

use cidrd::{Cidr, Labels, parse_address};
use k8s_openapi::ClusterResourceScope;
use kube::api::ObjectMeta;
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
#[serde(from = "Json")]
pub struct NodeObject {
    meta: ObjectMeta,
    pub node: Node,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Json {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    resource_version: Option<String>,
    deletion_timestamp: Option<IgnoredAny>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
    #[serde(rename = "providerID")]
    provider_id: String,
    taints: Vec<Taint>,
}

#[derive(Deserialize)]
struct Taint {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<NodeAddress>,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, serde::Serialize)]
#[serde(default)]
pub struct NodeAddress {
    pub r#type: String,
    pub address: String,
}

impl From<Json> for NodeObject {
    fn from(Json { metadata, spec, status }: Json) -> Self {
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
