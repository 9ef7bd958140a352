//! The paged reads of the present. Every page of a list shows the revision of its first.

use std::mem::take;

use cidrd::{
    Cidr, Filter, Labels, proto,
    wire::{decode_time, required},
};

use super::{
    context::Context,
    error::Error,
    history,
    load::LargeReply,
    paging::{Pager, Position},
    query::parse_filter,
};
use crate::{
    access::Scope,
    ledger::{Ledger, Refusal, Snapshot, limits},
};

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
        context.off_thread(move |scope| page(snapshot, scope, &pager, &filter, &labels)).await??;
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
    match time {
        Some(time) => history::lookup(context, snapshot, pager, filter, address, time).await,
        None => {
            Ok(context.off_thread(move |scope| page(snapshot, scope, &pager, &filter, &Labels::default())).await??)
        }
    }
}

fn page(
    mut snapshot: Snapshot,
    scope: &Scope,
    pager: &Pager,
    filter: &Filter,
    labels: &Labels,
) -> Result<proto::LookupResponse, Refusal> {
    let revision = pager.revision.clone().unwrap_or_else(|| snapshot.log.revision().clone());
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
