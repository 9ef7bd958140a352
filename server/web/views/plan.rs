//! The plan: a space's tree of pools, and what is wrong with it.

use askama::Template;
use axum::{
    Extension,
    extract::{Path, Query},
};
use cidrd::{DEFAULT_SPACE, findings::Finding, proto, wire::excerpt};
use http::StatusCode;
use serde::Deserialize;

use super::ROWS;
use crate::{
    access::Role,
    web::{
        findings::Cache,
        links::next_page,
        page::{Frame, Link, View, render},
        rows::{PoolRow, minute},
        visit::Visit,
    },
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Question {
    page: String,
}

struct FindingRow {
    kind: String,
    subject: Link,
    detail: String,
}

#[derive(Template)]
#[template(path = "plan.html")]
struct Page {
    frame: Frame,
    pools: Vec<PoolRow>,
    more_pools: String,
    /// `None` while the first check runs.
    findings: Option<Vec<FindingRow>>,
    has_more_findings: bool,
    /// Empty if they are of this moment.
    checked: String,
    create: String,
}

/// The default space, unless the visitor sees only others.
pub async fn home(visit: Visit, cache: Extension<Cache>) -> View {
    let proto::ListSpacesResponse { spaces } = visit.call(proto::ListSpacesRequest {}).await?;
    let other = spaces.first().filter(|_| !spaces.iter().any(|space| space == DEFAULT_SPACE));
    show(visit, cache, Path(other.map_or(DEFAULT_SPACE, |it| it).into()), Query(Question::default())).await
}

pub async fn show(
    visit: Visit,
    cache: Extension<Cache>,
    Path(space): Path<String>,
    Query(question): Query<Question>,
) -> View {
    let request = proto::GetTreeRequest {
        space: space.clone(),
        page_size: ROWS,
        page_token: question.page,
        ..Default::default()
    };
    let tree: proto::GetTreeResponse = visit.call(request).await?;
    let mut frame = visit.frame(if space == DEFAULT_SPACE { "Address plan" } else { &space }, &space).await?;
    let links = frame.links.clone();
    frame.live = links.live(("", ""), tree.revision, &tree.epoch);
    let pools = tree.rows.into_iter().map(|row| Ok(PoolRow::of_tree(&links, row, &tree.epoch)?.0));
    let pools = pools.collect::<Result<_, crate::service::Error>>()?;

    let (report, is_current) = cache.get(&visit, &space).await?;
    let row = |Finding { kind, subject, detail, .. }: &Finding| {
        let href = if ["paused", "nearly-full"].contains(kind) { links.pool(subject) } else { links.owner(subject) };
        FindingRow {
            kind: kind.replace('-', " "),
            subject: Link::new(excerpt(subject), href),
            detail: detail.chars().take(200).collect(),
        }
    };
    let page = Page {
        pools,
        more_pools: next_page(&links.plan(), &[], &tree.next_page_token, "page"),
        findings: report.as_ref().map(|report| report.findings.iter().map(row).collect()),
        has_more_findings: report.as_ref().is_some_and(|report| report.has_more),
        checked: report.filter(|_| !is_current).map(|report| minute(report.time)).unwrap_or_default(),
        create: if visit.may(Role::Admin) { links.view("change/create-pool", &[]) } else { String::new() },
        frame,
    };
    Ok(render(StatusCode::OK, &page))
}
