//! The operations on one owner's allocation.

use cidrd::{
    AdoptRequest, AllocateRequest, ReleaseRequest, proto,
    wire::{Encode, decode_space},
};

use super::{
    context::{Change, Context},
    error::Error,
};
use crate::ledger::limits;

pub async fn allocate(context: Context, message: proto::AllocateRequest) -> Result<proto::AllocateResponse, Error> {
    let change = Change::new(&message.space, message.revision, &message.epoch, message.validate_only);
    let request = AllocateRequest::try_from(message)?;
    limits::allocate(&request)?;
    let named = request.blocks.iter().map(|block| &block.pool).chain([&request.pool, &request.fallback_pool]);
    named.flatten().try_for_each(|pool| context.scope.check_pool(&request.space, pool))?;
    let ((allocation, request), epoch) = context
        .change(
            change,
            request,
            |scope, ledger, request| scope.check_owner(ledger, &request.space, &request.owner),
            |ledger, call, scope, request| {
                Ok((ledger.allocate(call, &request, &|pool| scope.has_pool(&request.space, pool))?, request))
            },
        )
        .await?;
    let warnings = request.warnings(&allocation);
    Ok(proto::AllocateResponse { allocation: Some(context.scope.show_allocation(&allocation)), epoch, warnings })
}

pub async fn adopt(context: Context, message: proto::AdoptRequest) -> Result<proto::AdoptResponse, Error> {
    let change = Change::new(&message.space, message.revision, &message.epoch, message.validate_only);
    let request = AdoptRequest::try_from(message)?;
    limits::adopt(&request)?;
    let (adopted, _) = context
        .change(
            change,
            request,
            |scope, ledger, request| {
                scope.check_owner(ledger, &request.space, &request.owner)?;
                scope.check_adoption(ledger, request)
            },
            |ledger, call, scope, request| {
                let mut adopted = ledger.adopt(call, &request)?;
                let withheld =
                    adopted.conflicts.iter_mut().filter(|it| !scope.sees_holder(ledger, &request.space, &it.owner));
                withheld.for_each(|conflict| conflict.owner.clear());
                Ok(adopted)
            },
        )
        .await?;
    let mut reply = adopted.encode();
    reply.allocation.iter_mut().for_each(|allocation| context.scope.redact_allocation(allocation));
    Ok(reply)
}

pub async fn release(context: Context, message: proto::ReleaseRequest) -> Result<proto::ReleaseResponse, Error> {
    let change = Change::new(&message.space, message.revision, &message.epoch, message.validate_only);
    let request = ReleaseRequest::from(message);
    limits::release(&request)?;
    let (outcome, epoch) = context
        .change(
            change,
            request,
            |scope, ledger, request| scope.check_owner(ledger, &request.space, &request.owner),
            |ledger, call, _, request| Ok(ledger.release(call, &request)),
        )
        .await?;
    let mut reply = proto::ReleaseResponse { epoch, ..outcome.encode() };
    reply.allocation.iter_mut().for_each(|allocation| context.scope.redact_allocation(allocation));
    Ok(reply)
}

pub async fn get(
    context: Context,
    message: proto::GetAllocationRequest,
) -> Result<proto::GetAllocationResponse, Error> {
    let (space, owner) = (decode_space(&message.space), message.owner.trim().to_owned());
    limits::owner(&space, &owner, None)?;
    let (allocation, epoch) = context
        .run(move |ledger, scope, _| {
            scope.check_owner(ledger, &space, &owner)?;
            Ok(ledger.get_allocation(&space, &owner)?)
        })
        .await?;
    Ok(proto::GetAllocationResponse { allocation: Some(context.scope.show_allocation(&allocation)), epoch })
}
