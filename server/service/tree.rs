//! ListSpaces, GetTree and GetMap: the plan as people look at it.

use std::mem::take;

use cidrd::{
    OUT_OF_SCOPE, proto,
    wire::{Encode, decode_cidr, decode_space, given, parse_given, required},
};

use super::{
    context::Context,
    error::Error,
    forecast::Forecaster,
    load::LargeReply,
    paging::{Pager, Position},
};
use crate::ledger::{Cell, CellState, MOST_DAYS, TreeQuery, limits};

const MOST_SPACES: usize = 1000;

pub async fn spaces(context: Context, _: proto::ListSpacesRequest) -> Result<proto::ListSpacesResponse, Error> {
    let (spaces, _) = context
        .run(|ledger, scope, _| {
            let seen = ledger.spaces().filter_map(|(space, mut pools)| {
                let has_a_pool = !scope.has_pool_bound() || pools.any(|pool| scope.has_pool(space, pool));
                (scope.check_space(space).is_ok() && has_a_pool).then(|| space.to_owned())
            });
            Ok(seen.take(MOST_SPACES).collect())
        })
        .await?;
    Ok(proto::ListSpacesResponse { spaces })
}

pub async fn get(mut context: Context, mut request: proto::GetTreeRequest) -> Result<proto::GetTreeResponse, Error> {
    let pager = Pager::new(take(&mut request.page_size), &take(&mut request.page_token), &request)?;
    let (space, pool) = (decode_space(&request.space), given(&request.pool));
    limits::name("space", &space)?;
    context.scope.check_space(&space)?;
    if let Some(pool) = &pool {
        limits::name("pool", pool)?;
        context.scope.check_pool(&space, pool)?;
    }
    let (forecaster, revision) = Forecaster::caught_up(&mut context, None, None).await?;
    let (after, most, has_top) = (pager.start.block, pager.size, pool.is_some());
    let (tree, epoch) = context
        .run(move |ledger, scope, _| {
            let is_bounded = scope.has_pool_bound();
            let query = TreeQuery { space: &space, pool: pool.as_deref(), after, most, is_bounded };
            Ok(ledger.tree(&query, |pool| scope.has_pool(&space, pool))?)
        })
        .await?;
    let next_page_token = tree.end.map(|end| pager.token(&revision, Position::at(end, ""))).unwrap_or_default();
    let show = move |scope: &crate::access::Scope| {
        let pools = Vec::from_iter(tree.rows.iter().map(|row| &row.pool));
        let mut forecasts = forecaster.iter().flat_map(|it| it.forecasts(&pools, MOST_DAYS));
        let rows = tree.rows.iter().map(|row| proto::TreeRow {
            pool: Some(scope.show_pool(&row.pool)),
            depth: row.depth,
            collapsed: row.is_collapsed,
            forecasts: forecasts.by_ref().take(row.pool.usage.len()).map(|it| it.encode()).collect(),
        });
        let top = forecaster.as_ref().zip(pools.first().filter(|_| has_top));
        let past_use = top.into_iter().flat_map(|(forecaster, pool)| forecaster.past_use(pool));
        let past_use = past_use.map(|(usage, blocks)| proto::PastUse { family: usage.encode().family, blocks });
        let (rows, past_use, ancestors) = (rows.collect(), past_use.collect(), tree.ancestors.clone());
        proto::GetTreeResponse { rows, next_page_token, revision: revision.number(), epoch, ancestors, past_use }
    };
    Ok(context.off_thread(show).await?)
}

pub async fn map(mut context: Context, request: proto::GetMapRequest) -> Result<proto::GetMapResponse, Error> {
    let (space, pool) = (decode_space(&request.space), request.pool.trim().to_owned());
    limits::pool_name(&space, &pool)?;
    context.scope.check_pool(&space, &pool)?;
    let window = required("window", parse_given("window", &request.window, decode_cidr)?)?;
    context.reserve(LargeReply::POOL).await?;
    let ((cells, revision), epoch) = context
        .run(move |ledger, scope, _| {
            let show = |Cell { cidr, state, first, has_more }| {
                let covered = first.as_ref().is_some_and(|(block, _)| block.contains(cidr));
                let is_seen = |name: &str| match state {
                    CellState::Child => scope.has_pool(&space, name),
                    _ => scope.is_unbounded() || scope.sees_holder(ledger, &space, name),
                };
                let name = first.map(|(_, name)| if is_seen(&name) { name } else { OUT_OF_SCOPE.into() });
                let (cidr, state) = (cidr.to_string(), encode(state).into());
                proto::MapCell { cidr, state, name: name.unwrap_or_default(), more: has_more, covered }
            };
            Ok((ledger.map(&space, &pool, window)?.into_iter().map(show).collect(), ledger.log().revision().number()))
        })
        .await?;
    Ok(proto::GetMapResponse { cells, revision, epoch })
}

fn encode(state: CellState) -> proto::CellState {
    match state {
        CellState::Outside => proto::CellState::Outside,
        CellState::Child => proto::CellState::Child,
        CellState::Conflict => proto::CellState::Conflict,
        CellState::Held => proto::CellState::Held,
        CellState::PartlyHeld => proto::CellState::PartlyHeld,
        CellState::Cooling => proto::CellState::Cooling,
        CellState::Free => proto::CellState::Free,
        CellState::Draining => proto::CellState::Draining,
        CellState::Excluded => proto::CellState::Excluded,
    }
}
