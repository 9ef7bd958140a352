//! The sockets that the server listens on.

use std::{
    convert::Infallible,
    fs,
    io::{self, ErrorKind},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;
use http::{Request, Response, StatusCode, Version, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Body as _, Incoming},
    server::conn::http1,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, UnixListener},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{body::Body, transport::Server};
use tower::{BoxError, ServiceExt};

use super::{
    budget::{Budget, Hold},
    connection::{Connection, ConnectionInfo},
    connection_limit::ConnectionLimit,
    metered,
};
use crate::{access::Access, address::Address};

/// For a caller to finish TLS and send HTTP/2's preface, and over HTTP/1 to send each request's headers.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

const CALLS_PER_CONNECTION: u32 = 1024;
/// Whoever can open the socket is an admin, so only the server's own user may.
const SOCKET_MODE: u32 = 0o600;
const KEEP_ALIVE: Duration = Duration::from_secs(30);

const HTTP1_HEADER_BYTES: usize = 64 << 10;
/// Room for a form with 64 labels of the greatest length, each byte of them escaped.
pub const SMALL_BODY_BYTES: u64 = 256 << 10;

#[derive(Clone)]
pub struct Routes {
    pub grpc: tonic::service::Routes,
    /// `None` if only gRPC is served.
    pub http: Option<axum::Router>,
}

impl Routes {
    async fn answer(self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        // A page of another site cannot send this type without asking first, and it is never told that it may.
        let kind = request.headers().get(CONTENT_TYPE).map_or(&[][..], |kind| kind.as_bytes());
        let is_grpc = kind.starts_with(b"application/grpc") && request.version() == Version::HTTP_2;
        let (request, _body) = if is_grpc { (request, None) } else { with_small_body_read(request).await? };
        let answer = async move |request| match (is_grpc, self.http) {
            (true, _) => self.grpc.oneshot(request).await.unwrap_or_else(|never| match never {}),
            (false, Some(http)) => http.oneshot(request).await.unwrap_or_else(|never| match never {}).map(Body::new),
            (false, None) => {
                let mut refusal = Response::new(Body::empty());
                *refusal.status_mut() = StatusCode::UNSUPPORTED_MEDIA_TYPE;
                refusal
            }
        };
        metered::call(answer, request).await
    }

    async fn serve_http1(self, connection: Connection) -> io::Result<()> {
        if self.http.is_none() {
            return Err(io::Error::new(ErrorKind::InvalidData, "the client does not speak HTTP/2"));
        }
        let info = connection.info.clone();
        let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(info.clone());
            self.clone().answer(request.map(Body::new))
        });
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(GREETING_TIMEOUT).max_buf_size(HTTP1_HEADER_BYTES);
        server.serve_connection(TokioIo::new(connection), service).await.map_err(io::Error::other)
    }
}

/// HTTP/2 resets a request that is answered before it was read, and curl then drops the answer.
async fn with_small_body_read(request: Request<Body>) -> Result<(Request<Body>, Option<Hold>), BoxError> {
    let length = request.body().size_hint().exact().filter(|length| (1..=SMALL_BODY_BYTES).contains(length));
    let Some((length, info)) = length.zip(request.extensions().get::<ConnectionInfo>()) else {
        return Ok((request, None));
    };
    let (hold, (head, body)) = (info.account.hold(length as usize), request.into_parts());
    let body = tokio::time::timeout(GREETING_TIMEOUT, body.collect()).await??.to_bytes();
    Ok((Request::from_parts(head, Body::new(Full::new(body))), Some(hold)))
}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

/// Removes the socket's file when the listener goes.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // If this fails, the next start clears the file away.
        fs::remove_file(&self.0).ok();
    }
}

impl Listener {
    pub async fn bind(address: &Address) -> io::Result<Self> {
        match address {
            Address::Tcp(address) => TcpListener::bind(address).await.map(Self::Tcp),
            Address::Unix(path) => {
                remove_dead_socket(path)?;
                let socket = tokio::net::UnixSocket::new_stream()?;
                socket.bind(path)?;
                let file = SocketFile(path.clone());
                // Nobody can connect before `listen`, so the mode is in force from the start.
                fs::set_permissions(path, fs::Permissions::from_mode(SOCKET_MODE))?;
                Ok(Self::Unix(socket.listen(4096)?, file))
            }
        }
    }

    /// With the port that the system chose, if 0 was asked for.
    pub fn address(&self) -> io::Result<Address> {
        match self {
            Self::Tcp(listener) => listener.local_addr().map(Address::Tcp),
            Self::Unix(_, file) => Ok(Address::Unix(file.0.clone())),
        }
    }

    /// Serves until `stop`, and then until the calls under way have ended.
    pub async fn serve(
        self,
        routes: Routes,
        access: Access,
        budget: Arc<Budget>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), tonic::transport::Error> {
        let (ready, connections) = mpsc::channel(64);
        let server = Server::builder()
            .http2_keepalive_interval(Some(KEEP_ALIVE))
            .max_concurrent_streams(CALLS_PER_CONNECTION)
            .initial_connection_window_size(metered::RECEIVE_WINDOW);
        let for_http2 = routes.clone();
        let service = tower::service_fn(move |request| for_http2.clone().answer(request));
        tokio::select! {
            outcome = server.serve_with_incoming_shutdown(service, ReceiverStream::new(connections), stop) => outcome,
            never = self.accept_all(&routes, &access, &budget, ready) => match never {},
        }
    }

    /// Each greeting is a task of its own, so that a slow one holds no other up.
    async fn accept_all(
        &self,
        routes: &Routes,
        access: &Access,
        budget: &Arc<Budget>,
        ready: mpsc::Sender<io::Result<Connection>>,
    ) -> Infallible {
        let mut limit = ConnectionLimit::default();
        loop {
            let greeting = match self {
                Self::Tcp(listener) => listener.accept().await.map(|(socket, address)| {
                    let host = address.ip().to_canonical();
                    limit
                        .admit(Some(host))
                        .map(|slot| Connection::tcp(socket, host, access.tls(), slot, budget.clone()).boxed())
                }),
                Self::Unix(listener, _) => listener.accept().await.map(|(socket, _)| {
                    limit.admit(None).map(|slot| Connection::unix(socket, slot, budget.clone()).boxed())
                }),
            };
            match greeting {
                Ok(Some(greeting)) => drop(tokio::spawn(hand_over(greeting, routes.clone(), ready.clone()))),
                Ok(None) => tracing::debug!("refused a connection, since too many are open"),
                Err(error) => {
                    // Without a pause this would spin while the process is out of file descriptors.
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }
}

async fn hand_over(
    greeting: impl Future<Output = io::Result<Connection>>,
    routes: Routes,
    ready: mpsc::Sender<io::Result<Connection>>,
) {
    match tokio::time::timeout(GREETING_TIMEOUT, greeting).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(connection) if connection.is_http2 => drop(ready.send(Ok(connection)).await),
        Ok(connection) => {
            let outcome = routes.serve_http1(connection).await;
            outcome.unwrap_or_else(|error| tracing::debug!(%error, "an HTTP/1 connection ended"));
        }
        Err(error) => tracing::debug!(%error, "a connection failed before its first call"),
    }
}

/// A killed server leaves its socket behind. A live socket, or any other file, is left for `bind` to report.
fn remove_dead_socket(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let is_dead =
        || std::os::unix::net::UnixStream::connect(path).is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused);
    if is_socket && is_dead() { fs::remove_file(path) } else { Ok(()) }
}
