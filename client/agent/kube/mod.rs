//! What every Kubernetes controller needs, whatever it controls: a connection to the API server, watches, a work
//! queue, events, leader election and readiness.

pub mod backoff;
pub mod cidrs;
pub mod cluster;
mod config;
pub mod custom;
pub mod events;
pub mod flags;
pub mod lease;
mod pace;
pub mod protobuf;
pub mod queue;
pub mod readiness;
pub mod watch;
