//! `cidrctl history` and `watch`.

use std::{ops::Range, time::SystemTime};

use cidrd::{History, Revision, proto, text::rounded_up, wire::Encode};
use futures::TryStreamExt;
use serde_json::Value;

use crate::{
    failure::Failure, input, list::FilterFlags, listing::Listing, output::json, session::Session, tables,
    terminal::note,
};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  cidrctl history --address 10.32.4.17\n  cidrctl history --pool pods --since '1 day ago'"
)]
pub struct Flags {
    #[command(flatten)]
    filter: FilterFlags,
    /// RFC 3339, a local time, or a time ago such as '2h ago'
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    since: Option<SystemTime>,
    /// Up to but not including this time
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    until: Option<SystemTime>,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cidrctl watch --pool pods\n  cidrctl watch --revision 1200 -o json")]
pub struct WatchFlags {
    #[command(flatten)]
    filter: FilterFlags,
    /// Start after this revision [default: now]
    #[arg(long, value_name = "N")]
    revision: Option<u64>,
    /// The epoch of that revision
    #[arg(long, value_name = "ID", requires = "revision", value_parser = input::name)]
    epoch: Option<String>,
}

pub async fn run(session: &Session, Flags { filter, since, until }: Flags) -> Result<(), Failure> {
    let columns = "[SPACE] REVISION TIME EVENT NAME CHANGE CALLER";
    let mut listing = Listing::new(session.out.format, "events", columns).all_spaces(filter.all_spaces);
    let mut pages = session.client.history_pages(&filter.filter(session), since, until);
    let mut whole = Value::Null;
    while let Some(page) = pages.try_next().await? {
        if whole.is_null() {
            note_what_is_missing(&page, since, until);
        }
        for event in &page.events {
            let row = || {
                let (space, row) = tables::event_row(event);
                [vec![space.to_owned()], row].concat()
            };
            listing.push(row, || json(&event.encode()))?;
        }
        let gap = |gap: &Range<SystemTime>| proto::HistoryGap {
            start_time: Some(gap.start.into()),
            end_time: Some(gap.end.into()),
        };
        whole = json(&proto::ListHistoryResponse {
            oldest_time: page.oldest_time.map(Into::into),
            revision: page.revision.number(),
            epoch: page.revision.epoch().to_owned(),
            gaps: page.gaps.iter().map(gap).collect(),
            ..Default::default()
        });
    }
    listing.finish(whole)
}

fn note_what_is_missing(history: &History, since: Option<SystemTime>, until: Option<SystemTime>) {
    if let Some(oldest) = history.oldest_time.filter(|&oldest| since.is_none_or(|since| since < oldest)) {
        note(format_args!("history reaches back only to {}", tables::time(rounded_up(oldest))));
    }
    let is_asked = |gap: &&Range<SystemTime>| {
        since.is_none_or(|since| since < gap.end) && until.is_none_or(|until| gap.start < until)
    };
    for gap in history.gaps.iter().filter(is_asked) {
        let (backup, restore) = (tables::time(gap.start), tables::time(rounded_up(gap.end)));
        note(format_args!("history lacks what changed between the backup at {backup} and its restore at {restore}"));
    }
}

pub async fn watch(session: &Session, flags: WatchFlags) -> Result<(), Failure> {
    let all_spaces = flags.filter.all_spaces;
    let filter = flags.filter.filter(session);
    let after = flags.revision.map(|number| Revision::new(flags.epoch.unwrap_or_default(), number));
    // The resuming watch waits for ever, which would hide a wrong --server.
    let first = session.client.watch_until_disconnected(&filter, after.as_ref()).await?.try_next().await?;
    let start = first.map(|first| first.revision.with_number(after.as_ref().unwrap_or(&first.revision).number()));
    start.iter().for_each(|start| note(format_args!("watching after revision {start}")));
    let mut events = session.client.watch(filter, start);
    while let Some(event) = events.try_next().await? {
        session.out.show_next(|| tables::event_line(&event, all_spaces), || json(&event.encode()))?;
    }
    Ok(())
}
