//! Requests to the API server, at a bounded rate and each with a deadline.

use std::{error::Error as _, time::Duration};

use anyhow::{Context, ensure};
use cidrd::Cidr;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Config,
    api::{Patch, PatchParams, Request},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::{Value, json};

use crate::{
    flags::KubeFlags,
    node::{Node, NodeObject},
};

pub const COMPONENT: &str = "cidrd-agent";
const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("{}", explain(.0))]
    Failed(Box<kube::Error>),
    #[error("the API server did not answer within {DEADLINE:?}")]
    TimedOut,
}

impl ClusterError {
    pub fn http_status(&self) -> Option<u16> {
        match self {
            Self::Failed(error) => http_status(error),
            Self::TimedOut => None,
        }
    }
}

pub fn http_status(error: &kube::Error) -> Option<u16> {
    if let kube::Error::Api(status) = error { Some(status.code) } else { None }
}

/// The API server's own words, or else the root cause.
pub fn explain(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        _ => std::iter::successors(error.source(), |&cause| cause.source())
            .last()
            .map_or(error.to_string(), ToString::to_string),
    }
}

pub struct Cluster {
    pub client: kube::Client,
    pub url: String,
    quota: Option<Quota>,
    limiter: Option<DefaultDirectRateLimiter>,
}

impl Cluster {
    pub async fn connect(flags: &KubeFlags) -> anyhow::Result<Self> {
        let config = match &flags.kubeconfig {
            Some(path) => {
                let unusable = || format!("cannot use the kubeconfig {}", path.display());
                let file = Kubeconfig::read_from(path).with_context(unusable)?;
                Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.with_context(unusable)?
            }
            None => {
                Config::infer().await.context("found no cluster; give --kubeconfig, set KUBECONFIG, or run in a pod")?
            }
        };
        let qps = flags.kube_api_qps;
        ensure!(
            !(0.0..0.001).contains(&qps) && !qps.is_nan(),
            "--kube-api-qps must be 0.001 or more, or negative for no limit"
        );
        let period = Duration::try_from_secs_f64(1.0 / qps).ok();
        let quota = period.and_then(Quota::with_period).map(|quota| quota.allow_burst(flags.kube_api_burst));
        let url = config.cluster_url.to_string();
        let client = config.try_into().context("cannot set up the Kubernetes client")?;
        Ok(Self { client, url, quota, limiter: quota.map(RateLimiter::direct) })
    }

    /// The same cluster with a rate limit of its own, for work that must not hold other work up.
    pub fn with_own_limit(&self) -> Self {
        let (client, url) = (self.client.clone(), self.url.clone());
        Self { client, url, quota: self.quota, limiter: self.quota.map(RateLimiter::direct) }
    }

    pub async fn request<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T, ClusterError> {
        if let Some(limiter) = &self.limiter {
            limiter.until_ready().await;
        }
        let outcome = tokio::time::timeout(DEADLINE, request).await.map_err(|_| ClusterError::TimedOut)?;
        outcome.map_err(|error| ClusterError::Failed(error.into()))
    }

    pub fn nodes(&self) -> Api<NodeObject> {
        Api::all(self.client.clone())
    }

    /// The UID of kube-system, which lives as long as the cluster.
    pub async fn id(&self) -> Result<String, ClusterError> {
        let namespace = self.request(Api::<Namespace>::all(self.client.clone()).get("kube-system")).await?;
        Ok(namespace.metadata.uid.unwrap_or_default())
    }

    /// A Node as it is now, from no cache.
    pub async fn read_live(&self, name: &str) -> Result<Option<Node>, ClusterError> {
        match self.request(self.nodes().get(name)).await {
            Ok(object) => Ok(Some(object.node)),
            // A 404 that does not name the Node comes from a proxy or a wrong path, and proves nothing.
            Err(ClusterError::Failed(error)) if is_missing(&error, name) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Writes both families at once. With the UID in it, the patch cannot land on a recreated Node.
    pub async fn assign(&self, node: &Node, blocks: &[Cidr]) -> Result<(), ClusterError> {
        let patch = json!({"metadata": {"uid": node.uid}, "spec": {"podCIDR": blocks.first(), "podCIDRs": blocks}});
        self.patch(&node.name, patch).await
    }

    /// A strategic patch merges conditions by type. A merge patch replaces a list, and so keeps its order.
    pub async fn patch_status(
        &self,
        node: &Node,
        status: Value,
        kind: fn(Value) -> Patch<Value>,
    ) -> Result<(), ClusterError> {
        let patch = kind(json!({"metadata": {"uid": node.uid}, "status": status}));
        self.request(self.nodes().patch_status(&node.name, &patch_params(), &patch)).await.map(drop)
    }

    /// The reply is asked for as metadata alone, which spares both sides most of a real Node.
    pub async fn patch(&self, name: &str, patch: Value) -> Result<(), ClusterError> {
        let request =
            Request::new(self.nodes().resource_url()).patch_metadata(name, &patch_params(), &Patch::Merge(patch));
        self.request(async { self.client.request_text(request.map_err(kube::Error::BuildRequest)?).await })
            .await
            .map(drop)
    }
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(COMPONENT.into()), ..PatchParams::default() }
}

fn is_missing(error: &kube::Error, name: &str) -> bool {
    let kube::Error::Api(status) = error else { return false };
    status.is_not_found() && status.details.as_ref().is_some_and(|details| details.name == name)
}
