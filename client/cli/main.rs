//! `cidrctl`, the command line for operators. One file has each verb; only this one prints errors.

mod adopt;
mod allocate;
mod apply;
mod backup;
mod bulk;
mod check;
mod failure;
mod forecast;
mod free;
#[cfg(test)]
#[path = "../../tests/fuzz/driver.rs"]
mod fuzzer;
mod history;
mod input;
mod list;
mod listing;
mod map;
mod output;
mod pool;
mod release;
mod session;
mod spreadsheet;
mod tables;
mod terminal;
mod transfer;
mod tree;
mod update;
mod whois;

use std::{process::ExitCode, time::Duration};

use cidrd::{Client, DEFAULT_SPACE, Endpoint, program::DEFAULT_SERVER};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand, parser::ValueSource};

use crate::{
    failure::{EXIT_CODES, Failure},
    output::{Format, Output},
    session::Session,
    terminal::note,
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
    /// How to print results; csv is for allocations and pools
    #[arg(short, long, global = true, env = "CIDRD_OUTPUT", default_value = "table", value_name = "FORMAT")]
    output: Format,
    /// Check and show a change, but do not make it
    #[arg(long, global = true, env = "CIDRD_DRY_RUN", value_parser = clap::builder::BoolishValueParser::new())]
    dry_run: bool,
    /// How long one call may take, retries included
    #[arg(long, global = true, env = "CIDRD_TIMEOUT", default_value = "5s", value_name = "DURATION")]
    #[arg(value_parser = cidrd::text::parse_duration)]
    timeout: Duration,
}

#[derive(Subcommand)]
enum Command {
    /// Create, show, change and delete pools
    #[command(subcommand, visible_alias = "pools")]
    Pool(pool::Command),
    #[command(flatten)]
    Plan(apply::Command),
    /// Grant an owner blocks, or show those that it already has
    Allocate(allocate::Flags),
    /// Record blocks that are already in use, one owner's or a spreadsheet's
    Adopt(adopt::Flags),
    /// Change an allocation's labels, description or expiry
    Update(update::Flags),
    /// Hand an owner's blocks to another owner
    Transfer(transfer::Flags),
    /// Free an owner's blocks, or those of many owners at once
    Release(release::Flags),
    /// Show what an owner holds
    Get(list::GetFlags),
    /// List allocations
    List(list::Flags),
    /// Find who holds an address, now or at a given time, or what it is if nobody does
    Whois(whois::Flags),
    /// Show how the pools nest, with their usage, and the allocations inside a CIDR
    Tree(tree::Flags),
    /// Find room in a pool or inside a CIDR
    Free(free::Flags),
    /// Tell when each pool will run full, from its growth so far
    Forecast(forecast::Flags),
    /// List past changes
    History(history::Flags),
    /// Print changes as they happen
    Watch(history::WatchFlags),
    /// Draw a pool's held, free, cooling and excluded space
    Map(map::Flags),
    /// Report conflicts, blocks outside every pool, what expires soon, and paused or nearly full pools
    Check(check::Flags),
    /// Write a backup of every space
    Export(backup::ExportFlags),
    /// Restore a backup into an empty server
    Import(backup::ImportFlags),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(cidrctl completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let matches = Flags::command().get_matches();
    let Flags { command, global, credentials } = Flags::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    warn_of_unused_flags(&command, &matches);
    credentials.warning(&global.server).iter().for_each(|warning| note(format_args!("warning: {warning}")));
    let outcome = async {
        let client = Client::with_credentials(global.server, credentials).map_err(Failure::input)?;
        let client = client.with_deadline(global.timeout).validate_only(global.dry_run);
        let space = cidrd::wire::decode_space(&global.space);
        run(&Session { client, space, out: Output::new(global.output), dry_run: global.dry_run }, command).await
    };
    match outcome.await {
        Ok(()) | Err(Failure::ClosedPipe) => ExitCode::SUCCESS,
        Err(failure) => {
            failure.lines().iter().for_each(|line| note(format_args!("error: {line}")));
            failure.exit_code().into()
        }
    }
}

async fn run(session: &Session, command: Command) -> Result<(), Failure> {
    let has_csv = matches!(
        command,
        Command::List(_)
            | Command::Get(_)
            | Command::Whois(_)
            | Command::Allocate(_)
            | Command::Update(_)
            | Command::Transfer(_)
            | Command::Pool(pool::Command::List(_) | pool::Command::Get { .. })
    );
    if session.out.format == Format::Csv && !has_csv {
        return Err(Failure::input(
            "-o csv is for list, get, whois, allocate, update, transfer, pool list and pool get; use table, json or yaml",
        ));
    }
    match command {
        Command::Pool(command) => pool::run(session, command).await,
        Command::Plan(command) => apply::run(session, command).await,
        Command::Allocate(flags) => allocate::run(session, flags).await,
        Command::Adopt(flags) => adopt::run(session, flags).await,
        Command::Update(flags) => update::run(session, flags).await,
        Command::Transfer(flags) => transfer::run(session, flags).await,
        Command::Release(flags) => release::run(session, flags).await,
        Command::Get(flags) => list::get(session, flags).await,
        Command::List(flags) => list::run(session, flags).await,
        Command::Whois(flags) => whois::run(session, flags).await,
        Command::Tree(flags) => tree::run(session, flags).await,
        Command::Free(flags) => free::run(session, flags).await,
        Command::Forecast(flags) => forecast::run(session, flags).await,
        Command::History(flags) => history::run(session, flags).await,
        Command::Watch(flags) => history::watch(session, flags).await,
        Command::Map(flags) => map::run(session, flags).await,
        Command::Check(flags) => check::run(session, flags).await,
        Command::Export(flags) => backup::export(session, flags).await,
        Command::Import(flags) => backup::import(session, flags).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Flags::command(), "cidrctl", &mut script);
            terminal::write(&script)
        }
    }
}

/// Global flags are accepted by every command, and some mean nothing to it. Those from the environment pass quietly.
fn warn_of_unused_flags(command: &Command, matches: &ArgMatches) {
    let verb =
        std::iter::successors(Some(matches), |it| it.subcommand().map(|(_, inner)| inner)).last().unwrap_or(matches);
    let has_all_spaces = matches!(verb.try_get_one::<bool>("all_spaces"), Ok(Some(true)));
    let only_reads = match command {
        Command::Pool(command) => matches!(command, pool::Command::Get { .. } | pool::Command::List(_)),
        Command::Plan(command) => command.only_reads(),
        _ => !matches!(
            command,
            Command::Allocate(_)
                | Command::Adopt(_)
                | Command::Update(_)
                | Command::Transfer(_)
                | Command::Release(_)
                | Command::Import(_)
        ),
    };
    let covers_every_space = matches!(command, Command::Check(_) | Command::Export(_) | Command::Import(_));
    for (flag, is_unused, why) in [
        ("dry_run", only_reads, "changes nothing on the server"),
        ("space", has_all_spaces || covers_every_space, "covers every space"),
        ("output", matches!(command, Command::Export(_) | Command::Completions { .. }), "has one format"),
    ] {
        if is_unused && matches.value_source(flag) == Some(ValueSource::CommandLine) {
            note(format_args!("warning: --{} has no effect, since this command {why}", flag.replace('_', "-")));
        }
    }
}
