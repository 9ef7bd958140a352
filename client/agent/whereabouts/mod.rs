//! `cidrd-agent from-whereabouts`: moves Multus networks from whereabouts to the plugin, and back.
//!
//! At no time may both grant in one subnet. So a move first stops both, then copies the records, and then starts one.
//!
//! - `plan/` says what to do. It does no I/O.
//! - `objects` reads and writes the objects of Multus and whereabouts.
//! - `fence` keeps whereabouts from granting.
//! - `chart` finds out which pools the hosts may use.
//! - `steps` carries a plan out, `report` shows one, and `command` joins them.

mod chart;
pub mod command;
mod fence;
mod objects;
mod plan;
mod report;
mod steps;
