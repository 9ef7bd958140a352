//! The result of an ADD, in the shape of each version, and CHECK's comparison with it.

use std::net::IpAddr;

use cidrd::Family;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    address::{Address, parse_interface_address},
    config::{Config, Dns},
    error::{Code, Error, warn},
};

#[derive(Deserialize)]
struct PreviousAddress {
    address: String,
}

pub fn of(config: &Config, addresses: &[Address], dns: &Dns) -> Value {
    let version = config.version.as_str();
    if version < "0.3.0" {
        return by_family(config, addresses, dns);
    }
    let ips = addresses.iter().map(|Address { address, subnet_length, gateway }| {
        let family = (version < "1.0.0").then_some(if address.is_ipv4() { "4" } else { "6" });
        without_nulls(json!({"version": family, "address": format!("{address}/{subnet_length}"), "gateway": gateway}))
    });
    let routes = config.ipam.routes.iter().map(|route| without_nulls(json!(route)));
    json!({"ips": Vec::from_iter(ips), "routes": Vec::from_iter(routes), "dns": dns})
}

/// The shape of 0.1.0 and 0.2.0, in which each route stands under the address of its family.
fn by_family(config: &Config, addresses: &[Address], dns: &Dns) -> Value {
    let mut result = json!({"dns": dns});
    for Address { address, subnet_length, gateway } in addresses {
        let routes = config.ipam.routes.iter().filter(|route| route.family() == Family::of(*address));
        let routes = Vec::from_iter(routes.map(|route| without_nulls(json!({"dst": route.dst, "gw": route.gw}))));
        result[if address.is_ipv4() { "ip4" } else { "ip6" }] =
            without_nulls(json!({"ip": format!("{address}/{subnet_length}"), "gateway": gateway, "routes": routes}));
    }
    for (at, route) in config.ipam.routes.iter().enumerate() {
        if route.has_attributes() || !addresses.iter().any(|it| Family::of(it.address) == route.family()) {
            let limit = "has only dst and gw, and only in the families of the pod's addresses";
            warn(format_args!("ipam.routes[{at}]: a route in a result of version {} {limit}", config.version));
        }
    }
    result
}

fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}

pub fn previous_addresses(config: &Config) -> Result<Vec<IpAddr>, Error> {
    let previous: Option<Vec<PreviousAddress>> = config.get(&["prevResult", "ips"])?;
    let previous = previous.ok_or_else(|| Error::config("prevResult.ips", "is required for CHECK"))?;
    Ok(previous.iter().filter_map(|it| parse_interface_address(&it.address).ok()).collect())
}

/// The previous result must have our addresses. Later plugins of the chain may have added others.
pub fn check(config: &Config, held: &[IpAddr]) -> Result<(), Error> {
    if held.is_empty() {
        return Err(Error::new(Code::NotHeld, "the attachment holds no address"));
    }
    let previous = previous_addresses(config)?;
    if held.iter().all(|address| previous.contains(address)) {
        return Ok(());
    }
    Err(Error::new(Code::NotHeld, format!("the attachment holds {held:?}, and prevResult has {previous:?}")))
}
