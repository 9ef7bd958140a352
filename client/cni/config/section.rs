//! The keys of the `ipam` section, and the rules between them.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use cidrd::{Cidr, Credentials, DEFAULT_SPACE, Endpoint, wire::excerpt};
use serde::Deserialize;

use super::{
    dns::Dns,
    node::Node,
    ranges::{RangeKeys, Ranges},
    route::Route,
};
use crate::error::Error;

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct IpamSection {
    #[serde(default, rename = "type")]
    _type: String,
    pub server: Option<Endpoint>,
    /// Empty only with a `block_owner`.
    #[serde(default)]
    pub pool: String,
    #[serde(default = "default_space")]
    pub space: String,
    #[serde(default = "default_data_dir")]
    pub data_dir: PathBuf,
    #[serde(default)]
    pub mode: Mode,
    /// Whose blocks to serve pods from, in place of taking one from the pool.
    pub block_owner: Option<String>,
    /// Whether StatefulSets' pods and VMs keep their addresses.
    #[serde(default)]
    pub stable: bool,
    ca_file: Option<PathBuf>,
    server_name: Option<String>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    token_file: Option<PathBuf>,
    timeout: Option<String>,
    #[serde(default)]
    pub routes: Vec<Route>,
    dns: Option<Dns>,
    resolv_conf: Option<PathBuf>,
    #[serde(default)]
    ranges: Vec<Vec<RangeKeys>>,
    subnet: Option<Cidr>,
    range_start: Option<IpAddr>,
    range_end: Option<IpAddr>,
    gateway: Option<IpAddr>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    ClusterWide,
    NodeBlock,
}

fn default_space() -> String {
    DEFAULT_SPACE.to_owned()
}

pub fn default_data_dir() -> PathBuf {
    "/var/lib/cni/cidrd".into()
}

/// The specification's rule for a network's name and a container's ID.
pub fn is_plain_name(name: &str) -> bool {
    name.len() <= 253
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub fn check_name(key: &str, name: &str) -> Result<(), Error> {
    match name {
        "" => Err(Error::config(key, "is required")),
        _ if is_plain_name(name) => Ok(()),
        _ => Err(Error::config(key, format!("{:?} must be letters, digits, \"-\", \"_\" and \".\"", excerpt(name)))),
    }
}

impl IpamSection {
    /// A network that names the agent's pool, or no pool in node-block mode, means the block that the Node has.
    pub fn use_block_of(&mut self, node: &Node) {
        let means_it = node.pool.as_ref() == Some(&self.pool) || (self.pool.is_empty() && self.mode == Mode::NodeBlock);
        if means_it && self.block_owner.is_none() {
            (self.mode, self.block_owner, self.pool) = (Mode::NodeBlock, Some(node.owner()), String::new());
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.block_owner.is_none() || !self.pool.is_empty() {
            check_name("ipam.pool", &self.pool)?;
        }
        check_name("ipam.space", &self.space)?;
        if !self.data_dir.is_absolute() {
            return Err(Error::config("ipam.dataDir", "must be an absolute path"));
        }
        if self.block_owner.as_ref().is_some_and(|owner| owner.trim().is_empty() || self.mode != Mode::NodeBlock) {
            return Err(Error::config("ipam.blockOwner", "needs an owner, and \"mode\": \"node-block\""));
        }
        if self.stable && self.mode == Mode::NodeBlock {
            return Err(Error::config("ipam.stable", "needs a pool of addresses, since a host's block cannot move"));
        }
        if self.stable && self.server.is_some() {
            return Err(Error::config("ipam.stable", "needs `cidrd-cni daemon`, so leave out ipam.server"));
        }
        if self.server.is_none() && self.credentials() != Credentials::default() {
            return Err(Error::config("ipam.server", "is required with caFile, serverName, certFile or tokenFile"));
        }
        if self.cert_file.is_some() != self.key_file.is_some() {
            return Err(Error::config("ipam.certFile and ipam.keyFile", "give both or neither"));
        }
        if (self.ca_file.is_some() || self.cert_file.is_some())
            && let Some(plain) =
                self.server.iter().flat_map(Endpoint::each).find(|server| !server.to_string().starts_with("https://"))
        {
            return Err(Error::config("ipam.server", format!("caFile and certFile need https://, not {plain}")));
        }
        if self.dns.is_some() && self.resolv_conf.is_some() {
            return Err(Error::config("ipam.dns and ipam.resolvConf", "give only one"));
        }
        Ok(())
    }

    pub fn timeout(&self) -> Result<Duration, Error> {
        let timeout = self.timeout.as_deref().map_or(Ok(DEFAULT_TIMEOUT), cidrd::text::parse_duration).ok();
        timeout
            .filter(|timeout| (Duration::from_millis(100)..=Duration::from_secs(600)).contains(timeout))
            .ok_or_else(|| Error::config("ipam.timeout", "must be from \"100ms\" to \"10m\""))
    }

    /// In host-local's order: the runtime's sets, the one written directly in `ipam`, and then `ranges`.
    pub fn ranges(&self, from_runtime: Vec<Vec<RangeKeys>>) -> Result<Ranges, Error> {
        let numbered = |key: &'static str, sets: Vec<_>| {
            sets.into_iter().enumerate().map(move |(at, set)| (format!("{key}[{at}]"), set))
        };
        let Self { subnet, range_start, range_end, gateway, .. } = *self;
        let direct = RangeKeys { subnet, range_start, range_end, gateway };
        let sets = numbered("runtimeConfig.ipRanges", from_runtime)
            .chain(direct.first_key().map(|(key, _)| (format!("ipam.{key}"), vec![direct])))
            .chain(numbered("ipam.ranges", self.ranges.clone()));
        let mut ranges = Ranges::default();
        for (key, set) in sets {
            if self.mode == Mode::ClusterWide {
                let problem = "needs \"mode\": \"node-block\"; otherwise ranges and gateways are the pool's settings";
                return Err(Error::config(&key, problem));
            }
            ranges.push(key, set)?;
        }
        Ok(ranges)
    }

    pub fn credentials(&self) -> Credentials {
        let mut credentials = Credentials::default();
        (credentials.ca_file, credentials.token_file) = (self.ca_file.clone(), self.token_file.clone());
        (credentials.cert_file, credentials.key_file) = (self.cert_file.clone(), self.key_file.clone());
        credentials.server_name.clone_from(&self.server_name);
        credentials
    }

    pub fn dns(&self) -> Result<Dns, Error> {
        match &self.resolv_conf {
            Some(path) => Dns::from_resolv_conf(path),
            None => Ok(self.dns.clone().unwrap_or_default()),
        }
    }
}
