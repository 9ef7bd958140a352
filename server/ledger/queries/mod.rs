//! The questions that the ledger answers. None changes it.
//!
//! A question runs in the writer, so each does a bounded amount of work there and says where to go on.

mod allocations;
mod free;
mod growth;
mod map;
mod pools;
#[cfg(test)]
mod tests;
mod tree;
mod unheld;

pub use self::{
    allocations::Place,
    growth::{Growth, MOST_DAYS, Period},
    map::{Cell, CellState},
    pools::{PoolPage, PoolQuery},
    tree::TreeQuery,
};
