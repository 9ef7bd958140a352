//! The server's certificate, from an authority that is made once and kept in a Secret.

use std::{
    fs,
    path::PathBuf,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Context;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Api, api::PostParams};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, date_time_ymd,
};
use tracing::info;

use crate::kube::cluster::Cluster;

/// How many renewals may fail before a certificate expires.
const LIFETIME_IN_RENEWALS: u32 = 90;

pub struct Issuer {
    namespace: String,
    secret: String,
    folder: PathBuf,
    server_name: String,
    renew_every: Duration,
    /// When the last certificate was made, and by which authority.
    last: Option<(Instant, String)>,
}

/// It never expires. Hosts would have to trust two for a while to get past that, and nothing else trusts it.
fn authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "cidrd's authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl Issuer {
    pub fn new(namespace: &str, secret: String, folder: PathBuf, server_name: String, renew_every: Duration) -> Self {
        Self { namespace: namespace.into(), secret, folder, server_name, renew_every, last: None }
    }

    /// Renews the certificate if that is due, and returns the authority's.
    pub async fn keep_current(&mut self, cluster: &Cluster) -> anyhow::Result<String> {
        let (authority, key) =
            self.authority(cluster).await.with_context(|| format!("cannot use the Secret {}", self.secret))?;
        if self.last.as_ref().is_none_or(|(made, by)| made.elapsed() >= self.renew_every || *by != authority) {
            self.write("ca.crt", &authority)?;
            // In one file, the server never reads a key with the certificate of another.
            self.write("tls.pem", &self.issue(key)?)?;
            self.last = Some((Instant::now(), authority.clone()));
            info!(name = self.server_name, "made the server's certificate");
        }
        Ok(authority)
    }

    /// The write carries the version that was read, so of two replicas only one makes it.
    async fn authority(&self, cluster: &Cluster) -> anyhow::Result<(String, KeyPair)> {
        let secrets = Api::<Secret>::namespaced(cluster.client(), &self.namespace);
        let mut secret = cluster.request(secrets.get(&self.secret)).await?;
        if secret.data.get_or_insert_default().is_empty() {
            let key = KeyPair::generate()?;
            let files = [("ca.crt", authority_params().self_signed(&key)?.pem()), ("ca.key", key.serialize_pem())];
            secret.data = Some(files.map(|(name, text)| (name.into(), ByteString(text.into()))).into());
            secret = cluster.request(secrets.replace(&self.secret, &PostParams::default(), &secret)).await?;
        }
        let mut data = secret.data.unwrap_or_default();
        let mut text =
            |name| anyhow::Ok(String::from_utf8(data.remove(name).with_context(|| format!("it has no {name}"))?.0)?);
        Ok((text("ca.crt")?, KeyPair::from_pem(&text("ca.key")?)?))
    }

    /// It is valid from long ago, since a host's clock may be behind.
    fn issue(&self, authority_key: KeyPair) -> anyhow::Result<String> {
        let (mut params, key) = (CertificateParams::new([self.server_name.clone()])?, KeyPair::generate()?);
        params.distinguished_name.push(DnType::CommonName, &self.server_name);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.not_after =
            date_time_ymd(1970, 1, 1) + SystemTime::UNIX_EPOCH.elapsed()? + self.renew_every * LIFETIME_IN_RENEWALS;
        let certificate = params.signed_by(&key, &rcgen::Issuer::new(authority_params(), authority_key))?;
        Ok(certificate.pem() + &key.serialize_pem())
    }

    fn write(&self, name: &str, text: &str) -> anyhow::Result<()> {
        let (draft, path) = (self.folder.join("draft"), self.folder.join(name));
        let written = fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path));
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}
