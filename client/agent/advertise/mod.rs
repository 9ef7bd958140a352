//! `cidrd-agent advertise`: tells the cluster's hosts where the server is and how to know it, in a ConfigMap that their
//! daemons mount. It can also make the server's certificate.
//!
//! Both are made while running, so that the chart renders the same objects every time.

mod certificate;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use cidrd::{Credentials, Endpoint, pem::read_text, program::stop_signal};
use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::ConfigMap};
use kube::{
    Api, Resource,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::sleep;
use tracing::info;

use self::certificate::Issuer;
use crate::kube::{
    backoff::Backoff,
    cluster::{COMPONENT, Cluster},
    flags::KubeFlags,
};

/// A ConfigMap that was deleted, or an authority that has changed, is put right within this.
const INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Args)]
pub struct AdvertiseFlags {
    /// The server, as other hosts reach it
    #[arg(long, value_name = "URL", required_unless_present = "host_ip", conflicts_with = "host_ip")]
    server: Option<Endpoint>,
    /// Or the address of its host
    #[arg(long, value_name = "ADDRESS")]
    host_ip: Option<std::net::IpAddr>,
    /// And its port there
    #[arg(long, default_value_t = 7431, conflicts_with = "server")]
    port: u16,
    /// The namespace of all the objects below
    #[arg(long, value_name = "NAME")]
    namespace: String,
    /// The ConfigMap to write
    #[arg(long, value_name = "NAME")]
    config_map: String,
    /// The StatefulSet that the ConfigMap is deleted with
    #[arg(long, value_name = "NAME")]
    stateful_set: String,
    /// Which replica this is
    #[arg(long, value_name = "NAME")]
    pod_name: String,
    /// Make the server's certificate, with the authority in this Secret; an empty Secret gets a new one
    #[arg(long, value_name = "NAME", requires = "tls_dir")]
    ca_secret: Option<String>,
    /// Where to write that certificate with its key, as tls.pem, and the authority's, as ca.crt
    #[arg(long, value_name = "DIR", requires = "ca_secret")]
    tls_dir: Option<PathBuf>,
    /// How often to make a new one. Each is valid for 90 times as long
    #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = cidrd::program::period, requires = "ca_secret")]
    renew_every: Duration,
    /// Exit once both are written, as an init container must
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    pub kube: KubeFlags,
}

/// `credentials` has the name in the server's certificate, and the authority if that is not made here.
pub async fn run(flags: AdvertiseFlags, credentials: Credentials) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    ensure!(flags.ca_secret.is_none() || credentials.ca_file.is_none(), "give --ca-secret or --ca-file, not both");
    let mut issuer = match flags.ca_secret.clone().zip(flags.tls_dir.clone()) {
        Some((secret, folder)) => {
            let name = credentials.server_name.clone().context("--ca-secret needs --server-name")?;
            Some(Issuer::new(&flags.namespace, secret, folder, name, flags.renew_every))
        }
        None => None,
    };
    let cluster = Cluster::connect(&flags.kube).await?;
    let work = async {
        let (mut backoff, mut is_first) = (Backoff::waiting_for("the hosts' settings to be written"), true);
        loop {
            let round = async {
                let authority = match &mut issuer {
                    Some(issuer) => Some(issuer.keep_current(&cluster).await?),
                    None => credentials.ca_file.as_deref().map(|path| read_text("certificate", path)).transpose()?,
                };
                publish(&flags, &cluster, authority).await
            };
            match round.await {
                Err(error) => backoff.failed(format!("{error:#}")).await,
                Ok(()) if flags.once => return,
                Ok(()) => {
                    backoff.succeeded();
                    if std::mem::take(&mut is_first) {
                        info!(config_map = flags.config_map, "advertising the server");
                    }
                    sleep(INTERVAL.min(flags.renew_every)).await;
                }
            }
        }
    };
    tokio::select! {
        () = work => Ok(()),
        () = stop => Ok(()),
    }
}

/// Each replica applies under its own name, and so keeps the keys of the others.
async fn publish(flags: &AdvertiseFlags, cluster: &Cluster, authority: Option<String>) -> anyhow::Result<()> {
    let sets = Api::<StatefulSet>::namespaced(cluster.client(), &flags.namespace);
    let owner = cluster.request(sets.get_metadata(&flags.stateful_set)).await?.owner_ref(&());
    let own = flags.host_ip.map(|address| format!("https://{}", std::net::SocketAddr::new(address, flags.port)));
    let mut data = json!({"cluster-id": cluster.id().await?, "api-server": cluster.url().to_string()});
    data[format!("server.{}", flags.pod_name)] = own.or(flags.server.as_ref().map(Endpoint::to_string)).into();
    if let Some(authority) = authority {
        data["ca.crt"] = authority.into();
    }
    let metadata = json!({"name": flags.config_map, "ownerReferences": Vec::from_iter(owner)});
    let patch = Patch::Apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}));
    let params = PatchParams::apply(&format!("{COMPONENT}/{}", flags.pod_name)).force();
    let maps = Api::<ConfigMap>::namespaced(cluster.client(), &flags.namespace);
    Ok(cluster.request(maps.patch(&flags.config_map, &params, &patch)).await.map(drop)?)
}
