//! `cidrd-agent from-in-cluster`: takes over the pools of Cluster API's in-cluster provider, while its machines run.
//!
//! A claim's `poolRef` cannot change, so that provider goes on serving its own claims until they are deleted. It is
//! fenced in: its pools exclude every address that it does not use, and the server holds every address that it does.
//!
//! - `plan` works out the new pools, the fence and the adoptions. It does no I/O.
//! - `command` has the flags and the steps.

pub mod command;
mod plan;
