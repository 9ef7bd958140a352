//! Requests to the API server, at a pace that it can bear and each with a deadline.

use std::{
    error::Error as _,
    fmt::Debug,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::ensure;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, Config, Resource,
    api::{ListParams, Patch, PatchParams, Request},
    core::Status,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    config,
    flags::KubeFlags,
    pace::Pace,
    protobuf::{self, Decode, Unreadable},
};

/// The agent's name in events and in `managedFields`.
pub const COMPONENT: &str = "cidrd-agent";
pub const DEADLINE: Duration = Duration::from_secs(30);
const PAGE_SIZE: u32 = 500;
/// The least time between two reconnects, each of which may run a credential plugin.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(5);

/// A kind of Kubernetes object.
pub trait Listable: Resource + Clone + DeserializeOwned + Debug + 'static {}

impl<K: Resource + Clone + DeserializeOwned + Debug + 'static> Listable for K {}

/// One whose type says where the API server has it.
pub trait Object: Listable<DynamicType = ()> {}

impl<K: Listable<DynamicType = ()>> Object for K {}

#[derive(Debug, Clone, thiserror::Error)]
pub enum ApiError {
    /// The API server's own answer.
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    /// The root cause of a request that got no usable answer.
    #[error("{0}")]
    Failed(String),
    #[error("the API server did not answer within {0:?}")]
    TimedOut(Duration),
    #[error(transparent)]
    Unreadable(Unreadable),
}

impl ApiError {
    pub fn http_status(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }

    /// A 404 that does not name the object comes from a proxy or a wrong path, and proves nothing.
    pub(super) fn proves_absent(&self, name: &str) -> bool {
        let Self::Refused(status) = self else { return false };
        status.is_not_found() && status.details.as_ref().is_some_and(|details| details.name == name)
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        if let kube::Error::Api(status) = error {
            return Self::Refused(status);
        }
        let root_cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
        if let Some(unreadable) = root_cause.and_then(|cause| cause.downcast_ref::<Unreadable>()) {
            return Self::Unreadable(unreadable.clone());
        }
        Self::Failed(root_cause.map_or(error.to_string(), ToString::to_string))
    }
}

pub struct Cluster {
    config: Config,
    connection: Arc<Mutex<Connection>>,
    quota: Option<Quota>,
    limiter: Option<DefaultDirectRateLimiter>,
    pace: Pace,
}

struct Connection {
    client: Client,
    /// When it was made, or `None` while its replacement is being made.
    since: Option<Instant>,
}

impl Cluster {
    pub async fn connect(flags: &KubeFlags) -> anyhow::Result<Self> {
        let config = config::load(flags.kubeconfig.as_deref()).await?;
        let qps = flags.kube_api_qps;
        ensure!(
            !(0.0..0.001).contains(&qps) && !qps.is_nan(),
            "--kube-api-qps must be 0.001 or more, or negative for no limit"
        );
        let period = Duration::try_from_secs_f64(1.0 / qps).ok();
        let quota = period.and_then(Quota::with_period).map(|quota| quota.allow_burst(flags.kube_api_burst));
        let connection = Connection { client: config::client(config.clone())?, since: Some(Instant::now()) };
        Ok(Self::new(config, Arc::new(connection.into()), quota))
    }

    fn new(config: Config, connection: Arc<Mutex<Connection>>, quota: Option<Quota>) -> Self {
        Self { config, connection, quota, limiter: quota.map(RateLimiter::direct), pace: Pace::default() }
    }

    /// The same cluster with limits of its own, for work that must not delay other work.
    pub fn with_own_limit(&self) -> Self {
        Self::new(self.config.clone(), self.connection.clone(), self.quota)
    }

    pub fn url(&self) -> &http::Uri {
        &self.config.cluster_url
    }

    /// Do not keep it: it is replaced after some failures.
    pub fn client(&self) -> Client {
        lock(&self.connection).client.clone()
    }

    /// The objects of a kind, in all namespaces.
    pub fn api<K: Object>(&self) -> Api<K> {
        Api::all(self.client())
    }

    /// Sends a request when the limits allow.
    pub async fn request<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
        if let Some(limiter) = &self.limiter {
            limiter.until_ready().await;
        }
        self.pace.run(self.request_now(DEADLINE, request)).await
    }

    /// Sends a request whatever the limits, for watches and Leases, which must not wait behind other work.
    pub async fn request_now<T>(
        &self,
        deadline: Duration,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        let error = match tokio::time::timeout(deadline, request).await {
            Ok(Ok(reply)) => return Ok(reply),
            Ok(Err(error)) => error.into(),
            Err(_) => ApiError::TimedOut(deadline),
        };
        if matches!(error, ApiError::TimedOut(_)) || error.http_status() == Some(401) {
            self.reconnect();
        }
        Err(error)
    }

    /// Replaces the client in the background. That drops idle connections, which may be dead too, and gets the
    /// credentials that the library never refreshes: certificates, and a plugin's tokens that state no expiry.
    fn reconnect(&self) {
        if lock(&self.connection).since.take_if(|since| since.elapsed() >= RECONNECT_INTERVAL).is_none() {
            return;
        }
        let (config, connection) = (self.config.clone(), self.connection.clone());
        tokio::task::spawn_blocking(move || {
            match config::client(config) {
                Ok(client) => lock(&connection).client = client,
                Err(error) => tracing::warn!("{error}"),
            }
            lock(&connection).since = Some(Instant::now());
        });
    }

    /// The UID of the namespace kube-system, which lives as long as the cluster.
    pub async fn id(&self) -> Result<String, ApiError> {
        let namespace = self.request(self.api::<Namespace>().get("kube-system")).await?;
        Ok(namespace.metadata.uid.unwrap_or_default())
    }

    /// An object that has no namespace, as it is now and from no cache.
    pub async fn get<K: Object>(&self, name: &str) -> Result<Option<K>, ApiError> {
        self.get_from(self.api(), name).await
    }

    /// Likewise, for any object.
    pub async fn get_from<K: Resource + Clone + DeserializeOwned + Debug>(
        &self,
        api: Api<K>,
        name: &str,
    ) -> Result<Option<K>, ApiError> {
        match self.request(api.get(name)).await {
            Err(error) if error.proves_absent(name) => Ok(None),
            object => object.map(Some),
        }
    }

    /// All the objects that pass a field selector, and the list's resource version.
    pub async fn list<K: Object>(&self, fields: Option<&str>) -> Result<(Vec<K>, String), ApiError> {
        self.list_with(&(), fields).await
    }

    pub async fn list_with<K: Listable>(
        &self,
        kind: &K::DynamicType,
        fields: Option<&str>,
    ) -> Result<(Vec<K>, String), ApiError> {
        self.list_decoding(kind, fields, None).await
    }

    /// With `decode`, in protobuf.
    pub(super) async fn list_decoding<K: Listable>(
        &self,
        kind: &K::DynamicType,
        fields: Option<&str>,
        decode: Option<Decode<K>>,
    ) -> Result<(Vec<K>, String), ApiError> {
        let mut params = ListParams::default().limit(PAGE_SIZE);
        params.field_selector = fields.map(str::to_owned);
        let mut objects = Vec::new();
        loop {
            let request = Request::new(K::url_path(kind, None)).list(&params).map_err(kube::Error::BuildRequest)?;
            let page = self.request_now(DEADLINE, protobuf::list(&self.client(), request, decode)).await?;
            objects.extend(page.items);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok((objects, page.metadata.resource_version.unwrap_or_default()));
            }
        }
    }

    /// Sends a merge patch to an object that has no namespace.
    pub async fn patch<K: Object>(&self, name: &str, patch: Value) -> Result<(), ApiError> {
        let request = Request::new(K::url_path(&(), None)).patch(name, &patch_params(), &Patch::Merge(patch));
        let request = request.map_err(kube::Error::BuildRequest)?;
        self.request(async { protobuf::change(&self.client(), request).await }).await
    }

    pub async fn patch_status<K: Object>(&self, name: &str, patch: &Patch<Value>) -> Result<(), ApiError> {
        self.request(self.api::<K>().patch_status(name, &patch_params(), patch)).await.map(drop)
    }
}

fn lock(connection: &Mutex<Connection>) -> MutexGuard<'_, Connection> {
    connection.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(COMPONENT.into()), ..PatchParams::default() }
}
