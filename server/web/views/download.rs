//! A pool's allocations as CSV, written page by page as it is read.

use axum::{
    body::Body,
    extract::{Path, Query},
    response::IntoResponse,
};
use cidrd::{Allocation, Cidr, cell, proto, text};
use futures::{StreamExt, stream};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use serde::Deserialize;

use crate::{
    service::Error,
    web::{
        page::View,
        visit::{Visit, decoded},
    },
};

const HEADER: &str = "owner,cidr,since,expires,description,labels\n";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Question {
    filter: String,
}

pub async fn allocations(
    visit: Visit,
    Path((space, pool)): Path<(String, String)>,
    Query(question): Query<Question>,
) -> View {
    // So that a wrong name gets a page that says so, and not an empty file.
    let proto::GetPoolResponse { .. } =
        visit.call(proto::GetPoolRequest { space: space.clone(), name: pool.clone(), ..Default::default() }).await?;
    let name = format!("attachment; filename=\"{}.csv\"", pool.trim());
    let within = Cidr::parse_block(&question.filter).ok();
    let text = if within.is_some() { String::new() } else { question.filter };
    let first = proto::SearchRequest { space, text, pool, page_size: 2000, ..Default::default() };
    let pages = stream::try_unfold((visit, Some(first)), move |(visit, request)| async move {
        let Some(request) = request else { return Ok(None) };
        let page: proto::SearchResponse = visit.call(request.clone()).await?;
        let rows = rows(&decoded(page.allocations, &page.epoch)?, &request.pool, within).map_err(Error::malformed)?;
        let next = Some(proto::SearchRequest { page_token: page.next_page_token, ..request });
        Ok::<_, Error>(Some((rows, (visit, next.filter(|next| !next.page_token.is_empty())))))
    });
    // An error breaks the transfer off, so the browser does not keep a part as if it were whole.
    let body = stream::iter([Ok(HEADER.into())]).chain(pages).map(|rows| rows.map_err(|error| error.message));
    Ok(([(CONTENT_TYPE, "text/csv; charset=utf-8"), (CONTENT_DISPOSITION, &name)], Body::from_stream(body))
        .into_response())
}

fn rows(allocations: &[Allocation], pool: &str, within: Option<Cidr>) -> anyhow::Result<Vec<u8>> {
    // Unquoted, a cell could hide a formula from a spreadsheet that splits at semicolons.
    let mut writer = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(Vec::new());
    let optional = |text: &str| if text.is_empty() { String::new() } else { cell::write(text) };
    for held in allocations {
        let labels = text::joined(held.labels.iter().map(|(key, value)| format!("{key}={value}")));
        let (since, expires) =
            (text::time(held.created), held.expiry.map(|it| text::time(it.time)).unwrap_or_default());
        let own = held.blocks.iter().filter(|block| block.pool.as_deref() == Some(pool)).map(|block| block.cidr);
        for cidr in own.filter(|&cidr| within.is_none_or(|within| within.overlaps(cidr))) {
            let (owner, cidr) = (cell::write(&held.owner), cidr.to_string());
            writer.write_record([&owner, &cidr, &since, &expires, &optional(&held.description), &optional(&labels)])?;
        }
    }
    Ok(writer.into_inner()?)
}
