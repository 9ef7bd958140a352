//! The messages that are generated from `etcd.proto`, and short ways to build the usual ones.

use self::{
    compare::{CompareTarget, TargetUnion},
    request_op::Request,
};
use crate::store::Key;

include!(concat!(env!("OUT_DIR"), "/etcdserverpb.rs"));

impl RequestOp {
    pub fn read(key: Key, range_end: Key, limit: i64) -> Self {
        Self { request: Some(Request::Range(RangeRequest { key, range_end, limit })) }
    }

    pub fn put(key: Key, value: Vec<u8>, lease: i64) -> Self {
        Self { request: Some(Request::Put(PutRequest { key, value, lease })) }
    }

    pub fn delete(key: Key, range_end: Key) -> Self {
        Self { request: Some(Request::DeleteRange(DeleteRangeRequest { key, range_end })) }
    }
}

impl Compare {
    pub fn created_at(key: Key, revision: i64) -> Self {
        Self { target: CompareTarget::Create.into(), key, target_union: Some(TargetUnion::CreateRevision(revision)) }
    }

    pub fn has_version(key: Key, version: i64) -> Self {
        Self { target: CompareTarget::Version.into(), key, target_union: Some(TargetUnion::Version(version)) }
    }
}

impl TxnResponse {
    /// etcd's revision once the transaction was done.
    pub fn revision(&self) -> i64 {
        self.header.unwrap_or_default().revision
    }
}
