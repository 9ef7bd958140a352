//! The pods controller's Prometheus metrics.

use std::sync::LazyLock;

use cidrd::monitoring::register;
use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};

#[derive(Default)]
pub struct Metrics {
    pub reclaimed: Counter,
    pub suspected: Gauge,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::default);

/// Zeroes the gauge when it is dropped, since an agent that stands by knows no pods.
pub struct ResetOnDrop;

impl Drop for ResetOnDrop {
    fn drop(&mut self) {
        METRICS.suspected.set(0);
    }
}

pub fn register_in(registry: &mut Registry) {
    let own = registry.sub_registry_with_prefix("cidrd_agent");
    register(
        own,
        "reclaimed_allocations",
        "Freed because their pod, Node or workload was gone",
        METRICS.reclaimed.clone(),
    );
    register(
        own,
        "suspected_leaks",
        "Allocations that seem unused, and are left to an operator",
        METRICS.suspected.clone(),
    );
}
