//! ADD as the chart sets it up, by turns with the whereabouts program that `CIDRD_WHEREABOUTS` names.

use std::{collections::HashSet, env};

use serde_json::json;

use crate::{
    RUNS,
    plugins::{Plugin, as_the_chart_sets_it_up},
    report::{Report, Target},
    support::{cluster::Cluster, pki::Authority},
};

const IN_TURN: usize = 50;
const AT_ONCE: usize = 100;

/// The definitions have no schema, since the API server only has to store what it is sent.
fn whereabouts(program: String, cluster: &Cluster, files: &Authority) -> Plugin {
    for kind in ["IPPool", "OverlappingRangeIPReservation"] {
        let (plural, group) = (format!("{}s", kind.to_lowercase()), "whereabouts.cni.cncf.io");
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let versions = [json!({"name": "v1alpha1", "served": true, "storage": true, "schema": schema})];
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions},
        });
        cluster.kubectl("create -f -", &definition.to_string()).ok();
    }
    cluster.kubectl("wait crd --all --for condition=Established", "").ok();
    let defaults = json!({"kubernetes": {"kubeconfig": cluster.kubeconfig}}).to_string();
    let ipam = json!({"type": "whereabouts", "range": "10.2.0.0/22", "configuration_path": files.write("defaults", &defaults)});
    Plugin { program, ipam }
}

pub async fn add(report: &mut Report, was_asked_for: bool) {
    let Ok(program) = env::var("CIDRD_WHEREABOUTS") else {
        assert!(!was_asked_for, "set CIDRD_WHEREABOUTS to the path of the whereabouts program");
        return eprintln!("the part whereabouts is left out, since CIDRD_WHEREABOUTS is not set");
    };
    let (mut in_turn, mut at_once) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        let (files, cluster) = (Authority::new(), Cluster::start().await);
        let (ours, _server, _host) = as_the_chart_sets_it_up(&files).await;
        let plugins = [ours, whereabouts(program.clone(), &cluster, &files)];
        let (mut given, mut sums) = (HashSet::new(), [0.0; 2]);
        for pod in 0..IN_TURN {
            for at in [pod % 2, 1 - pod % 2] {
                sums[at] += plugins[at].time([format!("one-{pod}")].into_iter(), &mut given);
            }
        }
        in_turn.push(sums.map(|sum| sum / IN_TURN as f64).into());
        at_once
            .push(plugins.map(|plugin| plugin.time((0..AT_ONCE).map(|pod| format!("many-{pod}")), &mut given)).into());
    }
    report.add("CNI ADD, as the chart sets it up, ms", "whereabouts", Target::AtMost(0.1), in_turn);
    report.add(&format!("{AT_ONCE} such ADDs at once, ms"), "whereabouts", Target::AtMost(0.1), at_once);
}
