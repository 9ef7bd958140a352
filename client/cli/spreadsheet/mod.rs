//! Tables in files: CSV in both directions, and workbooks to read. What a row means is up to the caller.

mod columns;
pub mod mask;
mod row;
mod sheet;
mod text;
mod workbook;
mod write;

use cidrd::cell;

pub use self::{
    columns::{Header, Layout, Problem, Reading, Record},
    write::{AllocationsCsv, write_pools},
};
