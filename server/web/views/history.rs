//! All that history has of one owner or one pool, oldest first.

use askama::Template;
use axum::extract::{Path, Query};
use cidrd::{
    proto,
    wire::{decode_time, excerpt},
};
use http::StatusCode;
use serde::Deserialize;

use super::ROWS;
use crate::web::{
    links::next_page,
    page::{Frame, View, render},
    rows::{EventRow, minute},
    visit::{Visit, decoded},
};

/// A page of the service can be empty, where a filter passes little. So many are read in search of one that is not.
const MOST_CALLS: usize = 16;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Question {
    owner: String,
    pool: String,
    page: String,
}

#[derive(Template)]
#[template(path = "history.html")]
struct Page {
    frame: Frame,
    events: Vec<EventRow>,
    more: String,
    complete_from: String,
    gaps: usize,
}

pub async fn show(visit: Visit, Path(space): Path<String>, Query(question): Query<Question>) -> View {
    let Question { owner, pool, page: page_token } = question;
    let subject = [&owner, &pool, &space].into_iter().find(|name| !name.is_empty()).map(|name| excerpt(name));
    let frame = visit.frame(format!("History of {}", subject.unwrap_or_default()), &space).await?;
    let mut request =
        proto::ListHistoryRequest { space, owner, pool, page_size: ROWS, page_token, ..Default::default() };
    let mut found: proto::ListHistoryResponse = visit.call(request.clone()).await?;
    for _ in 1..MOST_CALLS {
        if found.events.is_empty() && !found.next_page_token.is_empty() {
            request.page_token = found.next_page_token;
            found = visit.call(request.clone()).await?;
        }
    }
    let (links, kept) = (&frame.links, [("owner", &*request.owner), ("pool", &request.pool)]);
    let oldest = decode_time("oldest_time", found.oldest_time)?.filter(|&time| time > std::time::UNIX_EPOCH);
    let page = Page {
        events: decoded(found.events, &found.epoch)?.iter().map(|event| EventRow::new(links, event)).collect(),
        more: next_page(&links.view("history", &[]), &kept, &found.next_page_token, "page"),
        complete_from: oldest.map(minute).unwrap_or_default(),
        gaps: found.gaps.len(),
        frame,
    };
    Ok(render(StatusCode::OK, &page))
}
