//! Watch. A watcher is only a position in the committed log, so a slow one costs the writer nothing.

use std::{sync::Arc, time::Duration};

use cidrd::{Filter, Revision, proto, wire::Encode};
use futures::{StreamExt, stream, stream::BoxStream};
use tokio::{
    sync::{OwnedSemaphorePermit, watch},
    time::{Instant, sleep_until},
};
use tonic::Status;

use super::{Api, lists::parse_filter, paging::take_bounded};
use crate::{
    access::{PolicyChanges, Scope},
    duty::Duties,
    engine::Unavailable,
    ledger::Log,
    planted::Bug,
};

/// The most events that one step looks at.
const STEP: usize = 1024;
/// A watcher whose filter passes nothing still hears of progress this often, so that it can resume.
const PROGRESS: Duration = Duration::from_secs(1);
/// The least time between messages to a watcher that has caught up. Without it, each of many
/// watchers would be woken, and written to, for every commit.
const PACE: Duration = Duration::from_millis(20);

struct Watcher {
    log: watch::Receiver<Log>,
    duties: Duties,
    scope: Arc<Scope>,
    /// A change since the caller was authenticated ends the watch. It resumes under its new scope, or not at all.
    callers: PolicyChanges,
    filter: Filter,
    position: Revision,
    /// When the last message was sent, and up to which revision.
    told: Option<(Instant, u64)>,
    _place: OwnedSemaphorePermit,
}

pub async fn start(
    api: &Api,
    callers: PolicyChanges,
    (scope, request): (Arc<Scope>, proto::WatchRequest),
) -> Result<BoxStream<'static, Result<proto::WatchResponse, Status>>, Status> {
    let filter = parse_filter(&scope, &request)?;
    let _place = api.streams.clone().try_acquire_owned().map_err(|_| Unavailable::Overloaded)?;
    let mut duties = api.duties.clone();
    let log = duties.borrow_and_update().engine().ok_or(Unavailable::NotServing)?.log();
    let after = request.revision.map(|number| Revision::new(request.epoch.trim(), number));
    let (position, _) = api
        .run(|ledger, _| {
            let current = ledger.log().revision();
            let after = after.unwrap_or_else(|| current.clone());
            ledger.log().after(&after).map(|_| current.with_number(after.number()))
        })
        .await?;
    let watcher = Watcher { log, duties, scope, callers, filter, position, told: None, _place };
    Ok(stream::try_unfold(watcher, |mut watcher| async move { Ok(Some((watcher.next().await?, watcher))) }).boxed())
}

impl Watcher {
    async fn next(&mut self) -> Result<proto::WatchResponse, Status> {
        loop {
            if self.callers.has_changed().unwrap_or(true) {
                return Err(Unavailable::NotServing.into());
            }
            let (events, caught_up) = self.step()?;
            let revision = self.position.number();
            let progress_due = self.told.filter(|&(_, told)| told < revision).map(|(at, _)| at + PROGRESS);
            if !events.is_empty() || self.told.is_none() || progress_due.is_some_and(|due| due <= Instant::now()) {
                self.told = Some((Instant::now(), revision));
                return Ok(proto::WatchResponse { events, revision, epoch: self.position.epoch().to_owned() });
            }
            if !caught_up {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::time::sleep(PACE).await;
            tokio::select! {
                changed = self.log.changed() => changed.map_err(|_| Unavailable::NotServing)?,
                _ = self.callers.changed() => return Err(Unavailable::NotServing.into()),
                _ = self.duties.changed() => return Err(Unavailable::NotServing.into()),
                () = sleep_until(progress_due.unwrap_or_else(Instant::now)), if progress_due.is_some() => {}
            }
        }
    }

    /// Moves on through the log. Returns the matching events, and whether that was all of it.
    fn step(&mut self) -> Result<(Vec<proto::Event>, bool), Status> {
        let log = self.log.borrow_and_update().clone();
        let unseen = log.after(&self.position)?.take(STEP).inspect(|event| self.position = event.revision.clone());
        let mut matching = unseen
            .filter(|event| self.filter.matches_event(event) && self.scope.sees_event(event))
            .skip(usize::from(self.told.is_none() && Bug::WatchGap.is_planted()))
            .map(|event| event.encode());
        let events = take_bounded(&mut matching, STEP);
        drop(matching);
        Ok((events, self.position == *log.revision()))
    }
}
