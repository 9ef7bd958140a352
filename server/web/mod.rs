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
    body::HttpBody,
    extract::Request,
    middleware::{Next, from_fn},
    routing::{get, post},
};
use http::{
    Method,
    header::{CACHE_CONTROL, CONTENT_TYPE, ORIGIN},
};
use tonic::Code;

use self::page::{Failure, View};
use crate::{
    net::SMALL_BODY_BYTES,
    service::{Error, Service},
};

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
        .layer(from_fn(check_form))
        .layer(Extension(findings::Cache::default()))
        .with_state(service)
}

async fn check_form(request: Request, next: Next) -> View {
    if request.method() == Method::POST {
        // A browser names the origin of every form that it sends, and the router has refused any other than our own.
        if !request.headers().contains_key(ORIGIN) {
            let why = "the form names no origin; scripts should use the JSON API";
            return Err(Error::without_reason(Code::PermissionDenied, why).into());
        }
        // Only such a body has been read in time, and charged to its connection.
        if request.body().size_hint().exact().is_none_or(|length| length > SMALL_BODY_BYTES) {
            let why = format!("a form must have a Content-Length of at most {SMALL_BODY_BYTES}");
            return Err(Error::malformed(why).into());
        }
    }
    Ok(next.run(request).await)
}
