use std::{sync::OnceLock, time::SystemTime};

use prost::Message;

use super::{Entry, all_keys};
use crate::{
    backup::Importer,
    ledger::Ledger,
    store::{LedgerStore, MemoryStore, keys},
};

static META: OnceLock<Vec<u8>> = OnceLock::new();

/// The sample writes a whole store, so a start also reads whatever records the input makes of that.
#[test]
fn fuzz_journal() {
    let (mut importer, store) = (Importer::default(), MemoryStore::default());
    importer.feed(include_bytes!("../../../tests/fixtures/backup-v2.jsonl")).unwrap();
    let (facts, history) = importer.finish(SystemTime::now()).unwrap();
    LedgerStore::open(Box::new(store.clone())).unwrap().0.replace(&Ledger::new(facts), history).unwrap();
    META.get_or_init(|| store.0.lock().unwrap()[keys::META].clone());
    let entries = store.0.lock().unwrap().clone().into_iter();
    let entries = entries.map(|(key, value)| Entry { key, value: Some(value), range_end: None });
    let sample = Vec::from_iter(entries.flat_map(|entry| entry.encode_length_delimited_to_vec()));

    crate::fuzzer::run(&[&sample], |input| {
        let store = MemoryStore::default();
        let contents = [(keys::META, &**META.wait()), (keys::JOURNAL, input), (keys::JOURNAL_IS_WHOLE, &[])];
        store.0.lock().unwrap().extend(contents.map(|(key, value)| (key.to_vec(), value.to_vec())));
        if LedgerStore::open(Box::new(store.clone())).is_ok() && !input.is_empty() {
            assert_eq!(store.0.lock().unwrap().range(all_keys()).next(), None);
        }
    });
}
