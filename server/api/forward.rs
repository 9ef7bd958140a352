//! Calls that one replica takes and the leader answers.
//!
//! The replica authenticates the caller, and passes on its scope. The leader believes that because it comes
//! with the secret of its term, which only those who can read the leader's key in etcd know.

use std::{convert::Infallible, error::Error, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use cidrd::{Endpoint, Reason};
use futures::{StreamExt, future::BoxFuture, stream};
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use prost::bytes::{Bytes, BytesMut};
use subtle::ConstantTimeEq;
use tonic::{Code, Status, body::Body, transport::Channel};
use tower::ServiceExt;

use super::status::status;
use crate::{access::Scope, duty::Duty, engine::Unavailable};

const SECRET: &str = "cidrd-term-secret";
const SCOPE: &str = "cidrd-scope";

#[derive(Clone, PartialEq)]
pub struct TermSecret(pub Arc<str>);

#[derive(Clone)]
pub struct Leader {
    pub address: Endpoint,
    pub channel: Channel,
    pub secret: TermSecret,
}

pub fn is_forwarded(headers: &HeaderMap) -> bool {
    headers.contains_key(SECRET)
}

/// The scope that another replica vouches for. A call is never forwarded twice.
pub fn vouched_scope(duty: &Duty, headers: &HeaderMap) -> Option<Arc<Scope>> {
    let Duty::Leading(_, Some(secret)) = duty else { return None };
    let is_genuine = headers.get(SECRET)?.as_bytes().ct_eq(secret.0.as_bytes());
    let scope = headers.get(SCOPE).filter(|_| is_genuine.into())?;
    serde_json::from_slice::<Scope>(&STANDARD.decode(scope).ok()?).ok().map(Arc::new)
}

impl Leader {
    /// Passes a call on. `outdated` cuts it off, so that none waits on a leader that was replaced.
    pub async fn forward(
        self,
        mut request: Request<Body>,
        scope: &Scope,
        mut outdated: BoxFuture<'static, ()>,
    ) -> Result<Response<Body>, Status> {
        let scope = STANDARD.encode(serde_json::to_vec(scope).map_err(|_| Unavailable::NotServing)?);
        request.headers_mut().remove("authorization");
        for (name, value) in [(SCOPE, &*scope), (SECRET, &self.secret.0)] {
            request.headers_mut().insert(name, HeaderValue::from_str(value).map_err(|_| Unavailable::NotServing)?);
        }
        let response = tokio::select! {
            response = self.channel.oneshot(request) => response.map_err(|error| failure(&self.address, &error))?,
            () = &mut outdated => return Err(Unavailable::OutcomeUnknown.into()),
        };
        if response.headers().contains_key("grpc-status") {
            return Ok(response);
        }
        Ok(response.map(|body| with_an_end(body, outdated)))
    }
}

/// A reply that is cut off still ends in a status, and one that says to retry. Only whole messages are passed on,
/// since a client takes half of one for a fault of the server's, whatever status follows.
fn with_an_end(body: Body, outdated: BoxFuture<'static, ()>) -> Body {
    let frames = stream::unfold(Some((body, outdated, BytesMut::new())), async |state| {
        let (mut body, mut outdated, mut received) = state?;
        loop {
            if let Some(message) = take_message(&mut received) {
                return Some((Frame::data(message), Some((body, outdated, received))));
            }
            let frame = tokio::select! {
                frame = body.frame() => frame.and_then(Result::ok),
                () = &mut outdated => None,
            };
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => received.extend_from_slice(&data),
                Some(Err(trailers)) => return Some((trailers, None)),
                None => {
                    let mut trailers = HeaderMap::new();
                    Status::from(Unavailable::OutcomeUnknown).add_header(&mut trailers).ok();
                    return Some((Frame::trailers(trailers), None));
                }
            }
        }
    });
    Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)))
}

/// gRPC puts a byte of flags and four of length before each message.
fn take_message(received: &mut BytesMut) -> Option<Bytes> {
    let header @ [_, length @ ..] = received.first_chunk::<5>()?;
    let whole = header.len() + u32::from_be_bytes(*length) as usize;
    (received.len() >= whole).then(|| received.split_to(whole).freeze())
}

fn failure(leader: &Endpoint, error: &(dyn Error + 'static)) -> Status {
    let causes = || std::iter::successors(Some(error), |&cause| cause.source());
    let was_sent = !causes().any(|cause| cause.is::<tonic::ConnectError>());
    let reason = if was_sent { Reason::OutcomeUnknown } else { Reason::NotServing };
    let message = format!("cannot reach the leader at {leader}: {}; retry", causes().last().unwrap_or(error));
    status(Code::Unavailable, reason, message, vec![])
}

#[tokio::test]
async fn a_reply_that_is_cut_off_ends_after_its_last_whole_message() {
    let pieces = [&b"\0\0\0"[..], b"\0\x02hi\0\0\0\0\x09", b"half"];
    let frames = stream::iter(pieces).map(|piece| Ok::<_, Infallible>(Frame::data(Bytes::from(piece))));
    let reply = with_an_end(Body::new(StreamBody::new(frames)), Box::pin(std::future::pending()));
    let reply = reply.collect().await.unwrap();
    assert_eq!(Status::from_header_map(reply.trailers().unwrap()).unwrap().code(), Code::Unavailable);
    assert_eq!(reply.to_bytes(), &b"\0\0\0\0\x02hi"[..]);
}
