//! Where an issuer's keys are read from.

use std::{
    env, fmt,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use cidrd::pem::{read_certificates, read_text};
use reqwest::{Certificate, Client, Response, Url};
use serde::Deserialize;

use super::key_set::KeySet;

const TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_BYTES: usize = 1 << 20;
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    File(PathBuf),
    Url(Url, HttpCredentials),
    /// The issuer whose OpenID configuration says where the keys are.
    Discovery(String, HttpCredentials),
    /// The API server of the pod that cidrd runs in.
    OwnCluster,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct HttpCredentials {
    pub ca_file: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
}

/// Keys that came in the clear could be anyone's.
pub fn https_url(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "https").context("it must be an https:// URL")?;
    ensure!(url.username().is_empty() && url.password().is_none(), "it may have no user or password; use token_file");
    Ok(url)
}

pub fn read_file(path: &Path) -> anyhow::Result<KeySet> {
    KeySet::parse(&read_text("keys", path)?).with_context(|| format!("cannot use the keys file {}", path.display()))
}

impl Source {
    /// Finds the faults that waiting would not cure.
    pub fn check(&self) -> anyhow::Result<()> {
        let credentials = match self {
            Self::File(path) => {
                let unusable = || format!("cannot use the keys file {}", path.display());
                return read_file(path)?.check_has_keys().with_context(unusable);
            }
            Self::Url(_, credentials) | Self::Discovery(_, credentials) => credentials.clone(),
            Self::OwnCluster => own_cluster()?.1,
        };
        credentials.ca_file.as_deref().map(read_certificates).transpose()?;
        credentials.token().map(drop)
    }

    pub async fn fetch(&self) -> anyhow::Result<KeySet> {
        let text = match self {
            Self::File(path) => return read_file(path),
            Self::Url(url, credentials) => credentials.get(url, is_loopback(url)).await?,
            Self::Discovery(issuer, credentials) => discover(issuer, credentials).await?,
            Self::OwnCluster => {
                let (url, credentials) = own_cluster()?;
                credentials.get(&url, true).await?
            }
        };
        KeySet::parse(&text)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Url(url, _) => url.fmt(f),
            Self::Discovery(issuer, _) => issuer.fmt(f),
            Self::OwnCluster => f.write_str("this cluster's API server"),
        }
    }
}

fn own_cluster() -> anyhow::Result<(Url, HttpCredentials)> {
    let variable =
        |name| env::var(name).ok().with_context(|| format!("own_cluster is for a pod, and {name} is not set"));
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let url = Url::parse(&format!("https://{host}:{port}/openid/v1/jwks")).context("KUBERNETES_SERVICE_HOST")?;
    let file = |name| Some(Path::new(SERVICE_ACCOUNT).join(name));
    Ok((url, HttpCredentials { ca_file: file("ca.crt"), token_file: file("token") }))
}

/// What an OpenID provider says of itself.
#[derive(Deserialize)]
pub struct Configuration {
    issuer: String,
    jwks_uri: String,
    pub authorization_endpoint: Option<String>,
    pub token_endpoint: Option<String>,
}

pub async fn configuration(issuer: &str, credentials: &HttpCredentials) -> anyhow::Result<Configuration> {
    let url = https_url(&format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/')))?;
    let text = credentials.get(&url, is_loopback(&url)).await?;
    let found: Configuration =
        serde_json::from_str(&text).with_context(|| format!("{url} is no OpenID configuration"))?;
    ensure!(found.issuer == issuer, "the provider calls itself {:?}; write exactly that as its url", found.issuer);
    Ok(found)
}

async fn discover(issuer: &str, credentials: &HttpCredentials) -> anyhow::Result<String> {
    let (url, found) = (https_url(issuer)?, configuration(issuer, credentials).await?);
    let keys = https_url(&found.jwks_uri).context("cannot use its jwks_uri")?;
    // The token is for the issuer alone.
    let token_file = credentials.token_file.clone().filter(|_| keys.origin() == url.origin());
    HttpCredentials { token_file, ..credentials.clone() }.get(&keys, is_loopback(&keys)).await
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host.trim_matches(['[', ']']).parse::<IpAddr>().map_or(host == "localhost", |address| address.is_loopback())
}

impl HttpCredentials {
    fn token(&self) -> anyhow::Result<Option<String>> {
        Ok(self.token_file.as_deref().map(|path| read_text("token", path)).transpose()?)
    }

    /// Reads its files anew, since they rotate. `is_direct` skips `HTTPS_PROXY`.
    async fn get(&self, url: &Url, is_direct: bool) -> anyhow::Result<String> {
        let mut request = self.client(is_direct)?.get(url.clone());
        if let Some(token) = self.token()? {
            request = request.bearer_auth(token);
        }
        read_body(request.send().await?.error_for_status()?).await
    }

    pub fn client(&self, is_direct: bool) -> anyhow::Result<Client> {
        let mut client = Client::builder().https_only(true).timeout(TIMEOUT);
        if is_direct {
            client = client.no_proxy();
        }
        if let Some(path) = &self.ca_file {
            let roots: Result<Vec<_>, _> =
                read_certificates(path)?.iter().map(|it| Certificate::from_der(it)).collect();
            client = client.tls_certs_only(roots?);
        }
        Ok(client.build()?)
    }
}

pub async fn read_body(mut reply: Response) -> anyhow::Result<String> {
    let mut body = Vec::new();
    while let Some(chunk) = reply.chunk().await? {
        body.extend(chunk);
        ensure!(body.len() <= REPLY_BYTES, "the reply of {} has more than {REPLY_BYTES} bytes", reply.url());
    }
    Ok(String::from_utf8_lossy(&body).into_owned())
}
