//! `cidrctl apply`: pools from a YAML file. Pools that the file does not name are left alone.

use std::path::PathBuf;

use cidrd::{
    Client, CreatePoolRequest, Pool, PoolSpec, Reason, SavedPool, UpdatePoolRequest,
    pool_document::{PoolDocument, Unchangeable, setting},
};
use serde::{Deserialize, Serialize};

use crate::{
    failure::Failure,
    input,
    session::Session,
    tables,
    terminal::{escaped, note},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make the pools match a YAML file
    Apply(Flags),
}

impl Command {
    pub fn only_reads(&self) -> bool {
        !matches!(self, Self::Apply(_))
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  cidrctl apply -f pools.yaml --dry-run

  pools:
    - name: pods
      ranges: [10.32.0.0/12, \"fd00:10::/48\"]
      cooldown: 10m
    - name: team-a
      parent: pods
      carve: [ipv4/16]")]
pub struct Flags {
    /// A YAML file, or - for stdin
    #[arg(short, long)]
    file: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    pools: Vec<PoolDocument>,
}

#[derive(Clone)]
enum Step {
    Create(CreatePoolRequest),
    Update(Box<Pool>, UpdatePoolRequest),
    Keep(PoolSpec),
}

#[derive(Serialize)]
struct Applied {
    space: String,
    name: String,
    action: &'static str,
    changes: Vec<String>,
}

pub async fn run(session: &Session, Command::Apply(flags): Command) -> Result<(), Failure> {
    let in_file = |problem: String| Failure::input(format!("{}: {problem}", flags.file.display()));
    let documents = serde_saphyr::from_multiple::<File>(&input::read_text(&flags.file)?);
    let documents = documents.map_err(|error| in_file(error.without_snippet().to_string()))?;
    let mut steps = Vec::new();
    for mut declared in documents.into_iter().flat_map(|document| document.pools) {
        let space = declared.space.get_or_insert_with(|| session.space.clone());
        let current = session.client.get_pool(space, &declared.name).await?;
        steps.push(Step::new(declared, current).map_err(|error| in_file(error.to_string()))?);
    }
    let steps = parents_first(steps).map_err(in_file)?;
    if steps.iter().any(|step| !matches!(step, Step::Keep(_)) && !step.spec().description.is_empty()) {
        session.require_support("a description").await?;
    }

    // Everything is tried first, so that a mistake late in the file leaves the earlier pools alone too.
    let trial = session.client.clone().validate_only(true);
    let mut outcomes = Vec::new();
    for step in &steps {
        let parent_changes = steps.iter().any(|other| step.is_child_of(other) && !matches!(other, Step::Keep(_)));
        outcomes.push(match step.send(&trial).await {
            Err(error) if parent_changes && depends_on_parent(&error) => None,
            tried => tried
                .inspect_err(|_| note(format_args!("pool {} is refused, and nothing was changed", step.spec().name)))?,
        });
    }
    if !session.dry_run {
        for (step, outcome) in steps.iter().zip(&mut outcomes) {
            let stopped =
                |_: &_| note(format_args!("pool {} is refused; those before it were applied", step.spec().name));
            *outcome = step.send(&session.client).await.inspect_err(stopped)?;
        }
    }
    let applied: Vec<_> = steps.iter().zip(outcomes).map(|(step, saved)| step.report(saved)).collect();
    session.note_dry_run();
    let lines = |it: &Applied| {
        let changes = it.changes.iter().map(|change| format!("  {}\n", escaped(change)));
        format!("pool {} {}\n{}", it.name, it.action, changes.collect::<String>())
    };
    session.out.show(|| applied.iter().map(lines).collect(), || serde_json::json!({"pools": applied}))
}

fn depends_on_parent(error: &cidrd::Error) -> bool {
    error.metadata("field").is_none_or(|field| field == "ranges")
        && !error.is_unavailable()
        && error.reason() != Reason::PoolOverlap
}

impl Step {
    fn new(declared: PoolDocument, current: Option<Pool>) -> Result<Self, Unchangeable> {
        let Some(current) = current else { return Ok(Self::Create(declared.into())) };
        Ok(match UpdatePoolRequest::between(&current, declared.applied_to(&current.spec)?) {
            Some(request) => Self::Update(current.into(), request),
            None => Self::Keep(current.spec),
        })
    }

    fn spec(&self) -> &PoolSpec {
        match self {
            Self::Create(request) => &request.spec,
            Self::Update(_, request) => &request.spec,
            Self::Keep(spec) => spec,
        }
    }

    fn is_child_of(&self, other: &Self) -> bool {
        self.spec().space == other.spec().space && self.spec().parent.as_ref() == Some(&other.spec().name)
    }

    async fn send(&self, client: &Client) -> Result<Option<SavedPool>, cidrd::Error> {
        match self.clone() {
            Self::Create(request) => client.create_pool(request).await.map(Some),
            Self::Update(_, request) => client.update_pool(request).await.map(Some),
            Self::Keep(_) => Ok(None),
        }
    }

    fn report(&self, saved: Option<SavedPool>) -> Applied {
        let spec = saved.as_ref().map_or(self.spec(), |saved| &saved.pool.spec);
        for warning in saved.iter().flat_map(|saved| &saved.warnings) {
            note(format_args!("warning: pool {}: {warning}", spec.name));
        }
        let setting = |field| format!("{field}: {}", setting(spec, field));
        let (action, changes) = match self {
            Self::Create(_) => ("created", PoolSpec::default().differences(spec).into_iter().map(setting).collect()),
            Self::Update(before, _) => ("updated", tables::differences(&before.spec, spec)),
            Self::Keep(_) => ("unchanged", Vec::new()),
        };
        Applied { space: spec.space.clone(), name: spec.name.clone(), action, changes }
    }
}

/// Orders the steps, and checks what the server cannot see in one pool alone.
fn parents_first(mut waiting: Vec<Step>) -> Result<Vec<Step>, String> {
    // A carve must not take what a later pool names.
    waiting.sort_by_key(|step| matches!(step, Step::Create(request) if !request.carve.is_empty()));
    let mut ordered = Vec::<Step>::new();
    while let Some(at) = waiting.iter().position(|step| !waiting.iter().any(|other| step.is_child_of(other))) {
        let step = waiting.remove(at);
        let spec = step.spec();
        for other in ordered.iter().map(Step::spec).filter(|other| other.space == spec.space) {
            let overlap = spec.ranges.iter().find(|range| other.ranges.iter().any(|theirs| theirs.overlaps(**range)));
            if other.name == spec.name {
                return Err(format!("pool {} stands twice", spec.name));
            } else if let Some(range) = overlap.filter(|_| other.parent == spec.parent) {
                return Err(format!("{range} of pool {} overlaps pool {}", spec.name, other.name));
            }
        }
        ordered.push(step);
    }
    match waiting.first() {
        Some(step) => Err(format!("pool {} is its own ancestor", step.spec().name)),
        None if ordered.is_empty() => Err("it declares no pools".into()),
        None => Ok(ordered),
    }
}
