//! The number of commits, in a file beside sled's.
//!
//! In sled's log and in ours, damage to the end looks like a write that a crash cut short. The count is written after
//! each commit's sync and before its replies, so a store that is behind it has lost one. It is synced only with each
//! checkpoint, and so a power cut can leave it lower than it was, but never too high.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use super::StoreError;

pub const FILE: &str = "commits";

pub struct CommitCount {
    file: File,
    path: PathBuf,
}

/// The count and its complement. They lie in one sector, so a power cut leaves the old pair or the new.
pub fn encode(count: u64) -> Vec<u8> {
    [count.to_be_bytes(), (!count).to_be_bytes()].concat()
}

pub fn decode(bytes: &[u8]) -> Option<u64> {
    bytes.first_chunk().copied().map(u64::from_be_bytes).filter(|&count| encode(count) == bytes)
}

impl CommitCount {
    /// With the count that it holds.
    pub fn open(folder: &Path) -> Result<(Self, u64), StoreError> {
        let path = folder.join(FILE);
        let damaged = |how| StoreError::Damaged(format!("{} is {how}", path.display()));
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(damaged("missing")),
            read => read.map_err(StoreError::io(&path))?,
        };
        let count = decode(&bytes).ok_or_else(|| damaged("altered"))?;
        let file = File::options().write(true).open(&path).map_err(StoreError::io(&path))?;
        Ok((Self { file, path }, count))
    }

    pub fn set(&self, count: u64) -> Result<(), StoreError> {
        self.file.write_all_at(&encode(count), 0).map_err(StoreError::io(&self.path))
    }

    pub fn sync(&self) -> Result<(), StoreError> {
        self.file.sync_data().map_err(StoreError::io(&self.path))
    }
}
