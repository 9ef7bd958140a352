//! Reads and writes NetworkAttachmentDefinitions and whereabouts' objects.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use cidrd::Cidr;
use k8s_openapi::api::core::v1;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::plan::{
    definition::Definition,
    records::{Entry, IpPool, Pod, Records, Reservation},
};
use crate::kube::cluster::{ApiError, Cluster};

const OLD_CONFIG: &str = "cidrd.io/whereabouts-config";
/// A write that changes this annotation passes the fence. Whereabouts never does.
pub const HANDED_BACK: &str = "cidrd.io/handed-back";
const NETWORK_STATUS: &str = "k8s.v1.cni.cncf.io/network-status";
const MIRROR: &str = "kubernetes.io/config.mirror";
const PAGE_SIZE: u32 = 500;

#[derive(Clone, Copy)]
pub struct Kind {
    pub group: &'static str,
    version: &'static str,
    kind: &'static str,
    pub plural: &'static str,
}

const DEFINITION: Kind = Kind {
    group: "k8s.cni.cncf.io",
    version: "v1",
    kind: "NetworkAttachmentDefinition",
    plural: "network-attachment-definitions",
};
pub const IP_POOL: Kind =
    Kind { group: "whereabouts.cni.cncf.io", version: "v1alpha1", kind: "IPPool", plural: "ippools" };
pub const RESERVATION: Kind =
    Kind { kind: "OverlappingRangeIPReservation", plural: "overlappingrangeipreservations", ..IP_POOL };

impl Kind {
    fn resource(self) -> ApiResource {
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(self.group, self.version, self.kind), self.plural)
    }

    fn api(self, cluster: &Cluster, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(cluster.client(), namespace, &self.resource())
    }

    pub fn object(self, name: &str, spec: Value) -> DynamicObject {
        DynamicObject::new(name, &self.resource()).data(json!({"spec": spec}))
    }

    async fn list(self, cluster: &Cluster) -> Result<Vec<DynamicObject>> {
        let (mut objects, mut params) = (Vec::new(), ListParams::default().limit(PAGE_SIZE));
        loop {
            let api = Api::<DynamicObject>::all_with(cluster.client(), &self.resource());
            let page = cluster.request(api.list(&params)).await;
            let page = page.with_context(|| format!("cannot list {}.{}", self.plural, self.group))?;
            objects.extend(page.items);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(objects);
            }
        }
    }

    pub async fn create(
        self,
        cluster: &Cluster,
        namespace: &str,
        object: &DynamicObject,
        dry_run: bool,
    ) -> Result<(), ApiError> {
        let params = PostParams { dry_run, ..PostParams::default() };
        cluster.request(self.api(cluster, namespace).create(&params, object)).await.map(drop)
    }

    /// Returns the new resource version.
    async fn patch(self, cluster: &Cluster, namespace: &str, name: &str, patch: Value) -> Result<String, ApiError> {
        let api = self.api(cluster, namespace);
        let object = cluster.request(api.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await?;
        Ok(object.resource_version().unwrap_or_default())
    }
}

pub async fn definitions(cluster: &Cluster) -> Result<Vec<Definition>> {
    let definition = |object: DynamicObject| Definition {
        namespace: object.namespace().unwrap_or_default(),
        name: object.name_any(),
        resource_version: object.resource_version().unwrap_or_default(),
        config: object.data["spec"]["config"].as_str().unwrap_or_default().into(),
        old_config: object.annotations().get(OLD_CONFIG).cloned(),
    };
    Ok(DEFINITION.list(cluster).await?.into_iter().map(definition).collect())
}

/// Fails if it has changed since it was read. Returns it as it is now.
pub async fn save(cluster: &Cluster, definition: Definition) -> Result<Definition> {
    let Definition { namespace, name, resource_version, config, old_config } = &definition;
    let metadata = json!({"resourceVersion": resource_version, "annotations": {OLD_CONFIG: old_config}});
    let saved = DEFINITION.patch(cluster, namespace, name, json!({"metadata": metadata, "spec": {"config": config}}));
    let resource_version = saved.await.with_context(|| format!("cannot change {}", definition.path()))?;
    Ok(Definition { resource_version, ..definition })
}

/// Pods come first. One that ends meanwhile then still has its UID, by which its address is freed.
pub async fn records(cluster: &Cluster) -> Result<Records> {
    let (pods, _) = cluster.list::<v1::Pod>(None).await.context("cannot list pods")?;
    let pods = pods.into_iter().map(pod).collect();
    Ok(Records { pods, ip_pools: ip_pools(cluster).await?, reservations: reservations(cluster).await? })
}

fn pod(pod: v1::Pod) -> (String, Pod) {
    let path = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
    let interfaces = pod.annotations().get(NETWORK_STATUS).and_then(|text| {
        serde_json::from_str(text)
            .inspect_err(|error| tracing::warn!(pod = path, "cannot read {NETWORK_STATUS}: {error}"))
            .ok()
    });
    let uid = pod.annotations().get(MIRROR).cloned().or(pod.uid()).unwrap_or_default();
    let has_ended = matches!(pod.status.and_then(|status| status.phase).as_deref(), Some("Succeeded" | "Failed"));
    (path, Pod { uid, node: pod.spec.and_then(|spec| spec.node_name), has_ended, interfaces })
}

async fn ip_pools(cluster: &Cluster) -> Result<Vec<IpPool>> {
    let pool = |object: DynamicObject| {
        let (spec, name) = (&object.data["spec"], object.name_any());
        let allocations =
            Option::deserialize(&spec["allocations"]).with_context(|| format!("cannot read IPPool {name}"))?;
        Ok(IpPool {
            namespace: object.namespace().unwrap_or_default(),
            range: spec["range"].as_str().unwrap_or_default().into(),
            allocations: allocations.unwrap_or_default(),
            name,
        })
    };
    IP_POOL.list(cluster).await?.into_iter().map(pool).collect()
}

async fn reservations(cluster: &Cluster) -> Result<Vec<Reservation>> {
    let reservation = |object: DynamicObject| Reservation {
        namespace: object.namespace().unwrap_or_default(),
        name: object.name_any(),
        entry: Entry::deserialize(&object.data["spec"]).unwrap_or_default(),
    };
    Ok(RESERVATION.list(cluster).await?.into_iter().map(reservation).collect())
}

fn pass_fence() -> BTreeMap<String, String> {
    [(HANDED_BACK.into(), uuid::Uuid::new_v4().to_string())].into()
}

/// Sets these entries, and leaves the others.
pub async fn write_entries(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
    subnet: Cidr,
    entries: BTreeMap<String, &Entry>,
) -> Result<()> {
    let spec = json!({"range": subnet, "allocations": entries});
    write(cluster, IP_POOL, namespace, name, spec).await
}

pub async fn write_reservation(cluster: &Cluster, namespace: &str, name: &str, entry: &Entry) -> Result<()> {
    write(cluster, RESERVATION, namespace, name, json!({"podref": entry.podref, "ifname": entry.ifname})).await
}

async fn write(cluster: &Cluster, kind: Kind, namespace: &str, name: &str, spec: Value) -> Result<()> {
    let patch = json!({"metadata": {"annotations": pass_fence()}, "spec": spec});
    let outcome = match kind.patch(cluster, namespace, name, patch).await {
        Err(error) if error.http_status() == Some(404) => {
            let mut object = kind.object(name, spec);
            object.metadata.annotations = Some(pass_fence());
            kind.create(cluster, namespace, &object, false).await
        }
        outcome => outcome.map(drop),
    };
    outcome.with_context(|| format!("cannot write {} {namespace}/{name}", kind.kind))
}
