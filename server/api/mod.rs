//! The gRPC edge: parses to domain types, calls the engine, and picks the status.

mod backup;
mod guard;
mod lists;
mod paging;
mod status;
mod watch;

use std::time::SystemTime;

use cidrd::{
    AdoptRequest, AllocateRequest, CreatePoolRequest, ReleaseRequest, UpdatePoolRequest,
    proto::{self, ipam_service_server::IpamService},
    wire::{Encode, decode_precondition, decode_space},
};
use futures::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming, transport::server::UdsConnectInfo};

pub use self::guard::Guarded;
use crate::{
    engine::{Engine, Unavailable},
    ledger::{Call, Ledger, Refusal, limits},
};

const COOLING_BLOCKS_LISTED: usize = 50_000;

type Reply<T> = Result<Response<T>, Status>;

/// The engine, while there is one: not during recovery, and not while stopping.
pub type EngineSlot = tokio::sync::watch::Receiver<Option<Engine>>;

pub struct Api {
    slot: EngineSlot,
    streams: std::sync::Arc<tokio::sync::Semaphore>,
}

impl Api {
    pub fn new(slot: EngineSlot) -> Self {
        Self { slot, streams: tokio::sync::Semaphore::new(guard::STREAMS).into() }
    }

    fn engine(&self) -> Result<Engine, Unavailable> {
        self.slot.borrow().clone().ok_or(Unavailable::NotServing)
    }

    /// Runs a command, and returns its result with the epoch that it ran in.
    async fn run<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Ledger, SystemTime) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<(T, String), Status> {
        let with_epoch =
            |ledger: &mut Ledger, now| command(ledger, now).map(|result| (result, ledger.epoch().to_owned()));
        Ok(self.engine()?.run(with_epoch).await??)
    }

    async fn change<T: Send + 'static>(
        &self,
        caller: String,
        validate_only: bool,
        command: impl FnOnce(&mut Ledger, &Call) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<(T, String), Status> {
        self.run(move |ledger, now| command(ledger, &Call { now, caller, validate_only })).await
    }
}

/// Who is calling, as history records it, and what they sent.
fn open<T>(request: Request<T>) -> (String, T) {
    let unix_user = request.extensions().get::<UdsConnectInfo>().and_then(|info| info.peer_cred);
    let caller = match unix_user {
        Some(user) => format!("unix:uid={}", user.uid()),
        None => cidrd::wire::string(request.remote_addr().map(|address| address.ip().to_canonical())),
    };
    (caller, request.into_inner())
}

/// Parses a request and checks it against the limits.
fn parse<M, T>(message: M, check: impl Fn(&T) -> Result<(), Refusal>) -> Result<T, Refusal>
where
    T: TryFrom<M, Error = cidrd::wire::FieldError>,
{
    let request = T::try_from(message)?;
    check(&request).map(|()| request)
}

#[tonic::async_trait]
impl IpamService for Api {
    async fn create_pool(&self, request: Request<proto::CreatePoolRequest>) -> Reply<proto::CreatePoolResponse> {
        let (caller, message) = open(request);
        let dry = message.validate_only;
        let request = parse(message, |request: &CreatePoolRequest| limits::pool(&request.spec))?;
        let (saved, epoch) = self.change(caller, dry, |ledger, call| ledger.create_pool(call, request)).await?;
        Ok(proto::CreatePoolResponse { pool: Some(saved.pool.encode()), warnings: saved.warnings, epoch }.into())
    }

    async fn get_pool(&self, request: Request<proto::GetPoolRequest>) -> Reply<proto::GetPoolResponse> {
        let (_, message) = open(request);
        let (space, name) = (decode_space(&message.space), message.name.trim().to_owned());
        limits::pool_name(&space, &name)?;
        let wanted = if message.list_cooling_blocks { COOLING_BLOCKS_LISTED } else { 0 };
        let read = move |ledger: &mut Ledger, _| {
            Ok((ledger.get_pool(&space, &name)?, ledger.cooling_in(&space, &name, wanted)?))
        };
        let ((pool, cooling), epoch) = self.run(read).await?;
        Ok(proto::GetPoolResponse { pool: Some(pool.encode()), epoch, cooling_blocks: cidrd::wire::strings(&cooling) }
            .into())
    }

    async fn list_pools(&self, request: Request<proto::ListPoolsRequest>) -> Reply<proto::ListPoolsResponse> {
        lists::pools(self, request.into_inner()).await.map(Response::new)
    }

    async fn update_pool(&self, request: Request<proto::UpdatePoolRequest>) -> Reply<proto::UpdatePoolResponse> {
        let (caller, message) = open(request);
        let dry = message.validate_only;
        let request = parse(message, |request: &UpdatePoolRequest| limits::pool(&request.spec))?;
        let (saved, epoch) = self.change(caller, dry, |ledger, call| ledger.update_pool(call, request)).await?;
        Ok(proto::UpdatePoolResponse { pool: Some(saved.pool.encode()), warnings: saved.warnings, epoch }.into())
    }

    async fn delete_pool(&self, request: Request<proto::DeletePoolRequest>) -> Reply<proto::DeletePoolResponse> {
        let (caller, message) = open(request);
        let (space, name) = (decode_space(&message.space), message.name.trim().to_owned());
        limits::pool_name(&space, &name)?;
        let revision = decode_precondition(message.revision, &message.epoch);
        let delete = move |ledger: &mut Ledger, call: &Call| ledger.delete_pool(call, &space, &name, revision.as_ref());
        let ((), epoch) = self.change(caller, message.validate_only, delete).await?;
        Ok(proto::DeletePoolResponse { epoch }.into())
    }

    async fn allocate(&self, request: Request<proto::AllocateRequest>) -> Reply<proto::AllocateResponse> {
        let (caller, message) = open(request);
        let dry = message.validate_only;
        let request: AllocateRequest = parse(message, limits::allocate)?;
        let (allocation, epoch) = self.change(caller, dry, move |ledger, call| ledger.allocate(call, &request)).await?;
        Ok(proto::AllocateResponse { allocation: Some(allocation.encode()), epoch }.into())
    }

    async fn adopt(&self, request: Request<proto::AdoptRequest>) -> Reply<proto::AdoptResponse> {
        let (caller, message) = open(request);
        let dry = message.validate_only;
        let request: AdoptRequest = parse(message, limits::adopt)?;
        let (adopted, _) = self.change(caller, dry, move |ledger, call| ledger.adopt(call, &request)).await?;
        Ok(adopted.encode().into())
    }

    async fn release(&self, request: Request<proto::ReleaseRequest>) -> Reply<proto::ReleaseResponse> {
        let (caller, message) = open(request);
        let dry = message.validate_only;
        let request = ReleaseRequest::from(message);
        limits::release(&request)?;
        let (outcome, epoch) = self.change(caller, dry, move |ledger, call| Ok(ledger.release(call, &request))).await?;
        Ok(proto::ReleaseResponse { epoch, ..outcome.encode() }.into())
    }

    async fn get_allocation(
        &self,
        request: Request<proto::GetAllocationRequest>,
    ) -> Reply<proto::GetAllocationResponse> {
        let (_, message) = open(request);
        let (space, owner) = (decode_space(&message.space), message.owner.trim().to_owned());
        limits::owner(&space, &owner, None)?;
        let (allocation, epoch) = self.run(move |ledger, _| ledger.get_allocation(&space, &owner)).await?;
        Ok(proto::GetAllocationResponse { allocation: Some(allocation.encode()), epoch }.into())
    }

    async fn list_allocations(
        &self,
        request: Request<proto::ListAllocationsRequest>,
    ) -> Reply<proto::ListAllocationsResponse> {
        lists::allocations(self, request.into_inner()).await.map(Response::new)
    }

    async fn lookup(&self, request: Request<proto::LookupRequest>) -> Reply<proto::LookupResponse> {
        lists::lookup(self, request.into_inner()).await.map(Response::new)
    }

    type WatchStream = BoxStream<'static, Result<proto::WatchResponse, Status>>;

    async fn watch(&self, request: Request<proto::WatchRequest>) -> Reply<Self::WatchStream> {
        watch::start(self, request.into_inner()).await.map(Response::new)
    }

    async fn list_history(&self, request: Request<proto::ListHistoryRequest>) -> Reply<proto::ListHistoryResponse> {
        lists::history(self, request.into_inner()).await.map(Response::new)
    }

    type ExportStream = BoxStream<'static, Result<proto::ExportResponse, Status>>;

    async fn export(&self, _: Request<proto::ExportRequest>) -> Reply<Self::ExportStream> {
        backup::export(self).await.map(Response::new)
    }

    async fn import(&self, request: Request<Streaming<proto::ImportRequest>>) -> Reply<proto::ImportResponse> {
        backup::import(self, request.into_inner()).await.map(Response::new)
    }
}

/// Runs long work away from both the writer and the threads that serve calls.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Unavailable> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Unavailable::NotServing)
}
