//! Lookup: who holds an address, now or at a past time.

use std::{mem::take, sync::Arc, time::SystemTime};

use cidrd::{
    Allocation, Cidr, Filter, proto,
    wire::{decode_time, required},
};

use super::{
    context::Context,
    error::Error,
    history::latest,
    lists::{by_owner, rewind},
    load::LargeReply,
    paging::Pager,
    past_holders::{PastHolders, Question},
    query::parse_filter,
};
use crate::{
    access::Scope,
    ledger::{Ledger, Snapshot},
};

pub async fn holders(mut context: Context, mut request: proto::LookupRequest) -> Result<proto::LookupResponse, Error> {
    let pager = Pager::new(take(&mut request.page_size), &take(&mut request.page_token), &request)?;
    let proto::LookupRequest { space, address, time, .. } = request;
    let filter = parse_filter(&context.scope, &proto::WatchRequest { space, address, ..Default::default() })?;
    let address: Cidr = required("address", filter.address)?;
    let time = decode_time("time", time)?;
    let explains = time.is_none() && pager.revision.is_none();
    let look = move |ledger: &mut Ledger, scope: &Scope, _| {
        let space = filter.space.as_deref().unwrap_or_default();
        let unheld = explains.then(|| ledger.unheld(space, address)).flatten();
        Ok((ledger.snapshot_for(&filter), unheld.map(|unheld| scope.show_unheld(ledger, space, unheld)), filter))
    };
    let ((mut snapshot, unheld, filter), _) = context.run(look).await?;
    context.reserve(LargeReply::PAGE).await?;
    if let Some(time) = time {
        return past_holders(context, snapshot, pager, filter, address, time).await;
    }
    let page = move |scope: &Scope| {
        let revision = rewind(&mut snapshot, &pager, &filter)?;
        let withheld = has_withheld(snapshot.matching(&filter, &Default::default()), scope, &pager);
        let page = by_owner(snapshot.matching(&filter, &pager.start.key), scope, &pager, &revision, Some(withheld));
        Ok(proto::LookupResponse { unheld, ..page })
    };
    context.off_thread(page).await?
}

/// `snapshot` has the address's present holders.
async fn past_holders(
    context: Context,
    snapshot: Snapshot,
    pager: Pager,
    filter: Filter,
    address: Cidr,
    time: SystemTime,
) -> Result<proto::LookupResponse, Error> {
    let (views, current) = (context.engine.history(), snapshot.log.revision().clone());
    pager.revision.iter().try_for_each(|revision| snapshot.log.check_epoch(revision))?;
    let open = context.shared.lookups.clone();
    let look = move |scope: &Scope| {
        let view = views.borrow().clone();
        view.check_time(&filter, time)?;
        let revision = pager.revision.as_ref().map_or_else(|| view.revision_at(time), |first| Ok(first.number()))?;
        let revision = current.with_number(revision.min(current.number()));
        let question = Question { filter, address, time, revision: revision.clone() };
        let kept = pager.revision.as_ref().and_then(|_| open.take(&question));
        let holders = kept.map_or_else(|| PastHolders::find(&view, snapshot, question), Ok)?;
        latest(&views, &current)?.check_time(&holders.question.filter, time)?;

        let withheld = has_withheld(holders.after(&Default::default()), scope, &pager);
        let page = by_owner(holders.after(&pager.start.key), scope, &pager, &revision, Some(withheld));
        if !page.next_page_token.is_empty() {
            open.keep(holders);
        }
        Ok(page)
    };
    context.off_thread(look).await?
}

/// Only the first page of a lookup goes through its `holders`.
fn has_withheld(mut holders: impl Iterator<Item = Arc<Allocation>>, scope: &Scope, pager: &Pager) -> bool {
    pager.start.has_withheld.unwrap_or_else(|| !scope.is_unbounded() && holders.any(|held| !scope.sees(&held)))
}
