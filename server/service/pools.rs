//! The operations on one pool.

use cidrd::{
    CreatePoolRequest, PoolField, UpdatePoolRequest, proto,
    wire::{decode_precondition, decode_space, strings},
};

use super::{
    context::{Change, Context},
    error::Error,
    load::LargeReply,
};
use crate::{
    access::{Denied, Scope},
    ledger::{Ledger, limits},
};

const COOLING_BLOCKS_LISTED: usize = 50_000;

pub async fn create(
    mut context: Context,
    message: proto::CreatePoolRequest,
) -> Result<proto::CreatePoolResponse, Error> {
    message.pool.iter().try_for_each(|pool| limits::selector_text(&pool.selector))?;
    let validate_only = message.validate_only;
    let request = CreatePoolRequest::try_from(message)?;
    limits::pool(&request.spec)?;
    context.scope.check_pool_and_parent(&request.spec)?;
    context.reserve(LargeReply::Pool).await?;
    let (saved, epoch) = context
        .change(
            Change::new(&request.spec.space, 0, "", validate_only),
            request,
            |scope, ledger, request| scope.check_new_ranges(ledger, &request.spec),
            |ledger, call, _, request| ledger.create_pool(call, request),
        )
        .await?;
    Ok(proto::CreatePoolResponse { pool: Some(context.scope.show_pool(&saved.pool)), warnings: saved.warnings, epoch })
}

pub async fn get(mut context: Context, message: proto::GetPoolRequest) -> Result<proto::GetPoolResponse, Error> {
    let (space, name) = pool_named(&context.scope, &message.space, &message.name)?;
    let (most, reply) =
        if message.list_cooling_blocks { (COOLING_BLOCKS_LISTED, LargeReply::Page) } else { (0, LargeReply::Pool) };
    context.reserve(reply).await?;
    let ((pool, cooling), epoch) = context
        .run(move |ledger, _, _| Ok((ledger.get_pool(&space, &name)?, ledger.cooling_in(&space, &name, most)?)))
        .await?;
    Ok(proto::GetPoolResponse { pool: Some(context.scope.show_pool(&pool)), epoch, cooling_blocks: strings(&cooling) })
}

pub async fn update(
    mut context: Context,
    message: proto::UpdatePoolRequest,
) -> Result<proto::UpdatePoolResponse, Error> {
    message.pool.iter().try_for_each(|pool| limits::selector_text(&pool.selector))?;
    let space = message.pool.as_ref().map_or("", |pool| &pool.space);
    let change = Change::new(space, message.revision, &message.epoch, message.validate_only);
    let mut request = UpdatePoolRequest::try_from(message)?;
    // No update changes the parent, and a caller that sends a pool back may have been shown a placeholder for it.
    request.spec.parent = None;
    limits::pool(&request.spec)?;
    context.scope.check_pool(&request.spec.space, &request.spec.name)?;
    context.reserve(LargeReply::Pool).await?;
    let (saved, epoch) = context
        .change(change, request, authorize_growth, |ledger, call, _, request| ledger.update_pool(call, request))
        .await?;
    Ok(proto::UpdatePoolResponse { pool: Some(context.scope.show_pool(&saved.pool)), warnings: saved.warnings, epoch })
}

/// A pool that grows takes from its parent, or takes in the blocks that are held in its new ranges.
fn authorize_growth(
    scope: &Scope,
    ledger: &Ledger,
    UpdatePoolRequest { spec, fields, .. }: &UpdatePoolRequest,
) -> Result<(), Denied> {
    let Some(current) = ledger.pool_spec(&spec.space, &spec.name) else { return Ok(()) };
    let is_new = |range| !current.ranges.iter().any(|had| had.contains(range));
    if fields.contains(&PoolField::Ranges) && spec.ranges.iter().copied().any(is_new) {
        scope.check_parent(current)?;
        scope.check_new_ranges(ledger, spec)?;
    }
    Ok(())
}

pub async fn delete(context: Context, message: proto::DeletePoolRequest) -> Result<proto::DeletePoolResponse, Error> {
    let (space, name) = pool_named(&context.scope, &message.space, &message.name)?;
    let ((), epoch) = context
        .change(
            Change::new(&space, message.revision, &message.epoch, message.validate_only),
            (space, name, decode_precondition(message.revision, &message.epoch)),
            |_, _, _| Ok(()),
            |ledger, call, _, (space, name, revision)| ledger.delete_pool(call, &space, &name, revision.as_ref()),
        )
        .await?;
    Ok(proto::DeletePoolResponse { epoch })
}

/// The space and name of a pool that the caller may use.
fn pool_named(scope: &Scope, space: &str, name: &str) -> Result<(String, String), Error> {
    let (space, name) = (decode_space(space), name.trim().to_owned());
    limits::pool_name(&space, &name)?;
    scope.check_pool(&space, &name)?;
    Ok((space, name))
}
