//! ListVersions. Each version names the revision of the one before, so this reads no more history than it shows.

use cidrd::{proto, wire::decode_space};

use super::{context::Context, error::Error, history::latest, load::LargeReply};
use crate::{access::Scope, ledger::limits, store::history::start_revision};

const MOST_VERSIONS: usize = 20;

pub async fn list(
    mut context: Context,
    request: proto::ListVersionsRequest,
) -> Result<proto::ListVersionsResponse, Error> {
    let (space, owner) = (decode_space(&request.space), request.owner.trim().to_owned());
    limits::owner(&space, &owner, None)?;
    let ((held, revision), epoch) = context
        .run(move |ledger, scope, _| {
            scope.check_owner(ledger, &space, &owner)?;
            Ok((ledger.get_allocation(&space, &owner)?, ledger.log().revision().clone()))
        })
        .await?;
    context.reserve(LargeReply::HISTORY).await?;
    let views = context.engine.history();
    let read = move |scope: &Scope| {
        let (view, mut events, mut next) = (latest(&views, &revision)?, Vec::new(), Some(start_revision(&held)));
        while let Some(wanted) = next.filter(|_| events.len() < MOST_VERSIONS) {
            let (batch, _) = view.events_after(wanted.saturating_sub(1), &held.owner)?;
            let event = batch.iter().find(|event| event.revision.number() == wanted && scope.sees_event(event));
            let Some((event, change)) = event.and_then(|event| Some((event, event.allocation.as_ref()?))) else {
                break;
            };
            if (&change.subject().space, &change.subject().owner) != (&held.space, &held.owner) {
                break;
            }
            events.push(scope.show_event(event));
            next = change.before().map(|before| start_revision(before));
        }
        let allocation = Some(scope.show_allocation(&held));
        Ok(proto::ListVersionsResponse { allocation, events, revision: revision.number(), epoch })
    };
    context.off_thread(read).await?
}
