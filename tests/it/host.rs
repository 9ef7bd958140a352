//! The process on each host.
