//! An accepted connection, whatever its socket, and who is at its other end.

use std::{
    io::{self, Cursor},
    net::IpAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use prost::bytes::Buf;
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
    /// What was read to tell the protocols apart. Their servers still expect it.
    unread: Cursor<Vec<u8>>,
    pub is_http2: bool,
    pub info: ConnectionInfo,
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
            let start = read_start(&mut socket).await?;
            return Ok(Self::new(socket, start, peer, slot, &budget));
        };
        let (mut stream, certificate) = tls.accept(socket).await?;
        let start = read_start(&mut stream).await?;
        Ok(Self::new(stream, start, Peer { certificate, ..peer }, slot, &budget))
    }

    pub async fn unix(mut socket: UnixStream, slot: Slot, budget: Arc<Budget>) -> io::Result<Self> {
        let peer = Peer { name: format!("unix:uid={}", socket.peer_cred()?.uid()), is_unix: true, certificate: None };
        let start = read_start(&mut socket).await?;
        if start != PREFACE {
            return Ok(Self::new(socket, start, peer, slot, &budget));
        }
        let (reader, writer) = socket.into_split();
        Ok(Self::new(join(authority::mended(reader), writer), start, peer, slot, &budget))
    }

    fn new(transport: impl Transport + 'static, start: Vec<u8>, peer: Peer, _slot: Slot, budget: &Arc<Budget>) -> Self {
        let info = ConnectionInfo { account: budget.open_account(peer.name.clone()), peer: peer.into() };
        Self { transport: Box::pin(transport), is_http2: start == PREFACE, unread: Cursor::new(start), info, _slot }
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

/// HTTP/2's preface, or as much as shows that this is something else.
///
/// HTTP/2 would wait for the preface for ever. After it, pings find a client that has gone silent.
async fn read_start(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let (mut received, mut length) = ([0; PREFACE.len()], 0);
    while length < PREFACE.len() && PREFACE.starts_with(&received[..length]) {
        match socket.read(&mut received[length..]).await? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => length += read,
        }
    }
    Ok(received[..length].to_vec())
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
        if self.unread.has_remaining() {
            return Pin::new(&mut self.unread).poll_read(context, buffer);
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
