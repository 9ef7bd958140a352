//! `cidrctl plan`: the server's pools and reservations, as the file that `apply` reads.

use std::collections::BTreeSet;

use cidrd::{DEFAULT_SPACE, Pool, PoolKind, PoolSpec, pool_document::PoolDocument};
use clap::{ArgMatches, parser::ValueSource};
use serde::Serialize;

use super::{
    comparison,
    declared::key,
    file::{self, Reservation},
    mark,
};
use crate::{
    failure::Failure,
    output::{Format, Output},
    session::Session,
};

/// On the pools that an agent makes for each host. It would not take back one that a file made.
const HOST_POOL_LABEL: &str = "cidrd.io/host-prefix";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cidrctl plan >plan.yaml
  cidrctl plan --space blue")]
pub struct Flags {
    /// Print every space, which is the default unless a space is given
    #[arg(short = 'A', long)]
    all_spaces: bool,
    /// Print the file's JSON Schema instead
    #[arg(long, conflicts_with = "all_spaces")]
    schema: bool,
    #[command(flatten)]
    space_is_given: SpaceIsGiven,
}

/// Tells `--space default` from no `--space`.
struct SpaceIsGiven(bool);

impl clap::FromArgMatches for SpaceIsGiven {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.value_source("space") != Some(ValueSource::DefaultValue)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}

impl clap::Args for SpaceIsGiven {
    fn augment_args(command: clap::Command) -> clap::Command {
        command
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        command
    }
}

/// It has no `name`: it may hold what several files made, and must not prune in the name of one.
#[derive(Serialize)]
struct Printed {
    pools: Vec<PoolDocument>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    reservations: Vec<Reservation>,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let chosen = Some(session.out.format).filter(|format| matches!(format, Format::Json | Format::Yaml));
    let out = |usual| Output::new(chosen.unwrap_or(usual));
    if flags.schema {
        return out(Format::Json).show(String::new, file::schema);
    }
    let only = (flags.space_is_given.0 && !flags.all_spaces).then_some(&*session.space);
    let pools = session.client.list_pools(only).await?.items;
    let mut reserved = comparison::reservations(session, only).await?;
    reserved.sort_by_cached_key(|held| (held.space.clone(), held.cidrs().min()));

    // Without its space, an entry would land in whichever one this shell is set to.
    let named = |space: String| (space != DEFAULT_SPACE || session.space != DEFAULT_SPACE).then_some(space);
    let reservations = reserved.into_iter().map(|held| Reservation {
        blocks: held.cidrs().collect(),
        labels: (&mark::without(&held.labels)).into(),
        space: named(held.space),
        owner: held.owner,
        description: held.description,
    });
    let pools = documents(pools).map(|pool| PoolDocument { space: pool.space.and_then(named), ..pool });
    let printed = Printed { pools: pools.collect(), reservations: reservations.collect() };
    out(Format::Yaml).show(String::new, || serde_json::json!(printed))
}

/// In address order, so that children follow their parent.
fn documents(pools: Vec<Pool>) -> impl Iterator<Item = PoolDocument> {
    let is_of_host = |spec: &PoolSpec| spec.management.is_some() && spec.labels.get(HOST_POOL_LABEL).is_some();
    let mut specs = Vec::from_iter(pools.into_iter().map(|pool| pool.spec).filter(|spec| !is_of_host(spec)));
    let subnets = specs.iter().filter(|spec| spec.kind == PoolKind::Addresses).map(|spec| key(&spec.space, &spec.name));
    let subnets = BTreeSet::from_iter(subnets);
    specs.sort_by_cached_key(|spec| (spec.space.clone(), spec.ranges.iter().min().copied(), spec.parent.is_some()));
    specs.into_iter().map(move |mut spec| {
        let is_slice = spec.parent.as_ref().is_some_and(|parent| subnets.contains(&key(&spec.space, parent)));
        spec.labels = mark::without(&spec.labels);
        PoolDocument::describing(spec, is_slice)
    })
}
