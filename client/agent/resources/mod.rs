//! AddressPools and AddressClaims: the objects, and what to do about each. Nothing here does I/O but `definitions`,
//! which prints.
//!
//! - `objects` has their types, and `definitions` the CustomResourceDefinitions that are made from those.
//! - `view` is what is known of the pools, the namespaces and the server. `usage` counts it for quotas.
//! - `step` is what a decision can ask for, and `problem` why an object waits.
//! - `pool` and `claim` decide. `claimant` has the rules that Cluster API's claims follow too.

pub mod claim;
pub mod claimant;
pub mod definitions;
pub mod objects;
pub mod pool;
pub mod problem;
pub mod step;
#[cfg(test)]
pub mod tests;
mod usage;
pub mod view;
