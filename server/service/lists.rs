//! The paged reads of the present. Every page of a list shows the revision of its first.

use std::{mem::take, sync::Arc};

use cidrd::{Allocation, AllocationQuery, Filter, Labels, Order, Revision, proto, wire::given};

use super::{
    context::Context,
    error::Error,
    load::LargeReply,
    paging::{Pager, Position},
    query::{check_filter, parse_filter},
};
use crate::{
    access::Scope,
    ledger::{Ledger, Place, PoolPage, PoolQuery, Refusal, Snapshot, limits},
};

pub async fn pools(
    mut context: Context,
    mut request: proto::ListPoolsRequest,
) -> Result<proto::ListPoolsResponse, Error> {
    let pager = Pager::new(take(&mut request.page_size), &take(&mut request.page_token), &request)?;
    let proto::ListPoolsRequest { space, all_spaces, selector, address, parent, .. } = request;
    let filter = proto::WatchRequest { space, all_spaces, selector, address, ..Default::default() };
    let query = PoolQuery { filter: parse_filter(&context.scope, &filter)?, parent: given(&parent) };
    if let Some(parent) = &query.parent {
        limits::name("parent", parent)?;
        let space =
            query.filter.space.as_ref().ok_or_else(|| Refusal::invalid("parent", "cannot be given with all_spaces"))?;
        // An answer would confirm a guess at a hidden parent's name.
        context.scope.check_pool(space, parent)?;
    }
    context.reserve(LargeReply::PAGE).await?;
    let (page, revision) = pool_page(&context, &pager, query).await?;
    let show = move |scope: &Scope| {
        let pools = page.pools.iter().map(|pool| (scope.show_pool(pool), ()));
        let end = page.end.map(|key| Position { key, ..Position::default() });
        let (pools, next_page_token) =
            pager.fill_up_to(pools, end, &revision, |pool, ()| Position::named(&pool.space, &pool.name));
        proto::ListPoolsResponse { pools, next_page_token, revision: revision.number(), epoch: revision.epoch().into() }
    };
    Ok(context.off_thread(show).await?)
}

/// The next pools that the caller may see, with the revision that they show.
pub async fn pool_page(context: &Context, pager: &Pager, query: PoolQuery) -> Result<(PoolPage, Revision), Error> {
    let (first, start, size) = (pager.revision.clone(), pager.start.key.clone(), pager.size);
    let list = move |ledger: &mut Ledger, scope: &Scope, _| {
        let revision = first.unwrap_or_else(|| ledger.log().revision().clone());
        Ok((ledger.pools_at(&query, |pool| scope.sees_pool(pool), &revision, &start, size)?, revision))
    };
    Ok(context.run(list).await?.0)
}

pub async fn allocations(
    mut context: Context,
    mut request: proto::ListAllocationsRequest,
) -> Result<proto::ListAllocationsResponse, Error> {
    let pager = Pager::new(take(&mut request.page_size), &take(&mut request.page_token), &request)?;
    let labels: Labels = take(&mut request.labels).into_iter().collect();
    limits::selector_text(&request.selector)?;
    let query = AllocationQuery::try_from(request)?;
    check_filter(&context.scope, &query.filter)?;
    limits::labels(&labels)?;
    let mut by_place = AllocationQuery::from(Filter::all_spaces()).order(query.order);
    let Filter { space, pool, address, .. } = query.filter.clone();
    (by_place.filter.space, by_place.filter.pool, by_place.filter.address) = (space, pool, address);
    let passes_most = query == by_place && labels.is_empty() && context.scope.is_unbounded();
    let is_labelled = move |found: &Allocation| labels.iter().all(|(key, value)| found.labels.get(key) == Some(value));
    context.reserve(LargeReply::PAGE).await?;
    let filter = query.filter.clone();
    let order = if query.order == Order::Address { proto::Order::Address } else { proto::Order::Owner };

    let proto::LookupResponse { allocations, next_page_token, revision, epoch, .. } = if query.order == Order::Address {
        let start = pager.start.block.map(|block| Place { block, owner: given(&pager.start.key.1) });
        // Where nearly every block passes, a few pages' worth fill a page.
        let most = if passes_most { (4 * pager.size).max(128) } else { usize::MAX };
        let (mut stretch, _) = context.run(move |ledger, _, _| Ok(ledger.stretch(&filter, start, most))).await?;
        let page = move |scope: &Scope| {
            let revision = pager.revision.clone().unwrap_or_else(|| stretch.snapshot.log.revision().clone());
            let end = stretch.end.map(|block| Position::at(block, ""));
            let found = stretch.at(&revision, &query)?.filter(|(_, found)| scope.sees(found) && is_labelled(found));
            let shown = found.map(|(block, found)| (scope.show_allocation(&found), block));
            let page = pager.fill_up_to(shown, end, &revision, |last, block| Position::at(block, &last.owner));
            Ok::<_, Refusal>(reply(page, &revision))
        };
        context.off_thread(page).await??
    } else {
        let (mut snapshot, _) = context.run(move |ledger, _, _| Ok(ledger.snapshot_for(&filter))).await?;
        let page = move |scope: &Scope| {
            let revision = rewind(&mut snapshot, &pager, &query.filter)?;
            let found = snapshot.matching(&query.filter, &pager.start.key);
            let found = found.filter(|found| query.matches(found) && is_labelled(found));
            Ok::<_, Refusal>(by_owner(found, scope, &pager, &revision, None))
        };
        context.off_thread(page).await??
    };
    Ok(proto::ListAllocationsResponse { allocations, next_page_token, revision, epoch, order: Some(order.into()) })
}

/// Takes a snapshot back to the revision of the list's first page, and returns that.
pub fn rewind(snapshot: &mut Snapshot, pager: &Pager, filter: &Filter) -> Result<Revision, Refusal> {
    let revision = pager.revision.clone().unwrap_or_else(|| snapshot.log.revision().clone());
    snapshot.rewind(&revision, filter)?;
    Ok(revision)
}

/// A page of those of `found` that the caller may see.
pub fn by_owner(
    found: impl Iterator<Item = Arc<Allocation>>,
    scope: &Scope,
    pager: &Pager,
    revision: &Revision,
    has_withheld: Option<bool>,
) -> proto::LookupResponse {
    let shown = found.filter(|found| scope.sees(found)).map(|found| scope.show_allocation(&found));
    let page =
        pager.fill(shown, revision, |last| Position { has_withheld, ..Position::named(&last.space, &last.owner) });
    proto::LookupResponse { has_withheld: has_withheld.unwrap_or_default(), ..reply(page, revision) }
}

fn reply((allocations, next_page_token): (Vec<proto::Allocation>, String), at: &Revision) -> proto::LookupResponse {
    let (revision, epoch) = (at.number(), at.epoch().to_owned());
    proto::LookupResponse { allocations, next_page_token, revision, epoch, ..Default::default() }
}
