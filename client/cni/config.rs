//! The network configuration on stdin.

use std::{cell::OnceCell, collections::HashSet, net::IpAddr, path::PathBuf, time::Duration};

use cidrd::{Cidr, Client, DEFAULT_SPACE, Endpoint};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::Instant;

use crate::error::{Code, Error};

/// In order, as text too.
pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a call waits for a silent server when the host can answer by itself.
const SHORT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Config {
    pub version: String,
    pub network: String,
    pub ipam: IpamSection,
    /// When this call must have answered.
    pub deadline: Instant,
    whole: Value,
    /// Made on first use, as only calls to the server may fail for unusable credentials.
    client: OnceCell<Result<Client, Error>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct IpamSection {
    #[serde(default, rename = "type")]
    _type: String,
    pub server: Endpoint,
    pub pool: String,
    #[serde(default = "default_space")]
    pub space: String,
    #[serde(default = "default_data_dir")]
    pub data_dir: PathBuf,
    #[serde(default)]
    pub mode: Mode,
    /// Whose blocks to serve pods from, in place of taking one from the pool.
    pub block_owner: Option<String>,
    ca_file: Option<PathBuf>,
    server_name: Option<String>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    token_file: Option<PathBuf>,
    timeout: Option<String>,
    #[serde(default)]
    pub routes: Vec<Route>,
    pub dns: Option<Dns>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    ClusterWide,
    NodeBlock,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    dst: Cidr,
    gw: Option<IpAddr>,
    mtu: Option<u32>,
    advmss: Option<u32>,
    priority: Option<u32>,
    table: Option<u32>,
    scope: Option<u8>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Dns {
    nameservers: Option<Vec<IpAddr>>,
    domain: Option<String>,
    search: Option<Vec<String>>,
    options: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct ValidAttachment {
    #[serde(rename = "containerID")]
    container: String,
    ifname: String,
}

fn default_space() -> String {
    DEFAULT_SPACE.to_owned()
}

fn default_data_dir() -> PathBuf {
    "/var/lib/cni/cidrd".into()
}

pub fn parse_json(bytes: &[u8]) -> Result<Value, Error> {
    serde_json::from_slice(bytes)
        .map_err(|error| Error::new(Code::Decoding, format!("the configuration is not UTF-8 JSON: {error}")))
}

/// The specification's rule for a network's name and a container's ID.
pub fn is_plain_name(name: &str) -> bool {
    name.len() <= 253
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// The value under some keys, if it is there. An error names the very key that is wrong.
fn get<T: DeserializeOwned>(whole: &Value, keys: &[&str]) -> Result<Option<T>, Error> {
    serde_path_to_error::deserialize(keys.iter().fold(whole, |value, key| &value[key])).map_err(|error| {
        let path = format!("{}.{}", keys.join("."), error.path());
        Error::config(path.trim_end_matches('.'), error.inner())
    })
}

/// What can be made of a configuration that is refused.
pub fn network_and_data_dir(whole: &Value) -> (String, PathBuf) {
    let data_dir = get::<PathBuf>(whole, &["ipam", "dataDir"]).ok().flatten().filter(|path| path.is_absolute());
    (get(whole, &["name"]).ok().flatten().unwrap_or_default(), data_dir.unwrap_or_else(default_data_dir))
}

impl Config {
    pub fn new(whole: Value) -> Result<Self, Error> {
        let version: String = get(&whole, &["cniVersion"])?.unwrap_or_default();
        if !VERSIONS.contains(&version.as_str()) {
            return Err(Error::new(
                Code::Version,
                format!("cniVersion {version:?} is not one of {}", VERSIONS.join(", ")),
            ));
        }
        let network: String = get(&whole, &["name"])?.unwrap_or_default();
        let ipam: IpamSection = get(&whole, &["ipam"])?.ok_or_else(|| Error::config("ipam", "is required"))?;
        for (key, name) in [("name", &network), ("ipam.pool", &ipam.pool), ("ipam.space", &ipam.space)] {
            if !is_plain_name(name) {
                return Err(Error::config(
                    key,
                    format!("{:?} must be letters, digits, \"-\", \"_\" and \".\"", cidrd::wire::excerpt(name)),
                ));
            }
        }
        if !ipam.data_dir.is_absolute() {
            return Err(Error::config("ipam.dataDir", "must be an absolute path"));
        }
        if ipam.block_owner.as_ref().is_some_and(|owner| owner.trim().is_empty() || ipam.mode != Mode::NodeBlock) {
            return Err(Error::config("ipam.blockOwner", "needs an owner, and \"mode\": \"node-block\""));
        }
        if ipam.cert_file.is_some() != ipam.key_file.is_some() {
            return Err(Error::config("ipam.certFile and ipam.keyFile", "give both or neither"));
        }
        if (ipam.ca_file.is_some() || ipam.cert_file.is_some())
            && let Some(plain) = ipam.server.each().find(|server| !server.to_string().starts_with("https://"))
        {
            return Err(Error::config("ipam.server", format!("caFile and certFile need https://, not {plain}")));
        }
        let timeout = ipam.timeout.as_deref().map_or(Ok(DEFAULT_TIMEOUT), humantime::parse_duration).ok();
        let timeout =
            timeout.filter(|timeout| (Duration::from_millis(100)..=Duration::from_secs(600)).contains(timeout));
        let deadline = Instant::now()
            + timeout.ok_or_else(|| Error::config("ipam.timeout", "must be from \"100ms\" to \"10m\""))?;
        Ok(Self { version, network, ipam, deadline, whole, client: OnceCell::new() })
    }

    pub fn get<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<Option<T>, Error> {
        get(&self.whole, keys)
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// A client that tries until this call's deadline.
    pub fn client(&self) -> Result<Client, Error> {
        Ok(self.client.get_or_init(|| self.new_client()).clone()?.with_deadline(self.time_left()))
    }

    /// A client that tries once, and briefly.
    pub fn impatient_client(&self) -> Result<Client, Error> {
        Ok(self.client()?.without_retries().with_deadline(SHORT_TIMEOUT.min(self.time_left() / 2)))
    }

    fn new_client(&self) -> Result<Client, Error> {
        let (ipam, mut credentials) = (&self.ipam, cidrd::Credentials::default());
        (credentials.ca_file, credentials.token_file) = (ipam.ca_file.clone(), ipam.token_file.clone());
        (credentials.cert_file, credentials.key_file) = (ipam.cert_file.clone(), ipam.key_file.clone());
        credentials.server_name.clone_from(&ipam.server_name);
        Client::with_credentials(ipam.server.clone(), credentials)
            .map_err(|error| Error::config("ipam.caFile, certFile, keyFile or tokenFile", error))
    }

    /// Container IDs and interface names. `None` if the runtime sent no list; `null` is an empty one.
    pub fn valid_attachments(&self) -> Result<Option<HashSet<(String, String)>>, Error> {
        let mut valid: Option<HashSet<_>> = None;
        for key in
            ["cni.dev/valid-attachments", "cni.dev/attachments"].into_iter().filter(|key| self.whole.get(key).is_some())
        {
            let listed: Vec<ValidAttachment> = self.get(&[key])?.unwrap_or_default();
            valid.get_or_insert_default().extend(listed.into_iter().map(|it| (it.container, it.ifname)));
        }
        Ok(valid)
    }
}
