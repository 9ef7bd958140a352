//! The pods controller, on real API servers.

use serde_json::json;

use crate::support::{
    assert_mentions, becomes, http_get, own_loopback,
    pki::Authority,
    site::{self, Site, owners},
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn what_belongs_to_a_deleted_pod_or_node_is_freed_and_nothing_else() {
    let (files, (east, west)) = (Authority::new(), tokio::join!(Site::start("east"), Site::start("west")));
    let server = site::server(&[&east, &west], &files).await;
    server.ctl("pool create blocks 10.2.0.0/16 --token-file root").ok();
    let mut hosts = [east.host("n1", &server).await, east.host("n2", &server).await, west.host("n2", &server).await];
    let [n1, n2, of_west] = &hosts;
    for name in ["deleted", "live", "replaced"] {
        n1.add(name, &east.pod(name, json!({})));
    }
    let spec = json!({"nodeName": "n1", "containers": [{"name": "a", "image": "a"}]});
    let metadata = json!({"name": "static", "annotations": {"kubernetes.io/config.mirror": "0123abcd"}});
    east.create(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
    n1.add("static", "K8S_POD_NAMESPACE=default;K8S_POD_NAME=static;K8S_POD_UID=0123abcd");
    n1.add("no-uid", "K8S_POD_NAMESPACE=default;K8S_POD_NAME=unknown");
    n2.add("on-n2", &east.pod("on-n2", json!({})));
    n2.try_add_on(&n2.network.with("name", "own").with("ipam pool", "blocks").with("ipam mode", "node-block"), "c", "")
        .ok();
    of_west.add("deleted", &west.pod("deleted", json!({})));
    hosts.iter_mut().for_each(|host| host.daemon.kill());
    let not_ready = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    east.cluster.kubectl(&format!("patch node n2 --subresource status -p '{not_ready}'"), "").ok();

    // The wait is kept.
    let (all, metrics) = (owners(&server).await, format!("{}:7433", own_loopback()));
    east.delete("pod deleted replaced");
    east.pod("replaced", json!({}));
    let mut patient = east.controller(&server, &format!("--metrics-listen {metrics}"));
    becomes(true, async || http_get(&format!("{metrics}/readyz")).is_some()).await;
    assert_eq!(owners(&server).await, all);
    patient.kill();

    let _controller = east.controller(&server, &format!("--reclaim-after 500ms --metrics-listen {metrics}"));
    let kept = "east/block-of-n2 east/live east/no-uid east/on-n2 east/static west/deleted";
    becomes(kept, async || owners(&server).await).await;
    let series = async || http_get(&format!("{metrics}/metrics")).unwrap();
    becomes(true, async || series().await.contains("cidrd_agent_suspected_leaks 1")).await;
    assert_mentions(series().await, &["cidrd_agent_reclaimed_allocations_total 2"]);
    server.ctl("check --token-file root").fails(1, &["suspected-leak", "no-uid", "pod default/unknown is gone"]);

    east.delete("node n2");
    east.pod("unknown", json!({}));
    becomes("east/live east/no-uid east/static west/deleted", async || owners(&server).await).await;
    becomes(Some(0), async || server.ctl("check --token-file root").code).await;
}
