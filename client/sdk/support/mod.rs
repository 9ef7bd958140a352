//! What this package's programs share. None of it is stable.
#![allow(missing_docs)]

pub mod cell;
pub mod findings;
pub mod monitoring;
pub mod pool_document;
pub mod program;
pub mod text;
