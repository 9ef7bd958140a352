//! Reads what a verdict rests on from the API server, since a watch can be stale.

use cidrd::{Allocation, kubernetes::POD_UID_LABEL};
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{Node, Pod},
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    core::PartialObjectMeta,
};

use super::{
    decide::{Object, objects},
    latest::PodInterface,
    view::View,
};
use crate::kube::cluster::{ApiError, Cluster};

/// A view of only this allocation's objects. What no read can tell comes from the `watched` one.
pub async fn read(cluster: &Cluster, held: &Allocation, watched: &std::cell::RefCell<View>) -> Result<View, ApiError> {
    let mut view = View::default();
    for object in objects(held) {
        match object {
            Object::Node(name) => {
                let node = cluster.get::<PartialObjectMeta<Node>>(checked(&name)?).await?;
                node.iter().for_each(|node| view.add_node(&node.metadata));
                view.latest.hosts.extend(watched.borrow().latest.hosts.get(&name).map(|host| (name, host.clone())));
            }
            Object::Pod(path) => {
                let (namespace, name) = split(&path)?;
                let pod = cluster
                    .get_from(Api::<PartialObjectMeta<Pod>>::namespaced(cluster.client(), namespace), name)
                    .await?;
                pod.iter().for_each(|pod| view.add_pod(&pod.metadata));
            }
            Object::StatefulSet(path) => {
                let (namespace, name) = split(&path)?;
                let set = cluster.get_from(Api::<StatefulSet>::namespaced(cluster.client(), namespace), name).await?;
                let ordinals = set.and_then(|set| set.spec).map_or(0..0, |spec| {
                    let start = i64::from(spec.ordinals.and_then(|ordinals| ordinals.start).unwrap_or(0));
                    start..start + i64::from(spec.replicas.unwrap_or(1))
                });
                view.ordinals.insert(path, ordinals);
            }
            Object::Vm(path) => {
                let exists = has_kubevirt(cluster, "VirtualMachine", &path).await?
                    || has_kubevirt(cluster, "VirtualMachineInstance", &path).await?;
                view.launchers.extend(watched.borrow().launchers_of(&path).cloned());
                view.vms.insert(path, exists);
            }
        }
    }
    let watched = watched.borrow();
    view.seen.extend(held.labels.get(POD_UID_LABEL).and_then(|uid| watched.seen.get(uid)).cloned());
    let interface = PodInterface::of_attachment(held);
    view.latest.interfaces.extend(interface.and_then(|it| watched.latest.interfaces.get(&it).map(|time| (it, *time))));
    let host = held.labels.get(cidrd::kubernetes::HOSTNAME_LABEL).map(str::to_lowercase);
    view.hostnames.extend(host.filter(|host| watched.hostnames.contains(host)));
    Ok(view)
}

async fn has_kubevirt(cluster: &Cluster, kind: &str, path: &str) -> Result<bool, ApiError> {
    let ((namespace, name), kind) = (split(path)?, GroupVersionKind::gvk("kubevirt.io", "v1", kind));
    let api = Api::<DynamicObject>::namespaced_with(cluster.client(), namespace, &ApiResource::from_gvk(&kind));
    Ok(cluster.get_from(api, name).await?.is_some())
}

fn split(path: &str) -> Result<(&str, &str), ApiError> {
    let (namespace, name) = path.split_once('/').unwrap_or(("", path));
    Ok((checked(namespace)?, checked(name)?))
}

/// A host wrote it, and it goes into a URL.
fn checked(name: &str) -> Result<&str, ApiError> {
    let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    if is_plain { Ok(name) } else { Err(ApiError::Failed(format!("{name:?} is no Kubernetes name"))) }
}
