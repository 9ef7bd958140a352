//! The key layout.
//!
//! ```text
//! m                                    Meta: format, epoch and the live generation
//! j NUMBER                             A piece of a change that is too large for one commit
//! k                                    Says that all of those pieces are there
//! n                                    In sled alone: the number of commits
//! z LENGTH KEY NUMBER                  In sled alone: the rest of a long value, piece by piece
//! g GENERATION h                       Head
//! g GENERATION f                       Floor
//! g GENERATION p SPACE 0 NAME          Pool
//! g GENERATION a SPACE 0 OWNER         Allocation, as format 1 stored it. A compaction moves it into a page
//! g GENERATION a 255 NUMBER            A page of Allocations, each with its length in front. One with no block is a release
//! g GENERATION A                       Compaction, while one is under way
//! g GENERATION r SPACE 0 POOL 0 FAMILY Cursor
//! g GENERATION c SPACE 0 CIDR          Cooling
//! g GENERATION e REVISION              Events up to that one, each with its length in front: the tail
//! g GENERATION b ID                    PoolHistory
//! g GENERATION s BATCH ID REVISION     A segment: some of one pool's events in a batch of the archive
//! g GENERATION t TIME BATCH            Finds a batch by its earliest time. Both are inverted, so the latest is first
//! g GENERATION u ID REVISION           SegmentLink
//! g GENERATION v SPACE 0 CIDR REVISION Version
//! ```
//!
//! Numbers are eight bytes, big-endian. No name holds the byte 0 or 255. An import fills the next generation,
//! and then makes it live by rewriting `m`.

use std::ops::Range;

use cidrd::{Cidr, Family};

use super::Key;

pub const META: &[u8] = b"m";
pub const JOURNAL: &[u8] = b"j";
pub const JOURNAL_IS_WHOLE: &[u8] = b"k";
pub const COMMITS: &[u8] = b"n";
pub const PIECES: &[u8] = b"z";

/// What the keys of a value's later pieces start with. One more byte numbers them.
pub fn pieces_of(key: &[u8]) -> Key {
    [PIECES, &(key.len() as u64).to_be_bytes(), key].concat()
}

pub const HEAD: u8 = b'h';
pub const FLOOR: u8 = b'f';
pub const POOL: u8 = b'p';
pub const ALLOCATION: u8 = b'a';
/// It is loaded before the allocations.
pub const COMPACTION: u8 = b'A';
pub const CURSOR: u8 = b'r';
pub const COOLING: u8 = b'c';
pub const EVENT: u8 = b'e';
pub const POOL_HISTORY: u8 = b'b';
// The archive's tags come after all others, since it is not loaded at start.
const SEGMENT: u8 = b's';
const BATCH_TIME: u8 = b't';
const SEGMENT_LINK: u8 = b'u';
const VERSION: u8 = b'v';

/// The number after a key's tag.
pub fn first_number(key: &[u8]) -> u64 {
    key.get(2 + size_of::<u64>()..).and_then(<[u8]>::first_chunk).copied().map_or(0, u64::from_be_bytes)
}

pub fn last_number(key: &[u8]) -> u64 {
    key.last_chunk().copied().map_or(0, u64::from_be_bytes)
}

pub fn with_last_number(key: &[u8], number: u64) -> Key {
    [&key[..key.len().saturating_sub(size_of::<u64>())], &number.to_be_bytes()].concat()
}

#[derive(Debug, Clone, Copy)]
pub struct Generation(pub u64);

impl Generation {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// All but the archive, with the pools first.
    pub fn loaded(self) -> [Range<Key>; 2] {
        [self.key(POOL, &[])..self.key(SEGMENT, &[]), self.prefix()..self.key(POOL, &[])]
    }

    /// The keys of every generation but this one.
    pub fn others(self) -> [Range<Key>; 2] {
        [b"g".to_vec()..self.prefix(), self.next().prefix()..b"h".to_vec()]
    }

    pub fn tag_of(self, key: &[u8]) -> Option<u8> {
        key.get(1 + size_of::<u64>()).copied()
    }

    pub fn head(self) -> Key {
        self.key(HEAD, &[])
    }

    pub fn floor(self) -> Key {
        self.key(FLOOR, &[])
    }

    pub fn pool(self, space: &str, name: &str) -> Key {
        self.key(POOL, &[space.as_bytes(), name.as_bytes()])
    }

    pub fn compaction(self) -> Key {
        self.key(COMPACTION, &[])
    }

    pub fn allocation_page(self, number: u64) -> Key {
        self.key(ALLOCATION, &[&[&[u8::MAX][..], &number.to_be_bytes()].concat()])
    }

    pub fn cursor(self, space: &str, pool: &str, family: Family) -> Key {
        self.key(CURSOR, &[space.as_bytes(), pool.as_bytes(), family.as_str().as_bytes()])
    }

    pub fn cooling(self, space: &str, cidr: Cidr) -> Key {
        self.key(COOLING, &[space.as_bytes(), cidr.to_string().as_bytes()])
    }

    pub fn events(self, revision: u64) -> Key {
        self.key(EVENT, &[&revision.to_be_bytes()])
    }

    pub fn pool_history(self, id: u64) -> Key {
        self.numbered(POOL_HISTORY, &[id])
    }

    /// The segments of one batch.
    pub fn batch(self, batch: u64) -> Range<Key> {
        self.numbered(SEGMENT, &[batch])..self.numbered(SEGMENT, &[batch, u64::MAX])
    }

    pub fn segment(self, batch: u64, pool_id: u64, first_revision: u64) -> Key {
        self.numbered(SEGMENT, &[batch, pool_id, first_revision])
    }

    pub fn batch_time(self, unix_nanos: u64, batch: u64) -> Key {
        self.numbered(BATCH_TIME, &[!unix_nanos, !batch])
    }

    /// The keys of the batches that start at or before a time, and of those that start after it.
    pub fn batch_times(self, unix_nanos: u64) -> (Range<Key>, Range<Key>) {
        let middle = self.numbered(BATCH_TIME, &[!unix_nanos]);
        (middle.clone()..self.key(SEGMENT_LINK, &[]), self.key(BATCH_TIME, &[])..middle)
    }

    pub fn segment_link(self, pool_id: u64, first_revision: u64) -> Key {
        self.numbered(SEGMENT_LINK, &[pool_id, first_revision])
    }

    /// The CIDR is its family's width, its address and its length, so the blocks inside one follow it.
    pub fn version(self, space: &str, cidr: Cidr, end_revision: u64) -> Key {
        let width = cidr.family().width();
        let address = &cidr.first_bits().to_be_bytes()[16 - usize::from(width / 8)..];
        self.key(
            VERSION,
            &[space.as_bytes(), &[&[width], address, &[cidr.prefix_length()], &end_revision.to_be_bytes()].concat()],
        )
    }

    fn numbered(self, tag: u8, numbers: &[u64]) -> Key {
        self.key(tag, &[&Vec::from_iter(numbers.iter().flat_map(|number| number.to_be_bytes()))])
    }

    fn prefix(self) -> Key {
        [b"g".as_slice(), &self.0.to_be_bytes()].concat()
    }

    fn key(self, tag: u8, parts: &[&[u8]]) -> Key {
        [&b"g"[..], &self.0.to_be_bytes(), &[tag], &parts.join(&0)].concat()
    }
}
