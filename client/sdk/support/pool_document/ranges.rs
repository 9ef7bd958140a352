//! A pool's ranges, which people may write as `first-last`.

use std::ops::Deref;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use crate::{Cidr, Span, cidr_index::CidrIndex, wire::strings};

/// The server's limit. It is checked here too, since one short `first-last` can stand for hundreds of CIDRs.
const MOST_RANGES: usize = crate::limits::RANGES;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ranges {
    cidrs: Vec<Cidr>,
    /// Whether they were read, or are to be written, with `first-last`.
    pub(super) has_spans: bool,
}

impl From<Vec<Cidr>> for Ranges {
    fn from(cidrs: Vec<Cidr>) -> Self {
        Self { cidrs, has_spans: false }
    }
}

impl Deref for Ranges {
    type Target = [Cidr];

    fn deref(&self) -> &[Cidr] {
        &self.cidrs
    }
}

/// The fewest blocks that cover what is left of `range`, in address order.
pub fn without<T: Ord>(range: Cidr, taken: &CidrIndex<T>) -> Vec<Cidr> {
    if taken.containing(range).next().is_some() {
        Vec::new()
    } else if taken.within(range).next().is_none() {
        vec![range]
    } else {
        let half = |bits| Cidr::from_bits(range.family(), bits, range.prefix_length() + 1);
        [range.first_bits(), range.last_bits()].into_iter().flat_map(|bits| without(half(bits), taken)).collect()
    }
}

/// One entry of the list.
#[derive(Deserialize)]
#[serde(try_from = "String")]
enum Written {
    Cidr(Cidr),
    Span(Span),
}

impl TryFrom<String> for Written {
    type Error = crate::AddressError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.contains('-') { text.parse().map(Self::Span) } else { text.parse().map(Self::Cidr) }
    }
}

impl<'de> Deserialize<'de> for Ranges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut ranges = Self::default();
        for written in Vec::deserialize(deserializer)? {
            match written {
                Written::Cidr(cidr) => ranges.cidrs.push(cidr),
                Written::Span(span) => {
                    ranges.cidrs.extend(span.cidrs());
                    ranges.has_spans = true;
                }
            }
            if ranges.len() > MOST_RANGES {
                return Err(D::Error::custom(format!("the ranges come to more than {MOST_RANGES} CIDRs")));
            }
        }
        Ok(ranges)
    }
}

impl Serialize for Ranges {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let follows = |a: &Cidr, b: &Cidr| self.has_spans && a.is_followed_by(*b);
        let written = |run: &[Cidr]| match Span::new(run[0].address(), run[run.len() - 1].last_address()) {
            // Only if it reads back as the same list.
            Ok(span) if run.len() > 1 && span.cidrs().eq(run.iter().copied()) => vec![span.to_string()],
            _ => strings(run),
        };
        serializer.collect_seq(self.chunk_by(follows).flat_map(written))
    }
}
