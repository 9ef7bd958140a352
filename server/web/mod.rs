//! The web page. It calls the service as its visitor, so it has no rules and no authorization of its own.
//!
//! - `views/` are the pages that show something, and `changes/` the forms.
//! - `visit` is who asks, `page` the frame around every view, and `rows` what several of them show.
//! - `templates/` escape all that they are given. `assets/` has the style, and the script for the map and live changes.

mod changes;
mod findings;
mod links;
mod live;
mod page;
mod rows;
mod sign_in;
mod views;
mod visit;

use axum::{
    Extension, Router,
    extract::DefaultBodyLimit,
    routing::{get, post},
};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use tonic::Code;

use self::page::Failure;
use crate::service::{Error, Service};

/// Room for 64 labels of the greatest length, each byte of them escaped.
const FORM_BYTES: usize = 256 << 10;

pub fn router(service: Service) -> Router {
    let asset = |kind: &'static str, text: &'static str| {
        get(async move || ([(CONTENT_TYPE, kind), (CACHE_CONTROL, "max-age=300")], text))
    };
    Router::new()
        .route("/", get(views::plan::home))
        .route("/spaces/{space}", get(views::plan::show))
        .route("/spaces/{space}/pools/{pool}", get(views::pool::show))
        .route("/spaces/{space}/pools/{pool}/allocations.csv", get(views::download::allocations))
        .route("/spaces/{space}/allocation", get(views::allocation::show))
        .route("/spaces/{space}/history", get(views::history::show))
        .route("/spaces/{space}/search", get(views::search::show))
        .route("/spaces/{space}/change/{kind}", get(changes::start).post(changes::submit))
        .route("/spaces/{space}/live", get(live::wait))
        .route("/sign-in", post(sign_in::with_token))
        .route("/sign-in/with/{issuer}", get(sign_in::leave))
        .route("/sign-in/callback", get(sign_in::come_back))
        .route("/sign-out", post(sign_in::sign_out))
        .route("/assets/style.css", asset("text/css; charset=utf-8", include_str!("assets/style.css")))
        .route("/assets/page.js", asset("text/javascript; charset=utf-8", include_str!("assets/page.js")))
        .route("/assets/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
        .fallback(async || Failure::from(Error::without_reason(Code::NotFound, "there is no such page")))
        .layer(DefaultBodyLimit::max(FORM_BYTES))
        .layer(Extension(findings::Cache::default()))
        .with_state(service)
}
