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
//! g GENERATION a SPACE 0 OWNER         Allocation
//! g GENERATION r SPACE 0 POOL 0 FAMILY Cursor
//! g GENERATION c SPACE 0 CIDR          Cooling
//! g GENERATION e REVISION              Events up to that one, each with its length in front
//! ```
//!
//! Numbers are eight bytes, big-endian. No name holds a zero byte. An import fills the next generation,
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
pub const CURSOR: u8 = b'r';
pub const COOLING: u8 = b'c';
pub const EVENT: u8 = b'e';

#[derive(Debug, Clone, Copy)]
pub struct Generation(pub u64);

impl Generation {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub fn all(self) -> Range<Key> {
        self.prefix()..self.next().prefix()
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

    pub fn allocation(self, space: &str, owner: &str) -> Key {
        self.key(ALLOCATION, &[space.as_bytes(), owner.as_bytes()])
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

    fn prefix(self) -> Key {
        [b"g".as_slice(), &self.0.to_be_bytes()].concat()
    }

    fn key(self, tag: u8, parts: &[&[u8]]) -> Key {
        [self.prefix(), vec![tag], parts.join(&0)].concat()
    }
}
