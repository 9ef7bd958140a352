//! One changing request, from its message to its reply. Only `apply` runs in the writer.

use std::sync::Arc;

use cidrd::{
    AdoptRequest, Adopted, AllocateRequest, Allocation, CreatePoolRequest, DeletePoolRequest, PoolField,
    ReleaseOutcome, ReleaseRequest, SavedPool, TransferRequest, UpdateAllocationRequest, UpdatePoolRequest,
    proto::{self, operation::Request, operation_result::Response},
    wire::Encode,
};

use super::error::Error;
use crate::{
    access::{Denied, Scope},
    ledger::{Call, Ledger, Refusal, allocation_weight, limits, pool_weight},
};

pub struct Change {
    /// That of its RPC.
    pub name: &'static str,
    pub validate_only: bool,
    /// The epoch that it requires without naming a revision. Empty for any.
    epoch: String,
    command: Command,
}

enum Command {
    CreatePool(CreatePoolRequest),
    UpdatePool(UpdatePoolRequest),
    DeletePool(DeletePoolRequest),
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
            Request::Allocate(it) => ("Allocate", it.validate_only, it.revision, &*it.epoch),
            Request::Adopt(it) => ("Adopt", it.validate_only, it.revision, &*it.epoch),
            Request::Release(it) => ("Release", it.validate_only, it.revision, &*it.epoch),
            Request::UpdateAllocation(it) => ("UpdateAllocation", it.validate_only, it.revision, &*it.epoch),
            Request::Transfer(it) => ("Transfer", it.validate_only, it.revision, &*it.epoch),
        };
        let epoch = if revision == 0 { epoch.trim().to_owned() } else { String::new() };
        let command = Command::parse(request)?;
        command.check_limits()?;
        Ok(Self { name, validate_only, epoch, command })
    }

    pub fn is_about_a_pool(&self) -> bool {
        matches!(self.command, Command::CreatePool(_) | Command::UpdatePool(_) | Command::DeletePool(_))
    }

    /// Authorizes it and runs it in one step of the writer, so that nothing changes in between.
    pub fn apply(self, ledger: &mut Ledger, call: &Call, scope: &Scope) -> Result<Outcome, Error> {
        self.command.authorize(ledger, scope)?;
        if !self.epoch.is_empty() && self.epoch != ledger.epoch() {
            return Err(Refusal::EpochMismatch.into());
        }
        let space = self.command.space().to_owned();
        Ok(self.command.run(ledger, call, scope).map_err(|refusal| scope.redact_refusal(ledger, &space, refusal))?)
    }
}

impl Command {
    fn parse(request: Request) -> Result<Self, Refusal> {
        if let Request::CreatePool(proto::CreatePoolRequest { pool: Some(pool), .. })
        | Request::UpdatePool(proto::UpdatePoolRequest { pool: Some(pool), .. }) = &request
        {
            limits::selector_text(&pool.selector)?;
        }
        Ok(match request {
            Request::CreatePool(message) => Self::CreatePool(message.try_into()?),
            Request::UpdatePool(message) => {
                let mut request = UpdatePoolRequest::try_from(message)?;
                // No update changes the parent, and a caller that sends a pool back may have been shown a placeholder.
                request.spec.parent = None;
                Self::UpdatePool(request)
            }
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
            Self::CreatePool(request) => limits::pool(&request.spec),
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
            Self::Allocate(request) => &request.space,
            Self::Adopt(request) => &request.space,
            Self::Release(request) => &request.space,
            Self::UpdateAllocation(request) => &request.space,
            Self::Transfer(request) => &request.space,
        }
    }

    fn authorize(&self, ledger: &Ledger, scope: &Scope) -> Result<(), Denied> {
        let space = self.space();
        match self {
            Self::CreatePool(CreatePoolRequest { spec, .. }) => {
                scope.check_pool_and_parent(spec)?;
                scope.check_new_ranges(ledger, spec)
            }
            Self::UpdatePool(UpdatePoolRequest { spec, fields, .. }) => {
                scope.check_pool(space, &spec.name)?;
                // A pool that grows takes from its parent, or takes in the blocks that are held in its new ranges.
                let Some(current) = ledger.pool_spec(space, &spec.name) else { return Ok(()) };
                let is_new = |&range| !current.ranges.iter().any(|had| had.contains(range));
                if fields.contains(&PoolField::Ranges) && spec.ranges.iter().any(is_new) {
                    scope.check_parent(current)?;
                    scope.check_new_ranges(ledger, spec)?;
                }
                Ok(())
            }
            Self::DeletePool(request) => scope.check_pool(space, &request.name),
            Self::Allocate(request) => {
                let named =
                    request.blocks.iter().map(|block| &block.pool).chain([&request.pool, &request.fallback_pool]);
                named.flatten().try_for_each(|pool| scope.check_pool(space, pool))?;
                scope.check_owner(ledger, space, &request.owner)
            }
            Self::Adopt(request) => {
                scope.check_owner(ledger, space, &request.owner)?;
                scope.check_adoption(ledger, request)
            }
            Self::Release(request) => scope.check_owner(ledger, space, &request.owner),
            Self::UpdateAllocation(request) => scope.check_owner(ledger, space, &request.owner),
            Self::Transfer(request) => [&request.owner, &request.new_owner]
                .into_iter()
                .try_for_each(|owner| scope.check_owner(ledger, space, owner)),
        }
    }

    fn run(self, ledger: &mut Ledger, call: &Call, scope: &Scope) -> Result<Outcome, Refusal> {
        Ok(match self {
            Self::CreatePool(request) => Outcome::CreatePool(ledger.create_pool(call, request)?),
            Self::UpdatePool(request) => Outcome::UpdatePool(ledger.update_pool(call, request)?),
            Self::DeletePool(request) => {
                ledger.delete_pool(call, &request.space, &request.name, request.revision.as_ref())?;
                Outcome::DeletePool
            }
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
        match self {
            Self::CreatePool(saved) => {
                Response::CreatePool(proto::CreatePoolResponse { pool: pool(&saved), warnings: saved.warnings, epoch })
            }
            Self::UpdatePool(saved) => {
                Response::UpdatePool(proto::UpdatePoolResponse { pool: pool(&saved), warnings: saved.warnings, epoch })
            }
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
