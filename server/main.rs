//! `cidrd`, the server.

mod access;
mod api;
mod backup;
mod connection;
mod engine;
mod first_pools;
mod flags;
mod ledger;
mod listen;
mod metrics;
mod service;
mod store;

use std::process::ExitCode;

use clap::Parser;

#[tokio::main]
async fn main() -> ExitCode {
    let flags = flags::Flags::parse();
    flags.log.start_logging();
    cidrd::program::exit_code(service::run(flags).await)
}
