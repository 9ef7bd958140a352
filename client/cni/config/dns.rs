//! The DNS settings of a result.

use std::{fs, net::IpAddr, path::Path};

use serde::{Deserialize, Deserializer, Serialize};

use crate::error::Error;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, default)]
pub struct Dns {
    /// Text, because an address in resolv.conf may have a zone.
    #[serde(deserialize_with = "addresses", skip_serializing_if = "Vec::is_empty")]
    nameservers: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    domain: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    search: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    options: Vec<String>,
}

fn addresses<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    Ok(Vec::<IpAddr>::deserialize(deserializer)?.iter().map(IpAddr::to_string).collect())
}

impl Dns {
    /// By host-local's rules, which differ from the resolver's: `search` lines add up, and no line is an error.
    pub fn from_resolv_conf(path: &Path) -> Result<Self, Error> {
        let bytes = fs::read(path).map_err(|error| Error::config("ipam.resolvConf", Error::io(path)(error)))?;
        let mut dns = Self::default();
        for line in String::from_utf8_lossy(&bytes).lines() {
            let mut words = line.split_whitespace().map(str::to_owned);
            match words.next().as_deref() {
                Some("nameserver") => dns.nameservers.extend(words.next()),
                Some("domain") => dns.domain = words.next().or(dns.domain),
                Some("search") => dns.search.extend(words),
                Some("options") => dns.options.extend(words),
                _ => {}
            }
        }
        Ok(dns)
    }
}
