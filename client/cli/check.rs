//! `cidrctl check`.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use cidrd::{
    AllocationQuery, Filter, Pool,
    findings::{FULL_AT, Finding, LEAK_PREFIXES, conflicts, expiring, of_pool, outside_pools, suspected_leak},
    kubernetes::LEAK_LABEL,
};
use futures::TryStreamExt;
use serde_json::json;

use crate::{failure::Failure, listing::Listing, output::Format, session::Session, terminal::write};

#[derive(clap::Args)]
#[command(after_help = "Looks at every space. Exits with 1 on a finding.\n\nExample:\n  cidrctl check --full-at 80")]
pub struct Flags {
    /// The percentage from which a pool is nearly full
    #[arg(long, default_value_t = FULL_AT, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(1..=100))]
    full_at: u8,
    /// Report the allocations that expire within this time
    #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = cidrd::text::parse_duration)]
    expires_within: Duration,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let mut listing = Listing::new(session.out.format, "findings", "FINDING SPACE SUBJECT DETAIL");
    let pools = session.client.list_pools(None).await?.items;
    match report(session, &flags, &pools, &mut listing).await {
        // The exit code must tell of the findings, even if the reader has seen enough of them.
        Ok(()) | Err(Failure::ClosedPipe) => {}
        Err(failure) => return Err(failure),
    }
    match listing.count() {
        0 if session.out.format == Format::Table => {
            write(format!("no findings in {} pool(s)\n", pools.len()).as_bytes())
        }
        0 => listing.finish(json!({"findings": []})),
        count => {
            listing.finish(json!({"findings": []})).ok();
            Err(Failure::Findings(count))
        }
    }
}

async fn report(session: &Session, flags: &Flags, pools: &[Pool], listing: &mut Listing) -> Result<(), Failure> {
    let mut add = |it: Finding| {
        listing.push(|| vec![it.kind.into(), it.space.clone(), it.subject.clone(), it.detail.clone()], || json!(it))
    };
    let only = |narrow: &dyn Fn(&mut AllocationQuery)| {
        let mut query = AllocationQuery::from(Filter::all_spaces());
        narrow(&mut query);
        session.client.allocation_pages(query).map_ok(|page| page.items)
    };

    let conflicting = only(&|query| query.in_conflict = true).try_concat().await?;
    conflicting.chunk_by(|a, b| a.space == b.space).flat_map(|all| conflicts(all, true)).try_for_each(&mut add)?;

    let mut strays = only(&|query| query.outside_pools = true);
    while let Some(page) = strays.try_next().await? {
        page.iter().flat_map(outside_pools).try_for_each(&mut add)?;
    }

    let marked: cidrd::Selector = LEAK_LABEL.parse().map_err(|error| Failure::input(format!("{error}")))?;
    for prefix in LEAK_PREFIXES {
        let filter = Filter::all_spaces().owner_prefix(prefix).selector(marked.clone());
        let mut leaks = only(&|query| query.filter = filter.clone());
        while let Some(page) = leaks.try_next().await? {
            page.iter().map(suspected_leak).try_for_each(&mut add)?;
        }
    }

    // No grant outlives this, and a time much later cannot be sent.
    const LONGEST: Duration = Duration::from_hours(24 * 36_500);
    if !flags.expires_within.is_zero() {
        let paused = pools.iter().map(|pool| &pool.spec).filter(|spec| spec.paused);
        let paused = HashSet::from_iter(paused.map(|spec| (&*spec.space, &*spec.name)));
        let end = SystemTime::now() + flags.expires_within.min(LONGEST);
        let mut due = only(&|query| query.expires_before = Some(end));
        while let Some(page) = due.try_next().await? {
            page.iter().filter_map(|allocation| expiring(allocation, &paused)).try_for_each(&mut add)?;
        }
    }
    pools.iter().flat_map(|pool| of_pool(pool, flags.full_at)).try_for_each(add)
}
