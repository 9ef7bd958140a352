//! `IpamService` over gRPC: takes messages out of their frames, calls the service, and frames its replies.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, ready},
    stream,
};
use http::{HeaderMap, HeaderValue, Request, Response, header::CONTENT_TYPE};
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::bytes::Bytes;
use tonic::{Code, Status, body::Body, metadata::GRPC_CONTENT_TYPE, server::NamedService};
use tonic_types::{ErrorDetails, StatusExt};

use crate::{
    net::{ConnectionInfo, frames},
    service::{Error, Messages, Reply, Service, most_bytes},
};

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
    let replies =
        match service.call(method, peer, &head.headers, frames::read(body, account, most_bytes(method))).await? {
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

/// Not tonic's encoder, which keeps a buffer as large as a stream's largest message for as long as the stream lives.
fn framed(replies: Messages) -> Body {
    let frames = replies.map(Some).chain(stream::iter([None])).scan(false, |has_ended, reply| {
        let frame = (!*has_ended).then(|| match reply {
            Some(Ok(message)) => Frame::data(frames::frame(0, &message)),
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
    Status::with_error_details(code, message, ErrorDetails::with_error_info(reason, Error::DOMAIN, metadata))
}
