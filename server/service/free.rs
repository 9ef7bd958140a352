//! ListFreeBlocks.

use std::mem::take;

use cidrd::{Cidr, FreeQuery, proto, wire::Encode};

use super::{
    context::Context,
    error::Error,
    load::LargeReply,
    paging::{Pager, Position},
};
use crate::ledger::limits;

pub async fn list(
    mut context: Context,
    mut request: proto::ListFreeBlocksRequest,
) -> Result<proto::ListFreeBlocksResponse, Error> {
    let pager = Pager::new(take(&mut request.page_size), &take(&mut request.page_token), &request)?;
    let query = FreeQuery::try_from(request)?;
    limits::name("space", &query.space)?;
    context.scope.check_space(&query.space)?;
    if let Some(pool) = &query.pool {
        limits::name("pool", pool)?;
        context.scope.check_pool(&query.space, pool)?;
    }
    context.reserve(LargeReply::PAGE).await?;
    let (start, size) = (pager.start.block.map(Cidr::address), pager.size);
    let ((page, revision), epoch) = context
        .run(move |ledger, scope, _| {
            let page = ledger.free_blocks(&query, |pool| scope.has_pool(&query.space, pool), start, size)?;
            Ok((page, ledger.log().revision().clone()))
        })
        .await?;
    let next = page.end.map(|end| pager.token(&revision, Position::at(end.into(), "")));
    let blocks = page.blocks.iter().map(Encode::encode).collect();
    Ok(proto::ListFreeBlocksResponse {
        blocks,
        next_page_token: next.unwrap_or_default(),
        revision: revision.number(),
        epoch,
    })
}
