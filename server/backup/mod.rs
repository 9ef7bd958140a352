//! The backup format: one JSON object a line, from a header to a checksum. `docs/backup.md` describes it.

mod export;
mod format;
mod import;

pub use self::{
    export::{Contents, Exporter},
    import::{BackupError, Importer},
};
