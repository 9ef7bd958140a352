//! One pool: its map, its use over time, its children and its allocations.

use askama::Template;
use axum::extract::{Path, Query};
use cidrd::{
    PoolField, PoolSpec,
    pool_document::setting,
    proto,
    wire::{given, required},
};
use http::StatusCode;
use serde::Deserialize;

use super::{ROWS, chart::Chart, map::Map};
use crate::{
    access::Role,
    service::Error,
    web::{
        links::{Links, next_page, with_query},
        page::{Frame, Link, View, render},
        rows::{AllocationRow, PoolRow, manager_of_pool, pool_link},
        visit::Visit,
    },
};

/// A pool can have thousands of exclusions.
const LONGEST_SETTING: usize = 1100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Question {
    /// The window of the map, and of the allocations.
    map: String,
    filter: String,
    page: String,
    children: String,
}

#[derive(Template)]
#[template(path = "pool.html")]
struct Page {
    frame: Frame,
    ancestors: Vec<Link>,
    pool: PoolRow,
    description: String,
    warning: String,
    settings: Vec<(String, String)>,
    actions: Vec<Link>,
    map: Map,
    charts: Vec<Chart>,
    pools: Vec<PoolRow>,
    more_pools: String,
    question: Question,
    allocations: Vec<AllocationRow>,
    more_allocations: String,
    download: String,
    history: String,
}

pub async fn show(visit: Visit, Path((space, name)): Path<(String, String)>, Query(question): Query<Question>) -> View {
    // To GetTree, no name means the whole space.
    let pool = required("pool", given(&name))?;
    let page_token = question.children.clone();
    let tree: proto::GetTreeResponse =
        visit.call(proto::GetTreeRequest { space: space.clone(), pool, page_size: ROWS / 2, page_token }).await?;
    let mut frame = visit.frame(&name, &space).await?;
    let (links, own) = (frame.links.clone(), frame.links.pool(&name));
    let mut rows = tree.rows.into_iter().map(|row| PoolRow::of_tree(&links, row, &tree.epoch));
    let (row, pool) = required("pool", rows.next())??;
    let pools =
        rows.map(|row| row.map(|(row, _)| PoolRow { depth: row.depth - 1, ..row })).collect::<Result<_, _>>()?;
    // Its children's changes show here too, so the filter is by address.
    let only_range = if let [range] = pool.spec.ranges[..] { range.to_string() } else { String::new() };
    frame.live = links.live(("address", &only_range), tree.revision, &tree.epoch);

    let (allocations, next) = allocations(&visit, &links, &name, &question).await?;
    let kept = [("map", &*question.map), ("filter", &question.filter)];
    let page = Page {
        ancestors: tree.ancestors.iter().map(|name| pool_link(&links, Some(name))).collect(),
        pool: row,
        description: pool.spec.description.clone(),
        warning: manager_of_pool(&pool.spec).map(|it| it.warning).unwrap_or_default(),
        settings: settings(&pool.spec),
        actions: actions(&visit, &links, &pool.spec),
        map: Map::read(&visit, &links, &pool.spec, &question.map).await?,
        charts: pool.usage.iter().zip(&tree.past_use).map(|(usage, past)| Chart::new(usage, &past.blocks)).collect(),
        pools,
        more_pools: next_page(&own, &kept, &tree.next_page_token, "children"),
        allocations,
        more_allocations: next_page(&own, &kept, &next, "page"),
        download: with_query(&format!("{own}/allocations.csv"), &kept[1..]),
        history: links.view("history", &[("pool", &name)]),
        question,
        frame,
    };
    Ok(render(StatusCode::OK, &page))
}

/// By address within the map's window, or with a filter by owner in all of the pool.
async fn allocations(
    visit: &Visit,
    links: &Links,
    pool: &str,
    question: &Question,
) -> Result<(Vec<AllocationRow>, String), Error> {
    let (space, pool, page_token) = (links.space.clone(), pool.to_owned(), question.page.clone());
    let is_address = cidrd::Cidr::parse_block(&question.filter).is_ok();
    if !question.filter.trim().is_empty() && !is_address {
        let text = question.filter.clone();
        let found: proto::SearchResponse =
            visit.call(proto::SearchRequest { space, text, pool, page_size: ROWS, page_token, time: None }).await?;
        return Ok((AllocationRow::all(links, found.allocations, &found.epoch)?, found.next_page_token));
    }
    let (address, order) =
        (if is_address { &question.filter } else { &question.map }.clone(), proto::Order::Address.into());
    let request = proto::ListAllocationsRequest {
        space,
        pool,
        address,
        order,
        page_size: ROWS,
        page_token,
        ..Default::default()
    };
    let found: proto::ListAllocationsResponse = visit.call(request).await?;
    Ok((AllocationRow::all(links, found.allocations, &found.epoch)?, found.next_page_token))
}

/// Those that are not the default, and are not shown elsewhere.
fn settings(spec: &PoolSpec) -> Vec<(String, String)> {
    let mut usual = PoolSpec::default();
    usual.kind = spec.kind;
    let elsewhere = [PoolField::Description, PoolField::Paused, PoolField::Draining];
    let changed = usual.differences(spec).into_iter().filter(|field| !elsewhere.contains(field));
    let row = |field: PoolField| {
        let value = setting(spec, field);
        let end = if value.chars().nth(LONGEST_SETTING).is_some() { "…" } else { "" };
        (field.as_str().replace('_', " "), String::from_iter(value.chars().take(LONGEST_SETTING)) + end)
    };
    [("grants".to_owned(), spec.kind.to_string())].into_iter().chain(changed.map(row)).collect()
}

fn actions(visit: &Visit, links: &Links, spec: &PoolSpec) -> Vec<Link> {
    let all = [
        ("Reserve", "change/reserve", "pool", Role::Allocator),
        ("New child pool", "change/create-pool", "parent", Role::Admin),
        ("Grow", "change/grow-pool", "pool", Role::Admin),
        ("Drain", "change/drain-pool", "pool", Role::Admin),
    ];
    let allowed = all.into_iter().filter(|&(.., role)| visit.may(role));
    allowed.map(|(text, view, key, _)| Link::new(text, links.view(view, &[(key, &spec.name)]))).collect()
}
