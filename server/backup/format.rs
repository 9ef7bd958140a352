//! The lines of a backup file.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::store::{
    history::record::{Gap, Trimmed},
    record,
};

/// What is written. Every earlier version is read too.
pub const VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    CidrdBackup(Header),
    Pool(Box<record::Pool>),
    Cursor(record::Cursor),
    Allocation(record::Allocation),
    Cooling(record::Cooling),
    Event(Box<record::Event>),
    Trimmed(Trimmed),
    /// Ends the history, if there is one.
    History {
        since_unix_nanos: u64,
        until_unix_nanos: u64,
        gaps: Vec<Gap>,
    },
    End {
        sha256: String,
    },
}

/// Takes unknown fields, so that a later version's header still says which version it is.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub version: u32,
    pub epoch: String,
    pub revision: u64,
    pub time: String,
    /// The caller's scope left something out.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
}

pub fn hex(checksum: Sha256) -> String {
    checksum.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}
