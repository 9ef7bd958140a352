//! Every operation once, whatever transport carries it: authenticate, authorize, then run or forward to the leader.
//!
//! Requests and replies cross this boundary as encoded protobuf messages. A transport only frames them.

mod backup;
mod change;
mod context;
mod error;
mod forecast;
mod forward;
mod free;
mod get;
mod history;
mod host_reports;
mod hosts;
mod lists;
mod load;
mod lookup;
mod message;
mod operations;
mod paging;
mod past_holders;
mod pool_requests;
mod query;
mod search;
mod transact;
mod tree;
mod trends;
mod versions;
mod watch;

use std::{future::pending, sync::Arc, time::Instant};

use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream};
use http::HeaderMap;
use prost::bytes::Bytes;
use tokio::time::timeout;
use tonic::Code;

use self::{
    context::{Context, Shared},
    host_reports::HostReports,
    load::{Load, TIMEOUT},
    operations::{Handler, OPERATIONS, Operation},
};
pub use self::{
    error::Error,
    message::{API, Messages, Reply, most_bytes},
};
use crate::{
    access::{Access, Identity, Peer},
    engine::Unavailable,
    metrics::METRICS,
    replica::{ReplicaRole, RoleChanges},
};

#[derive(Clone)]
pub struct Service {
    roles: RoleChanges,
    load: Arc<Load>,
    shared: Arc<Shared>,
}

impl Service {
    pub fn new(access: Access, roles: RoleChanges) -> Self {
        let shared =
            Shared { access, trends: Arc::default(), lookups: Arc::default(), hosts: HostReports::default() }.into();
        Self { roles, load: Arc::default(), shared }
    }

    /// Answers one call. `method` is an RPC's name, such as `Allocate`.
    pub async fn call(
        &self,
        method: &str,
        peer: &Peer,
        headers: &HeaderMap,
        requests: Messages,
    ) -> Result<Reply, Error> {
        let started = Instant::now();
        let outcome = self.authorize_and_run(method, peer, headers, requests).await;
        let code = outcome.as_ref().map_or_else(|error| error.code, |_| Code::Ok);
        // The replica that took a call counts it.
        if !forward::is_forwarded(headers) {
            METRICS.observe_call(method, code, started.elapsed());
        }
        tracing::debug!(method, ?code, "call");
        outcome
    }

    async fn authorize_and_run(
        &self,
        method: &str,
        peer: &Peer,
        headers: &HeaderMap,
        requests: Messages,
    ) -> Result<Reply, Error> {
        let caller = if forward::is_forwarded(headers) {
            let scope = forward::vouched_scope(&self.roles.borrow(), headers).ok_or(Unavailable::NotServing)?;
            self.shared.access.vouched_for(scope)
        } else {
            self.shared.access.authenticate(peer, headers.get("authorization").map(AsRef::as_ref)).await?
        };
        let operation = OPERATIONS.iter().find(|it| it.name == method).ok_or_else(Error::unknown_method)?;
        caller.scope.check_role(operation.role)?;
        if let Handler::Upload(_) = operation.handler {
            // It may last for as long as it keeps sending.
            return self.run_or_forward(operation, caller, self.load.admit_upload()?, requests).await;
        }
        // A call counts as in flight only once all of it is here, so a slow sender starves nobody.
        let request = timeout(TIMEOUT, only_message(requests)).await.map_err(|_| Error::incomplete())??;
        let admission = self.load.admit_call(request.len())?;
        let requests = stream::iter([Ok(request)]).boxed();
        timeout(TIMEOUT, self.run_or_forward(operation, caller, admission, requests))
            .await
            .map_err(|_| Unavailable::OutcomeUnknown)?
    }

    async fn run_or_forward(
        &self,
        operation: &Operation,
        caller: Identity,
        admission: load::Permit,
        requests: Messages,
    ) -> Result<Reply, Error> {
        let mut roles = self.roles.clone();
        let role = roles.borrow_and_update().clone();
        let is_forwarded = matches!(role, ReplicaRole::Follower(_));
        let is_stream = matches!(operation.handler, Handler::Subscription(_) | Handler::Download(_));
        let forwarded_stream = (is_forwarded && is_stream).then(|| self.load.admit_forwarded_stream()).transpose()?;
        let reply = match role {
            ReplicaRole::Unavailable(why) => return Err(Error::not_serving(&why)),
            ReplicaRole::Leader(engine, _) => {
                let context =
                    Context::new(engine, caller.scope.clone(), self.load.clone(), self.shared.clone(), admission);
                operation.run(context, requests).await?
            }
            // No call waits on a leader that was replaced.
            ReplicaRole::Follower(leader) => tokio::select! {
                reply = forward::call(&leader, operation, &caller.scope, requests) => reply?,
                _ = roles.changed() => return Err(Unavailable::OutcomeUnknown.into()),
            },
        };
        let Reply::Stream(messages) = reply else { return Ok(reply) };
        // The caller resumes a watch that is cut off: under its new scope, on the new leader, or not at all.
        let is_watch = matches!(operation.handler, Handler::Subscription(_));
        let is_outdated = async move {
            let _permit = forwarded_stream;
            tokio::select! {
                _ = roles.changed(), if is_watch || is_forwarded => {}
                () = caller.outdated(), if is_watch => {}
                else => pending().await,
            }
        };
        Ok(Reply::Stream(cut_off(messages, is_outdated.boxed())))
    }

    pub fn access(&self) -> &Access {
        &self.shared.access
    }

    /// What the server holds for each open stream, beyond the stream's own messages.
    pub fn stream_buffer_bytes(&self) -> usize {
        if let ReplicaRole::Follower(_) = *self.roles.borrow() { crate::replica::STREAM_WINDOW as usize } else { 0 }
    }
}

async fn only_message(mut requests: Messages) -> Result<Bytes, Error> {
    match (requests.try_next().await?, requests.try_next().await?) {
        (Some(request), None) => Ok(request),
        _ => Err(Error::malformed("this call takes exactly one message")),
    }
}

/// Ends a stream with an error that says to retry, once `is_outdated` resolves.
fn cut_off(messages: Messages, is_outdated: BoxFuture<'static, ()>) -> Messages {
    let next = |(mut messages, mut is_outdated): (Messages, BoxFuture<'static, ()>)| async move {
        let message = tokio::select! {
            biased;
            () = &mut is_outdated => return Err(Error::from(Unavailable::NotServing)),
            message = messages.try_next() => message?,
        };
        Ok(message.map(|message| (message, (messages, is_outdated))))
    };
    stream::try_unfold((messages, is_outdated), next).boxed()
}
