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
use tokio::{
    net::{TcpListener, UnixListener},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{service::Routes, transport::Server};

use super::{budget::Budget, connection::Connection, connection_limit::ConnectionLimit, metered};
use crate::{access::Access, address::Address};

/// For a caller to finish TLS and send HTTP/2's preface.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

const CALLS_PER_CONNECTION: u32 = 1024;
/// Whoever can open the socket is an admin, so only the server's own user may.
const SOCKET_MODE: u32 = 0o600;
const KEEP_ALIVE: Duration = Duration::from_secs(30);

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
        let routes = routes.prepare();
        let service = tower::service_fn(move |request| metered::call(routes.clone(), request));
        tokio::select! {
            outcome = server.serve_with_incoming_shutdown(service, ReceiverStream::new(connections), stop) => outcome,
            never = self.accept_all(&access, &budget, ready) => match never {},
        }
    }

    /// Each greeting is a task of its own, so that a slow one holds no other up.
    async fn accept_all(
        &self,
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
                Ok(Some(greeting)) => drop(tokio::spawn(hand_over(greeting, ready.clone()))),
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
    ready: mpsc::Sender<io::Result<Connection>>,
) {
    match tokio::time::timeout(GREETING_TIMEOUT, greeting).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(connection) => drop(ready.send(Ok(connection)).await),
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
