//! Which StatefulSet or VM a pod belongs to. A runtime does not say, so the plugin asks the daemon.

use std::{io, time::Duration};

use cidrd::kubernetes::StableKind;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::{sleep, timeout_at},
};

use crate::{
    attachment::Attachment,
    config::{Config, node::pods_socket},
    error::{Code, Error},
};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub struct Question {
    pub namespace: String,
    pub name: String,
    pub uid: Option<String>,
}

pub type Answer = Result<Option<Workload>, String>;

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

impl Question {
    async fn ask(&self, config: &Config) -> io::Result<Answer> {
        let (mut socket, mut answer) = (UnixStream::connect(pods_socket(&config.ipam.data_dir)).await?, Vec::new());
        socket.write_all(&serde_json::to_vec(self)?).await?;
        socket.shutdown().await?;
        socket.read_to_end(&mut answer).await?;
        Ok(serde_json::from_slice(&answer)?)
    }
}

impl Workload {
    /// `None` for a pod whose addresses are not stable.
    pub async fn of(config: &Config, attachment: &Attachment) -> Result<Option<Self>, Error> {
        // A static pod's UID is a hash with no dash. It has no controller, and may start before the API server does.
        let is_static = attachment.pod_uid.as_ref().is_some_and(|uid| !uid.contains('-'));
        let pod = attachment.pod.as_ref().filter(|_| !is_static);
        let Some((namespace, name)) = pod.and_then(|pod| pod.split_once('/')) else { return Ok(None) };
        let question = Question { namespace: namespace.into(), name: name.into(), uid: attachment.pod_uid.clone() };
        // After a reboot, the daemon starts together with the pods.
        let answer = loop {
            match timeout_at(config.deadline, question.ask(config)).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(answer) => break answer,
                Err(_) if config.time_left() > 2 * RETRY_PAUSE => sleep(RETRY_PAUSE).await,
                Err(error) => break Err(format!("cidrd-cni daemon does not answer: {error}")),
            }
        };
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
