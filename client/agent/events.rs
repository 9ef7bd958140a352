//! Warning events on Nodes. They are written in the background, so that they hold no grant up.

use std::{cell::RefCell, collections::HashMap, convert::Infallible, fmt, time::Duration};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api,
    api::{ObjectMeta, PostParams},
};
use tokio::{sync::mpsc, time::Instant};

use crate::{
    cluster::{COMPONENT, Cluster},
    node::Node,
};

/// The API server keeps an event for an hour, so a lasting problem is reported again before that.
const REPEAT_AFTER: Duration = Duration::from_secs(30 * 60);
const BACKLOG: usize = 16_384;
const MESSAGE_CHARS: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Warning {
    NotAvailable,
    AssignmentFailed,
    AssignedElsewhere,
    OutsidePool,
    Conflict,
    FamilyMissing,
    AddressInBlock,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotAvailable => "CIDRNotAvailable",
            Self::AssignmentFailed => "CIDRAssignmentFailed",
            Self::AssignedElsewhere => "CIDRAssignedElsewhere",
            Self::OutsidePool => "CIDROutsidePool",
            Self::Conflict => "CIDRConflict",
            Self::FamilyMissing => "CIDRFamilyMissing",
            Self::AddressInBlock => "CIDRHoldsNodeAddress",
        })
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Report {
    name: String,
    uid: String,
    warning: Warning,
    message: String,
}

pub struct Events {
    outbox: mpsc::Sender<Report>,
    pending: tokio::sync::Mutex<mpsc::Receiver<Report>>,
    reported: RefCell<HashMap<Report, Instant>>,
}

impl Default for Events {
    fn default() -> Self {
        let (outbox, pending) = mpsc::channel(BACKLOG);
        Self { outbox, pending: pending.into(), reported: RefCell::default() }
    }
}

impl Events {
    /// Logs a warning and queues its event, unless the same was reported lately.
    pub fn warn(&self, node: &Node, warning: Warning, message: impl fmt::Display) {
        let message = message.to_string().chars().take(MESSAGE_CHARS).collect();
        let report = Report { name: node.name.clone(), uid: node.uid.clone(), warning, message };
        if self.reported.borrow().get(&report).is_some_and(|at| at.elapsed() < REPEAT_AFTER) {
            return;
        }
        tracing::warn!(node = report.name, reason = %warning, "{}", report.message);
        // One that does not fit, or cannot be written, is reported again when the Node is next looked at.
        if self.outbox.try_send(report.clone()).is_ok() {
            self.reported.borrow_mut().insert(report, Instant::now());
        }
    }

    pub fn forget_old(&self) {
        self.reported.borrow_mut().retain(|_, at| at.elapsed() < REPEAT_AFTER);
    }

    pub async fn write_all(&self, cluster: Cluster) -> Infallible {
        // Events of objects that have no namespace go in the default one.
        let events = Api::<Event>::namespaced(cluster.client.clone(), "default");
        let mut pending = self.pending.lock().await;
        while let Some(report) = pending.recv().await {
            if let Err(error) = cluster.request(events.create(&PostParams::default(), &report.event())).await {
                tracing::warn!(node = report.name, "cannot write an event: {error}");
                self.reported.borrow_mut().remove(&report);
            }
        }
        std::future::pending().await
    }
}

impl Report {
    fn event(&self) -> Event {
        let now = Some(Time(Timestamp::now()));
        Event {
            metadata: ObjectMeta {
                name: Some(format!("cidrd.{}", uuid::Uuid::new_v4().simple())),
                ..Default::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Node".into()),
                name: Some(self.name.clone()),
                uid: Some(self.uid.clone()),
                ..Default::default()
            },
            type_: Some("Warning".into()),
            reason: Some(self.warning.to_string()),
            message: Some(self.message.clone()),
            source: Some(EventSource { component: Some(COMPONENT.into()), host: None }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Default::default()
        }
    }
}
