//! The one search box. An address or a CIDR is looked up, and anything else is taken for words.

use std::time::SystemTime;

use askama::Template;
use axum::extract::{Path, Query};
use cidrd::{
    AddressState, Cidr, Unheld, proto,
    wire::{Decode, excerpt, listed, string},
};
use http::StatusCode;
use serde::Deserialize;

use super::ROWS;
use crate::{
    access::Role,
    service::Error,
    web::{
        links::{Links, next_page},
        page::{Frame, Link, View, render},
        rows::{AllocationRow, block, minute, pool_link},
        visit::{Visit, decoded},
    },
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Question {
    q: String,
    /// In UTC. Empty for now.
    at: String,
    page: String,
}

#[derive(Default)]
struct Found {
    allocations: Vec<AllocationRow>,
    /// Each with its ranges and its description.
    pools: Vec<(Link, String, String)>,
    /// What an address is, if nobody holds it.
    verdict: String,
    has_withheld: bool,
    reserve: String,
    next: String,
    live: String,
}

#[derive(Template)]
#[template(path = "search.html")]
struct Page {
    frame: Frame,
    at: String,
    found: Found,
    problem: String,
    more_allocations: String,
    elsewhere: Vec<Link>,
}

pub async fn show(visit: Visit, Path(space): Path<String>, Query(question): Query<Question>) -> View {
    let mut frame = visit.frame(format!("Search for {}", excerpt(&question.q)), &space).await?;
    let (status, found, problem) = match find(&visit, &frame.links, &question).await {
        Ok(found) => (StatusCode::OK, found, String::new()),
        Err(error) => (error.for_http().1, Found::default(), error.message),
    };
    let kept = [("q", &*question.q), ("at", &question.at)];
    let others = frame.spaces.iter().filter(|other| other.text != space);
    let elsewhere = others.take(12).map(|it| Link::new(&it.text, Links::new(&it.text).view("search", &kept))).collect();
    let more_allocations = next_page(&frame.links.view("search", &[]), &kept, &found.next, "page");
    (frame.query, frame.live) = (question.q, if question.at.is_empty() { found.live.clone() } else { String::new() });
    Ok(render(status, &Page { frame, at: question.at, found, problem, more_allocations, elsewhere }))
}

/// As a browser sends it, with or without the seconds.
fn parse_time(text: &str) -> Result<Option<SystemTime>, Error> {
    let full = if text.len() == "2000-01-01T00:00".len() { format!("{text}:00") } else { text.to_owned() };
    let wrong = |_| Error::malformed(format!("{:?} is not a time such as 2026-03-01T14:30", excerpt(text)));
    (!text.is_empty()).then(|| humantime::parse_rfc3339_weak(&full).map_err(wrong)).transpose()
}

async fn find(visit: &Visit, links: &Links, Question { q, at, page }: &Question) -> Result<Found, Error> {
    let (space, page_token, time) = (links.space.clone(), page.clone(), parse_time(at.trim())?.map(Into::into));
    // An address is often copied with its subnet's length behind it.
    let Ok(cidr) = Cidr::parse_block(q).or_else(|_| Cidr::parse_interface(q).map(|(address, _)| address.into())) else {
        let request =
            proto::SearchRequest { space, text: q.clone(), time, page_size: ROWS, page_token, pool: String::new() };
        let found: proto::SearchResponse = visit.call(request).await?;
        return Ok(Found {
            allocations: AllocationRow::all(links, found.allocations, &found.epoch)?,
            pools: pools(links, found.pools, &found.epoch)?,
            live: links.live(("", ""), found.revision, &found.epoch),
            next: found.next_page_token,
            ..Found::default()
        });
    };
    let address = cidr.to_string();
    let request =
        proto::LookupRequest { space: space.clone(), address: address.clone(), time, page_size: ROWS, page_token };
    let found: proto::LookupResponse = visit.call(request).await?;
    let mut around = proto::ListPoolsResponse::default();
    if time.is_none() {
        around = visit
            .call(proto::ListPoolsRequest { space, address: address.clone(), page_size: 20, ..Default::default() })
            .await?;
    }
    let unheld = found.unheld.map(|it| it.decode(&found.epoch)).transpose()?.flatten();
    let room = unheld.as_ref().filter(|it| it.state == AddressState::Free && !it.paused && visit.may(Role::Allocator));
    let reserve =
        |it: &Unheld| links.view("change/reserve", &[("pool", &string(it.pool.as_ref())), ("block", &block(cidr))]);
    Ok(Found {
        allocations: AllocationRow::all(links, found.allocations, &found.epoch)?,
        pools: pools(links, around.pools, &around.epoch)?,
        verdict: unheld.as_ref().map(|it| format!("{} {}", block(cidr), verdict(it))).unwrap_or_default(),
        has_withheld: found.has_withheld,
        reserve: room.map(reserve).unwrap_or_default(),
        live: links.live(("address", &address), found.revision, &found.epoch),
        next: found.next_page_token,
    })
}

fn pools(links: &Links, messages: Vec<proto::Pool>, epoch: &str) -> Result<Vec<(Link, String, String)>, Error> {
    let mut pools = decoded(messages, epoch)?;
    pools.sort_by_key(|pool| pool.spec.ranges.iter().min().copied());
    let row = |cidrd::Pool { spec, .. }: &cidrd::Pool| {
        (pool_link(links, Some(&spec.name)), excerpt(&listed(&spec.ranges)), excerpt(&spec.description))
    };
    Ok(pools.iter().map(row).collect())
}

fn verdict(unheld: &Unheld) -> String {
    let (pool, extent) = (string(unheld.pool.as_ref()), string(unheld.extent));
    let what = match unheld.state {
        AddressState::Free => format!("is free in pool {pool}."),
        AddressState::Gateway => format!("is the gateway of {extent}."),
        AddressState::Reserved => format!("is the network or broadcast address of {extent}."),
        AddressState::Excluded => {
            format!("is excluded, as part of {extent}, by pool {}.", string(unheld.excluded_by.as_ref()))
        }
        AddressState::Cooling => {
            let (owner, end) = (excerpt(&string(unheld.last_owner.as_ref())), string(unheld.cooldown_end.map(minute)));
            format!("was freed by {owner}, and cools down until {end} UTC.")
        }
        AddressState::Draining => format!("is not held, and pool {pool} is draining it."),
        AddressState::OutsidePools => "is in no pool, and nobody holds it.".into(),
        AddressState::Withheld => "is in a pool that you may not see.".into(),
        _ => "is not held by anyone.".into(),
    };
    what + if unheld.paused { " The pool is paused, so its record may lack addresses that are in use." } else { "" }
}
