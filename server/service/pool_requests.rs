//! Parses the requests that change pools.

use cidrd::{ApplyPoolsRequest, CreatePoolRequest, DEFAULT_SPACE, UpdatePoolRequest, proto, wire::excerpt};

use crate::ledger::{Refusal, limits};

pub fn create(message: proto::CreatePoolRequest) -> Result<CreatePoolRequest, Refusal> {
    message.pool.iter().try_for_each(|pool| limits::selector_text(&pool.selector))?;
    Ok(message.try_into()?)
}

pub fn update(message: proto::UpdatePoolRequest) -> Result<UpdatePoolRequest, Refusal> {
    message.pool.iter().try_for_each(|pool| limits::selector_text(&pool.selector))?;
    let mut request = UpdatePoolRequest::try_from(message)?;
    // A caller that sends a pool back may have been shown a placeholder.
    request.spec.parent.take_if(|_| !request.reparent);
    Ok(request)
}

pub fn apply(message: proto::ApplyPoolsRequest) -> Result<ApplyPoolsRequest, Refusal> {
    let has_dry_run = message.create.iter().any(|it| it.validate_only)
        || message.update.iter().any(|it| it.validate_only)
        || message.delete.iter().any(|it| it.validate_only);
    if has_dry_run && !message.validate_only {
        return Err(Refusal::invalid("validate_only", "is for the whole request; set it there"));
    }
    let mut request = ApplyPoolsRequest::default();
    for message in message.create {
        let in_pool = naming(message.pool.as_ref());
        request.create.push(create(message).map_err(in_pool)?);
    }
    for message in message.update {
        let in_pool = naming(message.pool.as_ref());
        request.update.push(update(message).map_err(in_pool)?);
    }
    request.delete = message.delete.into_iter().map(Into::into).collect();
    Ok(request)
}

fn naming(pool: Option<&proto::Pool>) -> impl FnOnce(Refusal) -> Refusal + use<> {
    let (space, name) = pool.map(|pool| (excerpt(pool.space.trim()), excerpt(pool.name.trim()))).unwrap_or_default();
    move |refusal| refusal.in_pool(if space.is_empty() { DEFAULT_SPACE } else { &space }, &name)
}
