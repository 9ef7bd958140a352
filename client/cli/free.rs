//! `cidrctl free`.

use std::num::NonZero;

use cidrd::{
    Cidr, Count, FreeBlock, FreeQuery, proto,
    wire::{Encode, string},
};
use futures::TryStreamExt;
use serde_json::Value;

use crate::{failure::Failure, input, listing::Listing, map, output::json, session::Session, tables, terminal::note};

/// An IPv6 pool can have more blocks of one size than could ever be printed.
const BLOCKS_OF_ONE_SIZE: usize = 1000;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cidrctl free --pool pods
  cidrctl free --within 10.0.0.0/8 --prefix-length 22 --limit 1")]
#[command(group = clap::ArgGroup::new("where").required(true).multiple(true))]
pub struct Flags {
    /// What this pool could grant
    #[arg(long, group = "where", value_parser = input::name)]
    pool: Option<String>,
    /// What is free inside this CIDR, in any pool or in none
    #[arg(long, group = "where", value_name = "CIDR")]
    within: Option<Cidr>,
    /// List every free block of this size, in place of the largest ones
    #[arg(long, value_name = "N", value_parser = prefix_length)]
    prefix_length: Option<u8>,
    /// Stop after this many [default: 1000 with --prefix-length, and otherwise all]
    #[arg(long, value_name = "N")]
    limit: Option<NonZero<usize>>,
}

fn prefix_length(text: &str) -> Result<u8, &'static str> {
    let length = text.trim().trim_start_matches('/').parse().ok();
    length.filter(|&length| length <= 128).ok_or("write a number from 0 to 128, such as 24")
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    if let (Some(pool), Some(_)) = (&flags.pool, flags.within) {
        map::windows(&session.pool(pool).await?.spec, flags.within)?;
    }
    let mut query = FreeQuery::new(&session.space);
    (query.pool, query.within, query.prefix_length) = (flags.pool, flags.within, flags.prefix_length);
    let limit = flags.limit.map(NonZero::get).or(query.prefix_length.map(|_| BLOCKS_OF_ONE_SIZE));
    let mut listing = Listing::new(session.out.format, "blocks", "BLOCK ADDRESSES POOL [STATE]");
    let (mut pages, mut whole, mut has_more) = (session.client.free_blocks(&query), Value::Null, false);
    while !has_more && let Some(page) = pages.try_next().await? {
        let room = limit.map_or(usize::MAX, |limit| limit - listing.count());
        page.items.iter().take(room).try_for_each(|block| listing.push(|| row(block), || json(&block.encode())))?;
        let (revision, epoch) = (page.revision.number(), page.revision.epoch().to_owned());
        whole = json(&proto::ListFreeBlocksResponse { revision, epoch, ..Default::default() });
        has_more = page.items.len() > room || page.items.len() == room && flags.limit.is_some();
    }
    let count = listing.count();
    listing.finish(whole)?;
    if count == 0 {
        note(
            query.prefix_length.map_or("nothing is free there".into(), |length| format!("no /{length} is free there")),
        );
    } else if has_more && flags.limit.is_none() {
        note(format_args!("these are the first {count}; --limit shows more"));
    }
    Ok(())
}

fn row(FreeBlock { cidr, pool, paused, .. }: &FreeBlock) -> Vec<String> {
    let addresses = Count::from(1).times_two_to_the(cidr.family().width() - cidr.prefix_length());
    vec![cidr.to_string(), tables::count(&addresses), string(pool.as_ref()), string(paused.then_some("paused"))]
}
