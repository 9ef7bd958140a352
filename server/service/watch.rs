//! Watch. A watcher is only a position in the committed log, so a slow one costs the writer nothing.

use std::{sync::Arc, time::Duration};

use cidrd::{Filter, Revision, proto};
use futures::{Stream, stream};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{context::Context, error::Error, lists::parse_filter, load::Permit, paging::take_bounded};
use crate::{access::Scope, engine::Unavailable, ledger::Log, planted::Bug};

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
    let (position, _) = context
        .run(move |ledger, _, _| {
            let current = ledger.log().revision();
            let after = Revision::new(request.epoch.trim(), request.revision.unwrap_or(current.number()));
            Ok(ledger.log().after(&after).map(|_| current.with_number(after.number()))?)
        })
        .await?;
    let watcher = Watcher { log, scope: context.scope, filter, position, last_sent: None, _permit };
    Ok(stream::try_unfold(watcher, |mut watcher| async move { Ok(Some((watcher.next().await?, watcher))) }))
}

impl Watcher {
    async fn next(&mut self) -> Result<proto::WatchResponse, Error> {
        loop {
            let (events, caught_up) = self.step()?;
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

    /// Moves on through the log. Returns the matching events, and whether that was all of it.
    fn step(&mut self) -> Result<(Vec<proto::Event>, bool), Error> {
        let log = self.log.borrow_and_update().clone();
        let unseen = log.after(&self.position)?.take(STEP).inspect(|event| self.position = event.revision.clone());
        let mut matching = unseen
            .filter(|event| self.filter.matches_event(event) && self.scope.sees_event(event))
            .skip(usize::from(self.last_sent.is_none() && Bug::WatchGap.is_planted()))
            .map(|event| self.scope.show_event(event));
        let events = take_bounded(&mut matching, STEP, MESSAGE_BYTES);
        drop(matching);
        Ok((events, self.position == *log.revision()))
    }
}
