//! A pod's address, and arithmetic on addresses.

use std::net::IpAddr;

use cidrd::{AddressError, Cidr, Family, parse_address};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    pub address: IpAddr,
    pub subnet_length: u8,
    pub gateway: Option<IpAddr>,
}

/// Parses an address, with or without its subnet's length.
pub fn parse_interface_address(text: &str) -> Result<IpAddr, AddressError> {
    if text.contains('/') { Cidr::parse_interface(text).map(|(address, _)| address) } else { parse_address(text) }
}

/// The address after the network's own: the gateway that host-local and bridge choose when none is given.
pub fn first_host(subnet: Cidr) -> IpAddr {
    from_bits(subnet.family(), subnet.first_bits().saturating_add(1))
}

pub fn bits_of(address: IpAddr) -> u128 {
    Cidr::from(address).first_bits()
}

pub fn from_bits(family: Family, bits: u128) -> IpAddr {
    Cidr::from_bits(family, bits, family.width()).address()
}

/// The subnet that ADDRESS/LENGTH lies in.
pub fn subnet_of(text: &str) -> Option<Cidr> {
    text.parse::<ipnet::IpNet>().ok().and_then(|network| Cidr::around(network.addr(), network.prefix_len()))
}
