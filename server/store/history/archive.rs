//! Lays a batch of events out in the archive.

use std::{collections::BTreeMap, sync::Arc};

use cidrd::{Allocation, Block, Event};
use prost::Message;

use super::{
    History,
    record::{SegmentLink, Version},
};
use crate::store::{Op, StoreError, record};

/// A batch is read whole, so these bound one read.
pub const BATCH_EVENTS: usize = 1024;
pub const BATCH_BYTES: usize = 256 << 10;
/// Under the size at which sled's values are split. So a reader never sees half of a segment that a trim rewrites.
const SEGMENT_BYTES: usize = 16_000;

/// What an event counts towards the bound on bytes: itself, its entries in the index, and its share of the keys.
pub fn cost(event: &Event, encoded_bytes: usize) -> u64 {
    const KEY_BYTES: usize = 96;
    (encoded_bytes + KEY_BYTES + ended_blocks(event).map(|(ended, _)| KEY_BYTES + ended.space.len()).sum::<usize>())
        as u64
}

/// The space and the pool whose history an event is part of. For an allocation, that is the pool of its first block.
pub fn pool_of(event: &Event) -> (&str, &str) {
    match (event.allocation.as_ref().map(|change| change.subject()), &event.pool) {
        (Some(held), _) => {
            (&held.space, held.blocks.first().and_then(|block| block.pool.as_deref()).unwrap_or_default())
        }
        (None, Some(change)) => (&change.subject().spec.space, &change.subject().spec.name),
        (None, None) => ("", ""),
    }
}

/// Each block of the allocation that an event released or replaced.
pub fn ended_blocks(event: &Event) -> impl Iterator<Item = (&Allocation, &Block)> {
    let ended = event.allocation.iter().filter_map(|change| change.before());
    ended.flat_map(|ended| ended.blocks.iter().map(move |block| (&**ended, block)))
}

/// The revision since which an allocation has been as it is. A restore changes its revision, and nothing else.
pub fn start_revision(allocation: &Allocation) -> u64 {
    allocation.history_start.map_or(allocation.revision.number(), Into::into)
}

pub fn batches<T>(events: impl IntoIterator<Item = T>, size: impl Fn(&T) -> usize) -> impl Iterator<Item = Vec<T>> {
    let mut events = events.into_iter();
    std::iter::from_fn(move || {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < BATCH_EVENTS
            && bytes < BATCH_BYTES
            && let Some(event) = events.next()
        {
            bytes += size(&event);
            batch.push(event);
        }
        Some(batch).filter(|batch| !batch.is_empty())
    })
}

impl History {
    /// Counts the events into their pools, and returns what stores them. Each comes with how it is stored.
    pub(super) fn archive_batch(&mut self, events: &[(Arc<Event>, &[u8])]) -> Result<Vec<Op>, StoreError> {
        let generation = self.state.generation;
        let batch = events.last().map_or(0, |(last, _)| last.revision.number());
        let batch_unix_nanos = events.iter().map(|(event, _)| record::unix_nanos(event.time)).min().unwrap_or_default();
        // If the clock was set back, this batch hides those that start later, so that times and revisions keep one order.
        let hidden = self.state.reader.read(generation.batch_times(batch_unix_nanos).1, usize::MAX)?;
        let mut ops = Vec::from_iter(hidden.into_iter().map(|(key, _)| Op::Delete(key)));
        ops.push(Op::Put(generation.batch_time(batch_unix_nanos, batch), Vec::new()));
        let mut segments = BTreeMap::<_, Vec<(SegmentLink, Vec<u8>)>>::new();
        for (event, encoded) in events {
            let revision = event.revision.number();
            let pool = &mut self.pool_mut_for(event).record;
            if pool.events == 0 {
                pool.oldest_unix_nanos = record::unix_nanos(event.time);
            }
            (pool.events, pool.bytes) = (pool.events + 1, pool.bytes + cost(event, encoded.len()));

            let of_pool = segments.entry(pool_of(event)).or_default();
            let (link, mut segment) =
                of_pool.pop_if(|(_, segment)| segment.len() + encoded.len() <= SEGMENT_BYTES).unwrap_or((
                    SegmentLink { batch, pool_id: pool.id, first_revision: revision, batch_unix_nanos },
                    Vec::new(),
                ));
            segment.extend_from_slice(encoded);
            of_pool.push((link, segment));

            for (ended, block) in ended_blocks(event) {
                let segment = SegmentLink { batch_unix_nanos: 0, ..link };
                let version = Version { start_revision: start_revision(ended), conflict: block.conflict, segment };
                ops.push(Op::Put(generation.version(&ended.space, block.cidr, revision), version.encode_to_vec()));
                if !pool.prefix_lengths.contains(&block.cidr.prefix_length()) {
                    pool.prefix_lengths.push(block.cidr.prefix_length());
                }
            }
        }
        for ((space, pool), segments) in segments {
            ops.push(self.pool_mut(space.to_owned(), pool.to_owned()).put(generation));
            for (link, segment) in segments {
                ops.push(Op::Put(generation.segment_link(link.pool_id, link.first_revision), link.encode_to_vec()));
                ops.push(Op::Put(generation.segment(link.batch, link.pool_id, link.first_revision), segment));
            }
        }
        Ok(ops)
    }
}
