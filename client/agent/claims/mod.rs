//! The loop of the controllers `resources` and `cluster-api`. They share one, since neither may grant before the claims
//! of both are recorded.
//!
//! - `inputs` watches the cluster, and `state` keeps what it sees and says which objects a change concerns.
//! - `calls` does what a decision asks for.
//! - `controller` is the loop.

mod calls;
pub mod controller;
mod inputs;
mod state;
