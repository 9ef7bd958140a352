//! `cidrctl pool`.

pub mod awaited;
mod flags;
mod list;
mod moving;
mod slice;

use cidrd::{Pool, PoolField, PoolSpec, SavedPool, UpdatePoolRequest, pool_document::add_missing, wire::Encode};
use clap::{Args, Subcommand};
use futures::{StreamExt, TryStreamExt, stream};

use self::flags::{Create, Range, Update, by_form, check_ranges, remove};
use crate::{
    failure::Failure,
    output::{Format, json},
    session::{AT_ONCE, Session},
    spreadsheet::write_pools,
    tables,
    terminal::{escaped, note},
};

#[derive(Subcommand)]
pub enum Command {
    /// Create a pool
    #[command(after_help = "Examples:
  cidrctl pool create pods 10.32.0.0/12 fd00:10::/48 --ipv6-prefix-length 80
  cidrctl pool create vlan 192.168.7.0/24 --kind addresses --gateway 192.168.7.1
  cidrctl pool create team-a --parent pods --carve ipv4/16
  cidrctl pool create site-a 10.32.0.0/14 --parent pods --absorb
  cidrctl pool create web 192.168.7.20-192.168.7.59 --parent vlan")]
    Create(Box<Create>),
    /// Show a pool's usage and settings
    Get { name: String },
    /// List pools with their usage
    List(list::Flags),
    /// Change a pool; what is held stays held
    #[command(after_help = "Examples:
  cidrctl pool update pods --add-range 10.64.0.0/14
  cidrctl pool update pods --exclude 10.32.0.0-10.32.3.255 --cooldown 1h")]
    Update(Box<Update>),
    /// Stop new grants from some ranges, or from the whole pool
    #[command(after_help = "Example:\n  cidrctl pool drain pods 10.32.0.0/12")]
    Drain { name: String, ranges: Vec<Range> },
    /// End a drain, of some ranges or of the whole pool; on a paused pool, end only the pause
    Reopen { name: String, ranges: Vec<Range> },
    /// End a pause, as after a restore; a drain goes on
    #[command(after_help = "Examples:\n  cidrctl pool resume pods\n  cidrctl pool resume --all --all-spaces")]
    Resume(Resume),
    /// Delete an empty pool
    Delete { name: String },
    /// Remove a level: the pool's children, allocations and exclusions go to its parent
    Dissolve { name: String },
}

#[derive(Args)]
pub struct Resume {
    #[arg(required_unless_present = "all")]
    name: Option<String>,
    /// Every paused pool of the space
    #[arg(long, conflicts_with = "name")]
    all: bool,
    /// With --all: those of every space
    #[arg(short = 'A', long, requires = "all", conflicts_with = "name")]
    pub all_spaces: bool,
    /// Even if some Nodes have not recorded their addresses since a restore. Be sure that they are off.
    /// With a name, also during a move from whereabouts
    #[arg(long)]
    force: bool,
}

pub async fn run(session: &Session, command: Command) -> Result<(), Failure> {
    match command {
        Command::Create(flags) => {
            let request = flags.request(session).await?;
            if request.reservation.is_some() {
                session.require_support("a pool made from a reservation").await?;
            }
            if !request.spec.description.is_empty() {
                session.require_support("a description").await?;
            }
            show_saved(session, &session.client.create_pool(request).await?)
        }
        Command::Get { name } => {
            let pool = session.pool(&name).await?;
            if session.out.format == Format::Csv {
                return write_pools(&[pool]);
            }
            let nodes = awaited::nodes(session, &pool.spec).await?;
            session.out.show(
                || tables::pool_in_full(&pool) + &awaited::text(&nodes),
                || awaited::with_nodes(json(&pool.encode()), &nodes),
            )
        }
        Command::List(flags) => list::run(session, flags).await,
        Command::Update(flags) => {
            let pool = session.pool(&flags.name).await?;
            flags.check(session, &pool.spec).await?;
            let mut request = UpdatePoolRequest::new(pool.spec.clone(), []);
            (request.allow_stranded_blocks, request.absorb) = (flags.allow_stranded_blocks, flags.absorb);
            flags.apply(&mut request.spec)?;
            save(session, pool, request).await
        }
        Command::Drain { name, ranges } => {
            let drain = |spec: &mut PoolSpec| {
                spec.draining |= ranges.is_empty();
                let (cidrs, spans) = by_form(&ranges);
                spans.into_iter().try_for_each(|span| slice::drain(spec, span))?;
                add_missing(&mut spec.draining_ranges, cidrs);
                Ok(())
            };
            edit(session, &name, &ranges, drain).await
        }
        Command::Reopen { name, ranges } => {
            let reopen = |spec: &mut PoolSpec| {
                // Reopening after a restore must not undo a drain.
                if ranges.is_empty() && !std::mem::take(&mut spec.paused) {
                    if std::mem::take(&mut spec.draining) {
                        note("this ends the pool's drain; to end only a pause, use `pool resume`");
                    }
                } else if spec.draining {
                    note("the pool is still draining; reopen it again, without ranges, to end that");
                }
                let (cidrs, spans) = by_form(&ranges);
                remove("draining ranges", &mut spec.draining_ranges, &cidrs)?;
                spans.into_iter().try_for_each(|span| slice::reopen(spec, span))
            };
            edit(session, &name, &ranges, reopen).await
        }
        Command::Resume(Resume { name: Some(name), force, .. }) => {
            let pool = session.pool(&name).await?;
            let mut request = UpdatePoolRequest::new(pool.spec.clone(), []);
            request.spec.paused = false;
            if force { send(session, pool, request).await } else { save(session, pool, request).await }
        }
        Command::Resume(flags) => resume_all(session, flags).await,
        Command::Delete { name } => {
            session.client.delete_pool(&session.space, &name, None).await?;
            session.note_dry_run();
            session.out.show(|| format!("pool {} deleted\n", escaped(&name)), || serde_json::json!({"deleted": name}))
        }
        Command::Dissolve { name } => {
            session.client.dissolve_pool(&session.space, &name, None).await?;
            session.note_dry_run();
            session.out.show(|| format!("pool {} dissolved\n", escaped(&name)), || serde_json::json!({"deleted": name}))
        }
    }
}

async fn resume_all(session: &Session, Resume { all_spaces, force, .. }: Resume) -> Result<(), Failure> {
    let paused = session.client.list_pools(None).await?.items.into_iter().filter(|pool| pool.spec.paused);
    let (chosen, others): (Vec<_>, Vec<_>) = paused.partition(|pool| all_spaces || pool.spec.space == session.space);
    // Even with --force, which is given for hosts that are off and says nothing of whereabouts.
    let objections = Vec::from_iter(chosen.iter().filter_map(|pool| moving::objection(&pool.spec)));
    let chosen = Vec::from_iter(chosen.into_iter().filter(|pool| moving::objection(&pool.spec).is_none()));
    let lists = chosen.iter().filter(|_| !force).map(|pool| awaited::nodes(session, &pool.spec));
    let lists: Vec<_> = stream::iter(lists).buffered(AT_ONCE).try_collect().await?;
    chosen.iter().zip(lists).try_for_each(|(pool, nodes)| awaited::refuse_if_any(&pool.spec, &nodes))?;
    let resume = |mut pool: Pool| {
        pool.spec.paused = false;
        let mut request = UpdatePoolRequest::new(pool.spec, [PoolField::Paused]);
        // With it, this is still the store whose Nodes have reported.
        request.revision = Some(pool.revision);
        session.client.update_pool(request)
    };
    let resumed: Vec<_> = stream::iter(chosen).map(resume).buffered(AT_ONCE).map_ok(|it| it.pool).try_collect().await?;
    objections.iter().for_each(note);
    let none = if objections.is_empty() { "no pool was paused\n" } else { "no pool was resumed\n" };
    if !others.is_empty() {
        note(format_args!("{} pool(s) of other spaces stay paused; --all-spaces resumes them too", others.len()));
    }
    session.note_dry_run();
    session.out.show(
        || if resumed.is_empty() { none.into() } else { tables::pools(&resumed) },
        || serde_json::json!({"pools": Vec::from_iter(resumed.iter().map(|pool| json(&pool.encode())))}),
    )
}

async fn edit(
    session: &Session,
    name: &str,
    ranges: &[Range],
    change: impl FnOnce(&mut PoolSpec) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let pool = session.pool(name).await?;
    check_ranges(session, &pool.spec, ranges).await?;
    let mut request = UpdatePoolRequest::new(pool.spec.clone(), []);
    change(&mut request.spec)?;
    save(session, pool, request).await
}

async fn save(session: &Session, pool: Pool, request: UpdatePoolRequest) -> Result<(), Failure> {
    if !request.spec.paused {
        awaited::check(session, &pool.spec).await?;
    }
    send(session, pool, request).await
}

/// Sends what the request's settings change. It fails if the pool has changed since it was read.
async fn send(session: &Session, pool: Pool, mut request: UpdatePoolRequest) -> Result<(), Failure> {
    if request.spec.description != pool.spec.description {
        session.require_support("a description").await?;
    }
    (request.fields, request.reparent) =
        (pool.spec.differences(&request.spec), pool.spec.parent != request.spec.parent);
    if request.fields.is_empty() && !request.reparent {
        note("unchanged");
        return session.out.show(|| tables::pools(std::slice::from_ref(&pool)), || json(&pool.encode()));
    }
    request.revision = Some(pool.revision);
    show_saved(session, &session.client.update_pool(request).await?)
}

fn show_saved(session: &Session, saved: &SavedPool) -> Result<(), Failure> {
    saved.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    session.note_dry_run();
    session.out.show(|| tables::pools(std::slice::from_ref(&saved.pool)), || json(&saved.pool.encode()))
}
