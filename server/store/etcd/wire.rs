//! The few messages of etcd's v3 API that cidrd uses, with only the fields that it needs.
//!
//! A member of a `oneof` is an optional field here, which is the same on the wire.

use prost::Message;

use crate::store::Key;

#[derive(Clone, PartialEq, Message)]
pub struct Header {
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(bytes, tag = "1")]
    pub key: Key,
    #[prost(int64, tag = "3")]
    pub mod_revision: i64,
    #[prost(bytes, tag = "5")]
    pub value: Vec<u8>,
}

/// To read or to delete. With no `end`, it is one key.
#[derive(Clone, PartialEq, Message)]
pub struct Span {
    #[prost(bytes, tag = "1")]
    pub key: Key,
    #[prost(bytes, tag = "2")]
    pub end: Key,
    /// Only for a read.
    #[prost(int64, tag = "3")]
    pub limit: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Page {
    #[prost(message, required, tag = "1")]
    pub header: Header,
    #[prost(message, repeated, tag = "2")]
    pub entries: Vec<Entry>,
    #[prost(bool, tag = "3")]
    pub more: bool,
}

#[derive(Clone, PartialEq, Message)]
struct Put {
    #[prost(bytes, tag = "1")]
    key: Key,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
    #[prost(int64, tag = "3")]
    lease: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Operation {
    #[prost(message, optional, tag = "1")]
    read: Option<Span>,
    #[prost(message, optional, tag = "2")]
    put: Option<Put>,
    #[prost(message, optional, tag = "3")]
    delete: Option<Span>,
}

impl Operation {
    pub fn read(key: Key, end: Key, limit: i64) -> Self {
        Self { read: Some(Span { key, end, limit }), ..Self::default() }
    }

    /// A lease of 0 is none.
    pub fn put(key: Key, value: Vec<u8>, lease: i64) -> Self {
        Self { put: Some(Put { key, value, lease }), ..Self::default() }
    }

    pub fn delete(key: Key, end: Key) -> Self {
        Self { delete: Some(Span { key, end, limit: 0 }), ..Self::default() }
    }
}

/// A test for equality. A key that is not there has both revisions 0.
#[derive(Clone, PartialEq, Message)]
pub struct Compare {
    #[prost(int32, tag = "2")]
    target: i32,
    #[prost(bytes, tag = "3")]
    key: Key,
    #[prost(int64, optional, tag = "5")]
    create_revision: Option<i64>,
    #[prost(int64, optional, tag = "6")]
    mod_revision: Option<i64>,
}

impl Compare {
    pub fn created_at(key: Key, revision: i64) -> Self {
        Self { target: 1, key, create_revision: Some(revision), mod_revision: None }
    }

    pub fn changed_at(key: Key, revision: i64) -> Self {
        Self { target: 2, key, create_revision: None, mod_revision: Some(revision) }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Txn {
    #[prost(message, repeated, tag = "1")]
    pub compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub success: Vec<Operation>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TxnOutcome {
    #[prost(message, required, tag = "1")]
    pub header: Header,
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
    #[prost(message, repeated, tag = "3")]
    pub results: Vec<OperationResult>,
}

#[derive(Clone, PartialEq, Message)]
pub struct OperationResult {
    #[prost(message, optional, tag = "1")]
    pub page: Option<Page>,
}

/// The seconds of a lease to grant, or the ID of one to renew or revoke.
#[derive(Clone, PartialEq, Message)]
pub struct LeaseRequest {
    #[prost(int64, tag = "1")]
    pub value: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Lease {
    #[prost(int64, tag = "2")]
    pub id: i64,
    #[prost(int64, tag = "3")]
    pub seconds_left: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchRequest {
    #[prost(message, required, tag = "1")]
    pub create: WatchStart,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchStart {
    #[prost(bytes, tag = "1")]
    pub key: Key,
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchNews {
    #[prost(bytes, repeated, tag = "11")]
    pub events: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Password {
    #[prost(string, tag = "1")]
    pub user: String,
    #[prost(string, tag = "2")]
    pub password: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Token {
    #[prost(string, tag = "2")]
    pub token: String,
}
