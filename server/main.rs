//! `cidrd`, the server.

mod access;
mod api;
mod backup;
mod connection;
mod duty;
mod engine;
mod first_pools;
mod flags;
mod lead;
mod ledger;
mod listen;
mod metrics;
mod planted;
#[cfg(feature = "etcd")]
mod replica;
mod service;
mod store;

use std::{mem::ManuallyDrop, process::ExitCode};

use clap::Parser;

fn main() -> ExitCode {
    let flags = flags::Flags::parse();
    flags.log.start_logging();
    // Dropping the runtime would wait for a store that is still loading, or that hangs.
    let runtime = tokio::runtime::Runtime::new().map(ManuallyDrop::new).map_err(anyhow::Error::from);
    cidrd::program::exit_code(runtime.and_then(|runtime| runtime.block_on(service::run(flags))))
}
