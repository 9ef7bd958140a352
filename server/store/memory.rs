//! A store for tests.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use super::{Capacity, Entries, Key, Op, Reader, Store, StoreError, Visit};

/// Clones share their contents, so opening a clone is a restart.
#[derive(Clone, Default)]
pub struct MemoryStore(pub Arc<Mutex<BTreeMap<Key, Vec<u8>>>>);

impl Store for MemoryStore {
    fn scan(&self, range: Range<Key>, visit: Visit) -> Result<(), StoreError> {
        self.0.lock().unwrap().range(range).try_for_each(|(key, value)| visit(key, value))
    }

    /// Small, so that batches are split.
    fn capacity(&self) -> Capacity {
        Capacity { ops: 8, bytes: 4096 }
    }

    fn confirm(&mut self) -> Result<(), StoreError> {
        Ok(())
    }

    fn commit(&mut self, ops: Vec<Op>) -> Result<(), StoreError> {
        let mut map = self.0.lock().unwrap();
        for op in ops {
            match op {
                Op::Put(key, value) => drop(map.insert(key, value)),
                Op::Delete(key) => drop(map.remove(&key)),
                Op::DeleteRange(range) => map.retain(|key, _| !range.contains(key)),
            }
        }
        Ok(())
    }

    fn reader(&self) -> Arc<dyn Reader> {
        Arc::new(self.clone())
    }
}

impl Reader for MemoryStore {
    fn read(&self, range: Range<Key>, limit: usize) -> Result<Entries, StoreError> {
        Ok(self.0.lock().unwrap().range(range).take(limit).map(|(key, value)| (key.clone(), value.clone())).collect())
    }
}
