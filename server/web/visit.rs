//! Who asks for a page, and their calls to the service.

use std::sync::Arc;

use axum::{
    extract::FromRequestParts,
    response::{IntoResponse, Response},
};
use cidrd::proto;
use cookie::Cookie;
use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use http::{
    HeaderMap, HeaderValue, Method,
    header::{AUTHORIZATION, COOKIE},
    request::Parts,
};
use prost::{Message, Name};

use super::{
    links::Links,
    page::{Failure, Frame, Link, SignIn},
};
use crate::{
    access::{Peer, Role, Scope, Unauthenticated},
    net::ConnectionInfo,
    service::{Error, Reply, Service},
};

pub const TOKEN_COOKIE: &str = "cidrd_token";
const SPACES_SHOWN: usize = 100;

#[derive(Clone)]
pub struct Visit {
    service: Service,
    peer: Arc<Peer>,
    credential: HeaderMap,
    /// Only to choose which buttons and forms to show. The service checks every call.
    pub scope: Arc<Scope>,
    has_cookie: bool,
}

pub fn cookie(headers: &HeaderMap, name: &str) -> Option<String> {
    let all = headers.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok()).flat_map(Cookie::split_parse);
    all.flatten().find(|cookie| cookie.name() == name).map(|cookie| cookie.value().to_owned())
}

impl FromRequestParts<Service> for Visit {
    type Rejection = Response;

    async fn from_request_parts(head: &mut Parts, service: &Service) -> Result<Self, Response> {
        let connection = head.extensions.get::<ConnectionInfo>();
        let peer = connection.ok_or_else(|| Failure::from(Error::incomplete()).into_response())?.peer.clone();
        let access = service.access();
        let token =
            cookie(&head.headers, TOKEN_COOKIE).and_then(|it| HeaderValue::try_from(format!("Bearer {it}")).ok());
        let token = token.filter(|_| access.has_callers());
        let (has_cookie, given) = (token.is_some(), head.headers.get(AUTHORIZATION).cloned().or(token));
        let identity = access.authenticate(&peer, given.as_ref().map(HeaderValue::as_bytes)).await.map_err(|why| {
            let problem = (!matches!(why, Unauthenticated::Anonymous)).then(|| why.to_string());
            let next = head.uri.path_and_query().filter(|_| head.method == Method::GET).map_or("/", |it| it.as_str());
            SignIn::new(access, next, problem, has_cookie).into_response()
        })?;
        let credential = given.map(|it| (AUTHORIZATION, it)).into_iter().collect();
        Ok(Self { service: service.clone(), peer, credential, scope: identity.scope, has_cookie })
    }
}

impl Visit {
    pub fn may(&self, role: Role) -> bool {
        self.scope.check_role(role).is_ok()
    }

    pub async fn frame(&self, title: impl ToString, space: &str) -> Result<Frame, Error> {
        let mut frame = Frame::new(title, space);
        let proto::ListSpacesResponse { spaces } = self.call(proto::ListSpacesRequest {}).await?;
        frame.spaces = spaces.iter().take(SPACES_SHOWN).map(|name| Link::new(name, Links::new(name).plan())).collect();
        if self.service.access().has_callers() {
            frame.caller.clone_from(&self.scope.name);
        }
        Ok(Frame { has_cookie: self.has_cookie, ..frame })
    }

    /// The RPC is the one that takes this request.
    pub async fn call<Reply: Message + Default + 'static>(&self, request: impl Name) -> Result<Reply, Error> {
        self.stream(request).await?.try_next().await?.ok_or_else(Error::incomplete)
    }

    pub async fn stream<Request: Name, M: Message + Default + 'static>(
        &self,
        request: Request,
    ) -> Result<BoxStream<'static, Result<M, Error>>, Error> {
        let (method, requests) =
            (Request::NAME.trim_end_matches("Request"), stream::iter([Ok(request.encode_to_vec().into())]));
        let replies = match self.service.call(method, &self.peer, &self.credential, requests.boxed()).await? {
            Reply::One(message) => stream::iter([Ok(message)]).boxed(),
            Reply::Stream(messages) => messages,
        };
        Ok(replies.map(|reply| M::decode(reply?).map_err(Error::malformed)).boxed())
    }
}

/// The handwritten types for a reply's messages.
pub fn decoded<M: cidrd::wire::Decode>(
    messages: impl IntoIterator<Item = M>,
    epoch: &str,
) -> Result<Vec<M::Value>, Error> {
    Ok(messages.into_iter().map(|message| message.decode(epoch)).collect::<Result<_, _>>()?)
}
