//! The reads of one pool or one allocation.

use cidrd::{
    proto,
    wire::{decode_space, string, strings},
};

use super::{context::Context, error::Error, load::LargeReply};
use crate::ledger::limits;

const COOLING_BLOCKS_LISTED: usize = 50_000;

pub async fn pool(mut context: Context, message: proto::GetPoolRequest) -> Result<proto::GetPoolResponse, Error> {
    let (space, name) = (decode_space(&message.space), message.name.trim().to_owned());
    limits::pool_name(&space, &name)?;
    context.scope.check_pool(&space, &name)?;
    let (most, reply) =
        if message.list_cooling_blocks { (COOLING_BLOCKS_LISTED, LargeReply::PAGE) } else { (0, LargeReply::POOL) };
    context.reserve(reply).await?;
    let ((pool, cooling, subnets), epoch) = context
        .run(move |ledger, _, _| {
            let (pool, cooling) = (ledger.get_pool(&space, &name)?, ledger.cooling_in(&space, &name, most)?);
            Ok((pool, cooling, ledger.subnets_of_slice(&space, &name)?))
        })
        .await?;
    let subnets =
        subnets.into_iter().map(|(cidr, gateway)| proto::Subnet { cidr: cidr.to_string(), gateway: string(gateway) });
    let pool = Some(context.scope.show_pool(&pool));
    Ok(proto::GetPoolResponse { pool, epoch, cooling_blocks: strings(&cooling), subnets: subnets.collect() })
}

pub async fn allocation(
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
