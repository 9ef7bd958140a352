//! Address blocks, and the one parser that all outside text goes through.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use ipnet::IpNet;

use crate::model::text::{excerpt, serde_as_text, word_enum};

word_enum! {
    /// An IP version.
    Family {
        Ipv4 = "IPv4",
        Ipv6 = "IPv6",
    }
}

impl Family {
    /// The family of an address.
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }

    /// The length of an address in bits.
    pub fn width(self) -> u8 {
        match self {
            Self::Ipv4 => 32,
            Self::Ipv6 => 128,
        }
    }

    /// The host part of a block with this prefix length: its size, less one, which always fits.
    #[doc(hidden)]
    pub fn host_mask(self, prefix_length: u8) -> u128 {
        let host_bits = self.width().saturating_sub(prefix_length);
        u128::MAX.checked_shr(128 - u32::from(host_bits)).unwrap_or(0)
    }

    fn address(self, bits: u128) -> IpAddr {
        match self {
            Self::Ipv4 => Ipv4Addr::from_bits(bits as u32).into(),
            Self::Ipv6 => Ipv6Addr::from_bits(bits).into(),
        }
    }
}

/// An aligned block of addresses: it never has host bits set.
///
/// Blocks sort by family, then address, then size, largest first. So the blocks inside one follow it directly.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cidr(IpNet);

impl Cidr {
    /// The block of this length around `address`, or `None` if the family has no such length.
    pub fn around(address: IpAddr, prefix_length: u8) -> Option<Self> {
        IpNet::new(address, prefix_length).ok().map(|net| Self(net.trunc()))
    }

    /// Parses a CIDR, or a single address as a /32 or /128.
    pub fn parse_block(text: &str) -> Result<Self, AddressError> {
        if text.contains('/') { text.parse() } else { parse_address(text).map(Self::from) }
    }

    /// Parses an interface's `address/length` into the address and the block around it.
    pub fn parse_interface(text: &str) -> Result<(IpAddr, Self), AddressError> {
        let text = text.trim();
        let Some((address, length)) = text.split_once('/') else {
            return Err(AddressError::NoPrefixLength(parse_address(text)?));
        };
        let length = length.trim();
        let number = length.parse::<u8>().ok().filter(|_| length.bytes().all(|b| b.is_ascii_digit()));
        let address = parse_address(address).map_err(|error| error.with_length(number))?;
        let cidr = number
            .and_then(|number| Self::around(address, number))
            .ok_or_else(|| AddressError::PrefixLength { text: excerpt(text), width: Family::of(address).width() })?;
        if length.len() > 1 && length.starts_with('0') {
            let likely = format!("{address}/{}", cidr.prefix_length());
            return Err(AddressError::LeadingZeros { text: excerpt(text), likely });
        }
        Ok((address, cidr))
    }

    /// The block's first address.
    pub fn address(self) -> IpAddr {
        self.0.addr()
    }

    /// The block's last address.
    pub fn last_address(self) -> IpAddr {
        self.0.broadcast()
    }

    /// The number after the slash.
    pub fn prefix_length(self) -> u8 {
        self.0.prefix_len()
    }

    /// IPv4 or IPv6.
    pub fn family(self) -> Family {
        Family::of(self.address())
    }

    /// Whether this is a /32 or a /128.
    pub fn is_single_address(self) -> bool {
        self.prefix_length() == self.family().width()
    }

    /// Whether every address of `other` is in this block.
    pub fn contains(self, other: Self) -> bool {
        self.0.contains(&other.0)
    }

    /// Whether the blocks share an address. One then contains the other.
    pub fn overlaps(self, other: Self) -> bool {
        self.contains(other) || other.contains(self)
    }

    /// Whether `next` starts right after it.
    #[doc(hidden)]
    pub fn is_followed_by(self, next: Self) -> bool {
        self.family() == next.family() && self.last_bits().checked_add(1) == Some(next.first_bits())
    }

    #[doc(hidden)]
    pub fn from_bits(family: Family, bits: u128, prefix_length: u8) -> Self {
        Self(IpNet::new_assert(family.address(bits), prefix_length.min(family.width())).trunc())
    }

    #[doc(hidden)]
    pub fn first_bits(self) -> u128 {
        match self.address() {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        }
    }

    #[doc(hidden)]
    pub fn last_bits(self) -> u128 {
        self.first_bits() | self.family().host_mask(self.prefix_length())
    }
}

impl From<IpAddr> for Cidr {
    fn from(address: IpAddr) -> Self {
        Self(address.into())
    }
}

impl From<Cidr> for IpNet {
    fn from(cidr: Cidr) -> Self {
        cidr.0
    }
}

impl TryFrom<IpNet> for Cidr {
    type Error = AddressError;

    fn try_from(net: IpNet) -> Result<Self, AddressError> {
        let block = Self(net.trunc());
        if block.0 == net { Ok(block) } else { Err(AddressError::HostBits { address: net.addr(), block }) }
    }
}

impl FromStr for Cidr {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (address, block) = Self::parse_interface(text)?;
        if block.address() == address { Ok(block) } else { Err(AddressError::HostBits { address, block }) }
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

serde_as_text!(Cidr);

/// Parses one address, and refuses the spellings that programs read in different ways.
pub fn parse_address(text: &str) -> Result<IpAddr, AddressError> {
    let text = text.trim();
    match text.parse::<IpAddr>() {
        Ok(address) if address.to_canonical() == address => Ok(address),
        Ok(mapped) => Err(AddressError::Ipv4Mapped { text: excerpt(text), likely: mapped.to_canonical().to_string() }),
        Err(_) => Err(match padded_ipv4(text) {
            Some(likely) => AddressError::LeadingZeros { text: excerpt(text), likely: likely.to_string() },
            None => AddressError::NotAnAddress(excerpt(text)),
        }),
    }
}

fn padded_ipv4(text: &str) -> Option<Ipv4Addr> {
    let octet = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
    let octets: Vec<u8> = text.split('.').map(octet).collect::<Option<_>>()?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

/// Why some text is not an address, a CIDR or a span.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum AddressError {
    #[error("{0:?} is not an IP address, such as 10.32.0.0 or fd00:10::")]
    NotAnAddress(String),
    #[error("\"{0}\" has no prefix length; write it as {0}/LENGTH")]
    NoPrefixLength(IpAddr),
    #[error("{text:?} needs a prefix length from 0 to {width}")]
    PrefixLength { text: String, width: u8 },
    #[error("\"{address}/{}\" has host bits set; did you mean {block}?", block.prefix_length())]
    HostBits { address: IpAddr, block: Cidr },
    #[error("{text:?} has leading zeros, which some programs read as octal; did you mean {likely}?")]
    LeadingZeros { text: String, likely: String },
    #[error("{text:?} is an IPv4-mapped IPv6 address; did you mean {likely}?")]
    Ipv4Mapped { text: String, likely: String },
    #[error("\"{first}-{last}\" mixes IPv4 and IPv6")]
    MixedFamilies { first: IpAddr, last: IpAddr },
    #[error("\"{first}-{last}\" runs backwards; did you mean {last}-{first}?")]
    Backwards { first: IpAddr, last: IpAddr },
}

impl AddressError {
    /// Extends a suggested address to the CIDR that was being parsed.
    fn with_length(mut self, length: Option<u8>) -> Self {
        const MAPPED_PREFIX: u8 = 96;
        match (&mut self, length) {
            (Self::LeadingZeros { likely, .. }, Some(length)) => *likely += &format!("/{length}"),
            (Self::Ipv4Mapped { likely, .. }, Some(length)) => {
                *likely += &format!("/{}", length.checked_sub(MAPPED_PREFIX).unwrap_or(length));
            }
            _ => {}
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_spellings_come_back_canonical() {
        for (typed, canonical) in [
            (" 10.32.0.0/12\n", "10.32.0.0/12"),
            ("FD00:0010:0000:0000:0000:0000:0000:0000/48", "fd00:10::/48"),
            ("::/0", "::/0"),
        ] {
            assert_eq!(typed.parse::<Cidr>().unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn ambiguous_spellings_are_refused_with_the_likely_meaning() {
        for (typed, hint) in [
            ("10.32.0.1/12", "did you mean 10.32.0.0/12?"),
            ("010.032.0.0/12", "did you mean 10.32.0.0/12?"),
            ("10.32.0.0/012", "did you mean 10.32.0.0/12?"),
            ("::ffff:10.32.0.0/108", "did you mean 10.32.0.0/12?"),
            ("10.32.0.0", "no prefix length"),
            ("10.32.0.0/33", "from 0 to 32"),
            ("10.32.0.0/+8", "from 0 to 32"),
            ("fe80::1%eth0/64", "not an IP address"),
            ("", "not an IP address"),
        ] {
            let message = typed.parse::<Cidr>().unwrap_err().to_string();
            assert!(message.contains(hint), "{typed}: {message}");
        }
    }

    #[test]
    fn bit_arithmetic_covers_the_full_width() {
        assert_eq!("::/0".parse::<Cidr>().unwrap().last_bits(), u128::MAX);
        assert_eq!("0.0.0.0/0".parse::<Cidr>().unwrap().last_bits(), u128::from(u32::MAX));
        assert_eq!(Cidr::parse_block("::1").unwrap().last_bits(), 1);
    }
}
