//! The result of an ADD, in the shape of each version.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    attachment::interface_address,
    config::Config,
    error::{Code, Error},
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    pub address: IpAddr,
    pub subnet_length: u8,
    pub gateway: Option<IpAddr>,
}

#[derive(Deserialize)]
pub struct ResultAddress {
    pub address: String,
    interface: Option<i64>,
}

pub fn of(config: &Config, addresses: &[Address]) -> Value {
    let version = config.version.as_str();
    let ips = addresses.iter().map(|Address { address, subnet_length, gateway }| {
        let family = (version < "1.0.0").then_some(if address.is_ipv4() { "4" } else { "6" });
        without_nulls(json!({"version": family, "address": format!("{address}/{subnet_length}"), "gateway": gateway}))
    });
    let routes = config.ipam.routes.iter().map(|route| {
        let route = json!(route);
        without_nulls(if version < "1.1.0" { json!({"dst": route["dst"], "gw": route["gw"]}) } else { route })
    });
    let dns = config.ipam.dns.as_ref().map_or(json!({}), |dns| without_nulls(json!(dns)));
    json!({"ips": Vec::from_iter(ips), "routes": Vec::from_iter(routes), "dns": dns})
}

fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}

/// The previous result must have exactly our addresses on their interface. Other plugins may have added others.
pub fn check(config: &Config, held: &[IpAddr]) -> Result<(), Error> {
    if held.is_empty() {
        return Err(Error::new(Code::NotHeld, "the attachment holds no address"));
    }
    let previous: Option<Vec<ResultAddress>> = config.get(&["prevResult", "ips"])?;
    let previous = previous.ok_or_else(|| Error::config("prevResult.ips", "is required for CHECK"))?;
    let parsed: Vec<_> =
        previous.iter().filter_map(|entry| Some((entry.interface, interface_address(&entry.address).ok()?))).collect();
    let ours =
        parsed.iter().find(|(_, address)| held.contains(address)).or(parsed.first()).map(|(interface, _)| interface);
    let previous: Vec<_> =
        parsed.iter().filter(|(interface, _)| Some(interface) == ours).map(|&(_, address)| address).collect();
    if previous.len() == held.len() && held.iter().all(|address| previous.contains(address)) {
        return Ok(());
    }
    Err(Error::new(Code::NotHeld, format!("the attachment holds {held:?}, and prevResult has {previous:?}")))
}
