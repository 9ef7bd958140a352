//! Tests that drive the real programs. Those that need outside programs or root are ignored; `tests/run` runs them.

mod access;
mod agent;
#[cfg(feature = "aws")]
mod agent_aws;
mod agent_conflicts;
mod agent_connection;
mod agent_flags;
#[cfg(feature = "gcp")]
mod agent_gce;
mod agent_host_prefix;
mod agent_pools;
mod agent_repair;
mod api;
mod backup;
mod chart;
mod chart_real;
mod chart_values;
mod cli;
mod cli_apply;
mod cli_changes;
mod cli_files;
mod cli_import;
mod cli_interposed;
mod cli_questions;
mod cli_warnings;
mod cni;
mod cni_adopt;
mod cni_blocks;
mod cni_gateway;
mod cni_host_local;
mod cni_leaks;
mod cni_outage;
mod cni_real;
mod damage;
mod durability;
mod examples;
mod expiry;
mod faults;
mod history;
mod install;
mod layers;
mod links;
mod monitoring;
mod overload;
mod readme;
#[cfg(feature = "etcd")]
mod replicas;
mod reshape;
mod server;
mod static_build;
mod support;
mod switch_over;
mod task_pages;
mod tls;
mod transactions;
mod tutorial;
