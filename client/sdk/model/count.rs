//! Numbers of blocks. `::/0` holds 2^128 addresses, one more than a `u128` can count.

use std::{fmt, ops};

use num_bigint::BigUint;

/// An exact number of blocks, however large.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Count(BigUint);

impl Count {
    /// The count, or `u128::MAX` if it is larger.
    pub fn saturating_u128(&self) -> u128 {
        u128::try_from(&self.0).unwrap_or(u128::MAX)
    }

    /// The count, rounded, for ratios and graphs.
    pub fn to_f64(&self) -> f64 {
        self.saturating_u128() as f64
    }

    #[doc(hidden)]
    pub fn times_two_to_the(self, exponent: u8) -> Self {
        Self(self.0 << exponent)
    }

    pub(crate) fn parse(decimal: &str) -> Option<Self> {
        decimal.parse().ok().map(Self)
    }
}

impl From<u128> for Count {
    fn from(count: u128) -> Self {
        Self(count.into())
    }
}

/// Stops at zero.
impl ops::Sub for &Count {
    type Output = Count;

    fn sub(self, other: Self) -> Count {
        if self > other { Count(&self.0 - &other.0) } else { Count::default() }
    }
}

impl std::iter::Sum for Count {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        Self(counts.map(|count| count.0).sum())
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
