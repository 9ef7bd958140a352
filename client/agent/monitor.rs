//! What the agent shows on its metrics port.

use std::sync::OnceLock;

use cidrd::monitoring::Monitored;
use prometheus_client::registry::Registry;

use crate::{kube::readiness::Readiness, nodes, pods};

#[derive(Clone)]
pub struct Monitor {
    pub readiness: Readiness,
    pub with_controller_manager_series: bool,
}

impl Monitored for Monitor {
    fn is_ready(&self) -> bool {
        self.readiness.is_ready()
    }

    async fn metrics(&self) -> &'static Registry {
        static REGISTRY: OnceLock<Registry> = OnceLock::new();
        REGISTRY.get_or_init(|| {
            let mut registry = Registry::default();
            nodes::metrics::register_in(&mut registry, self.with_controller_manager_series);
            pods::metrics::register_in(&mut registry);
            registry
        })
    }
}
