//! Keeps the agent's view of the cluster current.

use std::{collections::BTreeMap, convert::Infallible, pin::pin, time::Duration};

use cidrd::Cidr;
use futures::StreamExt;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::{
    Api, ResourceExt,
    runtime::{watcher, watcher::Event},
};

use crate::{
    cluster::{explain, http_status},
    context::Context,
    node::as_kubernetes_reads,
    waiting::Waiting,
};

/// How often to look again for an API that the cluster does not offer.
const LOOK_AGAIN: Duration = Duration::from_secs(300);

pub async fn nodes(context: &Context<'_>) -> Infallible {
    let mut waiting = Waiting::for_(format!("Nodes from the API server at {}", context.cluster.url));
    let mut events = pin!(watcher(context.cluster.nodes(), watcher::Config::default()));
    // A list counts only once it is whole: a later page may show a block that an earlier Node must not get.
    let mut listed = BTreeMap::new();
    while let Some(event) = events.next().await {
        let event = match event {
            Ok(event) => event,
            Err(error) => {
                waiting.failed(explain_watch(&error)).await;
                continue;
            }
        };
        let mut nodes = context.nodes.borrow_mut();
        match event {
            // This comes before the request, so it says nothing of the API server.
            Event::Init => {
                listed.clear();
                continue;
            }
            Event::InitApply(object) => {
                listed.insert(object.node.name.clone(), object.node);
            }
            Event::InitDone => {
                let missing: Vec<_> = nodes.iter().filter(|node| !listed.contains_key(&node.name)).cloned().collect();
                missing.iter().for_each(|node| nodes.remove(node));
                std::mem::take(&mut listed).into_values().for_each(|node| nodes.update(node));
                context.node_lists.send_modify(|count| *count += 1);
            }
            Event::Apply(object) => nodes.update(object.node),
            Event::Delete(object) => nodes.remove(&object.node),
        }
        waiting.succeeded();
        context.nodes_changed.notify_one();
    }
    std::future::pending().await
}

pub async fn service_cidrs(context: &Context<'_>) -> Infallible {
    let mut waiting = Waiting::for_(format!("ServiceCIDRs from the API server at {}", context.cluster.url));
    let mut events = pin!(watcher(Api::<ServiceCIDR>::all(context.cluster.client.clone()), watcher::Config::default()));
    let mut objects = BTreeMap::new();
    let publish = |objects: &BTreeMap<String, Vec<Cidr>>| {
        let ranges = Some(objects.values().flatten().copied().collect());
        context.service_cidrs.send_if_modified(|known| std::mem::replace(known, ranges) != *known);
    };
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => objects.clear(),
            Ok(Event::InitApply(object)) => drop(objects.insert(object.name_any(), ranges_of(&object))),
            Ok(Event::InitDone) => {
                waiting.succeeded();
                publish(&objects);
            }
            Ok(Event::Apply(object)) => {
                objects.insert(object.name_any(), ranges_of(&object));
                publish(&objects);
            }
            Ok(Event::Delete(object)) => {
                objects.remove(&object.name_any());
                publish(&objects);
            }
            Err(watcher::Error::InitialListFailed(error)) if matches!(http_status(&error), Some(403 | 404)) => {
                if http_status(&error) == Some(403) {
                    tracing::warn!(
                        "only --service-cluster-ip-range keeps Nodes clear of services: {}",
                        explain(&error)
                    );
                }
                context.service_cidrs.send_if_modified(|known| known.is_none() && known.insert(Vec::new()).is_empty());
                tokio::time::sleep(LOOK_AGAIN).await;
            }
            Err(error) => waiting.failed(explain_watch(&error)).await,
        }
    }
    std::future::pending().await
}

pub fn ranges_of(object: &ServiceCIDR) -> Vec<Cidr> {
    let texts = object.spec.iter().flat_map(|spec| spec.cidrs.iter().flatten());
    texts.filter_map(|text| as_kubernetes_reads(text)).collect()
}

pub fn explain_watch(error: &watcher::Error) -> String {
    use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => explain(error),
        other => other.to_string(),
    }
}
