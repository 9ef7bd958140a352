//! Lists and watches in Kubernetes' protobuf, in which a field that is not needed costs almost nothing to pass over.

use std::{error::Error, future::ready, io, iter};

use futures::{StreamExt, TryStreamExt, stream::LocalBoxStream};
use http::{
    HeaderValue, Request,
    header::{ACCEPT, CONTENT_TYPE},
};
use http_body_util::BodyExt;
use kube::{
    Client, Resource,
    api::{ListMeta, ObjectList, WatchEvent},
    client::Body,
    core::{
        Status,
        response::{StatusCause, StatusDetails},
        watch::{Bookmark, BookmarkMeta},
    },
};
use prost::{DecodeError, Message, bytes::Bytes};
use serde::de::DeserializeOwned;
use tokio_util::{codec::LengthDelimitedCodec, io::StreamReader};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const PROTOBUF_OR_JSON: &str = "application/vnd.kubernetes.protobuf, application/json";
const METADATA: &str =
    "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1, application/json";
const MAGIC: &[u8] = b"k8s\0";
/// Far above the largest object that etcd takes.
const EVENT_BYTES: usize = 64 << 20;

/// Reads an object of a built-in kind.
pub type Decode<K> = fn(Bytes) -> Result<K, DecodeError>;

/// Text that is not UTF-8 is one cause. The API server stores that, and mends it only in JSON.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot read the API server's protobuf: {0}")]
pub struct Unreadable(String);

// The messages have Kubernetes' own field numbers.

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = "2")]
    raw: Bytes,
}

#[derive(Message)]
struct List {
    #[prost(message, required, tag = "1")]
    metadata: Position,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    items: Vec<Bytes>,
}

#[derive(Message)]
struct Position {
    #[prost(string, optional, tag = "2")]
    resource_version: Option<String>,
    #[prost(string, optional, tag = "3")]
    continue_token: Option<String>,
}

#[derive(Message)]
struct Event {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(message, required, tag = "2")]
    object: Extension,
}

#[derive(Message)]
struct Extension {
    #[prost(bytes = "bytes", tag = "1")]
    raw: Bytes,
}

#[derive(Message)]
struct Failure {
    #[prost(string, tag = "3")]
    message: String,
    #[prost(string, tag = "4")]
    reason: String,
    #[prost(message, required, tag = "5")]
    details: Details,
    #[prost(int32, tag = "6")]
    code: i32,
}

#[derive(Message)]
struct Details {
    #[prost(message, repeated, tag = "4")]
    causes: Vec<Cause>,
}

#[derive(Message)]
struct Cause {
    #[prost(string, tag = "1")]
    reason: String,
}

pub async fn list<K: Clone + DeserializeOwned>(
    client: &Client,
    request: Request<Vec<u8>>,
    decode: Option<Decode<K>>,
) -> kube::Result<ObjectList<K>> {
    let Some((body, decode)) = ask(client, &request, decode).await? else { return client.request(request).await };
    let List { metadata, items } = List::decode(unwrap(body.collect_bytes().await?)?).map_err(unreadable)?;
    let (resource_version, continue_) = (metadata.resource_version, metadata.continue_token);
    Ok(ObjectList {
        types: Default::default(),
        metadata: ListMeta { resource_version, continue_, ..Default::default() },
        items: items.into_iter().map(decode).collect::<Result<_, _>>().map_err(unreadable)?,
    })
}

pub async fn watch<K: Resource + Clone + DeserializeOwned + 'static>(
    client: &Client,
    request: Request<Vec<u8>>,
    decode: Option<Decode<K>>,
) -> kube::Result<LocalBoxStream<'static, kube::Result<WatchEvent<K>>>> {
    let Some((body, decode)) = ask(client, &request, decode).await? else {
        return Ok(client.request_events(request).await?.boxed_local());
    };
    let pieces = body.into_data_stream().take_while(|piece| ready(!piece.as_ref().is_err_and(is_cut)));
    let bytes = StreamReader::new(pieces.map_err(io::Error::other));
    let frames = LengthDelimitedCodec::builder().max_frame_length(EVENT_BYTES).new_read(bytes);
    Ok(frames.map(move |frame| event(frame.map_err(kube::Error::ReadEvents)?.freeze(), decode)).boxed_local())
}

/// Proxies cut long watches, which is no failure.
fn is_cut(error: &kube::Error) -> bool {
    let mut causes = iter::successors(error.source(), |&cause| cause.source());
    causes.any(|cause| cause.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::UnexpectedEof))
}

/// `None` if the kind, or whatever answers for the API server, has only JSON.
async fn ask<K>(
    client: &Client,
    request: &Request<Vec<u8>>,
    decode: Option<Decode<K>>,
) -> kube::Result<Option<(Body, Decode<K>)>> {
    let Some(decode) = decode else { return Ok(None) };
    let (body, is_protobuf) = send(client, request.clone(), PROTOBUF_OR_JSON).await?;
    Ok(is_protobuf.then_some((body, decode)))
}

/// Makes a change, and asks for the reply that costs the API server least.
pub async fn change(client: &Client, request: Request<Vec<u8>>) -> kube::Result<()> {
    // Only a connection whose reply was read to the end is used again.
    send(client, request, METADATA).await?.0.collect_bytes().await.map(drop)
}

/// With whether the reply is in protobuf.
async fn send(client: &Client, mut request: Request<Vec<u8>>, accept: &'static str) -> kube::Result<(Body, bool)> {
    request.headers_mut().insert(ACCEPT, HeaderValue::from_static(accept));
    let (head, body) = client.send(request.map(Body::from)).await?.into_parts();
    let is_protobuf = head.headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(PROTOBUF.as_bytes()));
    if head.status.is_success() {
        return Ok((body, is_protobuf));
    }
    let bytes = body.collect_bytes().await?;
    let as_text = |_| Status::failure(String::from_utf8_lossy(&bytes).trim(), "").with_code(head.status.as_u16());
    Err(kube::Error::Api(match is_protobuf {
        true => status(unwrap(bytes)?)?,
        false => serde_json::from_slice(&bytes).unwrap_or_else(as_text).boxed(),
    }))
}

fn event<K: Resource>(frame: Bytes, decode: Decode<K>) -> kube::Result<WatchEvent<K>> {
    let Event { kind, object } = Event::decode(frame).map_err(unreadable)?;
    let raw = unwrap(object.raw)?;
    if kind == "ERROR" {
        return status(raw).map(WatchEvent::Error);
    }
    let mut object = decode(raw).map_err(unreadable)?;
    match &*kind {
        "ADDED" => Ok(WatchEvent::Added(object)),
        "MODIFIED" => Ok(WatchEvent::Modified(object)),
        "DELETED" => Ok(WatchEvent::Deleted(object)),
        "BOOKMARK" => {
            let resource_version = object.meta_mut().resource_version.take().unwrap_or_default();
            let metadata = BookmarkMeta { resource_version, annotations: Default::default() };
            Ok(WatchEvent::Bookmark(Bookmark { types: Default::default(), metadata }))
        }
        _ => Err(unreadable(format!("an event is of the type {kind:?}"))),
    }
}

fn status(raw: Bytes) -> kube::Result<Box<Status>> {
    let Failure { message, reason, details, code } = Failure::decode(raw).map_err(unreadable)?;
    let cause = |Cause { reason }| StatusCause { reason, message: String::new(), field: String::new() };
    let (name, group, kind, uid, retry_after_seconds) = Default::default();
    let causes = details.causes.into_iter().map(cause).collect();
    let details = StatusDetails { name, group, kind, uid, causes, retry_after_seconds };
    Ok(Status::failure(&message, &reason).with_code(code.try_into().unwrap_or_default()).with_details(details).boxed())
}

/// Takes an object out of its envelope.
fn unwrap(bytes: Bytes) -> kube::Result<Bytes> {
    let envelope = bytes.strip_prefix(MAGIC).ok_or_else(|| unreadable("it does not start with k8s"))?;
    Ok(Envelope::decode(bytes.slice_ref(envelope)).map_err(unreadable)?.raw)
}

fn unreadable(cause: impl std::fmt::Display) -> kube::Error {
    kube::Error::Service(Unreadable(cause.to_string()).into())
}
