//! `IpamService` over gRPC: takes messages out of their frames, calls the service, and frames its replies.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll},
};

use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::{BoxFuture, ready},
    stream,
};
use http::{HeaderMap, HeaderValue, Request, Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use prost::bytes::Bytes;
use tonic::{Code, Status, Streaming, body::Body, metadata::GRPC_CONTENT_TYPE, server::NamedService};
use tonic_types::{ErrorDetails, StatusExt};

use super::{budget::Account, connection::ConnectionInfo};
use crate::service::{BytesCodec, Error, MESSAGE_BYTES, Messages, Reply, Service};

const ERROR_DOMAIN: &str = "cidrd.io";

#[derive(Clone)]
pub struct Api(pub Service);

impl NamedService for Api {
    const NAME: &str = cidrd::proto::SERVICE;
}

impl tower::Service<Request<Body>> for Api {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        answer(self.0.clone(), request)
            .map(|outcome| Ok(outcome.unwrap_or_else(|error| status(error).into_http())))
            .boxed()
    }
}

async fn answer(service: Service, request: Request<Body>) -> Result<Response<Body>, Error> {
    let (head, body) = request.into_parts();
    let ConnectionInfo { peer, account } = head.extensions.get().ok_or_else(Error::incomplete)?;
    if head.headers.get("grpc-encoding").is_some_and(|encoding| encoding != "identity") {
        return Err(Error::without_reason(Code::Unimplemented, "this server takes no compressed requests"));
    }
    let method = head.uri.path().rsplit('/').next().unwrap_or_default();
    let replies = match service.call(method, peer, &head.headers, requests(body, account)).await? {
        Reply::One(message) => stream::iter([Ok(message)]).boxed(),
        Reply::Stream(messages) => {
            let buffer = account.hold(service.stream_buffer_bytes());
            messages.inspect(move |_| _ = &buffer).boxed()
        }
    };
    let mut response = Response::new(framed(replies));
    response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    Ok(response)
}

/// The connection's account is charged for the message that is arriving, and for the one before it.
fn requests(body: Body, account: &Arc<Account>) -> Messages {
    let hold = Arc::new(Mutex::new(account.hold(0)));
    let arriving = hold.clone();
    let body = body.map_frame(move |frame| {
        arriving.lock().unwrap_or_else(PoisonError::into_inner).grow(frame.data_ref().map_or(0, Bytes::len));
        frame
    });
    let account = account.clone();
    Streaming::new_request(BytesCodec, body, None, Some(MESSAGE_BYTES))
        .inspect_ok(move |message| *hold.lock().unwrap_or_else(PoisonError::into_inner) = account.hold(message.len()))
        .map_err(|status| match status.code() {
            Code::OutOfRange => Error::too_large(MESSAGE_BYTES, "bytes"),
            Code::Internal => Error::malformed(status.message()),
            _ => Error::incomplete(),
        })
        .boxed()
}

/// Not tonic's encoder, which keeps a buffer as large as a stream's largest message for as long as the stream lives.
fn framed(replies: Messages) -> Body {
    let frames = replies.map(Some).chain(stream::iter([None])).scan(false, |has_ended, reply| {
        let frame = (!*has_ended).then(|| match reply {
            // A byte that says "not compressed", and four of length.
            Some(Ok(message)) => {
                Frame::data([&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat().into())
            }
            Some(Err(error)) => trailers(Some(error)),
            None => trailers(None),
        });
        *has_ended = frame.as_ref().is_none_or(Frame::<Bytes>::is_trailers);
        ready(frame.map(Ok::<_, Infallible>))
    });
    Body::new(StreamBody::new(frames))
}

fn trailers(error: Option<Error>) -> Frame<Bytes> {
    let mut trailers = HeaderMap::new();
    if error.map_or_else(|| Status::ok(""), status).add_header(&mut trailers).is_err() {
        trailers.insert("grpc-status", HeaderValue::from(Code::Internal as i32));
    }
    Frame::trailers(trailers)
}

fn status(Error { code, reason, message, metadata }: Error) -> Status {
    let Some(reason) = reason else { return Status::new(code, message) };
    let metadata: std::collections::HashMap<_, _> = metadata.into_iter().collect();
    Status::with_error_details(code, message, ErrorDetails::with_error_info(reason, ERROR_DOMAIN, metadata))
}
