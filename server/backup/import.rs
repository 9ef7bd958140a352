//! Reads a backup file, and holds it to the rules that requests are held to.

use std::{collections::HashSet, mem, time::SystemTime};

use cidrd::{
    AdoptRequest, Revision,
    wire::{decode_cidr, excerpt, parse_each},
};
use prost::Message;
use sha2::{Digest, Sha256};

use super::format::{Header, Line, VERSION, hex};
use crate::{
    ledger::{Facts, Refusal, expiry, limits},
    store::{
        history::{Imported, record::Gap},
        record,
    },
};

/// Above the longest line that the limits on a pool allow.
const LINE_BYTES: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("this is not a cidrd backup: it must be UTF-8 text that starts with {{\"cidrd_backup\"")]
    NotABackup,
    #[error(
        "the backup has version {0}, and this cidrd reads up to version {VERSION}; import it with the cidrd that wrote it"
    )]
    Version(u32),
    #[error(
        "the backup is partial: it was exported by a caller that could not see everything, and the blocks that it \
         lacks would be granted again. Export as a caller with no bounds, or give --allow-partial (allow_partial)"
    )]
    Partial,
    #[error("the backup is altered or cut short at line {number}: {problem}")]
    Line { number: u64, problem: String },
    #[error("the backup is cut short: it ends after line {0}, without its checksum")]
    Truncated(u64),
    #[error("the backup was altered: its checksum does not match")]
    Altered,
    #[error("the backup's pools are not valid: {0}")]
    Pools(Box<Refusal>),
}

/// Reads a backup file, chunk by chunk.
#[derive(Default)]
pub struct Importer {
    pub allows_partial: bool,
    /// The start of a line whose end has not come yet.
    pending: Vec<u8>,
    line_number: u64,
    checksum: Sha256,
    header: Option<Header>,
    ended: bool,
    facts: Facts,
    history: Imported,
    last_event: u64,
    /// When the history ends. `None` if the backup has none.
    history_until: Option<u64>,
}

impl Importer {
    pub fn is_partial(&self) -> bool {
        self.header.as_ref().is_some_and(|header| header.partial)
    }

    pub fn feed(&mut self, chunk: &[u8]) -> Result<(), BackupError> {
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            self.pending.extend(piece);
            if piece.ends_with(b"\n") || self.pending.len() > LINE_BYTES {
                self.read_pending_line()?;
            }
        }
        Ok(())
    }

    /// The facts of a restored store: a new epoch and paused pools, with whatever history the backup has.
    pub fn finish(mut self, now: SystemTime) -> Result<(Facts, Imported), BackupError> {
        if !self.pending.is_empty() {
            self.read_pending_line()?;
        }
        let header = self.header.ok_or(BackupError::NotABackup)?;
        if !self.ended {
            return Err(BackupError::Truncated(self.line_number));
        }
        // Revisions go on from the clock, far past any that the old store gave out after the backup.
        // So not even a precondition that is sent without its epoch can match by chance.
        let number = (record::unix_nanos(now) / 1000).max(header.revision.min(u64::MAX / 2) + 1);
        let revision = Revision::new(uuid::Uuid::new_v4().to_string(), number);
        let mut facts = self.facts;
        facts.check_pools().map_err(|refusal| BackupError::Pools(refusal.into()))?;
        for pool in &mut facts.pools {
            pool.spec.paused = true;
            pool.revision = revision.clone();
        }
        let mut owners = HashSet::new();
        if let Some(twice) = facts.allocations.iter().find(|it| !owners.insert((&it.space, &it.owner))) {
            let problem = format!("{:?} has two allocations", twice.owner);
            return Err(BackupError::Line { number: self.line_number, problem });
        }
        for allocation in &mut facts.allocations {
            let own = allocation.history_start.or(allocation.revision.number().try_into().ok());
            allocation.history_start = own.filter(|_| self.history_until.is_some());
            allocation.revision = revision.clone();
            // The backup misses the renewals that were made after it.
            expiry::extend(allocation, now);
        }
        let (mut history, now) = (self.history, record::unix_nanos(now));
        match self.history_until {
            Some(until) => history.gaps.push(Gap { start_unix_nanos: until.min(now), end_unix_nanos: now }),
            None if history.events.is_empty() && history.trimmed.is_empty() => history.since_unix_nanos = now,
            None => {
                return Err(BackupError::Line { number: self.line_number, problem: "its history has no end".into() });
            }
        }
        history.gaps.retain(|gap| gap.end_unix_nanos > history.since_unix_nanos);
        Ok((Facts { revision, ..facts }, history))
    }

    fn read_pending_line(&mut self) -> Result<(), BackupError> {
        let text = mem::take(&mut self.pending);
        self.line_number += 1;
        let number = self.line_number;
        let bad_line = |problem: String| BackupError::Line { number, problem: excerpt(&problem) };
        // A byte order mark, CRLF and spaces around a line come from editors and transfers, and are not checksummed.
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).trim_ascii();
        if text.is_empty() {
            return Ok(());
        }
        match (serde_json::from_slice(text), &self.header) {
            _ if self.ended => return Err(bad_line("text follows the checksum".into())),
            (Ok(Line::CidrdBackup(header)), None) => match header.version {
                1..=VERSION if header.partial && !self.allows_partial => return Err(BackupError::Partial),
                1..=VERSION => self.header = Some(header),
                other => return Err(BackupError::Version(other)),
            },
            (_, None) => return Err(BackupError::NotABackup),
            (Ok(Line::End { sha256 }), _) if sha256 == hex(self.checksum.clone()) => self.ended = true,
            (Ok(Line::End { .. }), _) => return Err(BackupError::Altered),
            (Ok(line), _) => self.add(line).map_err(|refusal| bad_line(refusal.to_string()))?,
            (Err(error), _) => return Err(bad_line(error.to_string())),
        }
        self.checksum.update(text);
        self.checksum.update(b"\n");
        Ok(())
    }

    fn add(&mut self, line: Line) -> Result<(), Refusal> {
        let facts = &mut self.facts;
        match line {
            Line::Pool(pool) => facts.pools.push(pool.restore(&facts.revision)?),
            Line::Allocation(allocation) => {
                let allocation = allocation.restore(&facts.revision)?;
                let mut as_request = AdoptRequest::new(&allocation.owner, allocation.cidrs()).space(&allocation.space);
                (as_request.uid, as_request.labels) = (allocation.uid.clone(), allocation.labels.clone());
                as_request.description.clone_from(&allocation.description);
                as_request.ttl = allocation.expiry.map(|expiry| expiry.ttl);
                limits::adopt(&as_request)?;
                facts.allocations.push(allocation);
            }
            Line::Cursor(cursor) => {
                let cursor = cursor.restore()?;
                limits::pool_name(&cursor.space, &cursor.pool)?;
                facts.cursors.push(cursor);
            }
            Line::Cooling(cooling) => {
                let block = cooling.restore()?;
                limits::owner(&block.space, &block.owner, None)?;
                facts.cooling.push(block);
            }
            Line::Event(stored) => {
                self.history.events.extend(stored.encode_length_delimited_to_vec());
                let event = stored.restore(&facts.revision)?;
                let (number, last) =
                    (event.revision.number(), self.header.as_ref().map_or(0, |it| it.revision.min(u64::MAX / 2)));
                if number <= mem::replace(&mut self.last_event, number) || number > last {
                    return Err(Refusal::invalid("revision", format!("{number} is out of order")));
                }
                if event.allocation.is_some() == event.pool.is_some() {
                    return Err(Refusal::invalid("event", "must be about one allocation or one pool"));
                }
                for held in event.allocation.iter().flat_map(|change| change.sides()) {
                    limits::adopt(&AdoptRequest::new(&held.owner, held.cidrs()).space(&held.space))?;
                }
                event.pool.iter().flat_map(|change| change.sides()).try_for_each(|pool| limits::pool(&pool.spec))?;
            }
            Line::Trimmed(trimmed) => {
                limits::name("space", &trimmed.space)?;
                parse_each("cidrs", &trimmed.reach.cidrs, decode_cidr)?;
                parse_each("ranges", &trimmed.reach.ranges, decode_cidr)?;
                self.history.trimmed.push(trimmed);
            }
            Line::History { since_unix_nanos, until_unix_nanos, gaps } => {
                (self.history.since_unix_nanos, self.history.gaps) = (since_unix_nanos, gaps);
                self.history_until = Some(until_unix_nanos);
            }
            Line::CidrdBackup(_) | Line::End { .. } => return Err(Refusal::invalid("cidrd_backup", "stands twice")),
        }
        Ok(())
    }
}
