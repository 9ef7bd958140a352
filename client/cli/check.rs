//! `cidrctl check`.

use std::time::{Duration, SystemTime};

use cidrd::{Allocation, Filter, Pool, cidr_index::CidrIndex};
use serde::Serialize;

use crate::{failure::Failure, session::Session, tables, terminal::table};

#[derive(clap::Args)]
#[command(after_help = "Looks at every space. Exits with 1 on a finding.\n\nExample:\n  cidrctl check --full-at 80")]
pub struct Flags {
    /// The percentage from which a pool is nearly full
    #[arg(long, default_value_t = 90, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(1..=100))]
    full_at: u8,
    /// Report the allocations that expire within this time
    #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = humantime::parse_duration)]
    expires_within: Duration,
}

#[derive(Serialize)]
struct Finding {
    kind: &'static str,
    space: String,
    subject: String,
    detail: String,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let pools = session.client.list_pools(None).await?.items;
    let allocations = session.client.list_allocations(&Filter::all_spaces()).await?.items;
    let mut findings: Vec<_> = allocations.chunk_by(|a, b| a.space == b.space).flat_map(of_space).collect();
    findings.extend(allocations.iter().filter_map(|allocation| expiring(allocation, &pools, flags.expires_within)));
    findings.extend(pools.iter().flat_map(|pool| of_pool(pool, flags.full_at)));
    let text = || {
        if findings.is_empty() {
            return format!("no findings in {} pool(s) and {} allocation(s)\n", pools.len(), allocations.len());
        }
        let rows =
            findings.iter().map(|it| vec![it.kind.into(), it.space.clone(), it.subject.clone(), it.detail.clone()]);
        table([tables::header("FINDING SPACE SUBJECT DETAIL")].into_iter().chain(rows))
    };
    let shown = session.out.show(text, || serde_json::json!({"findings": findings}));
    if findings.is_empty() { shown } else { Err(Failure::Findings(findings.len())) }
}

fn of_space(allocations: &[Allocation]) -> Vec<Finding> {
    let blocks =
        || allocations.iter().flat_map(|allocation| allocation.blocks.iter().map(move |block| (allocation, block)));
    let conflicting: CidrIndex<_> =
        blocks().filter(|(_, block)| block.conflict).map(|(it, block)| (block.cidr, &it.owner)).collect();
    let mut findings = Vec::new();
    for (allocation, block) in blocks() {
        let mut found = |kind, detail| {
            findings.push(Finding { kind, space: allocation.space.clone(), subject: allocation.owner.clone(), detail })
        };
        if let Some((theirs, other)) =
            conflicting.overlapping(block.cidr).find(|(_, owner)| ***owner != allocation.owner)
        {
            found("conflict", format!("{} overlaps {theirs} of {other}", block.cidr));
        }
        if block.pool.is_none() && allocation.source(block.cidr.family()).is_none() {
            found("outside-pools", format!("{} is in no pool", block.cidr));
        }
    }
    findings
}

fn expiring(allocation: &Allocation, pools: &[Pool], within: Duration) -> Option<Finding> {
    let expiry =
        allocation.expiry.filter(|it| it.time.duration_since(SystemTime::now()).unwrap_or_default() < within)?;
    let mut paused = pools.iter().map(|pool| &pool.spec).filter(|spec| spec.paused && spec.space == allocation.space);
    if paused.any(|spec| allocation.blocks.iter().any(|block| block.pool.as_ref() == Some(&spec.name))) {
        return None;
    }
    let detail = format!("{} expires at {}", cidrd::wire::listed(allocation.cidrs()), tables::time(expiry.time));
    Some(Finding { kind: "expires-soon", space: allocation.space.clone(), subject: allocation.owner.clone(), detail })
}

fn of_pool(Pool { spec, usage, .. }: &Pool, full_at: u8) -> Vec<Finding> {
    let finding = |kind, detail| Finding { kind, space: spec.space.clone(), subject: spec.name.clone(), detail };
    let paused = spec.paused.then(|| finding("paused", "it makes no grants until `cidrctl pool resume`".into()));
    let nearly_full = usage.iter().filter_map(|usage| {
        let share = usage.fullness().filter(|share| share * 100.0 >= f64::from(full_at))?;
        let left = format!("{} /{} block(s) left", tables::count(&usage.free), usage.prefix_length);
        Some(finding("nearly-full", format!("{} is {} full, with {left}", usage.family, tables::percent(share))))
    });
    paused.into_iter().chain(nearly_full).collect()
}
