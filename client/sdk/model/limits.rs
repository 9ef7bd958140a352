//! Those of the server's limits that the programs keep to by themselves.

pub const LABELS: usize = 64;
pub const LABEL_VALUE_BYTES: usize = 512;
pub const RANGES: usize = 512;
pub const EXCLUSIONS: usize = 4096;
pub const DESCRIPTION_BYTES: usize = 1024;
pub const AVOIDED: usize = 16_384;
