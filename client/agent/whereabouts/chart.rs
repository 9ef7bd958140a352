//! What the chart lets the hosts do. No call to the server tells that, so this reads the chart's own access file.

use anyhow::Result;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::ConfigMap};
use kube::{Api, ResourceExt, api::ListParams};

use crate::kube::cluster::Cluster;

const DAEMONS: &str = "app.kubernetes.io/name=cidrd,app.kubernetes.io/component=cni";
const RELEASE_LABEL: &str = "app.kubernetes.io/instance";

pub struct HostAccess {
    pub cluster_name: String,
    pools: Vec<String>,
}

impl HostAccess {
    /// `None` without `cni.auto`, with a central server, and with several releases.
    pub async fn read(cluster: &Cluster) -> Result<Option<Self>> {
        let sets = cluster.request(cluster.api::<DaemonSet>().list(&ListParams::default().labels(DAEMONS))).await?;
        let [set] = &sets.items[..] else { return Ok(None) };
        let Some((namespace, release)) = set.namespace().zip(set.labels().get(RELEASE_LABEL)) else { return Ok(None) };
        let maps = Api::<ConfigMap>::namespaced(cluster.client(), &namespace);
        let map = cluster.get_from(maps, &format!("{release}-host-access")).await?;
        Ok(map.and_then(|map| Self::parse(map.data?.get("access.yaml")?)))
    }

    /// The chart writes both values as JSON.
    fn parse(text: &str) -> Option<Self> {
        let value = |key| text.lines().find_map(|line| line.trim().strip_prefix(key));
        let cluster_name = serde_json::from_str(value("cluster:")?).ok()?;
        Some(Self { cluster_name, pools: serde_json::from_str(value("pools:")?).ok()? })
    }

    pub fn allows(&self, pool: &str) -> bool {
        self.pools.iter().any(|own| own.strip_suffix('*').map_or(own == pool, |start| pool.starts_with(start)))
    }
}
