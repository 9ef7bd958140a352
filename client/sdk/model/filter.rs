//! Which allocations or changes a caller wants.

use crate::{Allocation, Cidr, DEFAULT_SPACE, Event, Pool, Selector};

/// Narrows a list, a watch or history. Every part that is set must match.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Filter {
    /// `None` for every space.
    pub space: Option<String>,
    /// A pool, and the allocations with a block in it.
    pub pool: Option<String>,
    /// Exactly this owner.
    pub owner: Option<String>,
    /// Owners that start so.
    pub owner_prefix: Option<String>,
    /// Matched against labels.
    pub selector: Selector,
    /// What a block, or a pool's range, overlaps.
    pub address: Option<Cidr>,
}

/// Everything in the default space.
impl Default for Filter {
    fn default() -> Self {
        Self::space(DEFAULT_SPACE)
    }
}

impl Filter {
    /// Everything in every space.
    pub fn all_spaces() -> Self {
        let selector = Selector::default();
        Self { space: None, pool: None, owner: None, owner_prefix: None, selector, address: None }
    }

    /// Everything in one space.
    pub fn space(space: impl Into<String>) -> Self {
        Self { space: Some(space.into()), ..Self::all_spaces() }
    }

    /// Only this pool.
    #[must_use]
    pub fn pool(self, pool: impl Into<String>) -> Self {
        Self { pool: Some(pool.into()), ..self }
    }

    /// Only this owner.
    #[must_use]
    pub fn owner(self, owner: impl Into<String>) -> Self {
        Self { owner: Some(owner.into()), ..self }
    }

    /// Only owners that start so.
    #[must_use]
    pub fn owner_prefix(self, prefix: impl Into<String>) -> Self {
        Self { owner_prefix: Some(prefix.into()), ..self }
    }

    /// Only what this selects.
    #[must_use]
    pub fn selector(self, selector: Selector) -> Self {
        Self { selector, ..self }
    }

    /// Only what overlaps this address or CIDR.
    #[must_use]
    pub fn address(self, address: Cidr) -> Self {
        Self { address: Some(address), ..self }
    }

    /// Whether an allocation passes.
    pub fn matches(&self, allocation: &Allocation) -> bool {
        self.space.as_ref().is_none_or(|space| *space == allocation.space)
            && self.owner.as_ref().is_none_or(|owner| *owner == allocation.owner)
            && self.owner_prefix.as_ref().is_none_or(|prefix| allocation.owner.starts_with(prefix))
            && (self.pool.is_none() || allocation.blocks.iter().any(|block| block.pool == self.pool))
            && self.address.is_none_or(|address| allocation.cidrs().any(|cidr| cidr.overlaps(address)))
            && self.selector.matches(&allocation.labels)
    }

    /// Whether the thing that changed passes, before or after.
    pub fn matches_event(&self, event: &Event) -> bool {
        event.allocation.iter().flat_map(|change| change.sides()).any(|allocation| self.matches(allocation))
            || event.pool.iter().flat_map(|change| change.sides()).any(|pool| self.matches_pool(pool))
    }

    /// Whether a pool passes. A pool has no owner.
    pub fn matches_pool(&self, Pool { spec, .. }: &Pool) -> bool {
        self.owner.is_none()
            && self.owner_prefix.is_none()
            && self.space.as_ref().is_none_or(|space| *space == spec.space)
            && self.pool.as_ref().is_none_or(|pool| *pool == spec.name)
            && self.address.is_none_or(|address| spec.ranges.iter().any(|range| range.overlaps(address)))
            && self.selector.matches(&spec.labels)
    }
}
