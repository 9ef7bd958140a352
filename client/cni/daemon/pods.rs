//! Reads a pod's metadata from the API server, to tell the plugin which workload it belongs to.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::ensure;
use cidrd::pem::{read_certificates, read_text};
use reqwest::{Certificate, Client, header::ACCEPT};
use serde::Deserialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use super::{Flags, cluster_dir::ClusterDir};
use crate::{
    config::is_plain_name,
    workload::{Answer, Controller, Question, Workload},
};

const TIMEOUT: Duration = Duration::from_secs(8);
const QUESTION_BYTES: u64 = 4096;
const ONLY_METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const MIGRATION_LABEL: &str = "kubevirt.io/migrationJobUID";

pub struct Pods {
    cluster_dir: PathBuf,
    account_dir: PathBuf,
    /// Made anew after a failure, in case the API server's authority has changed.
    client: Mutex<Option<Client>>,
}

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    uid: String,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    owner_references: Vec<OwnerReference>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OwnerReference {
    api_version: String,
    kind: String,
    name: String,
}

impl Pods {
    pub fn new(flags: &Flags) -> Self {
        let (cluster_dir, account_dir) = (flags.cluster_dir.clone(), flags.service_account_dir.clone());
        Self { cluster_dir, account_dir, client: Mutex::default() }
    }

    /// One question and one answer. A plugin that has given up needs none.
    pub async fn serve(self: Arc<Self>, mut socket: UnixStream) {
        let mut question = Vec::new();
        (&mut socket).take(QUESTION_BYTES).read_to_end(&mut question).await.ok();
        let answer: Answer = self.answer(&question).await.map_err(|error| format!("{error:#}"));
        socket.write_all(&serde_json::to_vec(&answer).unwrap_or_default()).await.ok();
    }

    async fn answer(&self, question: &[u8]) -> anyhow::Result<Option<Workload>> {
        let Question { namespace, name, uid } = serde_json::from_slice(question)?;
        ensure!(is_plain_name(&namespace) && is_plain_name(&name), "that is no pod's name");
        let metadata = self.read(&namespace, &name).await.inspect_err(|_| *self.client() = None)?;
        ensure!(uid.is_none_or(|uid| uid == metadata.uid), "a later pod has taken its name");
        Ok(metadata.controller().map(|controller| Workload { namespace, pod: name, pod_uid: metadata.uid, controller }))
    }

    fn client(&self) -> std::sync::MutexGuard<'_, Option<Client>> {
        self.client.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn connect(&self) -> anyhow::Result<Client> {
        if let Some(client) = self.client().clone() {
            return Ok(client);
        }
        let roots = read_certificates(&self.account_dir.join("ca.crt"))?;
        let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root)).collect::<Result<_, _>>()?;
        let client = Client::builder().https_only(true).no_proxy().timeout(TIMEOUT).tls_certs_only(roots).build()?;
        Ok(self.client().insert(client).clone())
    }

    async fn read(&self, namespace: &str, name: &str) -> anyhow::Result<Metadata> {
        let server = ClusterDir::api_server(&self.cluster_dir)?;
        let url = format!("{}/api/v1/namespaces/{namespace}/pods/{name}", server.trim_end_matches('/'));
        let request = self.connect()?.get(url).bearer_auth(read_text("token", &self.account_dir.join("token"))?);
        let reply = request.header(ACCEPT, ONLY_METADATA).send().await?.error_for_status()?;
        Ok(serde_json::from_slice::<Pod>(&reply.bytes().await?)?.metadata)
    }
}

impl Metadata {
    fn controller(&self) -> Option<Controller> {
        self.owner_references.iter().filter(|owner| is_plain_name(&owner.name)).find_map(|owner| {
            match (owner.api_version.split_once('/')?.0, &*owner.kind) {
                ("apps", "StatefulSet") => Some(Controller::StatefulSet(owner.name.clone())),
                ("kubevirt.io", "VirtualMachineInstance") => {
                    let is_migration_target = self.labels.contains_key(MIGRATION_LABEL);
                    Some(Controller::Vm { name: owner.name.clone(), is_migration_target })
                }
                _ => None,
            }
        })
    }
}
