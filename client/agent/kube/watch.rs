//! Lists the objects of a kind and follows their changes, through any failure.
//!
//! kube's own watcher restarts a silent watch without saying so, and never says that a watch has resumed. Readiness
//! needs to know both.

use std::time::Duration;

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, LocalBoxStream},
};
use kube::{
    ResourceExt,
    api::{Request, WatchEvent, WatchParams},
};
use tokio::time::{Instant, sleep_until};

use super::{
    backoff::Backoff,
    cluster::{ApiError, Cluster, DEADLINE, Listable, Object},
    protobuf::{self, Decode},
    readiness::{Check, Readiness},
};

/// The API server is asked to end each watch after this long. So a connection that is silent for all of `DEADLINE`
/// is dead, even in a cluster where nothing changes.
const WATCH_SECONDS: u32 = DEADLINE.as_secs() as u32 - 5;
/// The least time between two watches, in case something ends each one at once.
const RESTART_INTERVAL: Duration = Duration::from_millis(250);
/// How often to try again an optional API that the cluster does not offer.
const OPTIONAL_API_INTERVAL: Duration = Duration::from_secs(300);
/// Likewise for a definition that may be installed at any moment.
const DEFINITION_INTERVAL: Duration = Duration::from_secs(2);

pub enum Change<K> {
    /// Every object that there is. It comes first, and again whenever changes may have been missed.
    Listed(Vec<K>),
    /// An object was created or changed.
    Applied(K),
    Deleted(K),
    /// What is known may be out of date, until `Reconnected` or `Listed`.
    Disconnected,
    Reconnected,
    /// The API server answered 403 or 404 for an optional API, or 404 for each version of a custom one.
    NotOffered(ApiError),
}

#[derive(Clone, Copy, PartialEq)]
enum Need {
    Required,
    Optional,
    /// Its definition may be missing. A 403 is a failure all the same, since objects may exist.
    IfDefined,
}

pub struct Watch<'a, K: Listable> {
    cluster: &'a Cluster,
    /// The kind in each of its API versions, the best first, and the index of the one in use.
    kinds: (Vec<K::DynamicType>, usize),
    fields: Option<String>,
    decode: Option<Decode<K>>,
    need: Need,
    is_connected: Check,
    backoff: Backoff,
    /// Where to resume, or `None` if a list must come first.
    version: Option<String>,
    events: Option<LocalBoxStream<'static, kube::Result<WatchEvent<K>>>>,
    not_before: Instant,
}

impl<'a, K: Object> Watch<'a, K> {
    /// The program is not ready while this watch is disconnected.
    pub fn new(cluster: &'a Cluster, readiness: &Readiness) -> Self {
        Self { need: Need::Required, ..Self::if_defined(cluster, readiness, vec![()]) }
    }
}

impl<'a, K: Listable> Watch<'a, K> {
    /// Watches the first of these API versions that is served. With none, it reports [`Change::NotOffered`].
    pub(super) fn if_defined(cluster: &'a Cluster, readiness: &Readiness, kinds: Vec<K::DynamicType>) -> Self {
        Self {
            cluster,
            fields: None,
            decode: None,
            need: Need::IfDefined,
            is_connected: readiness.add_check(),
            backoff: Backoff::waiting_for(format!("{}s from the API server at {}", K::kind(&kinds[0]), cluster.url())),
            kinds: (kinds, 0),
            version: None,
            events: None,
            not_before: Instant::now(),
        }
    }

    /// Watches only the object of this name.
    pub fn named(self, name: &str) -> Self {
        Self { fields: Some(format!("metadata.name={name}")), ..self }
    }

    pub fn in_protobuf(self, decode: Decode<K>) -> Self {
        Self { decode: Some(decode), ..self }
    }

    /// Reports a 403 or 404 as [`Change::NotOffered`], and stays ready.
    pub fn optional(self) -> Self {
        Self { need: Need::Optional, ..self }
    }

    /// The stream never ends. Poll it all the time, or a dead connection goes unnoticed.
    pub fn start(self) -> LocalBoxStream<'a, Change<K>> {
        stream::unfold(self, async |mut watch| Some((watch.next().await, watch))).boxed_local()
    }

    /// Likewise, with the index of the API version in use.
    pub(super) fn start_with_version(self) -> LocalBoxStream<'a, (Change<K>, usize)> {
        stream::unfold(self, async |mut watch| Some(((watch.next().await, watch.kinds.1), watch))).boxed_local()
    }

    fn kind(&self) -> &K::DynamicType {
        &self.kinds.0[self.kinds.1]
    }

    async fn next(&mut self) -> Change<K> {
        loop {
            let error = match self.step().await {
                Ok(Some(change)) => return change,
                Ok(None) => continue,
                Err(error) => error,
            };
            self.events = None;
            match error.http_status() {
                Some(403 | 404) if self.need == Need::Optional => return self.give_up(OPTIONAL_API_INTERVAL, error),
                Some(404) if self.need == Need::IfDefined => {
                    // After a version that was in use, the search starts again from the best.
                    self.kinds.1 = if self.version.take().is_some() { 0 } else { self.kinds.1 + 1 };
                    if self.kinds.1 == self.kinds.0.len() {
                        return self.give_up(DEFINITION_INTERVAL, error);
                    }
                }
                _ if matches!(error, ApiError::Unreadable(_)) => {
                    tracing::info!("{error}; reading {}s as JSON from now on", K::kind(self.kind()));
                    self.decode = None;
                }
                _ if self.version.is_some() && calls_for_a_list(&error) => self.version = None,
                _ => {
                    self.not_before = Instant::now() + self.backoff.pause_after(error);
                    if self.is_connected.passes() {
                        self.is_connected.set(false);
                        return Change::Disconnected;
                    }
                }
            }
        }
    }

    fn give_up(&mut self, pause: Duration, error: ApiError) -> Change<K> {
        (self.version, self.kinds.1, self.not_before) = (None, 0, Instant::now() + pause);
        self.is_connected.set(true);
        Change::NotOffered(error)
    }

    /// Lists, starts a watch, or reads one event, whichever is due.
    async fn step(&mut self) -> Result<Option<Change<K>>, ApiError> {
        let Some(events) = &mut self.events else {
            sleep_until(self.not_before).await;
            let change = self.connect().await?;
            self.is_connected.set(true);
            return Ok(change);
        };
        let (version, change) = match self.cluster.request_now(DEADLINE, events.try_next()).await? {
            Some(WatchEvent::Added(object) | WatchEvent::Modified(object)) => {
                (object.resource_version(), Some(Change::Applied(object)))
            }
            Some(WatchEvent::Deleted(object)) => (object.resource_version(), Some(Change::Deleted(object))),
            Some(WatchEvent::Bookmark(bookmark)) => (Some(bookmark.metadata.resource_version), None),
            Some(WatchEvent::Error(status)) => return Err(ApiError::Refused(status)),
            None => {
                self.events = None;
                return Ok(None);
            }
        };
        self.version = version;
        Ok(change)
    }

    async fn connect(&mut self) -> Result<Option<Change<K>>, ApiError> {
        let Some(version) = &self.version else {
            let (objects, version) =
                self.cluster.list_decoding(self.kind(), self.fields.as_deref(), self.decode).await?;
            self.version = Some(version);
            return Ok(Some(Change::Listed(objects)));
        };
        let mut params = WatchParams::default().timeout(WATCH_SECONDS);
        params.field_selector.clone_from(&self.fields);
        self.not_before = Instant::now() + RESTART_INTERVAL;
        let request = Request::new(K::url_path(self.kind(), None)).watch(&params, version);
        let (client, request) = (self.cluster.client(), request.map_err(kube::Error::BuildRequest)?);
        self.events = Some(self.cluster.request_now(DEADLINE, protobuf::watch(&client, request, self.decode)).await?);
        self.backoff.succeeded();
        Ok((!self.is_connected.passes()).then_some(Change::Reconnected))
    }
}

/// Whether the version to resume from is too old, or too new because etcd was restored.
fn calls_for_a_list(error: &ApiError) -> bool {
    let ApiError::Refused(status) = error else { return false };
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    status.code == 410 || causes.any(|cause| cause.reason == "ResourceVersionTooLarge")
}
