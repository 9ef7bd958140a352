//! Writes a backup file.

use std::{
    iter::{self, Peekable},
    mem,
    sync::Arc,
    time::SystemTime,
};

use cidrd::{Allocation, Pool, Revision};
use sha2::{Digest, Sha256};

use super::format::{Header, Line, VERSION, hex};
use crate::ledger::{Backup, CoolingBlock, Cursor};

const CHUNK_BYTES: usize = 64 << 10;

/// What goes into the file. The two parts that can be vast are read as they are written.
pub struct Contents {
    pub revision: Revision,
    pub is_partial: bool,
    pub pools: Vec<Arc<Pool>>,
    pub cursors: Vec<Cursor>,
    pub allocations: Box<dyn Iterator<Item = Arc<Allocation>> + Send>,
    pub cooling: Box<dyn Iterator<Item = CoolingBlock> + Send>,
}

impl From<Backup> for Contents {
    fn from(backup: Backup) -> Self {
        let (allocations, cooling) = (Box::new(backup.allocations()), Box::new(backup.cooling()));
        let Backup { revision, pools, cursors, .. } = backup;
        Self { revision, is_partial: false, pools, cursors, allocations, cooling }
    }
}

/// The chunks of a backup file.
pub struct Exporter {
    lines: Peekable<Box<dyn Iterator<Item = Line> + Send>>,
    checksum: Sha256,
}

impl Exporter {
    pub fn new(contents: Contents, now: SystemTime) -> Self {
        let Contents { revision, is_partial: partial, pools, cursors, allocations, cooling } = contents;
        let time = humantime::format_rfc3339_seconds(now.max(SystemTime::UNIX_EPOCH)).to_string();
        let header =
            Header { version: VERSION, epoch: revision.epoch().to_owned(), revision: revision.number(), time, partial };
        let lines = iter::once(Line::CidrdBackup(header))
            .chain(pools.into_iter().map(|pool| Line::Pool(Box::new((&*pool).into()))))
            .chain(cursors.into_iter().map(|cursor| Line::Cursor((&cursor).into())))
            .chain(allocations.map(|allocation| Line::Allocation((&*allocation).into())))
            .chain(cooling.map(|block| Line::Cooling((&block).into())));
        Self { lines: (Box::new(lines) as Box<dyn Iterator<Item = Line> + Send>).peekable(), checksum: Sha256::new() }
    }
}

impl Iterator for Exporter {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        let append = |chunk: &mut Vec<u8>, line: &Line| {
            serde_json::to_writer(&mut *chunk, line)
                .expect("records have only string keys, and a Vec takes every write");
            chunk.push(b'\n');
        };
        self.lines.peek()?;
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        while let Some(line) = self.lines.next_if(|_| chunk.len() < CHUNK_BYTES) {
            append(&mut chunk, &line);
        }
        self.checksum.update(&chunk);
        if self.lines.peek().is_none() {
            append(&mut chunk, &Line::End { sha256: hex(mem::take(&mut self.checksum)) });
        }
        Some(chunk)
    }
}
