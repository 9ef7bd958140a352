//! Export and Import. Both do their long work away from the writer.

use std::time::SystemTime;

use cidrd::proto;
use futures::{StreamExt, stream, stream::BoxStream};
use tonic::{Status, Streaming};

use super::{Api, guard::TIMEOUT, off_thread};
use crate::{
    backup::{Exporter, Importer},
    engine::Unavailable,
    ledger::{Ledger, Refusal},
};

pub async fn export(
    api: &Api,
    scope: std::sync::Arc<crate::access::Scope>,
) -> Result<BoxStream<'static, Result<proto::ExportResponse, Status>>, Status> {
    let place = api.streams.clone().try_acquire_owned().map_err(|_| Unavailable::Overloaded)?;
    let ((backup, now), _) = api.run(|ledger, now| Ok((ledger.backup(), now))).await?;
    let backup = off_thread(move || scope.narrow(backup)).await?;
    let chunks = stream::try_unfold((Exporter::new(backup, now), place), |(mut exporter, place)| async move {
        Ok(off_thread(move || exporter.next().map(|data| (proto::ExportResponse { data }, (exporter, place)))).await?)
    });
    Ok(chunks.boxed())
}

pub async fn import(api: &Api, mut messages: Streaming<proto::ImportRequest>) -> Result<proto::ImportResponse, Status> {
    // Checked again at the end. This spares the caller a long upload.
    api.run(|ledger, _| if ledger.is_empty() { Ok(()) } else { Err(Refusal::StoreNotEmpty) }).await?;
    let (mut importer, mut validate_only) = (Importer::default(), None);
    let silent =
        |_| Status::from(Refusal::invalid("data", format!("nothing arrived for {TIMEOUT:?}; nothing was imported")));
    while let Some(message) = tokio::time::timeout(TIMEOUT, messages.message()).await.map_err(silent)?? {
        validate_only.get_or_insert(message.validate_only);
        importer = off_thread(move || importer.feed(&message.data).map(|()| importer)).await??;
    }
    let facts = off_thread(|| importer.finish(SystemTime::now())).await??;
    let (pools, allocations) = (facts.pools.len() as u64, facts.allocations.len() as u64);
    if validate_only == Some(true) {
        return Ok(proto::ImportResponse { pools, allocations, epoch: String::new() });
    }
    let ledger = off_thread(|| Ledger::new(facts)).await?;
    let epoch = ledger.epoch().to_owned();
    api.engine()?.replace(ledger).await??;
    tracing::info!(pools, allocations, epoch, "imported a backup; its pools are paused");
    Ok(proto::ImportResponse { pools, allocations, epoch })
}
