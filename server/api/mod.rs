//! The gRPC edge: parses to domain types, calls the engine, and picks the status.

mod backup;
mod forward;
mod guard;
mod lists;
mod paging;
mod status;
mod watch;

use std::{sync::Arc, time::SystemTime};

use cidrd::{
    AdoptRequest, AllocateRequest, CreatePoolRequest, ReleaseRequest, UpdatePoolRequest,
    proto::{self, ipam_service_server::IpamService},
    wire::{Encode, decode_precondition, decode_space},
};
use futures::stream::BoxStream;
use tokio::sync::Semaphore;
use tonic::{Request, Response, Status, Streaming};

pub use self::{
    forward::{Leader, TermSecret},
    guard::Guarded,
};
use crate::{
    access::{Access, Role, Scope, Unknown},
    duty::Duties,
    engine::{Engine, Unavailable},
    ledger::{Call, Ledger, Refusal, limits},
};

const COOLING_BLOCKS_LISTED: usize = 50_000;

type Reply<T> = Result<Response<T>, Status>;

pub struct Api {
    duties: Duties,
    access: Access,
    streams: Arc<Semaphore>,
}

impl Api {
    pub fn new(duties: Duties, access: Access) -> Self {
        Self { duties, access, streams: Semaphore::new(guard::STREAMS).into() }
    }

    fn engine(&self) -> Result<Engine, Unavailable> {
        self.duties.borrow().engine().ok_or(Unavailable::NotServing)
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

    /// Runs a change in a space on a caller's behalf.
    async fn change<T: Send + 'static>(
        &self,
        (scope, space, validate_only): (Arc<Scope>, String, bool),
        command: impl FnOnce(&mut Ledger, &Call, &Scope) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<(T, String), Status> {
        let change = move |ledger: &mut Ledger, now| {
            let call = Call { now, caller: scope.name.clone(), validate_only };
            command(ledger, &call, &scope).map_err(|refusal| scope.redact(ledger, &space, refusal))
        };
        self.run(change).await
    }
}

/// Who is calling and what they sent. There is no other way to a message, so no RPC can forget its role.
fn open<T>(request: Request<T>, role: Role) -> Result<(Arc<Scope>, T), Status> {
    let scope = request.extensions().get::<Arc<Scope>>().cloned().ok_or(Unknown::Anonymous)?;
    scope.check_role(role)?;
    Ok((scope, request.into_inner()))
}

/// Parses a request and checks it against the limits.
fn parse<M, T>(message: M, check: impl Fn(&T) -> Result<(), Refusal>) -> Result<T, Refusal>
where
    T: TryFrom<M, Error = cidrd::wire::FieldError>,
{
    let request = T::try_from(message)?;
    check(&request).map(|()| request)
}

fn pool_named(scope: &Scope, space: &str, name: &str) -> Result<(String, String), Refusal> {
    let (space, name) = (decode_space(space), name.trim().to_owned());
    limits::pool_name(&space, &name).and_then(|()| scope.check_pool(&space, &name)).map(|()| (space, name))
}

#[tonic::async_trait]
impl IpamService for Api {
    async fn create_pool(&self, request: Request<proto::CreatePoolRequest>) -> Reply<proto::CreatePoolResponse> {
        let (scope, message) = open(request, Role::Admin)?;
        let dry = message.validate_only;
        let request = parse(message, |request: &CreatePoolRequest| limits::pool(&request.spec))?;
        scope.check_pool_and_parent(&request.spec)?;
        let on = (scope, request.spec.space.clone(), dry);
        let (saved, epoch) = self
            .change(on, |ledger, call, scope| {
                scope.check_new_ranges(ledger, &request.spec)?;
                ledger.create_pool(call, request)
            })
            .await?;
        Ok(proto::CreatePoolResponse { pool: Some(saved.pool.encode()), warnings: saved.warnings, epoch }.into())
    }

    async fn get_pool(&self, request: Request<proto::GetPoolRequest>) -> Reply<proto::GetPoolResponse> {
        let (scope, message) = open(request, Role::Reader)?;
        let (space, name) = pool_named(&scope, &message.space, &message.name)?;
        let wanted = if message.list_cooling_blocks { COOLING_BLOCKS_LISTED } else { 0 };
        let read = move |ledger: &mut Ledger, _| {
            Ok((ledger.get_pool(&space, &name)?, ledger.cooling_in(&space, &name, wanted)?))
        };
        let ((pool, cooling), epoch) = self.run(read).await?;
        Ok(proto::GetPoolResponse { pool: Some(pool.encode()), epoch, cooling_blocks: cidrd::wire::strings(&cooling) }
            .into())
    }

    async fn list_pools(&self, request: Request<proto::ListPoolsRequest>) -> Reply<proto::ListPoolsResponse> {
        lists::pools(self, open(request, Role::Reader)?).await.map(Response::new)
    }

    async fn update_pool(&self, request: Request<proto::UpdatePoolRequest>) -> Reply<proto::UpdatePoolResponse> {
        let (scope, message) = open(request, Role::Admin)?;
        let dry = message.validate_only;
        let request = parse(message, |request: &UpdatePoolRequest| limits::pool(&request.spec))?;
        let (space, name) = pool_named(&scope, &request.spec.space, &request.spec.name)?;
        let update = move |ledger: &mut Ledger, call: &Call, scope: &Scope| {
            if !scope.is_unbounded() && request.fields.contains(&cidrd::PoolField::Ranges) {
                // A child that grows takes from its parent.
                let current = ledger.get_pool(&request.spec.space, &name)?.spec;
                if !request.spec.ranges.iter().all(|&range| current.ranges.iter().any(|had| had.contains(range))) {
                    scope.check_pool_and_parent(&current)?;
                    scope.check_new_ranges(ledger, &request.spec)?;
                }
            }
            ledger.update_pool(call, request)
        };
        let (saved, epoch) = self.change((scope, space, dry), update).await?;
        Ok(proto::UpdatePoolResponse { pool: Some(saved.pool.encode()), warnings: saved.warnings, epoch }.into())
    }

    async fn delete_pool(&self, request: Request<proto::DeletePoolRequest>) -> Reply<proto::DeletePoolResponse> {
        let (scope, message) = open(request, Role::Admin)?;
        let (space, name) = pool_named(&scope, &message.space, &message.name)?;
        let revision = decode_precondition(message.revision, &message.epoch);
        let on = (scope, space.clone(), message.validate_only);
        let ((), epoch) =
            self.change(on, move |ledger, call, _| ledger.delete_pool(call, &space, &name, revision.as_ref())).await?;
        Ok(proto::DeletePoolResponse { epoch }.into())
    }

    async fn allocate(&self, request: Request<proto::AllocateRequest>) -> Reply<proto::AllocateResponse> {
        let (scope, message) = open(request, Role::Allocator)?;
        let dry = message.validate_only;
        let request: AllocateRequest = parse(message, limits::allocate)?;
        let named = request.blocks.iter().map(|block| &block.pool).chain([&request.pool, &request.fallback_pool]);
        named.flatten().try_for_each(|pool| scope.check_pool(&request.space, pool))?;
        let on = (scope, request.space.clone(), dry);
        let allocate = move |ledger: &mut Ledger, call: &Call, scope: &Scope| {
            scope.check_owner(ledger, &request.space, &request.owner)?;
            ledger.allocate(call, &request, &|pool| scope.has_pool(&request.space, pool))
        };
        let (allocation, epoch) = self.change(on, allocate).await?;
        Ok(proto::AllocateResponse { allocation: Some(allocation.encode()), epoch }.into())
    }

    async fn adopt(&self, request: Request<proto::AdoptRequest>) -> Reply<proto::AdoptResponse> {
        let (scope, message) = open(request, Role::Allocator)?;
        let dry = message.validate_only;
        let request: AdoptRequest = parse(message, limits::adopt)?;
        let on = (scope, request.space.clone(), dry);
        let adopt = move |ledger: &mut Ledger, call: &Call, scope: &Scope| {
            scope.check_owner(ledger, &request.space, &request.owner)?;
            scope.check_adoption(ledger, &request)?;
            let mut adopted = ledger.adopt(call, &request)?;
            let withheld =
                adopted.conflicts.iter_mut().filter(|it| !scope.sees_holder(ledger, &request.space, &it.owner));
            withheld.for_each(|conflict| conflict.owner.clear());
            Ok(adopted)
        };
        Ok(self.change(on, adopt).await?.0.encode().into())
    }

    async fn release(&self, request: Request<proto::ReleaseRequest>) -> Reply<proto::ReleaseResponse> {
        let (scope, message) = open(request, Role::Allocator)?;
        let dry = message.validate_only;
        let request = ReleaseRequest::from(message);
        limits::release(&request)?;
        let on = (scope, request.space.clone(), dry);
        let release = move |ledger: &mut Ledger, call: &Call, scope: &Scope| {
            scope.check_owner(ledger, &request.space, &request.owner).map(|()| ledger.release(call, &request))
        };
        let (outcome, epoch) = self.change(on, release).await?;
        Ok(proto::ReleaseResponse { epoch, ..outcome.encode() }.into())
    }

    async fn get_allocation(
        &self,
        request: Request<proto::GetAllocationRequest>,
    ) -> Reply<proto::GetAllocationResponse> {
        let (scope, message) = open(request, Role::Reader)?;
        let (space, owner) = (decode_space(&message.space), message.owner.trim().to_owned());
        limits::owner(&space, &owner, None)?;
        let read = move |ledger: &mut Ledger, _| {
            scope.check_owner(ledger, &space, &owner).and_then(|()| ledger.get_allocation(&space, &owner))
        };
        let (allocation, epoch) = self.run(read).await?;
        Ok(proto::GetAllocationResponse { allocation: Some(allocation.encode()), epoch }.into())
    }

    async fn list_allocations(
        &self,
        request: Request<proto::ListAllocationsRequest>,
    ) -> Reply<proto::ListAllocationsResponse> {
        lists::allocations(self, open(request, Role::Reader)?).await.map(Response::new)
    }

    async fn lookup(&self, request: Request<proto::LookupRequest>) -> Reply<proto::LookupResponse> {
        lists::lookup(self, open(request, Role::Reader)?).await.map(Response::new)
    }

    type WatchStream = BoxStream<'static, Result<proto::WatchResponse, Status>>;

    async fn watch(&self, request: Request<proto::WatchRequest>) -> Reply<Self::WatchStream> {
        let callers = request.extensions().get().cloned().ok_or(Unknown::Anonymous)?;
        watch::start(self, callers, open(request, Role::Reader)?).await.map(Response::new)
    }

    async fn list_history(&self, request: Request<proto::ListHistoryRequest>) -> Reply<proto::ListHistoryResponse> {
        lists::history(self, open(request, Role::Reader)?).await.map(Response::new)
    }

    type ExportStream = BoxStream<'static, Result<proto::ExportResponse, Status>>;

    async fn export(&self, request: Request<proto::ExportRequest>) -> Reply<Self::ExportStream> {
        backup::export(self, open(request, Role::Reader)?.0).await.map(Response::new)
    }

    async fn import(&self, request: Request<Streaming<proto::ImportRequest>>) -> Reply<proto::ImportResponse> {
        let (scope, messages) = open(request, Role::Admin)?;
        scope.check(scope.is_unbounded(), || "import, which needs an admin with no bounds".into())?;
        backup::import(self, messages).await.map(Response::new)
    }
}

/// Runs long work away from both the writer and the threads that serve calls.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Unavailable> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Unavailable::NotServing)
}
