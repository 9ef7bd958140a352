//! Makes the call that a decision asks for. There are no rules here.

use std::time::Duration;

use cidrd::{Allocation, Client, Filter, Operation, Outcome, Reason, ReleaseOutcome, SavedPool, wire::listed};
use futures::TryStreamExt;
use tokio::{sync::watch, time::timeout};
use tracing::info;

use crate::{
    kube::cluster::{ApiError, Cluster},
    resources::{
        pool::HOLDERS_SHOWN,
        step::{Call, Holders, Pass, Refusal},
    },
};

/// A caller with bounds is not shown every change, so its watch may never reach one.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Clients<'a> {
    pub cluster: &'a Cluster,
    pub server: &'a Client,
    /// The revision that the view of the server has reached.
    pub position: &'a watch::Sender<u64>,
}

pub enum Progress {
    /// The pass knows more, and is to decide again.
    Learnt,
    /// With the server's warnings.
    Written(Vec<String>),
    /// The decision rested on something that has changed.
    Outdated,
    ClusterFailed(ApiError),
    /// The server may come back with less than it had.
    ServerLost(cidrd::Error),
}

impl Clients<'_> {
    pub async fn call(self, call: Call, pass: &mut Pass) -> Progress {
        match self.try_call(call, pass).await {
            Ok(progress) => progress,
            Err(error) if error.is_unavailable() => Progress::ServerLost(error),
            Err(error) => match error.reason() {
                Reason::RevisionMismatch | Reason::UidConflict | Reason::AllocationNotFound => Progress::Outdated,
                reason => {
                    pass.refusals.push(Refusal { reason, message: error.to_string() });
                    Progress::Learnt
                }
            },
        }
    }

    async fn try_call(self, call: Call, pass: &mut Pass) -> Result<Progress, cidrd::Error> {
        match call {
            // A read that is refused counts as made, and its refusal is reported.
            Call::ReadPool { space, name } => *pass.pool.insert(None) = self.server.get_pool(&space, &name).await?,
            Call::ReadHoldersInPool { space, name } => {
                let holders = pass.holders.insert(Holders::default());
                let page = self.server.allocation_pages(Filter::space(space).pool(name)).try_next().await?;
                holders.allocations.extend(page.into_iter().flat_map(|page| page.items).take(HOLDERS_SHOWN));
            }
            Call::ReadHolders { space, blocks } => {
                let holders = pass.holders.insert(Holders { allocations: Vec::new(), has_withheld: true });
                let mut has_withheld = false;
                for block in blocks {
                    let found = self.server.lookup(&space, block, None).await?;
                    holders.allocations.extend(found.items);
                    has_withheld |= found.has_withheld;
                }
                holders.has_withheld = has_withheld;
            }
            Call::Write(seen, write) => {
                return Ok(match seen.write(self.cluster, write).await {
                    Ok(()) => Progress::Written(Vec::new()),
                    Err(error) if matches!(error.http_status(), Some(404 | 409)) => Progress::Outdated,
                    Err(error) => Progress::ClusterFailed(error),
                });
            }
            Call::Change { operations, rests_on } => {
                for seen in rests_on {
                    match seen.is_current(self.cluster).await {
                        Ok(true) => {}
                        Ok(false) => return Ok(Progress::Outdated),
                        Err(error) => return Ok(Progress::ClusterFailed(error)),
                    }
                }
                return self.change(operations).await;
            }
        }
        Ok(Progress::Learnt)
    }

    async fn change(self, operations: Vec<Operation>) -> Result<Progress, cidrd::Error> {
        let server = self.server;
        // By itself, an operation is refused in plainer words than in a transaction.
        let outcome = match <[Operation; 1]>::try_from(operations) {
            Ok([Operation::Allocate(request)]) => Some(Outcome::Allocate(server.allocate(request).await?)),
            Ok([Operation::Adopt(request)]) => Some(Outcome::Adopt(server.adopt(request).await?)),
            Ok([Operation::Release(request)]) => Some(Outcome::Release(server.release(request).await?)),
            Ok([Operation::CreatePool(request)]) => Some(Outcome::CreatePool(server.create_pool(request).await?)),
            Ok([Operation::UpdatePool(request)]) => Some(Outcome::UpdatePool(server.update_pool(request).await?)),
            Ok([Operation::DeletePool(request)]) => {
                server.delete_pool(&request.space, &request.name, request.revision.as_ref()).await?;
                info!(pool = request.name, "deleted the pool");
                None
            }
            Ok(one) => server.transact(one).await?.pop(),
            Err(several) => server.transact(several).await?.pop(),
        };
        let log = |held: &Allocation, what: &str| {
            info!(owner = held.owner, blocks = listed(held.cidrs()), "{what}");
            (held.revision.number(), Vec::new())
        };
        let (revision, warnings) = match outcome {
            Some(Outcome::Allocate(held)) => log(&held, "allocated"),
            Some(Outcome::Adopt(adopted)) => log(&adopted.allocation, "adopted"),
            Some(Outcome::UpdateAllocation(held)) => log(&held, "updated"),
            Some(Outcome::Release(ReleaseOutcome::Released(held))) => log(&held, "released"),
            Some(Outcome::CreatePool(saved) | Outcome::UpdatePool(saved)) => {
                let SavedPool { pool, warnings, .. } = saved;
                info!(pool = pool.spec.name, paused = pool.spec.paused, "saved the pool");
                (pool.revision.number(), warnings)
            }
            _ => (0, Vec::new()),
        };
        // So that the next decision about this object sees what this one did.
        timeout(LONGEST_CATCH_UP, self.position.subscribe().wait_for(|&at| at >= revision)).await.ok();
        Ok(Progress::Written(warnings))
    }
}
