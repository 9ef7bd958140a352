//! Spreadsheets that give a network as an address in one column and a mask in another.
//!
//! Read as one address, such a row would leave the rest of its network free to be granted.

use std::net::{IpAddr, Ipv4Addr};

use cidrd::{Cidr, Labels};

/// The block of a row, from its CIDR cell and its other cells.
pub fn block_of(cell: &str, others: &Labels) -> Result<Cidr, String> {
    let block = Cidr::parse_block(cell).map_err(|error| error.to_string())?;
    if cell.contains('/') {
        return Ok(block);
    }
    let mut network = None;
    for (column, value) in others.iter() {
        if is_range_end(column, value, block.address()) {
            return Err(format!("{cell} and the {column} {value} are a range; write it as CIDRs, one a row"));
        }
        let not_a_mask = || format!("the {column} {value:?} is not a mask for {cell}, such as 255.255.255.0 or 24");
        let found = match prefix_length(column, value) {
            Some(length) => Cidr::around(block.address(), length).ok_or_else(not_a_mask)?,
            None if column.contains("mask") => return Err(not_a_mask()),
            None => continue,
        };
        if network.replace(found).is_some_and(|earlier| earlier != found) {
            return Err(format!("the row has two different masks for {cell}; write its length in the cidr column"));
        }
    }
    // Any other address in the network is a host, and the mask is its subnet's.
    Ok(network.filter(|network| network.address() == block.address()).unwrap_or(block))
}

/// `255.255.255.0` and `/24` are masks in any column. A bare number is one only under a header that says so.
fn prefix_length(column: &str, value: &str) -> Option<u8> {
    if let Ok(mask) = value.parse::<Ipv4Addr>() {
        return ipnet::ipv4_mask_to_prefix(mask).ok().filter(|&length| length >= 8);
    }
    let is_named = column.contains("mask")
        || words(column).any(|word| ["prefix", "prefixlen", "prefixlength", "length", "len", "bits"].contains(&word));
    value.strip_prefix('/').or(is_named.then_some(value))?.trim().parse().ok()
}

fn is_range_end(column: &str, value: &str, start: IpAddr) -> bool {
    words(column).any(|word| ["end", "last", "to"].contains(&word))
        && cidrd::parse_address(value).is_ok_and(|end| end.is_ipv4() == start.is_ipv4() && end > start)
}

fn words(column: &str) -> impl Iterator<Item = &str> {
    column.split(['-', '_', '.'])
}

#[test]
fn a_mask_beside_a_network_address_makes_it_a_network() {
    for (cell, others, expected) in [
        ("10.0.0.0", "netmask=255.255.255.0", Ok("10.0.0.0/24")),
        ("10.0.0.0", "netzgroesse=255.255.254.0", Ok("10.0.0.0/23")),
        ("10.0.0.0", "size=/26", Ok("10.0.0.0/26")),
        ("fd00::", "prefix-length=64", Ok("fd00::/64")),
        ("10.0.0.0", "mask=24 bits=24 vlan=30", Ok("10.0.0.0/24")),
        ("10.0.0.5", "netmask=255.255.255.0", Ok("10.0.0.5/32")),
        ("10.0.0.0/32", "netmask=255.255.255.0", Ok("10.0.0.0/32")),
        ("10.0.0.0", "vlan=24 gateway=192.0.0.0 prefix=lab", Ok("10.0.0.0/32")),
        ("10.0.0.0", "mask=255.0.255.0", Err("is not a mask")),
        ("10.0.0.0", "mask=64", Err("is not a mask")),
        ("10.0.0.0", "mask=24 bits=25", Err("two different masks")),
        ("10.0.0.10", "end-address=10.0.0.20", Err("are a range")),
    ] {
        let labels = others.split(' ').map(|pair| pair.split_once('=').unwrap()).collect();
        match (block_of(cell, &labels), expected) {
            (Ok(block), Ok(expected)) => assert_eq!(block.to_string(), expected),
            (Err(problem), Err(expected)) => assert!(problem.contains(expected), "{problem}"),
            (outcome, _) => panic!("{cell} with {others}: {outcome:?}"),
        }
    }
}
