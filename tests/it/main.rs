//! Tests that drive the real programs. Those that need outside programs or root are ignored; `tests/run` runs them.

mod agent;
mod agent_flags;
mod agent_host_prefix;
mod agent_pools;
mod agent_repair;
mod api;
mod backup;
mod cli;
mod cli_files;
mod durability;
mod history;
mod install;
mod readme;
mod server;
mod support;
mod switch_over;
