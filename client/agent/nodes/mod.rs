//! The Node controller: it gives each Node its pod ranges, and keeps the server's records in line with the Nodes.
//!
//! It stores nothing. The Nodes say which blocks are in use, and the server says which are free.
//!
//! - `model/` is what the controller knows.
//! - `decide/` says what to do next. It does no I/O.
//! - `cloud/` asks GCE and AWS about instances.
//! - `controller` is the loop that does what `decide/` says, and `audit` only prints it.

pub mod audit;
mod audit_findings;
mod calls;
mod cloud;
pub mod controller;
mod decide;
pub mod flags;
mod inputs;
pub mod metrics;
pub mod model;
mod report;
mod sweep;
mod worker;
