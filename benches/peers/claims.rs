//! Serving AddressClaims, beside what the API server needs for the same writes.

use std::{collections::HashMap, pin::pin, time::Instant};

use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::json;

use crate::{
    RUNS,
    report::{Report, Target},
    support::{
        Server, assert_disjoint, cidr,
        cluster::Cluster,
        objects::{claim, pool},
    },
};

const CLAIMS: usize = 5000;
/// As many as the agent has under way at most.
const AT_ONCE: usize = 64;

/// The seconds until a watch has seen every claim's block.
async fn serve(with_agent: bool) -> f64 {
    let (cluster, server) = tokio::join!(Cluster::with_claims(), Server::start(""));
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("cidrd.io", "v1", "AddressClaim"));
    let claims = Api::<DynamicObject>::default_namespaced_with(cluster.client.clone(), &kind);
    cluster.apply(&[pool("lan", "10.0.0.0/16", json!({}))]);
    let create = async |at: usize| {
        let object = serde_json::from_value(claim(&format!("c{at}"), json!({"pool": "lan"}))).unwrap();
        claims.create(&Default::default(), &object).await.unwrap();
    };
    stream::iter(0..CLAIMS).for_each_concurrent(16, create).await;
    let mut changes = pin!(watcher(claims.clone(), Default::default()).applied_objects());
    changes.as_mut().take(CLAIMS).count().await;

    let write = async |at: usize| {
        let (name, block) = (format!("c{at}"), format!("10.0.{}.{}/32", at / 256, at % 256));
        let finalizer = json!({"metadata": {"finalizers": ["cidrd.io/release-address"]}});
        claims.patch_metadata(&name, &Default::default(), &Patch::Merge(finalizer)).await.unwrap();
        let ready = json!({
            "type": "Ready", "status": "True", "reason": "Ready", "message": "",
            "lastTransitionTime": "2030-01-01T00:00:00Z", "observedGeneration": 1,
        });
        let blocks = json!([{"cidr": block, "subnet": "10.0.0.0/16"}]);
        let status = json!({"status": {"observedGeneration": 1, "blocks": blocks, "conditions": [ready]}});
        claims.patch_status(&name, &Default::default(), &Patch::Merge(status)).await.unwrap();
    };
    let started = Instant::now();
    let _agent = with_agent.then(|| cluster.agent(&server, "--controllers resources"));
    let mut served = HashMap::new();
    let watch = async {
        while served.len() < CLAIMS {
            let Ok(Some(claim)) = changes.try_next().await else { continue };
            served.extend(claim.data["status"]["blocks"][0]["cidr"].as_str().map(|it| (claim.name_any(), cidr(it))));
        }
    };
    tokio::join!(watch, stream::iter(0..if with_agent { 0 } else { CLAIMS }).for_each_concurrent(AT_ONCE, write));
    let seconds = started.elapsed().as_secs_f64();
    assert_disjoint(served.into_values());
    seconds
}

pub async fn five_thousand(report: &mut Report) {
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        runs.push((serve(true).await, serve(false).await));
    }
    report.add("5,000 waiting AddressClaims, s", "the API server alone", Target::AtMost(1.3), runs);
}
