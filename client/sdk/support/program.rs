//! What this package's programs have in common: logs, signals and exits.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    time::{Duration, SystemTime},
};

use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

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

/// For a time from which something holds. Shown in whole seconds, it must not be shown as earlier than it is.
pub fn rounded_up(time: SystemTime) -> SystemTime {
    time + Duration::from_nanos(999_999_999)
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
