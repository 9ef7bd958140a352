//! An accepted connection, whatever its transport, and who is at its other end.

use std::{
    collections::HashMap,
    io,
    net::IpAddr,
    pin::Pin,
    sync::{Arc, Mutex, PoisonError, Weak},
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, ReadBuf},
    net::{TcpStream, UnixStream},
};

use tonic::transport::server::Connected;

use crate::access::{Presented, Tls};

/// For a caller to finish TLS and start to speak.
pub const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// So that one other host cannot use up the server's file descriptors.
const CONNECTIONS_PER_HOST: usize = 512;

#[derive(Debug, Default)]
pub struct Peer {
    /// What history records if the caller has no other name.
    pub name: String,
    pub is_unix: bool,
    pub certificate: Option<Presented>,
}

trait Transport: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Transport for T {}

pub struct Connection {
    transport: Pin<Box<dyn Transport>>,
    peer: Arc<Peer>,
    _seat: Seat,
}

/// A host's connections share one, so its reference count is their number.
pub type Seat = Arc<()>;

#[derive(Default)]
pub struct Seats(Mutex<HashMap<IpAddr, Weak<()>>>);

impl Seats {
    pub fn take(&self, host: IpAddr) -> Option<Seat> {
        let mut hosts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if hosts.len() == hosts.capacity() {
            hosts.retain(|_, seat| seat.strong_count() > 0);
        }
        let seat = hosts.get(&host).and_then(Weak::upgrade).unwrap_or_default();
        hosts.insert(host, Arc::downgrade(&seat));
        (host.is_loopback() || Arc::strong_count(&seat) <= CONNECTIONS_PER_HOST).then_some(seat)
    }
}

impl Connection {
    pub async fn tcp(socket: TcpStream, host: IpAddr, seat: Seat, tls: Option<Tls>) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let peer = Peer { name: host.to_string(), ..Peer::default() };
        let Some(tls) = tls else { return Self::once_it_speaks(socket, peer, seat).await };
        let (stream, certificate) = tls.accept(socket).await?;
        Self::once_it_speaks(stream, Peer { certificate, ..peer }, seat).await
    }

    pub async fn unix(socket: UnixStream) -> io::Result<Self> {
        let peer = Peer { name: format!("unix:uid={}", socket.peer_cred()?.uid()), is_unix: true, certificate: None };
        Self::once_it_speaks(socket, peer, Seat::default()).await
    }

    async fn once_it_speaks(transport: impl Transport + 'static, peer: Peer, seat: Seat) -> io::Result<Self> {
        let mut transport = Box::pin(BufReader::with_capacity(64, transport));
        transport.fill_buf().await?;
        Ok(Self { transport, peer: peer.into(), _seat: seat })
    }
}

impl Connected for Connection {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.transport.as_mut().poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.transport.as_mut().poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.transport.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.transport.as_mut().poll_shutdown(context)
    }
}

#[test]
fn a_host_with_too_many_connections_waits_for_one_to_close_and_holds_no_other_up() {
    let (seats, host) = (Seats::default(), IpAddr::from([192, 0, 2, 1]));
    let mut taken: Vec<_> = (0..1000).map_while(|_| seats.take(host)).collect();
    assert_eq!(taken.len(), CONNECTIONS_PER_HOST);
    assert!(seats.take([192, 0, 2, 2].into()).is_some());
    taken.pop();
    assert!(seats.take(host).is_some());
}
