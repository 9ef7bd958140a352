//! The API over plain HTTP: the Connect protocol, with JSON or binary protobuf, and its OpenAPI description.
//!
//! All of it comes from the descriptors, so a new RPC needs no code here. It has no rules and no authorization.

mod codec;
mod connect;
mod openapi;

use std::sync::LazyLock;

use axum::{
    Router,
    routing::{get, post},
};
use http::header::CONTENT_TYPE;

pub use self::connect::error_response;
use crate::service::Service;

pub fn router(service: Service) -> Router {
    static DESCRIPTION: LazyLock<String> = LazyLock::new(|| format!("{:#}\n", openapi::describe()));
    Router::new()
        .route(&format!("/{}/{{method}}", cidrd::proto::SERVICE), post(connect::answer))
        .route("/openapi.json", get(async || ([(CONTENT_TYPE, "application/json")], DESCRIPTION.as_str())))
        .with_state(service)
}
