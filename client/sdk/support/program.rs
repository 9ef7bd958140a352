//! What this package's programs have in common: flags, logs, signals and exits.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    time::Duration,
};

use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::{Client, Credentials, CredentialsError, Endpoint};

pub const DEFAULT_SERVER: &str = "http://127.0.0.1:7431";

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct LogFlags {
    /// How to write logs to stderr
    #[arg(long, env = "CIDRD_LOG_FORMAT", default_value = "text", global = true)]
    log_format: LogFormat,
    /// error, warn, info, debug or trace
    #[arg(long, env = "CIDRD_LOG_LEVEL", default_value = "info", value_name = "LEVEL", global = true)]
    log_level: tracing::Level,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogFlags {
    pub fn start_logging(&self) {
        // Libraries stay quiet: the programs report their failures, with more context.
        let filter = EnvFilter::new(format!("off,cidrd={}", self.log_level));
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
            LogFormat::Json => logs.json().flatten_event(true).init(),
        }
    }
}

/// Takes over SIGTERM and SIGINT now, and resolves when one arrives.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Checks the value of `--cluster-name`, which becomes part of the names of pools and owners.
pub fn cluster_name(text: &str) -> anyhow::Result<String> {
    let (name, plain) = (text.trim(), |c: char| c.is_ascii_alphanumeric());
    anyhow::ensure!(
        name.starts_with(plain) && name.len() <= 128 && name.chars().all(|c| plain(c) || "-_.".contains(c)),
        "must be up to 128 letters, digits, \"-\", \"_\" and \".\""
    );
    Ok(name.into())
}

/// Parses the value of a flag that is a duration.
pub fn period(text: &str) -> anyhow::Result<Duration> {
    let period = super::text::parse_duration(text)?;
    anyhow::ensure!(
        (Duration::from_millis(10)..=Duration::from_hours(24)).contains(&period),
        "must be from 10ms to 24h"
    );
    Ok(period)
}

/// A client for the server that the flags name.
pub fn client(server: &Endpoint, credentials: Credentials) -> Result<Client, CredentialsError> {
    credentials.warning(server).iter().for_each(|warning| tracing::warn!("{warning}"));
    Client::with_credentials(server.clone(), credentials)
}

/// Logs why a daemon could not go on.
pub fn exit_code(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
