//! Tests of the decisions, with no cluster and no server.

mod properties;
mod tables;
mod world;
