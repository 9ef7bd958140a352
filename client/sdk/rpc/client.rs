//! The client: one method for each RPC, with deadlines and retries.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::{Response, Status};

use crate::{
    AdoptRequest, Adopted, AllocateRequest, Allocation, AppliedPools, ApplyPoolsRequest, CreatePoolRequest,
    Credentials, CredentialsError, DeletePoolRequest, Endpoint, Error, Operation, Outcome, Pool, Reason,
    ReleaseOutcome, ReleaseRequest, Revision, SavedPool, TransferRequest, UpdateAllocationRequest, UpdatePoolRequest,
    proto,
    rpc::connection::{Connection, Stub},
    wire::{self, Decode, Encode, required},
};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(10);
const LONGEST_DEADLINE: Duration = Duration::from_secs(365 * 86_400);
/// How long one of several servers may be silent before the next is asked. It doubles with each round.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);

/// A handle to a server. Clones share one connection, which is made on first use and remade after a failure.
///
/// While the server is unavailable, a call is retried with backoff until its deadline. A change to a pool
/// is retried only if it cannot have been applied, since a repeat would report a misleading error.
/// Of several servers, one is used until it fails, and then the next.
#[derive(Debug, Clone)]
pub struct Client {
    servers: Arc<[Connection]>,
    current: Arc<AtomicUsize>,
    pub(crate) endpoint: Endpoint,
    pub(crate) validate_only: bool,
    deadline: Duration,
    retries: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Retry {
    Always,
    IfNotDelivered,
}

impl Client {
    /// A client with a deadline of 10 seconds.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn new(endpoint: Endpoint) -> Self {
        Self::unchecked(endpoint, Arc::default())
    }

    /// Like [`Self::new`], with TLS files or a token. It fails if they cannot be used now.
    pub fn with_credentials(endpoint: Endpoint, credentials: Credentials) -> Result<Self, CredentialsError> {
        credentials.check(&endpoint)?;
        Ok(Self::unchecked(endpoint, credentials.into()))
    }

    fn unchecked(endpoint: Endpoint, credentials: Arc<Credentials>) -> Self {
        let servers = endpoint.each().map(|server| Connection::new(server, credentials.clone())).collect();
        Self {
            servers,
            current: Arc::default(),
            endpoint,
            validate_only: false,
            deadline: DEFAULT_DEADLINE,
            retries: true,
        }
    }

    /// Sets the time allowed for one call or one page of a list, retries included.
    #[must_use]
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Fails at the first sign that the server is unavailable, or that each of several is.
    #[must_use]
    pub fn without_retries(self) -> Self {
        Self { retries: false, ..self }
    }

    /// Has changes checked and answered, but not made.
    #[must_use]
    pub fn validate_only(self, validate_only: bool) -> Self {
        Self { validate_only, ..self }
    }

    /// The server that this client calls.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Creates a pool, from a [`PoolSpec`](crate::PoolSpec) or a [`CreatePoolRequest`].
    pub async fn create_pool(&self, request: impl Into<CreatePoolRequest>) -> Result<SavedPool, Error> {
        let request = proto::CreatePoolRequest { validate_only: self.validate_only, ..request.into().encode() };
        let reply = call!(self, Retry::IfNotDelivered, create_pool, request)?;
        Ok(SavedPool { pool: required("pool", reply.pool)?.decode(&reply.epoch)?, warnings: reply.warnings })
    }

    /// A pool with its usage, or `None` if there is no such pool.
    pub async fn get_pool(&self, space: &str, name: &str) -> Result<Option<Pool>, Error> {
        let request =
            proto::GetPoolRequest { space: space.to_owned(), name: name.to_owned(), list_cooling_blocks: false };
        match call!(self, Retry::Always, get_pool, request) {
            Ok(reply) => Ok(Some(required("pool", reply.pool)?.decode(&reply.epoch)?)),
            Err(error) if error.reason() == Reason::PoolNotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The first 50,000 blocks that cool down in a pool's ranges.
    pub async fn cooling_blocks(&self, space: &str, name: &str) -> Result<Vec<crate::Cidr>, Error> {
        let request =
            proto::GetPoolRequest { space: space.to_owned(), name: name.to_owned(), list_cooling_blocks: true };
        let reply = call!(self, Retry::Always, get_pool, request)?;
        Ok(wire::parse_each("cooling_blocks", &reply.cooling_blocks, wire::decode_cidr)?)
    }

    /// The subnets that a slice is cut from, each with its gateway. Empty for any other pool.
    pub async fn subnets_of_slice(
        &self,
        space: &str,
        name: &str,
    ) -> Result<Vec<(crate::Cidr, Option<std::net::IpAddr>)>, Error> {
        let request =
            proto::GetPoolRequest { space: space.to_owned(), name: name.to_owned(), list_cooling_blocks: false };
        let subnet = |proto::Subnet { cidr, gateway }| {
            Ok((
                wire::parse("subnets.cidr", &cidr)?,
                wire::parse_given("subnets.gateway", &gateway, crate::parse_address)?,
            ))
        };
        call!(self, Retry::Always, get_pool, request)?.subnets.into_iter().map(subnet).collect()
    }

    /// Changes a pool. What is held stays held.
    pub async fn update_pool(&self, request: UpdatePoolRequest) -> Result<SavedPool, Error> {
        let request = proto::UpdatePoolRequest { validate_only: self.validate_only, ..request.encode() };
        let reply = call!(self, Retry::IfNotDelivered, update_pool, request)?;
        Ok(SavedPool { pool: required("pool", reply.pool)?.decode(&reply.epoch)?, warnings: reply.warnings })
    }

    /// Deletes an empty pool; with a `revision`, only if it is still at that one.
    pub async fn delete_pool(&self, space: &str, name: &str, revision: Option<&Revision>) -> Result<(), Error> {
        let request = DeletePoolRequest { revision: revision.cloned(), ..DeletePoolRequest::new(space, name) };
        let request = proto::DeletePoolRequest { validate_only: self.validate_only, ..request.encode() };
        call!(self, Retry::IfNotDelivered, delete_pool, request).map(drop)
    }

    /// Deletes a pool, and hands its children, blocks and exclusions to its parent.
    pub async fn dissolve_pool(&self, space: &str, name: &str, revision: Option<&Revision>) -> Result<(), Error> {
        let request =
            DeletePoolRequest { revision: revision.cloned(), dissolve: true, ..DeletePoolRequest::new(space, name) };
        let request = proto::DeletePoolRequest { validate_only: self.validate_only, ..request.encode() };
        call!(self, Retry::IfNotDelivered, delete_pool, request).map(drop)
    }

    /// Creates, updates and deletes pools, all or none. Only the result must be a valid plan.
    pub async fn apply_pools(&self, request: ApplyPoolsRequest) -> Result<AppliedPools, Error> {
        let request = proto::ApplyPoolsRequest { validate_only: self.validate_only, ..request.encode() };
        Ok(call!(self, Retry::IfNotDelivered, apply_pools, request)?.try_into()?)
    }

    /// Grants blocks, or returns those that the owner already holds.
    pub async fn allocate(&self, request: AllocateRequest) -> Result<Allocation, Error> {
        let request = proto::AllocateRequest { validate_only: self.validate_only, ..request.encode() };
        let reply = call!(self, Retry::Always, allocate, request)?;
        Ok(required("allocation", reply.allocation)?.decode(&reply.epoch)?)
    }

    /// Records blocks that are already in use.
    pub async fn adopt(&self, request: AdoptRequest) -> Result<Adopted, Error> {
        let request = proto::AdoptRequest { validate_only: self.validate_only, ..request.encode() };
        Ok(call!(self, Retry::Always, adopt, request)?.try_into()?)
    }

    /// Frees an owner's blocks.
    pub async fn release(&self, request: ReleaseRequest) -> Result<ReleaseOutcome, Error> {
        // Without a precondition, a repeat could free a grant made since the first try.
        let guarded = request.uid.as_deref().and_then(wire::given).is_some() || request.revision.is_some();
        let retry = if guarded { Retry::Always } else { Retry::IfNotDelivered };
        let request = proto::ReleaseRequest { validate_only: self.validate_only, ..request.encode() };
        Ok(call!(self, retry, release, request)?.try_into()?)
    }

    /// Changes an allocation's labels, description or expiry.
    pub async fn update_allocation(&self, request: UpdateAllocationRequest) -> Result<Allocation, Error> {
        // With a revision, the repeat of a call that worked would report a mismatch.
        let retry = if request.revision.is_some() { Retry::IfNotDelivered } else { Retry::Always };
        let request = proto::UpdateAllocationRequest { validate_only: self.validate_only, ..request.encode() };
        let reply = call!(self, retry, update_allocation, request)?;
        Ok(required("allocation", reply.allocation)?.decode(&reply.epoch)?)
    }

    /// Moves an owner's blocks to another owner, and returns what that one now holds.
    pub async fn transfer(&self, request: TransferRequest) -> Result<Allocation, Error> {
        let request = proto::TransferRequest { validate_only: self.validate_only, ..request.encode() };
        let reply = call!(self, Retry::IfNotDelivered, transfer, request)?;
        Ok(required("allocation", reply.allocation)?.decode(&reply.epoch)?)
    }

    /// Makes up to [`Operation::MOST_IN_A_TRANSACTION`] changes in order, all or none, and returns the outcome of each.
    ///
    /// [`Error::operation`] tells which one was refused. It is retried only if it cannot have been applied, or if each
    /// operation is an Allocate.
    pub async fn transact(
        &self,
        operations: impl IntoIterator<Item = impl Into<Operation>>,
    ) -> Result<Vec<Outcome>, Error> {
        let operations = Vec::from_iter(operations.into_iter().map(Into::into));
        let only_allocates = operations.iter().all(|operation| matches!(operation, Operation::Allocate(_)));
        let retry = if only_allocates { Retry::Always } else { Retry::IfNotDelivered };
        let operations = operations.iter().map(Encode::encode).collect();
        let request = proto::TransactRequest { operations, validate_only: self.validate_only };
        let results = call!(self, retry, transact, request)?.results;
        Ok(results.into_iter().map(Outcome::try_from).collect::<Result<_, _>>()?)
    }

    /// What an owner holds, or `None` if nothing.
    pub async fn get_allocation(&self, space: &str, owner: &str) -> Result<Option<Allocation>, Error> {
        let request = proto::GetAllocationRequest { space: space.to_owned(), owner: owner.to_owned() };
        match call!(self, Retry::Always, get_allocation, request) {
            Ok(reply) => Ok(Some(required("allocation", reply.allocation)?.decode(&reply.epoch)?)),
            Err(error) if error.reason() == Reason::AllocationNotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(crate) async fn with_retries<T, F>(&self, retry: Retry, attempt: impl Fn(Stub) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let deadline = self.deadline_from_now();
        if retry == Retry::IfNotDelivered && self.servers.len() > 1 {
            self.find_a_server().await?;
        }
        self.until(deadline, retry, attempt).await
    }

    fn deadline_from_now(&self) -> Instant {
        Instant::now() + self.deadline.min(LONGEST_DEADLINE)
    }

    /// Before a call that can be sent only once, and so can neither wait for a server nor move on from a silent one.
    pub(crate) async fn find_a_server(&self) -> Result<(), Error> {
        let probe = |mut stub: Stub| async move {
            stub.list_pools(proto::ListPoolsRequest { page_size: 1, ..Default::default() }).await
        };
        match self.until(self.deadline_from_now(), Retry::Always, probe).await {
            Err(error) if error.is_unavailable() => Err(error),
            _ => Ok(()),
        }
    }

    async fn until<T, F>(&self, deadline: Instant, retry: Retry, attempt: impl Fn(Stub) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut pauses = backoff();
        // An early try that may have been applied must not be hidden by a later one that was not.
        let mut in_doubt = None;
        let mut last_failure = None;
        let mut patience = FIRST_PATIENCE.min(self.deadline / self.servers.len() as u32);
        let may_move_on = retry == Retry::Always && self.servers.len() > 1;
        loop {
            let (first, mut failure) = (self.current.load(Ordering::Relaxed), None);
            for at in (first..self.servers.len()).chain(0..first) {
                let server = &self.servers[at].endpoint;
                let until = if may_move_on { deadline.min(Instant::now() + patience) } else { deadline };
                let error = match timeout_at(until, self.servers[at].call(&attempt)).await {
                    Ok(Ok(reply)) => return Ok(reply.into_inner()),
                    Ok(Err(status)) => Error::from_status(&status, server),
                    Err(_) => Error::timed_out(server, if until == deadline { self.deadline } else { patience }),
                };
                if error.is_unavailable() {
                    let next = (at + 1) % self.servers.len();
                    self.current.compare_exchange(at, next, Ordering::Relaxed, Ordering::Relaxed).ok();
                }
                let may_repeat = error.was_not_delivered() || (retry == Retry::Always && error.is_unavailable());
                if error.reason() == Reason::TimedOut && until == deadline {
                    // The deadline can cut the last try short, and an earlier one then tells what is wrong.
                    let with_cause = |cause| Error::new(Reason::TimedOut, format!("{error}; before that: {cause}"));
                    return Err(last_failure.map_or_else(|| error.clone(), with_cause));
                }
                if !may_repeat {
                    return Err(error);
                }
                last_failure = Some(error.clone());
                let slot = if error.was_not_delivered() { &mut failure } else { &mut in_doubt };
                *slot = Some(error);
            }
            patience = (patience * 2).min(LONGEST_DEADLINE);
            match (pauses.next(), in_doubt.clone().or(failure)) {
                (Some(pause), _) if self.retries && Instant::now() + pause < deadline => sleep(pause).await,
                (_, error) => return Err(error.unwrap_or_else(|| Error::timed_out(&self.endpoint, self.deadline))),
            }
        }
    }

    /// That of the server in use.
    pub(crate) fn stub(&self) -> Stub {
        self.servers[self.current.load(Ordering::Relaxed)].stub()
    }

    pub(crate) fn error(&self, status: &Status) -> Error {
        Error::from_status(status, &self.endpoint)
    }
}

/// Endless pauses, from 20 ms up to about half a second.
pub(crate) fn backoff() -> impl Iterator<Item = Duration> {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_millis(320))
        .with_jitter()
        .without_max_times()
        .build()
}

/// Calls one RPC through [`Client::with_retries`].
macro_rules! call {
    ($client:expr, $retry:expr, $method:ident, $request:expr) => {
        $client
            .with_retries($retry, |mut stub| {
                let request = $request.clone();
                async move { stub.$method(request).await }
            })
            .await
    };
}

pub(crate) use call;
