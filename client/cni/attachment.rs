//! One interface of one container on one network, and what the runtime says of it.

use std::{env, net::IpAddr};

use cidrd::{Cidr, Family, parse_address};
use serde::{Deserialize, Serialize};

use crate::{
    config::{Config, is_plain_name},
    error::{Code, Error},
    files::digest,
};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Attachment {
    pub network: String,
    pub container: String,
    pub interface: String,
    /// NAMESPACE/NAME.
    #[serde(skip)]
    pub pod: Option<String>,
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

    pub fn from_environment(network: &str) -> Result<Self, Error> {
        Self::new(network, &variable("CNI_CONTAINERID"), &variable("CNI_IFNAME"))
    }

    /// With its pod and its fixed addresses. DEL reads neither, so that no mistake in them can block it.
    pub fn to_add(config: &Config) -> Result<Self, Error> {
        let mut attachment = Self::from_environment(&config.network)?;
        let arguments = variable("CNI_ARGS");
        let arguments: Vec<_> = arguments.split(';').filter_map(|pair| pair.split_once('=')).collect();
        attachment.name_pod(&arguments);
        let in_args: Vec<String> = config.get(&["args", "cni", "ips"])?.unwrap_or_default();
        let in_runtime_config: Vec<String> = config.get(&["runtimeConfig", "ips"])?.unwrap_or_default();
        in_runtime_config
            .iter()
            .try_for_each(|text| attachment.fix(text))
            .map_err(|why| Error::config("runtimeConfig.ips", why))?;
        in_args.iter().try_for_each(|text| attachment.fix(text)).map_err(|why| Error::config("args.cni.ips", why))?;
        let in_variable = arguments
            .iter()
            .filter(|(key, _)| *key == "IP" && in_args.is_empty())
            .flat_map(|(_, list)| list.split(','));
        let fixed = in_variable.filter(|text| !text.is_empty()).try_for_each(|text| attachment.fix(text));
        fixed.map_err(|why| Error::new(Code::Environment, format!("IP in CNI_ARGS: {why}")))?;
        Ok(attachment)
    }

    pub fn name_pod(&mut self, arguments: &[(&str, &str)]) {
        let argument = |name| arguments.iter().find(|(key, _)| *key == name).map(|(_, value)| *value);
        self.pod = argument("K8S_POD_NAME")
            .map(|name| format!("{}/{name}", argument("K8S_POD_NAMESPACE").unwrap_or_default()));
    }

    pub fn fix(&mut self, text: &str) -> Result<(), String> {
        let address = interface_address(text).map_err(|error| error.to_string())?;
        match self.fixed_in(Family::of(address)) {
            None => self.fixed.push(address),
            Some(other) if other != address => {
                return Err(format!("{other} and {address} are of one family; give one of each at most"));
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

/// An address, with or without its subnet's length.
pub fn interface_address(text: &str) -> Result<IpAddr, cidrd::AddressError> {
    if text.contains('/') { Cidr::parse_interface(text).map(|(address, _)| address) } else { parse_address(text) }
}

fn variable(name: &str) -> String {
    env::var_os(name).unwrap_or_default().to_string_lossy().into_owned()
}
