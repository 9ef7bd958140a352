//! The pages that show something. Each asks the service for one page of what it lists, and never for all.

pub mod allocation;
mod chart;
pub mod download;
pub mod history;
mod map;
pub mod plan;
pub mod pool;
pub mod search;

/// Of any table.
const ROWS: i32 = 50;
