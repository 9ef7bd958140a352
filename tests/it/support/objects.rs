//! AddressPools, claims, and just enough of Cluster API, on a real API server.

use serde_json::{Value, json};

use super::{becomes, cluster::Cluster};

pub const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
pub const IP_ADDRESSES: &str = "ipaddresses.ipam.cluster.x-k8s.io";

/// A pool of addresses that every namespace may claim from, with these keys added.
pub fn pool(name: &str, range: &str, more: Value) -> Value {
    let mut spec = json!({"kind": "addresses", "ranges": [range], "namespaceSelector": {}});
    spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    pool_with(name, spec)
}

pub fn pool_with(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "cidrd.io/v1", "kind": "AddressPool", "metadata": {"name": name}, "spec": spec})
}

/// `name` may be NAMESPACE/NAME.
pub fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

pub fn claim(name: &str, spec: Value) -> Value {
    object("cidrd.io/v1", "AddressClaim", name, spec)
}

/// It takes any content.
pub fn definition(api_version: &str, kind: &str, plural: &str, scope: &str) -> Value {
    let (group, version) = api_version.split_once('/').unwrap();
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version =
        json!({"name": version, "served": true, "storage": true, "subresources": {"status": {}}, "schema": schema});
    let approval = json!({"api-approved.kubernetes.io": "unapproved, a test"});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}"), "annotations": approval},
        "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]},
    })
}

pub fn minimal_cluster_api(version: &str) -> Vec<Value> {
    let ipam = format!("ipam.cluster.x-k8s.io/{version}");
    vec![
        definition(&format!("cluster.x-k8s.io/{version}"), "Cluster", "clusters", "Namespaced"),
        definition(&ipam, "IPAddressClaim", "ipaddressclaims", "Namespaced"),
        definition(&ipam, "IPAddress", "ipaddresses", "Namespaced"),
    ]
}

/// The minimal ones, or those in the folder `$CIDRD_CLUSTER_API_CRDS`. Either way, only this version is served.
pub fn cluster_api_definitions(cluster: &Cluster, version: &str) -> Vec<Value> {
    let Ok(folder) = std::env::var("CIDRD_CLUSTER_API_CRDS") else { return minimal_cluster_api(version) };
    let text = cluster.kubectl(&format!("create --dry-run=client -o json -f {folder}"), "").ok();
    let mut real = Vec::from_iter(serde_json::Deserializer::from_str(&text).into_iter::<Value>().map(Result::unwrap));
    for versions in real.iter_mut().map(|definition| definition["spec"]["versions"].as_array_mut().unwrap()) {
        versions.retain(|it| it["name"] == version);
        versions[0]["storage"] = true.into();
    }
    real
}

impl Cluster {
    pub async fn with_claims() -> Self {
        let cluster = Self::start().await;
        cluster.kubectl(&format!("apply -f {DEPLOY}/crds"), "").ok();
        cluster.define(&[]).await;
        cluster
    }

    pub async fn define(&self, definitions: &[Value]) {
        if !definitions.is_empty() {
            self.kubectl("create -f -", &list(definitions)).ok();
        }
        becomes(Some(0), async || self.kubectl("wait --for condition=Established crd --all", "").code).await;
    }

    pub fn apply(&self, objects: &[Value]) {
        self.kubectl("apply -f -", &list(objects)).ok();
    }

    /// `what` is kubectl's words for one object. It is null if there is none.
    pub fn read(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json --ignore-not-found"), "").ok())
            .unwrap_or_default()
    }

    pub fn edit(&self, what: &str, patch: Value) {
        self.kubectl(&format!("patch {what} --type merge --patch-file /dev/stdin"), &patch.to_string()).ok();
    }

    pub fn remove(&self, what: &str) {
        self.kubectl(&format!("delete {what} --timeout 120s"), "").ok();
    }

    /// Deletes it while no agent runs.
    pub fn force_delete(&self, what: &str) {
        self.remove(&format!("{what} --wait=false"));
        if !self.read(what).is_null() {
            self.edit(what, json!({"metadata": {"finalizers": null}}));
        }
    }

    /// Waits for the reason of its Ready condition, and returns the object.
    pub async fn has_reason(&self, what: &str, reason: &str) -> Value {
        let seen = async || {
            let object = self.read(what);
            let (ready, generation) = (ready(&object), &object["metadata"]["generation"]);
            let is_current = ready["observedGeneration"].is_null() || ready["observedGeneration"] == *generation;
            // An older kind of condition has no reason while it is true.
            let has_it = ready["reason"] == reason || (reason == "Ready" && ready["status"] == "True");
            (!(is_current && has_it)).then(|| format!("{what} is not {reason}: {}", object["status"]))
        };
        becomes(None, seen).await;
        self.read(what)
    }

    /// Waits for an AddressClaim's blocks.
    pub async fn granted(&self, name: &str) -> String {
        let claim = self.has_reason(&format!("addressclaim {name}"), "Ready").await;
        let blocks = claim["status"]["blocks"].as_array().unwrap();
        Vec::from_iter(blocks.iter().map(|block| block["cidr"].as_str().unwrap())).join(",")
    }
}

pub fn ready(object: &Value) -> &Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null)
}

pub fn list(objects: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}
