//! Encoded messages, and the bounds on decoding one.

use std::sync::LazyLock;

use futures::stream::BoxStream;
use prost::{
    Name,
    bytes::Bytes,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_reflect::{DescriptorPool, Kind, MessageDescriptor};

use super::error::Error;

pub const MESSAGE_BYTES: usize = 4 << 20;
/// Two bytes on the wire can decode to two hundred in memory, so size alone bounds nothing. No valid request comes near.
const MESSAGE_VALUES: usize = 65_536;

pub type Messages = BoxStream<'static, Result<Bytes, Error>>;

pub enum Reply {
    One(Bytes),
    Stream(Messages),
}

pub fn decode<M: Name + Default>(bytes: Bytes) -> Result<M, Error> {
    static API: LazyLock<Option<DescriptorPool>> =
        LazyLock::new(|| DescriptorPool::decode(cidrd::proto::DESCRIPTORS).ok());
    if bytes.len() > MESSAGE_VALUES
        && let Some(descriptor) = API.as_ref().and_then(|api| api.get_message_by_name(&M::full_name()))
    {
        let mut count = 0;
        count_values(&descriptor, &bytes, &mut count);
        if count > MESSAGE_VALUES {
            return Err(Error::too_large(MESSAGE_VALUES, "values"));
        }
    }
    M::decode(bytes).map_err(Error::malformed)
}

/// Stops past the limit, or where decoding will fail.
fn count_values(message: &MessageDescriptor, mut bytes: &[u8], count: &mut usize) -> Option<()> {
    while !bytes.is_empty() && *count <= MESSAGE_VALUES {
        *count += 1;
        let (tag, wire_type) = decode_key(&mut bytes).ok()?;
        match (message.get_field(tag).map(|field| field.kind()), wire_type) {
            (Some(Kind::Message(inner)), WireType::LengthDelimited) => {
                let length = decode_varint(&mut bytes).ok()?.try_into().ok()?;
                count_values(&inner, bytes.split_off(..length)?, count)?;
            }
            _ => skip_field(wire_type, tag, &mut bytes, DecodeContext::default()).ok()?,
        }
    }
    Some(())
}
