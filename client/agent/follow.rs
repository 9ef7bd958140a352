//! Keeps the agent's view of the cluster current.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
};

use futures::StreamExt;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::ResourceExt;

use crate::{
    context::Context,
    kube::{
        cidrs::service_ranges,
        readiness::Readiness,
        watch::{Change, Watch},
    },
    node::NodeObject,
};

pub async fn nodes(context: &Context<'_>, readiness: &Readiness) -> Infallible {
    let mut changes = Watch::<NodeObject>::new(context.cluster, readiness).start();
    while let Some(change) = changes.next().await {
        context.has_current_nodes.send_replace(!matches!(change, Change::Disconnected));
        let mut nodes = context.nodes.borrow_mut();
        match change {
            Change::Listed(objects) => {
                let names: BTreeSet<_> = objects.iter().map(|object| &object.node.name).collect();
                let missing: Vec<_> = nodes.iter().filter(|node| !names.contains(&node.name)).cloned().collect();
                missing.iter().for_each(|node| nodes.remove(node));
                objects.into_iter().for_each(|object| nodes.update(object.node));
                context.node_lists.send_modify(|count| *count += 1);
            }
            Change::Applied(object) => nodes.update(object.node),
            Change::Deleted(object) => nodes.remove(&object.node),
            Change::Disconnected | Change::Reconnected | Change::NotOffered(_) => {}
        }
        context.nodes_changed.notify_one();
    }
    std::future::pending().await
}

pub async fn service_cidrs(context: &Context<'_>, readiness: &Readiness) -> Infallible {
    let mut changes = Watch::<ServiceCIDR>::new(context.cluster, readiness).optional().start();
    let mut objects = BTreeMap::new();
    while let Some(change) = changes.next().await {
        match change {
            Change::Listed(listed) => objects = listed.iter().map(|it| (it.name_any(), service_ranges(it))).collect(),
            Change::Applied(object) => drop(objects.insert(object.name_any(), service_ranges(&object))),
            Change::Deleted(object) => drop(objects.remove(&object.name_any())),
            Change::NotOffered(error) if error.http_status() == Some(403) => {
                tracing::warn!("only --service-cluster-ip-range keeps Nodes clear of services: {error}");
            }
            Change::NotOffered(_) => {}
            Change::Disconnected | Change::Reconnected => continue,
        }
        let ranges = Some(objects.values().flatten().copied().collect());
        context.service_cidrs.send_if_modified(|known| std::mem::replace(known, ranges) != *known);
    }
    std::future::pending().await
}
