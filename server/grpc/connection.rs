//! An accepted connection, whatever its socket, and who is at its other end.

use std::{
    io,
    net::IpAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, join},
    net::{TcpStream, UnixStream},
};
use tonic::transport::server::Connected;

use super::{
    authority,
    budget::{Account, Budget},
    connection_limit::Slot,
};
use crate::access::{Peer, Tls};

/// What every HTTP/2 client sends first.
const PREFACE: &[u8; 24] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

trait Transport: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Transport for T {}

pub struct Connection {
    transport: Pin<Box<dyn Transport>>,
    /// The preface was read already, and HTTP/2 still expects it.
    unread_preface: &'static [u8],
    info: ConnectionInfo,
    _slot: Slot,
}

/// What each call knows of its connection.
#[derive(Clone)]
pub struct ConnectionInfo {
    pub peer: Arc<Peer>,
    pub account: Arc<Account>,
}

impl Connection {
    pub async fn tcp(
        mut socket: TcpStream,
        host: IpAddr,
        tls: Option<Tls>,
        slot: Slot,
        budget: Arc<Budget>,
    ) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let peer = Peer { name: host.to_string(), ..Peer::default() };
        let Some(tls) = tls else {
            read_preface(&mut socket).await?;
            return Ok(Self::new(socket, peer, slot, &budget));
        };
        let (mut stream, certificate) = tls.accept(socket).await?;
        read_preface(&mut stream).await?;
        Ok(Self::new(stream, Peer { certificate, ..peer }, slot, &budget))
    }

    pub async fn unix(mut socket: UnixStream, slot: Slot, budget: Arc<Budget>) -> io::Result<Self> {
        let peer = Peer { name: format!("unix:uid={}", socket.peer_cred()?.uid()), is_unix: true, certificate: None };
        read_preface(&mut socket).await?;
        let (reader, writer) = socket.into_split();
        Ok(Self::new(join(authority::mended(reader), writer), peer, slot, &budget))
    }

    fn new(transport: impl Transport + 'static, peer: Peer, _slot: Slot, budget: &Arc<Budget>) -> Self {
        let info = ConnectionInfo { account: budget.open_account(peer.name.clone()), peer: peer.into() };
        Self { transport: Box::pin(transport), unread_preface: PREFACE, info, _slot }
    }

    /// The socket, unless the connection was closed for the memory that it holds.
    fn transport(&mut self, context: &Context<'_>) -> io::Result<Pin<&mut dyn Transport>> {
        self.info.account.on_close.register(context.waker());
        if self.info.account.is_closed() {
            Err(io::ErrorKind::ConnectionAborted.into())
        } else {
            Ok(self.transport.as_mut())
        }
    }
}

/// HTTP/2 would wait for the preface for ever. After it, pings find a client that has gone silent.
async fn read_preface(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
    let (mut received, mut length) = ([0; PREFACE.len()], 0);
    while length < PREFACE.len() {
        let read = socket.read(&mut received[length..]).await?;
        length += read;
        if read == 0 || !PREFACE.starts_with(&received[..length]) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the client does not speak HTTP/2"));
        }
    }
    Ok(())
}

impl Connected for Connection {
    type ConnectInfo = ConnectionInfo;

    fn connect_info(&self) -> ConnectionInfo {
        self.info.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread_preface.is_empty() {
            return Pin::new(&mut self.unread_preface).poll_read(context, buffer);
        }
        self.transport(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.transport(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.transport(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.transport(context)?.poll_shutdown(context)
    }
}
