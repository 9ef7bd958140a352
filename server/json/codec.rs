//! Between the messages that a caller sends and gets, and the encoded protobuf that the service takes.

use cidrd::wire::excerpt;
use prost::{Message, bytes::Bytes};
use prost_reflect::{DynamicMessage, MessageDescriptor, SerializeOptions};
use tokio::sync::Semaphore;
use tonic::Code;

use crate::service::Error;

/// Three bytes of JSON can be a message of a hundred in memory, so the size alone bounds nothing.
const MOST_VALUES: usize = 1 << 20;
/// A larger message is converted away from the threads that serve calls.
const SMALL_BYTES: usize = 16 << 10;
/// No connection is charged for the memory that such a conversion takes, so only so many run at once.
static LARGE_CONVERSIONS: Semaphore = Semaphore::const_new(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Codec {
    Json,
    Proto,
}

impl Codec {
    pub fn content_type(self, is_stream: bool) -> &'static str {
        match (self, is_stream) {
            (Self::Json, false) => "application/json",
            (Self::Proto, false) => "application/proto",
            (Self::Json, true) => "application/connect+json",
            (Self::Proto, true) => "application/connect+proto",
        }
    }

    pub async fn decode(self, kind: MessageDescriptor, request: Bytes) -> Result<Bytes, Error> {
        self.convert(request, move |json| {
            if json.iter().filter(|byte| b",{".contains(byte)).count() > MOST_VALUES {
                return Err(Error::too_large(MOST_VALUES, "values"));
            }
            let mut parser = serde_json::Deserializer::from_slice(json);
            let message = DynamicMessage::deserialize(kind, &mut parser).and_then(|it| parser.end().map(|()| it));
            Ok(message.map_err(|error| Error::malformed(excerpt(&error.to_string())))?.encode_to_vec())
        })
        .await
    }

    /// JSON has its empty fields spelled out, like that of `cidrctl`.
    pub async fn encode(self, kind: MessageDescriptor, reply: Bytes) -> Result<Bytes, Error> {
        self.convert(reply, move |encoded| {
            let (mut writer, options) = (serde_json::Serializer::new(Vec::new()), SerializeOptions::new());
            let message = DynamicMessage::decode(kind, encoded).map_err(internal)?;
            message.serialize_with_options(&mut writer, &options.skip_default_fields(false)).map_err(internal)?;
            Ok(writer.into_inner())
        })
        .await
    }

    async fn convert(
        self,
        message: Bytes,
        convert: impl FnOnce(&[u8]) -> Result<Vec<u8>, Error> + Send + 'static,
    ) -> Result<Bytes, Error> {
        match self {
            Self::Proto => Ok(message),
            Self::Json if message.len() <= SMALL_BYTES => convert(&message).map(Into::into),
            Self::Json => {
                let turn = LARGE_CONVERSIONS.acquire().await.map_err(internal)?;
                let converted = tokio::task::spawn_blocking(move || (convert(&message), turn)).await;
                converted.map_err(internal)?.0.map(Into::into)
            }
        }
    }
}

fn internal(error: impl ToString) -> Error {
    Error::without_reason(Code::Internal, format!("cannot convert the message: {}", error.to_string()))
}
