//! One changing request, from its message to its reply. Only `apply` runs in the writer.

use std::{collections::BTreeSet, sync::Arc};

use cidrd::{
    AdoptRequest, Adopted, AllocateRequest, Allocation, AppliedPools, ApplyPoolsRequest, CreatePoolRequest,
    DEFAULT_SPACE, DeletePoolRequest, ReleaseOutcome, ReleaseRequest, SavedPool, TransferRequest,
    UpdateAllocationRequest, UpdatePoolRequest,
    proto::{self, operation::Request, operation_result::Response},
    wire::Encode,
};

use super::{error::Error, pool_requests};
use crate::{
    access::{Denied, Scope},
    ledger::{Call, Ledger, Refusal, allocation_weight, limits, pool_weight},
};

pub struct Change {
    /// That of its RPC.
    pub name: &'static str,
    pub validate_only: bool,
    /// The epochs that it requires without naming a revision.
    epochs: BTreeSet<String>,
    command: Command,
}

enum Command {
    CreatePool(CreatePoolRequest),
    UpdatePool(UpdatePoolRequest),
    DeletePool(DeletePoolRequest),
    ApplyPools(ApplyPoolsRequest),
    Allocate(AllocateRequest),
    Adopt(AdoptRequest),
    Release(ReleaseRequest),
    UpdateAllocation(UpdateAllocationRequest),
    Transfer(TransferRequest),
}

pub enum Outcome {
    CreatePool(SavedPool),
    UpdatePool(SavedPool),
    DeletePool,
    ApplyPools(AppliedPools),
    Allocate(Arc<Allocation>, AllocateRequest),
    Adopt(Adopted),
    Release(ReleaseOutcome),
    UpdateAllocation(Arc<Allocation>),
    Transfer(Arc<Allocation>),
}

impl Change {
    pub fn parse(request: Request) -> Result<Self, Refusal> {
        let (name, validate_only, revision, epoch) = match &request {
            Request::CreatePool(it) => ("CreatePool", it.validate_only, 0, ""),
            Request::UpdatePool(it) => ("UpdatePool", it.validate_only, it.revision, &*it.epoch),
            Request::DeletePool(it) => ("DeletePool", it.validate_only, it.revision, &*it.epoch),
            Request::ApplyPools(it) => ("ApplyPools", it.validate_only, 0, ""),
            Request::Allocate(it) => ("Allocate", it.validate_only, it.revision, &*it.epoch),
            Request::Adopt(it) => ("Adopt", it.validate_only, it.revision, &*it.epoch),
            Request::Release(it) => ("Release", it.validate_only, it.revision, &*it.epoch),
            Request::UpdateAllocation(it) => ("UpdateAllocation", it.validate_only, it.revision, &*it.epoch),
            Request::Transfer(it) => ("Transfer", it.validate_only, it.revision, &*it.epoch),
        };
        let mut preconditions = vec![(revision, epoch)];
        if let Request::ApplyPools(plan) = &request {
            preconditions.extend(plan.update.iter().map(|it| (it.revision, &*it.epoch)));
            preconditions.extend(plan.delete.iter().map(|it| (it.revision, &*it.epoch)));
        }
        preconditions.retain(|(revision, epoch)| *revision == 0 && !epoch.trim().is_empty());
        let epochs = preconditions.into_iter().map(|(_, epoch)| epoch.trim().to_owned()).collect();
        let command = Command::parse(request)?;
        command.check_limits()?;
        Ok(Self { name, validate_only, epochs, command })
    }

    pub fn is_about_a_pool(&self) -> bool {
        use Command::{ApplyPools, CreatePool, DeletePool, UpdatePool};
        matches!(self.command, CreatePool(_) | UpdatePool(_) | DeletePool(_) | ApplyPools(_))
    }

    pub fn is_a_plan(&self) -> bool {
        matches!(self.command, Command::ApplyPools(_))
    }

    /// Authorizes it and runs it in one step of the writer, so that nothing changes in between.
    pub fn apply(self, ledger: &mut Ledger, call: &Call, scope: &Scope) -> Result<Outcome, Error> {
        self.command.authorize(ledger, scope)?;
        if self.epochs.iter().any(|epoch| epoch != ledger.epoch()) {
            return Err(Refusal::EpochMismatch.into());
        }
        let space = self.command.space().to_owned();
        Ok(self.command.run(ledger, call, scope).map_err(|refusal| scope.redact_refusal(ledger, &space, refusal))?)
    }
}

impl Command {
    fn parse(request: Request) -> Result<Self, Refusal> {
        Ok(match request {
            Request::CreatePool(message) => Self::CreatePool(pool_requests::create(message)?),
            Request::UpdatePool(message) => Self::UpdatePool(pool_requests::update(message)?),
            Request::ApplyPools(message) => Self::ApplyPools(pool_requests::apply(message)?),
            Request::DeletePool(message) => Self::DeletePool(message.into()),
            Request::Allocate(message) => Self::Allocate(message.try_into()?),
            Request::Adopt(message) => Self::Adopt(message.try_into()?),
            Request::Release(message) => Self::Release(message.into()),
            Request::UpdateAllocation(message) => Self::UpdateAllocation(message.try_into()?),
            Request::Transfer(message) => Self::Transfer(message.try_into()?),
        })
    }

    fn check_limits(&self) -> Result<(), Refusal> {
        match self {
            Self::CreatePool(request) => limits::create_pool(request),
            Self::ApplyPools(request) => limits::apply_pools(request),
            Self::UpdatePool(request) => limits::pool(&request.spec),
            Self::DeletePool(request) => limits::pool_name(&request.space, &request.name),
            Self::Allocate(request) => limits::allocate(request),
            Self::Adopt(request) => limits::adopt(request),
            Self::Release(request) => limits::release(request),
            Self::UpdateAllocation(request) => limits::update_allocation(request),
            Self::Transfer(request) => limits::transfer(request),
        }
    }

    fn space(&self) -> &str {
        match self {
            Self::CreatePool(request) => &request.spec.space,
            Self::UpdatePool(request) => &request.spec.space,
            Self::DeletePool(request) => &request.space,
            // Each of its pools, and each of its refusals, names its own.
            Self::ApplyPools(_) => DEFAULT_SPACE,
            Self::Allocate(request) => &request.space,
            Self::Adopt(request) => &request.space,
            Self::Release(request) => &request.space,
            Self::UpdateAllocation(request) => &request.space,
            Self::Transfer(request) => &request.space,
        }
    }

    fn authorize(&self, ledger: &Ledger, scope: &Scope) -> Result<(), Denied> {
        let space = self.space();
        let may_dispose_of =
            |owner| scope.check_owner(ledger, space, owner).and_then(|()| scope.check_host_owns(owner));
        match self {
            Self::CreatePool(request) => scope.check_create_pool(ledger, request),
            Self::UpdatePool(request) => {
                scope.check_update_pool(ledger, request).and_then(|()| scope.check_pools_left(ledger, request))
            }
            Self::DeletePool(request) => scope.check_delete_pool(ledger, request),
            Self::ApplyPools(plan) => {
                plan.create.iter().try_for_each(|request| scope.check_create_pool(ledger, request))?;
                plan.update.iter().try_for_each(|request| scope.check_update_pool(ledger, request))?;
                plan.delete.iter().try_for_each(|request| scope.check_delete_pool(ledger, request))
            }
            Self::Allocate(request) => {
                let named =
                    request.blocks.iter().map(|block| &block.pool).chain([&request.pool, &request.fallback_pool]);
                named.flatten().try_for_each(|pool| scope.check_pool(space, pool))?;
                scope.check_owner(ledger, space, &request.owner)?;
                scope.check_host_allocates(ledger, request)
            }
            Self::Adopt(request) => {
                scope.check_owner(ledger, space, &request.owner)?;
                scope.check_host_adopts(ledger, request)?;
                scope.check_adoption(ledger, request)
            }
            Self::Release(request) => may_dispose_of(&request.owner),
            Self::UpdateAllocation(request) => {
                scope.check_owner(ledger, space, &request.owner)?;
                scope.check_host_updates(ledger, request)
            }
            Self::Transfer(request) => may_dispose_of(&request.owner).and_then(|()| may_dispose_of(&request.new_owner)),
        }
    }

    fn run(self, ledger: &mut Ledger, call: &Call, scope: &Scope) -> Result<Outcome, Refusal> {
        Ok(match self {
            Self::CreatePool(request) => Outcome::CreatePool(ledger.create_pool(call, request)?),
            Self::UpdatePool(request) => Outcome::UpdatePool(ledger.update_pool(call, request)?),
            Self::DeletePool(request) => ledger.delete_pool(call, &request).map(|()| Outcome::DeletePool)?,
            Self::ApplyPools(request) => Outcome::ApplyPools(ledger.apply_pools(call, request)?),
            Self::Allocate(request) => Outcome::Allocate(
                ledger.allocate(call, &request, &|pool| scope.has_pool(&request.space, pool))?,
                request,
            ),
            Self::Adopt(request) => {
                let mut adopted = ledger.adopt(call, &request)?;
                let withheld =
                    adopted.conflicts.iter_mut().filter(|it| !scope.sees_holder(ledger, &request.space, &it.owner));
                withheld.for_each(|conflict| conflict.owner.clear());
                Outcome::Adopt(adopted)
            }
            Self::Release(request) => Outcome::Release(ledger.release(call, &request)),
            Self::UpdateAllocation(request) => Outcome::UpdateAllocation(ledger.update_allocation(call, request)?),
            Self::Transfer(request) => Outcome::Transfer(ledger.transfer(call, request)?),
        })
    }
}

impl Outcome {
    /// Roughly the memory that its reply takes.
    pub fn weight(&self) -> usize {
        match self {
            Self::CreatePool(saved) | Self::UpdatePool(saved) => pool_weight(&saved.pool),
            Self::ApplyPools(it) => it.created.iter().chain(&it.updated).map(|saved| pool_weight(&saved.pool)).sum(),
            Self::Allocate(held, _) | Self::UpdateAllocation(held) | Self::Transfer(held) => allocation_weight(held),
            Self::Adopt(adopted) => {
                allocation_weight(&adopted.allocation)
                    + adopted.conflicts.iter().map(|it| 64 + it.owner.len()).sum::<usize>()
            }
            Self::Release(ReleaseOutcome::Released(held) | ReleaseOutcome::Stale(held)) => allocation_weight(held),
            Self::Release(_) | Self::DeletePool => 0,
        }
    }

    /// A revision after `last_real` is a dry run's. It is shown as 0, so that it can never match a real one.
    pub fn reply(self, scope: &Scope, epoch: &str, last_real: u64) -> Response {
        let epoch = epoch.to_owned();
        let real = |revision| if revision > last_real { 0 } else { revision };
        let pool = |saved: &SavedPool| {
            let pool = scope.show_pool(&saved.pool);
            Some(proto::Pool { revision: real(pool.revision), ..pool })
        };
        let shown = |mut allocation: proto::Allocation| {
            scope.redact_allocation(&mut allocation);
            proto::Allocation { revision: real(allocation.revision), ..allocation }
        };
        let created =
            |saved| proto::CreatePoolResponse { pool: pool(&saved), warnings: saved.warnings, epoch: epoch.clone() };
        let updated =
            |saved| proto::UpdatePoolResponse { pool: pool(&saved), warnings: saved.warnings, epoch: epoch.clone() };
        match self {
            Self::CreatePool(saved) => Response::CreatePool(created(saved)),
            Self::UpdatePool(saved) => Response::UpdatePool(updated(saved)),
            Self::ApplyPools(applied) => Response::ApplyPools(proto::ApplyPoolsResponse {
                created: applied.created.into_iter().map(created).collect(),
                updated: applied.updated.into_iter().map(updated).collect(),
                epoch,
            }),
            Self::DeletePool => Response::DeletePool(proto::DeletePoolResponse { epoch }),
            Self::Allocate(held, request) => {
                let (allocation, warnings) = (Some(shown(held.encode())), request.warnings(&held));
                Response::Allocate(proto::AllocateResponse { allocation, epoch, warnings })
            }
            Self::Adopt(adopted) => {
                let reply = adopted.encode();
                Response::Adopt(proto::AdoptResponse { allocation: reply.allocation.map(shown), ..reply })
            }
            Self::Release(outcome) => {
                let reply = outcome.encode();
                Response::Release(proto::ReleaseResponse { allocation: reply.allocation.map(shown), epoch, ..reply })
            }
            Self::UpdateAllocation(held) => Response::UpdateAllocation(proto::UpdateAllocationResponse {
                allocation: Some(shown(held.encode())),
                epoch,
            }),
            Self::Transfer(held) => {
                Response::Transfer(proto::TransferResponse { allocation: Some(shown(held.encode())), epoch })
            }
        }
    }
}
