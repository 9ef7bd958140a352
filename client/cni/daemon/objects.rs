//! Reads pods and the host's Node from the API server, for the plugin.

use std::{
    collections::BTreeMap,
    net::Ipv6Addr,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::ensure;
use cidrd::pem::{read_certificates, read_text};
use futures::{FutureExt, future::select_ok};
use reqwest::{Certificate, Client, Response, header::ACCEPT};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::sleep,
};

use super::{Flags, cluster_dir::ClusterDir};
use crate::{
    address::subnet_of,
    api_server::{Answer, Question},
    config::is_plain_name,
    decide::LiveNode,
    workload::{Controller, Workload},
};

const TIMEOUT: Duration = Duration::from_secs(8);
/// How long the advertised API server has to answer alone.
const HEAD_START: Duration = Duration::from_secs(1);
const QUESTION_BYTES: u64 = 4096;
const ONLY_METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const MIGRATION_LABEL: &str = "kubevirt.io/migrationJobUID";

pub struct Objects {
    node: String,
    cluster_dir: PathBuf,
    account_dir: PathBuf,
    /// The URL of the `kubernetes` Service.
    service: Option<String>,
    /// Made anew after a failure, in case the API server's authority has changed.
    client: Mutex<Option<Client>>,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    #[serde(default)]
    spec: NodeSpec,
}

#[derive(Default, Deserialize)]
struct NodeSpec {
    #[serde(default, rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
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

impl Objects {
    pub fn new(flags: &Flags) -> Self {
        let (cluster_dir, account_dir) = (flags.cluster_dir.clone(), flags.service_account_dir.clone());
        let service = flags.api_service_host.as_ref().map(|host| match host.parse::<Ipv6Addr>() {
            Ok(address) => format!("https://[{address}]:{}", flags.api_service_port),
            Err(_) => format!("https://{host}:{}", flags.api_service_port),
        });
        Self { node: flags.node_name.clone(), cluster_dir, account_dir, service, client: Mutex::default() }
    }

    /// One question and one answer. A plugin that has given up needs none.
    pub async fn serve(self: Arc<Self>, mut socket: UnixStream) {
        let mut question = Vec::new();
        (&mut socket).take(QUESTION_BYTES).read_to_end(&mut question).await.ok();
        let answer = match serde_json::from_slice(&question) {
            Ok(Question::Pod { namespace, name, uid }) => encode(self.workload(namespace, name, uid).await),
            Ok(Question::Node) => encode(self.node().await),
            Err(error) => encode::<()>(Err(error.into())),
        };
        socket.write_all(&answer).await.ok();
    }

    async fn workload(&self, namespace: String, name: String, uid: Option<String>) -> anyhow::Result<Option<Workload>> {
        ensure!(is_plain_name(&namespace) && is_plain_name(&name), "that is no pod's name");
        let Object { metadata, .. } = self.read(&format!("namespaces/{namespace}/pods/{name}"), ONLY_METADATA).await?;
        ensure!(uid.is_none_or(|uid| uid == metadata.uid), "a later pod has taken its name");
        Ok(metadata.controller().map(|controller| Workload { namespace, pod: name, pod_uid: metadata.uid, controller }))
    }

    /// `None` if the daemon is given no API server.
    async fn node(&self) -> anyhow::Result<Option<LiveNode>> {
        if !ClusterDir::has_api_server(&self.cluster_dir) {
            return Ok(None);
        }
        let Object { metadata, spec } = self.read(&format!("nodes/{}", self.node), "application/json").await?;
        // Kubernetes has accepted ranges with host bits.
        let pod_cidrs = spec.pod_cidrs.iter().filter_map(|text| subnet_of(text)).collect();
        Ok(Some(LiveNode { uid: metadata.uid, pod_cidrs }))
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

    /// The advertised API server may be one of several, and down. The Service reaches them all, but needs a proxy.
    async fn read(&self, path: &str, accept: &str) -> anyhow::Result<Object> {
        let advertised = ClusterDir::api_server(&self.cluster_dir)?;
        let first = self.get(&advertised, path, accept);
        let reply = match &self.service {
            None => first.await?,
            Some(service) => {
                let second = sleep(HEAD_START).then(|()| self.get(service, path, accept));
                select_ok([first.boxed(), second.boxed()]).await?.0
            }
        };
        Ok(serde_json::from_slice(&reply.error_for_status()?.bytes().await?)?)
    }

    /// It fails only where another API server could do better.
    async fn get(&self, server: &str, path: &str, accept: &str) -> anyhow::Result<Response> {
        let url = format!("{}/api/v1/{path}", server.trim_end_matches('/'));
        let request = self.connect()?.get(url).bearer_auth(read_text("token", &self.account_dir.join("token"))?);
        let reply = request.header(ACCEPT, accept).send().await.inspect_err(|_| *self.client() = None)?;
        Ok(if reply.status().is_server_error() { reply.error_for_status()? } else { reply })
    }
}

fn encode<T: Serialize>(outcome: anyhow::Result<Option<T>>) -> Vec<u8> {
    let answer: Answer<T> = outcome.map_err(|error| format!("{error:#}"));
    serde_json::to_vec(&answer).unwrap_or_default()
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
