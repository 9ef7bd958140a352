//! The backup format: one JSON object a line, from a header to a checksum. `docs/backup.md` describes it.

mod export;
mod format;
#[cfg(test)]
mod fuzz;
mod import;
#[cfg(test)]
mod round_trip;

pub use self::{
    export::{Contents, Exporter},
    import::{BackupError, Importer},
};
