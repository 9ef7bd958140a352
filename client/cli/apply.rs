//! `cidrctl apply`: pools from a YAML file. Pools that the file does not name are left alone.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, time::Duration};

use cidrd::{
    Cidr, Client, CreatePoolRequest, Family, Pool, PoolField, PoolKind, PoolSpec, Reason, SavedPool, Selector, Span,
    Strategy, UpdatePoolRequest, wire::listed,
};
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use crate::{
    failure::Failure,
    input,
    pool::add,
    session::Session,
    tables,
    terminal::{escaped, note},
};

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
struct Document {
    pools: Vec<Declared>,
}

/// A key that is left out means its default, but for `paused`, which a restore sets for a reason.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Declared {
    name: String,
    space: Option<String>,
    kind: Option<PoolKind>,
    parent: Option<String>,
    ranges: Option<Vec<Cidr>>,
    #[serde(default, deserialize_with = "sizes")]
    carve: Vec<(Family, u8)>,
    ipv4_prefix_length: Option<u8>,
    ipv6_prefix_length: Option<u8>,
    exclusions: Option<Vec<Span>>,
    gateways: Option<Vec<IpAddr>>,
    draining_ranges: Option<Vec<Cidr>>,
    draining: Option<bool>,
    paused: Option<bool>,
    strategy: Option<Strategy>,
    #[serde(default, deserialize_with = "duration")]
    cooldown: Duration,
    auto_select: Option<bool>,
    selector: Option<Selector>,
    priority: Option<i32>,
    labels: Option<BTreeMap<String, String>>,
}

fn sizes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(Family, u8)>, D::Error> {
    Vec::<String>::deserialize(deserializer)?.iter().map(|text| input::carve(text).map_err(D::Error::custom)).collect()
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    humantime::parse_duration(&String::deserialize(deserializer)?)
        .map_err(|error| D::Error::custom(format!("cooldown: {error}")))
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

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let in_file = |problem: String| Failure::input(format!("{}: {problem}", flags.file.display()));
    let documents = serde_saphyr::from_multiple::<Document>(&input::read_text(&flags.file)?);
    let documents = documents.map_err(|error| in_file(error.without_snippet().to_string()))?;
    let mut steps = Vec::new();
    for declared in documents.into_iter().flat_map(|document| document.pools) {
        let space = declared.space.as_deref().map_or(session.space.clone(), cidrd::wire::decode_space);
        let current = session.client.get_pool(&space, &declared.name).await?;
        steps.push(declared.step(space, current).map_err(in_file)?);
    }
    let steps = parents_first(steps).map_err(in_file)?;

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

impl Declared {
    fn step(self, space: String, current: Option<Pool>) -> Result<Step, String> {
        let mut spec = PoolSpec::new(self.name.trim(), self.ranges.unwrap_or_default());
        (spec.space, spec.kind, spec.parent) = (space, self.kind.unwrap_or_default(), self.parent);
        (spec.ipv4_prefix_length, spec.ipv6_prefix_length) = (self.ipv4_prefix_length, self.ipv6_prefix_length);
        spec.exclusions = self.exclusions.unwrap_or_default();
        spec.gateways = self.gateways.unwrap_or_default();
        spec.draining_ranges = self.draining_ranges.clone().unwrap_or_default();
        spec.draining = self.draining.unwrap_or_default();
        spec.paused = self.paused.unwrap_or(current.as_ref().is_some_and(|pool| pool.spec.paused));
        spec.strategy = self.strategy.unwrap_or_default();
        spec.cooldown = self.cooldown;
        spec.auto_select = self.auto_select.unwrap_or_default();
        spec.selector = self.selector.unwrap_or_default();
        spec.priority = self.priority.unwrap_or_default();
        spec.labels = self.labels.into_iter().flatten().collect();
        let Some(current) = current else {
            let mut request = CreatePoolRequest::from(spec);
            request.carve = self.carve;
            return Ok(Step::Create(request));
        };

        let was = &current.spec;
        let is_parent_hidden = spec.parent.is_some() && was.parent.as_deref() == Some(cidrd::OUT_OF_SCOPE);
        if was.kind != spec.kind || (was.parent != spec.parent && !is_parent_hidden) {
            return Err(format!(
                "pool {}: kind and parent cannot change; delete the pool, and create it anew",
                spec.name
            ));
        }
        for (family, length) in self.carve {
            let is_carved = |range: &&Cidr| {
                (range.family(), range.prefix_length()) == (family, length) && !spec.ranges.contains(range)
            };
            let changed = || {
                format!(
                    "pool {}: carve applies only to a new pool, and it has {}; give ranges",
                    spec.name,
                    listed(&was.ranges)
                )
            };
            spec.ranges.push(*was.ranges.iter().find(is_carved).ok_or_else(changed)?);
        }
        spec.copy_field(PoolField::Management, was);
        if let Some(management) = &was.management {
            add(&mut spec.ranges, management.ranges.iter().copied());
            add(&mut spec.exclusions, management.exclusions.iter().copied());
            spec.ipv4_prefix_length = spec.ipv4_prefix_length.or(was.ipv4_prefix_length);
            spec.ipv6_prefix_length = spec.ipv6_prefix_length.or(was.ipv6_prefix_length);
            if self.draining_ranges.is_none() {
                add(&mut spec.ranges, was.draining_ranges.iter().copied());
                spec.draining_ranges.clone_from(&was.draining_ranges);
            }
        }
        Ok(match UpdatePoolRequest::between(&current, spec) {
            Some(request) => Step::Update(current.into(), request),
            None => Step::Keep(current.spec),
        })
    }
}

impl Step {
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
        let setting = |field| format!("{field}: {}", tables::setting(spec, field));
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
