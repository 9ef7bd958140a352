//! When pools will run full.

use std::time::SystemTime;

use crate::{Count, Family, PoolSpec, Usage, model::text::word_enum};

word_enum! {
    /// Where a pool is heading. The most pressing comes first.
    #[non_exhaustive]
    Outlook {
        /// No block of the default size is free now.
        Full = "full",
        /// More is taken than comes back.
        Growing = "growing",
        /// Fewer than 7 days of history, or growth on fewer than 3 days.
        TooLittleHistory = "too-little-history",
        /// As much comes back as is taken, or more.
        NotGrowing = "not-growing",
        /// It has no block of the default size that is neither excluded nor draining.
        Closed = "closed",
    }
}

/// Where a pool is heading in one family.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Forecast {
    /// The routing domain.
    pub space: String,
    /// The pool's name.
    pub pool: String,
    /// IPv4 or IPv6.
    pub family: Family,
    /// The pool's default block size: the unit of `free` and `blocks_per_day`.
    pub prefix_length: u8,
    /// Could be granted now.
    pub free: Count,
    /// The verdict.
    pub outlook: Outlook,
    /// The days of history that it rests on.
    pub days: u32,
    /// Negative if the pool empties. `None` with too little history.
    pub blocks_per_day: Option<f64>,
    /// For a pool that grows, unless it is more than 100 years away.
    pub full_time: Option<SystemTime>,
}

impl Forecast {
    #[doc(hidden)]
    pub fn new(spec: &PoolSpec, usage: &Usage, outlook: Outlook) -> Self {
        Self {
            space: spec.space.clone(),
            pool: spec.name.clone(),
            family: usage.family,
            prefix_length: usage.prefix_length,
            free: usage.free.clone(),
            outlook,
            days: 0,
            blocks_per_day: None,
            full_time: None,
        }
    }
}
