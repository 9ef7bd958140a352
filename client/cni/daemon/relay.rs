//! Passes the plugin's calls to the server. The token never reaches the host's disk, and no ADD waits for a handshake.

use std::{
    collections::HashMap,
    convert::Infallible,
    error::Error as _,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use cidrd::{Credentials, Endpoint, Reason};
use http::{HeaderValue, Request, Response, header::AUTHORIZATION};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tonic::{Code, Status, body::Body, transport::Channel};
use tonic_types::{ErrorDetails, StatusExt};
use tower::ServiceExt;

use super::{Flags, cluster_dir::ClusterDir};

const REQUEST_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Relay(Mutex<Arc<Upstream>>);

#[derive(Default)]
struct Upstream {
    credentials: Arc<Credentials>,
    servers: Vec<(Endpoint, Channel)>,
    /// One is used until it fails.
    current: AtomicUsize,
}

impl Relay {
    pub fn connect(&self, cluster: &ClusterDir, flags: &Flags) -> anyhow::Result<()> {
        let mut credentials = Credentials::default();
        (credentials.ca_file, credentials.server_name) = (cluster.ca_file.clone(), flags.server_name.clone());
        credentials.token_file = Some(flags.token_file.clone());
        credentials.check(&cluster.server)?;
        let credentials = Arc::new(credentials);
        let servers = cluster.server.each().map(|it| (it.clone(), it.channel(credentials.clone()))).collect();
        let upstream = Upstream { credentials, servers, current: AtomicUsize::default() };
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = upstream.into();
        Ok(())
    }

    pub async fn serve(self: Arc<Self>, socket: UnixStream) {
        let service = service_fn(move |request| {
            let upstream = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
            async move { Ok::<_, Infallible>(upstream.call(request).await.unwrap_or_else(Status::into_http)) }
        });
        // The plugin ends without a goodbye.
        http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(socket), service).await.ok();
    }
}

impl Upstream {
    async fn call(&self, request: Request<Incoming>) -> Result<Response<Body>, Status> {
        let (mut head, body) = request.into_parts();
        let body = Limited::new(body, REQUEST_BYTES).collect().await.map_err(Status::from_error)?.to_bytes();
        let token = self.credentials.authorization().map_err(|error| Status::unauthenticated(error.to_string()))?;
        if let Some(mut token) = token.and_then(|token| HeaderValue::from_bytes(token.as_encoded_bytes()).ok()) {
            token.set_sensitive(true);
            head.headers.insert(AUTHORIZATION, token);
        }
        let (first, mut failure) = (self.current.load(Relaxed), String::new());
        for at in (first..self.servers.len()).chain(0..first) {
            let (server, channel) = &self.servers[at];
            // It counts as failed until it answers, since the plugin may give up on a silent one first.
            self.current.store((at + 1) % self.servers.len(), Relaxed);
            let request = Request::from_parts(head.clone(), Body::new(Full::new(body.clone())));
            let error = match channel.clone().oneshot(request).await {
                Ok(reply) => {
                    if Status::from_header_map(reply.headers()).is_none_or(|it| it.code() != Code::Unavailable) {
                        self.current.store(at, Relaxed);
                    }
                    return Ok(reply);
                }
                Err(error) => error,
            };
            let causes = || std::iter::successors(error.source(), |&cause| cause.source());
            let cause = causes().last().map_or_else(|| error.to_string(), ToString::to_string);
            if !causes().any(|cause| cause.is::<tonic::ConnectError>()) {
                return Err(unavailable(Reason::OutcomeUnknown, format!("lost the connection to {server}: {cause}")));
            }
            failure = format!("cannot connect to {server}: {cause}");
        }
        Err(unavailable(Reason::NotServing, failure))
    }
}

fn unavailable(reason: Reason, message: String) -> Status {
    let details = ErrorDetails::with_error_info(reason.to_string(), "cidrd.io", HashMap::new());
    Status::with_error_details(Code::Unavailable, message, details)
}
