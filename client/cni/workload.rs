//! Which StatefulSet or VM a pod belongs to. A runtime does not say, so the plugin asks the daemon.

use cidrd::kubernetes::StableKind;
use serde::{Deserialize, Serialize};

use crate::{
    api_server::Question,
    attachment::Attachment,
    config::Config,
    error::{Code, Error},
};

#[derive(Serialize, Deserialize)]
pub struct Workload {
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    pub controller: Controller,
}

#[derive(Serialize, Deserialize)]
pub enum Controller {
    StatefulSet(String),
    /// The pod that a VM migrates to runs beside the one that it leaves.
    Vm {
        name: String,
        is_migration_target: bool,
    },
}

impl Workload {
    /// `None` for a pod whose addresses are not stable.
    pub async fn of(config: &Config, attachment: &Attachment) -> Result<Option<Self>, Error> {
        let pod = attachment.pod.as_ref().filter(|_| !attachment.is_of_static_pod());
        let Some((namespace, name)) = pod.and_then(|pod| pod.split_once('/')) else { return Ok(None) };
        let uid = attachment.pod_uid.clone();
        let answer = Question::Pod { namespace: namespace.into(), name: name.into(), uid }.ask(config).await;
        answer.map_err(|why| Error::new(Code::TryAgainLater, format!("cannot tell whose pod {name} is: {why}")))
    }

    /// What its addresses stay with.
    pub fn identity(&self) -> (StableKind, &str) {
        match &self.controller {
            Controller::StatefulSet(_) => (StableKind::Pod, &self.pod),
            Controller::Vm { name, .. } => (StableKind::Vm, name),
        }
    }

    pub fn controller_name(&self) -> &str {
        let (Controller::StatefulSet(name) | Controller::Vm { name, .. }) = &self.controller;
        name
    }

    pub fn is_migration_target(&self) -> bool {
        matches!(self.controller, Controller::Vm { is_migration_target: true, .. })
    }
}
