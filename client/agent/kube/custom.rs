//! Custom resources, whose definitions may be missing, or served in one of several versions.

use std::{borrow::Cow, fmt::Debug};

use futures::{StreamExt, stream::LocalBoxStream};
use kube::{
    Resource, ResourceExt,
    api::{ApiResource, DeleteParams, GetParams, GroupVersionKind, ObjectMeta, Patch, PostParams, Request},
    core::{DynamicResourceScope, PartialObjectMeta},
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    cluster::{ApiError, COMPONENT, Cluster, Listable, patch_params},
    events::Subject,
    readiness::Readiness,
    watch::{Change, Watch},
};

/// An object of any kind, read as far as `Spec` and `Status` go.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Custom<Spec, Status = IgnoredAny> {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

impl<Spec, Status> Custom<Spec, Status> {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations().get(key).map(|value| value.trim())
    }

    pub fn is_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers().iter().any(|it| it == finalizer)
    }

    /// Its finalizers, with this one added or taken out.
    pub fn finalizers_with<'a>(&'a self, finalizer: &'a str, is_wanted: bool) -> Vec<&'a str> {
        let others = self.finalizers().iter().map(String::as_str).filter(|it| *it != finalizer);
        others.chain(is_wanted.then_some(finalizer)).collect()
    }
}

impl<Spec, Status> Resource for Custom<Spec, Status> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// A kind, in one API version.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Kind {
    /// `GROUP/VERSION`.
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

impl Kind {
    pub fn group(self) -> &'static str {
        self.api_version.split_once('/').unwrap_or_default().0
    }

    pub fn version(self) -> &'static str {
        self.api_version.split_once('/').unwrap_or_default().1
    }

    pub fn resource(self) -> ApiResource {
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(self.group(), self.version(), self.name), self.plural)
    }

    pub fn seen<Spec, Status>(self, object: &Custom<Spec, Status>) -> Seen {
        let (namespace, version) = (object.namespace(), object.resource_version());
        Seen { kind: self, namespace, name: object.name().into(), version }
    }

    pub fn absent(self, namespace: Option<&str>, name: &str) -> Seen {
        Seen { kind: self, namespace: namespace.map(Into::into), name: name.into(), version: None }
    }

    pub fn subject<Spec, Status>(self, object: &Custom<Spec, Status>) -> Subject {
        let (namespace, name, uid) = (object.namespace(), object.name().into(), object.uid().into());
        Subject { api_version: self.api_version, kind: self.name, namespace, name, uid }
    }
}

/// Watches a kind in the first of `versions` that is served, and gives that version with each change.
pub fn watch<'a, K: Listable<DynamicType = ApiResource>>(
    cluster: &'a Cluster,
    readiness: &Readiness,
    versions: &'static [Kind],
) -> LocalBoxStream<'a, (Change<K>, Kind)> {
    let watch = Watch::if_defined(cluster, readiness, versions.iter().map(|kind| kind.resource()).collect());
    watch.start_with_version().map(|(change, at)| (change, versions[at])).boxed_local()
}

/// An object as it was last seen. A write through it fails with 409 if the object has changed since.
#[derive(Debug, Clone, PartialEq)]
pub struct Seen {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
    /// `None` if there was no such object.
    pub version: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Write {
    /// The object, less its kind, name and namespace.
    Create(Value),
    /// A merge patch.
    Patch(Value),
    /// A merge patch of what is under `status`.
    Status(Value),
    Delete,
}

impl Seen {
    /// Asks the API server itself whether the object is still as it was seen.
    pub async fn is_current(&self, cluster: &Cluster) -> Result<bool, ApiError> {
        let request = self.collection().get_metadata(&self.name, &GetParams::default());
        let request = request.map_err(kube::Error::BuildRequest)?;
        match cluster.request(cluster.client().request::<PartialObjectMeta>(request)).await {
            Err(error) if error.proves_absent(&self.name) => Ok(self.version.is_none()),
            object => Ok(object?.metadata.resource_version == self.version),
        }
    }

    pub async fn write(&self, cluster: &Cluster, write: Write) -> Result<(), ApiError> {
        let (collection, name) = (self.collection(), &self.name);
        let guarded = |mut patch: Value| {
            patch["metadata"]["resourceVersion"] = json!(self.version);
            Patch::Merge(patch)
        };
        let request = match write {
            Write::Create(mut object) => {
                (object["apiVersion"], object["kind"]) = (self.kind.api_version.into(), self.kind.name.into());
                object["metadata"]["name"] = json!(name);
                let params = PostParams { field_manager: Some(COMPONENT.into()), dry_run: false };
                collection.create(&params, object.to_string().into_bytes())
            }
            Write::Patch(patch) => collection.patch_metadata(name, &patch_params(), &guarded(patch)),
            Write::Status(status) => {
                collection.patch_subresource("status", name, &patch_params(), &guarded(json!({"status": status})))
            }
            Write::Delete => {
                let unchanged = kube::api::Preconditions { resource_version: self.version.clone(), uid: None };
                collection.delete(name, &DeleteParams::default().preconditions(unchanged))
            }
        };
        let request = request.map_err(kube::Error::BuildRequest)?;
        cluster.request(cluster.client().request_text(request)).await.map(drop)
    }

    fn collection(&self) -> Request {
        Request::new(Custom::<()>::url_path(&self.kind.resource(), self.namespace.as_deref()))
    }
}
