//! Export and Import. Both do their long work away from the writer.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use cidrd::{cidr_index::CidrIndex, proto};
use futures::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use tokio::{sync::mpsc, task::spawn_blocking, time::timeout};
use tokio_stream::wrappers::ReceiverStream;

use super::{context::Context, error::Error, load::TIMEOUT};
use crate::{
    access::Scope,
    backup::{Contents, Exporter, Importer},
    engine::Unavailable,
    ledger::{Backup, CoolingBlock, Ledger, Refusal},
};

/// An export that nobody reads for this long gives up its snapshot, and its place among the open exports.
const UNREAD_LIMIT: Duration = Duration::from_secs(120);

pub async fn export(
    context: Context,
    request: proto::ExportRequest,
) -> Result<impl Stream<Item = Result<proto::ExportResponse, Error>>, Error> {
    let (permit, scope) = (context.load.admit_export()?, context.scope.clone());
    // The part that a bounded caller sees would read as a whole history, in which nobody else held anything.
    scope.check(!request.history || scope.is_unbounded(), || {
        "export history, which needs a caller with no bounds".into()
    })?;
    let ((backup, now), _) = context.run(|ledger, _, now| Ok((ledger.backup(), now))).await?;
    let mut contents = context.off_thread(|_| visible_part(backup, scope)).await?;
    contents.history = request.history.then(|| context.engine.history());
    let partial = contents.is_partial;
    let chunks = Exporter::new(contents, now).inspect(move |_| _ = &permit);
    Ok(while_read(chunks, UNREAD_LIMIT).map(move |chunk| Ok(proto::ExportResponse { data: chunk??, partial })))
}

/// Runs an iterator on other threads, one item ahead of its reader, and drops it if the reader stalls.
fn while_read<T: Send + 'static>(
    mut items: impl Iterator<Item = T> + Send + 'static,
    patience: Duration,
) -> impl Stream<Item = Result<T, Error>> {
    let (sender, receiver) = mpsc::channel(1);
    let producer = tokio::spawn(async move {
        loop {
            let slot = timeout(patience, sender.reserve()).await.map_err(|_| Error::unread(patience))?;
            let (Ok(slot), Ok((item, rest))) = (slot, spawn_blocking(move || (items.next(), items)).await) else {
                return Err(Error::from(Unavailable::NotServing));
            };
            let Some(item) = item else { return Ok(()) };
            slot.send(item);
            items = rest;
        }
    });
    let failure = stream::once(producer)
        .filter_map(async |ended| ended.unwrap_or_else(|_| Err(Unavailable::NotServing.into())).err().map(Err));
    ReceiverStream::new(receiver).map(Ok).chain(failure)
}

/// What the caller may see of a backup, in a form that can still be imported.
fn visible_part(backup: Backup, scope: Arc<Scope>) -> Contents {
    if scope.is_unbounded() {
        return backup.into();
    }
    // Of the ranges around a block the innermost comes last, and of two equal ones the hidden one.
    let mut is_hidden = HashMap::<_, CidrIndex<bool>>::new();
    for pool in &backup.pools {
        let ranges = is_hidden.entry(pool.spec.space.clone()).or_default();
        pool.spec.ranges.iter().for_each(|&range| ranges.insert(range, !scope.sees_pool(pool)));
    }
    let sees_cooling = {
        let scope = scope.clone();
        move |block: &CoolingBlock| {
            let innermost = is_hidden.get(&block.space).and_then(|ranges| ranges.containing(block.cidr).last());
            scope.has_owner(&block.owner) && innermost.is_some_and(|(_, is_hidden)| !is_hidden)
        }
    };
    let is_whole = backup.pools.iter().all(|pool| scope.sees_pool(pool))
        && backup.allocations().all(|allocation| scope.sees(&allocation))
        && backup.cooling().all(|block| sees_cooling(&block));

    let mut contents = Contents::from(backup);
    contents.is_partial = !is_whole;
    contents.pools.retain(|pool| scope.sees_pool(pool));
    for pool in &mut contents.pools {
        if pool.spec.parent.as_ref().is_some_and(|parent| !scope.has_pool(&pool.spec.space, parent)) {
            Arc::make_mut(pool).spec.parent = None;
        }
    }
    contents.cursors.retain(|cursor| scope.has_pool(&cursor.space, &cursor.pool));
    contents.cooling = Box::new(contents.cooling.filter(sees_cooling));
    contents.allocations = Box::new(contents.allocations.filter_map(move |allocation| {
        let mut allocation = scope.sees(&allocation).then(|| Arc::unwrap_or_clone(allocation))?;
        for pool in allocation.blocks.iter_mut().flat_map(|block| [&mut block.pool, &mut block.former_pool]) {
            pool.take_if(|pool| !scope.has_pool(&allocation.space, pool));
        }
        Some(allocation.into())
    }));
    contents
}

pub async fn import(
    context: Context,
    mut messages: BoxStream<'static, Result<proto::ImportRequest, Error>>,
) -> Result<proto::ImportResponse, Error> {
    context.scope.check(context.scope.is_unbounded(), || "import, which needs an admin with no bounds".into())?;
    // Checked again at the end. This spares the caller a long upload.
    context.run(|ledger, _, _| if ledger.is_empty() { Ok(()) } else { Err(Refusal::StoreNotEmpty.into()) }).await?;
    let (mut importer, mut first_flags) = (Importer::default(), None);
    let silent = |_| Refusal::invalid("data", format!("nothing arrived for {TIMEOUT:?}; nothing was imported"));
    while let Some(message) = timeout(TIMEOUT, messages.try_next()).await.map_err(silent)?? {
        let proto::ImportRequest { data, validate_only, allow_partial } = message;
        let (is_dry_run, allows_partial) = *first_flags.get_or_insert((validate_only, allow_partial));
        if validate_only && !is_dry_run {
            return Err(
                Refusal::invalid("validate_only", "must be set in the first message; nothing was imported").into()
            );
        }
        importer.allows_partial = allows_partial;
        importer = context.off_thread(move |_| importer.feed(&data).map(|()| importer)).await??;
    }
    let partial = importer.is_partial();
    let (facts, history) = context.off_thread(|_| importer.finish(SystemTime::now())).await??;
    let (pools, allocations) = (facts.pools.len() as u64, facts.allocations.len() as u64);
    if let Some((true, _)) = first_flags {
        return Ok(proto::ImportResponse { pools, allocations, partial, epoch: String::new() });
    }
    let ledger = context.off_thread(|_| Ledger::new(facts)).await?;
    let epoch = ledger.epoch().to_owned();
    context.engine.replace(ledger, history).await??;
    tracing::info!(pools, allocations, partial, epoch, "imported a backup; its pools are paused");
    Ok(proto::ImportResponse { pools, allocations, partial, epoch })
}

#[tokio::test]
async fn an_export_that_is_not_read_is_dropped_and_ends_in_an_error() {
    let (snapshot, is_dropped) = tokio::sync::oneshot::channel::<()>();
    let unread = while_read((0..9).inspect(move |_| _ = &snapshot), Duration::from_millis(10));
    is_dropped.await.unwrap_err();
    let items: Vec<_> = unread.map(|item| item.map_err(|error| error.code)).collect().await;
    assert_eq!(items, [Ok(0), Err(tonic::Code::DeadlineExceeded)]);
    assert_eq!(while_read(0..3, UNREAD_LIMIT).try_collect::<Vec<_>>().await.unwrap(), [0, 1, 2]);
}
