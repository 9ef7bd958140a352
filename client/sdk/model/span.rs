//! Runs of addresses that need not be aligned.

use std::{fmt, net::IpAddr, str::FromStr};

use crate::{AddressError, Cidr, Family, model::text::serde_as_text, parse_address};

/// Consecutive addresses, written as one address, a CIDR or `first-last`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    first: IpAddr,
    last: IpAddr,
}

impl Span {
    /// The addresses from `first` to `last`, both included.
    pub fn new(first: IpAddr, last: IpAddr) -> Result<Self, AddressError> {
        if Family::of(first) != Family::of(last) {
            Err(AddressError::MixedFamilies { first, last })
        } else if first > last {
            Err(AddressError::Backwards { first, last })
        } else {
            Ok(Self { first, last })
        }
    }

    /// The lowest address.
    pub fn first(self) -> IpAddr {
        self.first
    }

    /// The highest address.
    pub fn last(self) -> IpAddr {
        self.last
    }

    /// Whether any address of `cidr` is in the span.
    pub fn overlaps(self, cidr: Cidr) -> bool {
        self.first <= cidr.last_address() && cidr.address() <= self.last
    }

    /// The fewest blocks that cover exactly these addresses, in order.
    pub fn cidrs(self) -> impl Iterator<Item = Cidr> {
        let family = Family::of(self.first);
        let last = Cidr::from(self.last).first_bits();
        let largest_at = move |start: u128| {
            let fits = |mask: u128| start & mask == 0 && start | mask <= last;
            let length = (0..=family.width()).find(|&length| fits(family.host_mask(length)))?;
            Some(Cidr::from_bits(family, start, length))
        };
        let first = largest_at(Cidr::from(self.first).first_bits());
        std::iter::successors(first, move |block| largest_at(block.last_bits().checked_add(1)?))
    }
}

impl From<Cidr> for Span {
    fn from(cidr: Cidr) -> Self {
        Self { first: cidr.address(), last: cidr.last_address() }
    }
}

impl FromStr for Span {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        match text.split_once('-') {
            Some((first, last)) => Self::new(parse_address(first)?, parse_address(last)?),
            None => Cidr::parse_block(text).map(Self::from),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cidrs().next() {
            _ if self.first == self.last => self.first.fmt(f),
            Some(cidr) if cidr.last_address() == self.last => cidr.fmt(f),
            _ => write!(f, "{}-{}", self.first, self.last),
        }
    }
}

serde_as_text!(Span);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::text::listed;

    #[test]
    fn a_span_is_covered_by_the_fewest_blocks() {
        for (span, blocks) in [
            ("10.0.0.1 - 10.0.0.8", "10.0.0.1/32, 10.0.0.2/31, 10.0.0.4/30, 10.0.0.8/32"),
            ("255.255.255.254-255.255.255.255", "255.255.255.254/31"),
            ("::/0", "::/0"),
        ] {
            assert_eq!(listed(span.parse::<Span>().unwrap().cidrs()), blocks);
        }
    }

    #[test]
    fn a_span_is_written_in_its_shortest_form() {
        for (typed, shortest) in [
            ("10.0.0.7/32", "10.0.0.7"),
            ("10.0.0.0-10.0.0.255", "10.0.0.0/24"),
            ("FD00::1-fd00::5", "fd00::1-fd00::5"),
        ] {
            assert_eq!(typed.parse::<Span>().unwrap().to_string(), shortest);
        }
    }

    #[test]
    fn backward_and_mixed_spans_are_refused() {
        assert!(matches!("10.0.0.9-10.0.0.1".parse::<Span>(), Err(AddressError::Backwards { .. })));
        assert!(matches!("10.0.0.1-::1".parse::<Span>(), Err(AddressError::MixedFamilies { .. })));
    }
}
