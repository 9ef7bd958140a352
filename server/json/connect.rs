//! One call of the Connect protocol.

use std::{convert::Infallible, future::ready, sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::{Path, Request, State},
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use futures::{StreamExt, TryStreamExt, stream};
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE},
};
use prost::Message;
use prost_reflect::MethodDescriptor;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use tonic::Code;

use super::codec::Codec;
use crate::{
    net::{Account, ConnectionInfo, frames},
    service::{API, Error, Messages, Reply, Service, most_bytes},
};

/// The flag of a stream's last frame, which is JSON whatever the codec.
const END_OF_STREAM: u8 = 2;

pub async fn answer(State(service): State<Service>, Path(name): Path<String>, request: Request) -> Response {
    let api = API.get_service_by_name(cidrd::proto::SERVICE);
    let Some(method) = api.and_then(|api| api.methods().find(|method| method.name() == name)) else {
        return (StatusCode::NOT_FOUND, error_response(&Error::unknown_method())).into_response();
    };
    let is_stream = method.is_client_streaming() || method.is_server_streaming();
    // No form can send these types, and no script can send them to another origin without asking.
    let given = request.headers().get(CONTENT_TYPE).and_then(|it| it.to_str().ok()?.split(';').next());
    let is_given =
        |codec: &Codec| given.is_some_and(|it| it.trim().eq_ignore_ascii_case(codec.content_type(is_stream)));
    let Some(codec) = [Codec::Json, Codec::Proto].into_iter().find(is_given) else {
        let [json, proto] = [Codec::Json, Codec::Proto].map(|codec| codec.content_type(is_stream));
        let error = Error::malformed(format!("{name} takes the Content-Type {json} or {proto}"));
        let accepted = [("accept-post", format!("{json}, {proto}"))];
        return (StatusCode::UNSUPPORTED_MEDIA_TYPE, accepted, error_response(&error)).into_response();
    };
    let content_type = [(CONTENT_TYPE, codec.content_type(is_stream))];
    let mut replies = match call(&service, &method, codec, is_stream, request).await {
        Ok(replies) => replies,
        Err(error) => stream::iter([Err(error)]).boxed(),
    };
    if is_stream {
        return (content_type, framed(replies)).into_response();
    }
    match replies.try_next().await {
        Ok(reply) => (content_type, reply.unwrap_or_default()).into_response(),
        Err(error) => error_response(&error),
    }
}

async fn call(
    service: &Service,
    method: &MethodDescriptor,
    codec: Codec,
    is_stream: bool,
    request: Request,
) -> Result<Messages, Error> {
    let (head, body) = request.into_parts();
    let ConnectionInfo { peer, account } = head.extensions.get().ok_or_else(Error::incomplete)?;
    let header = |name: &str| head.headers.get(name).map(|value| value.to_str().unwrap_or("?"));
    if ["content-encoding", "connect-content-encoding"].into_iter().filter_map(header).any(|it| it != "identity") {
        return Err(Error::without_reason(
            Code::Unimplemented,
            "this server takes no compressed requests, only identity",
        ));
    }
    if header("connect-protocol-version").is_some_and(|version| version != "1") {
        return Err(Error::malformed("Connect-Protocol-Version must be 1"));
    }
    let patience = header("connect-timeout-ms").map(|text| text.parse::<u64>().ok().filter(|_| text.len() <= 10));
    let patience = patience.map(|it| it.ok_or_else(|| Error::malformed("Connect-Timeout-Ms must have 1 to 10 digits")));
    let deadline = patience.transpose()?.map(|millis| Instant::now() + Duration::from_millis(millis));

    let (most, input, output) = (most_bytes(method.name()), method.input(), method.output());
    let requests =
        if is_stream { frames::read(tonic::body::Body::new(body), account, most) } else { whole(body, account, most) };
    let requests = requests.and_then(move |message| codec.decode(input.clone(), message)).boxed();
    // Nothing else is passed on, since only a replica may speak for another caller.
    let credential = HeaderMap::from_iter(head.headers.get(AUTHORIZATION).map(|it| (AUTHORIZATION, it.clone())));
    let replies = match by(deadline, service.call(method.name(), peer, &credential, requests)).await? {
        Reply::One(message) => stream::iter([Ok(message)]).boxed(),
        Reply::Stream(messages) => {
            let buffer = account.hold(service.stream_buffer_bytes());
            let next = move |mut messages: Messages| async move {
                Ok(by(deadline, messages.try_next()).await?.map(|message| (message, messages)))
            };
            stream::try_unfold(messages, next).inspect(move |_| _ = &buffer).boxed()
        }
    };
    Ok(replies.and_then(move |message| codec.encode(output.clone(), message)).boxed())
}

async fn by<T>(deadline: Option<Instant>, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let Some(deadline) = deadline else { return work.await };
    let late = || Error::without_reason(Code::DeadlineExceeded, "the time is up; a change may still have been made");
    // A timeout never ends work that is ready, as a stream's next message is for a slow reader.
    if Instant::now() >= deadline { Err(late()) } else { timeout_at(deadline, work).await.map_err(|_| late())? }
}

/// The body as one message, which is charged to the connection as it arrives.
fn whole(body: Body, account: &Arc<Account>, most_bytes: usize) -> Messages {
    let account = account.clone();
    let read = async move {
        let (mut pieces, mut message, mut _hold) = (body.into_data_stream(), Vec::new(), None);
        while let Some(piece) = pieces.try_next().await.map_err(|_| Error::incomplete())? {
            if message.len() + piece.len() > most_bytes {
                return Err(Error::too_large(most_bytes, "bytes"));
            }
            message.extend_from_slice(&piece);
            _hold = None;
            _hold = Some(account.hold(message.capacity()));
        }
        Ok(message.into())
    };
    stream::once(read).boxed()
}

fn framed(replies: Messages) -> Body {
    let frames = replies.map(Some).chain(stream::iter([None])).scan(false, |has_ended, reply| {
        let frame = (!*has_ended).then(|| match &reply {
            Some(Ok(message)) => frames::frame(0, message),
            Some(Err(error)) => frames::frame(END_OF_STREAM, json!({"error": describe(error)}).to_string().as_bytes()),
            None => frames::frame(END_OF_STREAM, b"{}"),
        });
        *has_ended |= !matches!(reply, Some(Ok(_)));
        ready(frame.map(Ok::<_, Infallible>))
    });
    Body::from_stream(frames)
}

pub fn error_response(error: &Error) -> Response {
    let (_, status) = error.for_http();
    let mut response = (status, [(CONTENT_TYPE, "application/json")], describe(error).to_string()).into_response();
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// A detail's `value` is for Connect's clients, and its `debug` says the same in JSON.
fn describe(error: &Error) -> Value {
    let detail = |reason: &String| {
        let (reason, domain) = (reason.clone(), Error::DOMAIN.to_owned());
        let metadata = Value::from_iter(error.metadata.iter().cloned());
        let debug = json!({"reason": reason, "domain": domain, "metadata": metadata});
        let info = tonic_types::pb::ErrorInfo { reason, domain, metadata: error.metadata.iter().cloned().collect() };
        json!({"type": "google.rpc.ErrorInfo", "value": STANDARD_NO_PAD.encode(info.encode_to_vec()), "debug": debug})
    };
    json!({"code": error.for_http().0, "message": error.message, "details": Vec::from_iter(error.reason.iter().map(detail))})
}
