//! One interface of one container on one network.

use std::{net::IpAddr, path::Path};

use cidrd::{Cidr, Family};
use serde::{Deserialize, Serialize};

use crate::{
    config::is_plain_name,
    error::{Code, Error},
    files::{digest, is_gone},
};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Attachment {
    pub network: String,
    pub container: String,
    pub interface: String,
    /// NAMESPACE/NAME.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_uid: Option<String>,
    /// The path of its network namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub netns: Option<String>,
    /// The owner of the stable addresses that it uses, in place of having its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stable_owner: Option<String>,
    /// The addresses that it must get: at most one per family.
    #[serde(skip)]
    pub fixed: Vec<IpAddr>,
}

impl Attachment {
    pub fn new(network: &str, container: &str, interface: &str) -> Result<Self, Error> {
        if !is_plain_name(container) {
            return Err(Error::new(
                Code::Environment,
                "CNI_CONTAINERID must be set, to letters, digits, \"-\", \"_\" and \".\"",
            ));
        }
        if !(1..16).contains(&interface.len())
            || interface.contains(|c: char| c.is_whitespace() || c.is_control() || "/:".contains(c))
        {
            return Err(Error::new(Code::Environment, "CNI_IFNAME must be set, to an interface's name"));
        }
        Ok(Self {
            network: network.into(),
            container: container.into(),
            interface: interface.into(),
            ..Self::default()
        })
    }

    /// Takes the pod's name from the pairs of `CNI_ARGS`.
    pub fn name_pod(&mut self, arguments: &[(String, String)]) {
        let argument = |name| arguments.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
        self.pod = argument("K8S_POD_NAME")
            .map(|name| format!("{}/{name}", argument("K8S_POD_NAMESPACE").unwrap_or_default()));
        self.pod_uid = argument("K8S_POD_UID").filter(|uid| is_plain_name(uid)).map(str::to_owned);
    }

    /// A static pod's UID is a hash with no dash. It has no controller, and may start before the API server does.
    pub fn is_of_static_pod(&self) -> bool {
        self.pod_uid.as_ref().is_some_and(|uid| !uid.contains('-'))
    }

    /// Whether its network namespace is seen to exist. It may be neither that, nor known to be gone.
    pub fn has_netns(&self) -> bool {
        self.netns.as_ref().is_some_and(|path| Path::new(path).exists())
    }

    /// Whether its network namespace is known to be gone, and its interface with it.
    pub fn has_lost_netns(&self) -> bool {
        self.netns.as_ref().is_some_and(|path| is_gone(path.as_ref()))
    }

    /// The fixed addresses, IPv4 first.
    pub fn blocks(&self) -> Vec<Cidr> {
        let mut blocks = Vec::from_iter(self.fixed.iter().map(|&address| Cidr::from(address)));
        blocks.sort();
        blocks
    }

    pub fn add_fixed(&mut self, address: IpAddr) -> Result<(), String> {
        match self.fixed_in(Family::of(address)) {
            None => self.fixed.push(address),
            Some(other) if other != address => {
                return Err(format!("{other} and {address} are of one family, and an interface gets one of each"));
            }
            Some(_) => {}
        }
        Ok(())
    }

    pub fn fixed_in(&self, family: Family) -> Option<IpAddr> {
        self.fixed.iter().copied().find(|&address| Family::of(address) == family)
    }

    /// Names it within a host. No part has a slash.
    pub fn path(&self) -> String {
        format!("{}/{}/{}", self.network, self.container, self.interface)
    }

    pub fn file_name(&self) -> String {
        digest(&self.path())
    }
}
