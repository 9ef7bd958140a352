//! `cidrctl release`.

use cidrd::{Filter, ReleaseOutcome, ReleaseRequest, Selector, wire::Encode};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::{
    allocate::Precondition,
    failure::Failure,
    input,
    output::json,
    session::{AT_ONCE, Session},
    tables,
    terminal::{counting, escaped, note},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cidrctl release web-01
  cidrctl release --selector 'env=staging,rack in (a,b)'")]
pub struct Flags {
    #[arg(required_unless_present = "selector")]
    owner: Option<String>,
    /// Free every allocation whose labels match; shows them and asks first
    #[arg(short = 'l', long, conflicts_with_all = ["owner", "uid", "revision"])]
    selector: Option<Selector>,
    /// With --selector: only those in this pool
    #[arg(long, conflicts_with = "owner", value_parser = input::name)]
    pool: Option<String>,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    precondition: Precondition,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    if let Some(selector) = flags.selector {
        let mut filter = Filter::space(&session.space).selector(selector);
        filter.pool = flags.pool;
        return release_matching(session, &filter, flags.yes).await;
    }
    let owner = flags.owner.unwrap_or_default();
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
    // Most likely a shell variable that was never set.
    if filter.selector.is_empty() {
        return Err(Failure::input("the selector is empty, and would match every allocation"));
    }
    let matching = session.client.list_allocations(filter).await?.items;
    if !(is_confirmed || session.dry_run || matching.is_empty()) {
        input::confirm(&format!("{}Release these {} allocation(s)?", tables::allocations(&matching), matching.len()))?;
    }
    let bar = counting("releasing", matching.len());
    // Each carries the revision that was shown, so nothing that changed since is freed.
    let releases =
        stream::iter(&matching).map(|shown| session.client.release(ReleaseRequest::of(shown))).buffered(AT_ONCE);
    let (mut freed, mut changed) = (Vec::new(), Vec::new());
    for outcome in releases.inspect_ok(|_| bar.inc(1)).try_collect::<Vec<_>>().await? {
        match outcome {
            ReleaseOutcome::Released(allocation) => freed.push(allocation),
            ReleaseOutcome::Stale(allocation) => changed.push(allocation.owner),
            _ => {}
        }
    }
    drop(bar);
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
