//! Allocations on the wire.

use super::{
    pool::{decode_kind, encode_kind},
    *,
};
use crate::{
    AdoptRequest, Adopted, AllocateRequest, Allocation, Block, BlockRequest, Conflict, ReleaseOutcome, ReleaseRequest,
    parse_address,
};

impl Encode for Allocation {
    type Message = proto::Allocation;

    fn encode(&self) -> proto::Allocation {
        let Self { space, owner, blocks, labels, uid, revision, created } = self;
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
        Ok(Allocation {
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
        let Self { space, owner, pool, blocks, labels, uid, revision, match_labels, match_kind, fallback_pool, avoid } =
            self;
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
        })
    }
}

impl Encode for AdoptRequest {
    type Message = proto::AdoptRequest;

    fn encode(&self) -> Self::Message {
        let Self { space, owner, blocks, labels, uid, revision, keep_held, refuse_overlap } = self;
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
