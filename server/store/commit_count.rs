//! The number of commits, in a file beside sled's.
//!
//! sled takes a damaged log to be one that a crash cut short, and silently opens an earlier state. The
//! count is synced after each commit and before its replies, so a store that is behind it has lost one.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use super::StoreError;

pub const FILE: &str = "commits";

pub struct CommitCount(File);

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
        Ok((Self(File::options().write(true).open(&path).map_err(StoreError::io(&path))?), count))
    }

    pub fn set(&self, count: u64) -> io::Result<()> {
        self.0.write_all_at(&encode(count), 0)?;
        self.0.sync_data()
    }
}
