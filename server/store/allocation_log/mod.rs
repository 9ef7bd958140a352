//! The allocations, as the store keeps them: in pages that are only appended, where an owner's last record counts.
//!
//! A key for each owner would cost more than all the rest of a grant, on sled and on etcd alike.
//!
//! Once half of the log is outdated, it is compacted, a step before each round of the writer. First every allocation is
//! appended again. The pages from before then say nothing that later ones do not, and are deleted, oldest first, so that
//! no record outlasts the one that replaced it. The log is right after every step.

#[cfg(test)]
mod tests;

use std::{collections::VecDeque, iter, sync::Arc};

use cidrd::{Allocation, Filter, Revision};
use prost::Message;

use super::{
    Key, Op, Store, StoreError, damaged, decode, journal,
    keys::{self, Generation},
    record::{self, Compaction},
};
use crate::ledger::{Ledger, Loader, allocation_weight};

/// Records share a page up to about this size.
pub const PAGE_BYTES: usize = 4096;

// A weight is roughly what something costs a start, in the units of `allocation_weight`.
const PAGE_WEIGHT: usize = 1024;
const REMOVAL_WEIGHT: usize = 512;
/// Less than this is not worth a compaction.
const LEAST_OUTDATED: usize = 256 << 10;
/// What one step copies, or deletes. It holds calls up for a few milliseconds.
const STEP_WEIGHT: usize = 512 << 10;
const STEP_KEYS: usize = 256;
/// How much faster than the callers a compaction writes, at the least.
const PACE: usize = 4;

pub struct AllocationLog {
    generation: Generation,
    next_page: Option<u64>,
    /// The first key of each stretch that one step deletes, and how many keys the last stretch has.
    stretches: VecDeque<Key>,
    last_stretch_keys: usize,
    weight: Weight,
    compaction: Option<Compaction>,
}

#[derive(Default)]
struct Weight {
    /// Of every page and record.
    stored: usize,
    /// Of the records that count.
    live: usize,
    /// Of what the compaction under way will delete.
    to_delete: usize,
    /// Of the changes since the last step.
    recent: usize,
}

/// Loading, with the keys in order.
impl AllocationLog {
    pub fn new(generation: Generation) -> Self {
        let (next_page, stretches, last_stretch_keys, weight, compaction) = Default::default();
        Self { generation, next_page, stretches, last_stretch_keys, weight, compaction }
    }

    pub fn resume(&mut self, compaction: Compaction) {
        self.compaction = Some(compaction);
    }

    pub fn load(&mut self, key: &[u8], value: &[u8], epoch: &Revision, loader: &mut Loader) -> Result<(), StoreError> {
        let mut load_record = |record: record::Allocation| {
            let allocation = record.restore(epoch).map_err(damaged)?;
            if allocation.blocks.is_empty() {
                loader.remove_allocation(&allocation.space, &allocation.owner);
                return Ok(REMOVAL_WEIGHT);
            }
            let weight = allocation_weight(&allocation);
            loader.add_allocation(allocation);
            Ok::<_, StoreError>(weight)
        };
        let (number, mut records) = (keys::last_number(key), value);
        if key != self.generation.allocation_page(number) {
            self.weight.stored += load_record(decode(value)?)?;
        } else if self.next_page.replace(number.saturating_add(1)).is_some_and(|expected| expected != number) {
            return Err(damaged("a page of allocations is missing"));
        } else {
            while !records.is_empty() {
                let record = Message::decode_length_delimited(&mut records).map_err(damaged)?;
                self.weight.stored += load_record(record)?;
            }
        }
        self.note_key(key);
        if self.first_kept().is_some_and(|first_kept| *key < *first_kept) {
            self.weight.to_delete = self.weight.stored;
        }
        Ok(())
    }

    /// Notes a record that was loaded, and counts.
    pub fn note_live(&mut self, allocation: &Allocation) {
        self.weight.live += allocation_weight(allocation);
    }
}

/// Appending.
impl AllocationLog {
    /// Notes a record that is about to be appended.
    pub fn note_change(&mut self, before: Option<&Allocation>, after: Option<&Allocation>) {
        let [before, after] = [before, after].map(|side| side.map(allocation_weight));
        self.weight.live = (self.weight.live + after.unwrap_or(0)).saturating_sub(before.unwrap_or(0));
        self.weight.stored += after.unwrap_or(REMOVAL_WEIGHT);
        self.weight.recent += after.unwrap_or(REMOVAL_WEIGHT);
    }

    /// The key for the next page.
    pub fn add_page(&mut self) -> Key {
        let number = self.next_page();
        let key = self.generation.allocation_page(number);
        self.next_page = Some(number + 1);
        self.note_key(&key);
        key
    }

    /// What fills an empty log.
    pub fn import(&mut self, mut allocations: impl Iterator<Item = Arc<Allocation>>) -> impl Iterator<Item = Op> {
        iter::from_fn(move || {
            let (page, weight) = self.fill_page(&mut allocations)?;
            self.weight.live += weight;
            Some(page)
        })
    }

    /// With the weight of the records that it took.
    fn fill_page(&mut self, allocations: &mut impl Iterator<Item = Arc<Allocation>>) -> Option<(Op, usize)> {
        let (mut page, mut weight) = (Vec::new(), 0);
        while page.len() < PAGE_BYTES
            && let Some(allocation) = allocations.next()
        {
            weight += allocation_weight(&allocation);
            page.extend(record::Allocation::from(&*allocation).encode_length_delimited_to_vec());
        }
        self.weight.stored += weight;
        (!page.is_empty()).then(|| (Op::Put(self.add_page(), page), weight))
    }

    /// A compaction may have deleted every page, and would delete one with a lower number too.
    fn next_page(&self) -> u64 {
        self.next_page.or(self.compaction.as_ref().map(|it| it.first_kept)).unwrap_or(0)
    }

    fn note_key(&mut self, key: &[u8]) {
        if self.stretches.is_empty() || self.last_stretch_keys == STEP_KEYS || self.first_kept().as_deref() == Some(key)
        {
            self.stretches.push_back(key.to_vec());
            self.last_stretch_keys = 0;
        }
        self.last_stretch_keys += 1;
        self.weight.stored += PAGE_WEIGHT;
    }
}

/// Compaction.
impl AllocationLog {
    pub fn needs_compaction(&self) -> bool {
        self.compaction.is_some() || self.weight.stored > 2 * self.weight.live + LEAST_OUTDATED
    }

    /// Every change of the ledger's must have been given to the store.
    pub fn compact(&mut self, store: &mut dyn Store, ledger: &Ledger) -> Result<(), StoreError> {
        let mut steps = 1 + PACE * std::mem::take(&mut self.weight.recent) / STEP_WEIGHT;
        while steps > 0 && self.needs_compaction() {
            journal::commit_in_parts(store, self.step(ledger).into_iter())?;
            steps -= 1;
        }
        Ok(())
    }

    fn step(&mut self, ledger: &Ledger) -> Vec<Op> {
        let compaction = self.compaction.clone().unwrap_or_else(|| {
            self.weight.to_delete = self.weight.stored;
            Compaction { first_kept: self.next_page(), ..Compaction::default() }
        });
        self.compaction = Some(compaction.clone());
        if compaction.has_copied_all { vec![self.delete_oldest()] } else { self.copy_more(compaction, ledger) }
    }

    /// The progress is stored last, so that a start goes on from there, and does not take room for another copy.
    fn copy_more(&mut self, mut progress: Compaction, ledger: &Ledger) -> Vec<Op> {
        let (snapshot, everything) = (ledger.snapshot(None), Filter::all_spaces());
        let (start, mut ops, mut copied) = ((progress.space.clone(), progress.owner.clone()), Vec::new(), 0);
        let mut last = None;
        let mut rest = snapshot.matching(&everything, &start).inspect(|held| last = Some(held.clone()));
        while copied < STEP_WEIGHT
            && let Some((page, weight)) = self.fill_page(&mut rest)
        {
            ops.push(page);
            copied += weight;
        }
        drop(rest);
        match last.filter(|_| copied >= STEP_WEIGHT) {
            Some(last) => (progress.space, progress.owner) = (last.space.clone(), last.owner.clone()),
            None => progress.has_copied_all = true,
        }
        ops.push(Op::Put(self.generation.compaction(), progress.encode_to_vec()));
        self.compaction = Some(progress);
        ops
    }

    fn delete_oldest(&mut self) -> Op {
        if let Some(first_kept) = self.first_kept()
            && let Some(start) = self.stretches.pop_front_if(|start| *start < first_kept)
        {
            return Op::DeleteRange(start..self.stretches.front().cloned().unwrap_or(first_kept));
        }
        self.next_page = Some(self.next_page());
        (self.compaction, self.weight.stored) = (None, self.weight.stored - std::mem::take(&mut self.weight.to_delete));
        Op::Delete(self.generation.compaction())
    }

    fn first_kept(&self) -> Option<Key> {
        self.compaction.as_ref().map(|it| self.generation.allocation_page(it.first_kept))
    }
}
