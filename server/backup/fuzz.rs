use std::time::SystemTime;

use sha2::{Digest, Sha256};

use super::{Exporter, Importer, format::hex};
use crate::{
    ledger::Ledger,
    store::{LedgerStore, MemoryStore},
};

fn without_checksum(backup: &str) -> &[u8] {
    &backup.as_bytes()[..backup.rfind("{\"end\"").unwrap()]
}

/// The input gets a right checksum, which no fuzzer would find.
#[test]
fn fuzz_backup() {
    let samples =
        [include_str!("../../tests/fixtures/backup-v1.jsonl"), include_str!("../../tests/fixtures/backup-v2.jsonl")];
    crate::fuzzer::run(&samples.map(without_checksum), |input| {
        let (mut importer, mut checksum, now) = (Importer::default(), Sha256::new(), SystemTime::now());
        for line in input.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty()) {
            checksum.update([line, b"\n"].concat());
        }
        let end = format!("\n{{\"end\":{{\"sha256\":\"{}\"}}}}\n", hex(checksum));
        let fed = input.chunks(1000).chain([end.as_bytes()]).try_for_each(|chunk| importer.feed(chunk));
        let Ok((facts, history)) = fed.and_then(|()| importer.finish(now)) else { return };

        // What an import accepts must be stored, outlive a restart, and be exported as a file that imports.
        let (count, store) = (facts.allocations.len(), MemoryStore::default());
        LedgerStore::open(Box::new(store.clone())).unwrap().0.replace(&Ledger::new(facts), history).unwrap();
        let (_, ledger) = LedgerStore::open(Box::new(store)).unwrap();
        let mut again = Importer::default();
        Exporter::new(ledger.backup().into(), now).for_each(|chunk| again.feed(&chunk.unwrap()).unwrap());
        assert_eq!(again.finish(now).unwrap().0.allocations.len(), count);
    });
}
