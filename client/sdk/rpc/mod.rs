//! The client: connections, credentials, retries, and a method for each RPC.

pub mod backup;
mod channel;
pub mod client;
mod connection;
pub mod credentials;
pub mod endpoint;
pub mod error;
mod hosts;
pub mod lists;
pub mod pem;
pub mod watch;
