//! Tests of the decisions, with no cluster and no server.

mod tables;
mod world;
