//! What the transports share: sockets, connections, the bounds on both, and the frames around messages.

mod authority;
mod budget;
mod connection;
mod connection_limit;
pub mod frames;
mod listen;
mod metered;

pub use self::{
    budget::{Account, Budget},
    connection::ConnectionInfo,
    listen::{Listener, Routes, SMALL_BODY_BYTES},
};
