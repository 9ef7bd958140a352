//! A route of a result.

use std::net::IpAddr;

use cidrd::{Cidr, Family};
use serde::{Deserialize, Serialize, Serializer};

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub dst: Destination,
    pub gw: Option<IpAddr>,
    mtu: Option<u32>,
    advmss: Option<u32>,
    priority: Option<u32>,
    table: Option<u32>,
    scope: Option<u8>,
}

/// It may have host bits, which host-local passes on too.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Destination(IpAddr, Cidr);

impl Route {
    pub fn family(&self) -> Family {
        self.dst.1.family()
    }

    /// Whether it has more than a destination and a gateway.
    pub fn has_attributes(&self) -> bool {
        self.mtu.or(self.advmss).or(self.priority).or(self.table).is_some() || self.scope.is_some()
    }
}

impl TryFrom<String> for Destination {
    type Error = cidrd::AddressError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Cidr::parse_interface(&text).map(|(address, block)| Self(address, block))
    }
}

impl Serialize for Destination {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}/{}", self.0, self.1.prefix_length()))
    }
}
