//! `cidrctl release`.

use cidrd::{Filter, Operation, Outcome, ReleaseOutcome, ReleaseRequest, Selector, wire::Encode};
use serde_json::json;

use crate::{
    allocate::Precondition,
    bulk::Bulk,
    failure::Failure,
    input,
    output::json,
    session::Session,
    tables,
    terminal::{escaped, note},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cidrctl release web-01
  cidrctl release --owner-prefix node/west/
  cidrctl release --pool pods --selector 'env=staging,rack in (a,b)'

--owner-prefix, --pool and --selector combine: all must match. They show what they would free, and ask first.")]
#[command(group = clap::ArgGroup::new("many").multiple(true).conflicts_with_all(["owner", "uid", "revision", "epoch"]))]
pub struct Flags {
    #[arg(required_unless_present = "many")]
    owner: Option<String>,
    /// Free every allocation whose labels match
    #[arg(short = 'l', long, group = "many")]
    selector: Option<Selector>,
    /// Free every allocation whose owner starts so
    #[arg(long, group = "many", value_name = "PREFIX", value_parser = input::name)]
    owner_prefix: Option<String>,
    /// Free every allocation that has a block in this pool
    #[arg(long, group = "many", value_parser = input::name)]
    pool: Option<String>,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    precondition: Precondition,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let Some(owner) = flags.owner else {
        // Most likely a shell variable that was never set.
        if flags.selector.as_ref().is_some_and(Selector::is_empty) {
            return Err(Failure::input("the selector is empty, and would match every allocation"));
        }
        let mut filter = Filter::space(&session.space).selector(flags.selector.unwrap_or_default());
        (filter.pool, filter.owner_prefix) = (flags.pool, flags.owner_prefix);
        return release_matching(session, &filter, flags.yes).await;
    };
    let mut request = ReleaseRequest::new(&owner).space(&session.space);
    (request.revision, request.uid) = (flags.precondition.revision(), flags.precondition.uid);
    let outcome = session.client.release(request).await?;
    let text = match &outcome {
        ReleaseOutcome::Released(freed) => format!("released {} of {owner}", cidrd::wire::listed(freed.cidrs())),
        ReleaseOutcome::Stale(held) => {
            let uid = held.uid.as_deref().unwrap_or_default();
            return Err(Failure::Conflict(format!(
                "nothing was released: {owner:?} is at revision {} with uid {uid:?}",
                held.revision
            )));
        }
        _ => format!("{owner} holds nothing"),
    };
    session.note_dry_run();
    session.out.show(|| escaped(&text) + "\n", || json(&outcome.encode()))
}

async fn release_matching(session: &Session, filter: &Filter, is_confirmed: bool) -> Result<(), Failure> {
    let matching = session.client.list_allocations(filter).await?.items;
    if let Some(pool) = &filter.pool {
        let spread = matching.iter().filter(|it| it.blocks.iter().any(|block| block.pool != filter.pool)).count();
        if spread > 0 {
            note(format_args!("warning: {spread} of these also hold a block outside the pool, which is freed too"));
        }
        if matching.is_empty() && session.client.get_pool(&session.space, pool).await?.is_none() {
            note(format_args!("warning: there is no pool {pool:?} in space {:?}", session.space));
        }
    }
    // Each carries the revision that was shown, so nothing that changed since is freed.
    let releases: Vec<Operation> = matching.iter().map(|shown| ReleaseRequest::of(shown).into()).collect();
    let owner = |at: usize| matching.get(at).map(|shown| shown.owner.clone()).unwrap_or_default();
    let bulk = Bulk::plan(session, &releases, &owner).await?;
    if !(is_confirmed || session.dry_run || matching.is_empty()) {
        input::confirm(&format!("{}Release these {} allocation(s)?", tables::allocations(&matching), matching.len()))?;
    }
    let (mut freed, mut changed) = (Vec::new(), Vec::new());
    for outcome in bulk.run(session, "releasing").await? {
        match outcome {
            Outcome::Release(ReleaseOutcome::Released(allocation)) => freed.push(allocation),
            Outcome::Release(ReleaseOutcome::Stale(allocation)) => changed.push(allocation.owner),
            _ => {}
        }
    }
    session
        .out
        .allocations(&freed, || json!({"released": Vec::from_iter(freed.iter().map(|it| json(&it.encode())))}))?;
    note(format_args!("{} {} allocation(s)", if session.dry_run { "would release" } else { "released" }, freed.len()));
    match &changed[..] {
        [] => Ok(()),
        owners => {
            Err(Failure::Conflict(format!("these changed meanwhile, and were not released: {}", owners.join(", "))))
        }
    }
}
