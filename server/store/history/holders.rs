//! Who held an address at a past revision.
//!
//! Each holder of that time either still holds the same allocation, or a later event ended that version of it. The
//! index has those events by address and revision, so only the first after the revision needs reading.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use cidrd::{Allocation, Cidr};
use prost::Message;

use super::{
    archive::start_revision,
    record::{EventTime, Version},
    view::{View, split_events},
};
use crate::store::{Key, StoreError, damaged, decode, keys};

impl View {
    /// The allocations that overlapped `address` at `revision`, by owner. `current` has those that do at a later
    /// revision, which is not later than this view.
    pub fn holders(
        &self,
        space: &str,
        address: Cidr,
        revision: u64,
        current: impl Iterator<Item = Arc<Allocation>>,
    ) -> Result<BTreeMap<String, Arc<Allocation>>, StoreError> {
        let mut found: Vec<_> = current.filter(|held| start_revision(held) <= revision).collect();
        for event in self.tail.iter().filter(|event| event.revision.number() > revision) {
            let ended = event.allocation.as_ref().and_then(|change| change.before());
            let was_holder = |ended: &&Arc<Allocation>| {
                start_revision(ended) <= revision
                    && ended.space == space
                    && ended.cidrs().any(|cidr| cidr.overlaps(address))
            };
            found.extend(ended.filter(was_holder).cloned());
        }
        if revision < self.floor.revision {
            found.extend(self.archived_holders(space, address, revision)?);
        }
        Ok(found.into_iter().map(|held| (held.owner.clone(), held)).collect())
    }

    fn archived_holders(&self, space: &str, address: Cidr, revision: u64) -> Result<Vec<Arc<Allocation>>, StoreError> {
        let lengths: BTreeSet<u8> =
            self.pools_in(Some(space)).flat_map(|pool| pool.record.prefix_lengths.iter().copied()).collect();
        let key = |cidr, revision| self.generation.version(space, cidr, revision);
        let mut versions = Vec::new();
        for &length in lengths.range(..=address.prefix_length()) {
            let around = Cidr::from_bits(address.family(), address.first_bits(), length);
            self.find_versions(key(around, revision + 1)..key(around, u64::MAX), revision, &mut versions)?;
        }
        if !address.is_single_address() {
            self.find_versions(
                key(address, u64::MAX)..key(address.last_address().into(), u64::MAX),
                revision,
                &mut versions,
            )?;
        }

        versions.sort_by_key(|(_, version)| version.segment.first_revision);
        let mut holders = Vec::new();
        for in_one_segment in versions.chunk_by(|(_, a), (_, b)| a.segment == b.segment) {
            for encoded in split_events(&self.read_segment(&in_one_segment[0].1.segment)?)? {
                let event = EventTime::decode_length_delimited(encoded).map_err(damaged)?;
                if in_one_segment.iter().any(|(end, _)| *end == event.revision) {
                    holders
                        .extend(self.decode(encoded)?.allocation.as_ref().and_then(|change| change.before()).cloned());
                }
            }
        }
        Ok(holders)
    }

    /// Adds the versions in a range of the index that were current at `revision`, each with the revision that ended it.
    fn find_versions(
        &self,
        mut range: Range<Key>,
        revision: u64,
        found: &mut Vec<(u64, Version)>,
    ) -> Result<(), StoreError> {
        let mut limit = 2;
        while range.start < range.end {
            let entries = self.reader.read(range.clone(), limit)?;
            for (key, value) in &entries {
                if *key < range.start {
                    continue;
                }
                let (end, version) = (keys::last_number(key), decode::<Version>(value)?);
                if version.start_revision <= revision && revision < end {
                    found.push((end, version));
                }
                // Any other holder of this block at the revision was still its holder when this version ended. So
                // without a conflict then, there is none, and the block's later versions can be skipped.
                let next = match end {
                    _ if end <= revision => revision + 1,
                    _ if version.conflict => end + 1,
                    _ => u64::MAX,
                };
                range.start = keys::with_last_number(key, next);
            }
            if entries.len() < limit {
                break;
            }
            limit = (limit * 2).min(256);
        }
        Ok(())
    }
}
