//! Watch. A watcher is only a position in the committed log, so a slow one costs the writer nothing.

use std::{sync::Arc, time::Duration};

use cidrd::{Filter, Revision, proto};
use futures::{Stream, stream};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    context::Context,
    error::Error,
    load::{LargeReply, Load, Permit},
    paging::take_bounded,
    query::parse_filter,
};
use crate::{
    access::Scope,
    engine::Unavailable,
    ledger::{Log, Refusal},
    store::history::View,
};

/// The most events that one step looks at.
const STEP: usize = 1024;
/// A message ends once it passes this. The server holds a message or two for a watcher that does not read.
const MESSAGE_BYTES: usize = 16 << 10;
/// A watcher whose filter passes nothing still hears of progress this often, so that it can resume.
const PROGRESS: Duration = Duration::from_secs(1);
/// The least time between messages to a watcher that has caught up. Without it, each of many
/// watchers would be woken, and written to, for every commit.
const PACE: Duration = Duration::from_millis(20);

struct Watcher {
    log: watch::Receiver<Log>,
    history: watch::Receiver<View>,
    load: Arc<Load>,
    scope: Arc<Scope>,
    filter: Filter,
    position: Revision,
    /// When the last message was sent, and up to which revision.
    last_sent: Option<(Instant, u64)>,
    _permit: Permit,
}

pub async fn start(
    context: Context,
    request: proto::WatchRequest,
) -> Result<impl Stream<Item = Result<proto::WatchResponse, Error>>, Error> {
    let filter = parse_filter(&context.scope, &request)?;
    let (_permit, log) = (context.load.admit_watch()?, context.engine.log());
    let ((position, floor), _) = context
        .run(move |ledger, _, _| {
            let current = ledger.log().revision();
            let after = Revision::new(request.epoch.trim(), request.revision.unwrap_or(current.number()));
            ledger.log().check_epoch(&after)?;
            Ok((current.with_number(after.number()), ledger.log().floor()))
        })
        .await?;
    let history = context.engine.history();
    if position.number() < floor.number().min(history.borrow().trimmed_revision()) {
        return Err(older_than_history(&position, &history.borrow()).into());
    }
    let watcher =
        Watcher { log, history, load: context.load, scope: context.scope, filter, position, last_sent: None, _permit };
    Ok(stream::try_unfold(watcher, |mut watcher| async move { Ok(Some((watcher.next().await?, watcher))) }))
}

fn older_than_history(position: &Revision, view: &View) -> Refusal {
    let why = format!("is older than history, which is whole only after revision {}", view.trimmed_revision());
    Refusal::RevisionUnavailable { revision: position.number(), why }
}

impl Watcher {
    async fn next(&mut self) -> Result<proto::WatchResponse, Error> {
        loop {
            let log = self.log.borrow_and_update().clone();
            let is_behind = log.check_epoch(&self.position).is_ok() && self.position.number() < log.floor().number();
            let (events, caught_up) = if is_behind {
                drop(log);
                (self.step_in_store().await?, false)
            } else {
                self.step(log)?
            };
            let revision = self.position.number();
            let progress_due = self.last_sent.filter(|&(_, sent)| sent < revision).map(|(at, _)| at + PROGRESS);
            if !events.is_empty() || self.last_sent.is_none() || progress_due.is_some_and(|due| due <= Instant::now()) {
                self.last_sent = Some((Instant::now(), revision));
                return Ok(proto::WatchResponse { events, revision, epoch: self.position.epoch().to_owned() });
            }
            if !caught_up {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::time::sleep(PACE).await;
            tokio::select! {
                changed = self.log.changed() => changed.map_err(|_| Unavailable::NotServing)?,
                () = sleep_until(progress_due.unwrap_or_else(Instant::now)), if progress_due.is_some() => {}
            }
        }
    }

    /// For a watcher that is further behind than the log in memory reaches.
    async fn step_in_store(&mut self) -> Result<Vec<proto::Event>, Error> {
        let permit = self.load.reserve(LargeReply::HISTORY).await?;
        let (view, after) = (self.history.borrow().clone(), self.position.number());
        let read = tokio::task::spawn_blocking(move || (view.events_after(after, ""), permit));
        let (events, _permit) = read.await.map_err(|_| Unavailable::NotServing)?;
        let (events, last) = events?;
        let is_whole = last > after && events.iter().map(|event| event.revision.number()).eq(after + 1..=last);
        if !is_whole {
            return Err(older_than_history(&self.position, &self.history.borrow()).into());
        }
        self.position = self.position.with_number(last);
        let matching = events.iter().filter(|event| self.filter.matches_event(event) && self.scope.sees_event(event));
        Ok(matching.map(|event| self.scope.show_event(event)).collect())
    }

    /// Moves on through the log. Returns the matching events, and whether that was all of it.
    fn step(&mut self, log: Log) -> Result<(Vec<proto::Event>, bool), Error> {
        let unseen = log.after(&self.position)?.take(STEP).inspect(|event| self.position = event.revision.clone());
        let mut matching = unseen
            .filter(|event| self.filter.matches_event(event) && self.scope.sees_event(event))
            .map(|event| self.scope.show_event(event));
        let events = take_bounded(&mut matching, STEP, MESSAGE_BYTES);
        drop(matching);
        Ok((events, self.position == *log.revision()))
    }
}
