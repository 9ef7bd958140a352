//! What every call passes first: authentication, and bounds on size, time and number.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use cidrd::{Reason, proto::ipam_service_server::IpamServiceServer};
use futures::future::BoxFuture;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use tonic::{Code, Status, body::Body, server::NamedService};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, load_shed::error::Overloaded, util::BoxCloneSyncService};

use super::{Api, forward, status::status};
use crate::{
    access::Access,
    connection::Peer,
    duty::{Duties, Duty},
    engine::{QUEUE_DEPTH, Unavailable},
    metrics::METRICS,
};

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
    access: Access,
    duties: Duties,
    calls: Bounded,
    /// One at a time, and for as long as it keeps sending.
    imports: Bounded,
}

impl Guarded {
    pub fn new(api: Api) -> Self {
        let (access, duties) = (api.access.clone(), api.duties.clone());
        let service = IpamServiceServer::new(api).max_decoding_message_size(MESSAGE_BYTES);
        let at_most = |calls| ServiceBuilder::new().load_shed().concurrency_limit(calls);
        Self {
            access,
            duties,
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
        let (guarded, uri, started) = (self.clone(), request.uri().clone(), Instant::now());
        Box::pin(async move {
            let method = uri.path().rsplit('/').next().unwrap_or_default();
            let is_forwarded = forward::is_forwarded(request.headers());
            let response = guarded.answer(method, request).await.unwrap_or_else(Status::into_http);
            let code = response.headers().get("grpc-status").map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
            // The replica that took a call counts it.
            if !is_forwarded {
                METRICS.observe_call(method, code, started.elapsed());
            }
            tracing::debug!(method, ?code, "call");
            Ok(response)
        })
    }
}

impl Guarded {
    async fn answer(mut self, method: &str, mut request: Request) -> Result<Response, Status> {
        let (duty, mut callers) = (self.duties.borrow_and_update().clone(), self.access.changes());
        let scope = if forward::is_forwarded(request.headers()) {
            forward::vouched_scope(&duty, request.headers()).ok_or(Unavailable::NotServing)?
        } else {
            let peer = request.extensions().get::<Arc<Peer>>().cloned().unwrap_or_default();
            self.access.authenticate(&peer, request.headers().get("authorization").map(AsRef::as_ref))?
        };
        let is_import = method == "Import";
        if !is_import {
            request = received_whole(request).await?;
        }
        match duty {
            Duty::Leading(..) => {
                request.extensions_mut().insert(scope);
                request.extensions_mut().insert(callers);
            }
            Duty::Idle(why) => {
                return Err(status(Code::Unavailable, Reason::NotServing, format!("{why}; retry"), vec![]));
            }
            Duty::Forwarding(leader) => {
                let is_watch = method == "Watch";
                let outdated = async move {
                    tokio::select! {
                        _ = self.duties.changed() => {}
                        _ = callers.changed(), if is_watch => {}
                    }
                };
                return leader.forward(request, &scope, Box::pin(outdated)).await;
            }
        }
        let outcome = if is_import { self.imports } else { self.calls }.oneshot(request).await;
        outcome.map(with_reason).map_err(|error| {
            if error.is::<Overloaded>() { Unavailable::Overloaded } else { Unavailable::OutcomeUnknown }.into()
        })
    }
}

/// A call counts towards the concurrency limit only once all of it is here, so a slow sender starves nobody.
async fn received_whole(request: Request) -> Result<Request, Status> {
    const FRAME_HEADER_BYTES: usize = 5;
    let (head, body) = request.into_parts();
    match tokio::time::timeout(TIMEOUT, Limited::new(body, MESSAGE_BYTES + FRAME_HEADER_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(Request::from_parts(head, Body::new(Full::new(body.to_bytes())))),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        _ => Err(Status::deadline_exceeded("the request did not arrive whole")),
    }
}

fn too_large() -> Status {
    let message = format!("request: the message is over the limit of {MESSAGE_BYTES} bytes");
    let metadata = vec![("field", "request".to_owned()), ("limit", MESSAGE_BYTES.to_string())];
    status(Code::InvalidArgument, Reason::LimitExceeded, message, metadata)
}

/// tonic refuses an oversized or malformed message before the API sees it, and gives no reason.
fn with_reason(response: Response) -> Response {
    let Some(bare) = Status::from_header_map(response.headers()).filter(|status| status.details().is_empty()) else {
        return response;
    };
    match bare.code() {
        Code::OutOfRange => too_large(),
        Code::Internal => {
            status(Code::InvalidArgument, Reason::InvalidValue, bare.message(), vec![("field", "request".into())])
        }
        _ => return response,
    }
    .into_http()
}
