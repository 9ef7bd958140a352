//! Events and filters on the wire.

use std::sync::Arc;

use super::*;
use crate::{Cause, Change, Event, EventKind, Filter};

impl Encode for Event {
    type Message = proto::Event;

    fn encode(&self) -> proto::Event {
        let Self { revision, time, caller, kind, allocation, pool, cause, other_owner } = self;
        let cause = match cause {
            None => proto::Cause::Unspecified,
            Some(Cause::Expired) => proto::Cause::Expired,
            Some(Cause::Updated) => proto::Cause::Updated,
            Some(Cause::Transferred) => proto::Cause::Transferred,
            Some(Cause::Moved) => proto::Cause::Moved,
            Some(Cause::MadePool) => proto::Cause::MadePool,
        };
        let kind = match kind {
            EventKind::PoolCreated => proto::EventType::PoolCreated,
            EventKind::PoolUpdated => proto::EventType::PoolUpdated,
            EventKind::PoolDeleted => proto::EventType::PoolDeleted,
            EventKind::Allocated => proto::EventType::Allocated,
            EventKind::Adopted => proto::EventType::Adopted,
            EventKind::Released => proto::EventType::Released,
        };
        proto::Event {
            revision: revision.number(),
            time: Some((*time).into()),
            caller: caller.clone(),
            r#type: kind.into(),
            cause: cause.into(),
            other_owner: string(other_owner.as_ref()),
            allocation: allocation.as_ref().map(|change| change.subject().encode()),
            previous_allocation: allocation.as_ref().and_then(Change::replaced).map(|before| before.encode()),
            pool: pool.as_ref().map(|change| change.subject().encode()),
            previous_pool: pool.as_ref().and_then(Change::replaced).map(|before| before.encode()),
        }
    }
}

impl Decode for proto::Event {
    type Value = Event;

    fn decode(self, epoch: &str) -> Result<Event, FieldError> {
        let kind = match decode_enum("type", self.r#type)? {
            proto::EventType::PoolCreated => EventKind::PoolCreated,
            proto::EventType::PoolUpdated => EventKind::PoolUpdated,
            proto::EventType::PoolDeleted => EventKind::PoolDeleted,
            proto::EventType::Allocated => EventKind::Allocated,
            proto::EventType::Adopted => EventKind::Adopted,
            proto::EventType::Released => EventKind::Released,
            proto::EventType::Unspecified => return required("type", None),
        };
        // A cause that this version does not know reads as none, since the type alone says what changed.
        let cause = match self.cause() {
            proto::Cause::Unspecified => None,
            proto::Cause::Expired => Some(Cause::Expired),
            proto::Cause::Updated => Some(Cause::Updated),
            proto::Cause::Transferred => Some(Cause::Transferred),
            proto::Cause::Moved => Some(Cause::Moved),
            proto::Cause::MadePool => Some(Cause::MadePool),
        };
        Ok(Event {
            cause,
            other_owner: given(&self.other_owner),
            revision: Revision::new(epoch, self.revision),
            time: required("time", decode_time("time", self.time)?)?,
            caller: self.caller,
            kind,
            allocation: change(kind, self.allocation, self.previous_allocation, |message| message.decode(epoch))?,
            pool: change(kind, self.pool, self.previous_pool, |message| message.decode(epoch))?,
        })
    }
}

/// Rebuilds a change from its subject and what that replaced.
pub fn change<M, T, E>(
    kind: EventKind,
    subject: Option<M>,
    replaced: Option<M>,
    decode: impl Fn(M) -> Result<T, E>,
) -> Result<Option<Change<T>>, E> {
    let Some(subject) = subject else { return Ok(None) };
    let subject = Arc::new(decode(subject)?);
    Ok(Some(match kind {
        EventKind::Released | EventKind::PoolDeleted => Change::Removed(subject),
        _ => Change::replacing(replaced.map(decode).transpose()?.map(Arc::new), subject),
    }))
}

impl From<&Filter> for proto::WatchRequest {
    fn from(filter: &Filter) -> Self {
        Self {
            space: string(filter.space.as_ref()),
            all_spaces: filter.space.is_none(),
            pool: string(filter.pool.as_ref()),
            owner: string(filter.owner.as_ref()),
            owner_prefix: string(filter.owner_prefix.as_ref()),
            selector: filter.selector.to_string(),
            address: string(filter.address),
            ..Self::default()
        }
    }
}

impl TryFrom<&proto::WatchRequest> for Filter {
    type Error = FieldError;

    fn try_from(request: &proto::WatchRequest) -> Result<Self, FieldError> {
        if request.all_spaces && given(&request.space).is_some() {
            return Err(FieldError::new("space", "cannot be given with all_spaces"));
        }
        Ok(Self {
            space: (!request.all_spaces).then(|| decode_space(&request.space)),
            pool: given(&request.pool),
            owner: given(&request.owner),
            owner_prefix: given(&request.owner_prefix),
            selector: parse("selector", &request.selector)?,
            address: parse_given("address", &request.address, Cidr::parse_block)?,
        })
    }
}
