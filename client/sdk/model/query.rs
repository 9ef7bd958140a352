//! Questions that take more than a [`Filter`].

use std::time::SystemTime;

use crate::{Allocation, Cidr, Filter, model::text::word_enum};

word_enum! {
    /// How a list of allocations is sorted.
    #[derive(Default)]
    #[non_exhaustive]
    Order {
        /// By space, and then by owner.
        #[default]
        Owner = "owner",
        /// By [`AllocationQuery::first_block`], and then by owner. For one space only.
        Address = "address",
    }
}

/// Which allocations to list, and in what order. Every part that is set must match.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllocationQuery {
    /// What a watch can ask for too.
    pub filter: Filter,
    /// By owner unless set.
    pub order: Order,
    /// Only those with a block that overlaps another owner's.
    pub in_conflict: bool,
    /// Only those with a block that is in no pool.
    pub outside_pools: bool,
    /// Only those that expire before this.
    pub expires_before: Option<SystemTime>,
}

impl From<Filter> for AllocationQuery {
    fn from(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }
}

impl AllocationQuery {
    /// In this order.
    #[must_use]
    pub fn order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// Whether an allocation passes.
    pub fn matches(&self, allocation: &Allocation) -> bool {
        (!self.in_conflict || allocation.blocks.iter().any(|block| block.conflict))
            && (!self.outside_pools || allocation.blocks.iter().any(|block| block.pool.is_none()))
            && self.expires_before.is_none_or(|time| allocation.expiry.is_some_and(|expiry| expiry.time < time))
            && self.filter.matches(allocation)
    }

    /// Where an allocation stands in address order: at the lowest of its blocks that passes the filter's address and
    /// pool. With none that passes both, it is left out of a list in that order.
    pub fn first_block(&self, allocation: &Allocation) -> Option<Cidr> {
        let Filter { pool, address, .. } = &self.filter;
        let in_pool = allocation.blocks.iter().filter(|block| pool.is_none() || block.pool == *pool);
        in_pool.map(|block| block.cidr).filter(|&cidr| address.is_none_or(|address| address.overlaps(cidr))).min()
    }
}

/// Where to look for free space.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FreeQuery {
    /// The routing domain.
    pub space: String,
    /// Only what this pool could grant.
    pub pool: Option<String>,
    /// Only inside this CIDR. Without `pool`, that includes what is in no pool and not held.
    pub within: Option<Cidr>,
    /// Every block of this size, in place of the largest ones.
    pub prefix_length: Option<u8>,
}

impl FreeQuery {
    /// A query that still needs a pool, a CIDR or both.
    pub fn new(space: impl Into<String>) -> Self {
        Self { space: space.into(), pool: None, within: None, prefix_length: None }
    }

    /// Only in this pool.
    #[must_use]
    pub fn pool(self, pool: impl Into<String>) -> Self {
        Self { pool: Some(pool.into()), ..self }
    }

    /// Only inside this CIDR.
    #[must_use]
    pub fn within(self, within: Cidr) -> Self {
        Self { within: Some(within), ..self }
    }

    /// As blocks of this size.
    #[must_use]
    pub fn prefix_length(self, length: u8) -> Self {
        Self { prefix_length: Some(length), ..self }
    }
}
