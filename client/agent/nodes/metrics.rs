//! The Node controller's Prometheus metrics.

use std::{
    sync::{LazyLock, atomic::AtomicU64},
    time::Duration,
};

use cidrd::{Cidr, monitoring::register};
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::model::{settings::Settings, state::State};

type ByRange<M> = Family<[(&'static str, String); 1], M, fn() -> M>;

pub struct Metrics {
    waiting: Gauge,
    longest_wait: Gauge,
    assignment_seconds: Histogram,
    // kube-controller-manager's series.
    allocations: ByRange<Counter>,
    releases: ByRange<Counter>,
    usage: ByRange<Gauge<f64, AtomicU64>>,
    capacity: ByRange<Gauge<f64, AtomicU64>>,
    tries: ByRange<Histogram>,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    waiting: Gauge::default(),
    longest_wait: Gauge::default(),
    assignment_seconds: Histogram::new(exponential_buckets(0.005, 2.0, 18)),
    allocations: Family::default(),
    releases: Family::default(),
    usage: Family::default(),
    capacity: Family::default(),
    tries: Family::new_with_constructor(|| Histogram::new(exponential_buckets(1.0, 5.0, 5))),
});

pub fn register_in(registry: &mut Registry, with_controller_manager_series: bool) {
    let it = &*METRICS;
    let own = registry.sub_registry_with_prefix("cidrd_agent");
    register(own, "waiting_nodes", "Nodes without a pod range", it.waiting.clone());
    register(own, "longest_wait_seconds", "For how long the first of them has been known", it.longest_wait.clone());
    register(
        own,
        "assignment_duration_seconds",
        "From first seeing a Node to giving it a pod range",
        it.assignment_seconds.clone(),
    );
    if with_controller_manager_series {
        let theirs = registry.sub_registry_with_prefix("node_ipam_controller");
        register(theirs, "cidrset_cidrs_allocations", "Blocks given to Nodes", it.allocations.clone());
        register(theirs, "cidrset_cidrs_releases", "Blocks released", it.releases.clone());
        register(theirs, "cidrset_usage_cidrs", "The share of the range that is taken", it.usage.clone());
        // kube-controller-manager has this typo, and dashboards rely on it.
        register(theirs, "cirdset_max_cidrs", "Blocks in the range", it.capacity.clone());
        register(
            theirs,
            "cidrset_allocation_tries_per_request",
            "Taken blocks passed over: always none",
            it.tries.clone(),
        );
    }
}

fn label(range: Cidr) -> [(&'static str, String); 1] {
    [("clusterCIDR", range.to_string())]
}

fn ranges_of(settings: &Settings, blocks: impl Iterator<Item = Cidr>) -> impl Iterator<Item = Cidr> {
    blocks.filter_map(|block| settings.cluster_range(block.family()).filter(|range| range.contains(block)))
}

/// Zeroes the gauges of waiting Nodes when it is dropped, since an agent that stands by knows no Nodes.
pub struct ResetOnDrop;

impl Drop for ResetOnDrop {
    fn drop(&mut self) {
        METRICS.waiting.set(0);
        METRICS.longest_wait.set(0);
    }
}

impl Metrics {
    pub fn assigned(&self, settings: &Settings, blocks: &[Cidr], waited: Option<Duration>) {
        waited.inspect(|waited| self.assignment_seconds.observe(waited.as_secs_f64()));
        for range in ranges_of(settings, blocks.iter().copied()) {
            self.allocations.get_or_create(&label(range)).inc();
            self.tries.get_or_create(&label(range)).observe(0.0);
        }
    }

    pub fn released(&self, settings: &Settings, blocks: impl Iterator<Item = Cidr>) {
        for range in ranges_of(settings, blocks) {
            self.releases.get_or_create(&label(range)).inc();
        }
    }

    /// Counts from the Nodes alone, so that the figures stay right while the server is down.
    pub fn update(&self, state: &State) {
        let nodes = &state.nodes;
        let waiting = || nodes.iter().filter(|node| node.blocks.is_empty() && !node.is_terminating);
        let longest_wait = waiting().filter_map(|node| nodes.known_for(&node.name)).max().unwrap_or_default();
        self.waiting.set(waiting().count() as i64);
        self.longest_wait.set(longest_wait.as_secs() as i64);
        for &range in &state.settings.cluster_ranges {
            let length = state.settings.managed_mask_size(range.family());
            let (taken, total) = nodes.usage(range, length, &state.service_ranges());
            self.usage.get_or_create(&label(range)).set(taken.to_f64() / total.to_f64());
            self.capacity.get_or_create(&label(range)).set(total.to_f64());
            // The counters should show as 0 before their first use.
            drop((self.allocations.get_or_create(&label(range)), self.releases.get_or_create(&label(range))));
        }
    }
}
