//! `cidrctl`, the command line for operators. One file has each verb; only this one prints errors.

mod adopt;
mod allocate;
mod apply;
mod backup;
mod check;
mod failure;
mod history;
mod input;
mod list;
mod map;
mod output;
mod pool;
mod release;
mod spreadsheet;
mod tables;

use std::{process::ExitCode, time::Duration};

use cidrd::{Client, DEFAULT_SPACE, Endpoint, program::DEFAULT_SERVER};
use clap::{CommandFactory, Parser, Subcommand};

use crate::{
    failure::{EXIT_CODES, Failure},
    output::{Format, Output},
};

const EXAMPLES: &str = "Examples:
  cidrctl pool create pods 10.32.0.0/12 fd00:10::/48
  cidrctl allocate web-01 --pool pods
  cidrctl whois 10.32.0.7 --at '3 days ago'
  cidrctl export backup.jsonl";

/// Changes, inspects and backs up the address plan of a cidrd server.
#[derive(Parser)]
#[command(name = "cidrctl", version, after_help = format!("{EXAMPLES}\n\n{EXIT_CODES}"))]
struct Flags {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: GlobalFlags,
    #[command(flatten)]
    credentials: cidrd::Credentials,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
struct GlobalFlags {
    /// The cidrd server
    #[arg(long, global = true, env = "CIDRD_SERVER", default_value = DEFAULT_SERVER, value_name = "URL")]
    server: Endpoint,
    /// The routing domain
    #[arg(long, global = true, env = "CIDRD_SPACE", default_value = DEFAULT_SPACE, value_name = "NAME")]
    #[arg(value_parser = input::name)]
    space: String,
    /// How to print results; csv is for allocations only
    #[arg(short, long, global = true, env = "CIDRD_OUTPUT", default_value = "table", value_name = "FORMAT")]
    output: Format,
    /// Check and show a change, but do not make it
    #[arg(long, global = true, env = "CIDRD_DRY_RUN", value_parser = clap::builder::BoolishValueParser::new())]
    dry_run: bool,
    /// How long one call may take, retries included
    #[arg(long, global = true, env = "CIDRD_TIMEOUT", default_value = "5s", value_name = "DURATION")]
    #[arg(value_parser = humantime::parse_duration)]
    timeout: Duration,
}

#[derive(Subcommand)]
enum Command {
    /// Create, show, change and delete pools
    #[command(subcommand, visible_alias = "pools")]
    Pool(pool::Command),
    /// Make the pools match a YAML file
    Apply(apply::Flags),
    /// Grant an owner blocks, or show those that it already has
    Allocate(allocate::Flags),
    /// Record blocks that are already in use, one owner's or a spreadsheet's
    Adopt(adopt::Flags),
    /// Free an owner's blocks, or those of all that a selector matches
    Release(release::Flags),
    /// Show what an owner holds
    Get(list::GetFlags),
    /// List allocations
    List(list::Flags),
    /// Find who holds an address, now or at a given time
    Whois(list::WhoisFlags),
    /// List past changes
    History(history::Flags),
    /// Print changes as they happen
    Watch(history::WatchFlags),
    /// Draw a pool's held, free, cooling and excluded space
    Map(map::Flags),
    /// Report conflicts, blocks outside every pool, and paused or nearly full pools
    Check(check::Flags),
    /// Write a backup of every space
    Export(backup::ExportFlags),
    /// Restore a backup into an empty server
    Import(backup::ImportFlags),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(cidrctl completions bash)")]
    Completions { shell: clap_complete::Shell },
}

/// What every verb works with.
pub struct Session {
    client: Client,
    space: String,
    out: Output,
    dry_run: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Flags { command, global, credentials } = Flags::parse();
    let outcome = async {
        let client = Client::with_credentials(global.server, credentials).map_err(Failure::input)?;
        let client = client.with_deadline(global.timeout).validate_only(global.dry_run);
        let space = cidrd::wire::decode_space(&global.space);
        run(&Session { client, space, out: Output::new(global.output), dry_run: global.dry_run }, command).await
    };
    match outcome.await {
        Ok(()) | Err(Failure::ClosedPipe) => ExitCode::SUCCESS,
        Err(failure) => {
            failure.lines().iter().for_each(|line| output::note(format_args!("error: {line}")));
            failure.exit_code().into()
        }
    }
}

async fn run(session: &Session, command: Command) -> Result<(), Failure> {
    let gives_allocations =
        matches!(command, Command::List(_) | Command::Get(_) | Command::Whois(_) | Command::Allocate(_));
    if session.out.format == Format::Csv && !gives_allocations {
        return Err(Failure::input("-o csv is for list, get, whois and allocate; use table, json or yaml"));
    }
    match command {
        Command::Pool(command) => pool::run(session, command).await,
        Command::Apply(flags) => apply::run(session, flags).await,
        Command::Allocate(flags) => allocate::run(session, flags).await,
        Command::Adopt(flags) => adopt::run(session, flags).await,
        Command::Release(flags) => release::run(session, flags).await,
        Command::Get(flags) => list::get(session, flags).await,
        Command::List(flags) => list::run(session, flags).await,
        Command::Whois(flags) => list::whois(session, flags).await,
        Command::History(flags) => history::run(session, flags).await,
        Command::Watch(flags) => history::watch(session, flags).await,
        Command::Map(flags) => map::run(session, flags).await,
        Command::Check(flags) => check::run(session, flags).await,
        Command::Export(flags) => backup::export(session, flags).await,
        Command::Import(flags) => backup::import(session, flags).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Flags::command(), "cidrctl", &mut script);
            output::write(&script)
        }
    }
}

impl Session {
    /// Says, where results do not go, that a change was only tried.
    fn note_dry_run(&self) {
        if self.dry_run {
            output::note("dry run: nothing was changed");
        }
    }

    async fn pool(&self, name: &str) -> Result<cidrd::Pool, Failure> {
        let missing = || Failure::NotFound(format!("there is no pool {name:?} in space {:?}", self.space));
        self.client.get_pool(&self.space, name).await?.ok_or_else(missing)
    }
}
