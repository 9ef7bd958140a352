//! The allocations, as the store keeps them: in pages that are only appended, where an owner's last record counts.
//!
//! A key for each owner would cost more than all the rest of a grant, on sled and on etcd alike.
//!
//! Once half of the log is outdated, it is compacted, a step before each round of the writer. First every allocation is
//! appended again. The pages from before then say nothing that later ones do not, and are deleted, oldest first, so that
//! no record outlasts the one that replaced it. The log is right after every step, and a crash only ends the compaction.

#[cfg(test)]
mod tests;

use cidrd::{Allocation, Filter, Revision};
use prost::Message;

use super::{
    Key, Op, Store, StoreError, damaged, decode, journal,
    keys::{self, Generation},
    record,
};
use crate::ledger::{Ledger, Loader, OwnerKey, allocation_weight};

/// Records share a page up to about this size.
pub const PAGE_BYTES: usize = 4096;

// A weight is roughly what something costs a start, in the units of `allocation_weight`.
const PAGE_WEIGHT: usize = 1024;
const REMOVAL_WEIGHT: usize = 512;
/// Less than this is not worth a compaction.
const LEAST_OUTDATED: usize = 256 << 10;
/// What one step copies, or deletes. It holds calls up for a few milliseconds.
const STEP_WEIGHT: usize = 512 << 10;
const STEP_PAGES: usize = 256;

pub struct AllocationLog {
    generation: Generation,
    next_page: Option<u64>,
    /// The weight of all its pages and records, and that of the records that count.
    stored: usize,
    live: usize,
    /// What it weighed after the last step.
    stored_at_last_step: usize,
    compaction: Option<Compaction>,
}

struct Compaction {
    /// The key of the first page that stays, and the weight of those before it.
    first_kept: Key,
    outdated: usize,
    /// The last owner that was copied, or `None` once all are.
    copied: Option<OwnerKey>,
}

impl AllocationLog {
    pub fn new(generation: Generation) -> Self {
        Self { generation, next_page: None, stored: 0, live: 0, stored_at_last_step: 0, compaction: None }
    }

    /// Takes the log's keys in order.
    pub fn load(&mut self, key: &[u8], value: &[u8], epoch: &Revision, loader: &mut Loader) -> Result<(), StoreError> {
        self.stored += PAGE_WEIGHT;
        let number = keys::last_number(key);
        if key != self.generation.allocation_page(number) {
            return self.load_record(decode(value)?, epoch, loader);
        }
        if self.next_page.replace(number.saturating_add(1)).is_some_and(|expected| expected != number) {
            return Err(damaged("a page of allocations is missing"));
        }
        let mut records = value;
        while !records.is_empty() {
            let record = record::Allocation::decode_length_delimited(&mut records).map_err(damaged)?;
            self.load_record(record, epoch, loader)?;
        }
        Ok(())
    }

    fn load_record(&mut self, record: record::Allocation, epoch: &Revision, to: &mut Loader) -> Result<(), StoreError> {
        let allocation = record.restore(epoch).map_err(damaged)?;
        if allocation.blocks.is_empty() {
            self.stored += REMOVAL_WEIGHT;
            to.remove_allocation(&allocation.space, &allocation.owner);
        } else {
            self.stored += allocation_weight(&allocation);
            to.add_allocation(allocation);
        }
        self.stored_at_last_step = self.stored;
        Ok(())
    }

    /// Notes a record that was loaded, and counts.
    pub fn note_live(&mut self, allocation: &Allocation) {
        self.live += allocation_weight(allocation);
    }

    /// Notes a record that is about to be appended.
    pub fn note_change(&mut self, before: Option<&Allocation>, after: Option<&Allocation>) {
        let [before, after] = [before, after].map(|side| side.map(allocation_weight));
        self.live = (self.live + after.unwrap_or(0)).saturating_sub(before.unwrap_or(0));
        self.stored += after.unwrap_or(REMOVAL_WEIGHT);
    }

    /// The key for the next page.
    pub fn add_page(&mut self) -> Key {
        let number = self.next_page.unwrap_or(0);
        (self.next_page, self.stored) = (Some(number + 1), self.stored + PAGE_WEIGHT);
        self.generation.allocation_page(number)
    }

    /// What fills an empty log.
    pub fn import(&mut self, allocations: impl Iterator<Item: AsRef<Allocation>>) -> impl Iterator<Item = Op> {
        self.append(allocations, true)
    }

    fn append(
        &mut self,
        mut allocations: impl Iterator<Item: AsRef<Allocation>>,
        are_new: bool,
    ) -> impl Iterator<Item = Op> {
        std::iter::from_fn(move || {
            let mut page = Vec::new();
            while page.len() < PAGE_BYTES
                && let Some(allocation) = allocations.next()
            {
                let allocation = allocation.as_ref();
                self.note_change((!are_new).then_some(allocation), Some(allocation));
                page.extend(record::Allocation::from(allocation).encode_length_delimited_to_vec());
            }
            (!page.is_empty()).then(|| Op::Put(self.add_page(), page))
        })
    }

    pub fn needs_compaction(&self) -> bool {
        self.compaction.is_some() || self.stored > 2 * self.live + LEAST_OUTDATED
    }

    /// Takes enough steps to outpace the writes. Every change of the ledger's must have been given to the store.
    pub fn compact(&mut self, store: &mut dyn Store, ledger: &Ledger) -> Result<(), StoreError> {
        for _ in 0..=4 * self.stored.saturating_sub(self.stored_at_last_step) / STEP_WEIGHT {
            if self.needs_compaction() {
                self.step(store, ledger)?;
            }
        }
        self.stored_at_last_step = self.stored;
        Ok(())
    }

    fn step(&mut self, store: &mut dyn Store, ledger: &Ledger) -> Result<(), StoreError> {
        store.finish_commits()?;
        let mut compaction = self.compaction.take().unwrap_or_else(|| Compaction {
            first_kept: self.generation.allocation_page(self.next_page.unwrap_or(0)),
            outdated: self.stored,
            copied: Some(OwnerKey::default()),
        });
        if let Some(last) = &compaction.copied {
            compaction.copied = self.copy_after(last, store, ledger)?;
        } else if !self.delete_before(&compaction.first_kept, store)? {
            self.stored -= compaction.outdated;
            return Ok(());
        }
        self.compaction = Some(compaction);
        Ok(())
    }

    /// Returns where to go on, if there may be more.
    fn copy_after(
        &mut self,
        last: &OwnerKey,
        store: &mut dyn Store,
        ledger: &Ledger,
    ) -> Result<Option<OwnerKey>, StoreError> {
        let (snapshot, everything) = (ledger.snapshot(None), Filter::default());
        let (mut rest, mut taken, mut weight) = (snapshot.matching(&everything, last), Vec::new(), 0);
        while weight < STEP_WEIGHT
            && let Some(held) = rest.next()
        {
            weight += allocation_weight(&held);
            taken.push(held);
        }
        journal::commit_in_parts(store, self.append(taken.iter(), false))?;
        Ok(taken.last().filter(|_| weight >= STEP_WEIGHT).map(|held| (held.space.clone(), held.owner.clone())))
    }

    /// Returns whether there may be more.
    fn delete_before(&self, first_kept: &Key, store: &mut dyn Store) -> Result<bool, StoreError> {
        let start = self.generation.allocations();
        let oldest = store.reader().read(start.clone()..first_kept.clone(), STEP_PAGES)?;
        if let Some((last, _)) = oldest.last() {
            store.commit(vec![Op::DeleteRange(start..[last, &[0][..]].concat())])?;
        }
        Ok(oldest.len() == STEP_PAGES)
    }
}
