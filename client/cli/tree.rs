//! `cidrctl tree`: ranges in address order, each under the one around it.

use std::{collections::HashMap, iter, num::NonZero};

use cidrd::{
    Allocation, AllocationQuery, Block, Cidr, Filter, Order, Pool,
    wire::{Encode, string},
};
use futures::TryStreamExt;
use serde_json::json;

use crate::{failure::Failure, listing::Listing, output, session::Session, tables};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cidrctl tree --depth 2\n  cidrctl tree 10.1.0.0/16")]
pub struct Flags {
    /// Show only the pools that overlap this, and the allocations there too
    #[arg(value_parser = Cidr::parse_block)]
    cidr: Option<Cidr>,
    /// Show only this many levels of pools, and no allocations
    #[arg(long, value_name = "N")]
    depth: Option<NonZero<usize>>,
}

struct Tree {
    listing: Listing,
    levels: usize,
    /// The ranges around the last row, outermost first.
    open: Vec<Cidr>,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let mut filter = Filter::space(&session.space);
    filter.address = flags.cidr;
    let pools = session.client.find_pools(&filter).await?.items;
    let mut ranges = ranges(&pools, flags.cidr).into_iter().peekable();
    let columns = "PREFIX NAME KIND BLOCK HELD FREE FULL [STATE] [DESCRIPTION]";
    let (listing, levels) =
        (Listing::new(session.out.format, "entries", columns), flags.depth.map_or(usize::MAX, NonZero::get));
    let mut tree = Tree { listing, levels, open: Vec::new() };

    if let (Some(cidr), None) = (flags.cidr, flags.depth) {
        let mut pages = session.client.allocation_pages(AllocationQuery::from(filter).order(Order::Address));
        while let Some(page) = pages.try_next().await? {
            for (allocation, block) in page.items.iter().filter_map(|it| Some((it, it.block(cidr.family())?))) {
                while let Some((range, pool)) = ranges.next_if(|&(range, _)| range <= block.cidr) {
                    tree.add_range(range, pool)?;
                }
                tree.add_block(block, allocation)?;
            }
        }
    }
    ranges.try_for_each(|(range, pool)| tree.add_range(range, pool))?;
    tree.listing.finish(json!({"entries": []}))
}

/// In address order. A child can have the very range of its parent, and then comes after it.
fn ranges(pools: &[Pool], within: Option<Cidr>) -> Vec<(Cidr, &Pool)> {
    let parents: HashMap<_, _> = pools.iter().map(|pool| (&pool.spec.name, pool.spec.parent.as_ref())).collect();
    let depth =
        |pool: &Pool| iter::successors(pool.spec.parent.as_ref(), |name| *parents.get(name)?).take(pools.len()).count();
    let mut ranges =
        Vec::from_iter(pools.iter().flat_map(|pool| pool.spec.ranges.iter().map(move |&range| (range, pool))));
    ranges.retain(|&(range, _)| within.is_none_or(|within| within.overlaps(range)));
    ranges.sort_by(|a, b| a.0.cmp(&b.0).then_with(|| depth(a.1).cmp(&depth(b.1))));
    ranges
}

impl Tree {
    fn depth_of(&mut self, cidr: Cidr) -> usize {
        while self.open.pop_if(|range| !range.contains(cidr)).is_some() {}
        self.open.len()
    }

    fn add_range(&mut self, range: Cidr, Pool { spec, usage, .. }: &Pool) -> Result<(), Failure> {
        let depth = self.depth_of(range);
        self.open.push(range);
        let Some(usage) = usage.iter().find(|usage| usage.family == range.family()).filter(|_| depth < self.levels)
        else {
            return Ok(());
        };
        let others = spec.ranges.iter().filter(|&&other| other != range && other.family() == range.family()).count();
        let is_draining = spec.draining || spec.draining_ranges.contains(&range);
        let states = [("paused", spec.paused), ("draining", is_draining), ("conflict", usage.conflicts > 0)];
        let states = Vec::from_iter(states.into_iter().filter_map(|(state, holds)| holds.then_some(state)));
        let row = || {
            vec![
                format!("{}{range}", "  ".repeat(depth)),
                // The figures are those of all its ranges of the family.
                if others == 0 { spec.name.clone() } else { format!("{} (+{others})", spec.name) },
                spec.kind.to_string(),
                format!("/{}", usage.prefix_length),
                usage.held.to_string(),
                tables::count(&usage.free),
                string(usage.fullness().map(tables::percent)),
                states.join(","),
                spec.description.clone(),
            ]
        };
        let data = || {
            json!({
                "cidr": range, "depth": depth, "kind": spec.kind, "name": spec.name, "states": states,
                "description": spec.description, "usage": output::json(&usage.encode()),
            })
        };
        self.listing.push(row, data)
    }

    fn add_block(&mut self, block: &Block, Allocation { owner, description, .. }: &Allocation) -> Result<(), Failure> {
        let (depth, states) = (self.depth_of(block.cidr), Vec::from_iter(block.conflict.then_some("conflict")));
        let row = || {
            let start = [format!("{}{}", "  ".repeat(depth), block.cidr), owner.clone(), "held".into()];
            [&start[..], &[const { String::new() }; 4], &[states.join(","), description.clone()]].concat()
        };
        let data = || {
            json!({
                "cidr": block.cidr, "depth": depth, "kind": "held", "name": owner, "states": states,
                "description": description,
            })
        };
        self.listing.push(row, data)
    }
}
