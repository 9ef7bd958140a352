//! The pods controller: it frees what the CNI plugin granted to pods, Nodes and workloads that are gone.
//!
//! No runtime tells the plugin of them. containerd never sends GC, and a dead host sends nothing.
//!
//! - `view` is what is known of the cluster.
//! - `decide` says what to do about one allocation. It does no I/O.
//! - `live` reads what a decision rests on from the API server itself.
//! - `controller` is the loop.

pub mod controller;
mod decide;
mod latest;
mod live;
pub mod metrics;
#[cfg(test)]
mod tests;
mod view;
