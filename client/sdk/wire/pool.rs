//! Pools on the wire.

use super::*;
use crate::{Count, Management, Pool, PoolKind, PoolSpec, Strategy, Usage, parse_address};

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

impl Encode for Usage {
    type Message = proto::Usage;

    fn encode(&self) -> proto::Usage {
        proto::Usage {
            family: encode_family(Some(self.family)),
            prefix_length: self.prefix_length.into(),
            total: self.total.to_string(),
            held: self.held,
            free: self.free.to_string(),
            cooling: self.cooling,
            excluded: self.excluded.to_string(),
            delegated: self.delegated.to_string(),
            draining: self.draining.to_string(),
            largest_free_block: string(self.largest_free_block),
            conflicts: self.conflicts,
        }
    }
}

impl Encode for Pool {
    type Message = proto::Pool;

    fn encode(&self) -> proto::Pool {
        let Self { spec, revision, usage } = self;
        let usage = usage.iter().map(Encode::encode);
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
