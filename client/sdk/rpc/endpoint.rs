//! Where a server is.

use std::{fmt, path::PathBuf, str::FromStr, sync::Arc};

use http::{Uri, uri::Authority};

use crate::model::text::{excerpt, serde_as_text};

pub(super) const DEFAULT_PORT: u16 = 7431;

/// A server's address: `https://HOST[:PORT]`, `http://HOST[:PORT]`, `HOST[:PORT]` or `unix:PATH`. The port defaults to 7431.
///
/// Several, with commas between them, are replicas of one store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint(Arc<[Transport]>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Transport {
    Tcp(Uri),
    /// With the scheme http, which keeps tonic from adding TLS of its own.
    Tls(Uri),
    Unix(PathBuf),
}

/// Why some text is not a server's address.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a server address; write https://HOST:PORT, http://HOST:PORT or unix:PATH")]
pub struct EndpointError(String);

impl Endpoint {
    /// The servers, one by one.
    pub fn each(&self) -> impl Iterator<Item = Self> {
        self.0.iter().map(|transport| Self([transport.clone()].into()))
    }

    pub(crate) fn is_tls(&self) -> bool {
        matches!(self.first(), Transport::Tls(_))
    }

    pub(super) fn first(&self) -> &Transport {
        &self.0[0]
    }
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        text.split(',').map(Transport::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl Transport {
    fn parse(text: &str) -> Result<Self, EndpointError> {
        let text = text.trim();
        let transport = match text.strip_prefix("unix://").or(text.strip_prefix("unix:")) {
            Some(path) => (!path.is_empty()).then(|| Transport::Unix(path.into())),
            None if text.starts_with("https://") => tcp_uri(&text["https://".len()..]).map(Transport::Tls),
            None => tcp_uri(text.strip_prefix("http://").unwrap_or(text)).map(Transport::Tcp),
        };
        transport.ok_or_else(|| EndpointError(excerpt(text)))
    }
}

fn tcp_uri(text: &str) -> Option<Uri> {
    let authority: Authority = text.strip_suffix('/').unwrap_or(text).parse().ok()?;
    let host = Some(authority.host()).filter(|host| !host.is_empty())?;
    let port = match authority.as_str().strip_prefix(host)? {
        "" => DEFAULT_PORT,
        _ => authority.port_u16()?,
    };
    format!("http://{host}:{port}").parse().ok()
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Transport::Tcp(uri) => f.write_str(uri.to_string().trim_end_matches('/')),
            Transport::Tls(uri) => f.write_str(uri.to_string().replacen("http", "https", 1).trim_end_matches('/')),
            Transport::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

serde_as_text!(Endpoint);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_are_understood() {
        for (typed, meaning) in [
            ("127.0.0.1:9", "http://127.0.0.1:9"),
            ("http://[::1]/", "http://[::1]:7431"),
            ("unix:///run/a.sock", "unix:/run/a.sock"),
            ("unix:a.sock", "unix:a.sock"),
            ("https://a, b:9", "https://a:7431,http://b:9"),
        ] {
            assert_eq!(typed.parse::<Endpoint>().unwrap().to_string(), meaning);
        }
        for typed in ["", "unix:", "ftp://host", "host:99999", "host/path", ":7431", "/run/a.sock"] {
            assert!(typed.parse::<Endpoint>().is_err(), "{typed}");
        }
    }
}
