//! Encoded messages, and the bounds on decoding one.

use std::sync::LazyLock;

use cidrd::{ApplyPoolsRequest, Operation};
use futures::stream::BoxStream;
use prost::{
    Name,
    bytes::Bytes,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_reflect::{DescriptorPool, Kind, MessageDescriptor};

use super::error::Error;
use crate::ledger::limits;

const MESSAGE_BYTES: usize = 4 << 20;
/// For the calls that can carry a whole address plan.
const PLAN_BYTES: usize = 16 << 20;
/// Of all its lists and maps together, for each `MESSAGE_BYTES`. Two bytes on the wire can decode to two hundred in memory, so the size alone
/// bounds nothing.
const MESSAGE_ENTRIES: usize = 262_144;
/// A message of up to this size has too few entries to be worth counting.
const SMALL_BYTES: usize = 16 << 10;

pub static API: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(cidrd::proto::DESCRIPTORS).expect("the build compiled these"));

pub type Messages = BoxStream<'static, Result<Bytes, Error>>;

pub enum Reply {
    One(Bytes),
    Stream(Messages),
}

/// The largest request of an RPC.
pub fn most_bytes(method: &str) -> usize {
    if matches!(method, "ApplyPools" | "Transact") { PLAN_BYTES } else { MESSAGE_BYTES }
}

pub fn decode<M: Name + Default>(bytes: Bytes) -> Result<M, Error> {
    if bytes.len() > SMALL_BYTES
        && let Some(descriptor) = API.get_message_by_name(&M::full_name())
    {
        let mut counts = Counts { most: MESSAGE_ENTRIES * bytes.len().div_ceil(MESSAGE_BYTES), ..Counts::default() };
        counts.add(&descriptor, &bytes);
        limits::at_most("operations", counts.operations, Operation::MOST_IN_A_TRANSACTION, "entries")?;
        limits::at_most("pools", counts.pools, ApplyPoolsRequest::MOST_POOLS, "entries")?;
        if counts.entries > counts.most {
            return Err(Error::too_large(counts.most, "entries"));
        }
    }
    M::decode(bytes).map_err(Error::malformed)
}

#[derive(Default)]
struct Counts {
    most: usize,
    entries: usize,
    operations: usize,
    pools: usize,
}

impl Counts {
    /// Stops past the limit, or where decoding will fail.
    fn add(&mut self, message: &MessageDescriptor, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() && self.entries <= self.most {
            let (tag, wire_type) = decode_key(&mut bytes).ok()?;
            let field = message.get_field(tag);
            self.entries += usize::from(field.as_ref().is_some_and(|field| field.is_list() || field.is_map()));
            self.operations += usize::from(field.as_ref().is_some_and(|field| field.name() == "operations"));
            self.pools += usize::from(message.name() == "ApplyPoolsRequest" && wire_type == WireType::LengthDelimited);
            match (field.map(|field| field.kind()), wire_type) {
                (Some(Kind::Message(inner)), WireType::LengthDelimited) => {
                    let length = decode_varint(&mut bytes).ok()?.try_into().ok()?;
                    self.add(&inner, bytes.split_off(..length)?)?;
                }
                _ => skip_field(wire_type, tag, &mut bytes, DecodeContext::default()).ok()?,
            }
        }
        Some(())
    }
}
