//! The frame around every view, and the pages that stand in for one.

use askama::Template;
use axum::response::{Html, IntoResponse, Response};
use cidrd::{DEFAULT_SPACE, wire::FieldError};
use http::{StatusCode, header::WWW_AUTHENTICATE};

use super::links::{Links, with_query};
use crate::{access::Access, service::Error};

pub struct Frame {
    pub title: String,
    pub links: Links,
    pub spaces: Vec<Link>,
    /// What is in the search box.
    pub query: String,
    /// Empty if the server has no access file.
    pub caller: String,
    pub has_cookie: bool,
    /// Where the script asks for changes. Empty for a view that does not follow them.
    pub live: String,
    pub has_search: bool,
}

#[derive(Clone, Default)]
pub struct Link {
    pub text: String,
    /// Empty for plain text.
    pub href: String,
}

impl Link {
    pub fn new(text: impl ToString, href: String) -> Self {
        Self { text: text.to_string(), href }
    }
}

impl Frame {
    pub fn new(title: impl ToString, space: &str) -> Self {
        let (spaces, query, caller, has_cookie, live) = Default::default();
        Self {
            title: title.to_string(),
            links: Links::new(space),
            spaces,
            query,
            caller,
            has_cookie,
            live,
            has_search: true,
        }
    }
}

pub fn render(status: StatusCode, page: &impl Template) -> Response {
    match page.render() {
        Ok(html) => (status, Html(html)).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

pub type View = Result<Response, Failure>;

pub struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<FieldError> for Failure {
    fn from(error: FieldError) -> Self {
        Self(error.into())
    }
}

#[derive(Template)]
#[template(path = "failure.html")]
struct FailurePage {
    frame: Frame,
    message: String,
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let (_, status) = self.0.for_http();
        let title = match status {
            StatusCode::NOT_FOUND => "Not found",
            StatusCode::FORBIDDEN => "Not allowed",
            StatusCode::SERVICE_UNAVAILABLE => "The server cannot answer just now",
            _ => "That did not work",
        };
        let frame = Frame { has_search: false, ..Frame::new(title, DEFAULT_SPACE) };
        render(status, &FailurePage { frame, message: self.0.message })
    }
}

#[derive(Template)]
#[template(path = "sign_in.html")]
pub struct SignIn {
    frame: Frame,
    next: String,
    providers: Vec<Link>,
    problem: Option<String>,
}

impl SignIn {
    pub fn new(access: &Access, next: &str, problem: Option<String>, has_cookie: bool) -> Self {
        let link =
            |(name, _): (String, _)| Link::new(&name, with_query(&format!("/sign-in/with/{name}"), &[("next", next)]));
        let frame = Frame { has_cookie, has_search: false, ..Frame::new("Sign in", DEFAULT_SPACE) };
        Self { frame, next: next.into(), providers: access.providers().into_iter().map(link).collect(), problem }
    }
}

impl IntoResponse for SignIn {
    fn into_response(self) -> Response {
        ([(WWW_AUTHENTICATE, "Bearer")], render(StatusCode::UNAUTHORIZED, &self)).into_response()
    }
}
