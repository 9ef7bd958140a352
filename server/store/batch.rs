//! Packs whole commands into one commit.

use std::{collections::BTreeMap, mem};

use prost::Message;

use super::{
    Capacity, Key, Op,
    allocation_log::{AllocationLog, PAGE_BYTES},
    keys::Generation,
    record::Head,
};

/// Above what a store needs around a key, with a page's key or the head.
const KEY_BYTES: usize = 80;
/// What a batch adds to its last command: a page of allocations, a page of events, and the head.
const OWN_OPS: usize = 3;

/// What one command writes.
#[derive(Default)]
pub struct Command {
    /// Keys, each with its new value or `None` to delete it.
    pub changes: Vec<(Key, Option<Vec<u8>>)>,
    /// Its records for the [`AllocationLog`].
    pub allocations: Vec<Vec<u8>>,
    /// Its events, each with the length in front, and with the head that follows from it.
    pub events: Vec<(Vec<u8>, Head)>,
}

impl Command {
    /// The most that it adds to a batch.
    fn size(&self) -> Capacity {
        let records = self.allocations.iter().chain(self.events.iter().map(|(event, _)| event));
        let record_bytes: usize = records.map(Vec::len).sum();
        // It may also fill the two pages that are open.
        let pages = (record_bytes / PAGE_BYTES + 2).min(self.allocations.len() + self.events.len());
        let changes = self.changes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len));
        let ops = self.changes.len() + pages;
        Capacity { ops, bytes: changes.sum::<usize>() + record_bytes + ops * KEY_BYTES }
    }
}

pub struct Batch {
    generation: Generation,
    /// The last change to each key.
    changes: BTreeMap<Key, Option<Vec<u8>>>,
    /// The pages that are not full yet.
    allocations: Vec<u8>,
    events: Vec<u8>,
    head: Option<Head>,
    bytes: usize,
}

impl Batch {
    pub fn new(generation: Generation) -> Self {
        let (changes, allocations, events, head, bytes) = Default::default();
        Self { generation, changes, allocations, events, head, bytes }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// An empty batch takes any command. One that is too large for a commit then goes through the journal.
    pub fn has_room_for(&self, command: &Command, capacity: Capacity) -> bool {
        let added = command.size();
        let ops = self.changes.len() + added.ops + OWN_OPS;
        self.is_empty() || (ops <= capacity.ops && self.bytes + added.bytes + OWN_OPS * KEY_BYTES <= capacity.bytes)
    }

    pub fn add(&mut self, command: Command, log: &mut AllocationLog) {
        self.bytes += command.size().bytes;
        self.changes.extend(command.changes);
        for record in command.allocations {
            self.allocations.extend(record);
            if self.allocations.len() >= PAGE_BYTES {
                self.end_page_of_allocations(log);
            }
        }
        for (event, head) in command.events {
            self.events.extend(event);
            self.head = Some(head);
            if self.events.len() >= PAGE_BYTES {
                self.end_page_of_events();
            }
        }
    }

    pub fn into_ops(mut self, log: &mut AllocationLog) -> Vec<Op> {
        self.end_page_of_allocations(log);
        self.end_page_of_events();
        self.changes.extend(self.head.map(|head| (self.generation.head(), Some(head.encode_to_vec()))));
        let changes = self.changes.into_iter().map(|(key, value)| match value {
            Some(value) => Op::Put(key, value),
            None => Op::Delete(key),
        });
        changes.collect()
    }

    fn end_page_of_allocations(&mut self, log: &mut AllocationLog) {
        if !self.allocations.is_empty() {
            self.changes.insert(log.add_page(), Some(mem::take(&mut self.allocations)));
        }
    }

    fn end_page_of_events(&mut self) {
        if let Some(head) = self.head.as_ref().filter(|_| !self.events.is_empty()) {
            self.changes.insert(self.generation.events(head.revision), Some(mem::take(&mut self.events)));
        }
    }
}
