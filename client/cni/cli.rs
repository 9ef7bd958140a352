//! The commands that a person or the chart runs.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use cidrd::{program::exit_code, wire::listed};
use clap::Parser;

use crate::{adopt, daemon, error::Error};

/// A CNI IPAM plugin. A container runtime runs it with CNI_COMMAND set; the commands below are for operators
#[derive(Parser)]
#[command(name = "cidrd-cni", version)]
enum Command {
    /// Record the addresses of this host's running pods, and its blocks or its bridge's address
    ///
    /// Run it on every host after a restore, or when moving from another IPAM plugin. It is safe to repeat, and works
    /// on a paused pool. It exits with 1 if anything could not be read or recorded.
    Adopt {
        /// A .conf or .conflist file whose ipam type is cidrd-cni
        network_config: PathBuf,
        /// The runtime's cached results [default: /var/lib/cni/results and /var/lib/cni/multus/results]
        results_dir: Option<PathBuf>,
    },
    /// Connect this Node's plugin to the server, free what leaks, and record its addresses again after a restore
    Daemon(Box<daemon::Flags>),
    /// Copy this program into a folder
    Install {
        /// The runtime's plugin folder, such as /opt/cni/bin
        dir: PathBuf,
        /// Keep running afterwards, as a DaemonSet's container must
        #[arg(long)]
        and_wait: bool,
    },
}

pub async fn run() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Adopt { network_config, results_dir } => {
            adopt::run(&network_config, results_dir.as_deref()).await.map(|report| print_report(&report))
        }
        Command::Daemon(flags) => return exit_code(run_daemon(*flags).await),
        Command::Install { dir, and_wait } => install(&dir, and_wait).await.map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        say(&format!("error: {error}"));
        ExitCode::FAILURE
    })
}

async fn run_daemon(flags: daemon::Flags) -> anyhow::Result<()> {
    flags.log.start_logging();
    if let Some(folder) = &flags.install {
        install(folder, false).await?;
    }
    daemon::run(flags).await
}

fn print_report(report: &adopt::Report) -> ExitCode {
    report.errors.iter().for_each(|error| say(&format!("error: {error}")));
    if !report.blocks.is_empty() {
        say(&format!("the server has the host's {}", listed(&report.blocks)));
    }
    report.gateways.iter().for_each(|gateway| say(&format!("the server has the gateway {gateway}")));
    let found_none = report.attachments == 0 && report.errors.is_empty();
    let hint = if found_none { "; if pods are running, give the folder of their results" } else { "" };
    say(&format!("adopted {} attachment(s){hint}", report.attachments));
    if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// The copy is renamed into place, so that a runtime never runs half of it.
async fn install(folder: &Path, and_wait: bool) -> Result<(), Error> {
    let (path, draft) = (folder.join("cidrd-cni"), folder.join(".cidrd-cni.new"));
    let copy = || {
        fs::copy("/proc/self/exe", &draft)?;
        File::open(&draft)?.sync_all()?;
        fs::rename(&draft, &path)
    };
    copy().map_err(Error::io(&path))?;
    say("installed");
    if and_wait { std::future::pending().await } else { Ok(()) }
}

fn say(line: &str) {
    io::stderr().write_all(format!("{line}\n").as_bytes()).ok();
}
