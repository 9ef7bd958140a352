//! `cidrctl apply`, `diff` and `plan`: the address plan as a file.
//!
//! `apply` and `diff` read the file (`declared`) and the server (`comparison`), and work out the same `changes`. Only
//! `apply` goes on to send them.

mod changes;
mod comparison;
mod cooling;
mod declared;
mod file;
#[cfg(test)]
mod fuzz;
mod guards;
mod mark;
mod plan;
mod pools;
mod report;
mod reservations;
mod transaction;
mod yaml;

use std::{collections::BTreeMap, path::PathBuf};

use self::{
    changes::Changes,
    comparison::{Comparison, Options},
    report::Report,
};
use crate::{failure::Failure, session::Session, terminal::note};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make the pools and reservations match a YAML file, in one transaction
    Apply(ApplyFlags),
    /// Show how the server differs from a YAML file, and exit with 1 if it does
    Diff(DiffFlags),
    /// Print the pools and reservations as the file that apply reads
    Plan(plan::Flags),
}

impl Command {
    pub fn only_reads(&self) -> bool {
        !matches!(self, Self::Apply(_))
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  cidrctl apply -f plan.yaml --prune --dry-run

  name: company
  pools:
    - name: pods
      ranges: [10.32.0.0/12, \"fd00:10::/48\"]
      cooldown: 10m
    - name: team-a
      parent: pods
      carve: [ipv4/16]
  reservations:
    - owner: vpn
      blocks: [10.47.0.0/16]")]
pub struct ApplyFlags {
    /// A YAML file, a folder of them, or - for stdin
    #[arg(short, long)]
    file: PathBuf,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cidrctl diff -f plan.yaml --prune")]
pub struct DiffFlags {
    /// A YAML file, a folder of them, or - for stdin
    #[arg(short, long)]
    file: PathBuf,
    /// Also show what this file made and no longer names
    #[arg(long)]
    prune: bool,
}

pub async fn run(session: &Session, command: Command) -> Result<(), Failure> {
    match command {
        Command::Apply(flags) => apply(session, flags).await,
        Command::Diff(flags) => diff(session, flags).await,
        Command::Plan(flags) => plan::run(session, flags).await,
    }
}

async fn apply(session: &Session, ApplyFlags { file, options }: ApplyFlags) -> Result<(), Failure> {
    let comparison = Comparison::read(session, &file, options).await?;
    let changes = changes(&comparison)?;
    guards::check(session, &changes).await?;
    let saved = transaction::run(session, &changes).await?;
    session.note_dry_run();
    Report::new(&changes, &saved).show(session, true)
}

/// It tries nothing on the server, so that a reader's token is enough.
async fn diff(session: &Session, DiffFlags { file, prune }: DiffFlags) -> Result<(), Failure> {
    let comparison = Comparison::read(session, &file, Options { prune, ..Options::default() }).await?;
    let mut report = Report::new(&changes(&comparison)?, &BTreeMap::new());
    let differences = report.keep_differences();
    match report.show(session, false) {
        // Also for `diff | head`, whose exit code a script may read.
        Ok(()) | Err(Failure::ClosedPipe) if differences > 0 => Err(Failure::Drift(differences)),
        shown => shown,
    }
}

fn changes(comparison: &Comparison) -> Result<Changes<'_>, Failure> {
    let changes = Changes::find(comparison)?;
    changes.warnings().iter().for_each(|warning| note(format_args!("warning: {warning}")));
    Ok(changes)
}
