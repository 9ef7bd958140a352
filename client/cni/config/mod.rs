//! The network configuration on stdin.

mod dns;
pub mod json;
pub mod node;
pub mod ranges;
mod route;
mod section;

use std::{cell::OnceCell, collections::HashSet, path::PathBuf, time::Duration};

use cidrd::{Client, Endpoint, wire::excerpt};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::Instant;

pub use self::{
    dns::Dns,
    section::{DEFAULT_TIMEOUT, Mode, default_data_dir, is_plain_name},
};
use self::{
    node::Node,
    ranges::Ranges,
    section::{IpamSection, check_name},
};
use crate::error::{Code, Error, warn};

/// They sort as text too.
pub const VERSIONS: [&str; 7] = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
/// How long a call waits for a silent server when the host can answer by itself.
const SHORT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Config {
    pub version: String,
    pub network: String,
    pub ipam: IpamSection,
    pub server: Endpoint,
    /// `None` if the configuration names its own server, and so does without the daemon.
    pub node: Option<Node>,
    pub ranges: Ranges,
    /// When this call must have answered.
    pub deadline: Instant,
    /// Why `runtimeConfig.ipRanges` has no effect.
    ignored_ranges: Option<Error>,
    pub whole: Value,
    /// Made on first use, as only calls to the server may fail for unusable credentials.
    client: OnceCell<Result<Client, Error>>,
}

#[derive(Deserialize)]
struct ValidAttachment {
    #[serde(rename = "containerID")]
    container: String,
    ifname: String,
}

/// The version that a configuration asks for. One that names none means the first.
pub fn version_of(whole: &Value) -> &str {
    json::at(whole, &["cniVersion"]).as_str().filter(|version| !version.is_empty()).unwrap_or(VERSIONS[0])
}

/// What can be made of a configuration that is refused.
pub fn network_and_data_dir(whole: &Value) -> (&str, PathBuf) {
    let data_dir = json::at(whole, &["ipam", "dataDir"]).as_str().map(PathBuf::from).filter(|it| it.is_absolute());
    (json::at(whole, &["name"]).as_str().unwrap_or_default(), data_dir.unwrap_or_else(default_data_dir))
}

pub fn lacks_daemon(whole: &Value) -> bool {
    json::at(whole, &["ipam", "server"]).is_null() && !matches!(Node::read(&network_and_data_dir(whole).1), Ok(Some(_)))
}

impl Config {
    pub fn new(whole: Value) -> Result<Self, Error> {
        json::get::<String>(&whole, &["cniVersion"])?;
        let version = version_of(&whole).to_owned();
        if !VERSIONS.contains(&version.as_str()) {
            let message = format!("cniVersion {:?} is not one of {}", excerpt(&version), VERSIONS.join(", "));
            return Err(Error::new(Code::Version, message));
        }
        let network: String = json::get(&whole, &["name"])?.unwrap_or_default();
        check_name("name", &network)?;
        let mut ipam: IpamSection =
            json::get(&whole, &["ipam"])?.ok_or_else(|| Error::config("ipam", "is required"))?;
        let (server, node) = match ipam.server.clone() {
            Some(server) => (server, None),
            None => {
                let problem = "is required, unless `cidrd-cni daemon` runs on this host, as with the chart's cni.auto";
                let node = Node::read(&ipam.data_dir)?.ok_or_else(|| Error::config("ipam.server", problem))?;
                if json::at(&whole, &["ipam", "mode"]) != "cluster-wide" {
                    ipam.use_block_of(&node);
                }
                (node::server(&ipam.data_dir)?, Some(node))
            }
        };
        ipam.check()?;
        // Version 0.1.0 had no range keys and ignored the runtime's. A network that it served must go on working.
        let own = ipam.ranges(Vec::new())?;
        let from_runtime = json::get(&whole, &["runtimeConfig", "ipRanges"]);
        let (mut ranges, ignored_ranges) = match from_runtime.and_then(|sets| ipam.ranges(sets.unwrap_or_default())) {
            Err(problem) if own.is_empty() => (Ranges::default(), Some(problem)),
            all => (all?, None),
        };
        ranges.are_optional = own.is_empty();
        let deadline = Instant::now() + ipam.timeout()?;
        Ok(Self {
            version,
            network,
            ipam,
            server,
            node,
            ranges,
            deadline,
            ignored_ranges,
            whole,
            client: OnceCell::new(),
        })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<Option<T>, Error> {
        json::get(&self.whole, path)
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// A client that tries until this call's deadline.
    pub fn client(&self) -> Result<Client, Error> {
        let client = self.client.get_or_init(|| {
            Client::with_credentials(self.server.clone(), self.ipam.credentials())
                .map_err(|error| Error::config("ipam.caFile, certFile, keyFile or tokenFile", error))
        });
        Ok(client.clone()?.with_deadline(self.time_left()))
    }

    /// A client that tries once, and briefly.
    pub fn impatient_client(&self) -> Result<Client, Error> {
        Ok(self.client()?.without_retries().with_deadline(SHORT_TIMEOUT.min(self.time_left() / 2)))
    }

    pub fn warn_of_unused_keys(&self) {
        self.ignored_ranges.iter().for_each(ranges::warn_of_ignored);
        if let Some(warning) = self.ipam.credentials().warning(&self.server) {
            warn(format_args!("ipam.serverName: {warning}"));
        }
    }

    /// Whether the main plugin puts the gateway's address on the host, and so must have one.
    pub fn host_is_gateway(&self) -> bool {
        json::at(&self.whole, &["type"]) == "ptp"
            || ["isGateway", "isDefaultGateway"].iter().any(|key| json::at(&self.whole, &[key]) == true)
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
