//! Charges every call, and every reply that is not yet written, to its connection's account.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use prost::bytes::Bytes;
use tonic::{Status, body::Body};
use tower::BoxError;

use super::{
    budget::{Account, Hold},
    connection::ConnectionInfo,
};

/// What a caller may send on one connection before the server reads it. With less, the h2 crate takes a burst of a
/// thousand small calls for an attack.
pub const RECEIVE_WINDOW: u32 = 1 << 20;
/// About what an open call takes beside its messages and headers: its task, and its state in HTTP/2.
const CALL_BYTES: usize = 6 << 10;
/// About what a queued frame takes beside its data.
const FRAME_BYTES: usize = 512;

pub async fn call(
    answer: impl AsyncFnOnce(Request<Body>) -> Response<Body>,
    request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    let account = request.extensions().get::<ConnectionInfo>().ok_or("the call has no connection")?.account.clone();
    let headers: usize = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    let _call = account.hold(CALL_BYTES + headers + request.uri().path().len());
    // While a reply of reflection is unread, so are the requests behind it.
    let is_reflection = request.uri().path().starts_with("/grpc.reflection.");
    let frame_bytes = if is_reflection { RECEIVE_WINDOW as usize } else { FRAME_BYTES };
    let response = answer(request).await;
    Ok(response.map(|body| Body::new(MeteredBody { body, account, frame_bytes, _call })))
}

struct MeteredBody {
    body: Body,
    account: Arc<Account>,
    frame_bytes: usize,
    _call: Hold,
}

/// HTTP/2 drops it once its last byte is written.
struct Queued {
    data: Bytes,
    _hold: Hold,
}

impl AsRef<[u8]> for Queued {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl HttpBody for MeteredBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if self.account.is_closed() {
            return Poll::Ready(Some(Err(Status::unavailable("the connection is closing"))));
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        let charge =
            |data: Bytes| Bytes::from_owner(Queued { _hold: self.account.hold(self.frame_bytes + data.len()), data });
        Poll::Ready(frame.map(|frame| frame.map(|frame| frame.map_data(charge))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
