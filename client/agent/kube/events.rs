//! Warning events on objects. They are written in the background, so that they delay no other work.

use std::{cell::RefCell, collections::HashMap, convert::Infallible, time::Duration};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api,
    api::{ObjectMeta, PostParams},
};
use tokio::{
    sync::{Mutex, mpsc},
    time::Instant,
};

use super::cluster::{COMPONENT, Cluster};

/// The API server keeps an event for an hour, so a lasting problem is reported again before that.
const REPEAT_AFTER: Duration = Duration::from_secs(30 * 60);
const BACKLOG: usize = 16_384;
const MESSAGE_CHARS: usize = 1000;

/// The object that an event is about.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Subject {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub namespace: Option<String>,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Warning {
    subject: Subject,
    reason: &'static str,
    message: String,
}

pub struct Recorder {
    sender: mpsc::Sender<Warning>,
    receiver: Mutex<mpsc::Receiver<Warning>>,
    queued_at: RefCell<HashMap<Warning, Instant>>,
}

impl Default for Recorder {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        Self { sender, receiver: receiver.into(), queued_at: RefCell::default() }
    }
}

impl Recorder {
    /// Queues an event, unless the same one was queued lately. Returns the message if it is new, for the log.
    pub fn warn(&self, subject: Subject, reason: &'static str, message: &str) -> Option<String> {
        let warning = Warning { subject, reason, message: message.chars().take(MESSAGE_CHARS).collect() };
        if self.queued_at.borrow().get(&warning).is_some_and(|at| at.elapsed() < REPEAT_AFTER) {
            return None;
        }
        // An event that does not fit, or cannot be written, counts as new when it is next reported.
        if self.sender.try_send(warning.clone()).is_ok() {
            self.queued_at.borrow_mut().insert(warning.clone(), Instant::now());
        }
        Some(warning.message)
    }

    /// Call this now and then, to bound the memory of what was queued.
    pub fn forget_old(&self) {
        self.queued_at.borrow_mut().retain(|_, at| at.elapsed() < REPEAT_AFTER);
    }

    /// Writes the queued events, for ever.
    pub async fn run(&self, cluster: Cluster) -> Infallible {
        let mut receiver = self.receiver.lock().await;
        while let Some(warning) = receiver.recv().await {
            let Subject { kind, namespace, name, .. } = &warning.subject;
            // The events of an object that has no namespace go in the default one.
            let events = Api::<Event>::namespaced(cluster.client(), namespace.as_deref().unwrap_or("default"));
            if let Err(error) = cluster.request(events.create(&PostParams::default(), &warning.event())).await {
                tracing::warn!("cannot write an event on {kind} {name}: {error}");
                self.queued_at.borrow_mut().remove(&warning);
            }
        }
        std::future::pending().await
    }
}

impl Warning {
    fn event(&self) -> Event {
        let Subject { api_version, kind, namespace, name, uid } = self.subject.clone();
        let now = Some(Time(Timestamp::now()));
        Event {
            metadata: ObjectMeta {
                name: Some(format!("cidrd.{}", uuid::Uuid::new_v4().simple())),
                ..Default::default()
            },
            involved_object: ObjectReference {
                api_version: Some(api_version.into()),
                kind: Some(kind.into()),
                namespace,
                name: Some(name),
                uid: Some(uid),
                ..Default::default()
            },
            type_: Some("Warning".into()),
            reason: Some(self.reason.into()),
            message: Some(self.message.clone()),
            source: Some(EventSource { component: Some(COMPONENT.into()), host: None }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Default::default()
        }
    }
}
