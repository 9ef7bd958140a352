//! `cidrctl pool`.

use std::{net::IpAddr, time::Duration};

use cidrd::{
    Cidr, CreatePoolRequest, Family, PoolField, PoolKind, PoolSpec, SavedPool, Selector, Span, Strategy,
    UpdatePoolRequest, parse_address,
    pool_document::{add_missing, parse_size},
    proto,
    wire::Encode,
};
use clap::{Args, Subcommand};

use crate::{
    failure::Failure,
    input,
    output::json,
    session::Session,
    tables,
    terminal::{escaped, note},
};

#[derive(Subcommand)]
pub enum Command {
    /// Create a pool
    #[command(after_help = "Examples:
  cidrctl pool create pods 10.32.0.0/12 fd00:10::/48 --ipv6-prefix-length 80
  cidrctl pool create vlan 192.168.7.0/24 --kind addresses --gateway 192.168.7.1
  cidrctl pool create team-a --parent pods --carve ipv4/16")]
    Create(Box<Create>),
    /// Show a pool's usage and settings
    Get { name: String },
    /// List pools with their usage
    List {
        /// Those of every space
        #[arg(short = 'A', long)]
        all_spaces: bool,
    },
    /// Change a pool; what is held stays held
    #[command(after_help = "Examples:
  cidrctl pool update pods --add-range 10.64.0.0/14
  cidrctl pool update pods --exclude 10.32.0.0-10.32.3.255 --cooldown 1h")]
    Update(Box<Update>),
    /// Stop new grants from some ranges, or from the whole pool
    #[command(after_help = "Example:\n  cidrctl pool drain pods 10.32.0.0/12")]
    Drain { name: String, ranges: Vec<Cidr> },
    /// End a drain, of some ranges or of the whole pool; on a paused pool, end only the pause
    Reopen { name: String, ranges: Vec<Cidr> },
    /// End a pause, as after a restore; a drain goes on
    #[command(after_help = "Examples:\n  cidrctl pool resume pods\n  cidrctl pool resume --all --all-spaces")]
    Resume(Resume),
    /// Delete an empty pool
    Delete { name: String },
}

#[derive(Args)]
pub struct Create {
    name: String,
    #[arg(value_name = "CIDR", value_delimiter = ',', required_unless_present = "carve")]
    ranges: Vec<Cidr>,
    /// blocks, or addresses for single addresses
    #[arg(long, default_value = "blocks")]
    kind: PoolKind,
    /// The pool to carve the ranges from
    #[arg(long, value_name = "POOL", value_parser = input::name)]
    parent: Option<String>,
    /// Have the server choose a range of this size from the parent
    #[arg(long, value_name = "FAMILY/LENGTH", value_parser = parse_size, value_delimiter = ',', requires = "parent")]
    carve: Vec<(Family, u8)>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
pub struct Resume {
    #[arg(required_unless_present = "all")]
    name: Option<String>,
    /// Every paused pool of the space
    #[arg(long, conflicts_with = "name")]
    all: bool,
    /// With --all: those of every space
    #[arg(short = 'A', long, requires = "all")]
    pub all_spaces: bool,
}

#[derive(Args)]
pub struct Update {
    name: String,
    /// Add a range
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    add_range: Vec<Cidr>,
    /// Remove a range that is empty, or that an added one covers
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    remove_range: Vec<Cidr>,
    /// Remove a range although it holds blocks; they stay held, outside the pool
    #[arg(long)]
    allow_stranded_blocks: bool,
    /// Remove an exclusion
    #[arg(long, value_name = "SPAN", value_delimiter = ',')]
    remove_exclusion: Vec<Span>,
    /// Remove a gateway
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = parse_address)]
    remove_gateway: Vec<IpAddr>,
    /// Remove a label
    #[arg(long, value_name = "KEY")]
    remove_label: Vec<String>,
    /// Forget the agent that manages the pool, so that it is an operator's
    #[arg(long)]
    unmanage: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
struct Settings {
    /// The default IPv4 block size [default: 24]
    #[arg(long, value_name = "N")]
    ipv4_prefix_length: Option<u8>,
    /// The default IPv6 block size [default: 64]
    #[arg(long, value_name = "N")]
    ipv6_prefix_length: Option<u8>,
    /// Never grant this address, CIDR or FIRST-LAST
    #[arg(long, value_name = "SPAN", value_delimiter = ',')]
    exclude: Vec<Span>,
    /// In an address pool: a range's gateway. One outside the ranges serves those that have none
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = parse_address)]
    gateway: Vec<IpAddr>,
    /// rotate reuses a freed block last; pack keeps large blocks whole [default: rotate]
    #[arg(long)]
    strategy: Option<Strategy>,
    /// How long a freed block goes only to its last owner
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    cooldown: Option<Duration>,
    /// May be chosen for requests that name no pool
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    auto_select: Option<bool>,
    /// The requests that it may be chosen for, as a label selector
    #[arg(long)]
    selector: Option<Selector>,
    /// Higher is chosen first
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Make no grants until resumed
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    paused: Option<bool>,
    /// Set a label
    #[arg(long, value_name = "KEY=VALUE", value_parser = input::label)]
    label: Vec<(String, String)>,
    /// Free text; '' removes it
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

impl Settings {
    fn apply(self, spec: &mut PoolSpec) {
        spec.ipv4_prefix_length = self.ipv4_prefix_length.or(spec.ipv4_prefix_length);
        spec.ipv6_prefix_length = self.ipv6_prefix_length.or(spec.ipv6_prefix_length);
        add_missing(&mut spec.exclusions, self.exclude);
        add_missing(&mut spec.gateways, self.gateway);
        spec.strategy = self.strategy.unwrap_or(spec.strategy);
        spec.cooldown = self.cooldown.unwrap_or(spec.cooldown);
        spec.auto_select = self.auto_select.unwrap_or(spec.auto_select);
        spec.selector = self.selector.unwrap_or(spec.selector.clone());
        spec.priority = self.priority.unwrap_or(spec.priority);
        spec.paused = self.paused.unwrap_or(spec.paused);
        spec.description = self.description.unwrap_or(spec.description.clone());
        input::labels(self.label).iter().for_each(|(key, value)| spec.labels.insert(key, value));
    }
}

pub async fn run(session: &Session, command: Command) -> Result<(), Failure> {
    match command {
        Command::Create(flags) => {
            let mut request = CreatePoolRequest::from(PoolSpec::new(flags.name, flags.ranges));
            (request.spec.space, request.spec.kind, request.spec.parent) =
                (session.space.clone(), flags.kind, flags.parent);
            request.carve = flags.carve;
            flags.settings.apply(&mut request.spec);
            if !request.spec.description.is_empty() {
                session.require_support("a description").await?;
            }
            show_saved(session, &session.client.create_pool(request).await?)
        }
        Command::Get { name } => {
            let pool = session.pool(&name).await?;
            session.out.show(|| tables::pool_in_full(&pool), || json(&pool.encode()))
        }
        Command::List { all_spaces } => {
            let list = session.client.list_pools((!all_spaces).then_some(&session.space)).await?;
            let (revision, epoch) = (list.revision.number(), list.revision.epoch().to_owned());
            let pools = list.items.iter().map(Encode::encode).collect();
            session.out.show(
                || tables::pools(&list.items),
                || json(&proto::ListPoolsResponse { pools, revision, epoch, ..Default::default() }),
            )
        }
        Command::Update(flags) => {
            edit(session, &flags.name.clone(), flags.allow_stranded_blocks, |spec| flags.apply(spec)).await
        }
        Command::Drain { name, ranges } => {
            let drain = |spec: &mut PoolSpec| {
                spec.draining |= ranges.is_empty();
                add_missing(&mut spec.draining_ranges, ranges);
                Ok(())
            };
            edit(session, &name, false, drain).await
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
                remove("draining ranges", &mut spec.draining_ranges, &ranges)
            };
            edit(session, &name, false, reopen).await
        }
        Command::Resume(Resume { name: Some(name), .. }) => {
            let resume = |spec: &mut PoolSpec| {
                spec.paused = false;
                Ok(())
            };
            edit(session, &name, false, resume).await
        }
        Command::Resume(flags) => resume_all(session, flags.all_spaces).await,
        Command::Delete { name } => {
            session.client.delete_pool(&session.space, &name, None).await?;
            session.note_dry_run();
            session.out.show(|| format!("pool {} deleted\n", escaped(&name)), || serde_json::json!({"deleted": name}))
        }
    }
}

async fn resume_all(session: &Session, all_spaces: bool) -> Result<(), Failure> {
    let paused = session.client.list_pools(None).await?.items.into_iter().filter(|pool| pool.spec.paused);
    let (chosen, others): (Vec<_>, Vec<_>) = paused.partition(|pool| all_spaces || pool.spec.space == session.space);
    let mut resumed = Vec::new();
    for mut pool in chosen {
        pool.spec.paused = false;
        resumed.push(session.client.update_pool(UpdatePoolRequest::new(pool.spec, [PoolField::Paused])).await?.pool);
    }
    if !others.is_empty() {
        note(format_args!("{} pool(s) of other spaces stay paused; --all-spaces resumes them too", others.len()));
    }
    session.note_dry_run();
    session.out.show(
        || if resumed.is_empty() { "no pool was paused\n".into() } else { tables::pools(&resumed) },
        || serde_json::json!({"pools": Vec::from_iter(resumed.iter().map(|pool| json(&pool.encode())))}),
    )
}

impl Update {
    fn apply(self, spec: &mut PoolSpec) -> Result<(), Failure> {
        remove("ranges", &mut spec.ranges, &self.remove_range)?;
        remove("exclusions", &mut spec.exclusions, &self.remove_exclusion)?;
        remove("gateways", &mut spec.gateways, &self.remove_gateway)?;
        add_missing(&mut spec.ranges, self.add_range);
        for missing in self.remove_label.iter().filter(|key| spec.labels.get(key).is_none()) {
            note(format_args!("warning: the pool has no label {missing:?} to remove"));
        }
        spec.labels = spec.labels.iter().filter(|(key, _)| !self.remove_label.iter().any(|gone| gone == key)).collect();
        spec.management.take_if(|_| self.unmanage);
        self.settings.apply(spec);
        Ok(())
    }
}

/// Reads, changes and writes a pool. The write fails if the pool has changed meanwhile.
async fn edit(
    session: &Session,
    name: &str,
    allow_stranded_blocks: bool,
    change: impl FnOnce(&mut PoolSpec) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let pool = session.pool(name).await?;
    let mut wanted = pool.spec.clone();
    change(&mut wanted)?;
    if wanted.description != pool.spec.description {
        session.require_support("a description").await?;
    }
    let Some(mut request) = UpdatePoolRequest::between(&pool, wanted) else {
        note("unchanged");
        return session.out.show(|| tables::pools(std::slice::from_ref(&pool)), || json(&pool.encode()));
    };
    request.allow_stranded_blocks = allow_stranded_blocks;
    show_saved(session, &session.client.update_pool(request).await?)
}

fn show_saved(session: &Session, saved: &SavedPool) -> Result<(), Failure> {
    saved.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    session.note_dry_run();
    session.out.show(|| tables::pools(std::slice::from_ref(&saved.pool)), || json(&saved.pool.encode()))
}

fn remove<T: PartialEq + std::fmt::Display>(what: &str, list: &mut Vec<T>, items: &[T]) -> Result<(), Failure> {
    if let Some(missing) = items.iter().find(|item| !list.contains(item)) {
        return Err(Failure::NotFound(format!(
            "{missing} is not one of the pool's {what}: [{}]",
            cidrd::wire::listed(&*list)
        )));
    }
    list.retain(|item| !items.contains(item));
    Ok(())
}
