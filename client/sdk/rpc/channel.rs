//! Opens an HTTP/2 connection to an endpoint, over TCP, TLS or a Unix socket.

use std::{io, sync::Arc, time::Duration};

use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::{TlsConnector, rustls::pki_types::ServerName};
use tonic::transport::Channel;

use super::endpoint::{DEFAULT_PORT, Transport};
use crate::{Credentials, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A server that vanishes without closing the connection is noticed after twice this.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

impl Endpoint {
    /// To the first server. It connects on first use, and again after any failure.
    #[doc(hidden)]
    pub fn channel(&self, credentials: Arc<Credentials>) -> Channel {
        self.channel_with_stream_window(credentials, None)
    }

    /// With a window, that much may wait unread on each of 1,024 streams, and the others still move.
    #[doc(hidden)]
    pub fn channel_with_stream_window(&self, credentials: Arc<Credentials>, window: Option<u32>) -> Channel {
        let settings = |uri: Uri| {
            Channel::builder(uri)
                .initial_stream_window_size(window)
                .initial_connection_window_size(window.map(|window| window * 2048))
                .connect_timeout(CONNECT_TIMEOUT)
                .http2_keep_alive_interval(KEEP_ALIVE)
                .keep_alive_timeout(KEEP_ALIVE)
        };
        match self.first().clone() {
            Transport::Tcp(uri) => settings(uri).connect_lazy(),
            Transport::Tls(uri) => {
                let connect = tower::service_fn(move |uri: Uri| {
                    let (config, name) = (credentials.tls(), credentials.server_name.clone());
                    async move {
                        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
                        let name =
                            ServerName::try_from(name.unwrap_or_else(|| host.to_owned())).map_err(io::Error::other)?;
                        let socket = TcpStream::connect((host, uri.port_u16().unwrap_or(DEFAULT_PORT))).await?;
                        socket.set_nodelay(true)?;
                        TlsConnector::from(config?).connect(name, socket).await.map(TokioIo::new)
                    }
                });
                settings(uri).connect_with_connector_lazy(connect)
            }
            Transport::Unix(path) => {
                let connect = tower::service_fn(move |_: Uri| {
                    let path = path.clone();
                    async move { UnixStream::connect(path).await.map(TokioIo::new) }
                });
                settings(Uri::from_static("http://localhost")).connect_with_connector_lazy(connect)
            }
        }
    }
}
