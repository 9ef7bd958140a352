//! Writes a backup file.

use std::{
    iter::{self, Peekable},
    mem,
    sync::Arc,
    time::SystemTime,
};

use cidrd::{Allocation, Pool, Revision};
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use super::format::{Header, Line, VERSION, hex};
use crate::{
    ledger::{Backup, CoolingBlock, Cursor},
    store::{StoreError, history::View, record},
};

const CHUNK_BYTES: usize = 64 << 10;

/// What goes into the file. The parts that can be vast are read as they are written.
pub struct Contents {
    pub revision: Revision,
    pub is_partial: bool,
    pub pools: Vec<Arc<Pool>>,
    pub cursors: Vec<Cursor>,
    pub allocations: Box<dyn Iterator<Item = Arc<Allocation>> + Send>,
    pub cooling: Box<dyn Iterator<Item = CoolingBlock> + Send>,
    pub history: Option<watch::Receiver<View>>,
}

impl From<Backup> for Contents {
    fn from(backup: Backup) -> Self {
        let (allocations, cooling) = (Box::new(backup.allocations()), Box::new(backup.cooling()));
        let Backup { revision, pools, cursors, .. } = backup;
        Self { revision, is_partial: false, pools, cursors, allocations, cooling, history: None }
    }
}

/// The chunks of a backup file.
pub struct Exporter {
    lines: Peekable<Box<dyn Iterator<Item = Result<Line, StoreError>> + Send>>,
    checksum: Sha256,
}

impl Exporter {
    pub fn new(contents: Contents, now: SystemTime) -> Self {
        let Contents { revision, is_partial: partial, pools, cursors, allocations, cooling, history } = contents;
        let time = humantime::format_rfc3339_seconds(now.max(SystemTime::UNIX_EPOCH)).to_string();
        let header =
            Header { version: VERSION, epoch: revision.epoch().to_owned(), revision: revision.number(), time, partial };
        let lines = iter::once(Line::CidrdBackup(header))
            .chain(pools.into_iter().map(|pool| Line::Pool(Box::new((&*pool).into()))))
            .chain(cursors.into_iter().map(|cursor| Line::Cursor((&cursor).into())))
            .chain(allocations.map(|allocation| Line::Allocation((&*allocation).into())))
            .chain(cooling.map(|block| Line::Cooling((&block).into())))
            .map(Ok)
            .chain(history.into_iter().flat_map(move |views| history_lines(views, revision.clone(), now)));
        Self {
            lines: (Box::new(lines) as Box<dyn Iterator<Item = Result<Line, StoreError>> + Send>).peekable(),
            checksum: Sha256::new(),
        }
    }
}

/// The events up to a revision, and then what is missing from them. That comes last, since a trim can go on meanwhile.
fn history_lines(
    views: watch::Receiver<View>,
    last: Revision,
    now: SystemTime,
) -> impl Iterator<Item = Result<Line, StoreError>> {
    let mut position = Some(0);
    let next_lines = move || {
        let (after, view) = (position.take()?, views.borrow().clone());
        if view.epoch() != last.epoch() {
            return Some(vec![Err(StoreError::WriterEnded)]);
        }
        if after >= last.number() {
            let (since_unix_nanos, gaps) = (view.since_unix_nanos(), view.gaps().to_vec());
            let end = Line::History { since_unix_nanos, until_unix_nanos: record::unix_nanos(now), gaps };
            return Some(view.trimmed().into_iter().map(Line::Trimmed).chain([end]).map(Ok).collect());
        }
        Some(match view.events_after(after, "") {
            Ok((events, batch_end)) => {
                position = Some(batch_end);
                let events = events.iter().filter(|event| event.revision.number() <= last.number());
                events.map(|event| Ok(Line::Event(Box::new((&**event).into())))).collect()
            }
            Err(error) => vec![Err(error)],
        })
    };
    iter::from_fn(next_lines).flatten()
}

impl Iterator for Exporter {
    type Item = Result<Vec<u8>, StoreError>;

    fn next(&mut self) -> Option<Self::Item> {
        let append = |chunk: &mut Vec<u8>, line: &Line| {
            serde_json::to_writer(&mut *chunk, line)
                .expect("records have only string keys, and a Vec takes every write");
            chunk.push(b'\n');
        };
        self.lines.peek()?;
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        while let Some(line) = self.lines.next_if(|_| chunk.len() < CHUNK_BYTES) {
            match line {
                Ok(line) => append(&mut chunk, &line),
                Err(error) => return Some(Err(error)),
            }
        }
        self.checksum.update(&chunk);
        if self.lines.peek().is_none() {
            append(&mut chunk, &Line::End { sha256: hex(mem::take(&mut self.checksum)) });
        }
        Some(Ok(chunk))
    }
}
