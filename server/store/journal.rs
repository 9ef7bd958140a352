//! Makes a change atomic although it is too large for one commit of the store.
//!
//! The change is first written to the journal, in pieces, and then one small commit marks the journal as whole. That
//! commit decides. Without it, the next start throws the pieces away. With it, the next start applies them, which
//! does no harm where they were applied already. Nothing is served in between, so nobody sees a part.

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;

use std::{mem, ops::Range};

use prost::Message;

use super::{Capacity, Key, OnDurable, Op, Store, StoreError, keys};

/// sled stores a value of up to 4 MiB.
const PIECE_BYTES: usize = 1 << 20;

/// An [`Op`], as the journal stores it. With neither a value nor an end, it deletes the key.
#[derive(Clone, PartialEq, Message)]
struct Entry {
    #[prost(bytes, tag = "1")]
    key: Key,
    #[prost(bytes, optional, tag = "2")]
    value: Option<Vec<u8>>,
    #[prost(bytes, optional, tag = "3")]
    range_end: Option<Key>,
}

/// Like [`Store::commit`], for any number and size of operations.
pub fn commit(store: &mut dyn Store, ops: Vec<Op>) -> Result<(), StoreError> {
    let capacity = store.capacity();
    if fits(&ops, capacity) {
        return store.commit(ops);
    }
    let mut journal = Vec::new();
    for op in &ops {
        let entry = match op.clone() {
            Op::Put(key, value) => Entry { key, value: Some(value), range_end: None },
            Op::Delete(key) => Entry { key, value: None, range_end: None },
            Op::DeleteRange(range) => Entry { key: range.start, value: None, range_end: Some(range.end) },
        };
        journal.extend(entry.encode_length_delimited_to_vec());
    }
    let pieces = journal.chunks(PIECE_BYTES.min(capacity.bytes / 2)).zip(0u64..);
    commit_in_parts(
        store,
        pieces.map(|(piece, number)| Op::Put([keys::JOURNAL, &number.to_be_bytes()].concat(), piece.to_vec())),
    )?;
    store.commit(vec![Op::Put(keys::JOURNAL_IS_WHOLE.to_vec(), Vec::new())])?;
    commit_in_parts(store, ops.into_iter())?;
    store.commit(vec![Op::DeleteRange(all_keys())])
}

/// Like [`Store::start_commit`], for any number and size of operations.
pub fn start_commit(store: &mut dyn Store, ops: Vec<Op>, on_durable: OnDurable) -> Result<(), StoreError> {
    if fits(&ops, store.capacity()) {
        store.start_commit(ops, on_durable)
    } else {
        commit(store, ops).map(|()| on_durable())
    }
}

fn fits(ops: &[Op], capacity: Capacity) -> bool {
    ops.len() <= capacity.ops && ops.iter().map(Op::bytes).sum::<usize>() <= capacity.bytes
}

/// Finishes or throws away what a crash, or a former leader, left in the journal.
pub fn recover(store: &mut dyn Store) -> Result<(), StoreError> {
    let (mut journal, mut is_whole) = (Vec::new(), false);
    store.scan(all_keys(), &mut |key, value| {
        is_whole = key == keys::JOURNAL_IS_WHOLE;
        journal.extend_from_slice(value);
        Ok(())
    })?;
    if journal.is_empty() {
        return Ok(());
    }
    let (mut ops, mut rest) = (Vec::new(), &journal[..]);
    while is_whole && !rest.is_empty() {
        let damaged = |error| StoreError::Damaged(format!("its journal cannot be read: {error}"));
        ops.push(match Entry::decode_length_delimited(&mut rest).map_err(damaged)? {
            Entry { key, value: Some(value), .. } => Op::Put(key, value),
            Entry { key, range_end: Some(end), .. } => Op::DeleteRange(key..end),
            Entry { key, .. } => Op::Delete(key),
        });
    }
    commit_in_parts(store, ops.into_iter())?;
    store.commit(vec![Op::DeleteRange(all_keys())])
}

/// The pieces, and then the mark.
fn all_keys() -> Range<Key> {
    keys::JOURNAL.to_vec()..[keys::JOURNAL_IS_WHOLE, b"\0"].concat()
}

/// In order, in as few commits as the store allows. It is not atomic.
pub fn commit_in_parts(store: &mut dyn Store, ops: impl Iterator<Item = Op>) -> Result<(), StoreError> {
    let (Capacity { ops: most_ops, bytes: most_bytes }, mut part, mut bytes) = (store.capacity(), Vec::new(), 0);
    for op in ops {
        if !part.is_empty() && (part.len() == most_ops || bytes + op.bytes() > most_bytes) {
            store.commit(mem::take(&mut part))?;
            bytes = 0;
        }
        bytes += op.bytes();
        part.push(op);
    }
    if part.is_empty() { Ok(()) } else { store.commit(part) }
}
