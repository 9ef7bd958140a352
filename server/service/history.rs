//! ListHistory.

use std::{
    mem::take,
    time::{Duration, SystemTime},
};

use cidrd::{Revision, proto, wire::decode_time};

use super::{
    context::Context,
    error::Error,
    load::LargeReply,
    paging::{PAGE_BYTES, Pager, Position},
    query::parse_filter,
};
use crate::{
    access::Scope,
    ledger::Refusal,
    store::{history::View, record},
};

/// A page ends after looking through this many batches, so that a filter which passes little does not time out.
const BATCHES_A_PAGE: usize = 128;

pub async fn list(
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
    pager.revision.iter().try_for_each(|revision| log.check_epoch(revision))?;
    let (views, last) = (context.engine.history(), pager.revision.clone().unwrap_or_else(|| log.revision().clone()));
    context.reserve(LargeReply::PAGE).await?;
    let list = move |scope: &Scope| {
        let view = views.borrow().clone();
        let first = match (&pager.revision, start.and_then(|start| start.checked_sub(Duration::from_nanos(1)))) {
            (Some(_), _) => pager.start.event,
            (None, Some(just_before)) if just_before > SystemTime::UNIX_EPOCH => view.revision_at(just_before)?,
            (None, _) => 0,
        };
        let is_wanted = |event: &cidrd::Event| {
            start.is_none_or(|start| start <= event.time)
                && end.is_none_or(|end| event.time < end)
                && filter.matches_event(event)
                && scope.sees_event(event)
        };
        let hint = filter.owner.as_ref().or(filter.owner_prefix.as_ref()).or(filter.pool.as_ref()).map_or("", |it| it);
        let (mut events, mut bytes, mut position) = (Vec::new(), 0, first);
        'page: for _ in 0..BATCHES_A_PAGE {
            if position >= last.number() {
                break;
            }
            let (batch, batch_end) = view.events_after(position, hint)?;
            for event in batch.iter().filter(|event| event.revision.number() <= last.number() && is_wanted(event)) {
                if events.len() == pager.size || bytes >= PAGE_BYTES {
                    break 'page;
                }
                let shown = scope.show_event(event);
                (position, bytes) = (shown.revision, bytes + prost::Message::encoded_len(&shown));
                events.push(shown);
            }
            position = batch_end;
        }

        let view = latest(&views, &last)?;
        let (oldest_time, trimmed) = view.reach(&filter);
        // The first page said from when the list is complete, and a later one must keep to that.
        if pager.revision.is_some() && trimmed > first.max(pager.start.trimmed) {
            return Err(Refusal::RevisionUnavailable { revision: first, why: "was trimmed from history".into() }.into());
        }
        let next = Position { event: position, trimmed, ..Position::default() };
        let next_page_token = if position < last.number() { pager.token(&last, next) } else { String::new() };
        let gaps = view.gaps().iter().map(|gap| proto::HistoryGap {
            start_time: Some(record::time(gap.start_unix_nanos).into()),
            end_time: Some(record::time(gap.end_unix_nanos).into()),
        });
        let (oldest_time, gaps) = (Some(oldest_time.into()), gaps.collect());
        Ok(proto::ListHistoryResponse { events, next_page_token, oldest_time, revision: last.number(), epoch, gaps })
    };
    context.off_thread(list).await?
}

/// The view that tells what was trimmed during a read, unless an import has replaced history meanwhile.
pub fn latest(views: &tokio::sync::watch::Receiver<View>, read: &Revision) -> Result<View, Refusal> {
    let view = views.borrow().clone();
    if view.epoch() == read.epoch() { Ok(view) } else { Err(Refusal::another_epoch(read)) }
}
