//! All that is served beside gRPC, and the guard in front of it.
//!
//! With no access file, whoever reaches the port is an admin, and a browser sends its cookies and its certificate by
//! itself. So a page of another site must be able neither to read nor to change anything.

use std::{net::IpAddr, sync::Arc};

use axum::{
    Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::Response,
};
use http::{
    HeaderValue, Method,
    header::{CACHE_CONTROL, HOST, ORIGIN},
    uri::Authority,
};
use tonic::Code;

use crate::{
    access::Access,
    json,
    service::{Error, Service},
    web,
};

const HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("x-frame-options", "DENY"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
];

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Web page and JSON")]
pub struct HttpFlags {
    /// Serve only gRPC: no web page, and no JSON
    #[arg(long, env = "CIDRD_NO_HTTP", value_parser = clap::builder::BoolishValueParser::new())]
    no_http: bool,
    /// A host name to answer to, such as a proxy's. Addresses, localhost and the certificate's names always count. Repeatable
    #[arg(long, env = "CIDRD_HTTP_HOST", value_name = "NAME", value_delimiter = ',', value_parser = host_name)]
    http_host: Vec<Authority>,
}

fn host_name(text: &str) -> anyhow::Result<Authority> {
    let name = text.trim().parse().ok().filter(|name: &Authority| !name.as_str().contains(['*', '@']));
    name.ok_or_else(|| anyhow::anyhow!("write a name alone, such as ipam.example.com, or with the proxy's port"))
}

struct Guard {
    names: Vec<Authority>,
    access: Access,
}

pub fn build(flags: &HttpFlags, service: &Service) -> Option<Router> {
    if flags.no_http && !flags.http_host.is_empty() {
        tracing::warn!("--http-host has no effect with --no-http");
    }
    let guard = Arc::new(Guard { names: flags.http_host.clone(), access: service.access().clone() });
    let routes = || json::router(service.clone()).merge(web::router(service.clone()));
    (!flags.no_http).then(|| routes().layer(from_fn_with_state(guard, protect)))
}

async fn protect(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = match guard.check(&request) {
        Ok(()) => next.run(request).await,
        Err(why) => json::error_response(&Error::without_reason(Code::PermissionDenied, why)),
    };
    let headers = response.headers_mut();
    for (name, value) in HEADERS {
        headers.insert(name, HeaderValue::from_static(value));
    }
    headers.entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    response
}

impl Guard {
    fn check(&self, request: &Request) -> Result<(), String> {
        let header = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or("?"));
        let host = request.uri().authority().cloned().or_else(|| header(HOST.as_str())?.parse().ok());
        let host = host.ok_or("the request names no host")?;
        // Another site can point its own name at this server, but neither an address nor a name that it does not own.
        let name = host.host();
        let is_own = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name.eq_ignore_ascii_case("localhost")
            || self.names.iter().any(|it| it.host().eq_ignore_ascii_case(name))
            || self.access.tls().is_some_and(|tls| tls.is_for(name));
        if !is_own {
            return Err(format!(
                "this server does not answer to {name:?}; if that is its name, start it with --http-host"
            ));
        }
        // A proxy may have put the server's own address in `Host`.
        let is_own_origin = |origin: &str| {
            let origin = origin.split_once("://").and_then(|(_, authority)| authority.parse::<Authority>().ok());
            origin.is_some_and(|origin| origin == host || self.names.contains(&origin))
        };
        // A link from elsewhere may open a view, which the linking page cannot read.
        let is_link = request.method() == Method::GET && header("sec-fetch-dest") == Some("document");
        let is_foreign = header("sec-fetch-site").is_some_and(|site| !["same-origin", "none"].contains(&site));
        if !is_link && (is_foreign || header(ORIGIN.as_str()).is_some_and(|origin| !is_own_origin(origin))) {
            return Err("this server takes no requests from pages of other origins".into());
        }
        Ok(())
    }
}
