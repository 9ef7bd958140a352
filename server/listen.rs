//! The sockets that the server listens on.

use std::{
    fmt, fs,
    io::{self, ErrorKind},
    net::{SocketAddr, ToSocketAddrs},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use futures::{Stream, StreamExt};
use tokio::net::{TcpListener, UnixListener};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{
    service::Routes,
    transport::{Server, server::TcpIncoming},
};

/// Whoever can open the socket is an admin, so only the server's own user may.
const SOCKET_MODE: u32 = 0o600;
const KEEP_ALIVE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    /// Whether only this machine can connect.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) => address.ip().to_canonical().is_loopback(),
            Self::Unix(_) => true,
        }
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let address = match text.strip_prefix("unix://").or(text.strip_prefix("unix:")) {
            Some(path) => (!path.is_empty()).then(|| Self::Unix(path.into())),
            None => text.to_socket_addrs().ok().and_then(|mut found| found.next()).map(Self::Tcp),
        };
        address.ok_or("write ADDRESS:PORT, such as 127.0.0.1:7431 or [::1]:7431, or unix:PATH")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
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
    pub async fn serve(self, routes: Routes, stop: impl Future<Output = ()>) -> Result<(), tonic::transport::Error> {
        let server = Server::builder().http2_keepalive_interval(Some(KEEP_ALIVE)).add_routes(routes);
        match self {
            Self::Tcp(listener) => {
                let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
                server.serve_with_incoming_shutdown(patiently(connections), stop).await
            }
            Self::Unix(listener, _file) => {
                server.serve_with_incoming_shutdown(patiently(UnixListenerStream::new(listener)), stop).await
            }
        }
    }
}

/// Pauses after a failed accept, which would otherwise spin while the process is out of file descriptors.
fn patiently<T>(connections: impl Stream<Item = io::Result<T>>) -> impl Stream<Item = io::Result<T>> {
    connections.filter_map(|accepted| async move {
        if let Err(error) = &accepted {
            tracing::warn!(%error, "cannot accept a connection");
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        accepted.ok().map(Ok)
    })
}

/// A killed server leaves its socket behind. A live socket, or any other file, is left for `bind` to report.
fn remove_dead_socket(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let is_dead =
        || std::os::unix::net::UnixStream::connect(path).is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused);
    if is_socket && is_dead() { fs::remove_file(path) } else { Ok(()) }
}
