//! Addresses that nobody holds.

use std::time::SystemTime;

use crate::{Cidr, Span, model::text::word_enum};

/// Addresses that nobody holds, and that are not excluded, cooling or draining.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FreeBlock {
    /// The block.
    pub cidr: Cidr,
    /// The pool that it is free in, if it is in one.
    pub pool: Option<String>,
    /// The pool grants nothing until it is resumed, and its record may lack blocks that are in use.
    pub paused: bool,
}

impl FreeBlock {
    #[doc(hidden)]
    pub fn new(cidr: Cidr, pool: Option<String>, paused: bool) -> Self {
        Self { cidr, pool, paused }
    }
}

word_enum! {
    /// The first of these that holds for all of an address or a CIDR.
    #[non_exhaustive]
    AddressState {
        /// It is in a pool outside the caller's scope.
        Withheld = "withheld",
        /// A subnet's gateway.
        Gateway = "gateway",
        /// A subnet's network or IPv4 broadcast address.
        Reserved = "reserved",
        /// In an exclusion.
        Excluded = "excluded",
        /// In a freed block that waits out its cooldown.
        Cooling = "cooling",
        /// In a range that makes no new grants.
        Draining = "draining",
        /// Its pool could grant it.
        Free = "free",
        /// No pool has any part of it.
        OutsidePools = "outside-pools",
        /// A CIDR that spans several of these, or several pools.
        Mixed = "mixed",
    }
}

/// What an address or a CIDR is, when nobody holds it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unheld {
    /// Why it is not held, or that it could be.
    pub state: AddressState,
    /// The innermost pool that contains it.
    pub pool: Option<String>,
    /// The subnet, exclusion, cooling block, draining range or free block that it is a part of.
    pub extent: Option<Span>,
    /// If excluded: the pool that has the exclusion, which is `pool` or one around it.
    pub excluded_by: Option<String>,
    /// If cooling: the only owner that may have it until `cooldown_end`.
    pub last_owner: Option<String>,
    /// If cooling: when that ends.
    pub cooldown_end: Option<SystemTime>,
    /// As in [`FreeBlock`].
    pub paused: bool,
    /// A pool that has it as a gateway outside its own ranges. That does not stop `pool` from granting it.
    pub gateway_of: Option<String>,
}

impl From<AddressState> for Unheld {
    fn from(state: AddressState) -> Self {
        let (pool, extent, excluded_by, last_owner, cooldown_end, paused, gateway_of) = Default::default();
        Self { state, pool, extent, excluded_by, last_owner, cooldown_end, paused, gateway_of }
    }
}
