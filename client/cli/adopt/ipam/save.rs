//! Sending a plan's changes to the server.

use std::collections::BTreeMap;

use cidrd::{
    AppliedPools, ApplyPoolsRequest, Client, CreatePoolRequest, DeletePoolRequest, Error, Operation, Outcome,
    PoolField, Reason, UpdatePoolRequest,
};

use super::{
    placeholder,
    plan::{Draft, Plan},
};
use crate::{adopt::report::Report, bulk::warn_of_parts, failure::Failure, session::Session, terminal::note};

/// Changes that have passed a dry run.
pub struct Checked<'a> {
    plan: &'a Plan<'a>,
    /// Each is one transaction.
    parts: Vec<Vec<&'a Draft>>,
}

pub async fn check<'a>(session: &Session, plan: &'a Plan<'a>, report: &mut Report<'_>) -> Result<Checked<'a>, Failure> {
    let (trial, changes) = (session.client.clone().validate_only(true), Vec::from_iter(plan.changes()));
    let (mut rest, mut parts, mut most) = (&changes[..], Vec::new(), ApplyPoolsRequest::MOST_POOLS);
    while let Some(first) = rest.first() {
        let (part, after) = rest.split_at(most.min(rest.len()));
        // A dry run does not see the parts before it. In address order, the parents that it lacks are those of its first pool.
        let parents = plan.lineage(first).skip(1).filter(|parent| parent.current.is_none());
        match apply(&trial, plan, &Vec::from_iter(parents.chain(part.iter().copied()))).await {
            Ok(applied) => {
                // The warnings are about granting, which a placeholder never does.
                for saved in applied.created.into_iter().filter(|it| !placeholder::is_untouched(&it.pool.spec)) {
                    let row = plan.named(&saved.pool.spec.space, &saved.pool.spec.name).and_then(|draft| draft.row);
                    saved.warnings.into_iter().for_each(|warning| report.warn(row.unwrap_or_default(), warning));
                }
                parts.push(part.to_vec());
                rest = after;
            }
            Err(error) if is_too_large(&error) && part.len() > 1 => most = part.len().div_ceil(2),
            Err(error) => {
                note("nothing was changed");
                return Err(located(error, plan, report));
            }
        }
    }
    warn_of_parts(parts.len());
    Ok(Checked { plan, parts })
}

impl Checked<'_> {
    pub async fn save(&self, session: &Session, report: &Report<'_>) -> Result<(), Failure> {
        let mut saved = 0;
        for part in self.parts.iter().filter(|_| !session.dry_run) {
            if let Err(error) = apply(&session.client, self.plan, part).await {
                let doubt =
                    if error.is_unavailable() { format!(", and perhaps {} more", part.len()) } else { String::new() };
                let total = self.plan.changes().count();
                note(format_args!("{saved} of {total} pool(s) were saved{doubt}; it is safe to run the command again"));
                return Err(located(error, self.plan, report));
            }
            saved += part.len();
        }
        Ok(())
    }
}

/// The server gives no draining addresses to an open pool. So a placeholder that gets a child, or is replaced, is first
/// reopened, within the transaction.
async fn apply(client: &Client, plan: &Plan<'_>, drafts: &[&Draft]) -> Result<AppliedPools, Error> {
    let parents = drafts.iter().filter(|it| it.current.is_none()).filter_map(|it| plan.lineage(it).nth(1));
    let placeholders = parents.map(|it| &it.spec).filter(|spec| placeholder::is_untouched(spec));
    let placeholders = BTreeMap::from_iter(placeholders.map(|spec| ((&spec.space, &spec.name), spec)));
    let replaced = Vec::from_iter(drafts.iter().flat_map(|it| &it.replaces));
    let request = request(drafts.iter().copied());
    if placeholders.is_empty() && replaced.is_empty() {
        return client.apply_pools(request).await;
    }
    let mut drain = ApplyPoolsRequest::default();
    drain
        .update
        .extend(placeholders.into_values().map(|spec| UpdatePoolRequest::new(spec.clone(), [PoolField::Draining])));
    let mut open = drain.clone();
    for placeholder in replaced {
        let mut update = UpdatePoolRequest::new(placeholder.spec.clone(), [PoolField::Draining]);
        // Its exclusions must still be those that were copied.
        update.revision = Some(placeholder.revision.clone());
        open.update.push(update);
    }
    open.update.iter_mut().for_each(|update| update.spec.draining = false);
    let drain = (!drain.update.is_empty()).then_some(drain);
    let outcomes = client.transact([open, request].into_iter().chain(drain).map(Operation::from)).await?;
    match outcomes.into_iter().nth(1) {
        Some(Outcome::ApplyPools(applied)) => Ok(applied),
        _ => Ok(AppliedPools::default()),
    }
}

fn request<'a>(drafts: impl Iterator<Item = &'a Draft>) -> ApplyPoolsRequest {
    let mut request = ApplyPoolsRequest::default();
    for Draft { spec, current, replaces, .. } in drafts {
        for placeholder in replaces {
            request.delete.push(DeletePoolRequest::new(&spec.space, &placeholder.spec.name));
        }
        match current {
            Some(current) => request.update.extend(UpdatePoolRequest::between(current, spec.clone())),
            None => {
                let mut create = CreatePoolRequest::from(spec.clone());
                create.absorb = true;
                request.create.push(create);
            }
        }
    }
    request
}

fn is_too_large(error: &Error) -> bool {
    error.reason() == Reason::LimitExceeded && error.metadata("in_pool").is_none()
}

fn located(error: Error, plan: &Plan, report: &Report) -> Failure {
    let row = || plan.named(error.metadata("in_space")?, error.metadata("in_pool")?)?.row;
    Failure::At(report.place(row()), error)
}
