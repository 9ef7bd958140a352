//! Signing in and out. The token lives in a cookie that no script can read, so any replica can answer the next request.

use axum::{
    Form,
    extract::{Path, Query, State},
    response::{AppendHeaders, IntoResponse, Redirect, Response},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use cookie::{Cookie, SameSite, time::Duration};
use http::{
    header::{HOST, ORIGIN, SET_COOKIE},
    request::Parts,
    uri::PathAndQuery,
};
use serde::{Deserialize, Serialize};

use super::{
    page::SignIn,
    visit::{TOKEN_COOKIE, cookie},
};
use crate::{
    access::{Attempt, Peer, Provider},
    service::Service,
};

const ATTEMPT_COOKIE: &str = "cidrd_sign_in";
/// A browser drops a cookie of more than 4,096 bytes without a word.
const LONGEST_TOKEN: usize = 4000;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    token: String,
    next: String,
    code: String,
    state: String,
    error: String,
}

#[derive(Serialize, Deserialize)]
struct PendingSignIn {
    issuer: String,
    next: String,
    attempt: Attempt,
}

pub async fn with_token(State(service): State<Service>, head: Parts, Form(fields): Form<Fields>) -> Response {
    finish(&service, &head, fields.token.trim(), &fields.next).await
}

pub async fn sign_out(State(service): State<Service>, head: Parts) -> Response {
    ([(SET_COOKIE, set(&service, &head, TOKEN_COOKIE, "", Some(0)))], Redirect::to("/")).into_response()
}

/// Sends the browser to a provider.
pub async fn leave(
    State(service): State<Service>,
    Path(issuer): Path<String>,
    Query(Fields { next, .. }): Query<Fields>,
    head: Parts,
) -> Response {
    let host = head.uri.authority().map(|it| it.as_str()).or_else(|| head.headers.get(HOST)?.to_str().ok());
    let scheme = if is_secure(&service, &head) { "https" } else { "http" };
    let attempt = Attempt::new(format!("{scheme}://{}/sign-in/callback", host.unwrap_or_default()));
    let start = async {
        let url = provider(&service, &issuer)?.start(&attempt).await?;
        let away = serde_json::to_vec(&PendingSignIn { issuer: issuer.clone(), next: next.clone(), attempt })?;
        anyhow::Ok((url, URL_SAFE_NO_PAD.encode(away)))
    };
    match start.await {
        Ok((url, away)) => {
            ([(SET_COOKIE, set(&service, &head, ATTEMPT_COOKIE, &away, Some(600)))], Redirect::to(url.as_str()))
                .into_response()
        }
        Err(error) => refuse(&service, &next, format!("cannot sign in there: {error:#}")),
    }
}

pub async fn come_back(State(service): State<Service>, Query(fields): Query<Fields>, head: Parts) -> Response {
    let away = cookie(&head.headers, ATTEMPT_COOKIE).and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
    let away = away.and_then(|json| serde_json::from_slice::<PendingSignIn>(&json).ok());
    let Some(PendingSignIn { issuer, next, attempt }) = away.filter(|away| away.attempt.state == fields.state) else {
        return refuse(&service, "/", "this browser did not begin that sign-in, or it took too long; try again".into());
    };
    let token = async {
        anyhow::ensure!(fields.error.is_empty(), "it answered {}", cidrd::wire::excerpt(&fields.error));
        provider(&service, &issuer)?.finish(&attempt, &fields.code).await
    };
    let response = match token.await {
        Ok(token) => finish(&service, &head, &token, &next).await,
        Err(error) => refuse(&service, &next, format!("cannot sign in there: {error:#}")),
    };
    (AppendHeaders([(SET_COOKIE, set(&service, &head, ATTEMPT_COOKIE, "", Some(0)))]), response).into_response()
}

fn provider(service: &Service, issuer: &str) -> anyhow::Result<Provider> {
    let found = service.access().providers().into_iter().find(|(name, _)| name == issuer);
    found
        .map(|(_, provider)| provider)
        .ok_or_else(|| anyhow::anyhow!("the access file has no such issuer with sign_in"))
}

async fn finish(service: &Service, head: &Parts, token: &str, next: &str) -> Response {
    if token.len() > LONGEST_TOKEN || !token.bytes().all(|byte| byte.is_ascii_graphic() && !b"\";,\\".contains(&byte)) {
        let rule = format!(
            "a browser can keep only a token of up to {LONGEST_TOKEN} ASCII characters, with no space or any of \";,\\"
        );
        return refuse(service, next, rule);
    }
    if let Err(why) = service.access().authenticate(&Peer::default(), Some(format!("Bearer {token}").as_bytes())).await
    {
        return refuse(service, next, why.to_string());
    }
    // Anything else could lead to another site.
    let is_own = next.starts_with("/spaces/") && next.is_ascii() && next.parse::<PathAndQuery>().is_ok();
    ([(SET_COOKIE, set(service, head, TOKEN_COOKIE, token, None))], Redirect::to(if is_own { next } else { "/" }))
        .into_response()
}

fn refuse(service: &Service, next: &str, why: String) -> Response {
    SignIn::new(service.access(), next, Some(why), false).into_response()
}

/// Whether the browser speaks TLS, to this server or to a proxy.
fn is_secure(service: &Service, head: &Parts) -> bool {
    let says_so = |name: &str| head.headers.get(name).is_some_and(|value| value.as_bytes().starts_with(b"https"));
    service.access().tls().is_some() || says_so(ORIGIN.as_str()) || says_so("x-forwarded-proto")
}

/// With no `seconds`, it lasts until the browser is closed.
fn set(service: &Service, head: &Parts, name: &str, value: &str, seconds: Option<i64>) -> String {
    // With Strict, a link from a chat or the way back from a provider would arrive signed out.
    let cookie = Cookie::build((name, value)).path("/").http_only(true).same_site(SameSite::Lax);
    let mut cookie = cookie.secure(is_secure(service, head)).build();
    cookie.set_max_age(seconds.map(Duration::seconds));
    cookie.to_string()
}
