//! The IPAM provider for Cluster API.
//!
//! - `objects` has the parts of Cluster API's objects that matter here.
//! - `decide` says what to do about one IPAddressClaim, and `record` how the server comes to know its IPAddress.
//!   `status` writes down the result. None of them does I/O.
//! - `in_cluster/` is the command that takes over from the in-cluster provider.

pub mod decide;
pub mod in_cluster;
pub mod objects;
mod record;
mod status;
#[cfg(test)]
mod tests;
