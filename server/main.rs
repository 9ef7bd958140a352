//! `cidrd`, the server.

mod access;
mod address;
mod backup;
mod engine;
mod flags;
#[cfg(test)]
#[path = "../tests/fuzz/driver.rs"]
mod fuzzer;
mod grpc;
mod json;
mod ledger;
mod metrics;
mod monitor;
mod net;
mod replica;
mod router;
mod run;
mod service;
mod store;
mod web;

use std::{mem::ManuallyDrop, process::ExitCode};

use clap::{CommandFactory, FromArgMatches};

/// With the C library's, a fifth of the server's time goes to allocating memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let matches = flags::Flags::command().get_matches();
    let flags = flags::Flags::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    flags.log.start_logging();
    flags.warn_of_ignored(&matches);
    // Dropping the runtime would wait for a store that is still loading, or that hangs.
    let runtime = tokio::runtime::Runtime::new().map(ManuallyDrop::new).map_err(anyhow::Error::from);
    cidrd::program::exit_code(runtime.and_then(|runtime| runtime.block_on(run::run(flags))))
}
