//! Calls that one replica takes and the leader answers.
//!
//! The replica authenticates the caller, and passes on its scope. The leader believes that because it comes
//! with the secret of its term, which only those who can read the leader's key in etcd know.

use std::{error::Error as _, future::ready, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use cidrd::{Endpoint, Reason};
use futures::{StreamExt, TryStreamExt};
use http::HeaderMap;
use prost::bytes::{Buf, BufMut, Bytes};
use subtle::ConstantTimeEq;
use tonic::{
    Code, Request, Status,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};
use tonic_types::StatusExt;

use super::{
    error::Error,
    message::{Messages, Reply},
    operations::{Handler, Operation},
};
use crate::{
    access::Scope,
    engine::Unavailable,
    replica::{RemoteLeader, ReplicaRole},
};

const SECRET: &str = "cidrd-term-secret";
const SCOPE: &str = "cidrd-scope";

pub fn is_forwarded(headers: &HeaderMap) -> bool {
    headers.contains_key(SECRET)
}

/// The scope that another replica vouches for. A call is never forwarded twice.
pub fn vouched_scope(role: &ReplicaRole, headers: &HeaderMap) -> Option<Arc<Scope>> {
    let ReplicaRole::Leader(_, Some(secret)) = role else { return None };
    let is_genuine = headers.get(SECRET)?.as_bytes().ct_eq(secret.0.as_bytes());
    let scope = headers.get(SCOPE).filter(|_| is_genuine.into())?;
    serde_json::from_slice::<Scope>(&STANDARD.decode(scope).ok()?).ok().map(Arc::new)
}

/// Messages pass as they are, so a field that only the leader knows is not lost.
pub async fn call(
    leader: &RemoteLeader,
    operation: &Operation,
    scope: &Scope,
    requests: Messages,
) -> Result<Reply, Error> {
    // An upload that breaks off just ends, and the leader refuses it as cut short.
    let mut request = Request::new(requests.scan((), |(), request| ready(request.ok())).boxed());
    let scope = STANDARD.encode(serde_json::to_vec(scope).map_err(|_| Unavailable::NotServing)?);
    for (name, value) in [(SCOPE, &*scope), (SECRET, &leader.secret.0)] {
        request.metadata_mut().insert(name, value.parse().map_err(|_| Unavailable::NotServing)?);
    }
    let path = format!("/{}/{}", cidrd::proto::SERVICE, operation.name).parse().map_err(|_| Error::unknown_method())?;
    let channel = if let Handler::Unary(_) = operation.handler { leader.channel() } else { leader.stream_channel() };
    let mut grpc = Grpc::new(channel).max_decoding_message_size(usize::MAX);
    let address = leader.address.clone();
    let failed = move |status| relayed(&address, &status);
    grpc.ready().await.map_err(|error| failed(Status::from_error(error.into())))?;
    Ok(match operation.handler {
        Handler::Unary(_) | Handler::Upload(_) => {
            Reply::One(grpc.client_streaming(request, path, BytesCodec).await.map_err(failed)?.into_inner())
        }
        Handler::Subscription(_) | Handler::Download(_) => {
            let replies = grpc.streaming(request, path, BytesCodec).await.map_err(&failed)?.into_inner();
            Reply::Stream(replies.map_err(failed).boxed())
        }
    })
}

/// The leader's own error, or else one that says to retry.
fn relayed(leader: &Endpoint, status: &Status) -> Error {
    if let Some(info) = status.get_details_error_info() {
        let (code, message) = (status.code(), status.message().to_owned());
        return Error { code, message, reason: Some(info.reason), metadata: info.metadata.into_iter().collect() };
    }
    if status.code() == Code::Unimplemented {
        return Error::unknown_method();
    }
    let causes = || std::iter::successors(status.source(), |&cause| cause.source());
    let was_sent = !causes().any(|cause| cause.is::<tonic::ConnectError>());
    let cause = causes().last().map_or_else(|| status.message().to_owned(), ToString::to_string);
    let reason = if was_sent { Reason::OutcomeUnknown } else { Reason::NotServing };
    Error::new(Code::Unavailable, reason, format!("cannot reach the leader at {leader}: {cause}; retry"), vec![])
}

/// Has tonic frame messages and leave them encoded.
#[derive(Clone, Copy)]
struct BytesCodec;

impl Codec for BytesCodec {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        *self
    }

    fn decoder(&mut self) -> Self {
        *self
    }
}

impl Encoder for BytesCodec {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for BytesCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
