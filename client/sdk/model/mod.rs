//! The values: addresses, pools, allocations and events. Nothing here knows of the wire or the network.

pub mod allocation;
pub mod cidr;
#[allow(missing_docs)]
pub mod cidr_index;
pub mod count;
pub mod event;
pub mod filter;
pub mod forecast;
#[allow(missing_docs)]
pub mod kubernetes;
pub mod labels;
#[allow(missing_docs)]
pub mod limits;
pub mod pool;
pub mod query;
pub mod revision;
pub mod selector;
pub mod span;
pub mod text;
pub mod transaction;
pub mod unheld;

/// The space that a request is in unless it names another.
pub const DEFAULT_SPACE: &str = "default";

/// Stands for the name of a pool or an owner that the caller may not see.
pub const OUT_OF_SCOPE: &str = "(out of scope)";
