//! `cidrctl get` and `list`.

use cidrd::{Allocation, AllocationQuery, Cidr, Filter, List, Order, Pages, Selector, proto, wire::Encode};
use futures::TryStreamExt;
use serde_json::Value;

use crate::{
    failure::Failure,
    input,
    listing::Listing,
    output::{Format, json},
    session::Session,
    spreadsheet::AllocationsCsv,
    tables,
};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cidrctl get node/kubernetes/worker-1 -o yaml")]
pub struct GetFlags {
    owner: String,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cidrctl list --pool pods
  cidrctl list --address 10.32.0.0/16 --sort address
  cidrctl list -l env=prod -o csv > prod.csv")]
pub struct Flags {
    #[command(flatten)]
    filter: FilterFlags,
    /// By owner or by address
    #[arg(long, value_name = "KEY", default_value = "owner")]
    sort: Order,
}

#[derive(clap::Args)]
pub struct FilterFlags {
    /// Only this pool
    #[arg(long, value_parser = input::name)]
    pool: Option<String>,
    /// Only this owner
    #[arg(long, value_parser = input::name)]
    owner: Option<String>,
    /// Only owners that start so
    #[arg(long, value_name = "PREFIX", value_parser = input::name)]
    owner_prefix: Option<String>,
    /// Only what overlaps this address or CIDR
    #[arg(long, value_parser = Cidr::parse_block)]
    address: Option<Cidr>,
    /// Only what this label selector matches
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// Look in every space
    #[arg(short = 'A', long)]
    pub all_spaces: bool,
}

impl FilterFlags {
    pub fn filter(self, session: &Session) -> Filter {
        let mut filter = if self.all_spaces { Filter::all_spaces() } else { Filter::space(&session.space) };
        (filter.pool, filter.owner, filter.owner_prefix, filter.address) =
            (self.pool, self.owner, self.owner_prefix, self.address);
        filter.selector(self.selector.unwrap_or_default())
    }
}

pub async fn get(session: &Session, GetFlags { owner }: GetFlags) -> Result<(), Failure> {
    session.out.allocation(&session.allocation(&owner).await?)
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    if flags.filter.all_spaces && session.out.format == Format::Csv {
        return Err(Failure::input("a CSV file holds one space; give --space in place of --all-spaces"));
    }
    if flags.filter.all_spaces && flags.sort == Order::Address {
        return Err(Failure::input("--sort address is for one space; give --space in place of --all-spaces"));
    }
    let all_spaces = flags.filter.all_spaces;
    let query = AllocationQuery::from(flags.filter.filter(session)).order(flags.sort);
    show(session, session.client.allocation_pages(query), all_spaces).await
}

pub async fn show(session: &Session, mut pages: Pages<List<Allocation>>, all_spaces: bool) -> Result<(), Failure> {
    if session.out.format == Format::Csv {
        let mut csv = AllocationsCsv::new();
        while let Some(page) = pages.try_next().await? {
            page.items.iter().try_for_each(|allocation| csv.push(allocation))?;
        }
        return csv.finish();
    }
    let columns = "[SPACE] OWNER BLOCKS POOL SINCE [EXPIRES] LABELS [DESCRIPTION]";
    let (mut listing, mut whole) =
        (Listing::new(session.out.format, "allocations", columns).all_spaces(all_spaces), Value::Null);
    while let Some(page) = pages.try_next().await? {
        for allocation in &page.items {
            let row = || [vec![allocation.space.clone()], tables::allocation_row(allocation)].concat();
            listing.push(row, || json(&allocation.encode()))?;
        }
        let (revision, epoch) = (page.revision.number(), page.revision.epoch().to_owned());
        whole = json(&proto::ListAllocationsResponse { revision, epoch, ..Default::default() });
        page.unheld.iter().for_each(|unheld| whole["unheld"] = json(&unheld.encode()));
    }
    listing.finish(whole)
}
