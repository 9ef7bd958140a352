//! One allocation, and its history.

use askama::Template;
use axum::{
    extract::{Path, Query},
    response::{IntoResponse, Redirect},
};
use cidrd::{
    Block, Reason, proto,
    wire::{Decode, excerpt, required, string},
};
use http::StatusCode;
use serde::Deserialize;

use crate::{
    access::Role,
    web::{
        links::Links,
        page::{Frame, Link, View, render},
        rows::{AllocationRow, EventRow, block, manager_of, minute, pool_link},
        visit::{Visit, decoded},
    },
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Question {
    owner: String,
    /// In place of the owner: whoever holds this.
    address: String,
}

struct BlockRow {
    cidr: Link,
    pool: Link,
    subnet: String,
    gateway: String,
    has_conflict: bool,
}

#[derive(Template)]
#[template(path = "allocation.html")]
struct Page {
    frame: Frame,
    owner: String,
    marks: Vec<&'static str>,
    warning: String,
    description: String,
    blocks: Vec<BlockRow>,
    facts: Vec<(&'static str, String)>,
    labels: Vec<(String, String)>,
    actions: Vec<Link>,
    events: Vec<EventRow>,
    history: String,
}

#[derive(Template)]
#[template(path = "unheld.html")]
struct Unheld {
    frame: Frame,
    owner: String,
    history: String,
}

pub async fn show(
    visit: Visit,
    Path(space): Path<String>,
    Query(Question { owner, address }): Query<Question>,
) -> View {
    if owner.is_empty() {
        return by_address(&visit, &Links::new(&space), address).await;
    }
    let mut frame = visit.frame(excerpt(&owner), &space).await?;
    let (links, history) = (frame.links.clone(), frame.links.view("history", &[("owner", &owner)]));
    let found: proto::ListVersionsResponse =
        match visit.call(proto::ListVersionsRequest { space, owner: owner.clone() }).await {
            Err(error) if error.is(Reason::AllocationNotFound) => {
                return Ok(render(StatusCode::NOT_FOUND, &Unheld { frame, owner, history }));
            }
            found => found?,
        };
    frame.live = links.live(("owner", &owner), found.revision, &found.epoch);
    let held = required("allocation", found.allocation)?.decode(&found.epoch)?;
    let block_row = |it: &Block| BlockRow {
        cidr: Link::new(block(it.cidr), links.view("search", &[("q", &block(it.cidr))])),
        pool: pool_link(&links, it.pool.as_deref()),
        subnet: string(it.subnet),
        gateway: string(it.gateway),
        has_conflict: it.conflict,
    };
    let facts = [
        ("held since", minute(held.created) + " UTC"),
        ("expires", held.expiry.map_or("never".into(), |expiry| minute(expiry.time) + " UTC")),
        ("uid", string(held.uid.as_ref())),
        ("revision", held.revision.to_string()),
    ];
    let actions = [("Edit", "edit"), ("Renew", "renew"), ("Hand over", "transfer"), ("Release", "release")];
    let action = |(text, kind)| Link::new(text, links.view(&format!("change/{kind}"), &[("owner", &held.owner)]));
    let page = Page {
        marks: AllocationRow::new(&links, &held).marks,
        warning: manager_of(&held).map(|it| it.warning).unwrap_or_default(),
        description: held.description.clone(),
        blocks: held.blocks.iter().map(block_row).collect(),
        facts: facts.into_iter().filter(|(_, value)| !value.is_empty()).collect(),
        labels: held.labels.iter().map(|(key, value)| (key.into(), value.into())).collect(),
        actions: actions.into_iter().filter(|_| visit.may(Role::Allocator)).map(action).collect(),
        events: decoded(found.events, &found.epoch)?.iter().map(|event| EventRow::new(&links, event)).collect(),
        owner,
        history,
        frame,
    };
    Ok(render(StatusCode::OK, &page))
}

async fn by_address(visit: &Visit, links: &Links, address: String) -> View {
    let several = links.view("search", &[("q", &address)]);
    let request = proto::LookupRequest { space: links.space.clone(), address, page_size: 2, ..Default::default() };
    let found: proto::LookupResponse = visit.call(request).await?;
    let only = if let [held] = &found.allocations[..] { Some(links.owner(&held.owner)) } else { None };
    Ok(Redirect::to(&only.unwrap_or(several)).into_response())
}
