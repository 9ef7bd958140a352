//! Reads the ledger from a store, and writes its changes back.

use std::{ops::Range, sync::Arc, time::SystemTime};

use cidrd::{Change, Event, Family, Pool, Revision};
use prost::Message;
use tokio::sync::watch;

use super::{
    FORMAT_VERSION, Key, OnDurable, Op, Store, StoreError,
    allocation_log::AllocationLog,
    batch::{Batch, Command},
    damaged, decode,
    history::{History, Imported, View, record::Floor},
    journal,
    keys::{self, Generation},
    load::{Loaded, load},
    record::{self, Head, Meta},
};
use crate::ledger::{CoolingBlock, Cursor, Ledger, Retention, Write};

pub struct LedgerStore {
    store: Box<dyn Store>,
    generation: Generation,
    head: Head,
    allocations: AllocationLog,
    history: History,
}

impl LedgerStore {
    /// Loads a store, or starts a new epoch in an empty one.
    pub fn open(mut store: Box<dyn Store>) -> Result<(Self, Ledger), StoreError> {
        let mut meta = None;
        store.scan(keys::META.to_vec()..[keys::META, b"\0"].concat(), &mut |_, value| {
            meta = Some(decode::<Meta>(value)?);
            Ok(())
        })?;
        let meta = match meta {
            Some(meta) => meta,
            None => create(&mut *store)?,
        };
        if meta.format_version > FORMAT_VERSION {
            return Err(StoreError::NewerFormat(meta.format_version));
        }
        if meta.format_version < FORMAT_VERSION {
            // Every record of an earlier format is valid in this one. This keeps an earlier cidrd from those to come.
            let upgraded = Meta { format_version: FORMAT_VERSION, ..meta.clone() };
            store.commit(vec![put(keys::META.to_vec(), &upgraded)])?;
            tracing::info!(from = meta.format_version, to = FORMAT_VERSION, "upgraded the store's format");
        }
        journal::recover(&mut *store)?;
        let generation = Generation(meta.generation);
        let Loaded { ledger, head, allocations, history } = load(&*store, generation, &Revision::new(meta.epoch, 0))?;
        let mut storage = Self { store, generation, head, allocations, history };
        storage.drop_other_generations()?;
        Ok((storage, ledger))
    }

    /// Makes the ledger's writes durable. With none, it confirms that the ledger is current.
    pub fn commit(&mut self, commands: Vec<Vec<Write>>) -> Result<(), StoreError> {
        self.start_commit(commands, Box::new(|| ()))?;
        self.store.finish_commits()
    }

    /// The same, but it may return sooner. It makes as few commits as the store allows, and splits no command.
    pub fn start_commit(&mut self, commands: Vec<Vec<Write>>, on_durable: OnDurable) -> Result<(), StoreError> {
        if commands.is_empty() {
            return self.store.confirm().map(|()| on_durable());
        }
        let (mut batch, capacity) = (Batch::new(self.generation), self.store.capacity());
        for writes in &commands {
            let command = self.encode(writes);
            if !batch.has_room_for(&command, capacity) {
                let full = std::mem::replace(&mut batch, Batch::new(self.generation));
                journal::start_commit(&mut *self.store, full.into_ops(&mut self.allocations), Box::new(|| ()))?;
            }
            batch.add(command, &mut self.allocations);
        }
        let publish = self.history.publish_later();
        let on_durable = move || {
            publish();
            on_durable();
        };
        journal::start_commit(&mut *self.store, batch.into_ops(&mut self.allocations), Box::new(on_durable))
    }

    pub fn finish_commits(&mut self) -> Result<(), StoreError> {
        self.store.finish_commits()
    }

    /// The committed history.
    pub fn history(&self) -> watch::Receiver<View> {
        self.history.subscribe()
    }

    /// Compacts the allocations, and keeps history within its bounds. The ledger must have no write left to take.
    pub fn maintain(&mut self, ledger: &Ledger, retention: &Retention, now: SystemTime) -> Result<(), StoreError> {
        self.allocations.compact(&mut *self.store, ledger)?;
        self.history.maintain(&mut *self.store, retention, now)
    }

    pub fn maintenance_due(&self, retention: &Retention) -> Option<SystemTime> {
        if self.allocations.needs_compaction() { Some(SystemTime::UNIX_EPOCH) } else { self.history.due(retention) }
    }

    /// Replaces everything with a restored ledger. Its records stay hidden until the last write.
    pub fn replace(&mut self, ledger: &Ledger, history: Imported) -> Result<(), StoreError> {
        self.store.finish_commits()?;
        let (staged, backup) = (self.generation.next(), ledger.backup());
        let (mut head, mut allocations) = (Head::at(ledger.log().revision()), AllocationLog::new(staged));
        backup.pools.iter().for_each(|pool| head.count(&pool.revision));
        let pools = backup.pools.iter().map(|pool| pool_entry(staged, pool));
        let pages = allocations.import(backup.allocations().inspect(|held| head.count(&held.revision)));
        let cursors = backup.cursors.iter().map(|cursor| cursor_entry(staged, cursor));
        let cooling = backup.cooling().map(|block| cooling_entry(staged, &block));
        self.commit_in_pieces(
            pools.chain(cursors).chain(cooling).map(|(key, value)| Op::Put(key, value)).chain(pages),
        )?;

        let history = History::import(&mut *self.store, staged, ledger.log().revision(), history)?;
        let meta = Meta { format_version: FORMAT_VERSION, epoch: ledger.epoch().to_owned(), generation: staged.0 };
        self.store.commit(vec![history.put_floor(), put(staged.head(), &head), put(keys::META.to_vec(), &meta)])?;
        (self.generation, self.head, self.allocations) = (staged, head, allocations);
        self.history.replace_with(history);
        self.drop_other_generations()
    }

    /// Clears away what an import replaced, or staged and never finished.
    fn drop_other_generations(&mut self) -> Result<(), StoreError> {
        self.generation.others().into_iter().try_for_each(|range: Range<Key>| {
            let mut deletions = Vec::new();
            self.store.scan(range, &mut |key, _| {
                deletions.push(Op::Delete(key.to_vec()));
                Ok(())
            })?;
            self.commit_in_pieces(deletions.into_iter())
        })
    }

    fn commit_in_pieces(&mut self, ops: impl Iterator<Item = Op>) -> Result<(), StoreError> {
        journal::commit_in_parts(&mut *self.store, ops)
    }

    fn encode(&mut self, writes: &[Write]) -> Command {
        let (mut command, generation) = (Command::default(), self.generation);
        for (at, write) in writes.iter().enumerate() {
            match write {
                Write::Event(event) => self.encode_event(event, &mut command),
                Write::Allocation(allocation) => {
                    self.allocations.note_change(Some(allocation), Some(allocation));
                    command.allocations.push(record::Allocation::from(&**allocation).encode_length_delimited_to_vec());
                }
                Write::Cursor(cursor) if moves_again(cursor, &writes[at + 1..]) => {}
                Write::Cursor(cursor) => command.changes.push(set(cursor_entry(generation, cursor))),
                Write::Cooling(block) => command.changes.push(set(cooling_entry(generation, block))),
                Write::Cooled { space, cidr } => command.changes.push((generation.cooling(space, *cidr), None)),
            }
        }
        command
    }

    /// With what stores or removes its subject.
    fn encode_event(&mut self, event: &Arc<Event>, command: &mut Command) {
        let record = record::Event::from(&**event);
        if let Some((change, subject)) = event.allocation.as_ref().zip(record.allocation.as_ref()) {
            self.allocations.note_change(change.before().map(Arc::as_ref), change.after().map(Arc::as_ref));
            command.allocations.push(match change {
                Change::Removed(held) => record::Allocation::released(held).encode_length_delimited_to_vec(),
                _ => subject.encode_length_delimited_to_vec(),
            });
        }
        command.changes.extend(event.pool.iter().flat_map(|change| pool_changes(self.generation, change)));
        advance(&mut self.head, event);
        let encoded = record.encode_length_delimited_to_vec();
        self.history.push(event.clone(), encoded.clone());
        command.events.push((encoded, self.head.clone()));
    }
}

fn create(store: &mut dyn Store) -> Result<Meta, StoreError> {
    store.scan(vec![0]..vec![u8::MAX], &mut |_, _| Err(damaged("it has records but no epoch")))?;
    let meta = Meta { format_version: FORMAT_VERSION, epoch: uuid::Uuid::new_v4().to_string(), generation: 0 };
    // Who held what before the store existed is not known. People give times in whole seconds.
    let now = record::unix_nanos(SystemTime::now());
    let floor = Floor { unix_nanos: now - now % 1_000_000_000, ..Floor::default() };
    store.commit(vec![put(keys::META.to_vec(), &meta), put(Generation(0).floor(), &floor)])?;
    Ok(meta)
}

/// Whether one of the next few writes outdates a cursor, as in a transaction of many grants.
fn moves_again(cursor: &Cursor, later: &[Write]) -> bool {
    let is_same =
        |it: &Cursor| (it.last.family(), &it.pool, &it.space) == (cursor.last.family(), &cursor.pool, &cursor.space);
    later.iter().take(4).any(|write| matches!(write, Write::Cursor(next) if is_same(next)))
}

fn advance(head: &mut Head, event: &Event) {
    let allocation = event.allocation.iter().map(|it| [it.before(), it.after()].map(|side| Some(&side?.revision)));
    let pool = event.pool.iter().map(|it| [it.before(), it.after()].map(|side| Some(&side?.revision)));
    for [before, after] in allocation.chain(pool).map(|sides| sides.map(|side| side.map_or(0, Revision::number))) {
        let revision_sum = head.revision_sum.wrapping_sub(before).wrapping_add(after);
        *head = Head { revision: event.revision.number(), revision_sum };
    }
}

fn pool_changes(generation: Generation, change: &Change<Pool>) -> Vec<(Key, Option<Vec<u8>>)> {
    let Change::Removed(pool) = change else { return vec![set(pool_entry(generation, change.subject()))] };
    let (space, name) = (&pool.spec.space, &pool.spec.name);
    let cursors = Family::ALL.iter().map(|&family| generation.cursor(space, name, family));
    cursors.chain([generation.pool(space, name)]).map(|key| (key, None)).collect()
}

fn put(key: Key, record: &impl Message) -> Op {
    Op::Put(key, record.encode_to_vec())
}

type Entry = (Key, Vec<u8>);

fn set((key, value): Entry) -> (Key, Option<Vec<u8>>) {
    (key, Some(value))
}

fn pool_entry(generation: Generation, pool: &Pool) -> Entry {
    (generation.pool(&pool.spec.space, &pool.spec.name), record::Pool::from(pool).encode_to_vec())
}

fn cursor_entry(generation: Generation, cursor: &Cursor) -> Entry {
    (generation.cursor(&cursor.space, &cursor.pool, cursor.last.family()), record::Cursor::from(cursor).encode_to_vec())
}

fn cooling_entry(generation: Generation, block: &CoolingBlock) -> Entry {
    (generation.cooling(&block.space, block.cidr), record::Cooling::from(block).encode_to_vec())
}
