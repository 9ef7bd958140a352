//! Pools on the wire.

use super::*;
use crate::{
    Count, CreatePoolRequest, DeletePoolRequest, Management, Pool, PoolField, PoolKind, PoolSpec, Strategy,
    UpdatePoolRequest, Usage, parse_address,
};

pub(super) fn encode_kind(kind: Option<PoolKind>) -> i32 {
    i32::from(match kind {
        None => proto::PoolKind::Unspecified,
        Some(PoolKind::Blocks) => proto::PoolKind::Blocks,
        Some(PoolKind::Addresses) => proto::PoolKind::Addresses,
    })
}

pub(super) fn decode_kind(field: &'static str, number: i32) -> Result<Option<PoolKind>, FieldError> {
    Ok(match decode_enum(field, number)? {
        proto::PoolKind::Unspecified => None,
        proto::PoolKind::Blocks => Some(PoolKind::Blocks),
        proto::PoolKind::Addresses => Some(PoolKind::Addresses),
    })
}

impl Encode for PoolSpec {
    type Message = proto::Pool;

    fn encode(&self) -> proto::Pool {
        let Self {
            name,
            space,
            kind,
            ranges,
            ipv4_prefix_length,
            ipv6_prefix_length,
            exclusions,
            gateways,
            draining_ranges,
            draining,
            paused,
            strategy,
            cooldown,
            auto_select,
            selector,
            priority,
            parent,
            labels,
            management,
            description,
        } = self;
        proto::Pool {
            name: name.clone(),
            space: space.clone(),
            kind: encode_kind(Some(*kind)),
            ranges: strings(ranges),
            ipv4_prefix_length: ipv4_prefix_length.map(Into::into),
            ipv6_prefix_length: ipv6_prefix_length.map(Into::into),
            exclusions: strings(exclusions),
            gateways: strings(gateways),
            draining_ranges: strings(draining_ranges),
            draining: *draining,
            paused: *paused,
            strategy: i32::from(match strategy {
                Strategy::Rotate => proto::Strategy::Rotate,
                Strategy::Pack => proto::Strategy::Pack,
            }),
            cooldown: (!cooldown.is_zero()).then(|| encode_duration(*cooldown)),
            description: description.clone(),
            auto_select: *auto_select,
            selector: selector.to_string(),
            priority: *priority,
            parent: string(parent.as_ref()),
            labels: labels.into(),
            management: management.as_ref().map(|management| proto::Management {
                manager: management.manager.clone(),
                ranges: strings(&management.ranges),
                exclusions: strings(&management.exclusions),
            }),
            revision: 0,
            usage: Vec::new(),
        }
    }
}

impl TryFrom<proto::Pool> for PoolSpec {
    type Error = FieldError;

    fn try_from(pool: proto::Pool) -> Result<Self, FieldError> {
        let length = |field, length: Option<u32>| length.map(|length| decode_length(field, length)).transpose();
        let management = |management: proto::Management| {
            Ok(Management {
                manager: management.manager.trim().to_owned(),
                ranges: parse_each("management.ranges", &management.ranges, str::parse)?,
                exclusions: parse_each("management.exclusions", &management.exclusions, str::parse)?,
            })
        };
        Ok(Self {
            name: pool.name.trim().to_owned(),
            space: decode_space(&pool.space),
            kind: decode_kind("kind", pool.kind)?.unwrap_or_default(),
            ranges: parse_each("ranges", &pool.ranges, str::parse)?,
            ipv4_prefix_length: length("ipv4_prefix_length", pool.ipv4_prefix_length)?,
            ipv6_prefix_length: length("ipv6_prefix_length", pool.ipv6_prefix_length)?,
            exclusions: parse_each("exclusions", &pool.exclusions, str::parse)?,
            gateways: parse_each("gateways", &pool.gateways, parse_address)?,
            draining_ranges: parse_each("draining_ranges", &pool.draining_ranges, str::parse)?,
            draining: pool.draining,
            paused: pool.paused,
            strategy: match decode_enum("strategy", pool.strategy)? {
                proto::Strategy::Unspecified | proto::Strategy::Rotate => Strategy::Rotate,
                proto::Strategy::Pack => Strategy::Pack,
            },
            cooldown: decode_duration("cooldown", pool.cooldown)?.unwrap_or_default(),
            description: pool.description,
            auto_select: pool.auto_select,
            selector: parse("selector", &pool.selector)?,
            priority: pool.priority,
            parent: given(&pool.parent),
            labels: pool.labels.into_iter().collect(),
            management: pool.management.map(management).transpose()?,
        })
    }
}

impl Encode for Pool {
    type Message = proto::Pool;

    fn encode(&self) -> proto::Pool {
        let Self { spec, revision, usage } = self;
        let usage = usage.iter().map(|usage| proto::Usage {
            family: encode_family(Some(usage.family)),
            prefix_length: usage.prefix_length.into(),
            total: usage.total.to_string(),
            held: usage.held,
            free: usage.free.to_string(),
            cooling: usage.cooling,
            excluded: usage.excluded.to_string(),
            delegated: usage.delegated.to_string(),
            draining: usage.draining.to_string(),
            largest_free_block: string(usage.largest_free_block),
            conflicts: usage.conflicts,
        });
        proto::Pool { revision: revision.number(), usage: usage.collect(), ..spec.encode() }
    }
}

impl Decode for proto::Pool {
    type Value = Pool;

    fn decode(self, epoch: &str) -> Result<Pool, FieldError> {
        let count = |decimal: &str| required("usage", Count::parse(decimal));
        let usage = self.usage.iter().map(|usage| {
            Ok(Usage {
                family: required("usage.family", decode_family("usage.family", usage.family)?)?,
                prefix_length: decode_length("usage.prefix_length", usage.prefix_length)?,
                total: count(&usage.total)?,
                held: usage.held,
                free: count(&usage.free)?,
                cooling: usage.cooling,
                excluded: count(&usage.excluded)?,
                delegated: count(&usage.delegated)?,
                draining: count(&usage.draining)?,
                largest_free_block: parse_given("usage.largest_free_block", &usage.largest_free_block, decode_cidr)?,
                conflicts: usage.conflicts,
            })
        });
        let usage = usage.collect::<Result<_, FieldError>>()?;
        Ok(Pool { usage, revision: Revision::new(epoch, self.revision), spec: self.try_into()? })
    }
}

impl Encode for CreatePoolRequest {
    type Message = proto::CreatePoolRequest;

    fn encode(&self) -> Self::Message {
        let Self { spec, carve } = self;
        let carve = carve.iter().map(|&(family, length)| proto::Carve {
            family: encode_family(Some(family)),
            prefix_length: length.into(),
        });
        proto::CreatePoolRequest { pool: Some(spec.encode()), carve: carve.collect(), validate_only: false }
    }
}

impl TryFrom<proto::CreatePoolRequest> for CreatePoolRequest {
    type Error = FieldError;

    fn try_from(request: proto::CreatePoolRequest) -> Result<Self, FieldError> {
        let carve = request.carve.iter().map(|carve| {
            let family = required("carve.family", decode_family("carve.family", carve.family)?)?;
            Ok((family, decode_length("carve.prefix_length", carve.prefix_length)?))
        });
        let carve = carve.collect::<Result<_, FieldError>>()?;
        Ok(Self { spec: required("pool", request.pool)?.try_into()?, carve })
    }
}

impl Encode for DeletePoolRequest {
    type Message = proto::DeletePoolRequest;

    fn encode(&self) -> Self::Message {
        let Self { space, name, revision } = self.clone();
        let (revision, epoch) = encode_precondition(revision.as_ref());
        proto::DeletePoolRequest { space, name, revision, epoch, validate_only: false }
    }
}

impl From<proto::DeletePoolRequest> for DeletePoolRequest {
    fn from(request: proto::DeletePoolRequest) -> Self {
        let revision = decode_precondition(request.revision, &request.epoch);
        Self { space: decode_space(&request.space), name: request.name.trim().to_owned(), revision }
    }
}

impl Encode for UpdatePoolRequest {
    type Message = proto::UpdatePoolRequest;

    fn encode(&self) -> Self::Message {
        let Self { spec, fields, revision, allow_stranded_blocks } = self;
        let (revision, epoch) = encode_precondition(revision.as_ref());
        proto::UpdatePoolRequest {
            pool: Some(spec.encode()),
            update_mask: Some(prost_types::FieldMask { paths: strings(fields) }),
            revision,
            epoch,
            allow_stranded_blocks: *allow_stranded_blocks,
            validate_only: false,
        }
    }
}

impl TryFrom<proto::UpdatePoolRequest> for UpdatePoolRequest {
    type Error = FieldError;

    fn try_from(request: proto::UpdatePoolRequest) -> Result<Self, FieldError> {
        let paths = request.update_mask.unwrap_or_default().paths;
        if paths.is_empty() {
            return Err(FieldError::new("update_mask", "is required; name the fields to replace, such as \"ranges\""));
        }
        let named: Vec<PoolField> = parse_each("update_mask", &paths, str::parse)?;
        Ok(Self {
            spec: required("pool", request.pool)?.try_into()?,
            // Each once, however often it is named, since each is copied in the server's writer.
            fields: PoolField::ALL.iter().copied().filter(|field| named.contains(field)).collect(),
            revision: decode_precondition(request.revision, &request.epoch),
            allow_stranded_blocks: request.allow_stranded_blocks,
        })
    }
}
