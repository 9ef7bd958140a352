//! `cidrctl whois`.

use std::time::SystemTime;

use cidrd::{AddressState, Cidr, Span, Unheld, wire::string};
use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    failure::Failure,
    input, list,
    output::Format,
    session::Session,
    tables,
    terminal::{escaped, note, write},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cidrctl whois 10.32.4.17
  cidrctl whois fd00:10::/64 --at '2026-03-10 14:00'")]
pub struct Flags {
    /// An address or a CIDR
    #[arg(value_parser = Cidr::parse_block)]
    address: Cidr,
    /// RFC 3339, a local time, or a time ago such as '2h ago'
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    at: Option<SystemTime>,
}

pub async fn run(session: &Session, Flags { address, at }: Flags) -> Result<(), Failure> {
    let mut pages = session.client.lookup_pages(&session.space, address, at);
    let first = pages.try_next().await?;
    if first.as_ref().is_some_and(|first| first.has_withheld) {
        note("it is held by someone outside your scope");
    }
    match first {
        Some(first) if first.items.is_empty() && !first.has_withheld && session.out.format == Format::Table => {
            let (verb, when) = at.map_or(("holds", String::new()), |at| ("held", format!(" at {}", tables::time(at))));
            if at.is_none() && first.unheld.is_none() {
                note("the server does not say what the address is; if it is older than cidrctl, upgrade it");
            }
            let what = first.unheld.map(|unheld| escaped(&describe(address, &unheld)) + "\n");
            let (address, space) = (Span::from(address), &session.space);
            write(format!("nobody {verb} {address} in space {space}{when}\n{}", string(what)).as_bytes())
        }
        _ => list::show(session, stream::iter(first.map(Ok)).chain(pages).boxed(), false).await,
    }
}

fn describe(address: Cidr, unheld: &Unheld) -> String {
    let Unheld { state, pool, extent, excluded_by, last_owner, cooldown_end, paused, gateway_of, .. } = unheld;
    let place = string(pool.as_ref().map(|pool| format!(" in pool {pool}")));
    let (is_first, extent) = (extent.is_some_and(|extent| extent.first() == address.address()), string(*extent));
    let what = match state {
        AddressState::Withheld => "it is in a pool outside your scope".into(),
        AddressState::Gateway => format!("it is the gateway of {extent}{place}"),
        AddressState::Reserved => {
            format!("it is the {} address of {extent}{place}", if is_first { "network" } else { "broadcast" })
        }
        AddressState::Excluded if excluded_by == pool => format!("it is excluded{place}, by {extent}"),
        AddressState::Excluded => {
            format!("it is excluded{place}, by {extent} of pool {}", string(excluded_by.as_ref()))
        }
        AddressState::Cooling => format!(
            "it is cooling down{place} until {}, and only {} may have {extent} back",
            string(cooldown_end.map(tables::time)),
            string(last_owner.as_ref())
        ),
        AddressState::Draining => format!("it is in the draining range {extent}{place}"),
        AddressState::Free => format!("it is free{place}, as part of {extent}"),
        AddressState::OutsidePools => "it is in no pool".into(),
        _ => format!("its addresses differ{place}; see `cidrctl tree {address}` and `cidrctl free --within {address}`"),
    };
    let gateway = gateway_of.as_ref().map(|pool| format!("it is the gateway of pool {pool}, and "));
    let danger =
        gateway.as_ref().filter(|_| *state == AddressState::Free).map(|_| "; exclude it there, or it can be granted");
    string(gateway)
        + &what
        + danger.unwrap_or_default()
        + if *paused { "; the pool is paused, so its record may be incomplete" } else { "" }
}
