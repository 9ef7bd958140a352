//! Warning events on Nodes.

use std::fmt;

use crate::{
    kube::events::{Recorder, Subject},
    node::Node,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Warning {
    NotAvailable,
    AssignmentFailed,
    AssignedElsewhere,
    OutsidePool,
    Conflict,
    FamilyMissing,
    AddressInBlock,
    AnnotationIgnored,
}

impl Warning {
    fn reason(self) -> &'static str {
        match self {
            Self::NotAvailable => "CIDRNotAvailable",
            Self::AssignmentFailed => "CIDRAssignmentFailed",
            Self::AssignedElsewhere => "CIDRAssignedElsewhere",
            Self::OutsidePool => "CIDROutsidePool",
            Self::Conflict => "CIDRConflict",
            Self::FamilyMissing => "CIDRFamilyMissing",
            Self::AddressInBlock => "CIDRHoldsNodeAddress",
            Self::AnnotationIgnored => "CIDRAnnotationIgnored",
        }
    }
}

#[derive(Default)]
pub struct Events {
    pub recorder: Recorder,
}

impl Events {
    /// Logs a warning and queues its event, unless the same was reported lately.
    pub fn warn(&self, node: &Node, warning: Warning, message: impl fmt::Display) {
        let (name, uid) = (node.name.clone(), node.uid.clone());
        let subject = Subject { api_version: "v1", kind: "Node", namespace: None, name, uid };
        if let Some(message) = self.recorder.warn(subject, warning.reason(), &message.to_string()) {
            tracing::warn!(node = node.name, reason = %warning.reason(), "{message}");
        }
    }
}
