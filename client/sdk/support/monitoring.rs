//! The HTTP side of a daemon: `/metrics`, `/livez` and `/readyz`.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::Context;
use http::{Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::TcpListener;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// For a whole connection, so that an idle one is soon gone.
const PATIENCE: Duration = Duration::from_secs(10);

const REQUEST_BYTES: usize = 16 << 10;

pub trait Monitored: Clone + Send + Sync + 'static {
    fn is_ready(&self) -> bool;
    /// The metrics, brought up to date.
    fn metrics(&self) -> impl Future<Output = &'static Registry> + Send;
}

/// Serves in the background, if there is an address.
pub async fn start(address: Option<SocketAddr>, daemon: impl Monitored) -> anyhow::Result<()> {
    let Some(address) = address else { return Ok(()) };
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} for metrics"))?;
    tracing::info!(address = %listener.local_addr()?, "listening for metrics and probes");
    tokio::spawn(async move {
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            };
            let daemon = daemon.clone();
            let service =
                service_fn(move |request: Request<_>| answer(daemon.clone(), request.uri().path().to_owned()));
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(REQUEST_BYTES)
                .serve_connection(TokioIo::new(socket), service);
            tokio::spawn(tokio::time::timeout(PATIENCE, connection));
        }
    });
    Ok(())
}

async fn answer(daemon: impl Monitored, path: String) -> Result<Response<String>, Infallible> {
    let mut response = Response::new(String::new());
    let status = match &*path {
        "/metrics" => {
            // A daemon clears its gauges and sets them anew, so a scrape that overlapped another would lose series.
            static SCRAPE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
            let _one_at_a_time = SCRAPE.lock().await;
            response.headers_mut().insert(CONTENT_TYPE, http::HeaderValue::from_static(OPEN_METRICS));
            encode(response.body_mut(), daemon.metrics().await)
                .map_or(StatusCode::INTERNAL_SERVER_ERROR, |()| StatusCode::OK)
        }
        "/readyz" if !daemon.is_ready() => StatusCode::SERVICE_UNAVAILABLE,
        "/readyz" | "/livez" => StatusCode::OK,
        _ => StatusCode::NOT_FOUND,
    };
    *response.status_mut() = status;
    Ok(response)
}

/// Registers a metric and returns it.
pub fn register<M: prometheus_client::registry::Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}
