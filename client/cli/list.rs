//! `cidrctl get`, `list` and `whois`.

use std::time::SystemTime;

use cidrd::{Allocation, Cidr, Filter, List, Selector, proto, wire::Encode};

use crate::{
    failure::Failure,
    input,
    output::{Format, json},
    session::Session,
    tables,
    terminal::write,
};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cidrctl get node/kubernetes/worker-1 -o yaml")]
pub struct GetFlags {
    owner: String,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cidrctl list --pool pods\n  cidrctl list -l env=prod -o csv > prod.csv")]
pub struct Flags {
    #[command(flatten)]
    filter: FilterFlags,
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

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cidrctl whois 10.32.4.17
  cidrctl whois fd00:10::/64 --at '2026-03-10 14:00'")]
pub struct WhoisFlags {
    /// An address or a CIDR
    #[arg(value_parser = Cidr::parse_block)]
    address: Cidr,
    /// RFC 3339, a local time, or a time ago such as '2h ago'
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    at: Option<SystemTime>,
}

pub async fn get(session: &Session, GetFlags { owner }: GetFlags) -> Result<(), Failure> {
    session.out.allocation(&session.allocation(&owner).await?)
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    if flags.filter.all_spaces && session.out.format == Format::Csv {
        return Err(Failure::input("a CSV file holds one space; give --space in place of --all-spaces"));
    }
    show(session, &session.client.list_allocations(&flags.filter.filter(session)).await?)
}

pub async fn whois(session: &Session, WhoisFlags { address, at }: WhoisFlags) -> Result<(), Failure> {
    let holders = session.client.lookup(&session.space, address, at).await?;
    if holders.has_withheld {
        crate::terminal::note("it is held by someone outside your scope");
    }
    if holders.has_withheld || !holders.items.is_empty() || session.out.format != Format::Table {
        return show(session, &holders);
    }
    let address = cidrd::Span::from(address);
    let (verb, when) = at.map_or(("holds", String::new()), |at| ("held", format!(" at {}", tables::time(at))));
    write(format!("nobody {verb} {address} in space {}{when}\n", session.space).as_bytes())
}

fn show(session: &Session, list: &List<Allocation>) -> Result<(), Failure> {
    session.out.allocations(&list.items, || {
        let (revision, epoch) = (list.revision.number(), list.revision.epoch().to_owned());
        let allocations = list.items.iter().map(Encode::encode).collect();
        json(&proto::ListAllocationsResponse { allocations, revision, epoch, ..Default::default() })
    })
}
