//! Packs whole commands into one commit.

use std::collections::BTreeMap;

use prost::Message;

use super::{Capacity, Key, Op, keys::Generation, record::Head};

/// Events share a record up to about this size, which saves a key for each.
const PAGE_BYTES: usize = 4096;
/// Above what a page's key and the head take.
const PAGE_KEY_BYTES: usize = 128;
/// What a batch adds to its last command: a page of events, and the head.
const OWN_OPS: usize = 2;

/// What one command writes.
#[derive(Default)]
pub struct Command {
    pub ops: Vec<Op>,
    /// Its events, each with the length in front, and with the head that follows from it.
    pub events: Vec<(Vec<u8>, Head)>,
}

impl Command {
    fn bytes(&self) -> usize {
        let events = self.events.iter().map(|(event, _)| event.len() + PAGE_KEY_BYTES);
        self.ops.iter().map(Op::bytes).chain(events).sum()
    }
}

pub struct Batch {
    generation: Generation,
    /// The last change to each key.
    changes: BTreeMap<Key, Option<Vec<u8>>>,
    range_deletions: Vec<Op>,
    page: Vec<u8>,
    head: Option<Head>,
    bytes: usize,
}

impl Batch {
    pub fn new(generation: Generation) -> Self {
        let (changes, range_deletions, page, head, bytes) = Default::default();
        Self { generation, changes, range_deletions, page, head, bytes }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// An empty batch takes any command. One that is too large for a commit then goes through the journal.
    pub fn has_room_for(&self, command: &Command, capacity: Capacity) -> bool {
        let ops = self.changes.len() + self.range_deletions.len() + command.ops.len() + OWN_OPS;
        self.is_empty() || (ops <= capacity.ops && self.bytes + command.bytes() <= capacity.bytes)
    }

    pub fn add(&mut self, command: Command) {
        self.bytes += command.bytes();
        for op in command.ops {
            match op {
                Op::Put(key, value) => drop(self.changes.insert(key, Some(value))),
                Op::Delete(key) => drop(self.changes.insert(key, None)),
                Op::DeleteRange(_) => self.range_deletions.push(op),
            }
        }
        for (event, head) in command.events {
            self.page.extend(event);
            self.head = Some(head);
            if self.page.len() >= PAGE_BYTES {
                self.end_page();
            }
        }
    }

    pub fn into_ops(mut self) -> Vec<Op> {
        self.end_page();
        self.changes.extend(self.head.map(|head| (self.generation.head(), Some(head.encode_to_vec()))));
        let changes = self.changes.into_iter().map(|(key, value)| match value {
            Some(value) => Op::Put(key, value),
            None => Op::Delete(key),
        });
        self.range_deletions.into_iter().chain(changes).collect()
    }

    fn end_page(&mut self) {
        if let Some(head) = self.head.as_ref().filter(|_| !self.page.is_empty()) {
            self.changes.insert(self.generation.events(head.revision), Some(std::mem::take(&mut self.page)));
        }
    }
}
