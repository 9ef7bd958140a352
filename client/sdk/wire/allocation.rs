//! Allocations on the wire.

use super::{
    pool::{decode_kind, encode_kind},
    *,
};
use crate::{
    AdoptRequest, Adopted, AllocateRequest, Allocation, Block, BlockRequest, Conflict, Expiry, ReleaseOutcome,
    ReleaseRequest, TransferRequest, UpdateAllocationRequest, parse_address,
};

impl Encode for Allocation {
    type Message = proto::Allocation;

    fn encode(&self) -> proto::Allocation {
        let Self { space, owner, blocks, labels, uid, revision, created, description, expiry, history_start: _ } = self;
        let blocks =
            blocks.iter().map(|Block { cidr, pool, conflict, subnet, gateway, former_pool: _ }| proto::Block {
                cidr: cidr.to_string(),
                pool: string(pool.as_ref()),
                conflict: *conflict,
                subnet_prefix_length: subnet.map(|subnet| subnet.prefix_length().into()),
                gateway: string(*gateway),
            });
        proto::Allocation {
            owner: owner.clone(),
            space: space.clone(),
            blocks: blocks.collect(),
            labels: labels.into(),
            uid: string(uid.as_ref()),
            revision: revision.number(),
            create_time: Some((*created).into()),
            description: description.clone(),
            ttl: expiry.map(|expiry| encode_duration(expiry.ttl)),
            expire_time: expiry.map(|expiry| expiry.time.into()),
        }
    }
}

impl Decode for proto::Allocation {
    type Value = Allocation;

    fn decode(self, epoch: &str) -> Result<Allocation, FieldError> {
        let blocks = self.blocks.iter().map(|block| {
            let cidr = required("blocks.cidr", parse_given("blocks.cidr", &block.cidr, decode_cidr)?)?;
            let subnet = |length| Cidr::around(cidr.address(), u8::try_from(length).ok()?);
            Ok(Block {
                cidr,
                pool: given(&block.pool),
                conflict: block.conflict,
                subnet: block.subnet_prefix_length.and_then(subnet),
                gateway: parse_given("blocks.gateway", &block.gateway, parse_address)?,
                former_pool: None,
            })
        });
        let mut blocks = blocks.collect::<Result<Vec<_>, FieldError>>()?;
        // It has room for four, and a caller may keep many thousands.
        blocks.shrink_to_fit();
        let expiry = decode_duration("ttl", self.ttl)?.zip(decode_time("expire_time", self.expire_time)?);
        Ok(Allocation {
            description: self.description,
            expiry: expiry.map(|(ttl, time)| Expiry { ttl, time }),
            history_start: None,
            blocks,
            space: self.space,
            owner: self.owner,
            labels: self.labels.into_iter().collect(),
            uid: given(&self.uid),
            revision: Revision::new(epoch, self.revision),
            created: required("create_time", decode_time("create_time", self.create_time)?)?,
        })
    }
}

impl Encode for AllocateRequest {
    type Message = proto::AllocateRequest;

    fn encode(&self) -> Self::Message {
        let Self {
            space,
            owner,
            pool,
            blocks,
            labels,
            uid,
            revision,
            match_labels,
            match_kind,
            fallback_pool,
            avoid,
            ignore_cooldown,
            ttl,
            description,
        } = self;
        let (revision, epoch) = encode_precondition(revision.as_ref());
        let blocks = blocks.iter().map(|block| proto::BlockRequest {
            family: encode_family(block.family),
            prefix_length: block.prefix_length.map(Into::into),
            cidr: string(block.cidr),
            pool: string(block.pool.as_ref()),
        });
        proto::AllocateRequest {
            owner: owner.clone(),
            pool: string(pool.as_ref()),
            space: space.clone(),
            blocks: blocks.collect(),
            labels: labels.into(),
            uid: string(uid.as_ref()),
            revision,
            epoch,
            match_labels: match_labels.into(),
            match_kind: encode_kind(*match_kind),
            fallback_pool: string(fallback_pool.as_ref()),
            avoid: strings(avoid),
            ignore_cooldown: *ignore_cooldown,
            ttl: ttl.map(encode_duration),
            description: description.clone(),
            validate_only: false,
        }
    }
}

impl TryFrom<proto::AllocateRequest> for AllocateRequest {
    type Error = FieldError;

    fn try_from(request: proto::AllocateRequest) -> Result<Self, FieldError> {
        let blocks = request.blocks.iter().map(|block| {
            let length = block.prefix_length.map(|length| decode_length("blocks.prefix_length", length));
            Ok(BlockRequest {
                family: decode_family("blocks.family", block.family)?,
                prefix_length: length.transpose()?,
                cidr: parse_given("blocks.cidr", &block.cidr, Cidr::parse_block)?,
                pool: given(&block.pool),
            })
        });
        Ok(Self {
            blocks: blocks.collect::<Result<_, FieldError>>()?,
            space: decode_space(&request.space),
            owner: request.owner.trim().to_owned(),
            pool: given(&request.pool),
            labels: request.labels.into_iter().collect(),
            uid: given(&request.uid),
            revision: decode_precondition(request.revision, &request.epoch),
            match_labels: request.match_labels.into_iter().collect(),
            match_kind: decode_kind("match_kind", request.match_kind)?,
            fallback_pool: given(&request.fallback_pool),
            avoid: parse_each("avoid", &request.avoid, Cidr::parse_block)?,
            ignore_cooldown: request.ignore_cooldown,
            ttl: decode_duration("ttl", request.ttl)?,
            description: request.description,
        })
    }
}

impl Encode for AdoptRequest {
    type Message = proto::AdoptRequest;

    fn encode(&self) -> Self::Message {
        let Self { space, owner, blocks, labels, uid, revision, keep_held, refuse_overlap, ttl, description } = self;
        let (revision, epoch) = encode_precondition(revision.as_ref());
        proto::AdoptRequest {
            owner: owner.clone(),
            space: space.clone(),
            blocks: blocks.iter().map(|cidr| proto::AdoptedBlock { cidr: cidr.to_string() }).collect(),
            labels: labels.into(),
            uid: string(uid.as_ref()),
            revision,
            epoch,
            validate_only: false,
            keep_held: *keep_held,
            refuse_overlap: *refuse_overlap,
            ttl: ttl.map(encode_duration),
            description: description.clone(),
        }
    }
}

impl TryFrom<proto::AdoptRequest> for AdoptRequest {
    type Error = FieldError;

    fn try_from(request: proto::AdoptRequest) -> Result<Self, FieldError> {
        let cidrs: Vec<_> = request.blocks.into_iter().map(|block| block.cidr).collect();
        Ok(Self {
            space: decode_space(&request.space),
            owner: request.owner.trim().to_owned(),
            blocks: parse_each("blocks.cidr", &cidrs, Cidr::parse_block)?,
            labels: request.labels.into_iter().collect(),
            uid: given(&request.uid),
            revision: decode_precondition(request.revision, &request.epoch),
            keep_held: request.keep_held,
            refuse_overlap: request.refuse_overlap,
            ttl: decode_duration("ttl", request.ttl)?,
            description: request.description,
        })
    }
}

impl Adopted {
    #[doc(hidden)]
    pub fn new(allocation: Allocation, conflicts: impl IntoIterator<Item = (Cidr, String)>) -> Self {
        Self { allocation, conflicts: conflicts.into_iter().map(|(cidr, owner)| Conflict { owner, cidr }).collect() }
    }
}

impl Encode for Adopted {
    type Message = proto::AdoptResponse;

    fn encode(&self) -> Self::Message {
        let Self { allocation, conflicts } = self;
        let conflict =
            |Conflict { owner, cidr }: &Conflict| proto::Conflict { owner: owner.clone(), cidr: cidr.to_string() };
        proto::AdoptResponse {
            allocation: Some(allocation.encode()),
            conflicts: conflicts.iter().map(conflict).collect(),
            epoch: allocation.revision.epoch().to_owned(),
        }
    }
}

impl TryFrom<proto::AdoptResponse> for Adopted {
    type Error = FieldError;

    fn try_from(reply: proto::AdoptResponse) -> Result<Self, FieldError> {
        let conflicts = reply.conflicts.into_iter().map(|proto::Conflict { owner, cidr }| {
            Ok(Conflict { owner, cidr: decode_cidr(&cidr).map_err(|error| FieldError::new("conflicts", error))? })
        });
        Ok(Self {
            allocation: required("allocation", reply.allocation)?.decode(&reply.epoch)?,
            conflicts: conflicts.collect::<Result<_, FieldError>>()?,
        })
    }
}

impl Encode for ReleaseRequest {
    type Message = proto::ReleaseRequest;

    fn encode(&self) -> Self::Message {
        let Self { space, owner, uid, revision } = self;
        let (revision, epoch) = encode_precondition(revision.as_ref());
        let (owner, space, uid) = (owner.clone(), space.clone(), string(uid.as_ref()));
        proto::ReleaseRequest { owner, space, uid, revision, epoch, validate_only: false }
    }
}

impl From<proto::ReleaseRequest> for ReleaseRequest {
    fn from(request: proto::ReleaseRequest) -> Self {
        Self {
            space: decode_space(&request.space),
            owner: request.owner.trim().to_owned(),
            uid: given(&request.uid),
            revision: decode_precondition(request.revision, &request.epoch),
        }
    }
}

impl Encode for UpdateAllocationRequest {
    type Message = proto::UpdateAllocationRequest;

    fn encode(&self) -> Self::Message {
        let Self { space, owner, labels, description, ttl, uid, revision } = self.clone();
        let (revision, epoch) = encode_precondition(revision.as_ref());
        let named = [("labels", labels.is_some()), ("description", description.is_some()), ("ttl", ttl.is_some())];
        let paths = named.into_iter().filter(|(_, is_set)| *is_set).map(|(path, _)| path.to_owned()).collect();
        proto::UpdateAllocationRequest {
            owner,
            space,
            update_mask: Some(prost_types::FieldMask { paths }),
            labels: (&labels.unwrap_or_default()).into(),
            description: description.unwrap_or_default(),
            ttl: ttl.flatten().map(encode_duration),
            uid: string(uid),
            revision,
            epoch,
            validate_only: false,
        }
    }
}

impl TryFrom<proto::UpdateAllocationRequest> for UpdateAllocationRequest {
    type Error = FieldError;

    fn try_from(request: proto::UpdateAllocationRequest) -> Result<Self, FieldError> {
        let fields = [
            ("labels", !request.labels.is_empty()),
            ("description", !request.description.is_empty()),
            ("ttl", request.ttl.is_some()),
        ];
        let paths = request.update_mask.unwrap_or_default().paths;
        let is_named = |field: &str| paths.iter().any(|path| path.trim() == field);
        let problem = if paths.is_empty() {
            Some("is required; name any of labels, description and ttl".to_owned())
        } else if let Some(other) = paths.iter().find(|path| fields.iter().all(|(field, _)| *field != path.trim())) {
            Some(format!("{:?} is not one of: labels, description, ttl", excerpt(other)))
        } else {
            let unnamed = fields.into_iter().find(|&(field, is_given)| is_given && !is_named(field));
            unnamed.map(|(field, _)| format!("does not name {field}, which is given and would be ignored"))
        };
        if let Some(problem) = problem {
            return Err(FieldError::new("update_mask", problem));
        }
        Ok(Self {
            space: decode_space(&request.space),
            owner: request.owner.trim().to_owned(),
            labels: is_named("labels").then(|| request.labels.into_iter().collect()),
            description: is_named("description").then_some(request.description),
            ttl: is_named("ttl").then_some(decode_duration("ttl", request.ttl)?),
            uid: given(&request.uid),
            revision: decode_precondition(request.revision, &request.epoch),
        })
    }
}

impl Encode for TransferRequest {
    type Message = proto::TransferRequest;

    fn encode(&self) -> Self::Message {
        let Self { space, owner, new_owner, new_uid, ttl, uid, revision } = self.clone();
        let (revision, epoch) = encode_precondition(revision.as_ref());
        let (new_uid, uid, ttl) = (string(new_uid), string(uid), ttl.map(encode_duration));
        proto::TransferRequest { owner, new_owner, space, new_uid, ttl, uid, revision, epoch, validate_only: false }
    }
}

impl TryFrom<proto::TransferRequest> for TransferRequest {
    type Error = FieldError;

    fn try_from(request: proto::TransferRequest) -> Result<Self, FieldError> {
        Ok(Self {
            space: decode_space(&request.space),
            owner: request.owner.trim().to_owned(),
            new_owner: request.new_owner.trim().to_owned(),
            new_uid: given(&request.new_uid),
            ttl: decode_duration("ttl", request.ttl)?,
            uid: given(&request.uid),
            revision: decode_precondition(request.revision, &request.epoch),
        })
    }
}

impl Encode for ReleaseOutcome {
    type Message = proto::ReleaseResponse;

    fn encode(&self) -> Self::Message {
        let (outcome, allocation) = match self {
            Self::Released(freed) => (proto::ReleaseOutcome::Released, Some(freed)),
            Self::NotHeld => (proto::ReleaseOutcome::NotHeld, None),
            Self::Stale(held) => (proto::ReleaseOutcome::Stale, Some(held)),
        };
        proto::ReleaseResponse {
            outcome: outcome.into(),
            allocation: allocation.map(Encode::encode),
            epoch: string(allocation.map(|allocation| allocation.revision.epoch())),
        }
    }
}

impl TryFrom<proto::ReleaseResponse> for ReleaseOutcome {
    type Error = FieldError;

    fn try_from(reply: proto::ReleaseResponse) -> Result<Self, FieldError> {
        let allocation = || required("allocation", reply.allocation)?.decode(&reply.epoch);
        match decode_enum("outcome", reply.outcome)? {
            proto::ReleaseOutcome::Released => allocation().map(Self::Released),
            proto::ReleaseOutcome::NotHeld => Ok(Self::NotHeld),
            proto::ReleaseOutcome::Stale => allocation().map(Self::Stale),
            proto::ReleaseOutcome::Unspecified => required("outcome", None),
        }
    }
}
