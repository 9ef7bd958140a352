//! The annotation in which a Node lists its host's IPv6 prefixes, such as `2001:db8:a::2/64,2001:db8:b::2/64`.

use std::net::IpAddr;

use cidrd::Cidr;

pub const KEY: &str = "cidrd.io/host-prefixes";
pub const MAX_ENTRIES: usize = 64;

/// Each entry's address and prefix. An empty list means that the host has no prefix.
pub fn parse(text: &str) -> Result<Vec<(IpAddr, Cidr)>, String> {
    let entries: Vec<_> = text.split(',').filter(|entry| !entry.trim().is_empty()).take(MAX_ENTRIES + 1).collect();
    if entries.len() > MAX_ENTRIES {
        return Err(format!("it has more than {MAX_ENTRIES} entries"));
    }
    let parse_entry = |entry: &str| match Cidr::parse_interface(entry).map_err(|error| error.to_string())? {
        (IpAddr::V6(address), _)
            if address.is_multicast() || address.is_unicast_link_local() || address.segments()[0] == 0 =>
        {
            Err(format!("{address} is not a routable address"))
        }
        (IpAddr::V4(address), _) => Err(format!("{address} is not an IPv6 address")),
        parsed => Ok(parsed),
    };
    entries.into_iter().map(parse_entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_annotation_is_read_as_typed_or_refused_with_the_cause() {
        assert_eq!(parse(" 2001:DB8::1/64 ,\n2001:db8:1::1/64,\n").unwrap().len(), 2);
        assert_eq!(parse(" "), Ok(Vec::new()));
        for (text, cause) in
            [("2001:db8::1", "no prefix length"), ("fe80::1/64", "not a routable"), ("10.0.0.1/8", "not an IPv6")]
        {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
