//! Spreadsheets that give a network as an address in one column and a mask in another.
//!
//! Read as one address, such a row would leave the rest of its network free to be granted.

use std::net::{IpAddr, Ipv4Addr};

use cidrd::{AddressError, Cidr, Family, Labels};

/// Under a header with one of these words, a number is a prefix length.
const LENGTH_WORDS: [&str; 6] = ["prefix", "prefixlen", "prefixlength", "length", "len", "bits"];
/// Under a header with a word that starts with one of these, a number may be a prefix length, a count of addresses, or neither.
const SIZE_WORDS: [&str; 14] = [
    "net",
    "subnet",
    "size",
    "cidr",
    "prefix",
    "suffix",
    "slash",
    "len",
    "block",
    "range",
    "count",
    "hosts",
    "addresses",
    "ips",
];

/// The block of a row, from its CIDR cell and its other cells.
pub fn block_of(cell: &str, others: &Labels) -> Result<Cidr, String> {
    let block = Cidr::parse_block(cell).map_err(|error| match error {
        AddressError::HostBits { address, block } => format!(
            "{cell:?} has host bits set; write {} for that one address, or {block} for the network. \
             --single-addresses reads every row as one address",
            Cidr::from(address)
        ),
        error => error.to_string(),
    })?;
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
            None if is_broken_mask(column, value) => return Err(not_a_mask()),
            None => continue,
        };
        if network.replace(found).is_some_and(|earlier| earlier != found) {
            return Err(format!("the row has two different masks for {cell}; write its length in the cidr column"));
        }
    }
    if let Some(network) = network {
        // Any other address in the network is a host, and the mask is its subnet's.
        return Ok(if network.address() == block.address() { network } else { block });
    }
    for (column, value) in others.iter() {
        let networks = possible_networks(column, value, block);
        match networks[..] {
            [] => {}
            [network] if column == "subnet" && number(value) == Some(network.prefix_length().into()) => {
                return Ok(network);
            }
            _ => {
                let networks = Vec::from_iter(networks.iter().map(Cidr::to_string)).join(" or ");
                return Err(format!(
                    "{cell} with the {column} {value} may mean {networks}; write that in the cidr column, or {block} for one address"
                ));
            }
        }
    }
    Ok(block)
}

/// The one address of `10.0.0.7` or `10.0.0.7/24`.
pub fn address_of(cell: &str) -> Result<IpAddr, String> {
    let address =
        if cell.contains('/') { Cidr::parse_interface(cell).map(|it| it.0) } else { cidrd::parse_address(cell) };
    address.map_err(|error| error.to_string())
}

/// A CIDR, or a network's address and its mask.
pub fn network_of(cell: &str, mask: Option<&str>) -> Result<Cidr, String> {
    let cidr = match mask {
        Some(mask) => {
            format!("{cell}/{}", prefix_length("mask", mask).ok_or_else(|| format!("{mask:?} is not a mask"))?)
        }
        None => cell.to_owned(),
    };
    cidr.parse().map_err(|error: AddressError| error.to_string())
}

/// Whether a cell became one address, though it is the first of a /24 or a /64.
pub fn may_be_missing(cell: &str, block: Cidr) -> bool {
    let usual = if block.family() == Family::Ipv4 { 24 } else { 64 };
    !cell.contains('/') && block.is_single_address() && network_from(block, usual).is_some()
}

/// `255.255.255.0` and `/24` are masks in any column. A bare number is one only under a header that says so.
fn prefix_length(column: &str, value: &str) -> Option<u8> {
    if let Ok(mask) = value.parse::<Ipv4Addr>() {
        return ipnet::ipv4_mask_to_prefix(mask).ok().filter(|&length| length >= 8);
    }
    let is_named = column.contains("mask") || words(column).any(|word| LENGTH_WORDS.contains(&word));
    number(value.strip_prefix('/').or(is_named.then_some(value))?)?.try_into().ok()
}

/// For a cell that gives no prefix length: whether it was meant to.
fn is_broken_mask(column: &str, value: &str) -> bool {
    let is_length = |word: &str| LENGTH_WORDS.contains(&word);
    let is_size = |word: &str| SIZE_WORDS.iter().any(|start| word.starts_with(start));
    let is_filler = |word: &str| ["ip", "ipv4", "ipv6", "v4", "v6", "in", "of"].contains(&word);
    // `cable-length` is about something else.
    let is_about_size = words(column).all(|word| is_length(word) || is_size(word) || is_filler(word));
    let starts_as_number = value.starts_with(|c: char| c.is_ascii_digit() || c == '/');
    let is_formula_error = value.starts_with('#') && (value.ends_with(['!', '?']) || value == "#N/A");
    if column.contains("mask") || (is_about_size && words(column).any(|word| is_length(word) && word != "prefix")) {
        true
    } else if is_about_size && words(column).any(is_length) {
        // A prefix can also be a name, a network or a count of addresses.
        is_formula_error || (starts_as_number && number(value).is_none() && address_of(value).is_err())
    } else {
        words(column).any(|word| is_length(word) || is_size(word))
            && (is_formula_error || (is_about_size && starts_as_number && value.ends_with("bits")))
    }
}

/// The networks that start at this address, and that a cell which is no certain mask could stand for.
fn possible_networks(column: &str, value: &str, address: Cidr) -> Vec<Cidr> {
    let of_count = |count: u64| {
        let host_bits = count.is_power_of_two().then(|| count.trailing_zeros() as u8)?;
        address.family().width().checked_sub(host_bits)
    };
    let number =
        number(value).filter(|_| words(column).any(|word| SIZE_WORDS.iter().any(|start| word.starts_with(start))));
    let wildcard = value.parse::<Ipv4Addr>().ok().filter(|mask| mask.octets()[0] == 0);
    let lengths = [
        number.and_then(|length| u8::try_from(length).ok()).filter(|&length| length >= 8),
        number.and_then(of_count),
        // A count of usable hosts leaves out the first and the last address.
        number.filter(|&hosts| hosts > 2).and_then(|hosts| of_count(hosts.saturating_add(2))),
        wildcard.and_then(|mask| of_count(u64::from(mask.to_bits()) + 1)),
        Cidr::parse_block(value).ok().filter(|it| it.address() == address.address()).map(Cidr::prefix_length),
    ];
    lengths.into_iter().flatten().filter_map(|length| network_from(address, length)).collect()
}

fn network_from(address: Cidr, length: u8) -> Option<Cidr> {
    Cidr::around(address.address(), length).filter(|it| it.address() == address.address() && !it.is_single_address())
}

/// A spreadsheet may save 24 as `24.0` or `24,00`. `1,000` is no such form.
fn number(value: &str) -> Option<u64> {
    let value = value.trim();
    [".0", ",0", ".00", ",00"].iter().find_map(|zeros| value.strip_suffix(zeros)).unwrap_or(value).parse().ok()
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
        ("10.60.0.0", "subnet=24", Ok("10.60.0.0/24")),
        ("10.60.0.0", "prefix-size=24.0", Ok("10.60.0.0/24")),
        ("10.60.0.0", "mask=24,00 size=256", Ok("10.60.0.0/24")),
        ("10.60.0.7", "subnet=24 size=256 network=10.60.0.0/24", Ok("10.60.0.7/32")),
        ("10.60.0.0", "size=1 subnet=lab", Ok("10.60.0.0/32")),
        ("10.60.0.0", "size=256", Err("may mean 10.60.0.0/24;")),
        ("10.60.0.0", "prefix-size=256.0", Err("may mean 10.60.0.0/24;")),
        ("10.60.0.64", "hosts=62", Err("may mean 10.60.0.64/26;")),
        ("10.60.0.0", "subnet=16", Err("may mean 10.60.0.0/16 or 10.60.0.0/28;")),
        ("10.60.0.0", "wildcard=0.0.0.255", Err("may mean 10.60.0.0/24;")),
        ("10.60.0.0", "network=10.60.0.0/23", Err("may mean 10.60.0.0/23;")),
        ("fd00::", "size=48", Err("may mean fd00::/48;")),
        ("10.0.0.128", "prefix-length=#REF!", Err("is not a mask")),
        ("10.0.0.128", "bits=26bits", Err("is not a mask")),
        ("10.0.0.128", "len=tbd", Err("is not a mask")),
        ("10.0.0.128", "length=260", Err("is not a mask")),
        ("10.0.0.128", "prefix=26?", Err("is not a mask")),
        ("10.0.0.128", "subnet=#N/A", Err("is not a mask")),
        ("10.0.0.128", "cable-length=3m prefix=10.0.0.0/24 rack=#4", Ok("10.0.0.128/32")),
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
