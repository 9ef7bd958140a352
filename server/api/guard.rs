//! Bounds on the size, time and number of calls.

use std::{
    convert::Infallible,
    task::{Context, Poll},
    time::Duration,
};

use cidrd::{Reason, proto::ipam_service_server::IpamServiceServer};
use futures::future::BoxFuture;
use tonic::{Code, Status, body::Body, server::NamedService};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, load_shed::error::Overloaded, util::BoxCloneSyncService};

use super::{Api, status::status};
use crate::engine::{QUEUE_DEPTH, Unavailable};

pub const MESSAGE_BYTES: usize = 4 << 20;
/// For a call, or for each message of an import.
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// Watches and exports that may be open at once.
pub const STREAMS: usize = 16_384;

type Request = http::Request<Body>;
type Response = http::Response<Body>;
type Bounded = BoxCloneSyncService<Request, Response, BoxError>;

/// The API behind its bounds.
#[derive(Clone)]
pub struct Guarded {
    calls: Bounded,
    /// One at a time, and for as long as it keeps sending.
    imports: Bounded,
}

impl Guarded {
    pub fn new(api: Api) -> Self {
        let service = IpamServiceServer::new(api).max_decoding_message_size(MESSAGE_BYTES);
        let at_most = |calls| ServiceBuilder::new().load_shed().concurrency_limit(calls);
        Self {
            calls: Bounded::new(at_most(QUEUE_DEPTH).timeout(TIMEOUT).service(service.clone())),
            imports: Bounded::new(at_most(1).service(service)),
        }
    }
}

impl NamedService for Guarded {
    const NAME: &str = IpamServiceServer::<Api>::NAME;
}

impl Service<Request> for Guarded {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let uri = request.uri().clone();
        let service = if uri.path().ends_with("/Import") { &self.imports } else { &self.calls };
        let outcome = service.clone().oneshot(request);
        Box::pin(async move {
            let response = match outcome.await {
                Ok(response) => with_reason(response),
                Err(error) if error.is::<Overloaded>() => Status::from(Unavailable::Overloaded).into_http(),
                Err(_timed_out) => Status::from(Unavailable::OutcomeUnknown).into_http(),
            };
            let code = Status::from_header_map(response.headers()).map_or(Code::Ok, |status| status.code());
            tracing::debug!(rpc = uri.path(), ?code, "call");
            Ok(response)
        })
    }
}

/// tonic refuses an oversized or malformed message before the API sees it, and gives no reason.
fn with_reason(response: Response) -> Response {
    let Some(bare) = Status::from_header_map(response.headers()).filter(|status| status.details().is_empty()) else {
        return response;
    };
    let field = ("field", "request".to_owned());
    match bare.code() {
        Code::OutOfRange => {
            let message = format!("request: the message is over the limit of {MESSAGE_BYTES} bytes");
            status(
                Code::InvalidArgument,
                Reason::LimitExceeded,
                message,
                vec![field, ("limit", MESSAGE_BYTES.to_string())],
            )
        }
        Code::Internal => status(Code::InvalidArgument, Reason::InvalidValue, bare.message(), vec![field]),
        _ => return response,
    }
    .into_http()
}
