//! Several commands as one: stored together, or undone as if they had never run.

use std::{collections::BTreeSet, time::SystemTime};

use super::{Ledger, Log, log::Displaced};

/// How the ledger was when a transaction began. Each space that it touches keeps its own undo log.
pub struct Checkpoint {
    log: Log,
    next_cooldown_end: Option<SystemTime>,
    pub spaces: BTreeSet<String>,
    pub released_owners: Vec<Displaced>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// One command. It refuses before it changes anything, so there is never anything to undo.
    Single,
    /// Undone if it fails.
    Atomic,
    /// Always undone.
    DryRun,
}

impl Ledger {
    pub fn transaction<T, E>(&mut self, mode: Mode, commands: impl FnOnce(&mut Self) -> Result<T, E>) -> Result<T, E> {
        let first_write = self.writes.len();
        self.checkpoint = (mode != Mode::Single).then(|| Checkpoint {
            log: self.log.clone(),
            next_cooldown_end: self.next_cooldown_end,
            spaces: BTreeSet::new(),
            released_owners: Vec::new(),
        });
        let outcome = commands(self);
        let is_undone = mode == Mode::DryRun || (mode == Mode::Atomic && outcome.is_err());
        if is_undone {
            self.writes.truncate(first_write);
        } else if self.writes.len() > first_write + 1 {
            let writes = self.writes.drain(first_write..).flatten().collect();
            self.writes.push(writes);
        }
        let Some(checkpoint) = self.checkpoint.take() else { return outcome };
        for name in &checkpoint.spaces {
            self.in_space(name, |space| space.end_transaction(is_undone));
        }
        if is_undone {
            (self.log, self.next_cooldown_end) = (checkpoint.log, checkpoint.next_cooldown_end);
            checkpoint.released_owners.into_iter().rev().for_each(|displaced| self.released_owners.put_back(displaced));
        }
        outcome
    }
}
