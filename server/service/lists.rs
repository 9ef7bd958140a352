//! The paged RPCs. Every page of a list shows the revision of its first.

use std::{mem::take, time::SystemTime};

use cidrd::{
    Cidr, Filter, Labels, Revision, proto,
    wire::{decode_time, required},
};

use super::{
    context::Context,
    error::Error,
    load::LargeReply,
    paging::{Pager, Position},
};
use crate::{
    access::Scope,
    ledger::{Ledger, Refusal, Snapshot, limits},
};

pub fn parse_filter(scope: &Scope, request: &proto::WatchRequest) -> Result<Filter, Error> {
    limits::selector_text(&request.selector)?;
    let filter = Filter::try_from(request)?;
    limits::filter(&filter)?;
    filter.space.iter().try_for_each(|space| scope.check_space(space))?;
    Ok(filter)
}

pub async fn pools(
    mut context: Context,
    mut request: proto::ListPoolsRequest,
) -> Result<proto::ListPoolsResponse, Error> {
    let pager = Pager::new(take(&mut request.page_size), &take(&mut request.page_token), &request)?;
    let proto::ListPoolsRequest { space, all_spaces, .. } = request;
    let filter = parse_filter(&context.scope, &proto::WatchRequest { space, all_spaces, ..Default::default() })?;
    context.reserve(LargeReply::PAGE).await?;
    let list = move |ledger: &mut Ledger, scope: &Scope, _| {
        let revision = pager.revision.as_ref().unwrap_or(ledger.log().revision());
        let pools = ledger
            .pools_at(filter.space.as_deref(), revision, &pager.start.key)?
            .filter(|pool| scope.sees_pool(pool))
            .map(|pool| scope.show_pool(&pool));
        Ok((pager.fill(pools, revision, |pool| Position::named(&pool.space, &pool.name)), revision.number()))
    };
    let (((pools, next_page_token), revision), epoch) = context.run(list).await?;
    Ok(proto::ListPoolsResponse { pools, next_page_token, revision, epoch })
}

pub async fn allocations(
    mut context: Context,
    mut request: proto::ListAllocationsRequest,
) -> Result<proto::ListAllocationsResponse, Error> {
    let pager = Pager::new(take(&mut request.page_size), &take(&mut request.page_token), &request)?;
    let proto::ListAllocationsRequest { space, all_spaces, pool, selector, owner_prefix, labels, .. } = request;
    let filter = parse_filter(
        &context.scope,
        &proto::WatchRequest { space, all_spaces, pool, selector, owner_prefix, ..Default::default() },
    )?;
    let labels = labels.into_iter().collect();
    limits::labels(&labels)?;
    let space = filter.space.clone();
    let (snapshot, _) = context.run(move |ledger, _, _| Ok(ledger.snapshot(space.as_deref()))).await?;
    context.reserve(LargeReply::PAGE).await?;
    let proto::LookupResponse { allocations, next_page_token, revision, epoch, .. } =
        context.off_thread(move |scope| page(snapshot, scope, &pager, &filter, &labels, None)).await??;
    Ok(proto::ListAllocationsResponse { allocations, next_page_token, revision, epoch })
}

pub async fn lookup(mut context: Context, mut request: proto::LookupRequest) -> Result<proto::LookupResponse, Error> {
    let pager = Pager::new(take(&mut request.page_size), &take(&mut request.page_token), &request)?;
    let proto::LookupRequest { space, address, time, .. } = request;
    let filter = parse_filter(&context.scope, &proto::WatchRequest { space, address, ..Default::default() })?;
    let address: Cidr = required("address", filter.address)?;
    let time = decode_time("time", time)?;
    let space = filter.space.clone().unwrap_or_default();
    let (snapshot, _) = context.run(move |ledger, _, _| Ok(ledger.snapshot_around(&space, address))).await?;
    context.reserve(LargeReply::PAGE).await?;
    Ok(context.off_thread(move |scope| page(snapshot, scope, &pager, &filter, &Labels::default(), time)).await??)
}

fn page(
    mut snapshot: Snapshot,
    scope: &Scope,
    pager: &Pager,
    filter: &Filter,
    labels: &Labels,
    time: Option<SystemTime>,
) -> Result<proto::LookupResponse, Refusal> {
    let revision = match (&pager.revision, time) {
        (Some(revision), _) => revision.clone(),
        (None, Some(time)) => snapshot.log.revision_at(time)?,
        (None, None) => snapshot.log.revision().clone(),
    };
    snapshot.rewind(&revision, filter)?;
    let has_withheld = filter.address.is_some()
        && !scope.is_unbounded()
        && snapshot.matching(filter, &Default::default()).any(|it| !scope.sees(it));
    let matching = snapshot.matching(filter, &pager.start.key).filter(|found| scope.sees(found));
    let labelled = matching.filter(|found| labels.iter().all(|(key, value)| found.labels.get(key) == Some(value)));
    let (allocations, next_page_token) =
        pager.fill(labelled.map(|found| scope.show_allocation(found)), &revision, |last| {
            Position::named(&last.space, &last.owner)
        });
    let (revision, epoch) = (revision.number(), revision.epoch().to_owned());
    Ok(proto::LookupResponse { allocations, next_page_token, revision, epoch, has_withheld })
}

pub async fn history(
    mut context: Context,
    mut request: proto::ListHistoryRequest,
) -> Result<proto::ListHistoryResponse, Error> {
    let pager = Pager::new(take(&mut request.page_size), &take(&mut request.page_token), &request)?;
    let proto::ListHistoryRequest { space, all_spaces, pool, owner, owner_prefix, selector, address, .. } = request;
    let filter =
        proto::WatchRequest { space, all_spaces, pool, owner, owner_prefix, selector, address, ..Default::default() };
    let filter = parse_filter(&context.scope, &filter)?;
    let start = decode_time("start_time", request.start_time)?;
    let end = decode_time("end_time", request.end_time)?;
    if start.zip(end).is_some_and(|(start, end)| start > end) {
        return Err(Refusal::invalid("end_time", "is before start_time").into());
    }
    let (log, epoch) = context.run(|ledger, _, _| Ok(ledger.log().clone())).await?;
    context.reserve(LargeReply::PAGE).await?;
    let list = move |scope: &Scope| {
        let after = pager.revision.as_ref().map_or_else(|| log.floor(), |first| first.with_number(pager.start.event));
        let last: &Revision = pager.revision.as_ref().unwrap_or(log.revision());
        let events = log.after(&after)?.take_while(|event| event.revision.number() <= last.number()).filter(|event| {
            start.is_none_or(|start| start <= event.time)
                && end.is_none_or(|end| event.time < end)
                && filter.matches_event(event)
                && scope.sees_event(event)
        });
        let position = |last: &proto::Event| Position { event: last.revision, ..Position::default() };
        let (events, next_page_token) = pager.fill(events.map(|event| scope.show_event(event)), last, position);
        let oldest_time = log.oldest_time().map(Into::into);
        Ok::<_, Refusal>(proto::ListHistoryResponse {
            events,
            next_page_token,
            oldest_time,
            revision: last.number(),
            epoch,
        })
    };
    Ok(context.off_thread(list).await??)
}
