//! The stored messages of history. Those that a backup has too are JSON there, so their names are for ever.

use serde::{Deserialize, Serialize};

/// Where the tail starts, and what holds for all of history.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Floor {
    /// The tail has the events after this one.
    #[prost(uint64, tag = "1")]
    pub revision: u64,
    /// Nothing is known of the time before this.
    #[prost(uint64, tag = "2")]
    pub unix_nanos: u64,
    /// No event after this one is missing. Format 1 had no archive, so there it is `revision`.
    #[prost(uint64, optional, tag = "3")]
    pub trimmed_revision: Option<u64>,
    #[prost(message, repeated, tag = "4")]
    pub gaps: Vec<Gap>,
    /// The last event of any pool whose [`PoolHistory`] is gone.
    #[prost(uint64, tag = "5")]
    pub forgotten_revision: u64,
}

/// From a backup up to its import. What changed then is not known.
#[derive(Clone, Copy, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gap {
    #[prost(uint64, tag = "1")]
    pub start_unix_nanos: u64,
    #[prost(uint64, tag = "2")]
    pub end_unix_nanos: u64,
}

/// One pool's part of the archive. The blocks in no pool count as a pool with an empty name.
#[derive(Clone, PartialEq, prost::Message)]
pub struct PoolHistory {
    /// Stands for it in keys.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub space: String,
    #[prost(string, tag = "3")]
    pub pool: String,
    #[prost(uint64, tag = "4")]
    pub events: u64,
    #[prost(uint64, tag = "5")]
    pub bytes: u64,
    /// The time of the first of its events.
    #[prost(uint64, tag = "6")]
    pub oldest_unix_nanos: u64,
    /// The prefix lengths that it has put in the index, so that a search tries no others.
    #[prost(bytes, tag = "7")]
    pub prefix_lengths: Vec<u8>,
    #[prost(message, required, tag = "8")]
    pub reach: Reach,
}

/// What was trimmed of one pool's events.
#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reach {
    /// That of the last one.
    #[prost(uint64, tag = "1")]
    pub revision: u64,
    /// The latest time of any.
    #[prost(uint64, tag = "2")]
    pub unix_nanos: u64,
    /// Together these cover every block that they were about.
    #[prost(string, repeated, tag = "3")]
    pub cidrs: Vec<String>,
    /// The other pools that they were about. An allocation can have its two blocks in two pools.
    #[prost(string, repeated, tag = "4")]
    pub other_pools: Vec<String>,
    /// These cover the ranges of the changes to the pool itself. They are apart from `cidrs`, since such a change says
    /// nothing of who held an address, and its ranges also cover those of quiet child pools.
    #[prost(string, repeated, tag = "5")]
    pub ranges: Vec<String>,
}

/// A pool's [`Reach`], as a backup has it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trimmed {
    pub space: String,
    pub pool: String,
    pub reach: Reach,
}

/// Leads from a pool to one of its segments.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct SegmentLink {
    /// The revision of the batch's last event.
    #[prost(uint64, tag = "1")]
    pub batch: u64,
    #[prost(uint64, tag = "2")]
    pub pool_id: u64,
    /// That of the first event that the segment had.
    #[prost(uint64, tag = "3")]
    pub first_revision: u64,
    /// The earliest time in the batch.
    #[prost(uint64, tag = "4")]
    pub batch_unix_nanos: u64,
}

/// An allocation as it was between two revisions. Its key has one of its blocks, and the revision that ended it.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Version {
    #[prost(uint64, tag = "1")]
    pub start_revision: u64,
    /// Another owner's block overlapped this one when it ended.
    #[prost(bool, tag = "2")]
    pub conflict: bool,
    /// Where the event that ended it is.
    #[prost(message, required, tag = "3")]
    pub segment: SegmentLink,
}

/// The start of a stored event, which is far quicker to decode than all of it.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct EventTime {
    #[prost(uint64, tag = "1")]
    pub revision: u64,
    #[prost(uint64, tag = "2")]
    pub unix_nanos: u64,
}
