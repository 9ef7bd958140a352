//! Calls to an etcd cluster. They go to one member until it fails, and then to the next.

use std::{
    error::Error,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use cidrd::{Credentials, CredentialsError, Endpoint};
use http::uri::PathAndQuery;
use prost::Message;
use tokio::{sync::Mutex, time::timeout};
use tonic::{
    Code, Request, Status,
    client::Grpc,
    metadata::{AsciiMetadataValue, MetadataValue},
    transport::Channel,
};
use tonic_prost::ProstCodec;

use super::messages::{
    AuthenticateRequest, AuthenticateResponse, KeyValue, LeaseGrantRequest, LeaseGrantResponse, LeaseKeepAliveRequest,
    LeaseKeepAliveResponse, LeaseRevokeRequest, LeaseRevokeResponse, RangeRequest, RangeResponse, TxnRequest,
    TxnResponse, WatchCreateRequest, WatchRequest, WatchResponse,
};
use crate::store::Key;

const TXN: &str = "/etcdserverpb.KV/Txn";

#[derive(Debug, Clone, thiserror::Error)]
pub enum EtcdError {
    #[error("this replica no longer leads")]
    Deposed,
    #[error(
        "etcd is over its space quota. Run `etcdctl compact`, `defrag` and `alarm disarm`, and give etcd \
         --auto-compaction-retention; every acknowledged grant is kept"
    )]
    Full,
    #[error("etcd at {member} failed: {cause}")]
    Failed { member: Endpoint, code: Code, cause: String },
}

pub struct Login {
    pub user: String,
    pub password_file: PathBuf,
}

impl Login {
    pub fn password(&self) -> Result<String, CredentialsError> {
        cidrd::pem::read_text("password", &self.password_file)
    }
}

#[derive(Clone)]
pub struct Etcd {
    members: Arc<[Member]>,
    current: Arc<AtomicUsize>,
    login: Option<Arc<Login>>,
    lease: Duration,
}

struct Member {
    address: Endpoint,
    channel: Channel,
    token: Mutex<Option<AsciiMetadataValue>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Repeat {
    Freely,
    IfNeverSent,
}

impl Etcd {
    /// Timeouts are derived from `lease`, since a leader that waits longer than its lease has lost it anyway.
    pub fn new(endpoints: &Endpoint, credentials: Credentials, login: Option<Login>, lease: Duration) -> Self {
        let credentials = Arc::new(credentials);
        let member = |address: Endpoint| Member {
            channel: address.channel(credentials.clone()),
            address,
            token: Mutex::default(),
        };
        Self {
            members: endpoints.each().map(member).collect(),
            current: Arc::default(),
            login: login.map(Arc::new),
            lease,
        }
    }

    /// A linearizable read of one key, with the revision that it shows.
    pub async fn get(&self, key: Key) -> Result<(Option<KeyValue>, i64), EtcdError> {
        let read = RangeRequest { key, ..RangeRequest::default() };
        let mut page: RangeResponse = self.call("/etcdserverpb.KV/Range", read, Repeat::Freely, self.lease / 3).await?;
        Ok((page.kvs.pop(), page.header.unwrap_or_default().revision))
    }

    /// It must read something: etcd answers an empty transaction from one member's own copy.
    pub async fn read(&self, txn: TxnRequest) -> Result<TxnResponse, EtcdError> {
        self.call(TXN, txn, Repeat::Freely, self.lease).await
    }

    /// After an error it may have been applied, or may yet be.
    pub async fn write(&self, txn: TxnRequest) -> Result<TxnResponse, EtcdError> {
        self.call(TXN, txn, Repeat::IfNeverSent, self.lease).await
    }

    pub async fn grant_lease(&self, duration: Duration) -> Result<i64, EtcdError> {
        let request = LeaseGrantRequest { ttl: duration.as_secs().try_into().unwrap_or(i64::MAX) };
        Ok(self.lease_call::<_, LeaseGrantResponse>("/etcdserverpb.Lease/LeaseGrant", request).await?.id)
    }

    /// Whether it was still there.
    pub async fn renew_lease(&self, id: i64) -> Result<bool, EtcdError> {
        let renewed: LeaseKeepAliveResponse =
            self.lease_call("/etcdserverpb.Lease/LeaseKeepAlive", LeaseKeepAliveRequest { id }).await?;
        Ok(renewed.ttl > 0)
    }

    pub async fn revoke_lease(&self, id: i64) -> Result<(), EtcdError> {
        match self.lease_call("/etcdserverpb.Lease/LeaseRevoke", LeaseRevokeRequest { id }).await {
            Err(EtcdError::Failed { code: Code::NotFound, .. }) => Ok(()),
            outcome => outcome.map(|LeaseRevokeResponse {}| ()),
        }
    }

    /// Waits for a change to a key, at or after a revision.
    pub async fn watch(&self, key: Key, revision: i64) -> Result<(), Status> {
        let member = &self.members[self.current.load(Ordering::Relaxed)];
        let create_request = Some(WatchCreateRequest { key, start_revision: revision });
        let request = self.request(member, WatchRequest { create_request }).await?;
        let (path, codec) = (PathAndQuery::from_static("/etcdserverpb.Watch/Watch"), ProstCodec::default());
        let mut responses =
            member.ready().await?.server_streaming::<_, WatchResponse, _>(request, path, codec).await?.into_inner();
        while responses.message().await?.ok_or_else(|| Status::unavailable("the watch ended"))?.events.is_empty() {}
        Ok(())
    }

    async fn lease_call<M: Message + Clone + 'static, R: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: M,
    ) -> Result<R, EtcdError> {
        self.call(path, request, Repeat::Freely, self.lease / 3).await
    }

    async fn call<M: Message + Clone + 'static, R: Message + Default + 'static>(
        &self,
        path: &'static str,
        message: M,
        repeat: Repeat,
        patience: Duration,
    ) -> Result<R, EtcdError> {
        let mut tries_left = self.members.len() + usize::from(self.login.is_some());
        loop {
            let at = self.current.load(Ordering::Relaxed);
            let member = &self.members[at];
            let attempt = async { member.unary(path, self.request(member, message.clone()).await?).await };
            let status = match timeout(patience, attempt).await {
                Ok(Ok(reply)) => return Ok(reply),
                Ok(Err(status)) => status,
                Err(_) => Status::deadline_exceeded("it did not answer in time"),
            };
            let causes = || std::iter::successors(status.source(), |&cause| cause.source());
            let cause = causes().last().map_or_else(|| status.message().to_owned(), ToString::to_string);
            if cause.contains("database space exceeded") {
                return Err(EtcdError::Full);
            }
            let is_login_stale = status.code() == Code::Unauthenticated || cause.contains("revision of auth store");
            let is_members_fault = !is_login_stale && status.code() != Code::NotFound;
            if is_login_stale {
                member.token.lock().await.take();
            } else if is_members_fault {
                let next = (at + 1) % self.members.len();
                self.current.compare_exchange(at, next, Ordering::Relaxed, Ordering::Relaxed).ok();
            }
            let was_never_sent = is_login_stale || causes().any(|cause| cause.is::<tonic::ConnectError>());
            tries_left -= 1;
            if tries_left == 0 || !(was_never_sent || (is_members_fault && repeat == Repeat::Freely)) {
                return Err(EtcdError::Failed { member: member.address.clone(), code: status.code(), cause });
            }
        }
    }

    async fn request<M>(&self, member: &Member, message: M) -> Result<Request<M>, Status> {
        let mut request = Request::new(message);
        // A member that is cut off then refuses at once, in place of waiting.
        request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
        if let Some(login) = &self.login {
            request.metadata_mut().insert("token", member.token(login).await?);
        }
        Ok(request)
    }
}

impl Member {
    async fn ready(&self) -> Result<Grpc<Channel>, Status> {
        let mut grpc = Grpc::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(grpc)
    }

    async fn unary<M: Message + 'static, R: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: Request<M>,
    ) -> Result<R, Status> {
        Ok(self
            .ready()
            .await?
            .unary(request, PathAndQuery::from_static(path), ProstCodec::default())
            .await?
            .into_inner())
    }

    async fn token(&self, login: &Login) -> Result<AsciiMetadataValue, Status> {
        let mut token = self.token.lock().await;
        if let Some(token) = &*token {
            return Ok(token.clone());
        }
        let password = login.password().map_err(|error| Status::invalid_argument(error.to_string()))?;
        let request = Request::new(AuthenticateRequest { name: login.user.clone(), password });
        let reply: AuthenticateResponse = self.unary("/etcdserverpb.Auth/Authenticate", request).await?;
        Ok(token.insert(reply.token.parse().map_err(|_| Status::internal("its token is not text"))?).clone())
    }
}
