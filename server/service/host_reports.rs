//! Which hosts have recorded their addresses in the store's present epoch.
//!
//! This is only in the leader's memory. Hosts and controllers repeat their reports, and until then they are awaited.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Mutex, MutexGuard, PoisonError},
};

use cidrd::{
    proto::{AwaitedNode, ReportHostRequest},
    wire::given,
};

#[derive(Default)]
pub struct HostReports(Mutex<BTreeMap<String, Cluster>>);

#[derive(Default)]
struct Cluster {
    nodes: Option<BTreeSet<String>>,
    reports: BTreeMap<String, ReportHostRequest>,
}

impl HostReports {
    fn clusters(&self) -> MutexGuard<'_, BTreeMap<String, Cluster>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_report(&self, cluster: &str, node: &str, report: ReportHostRequest) {
        self.clusters().entry(cluster.into()).or_default().reports.insert(node.into(), report);
    }

    pub fn set_nodes(&self, cluster: &str, nodes: BTreeSet<String>) {
        let mut clusters = self.clusters();
        let cluster = clusters.entry(cluster.into()).or_default();
        // A new Node's host may call before the controller lists it.
        let former = cluster.nodes.take().unwrap_or_default();
        cluster.reports.retain(|node, _| nodes.contains(node) || !former.contains(node));
        cluster.nodes = Some(nodes);
    }

    pub fn awaited(&self, cluster: &str, epoch: &str) -> Vec<AwaitedNode> {
        let awaited = |node: &str, reason| AwaitedNode { cluster: cluster.into(), node: node.into(), reason };
        let clusters = self.clusters();
        let Some(Cluster { nodes: Some(nodes), reports }) = clusters.get(cluster) else {
            return vec![awaited("", "its pods controller has not said which Nodes it has".into())];
        };
        let reason = |node| match reports.get(node) {
            None => Some("its host has not called".into()),
            Some(report) if report.recorded_epoch == epoch => None,
            Some(report) => given(&report.problem).or(Some("its host is recording its addresses".into())),
        };
        nodes.iter().filter_map(|node| Some(awaited(node, reason(node)?))).collect()
    }
}
