//! Keeps the state current with what the API server and the clouds say, whatever else the controller is doing.

use std::time::Duration;

use futures::{StreamExt, stream::LocalBoxStream};
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::ResourceExt;
use tokio::time::{Interval, MissedTickBehavior, interval};

use super::{
    cloud::lookups::Lookups,
    metrics::METRICS,
    model::{node::NodeObject, state::State},
};
use crate::kube::{
    cidrs::service_ranges,
    cluster::Cluster,
    readiness::Readiness,
    watch::{Change, Watch},
};

const METRICS_INTERVAL: Duration = Duration::from_secs(1);

pub struct Inputs<'a> {
    nodes: LocalBoxStream<'a, Change<NodeObject>>,
    service_cidrs: LocalBoxStream<'a, Change<ServiceCIDR>>,
    pub lookups: Lookups<'a>,
    metrics_timer: Interval,
    has_metrics: bool,
    has_current_nodes: bool,
    has_service_cidrs: bool,
    /// Set when the Nodes are listed anew, since deletions may have been missed, and when the services' ranges change.
    pub is_sweep_due: bool,
}

impl<'a> Inputs<'a> {
    pub fn new(cluster: &'a Cluster, readiness: &Readiness, lookups: Lookups<'a>, has_metrics: bool) -> Self {
        let mut metrics_timer = interval(METRICS_INTERVAL);
        metrics_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            nodes: Watch::new(cluster, readiness).in_protobuf(NodeObject::decode).start(),
            service_cidrs: Watch::new(cluster, readiness).optional().start(),
            lookups,
            metrics_timer,
            has_metrics,
            has_current_nodes: false,
            has_service_cidrs: false,
            is_sweep_due: false,
        }
    }

    /// A sweep over an outdated list of Nodes could resume a pool without having adopted them all.
    pub fn can_sweep(&self) -> bool {
        self.has_current_nodes && self.has_service_cidrs
    }

    /// Waits for one input, and applies it. It is safe to cancel.
    pub async fn update(&mut self, state: &mut State) {
        tokio::select! {
            Some(change) = self.nodes.next() => self.update_nodes(state, change),
            Some(change) = self.service_cidrs.next() => self.update_service_cidrs(state, change),
            Some((node, answer)) = self.lookups.next() => state.add_cloud_answer(node, answer),
            _ = self.metrics_timer.tick(), if self.has_metrics => METRICS.update(state),
        }
    }

    fn update_nodes(&mut self, state: &mut State, change: Change<NodeObject>) {
        self.has_current_nodes = !matches!(change, Change::Disconnected);
        match change {
            Change::Listed(objects) => {
                state.nodes.replace_all(objects.into_iter().map(|object| object.node).collect());
                self.is_sweep_due = true;
            }
            Change::Applied(object) => state.nodes.update(object.node),
            Change::Deleted(object) => state.nodes.remove(&object.node),
            Change::Disconnected | Change::Reconnected | Change::NotOffered(_) => {}
        }
    }

    fn update_service_cidrs(&mut self, state: &mut State, change: Change<ServiceCIDR>) {
        let before = state.service_ranges();
        let known = &mut state.service_cidrs;
        match change {
            Change::Listed(objects) => *known = objects.iter().map(|it| (it.name_any(), service_ranges(it))).collect(),
            Change::Applied(object) => _ = known.insert(object.name_any(), service_ranges(&object)),
            Change::Deleted(object) => _ = known.remove(&object.name_any()),
            Change::NotOffered(error) if error.http_status() == Some(403) => {
                tracing::warn!("only --service-cluster-ip-range keeps Nodes clear of services: {error}");
            }
            // The cluster is too old to have ServiceCIDRs.
            Change::NotOffered(_) => {}
            Change::Disconnected | Change::Reconnected => return,
        }
        self.has_service_cidrs = true;
        self.is_sweep_due |= state.service_ranges() != before;
    }
}
