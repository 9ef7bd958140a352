//! The stored messages. They are apart from the API's, so that either can change without the other.
//!
//! The store holds them as protobuf and a backup as JSON, so a tag or a field's name is for ever.

use std::time::{Duration, SystemTime};

use cidrd::{
    Block, CreatePoolRequest, Family, Management, Revision, parse_address,
    pool_document::PoolDocument,
    wire::{self, FieldError, decode_cidr, parse, parse_each, parse_given, required, string, strings},
};
use serde::{Deserialize, Serialize};

use crate::ledger;

type Labels = std::collections::BTreeMap<String, String>;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Meta {
    #[prost(uint32, tag = "1")]
    pub format_version: u32,
    #[prost(string, tag = "2")]
    pub epoch: String,
    #[prost(uint64, tag = "3")]
    pub generation: u64,
}

/// Rewritten by every change.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Head {
    #[prost(uint64, tag = "1")]
    pub revision: u64,
    /// The wrapping sum of the revisions of all pools and allocations: a lost or outdated record changes it.
    #[prost(fixed64, tag = "2")]
    pub revision_sum: u64,
}

impl Head {
    /// With nothing counted yet.
    pub fn at(revision: &Revision) -> Self {
        Self { revision: revision.number(), revision_sum: 0 }
    }

    pub fn count(&mut self, revision: &Revision) {
        self.revision_sum = self.revision_sum.wrapping_add(revision.number());
    }
}

/// How far the compaction of the allocations has come.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Compaction {
    /// The pages before this one are to go.
    #[prost(uint64, tag = "1")]
    pub first_kept: u64,
    /// The last allocation that was copied.
    #[prost(string, tag = "2")]
    pub space: String,
    #[prost(string, tag = "3")]
    pub owner: String,
    #[prost(bool, tag = "4")]
    pub has_copied_all: bool,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    #[prost(string, tag = "1")]
    space: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    kind: String,
    #[prost(string, repeated, tag = "4")]
    ranges: Vec<String>,
    #[prost(uint32, tag = "5")]
    ipv4_prefix_length: u32,
    #[prost(uint32, tag = "6")]
    ipv6_prefix_length: u32,
    #[prost(string, repeated, tag = "7")]
    exclusions: Vec<String>,
    #[prost(string, repeated, tag = "8")]
    gateways: Vec<String>,
    #[prost(string, repeated, tag = "9")]
    draining_ranges: Vec<String>,
    #[prost(bool, tag = "10")]
    draining: bool,
    #[prost(bool, tag = "11")]
    paused: bool,
    #[prost(string, tag = "12")]
    strategy: String,
    #[prost(uint64, tag = "13")]
    cooldown_nanos: u64,
    #[prost(bool, tag = "14")]
    auto_select: bool,
    #[prost(string, tag = "15")]
    selector: String,
    #[prost(sint32, tag = "16")]
    priority: i32,
    #[prost(string, optional, tag = "17")]
    parent: Option<String>,
    #[prost(btree_map = "string, string", tag = "18")]
    labels: Labels,
    #[prost(string, optional, tag = "19")]
    manager: Option<String>,
    #[prost(string, repeated, tag = "20")]
    managed_ranges: Vec<String>,
    #[prost(string, repeated, tag = "21")]
    managed_exclusions: Vec<String>,
    #[prost(uint64, tag = "22")]
    revision: u64,
    #[prost(string, tag = "23")]
    #[serde(skip_serializing_if = "String::is_empty")]
    description: String,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Allocation {
    #[prost(string, tag = "1")]
    space: String,
    #[prost(string, tag = "2")]
    owner: String,
    #[prost(message, repeated, tag = "3")]
    blocks: Vec<HeldBlock>,
    #[prost(btree_map = "string, string", tag = "4")]
    #[serde(skip_serializing_if = "Labels::is_empty")]
    labels: Labels,
    #[prost(string, optional, tag = "5")]
    #[serde(skip_serializing_if = "Option::is_none")]
    uid: Option<String>,
    #[prost(uint64, tag = "6")]
    revision: u64,
    #[prost(uint64, tag = "7")]
    created_unix_nanos: u64,
    #[prost(string, tag = "8")]
    #[serde(skip_serializing_if = "String::is_empty")]
    description: String,
    #[prost(message, optional, tag = "9")]
    #[serde(skip_serializing_if = "Option::is_none")]
    expiry: Option<Expiry>,
    #[prost(uint64, optional, tag = "10")]
    #[serde(skip_serializing_if = "Option::is_none")]
    history_start: Option<u64>,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Expiry {
    #[prost(uint64, tag = "1")]
    ttl_nanos: u64,
    #[prost(uint64, tag = "2")]
    unix_nanos: u64,
}

/// All but `cidr` is as it was when the record was written, which is what history shows.
#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HeldBlock {
    #[prost(string, tag = "1")]
    cidr: String,
    #[prost(string, optional, tag = "2")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pool: Option<String>,
    #[prost(bool, tag = "3")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    conflict: bool,
    #[prost(string, tag = "4")]
    #[serde(skip_serializing_if = "String::is_empty")]
    subnet: String,
    #[prost(string, tag = "5")]
    #[serde(skip_serializing_if = "String::is_empty")]
    gateway: String,
    #[prost(string, optional, tag = "6")]
    #[serde(skip_serializing_if = "Option::is_none")]
    former_pool: Option<String>,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cursor {
    #[prost(string, tag = "1")]
    space: String,
    #[prost(string, tag = "2")]
    pool: String,
    #[prost(string, tag = "3")]
    last: String,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cooling {
    #[prost(string, tag = "1")]
    space: String,
    #[prost(string, tag = "2")]
    cidr: String,
    #[prost(string, tag = "3")]
    owner: String,
    #[prost(uint64, tag = "4")]
    since_unix_nanos: u64,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Event {
    #[prost(uint64, tag = "1")]
    revision: u64,
    #[prost(uint64, tag = "2")]
    unix_nanos: u64,
    #[prost(string, tag = "3")]
    caller: String,
    #[prost(string, tag = "4")]
    kind: String,
    #[prost(message, optional, tag = "5")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) allocation: Option<Allocation>,
    #[prost(message, optional, tag = "6")]
    #[serde(skip_serializing_if = "Option::is_none")]
    replaced_allocation: Option<Allocation>,
    #[prost(message, optional, tag = "7")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pool: Option<Pool>,
    #[prost(message, optional, tag = "8")]
    #[serde(skip_serializing_if = "Option::is_none")]
    replaced_pool: Option<Pool>,
    #[prost(string, tag = "9")]
    #[serde(skip_serializing_if = "String::is_empty")]
    cause: String,
    #[prost(string, optional, tag = "10")]
    #[serde(skip_serializing_if = "Option::is_none")]
    other_owner: Option<String>,
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

pub fn unix_nanos(time: SystemTime) -> u64 {
    nanos(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

pub fn time(unix_nanos: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(unix_nanos)
}

fn cidr(field: &'static str, text: &str) -> Result<cidrd::Cidr, FieldError> {
    required(field, parse_given(field, text, decode_cidr)?)
}

impl From<&cidrd::Pool> for Pool {
    fn from(cidrd::Pool { spec, revision, .. }: &cidrd::Pool) -> Self {
        let [ipv4_prefix_length, ipv6_prefix_length] =
            [Family::Ipv4, Family::Ipv6].map(|it| spec.prefix_length(it).into());
        let PoolDocument {
            name,
            space,
            kind,
            parent,
            ranges,
            carve: _,
            ipv4_prefix_length: _,
            ipv6_prefix_length: _,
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
            labels,
            management,
            description,
        } = spec.clone().into();
        let managed = management.clone().unwrap_or_default();
        Self {
            space: string(space),
            name,
            kind: kind.to_string(),
            ranges: strings(&ranges),
            ipv4_prefix_length,
            ipv6_prefix_length,
            exclusions: strings(&exclusions),
            gateways: strings(&gateways),
            draining_ranges: strings(&draining_ranges.unwrap_or_default()),
            draining,
            paused: paused.unwrap_or_default(),
            strategy: strategy.to_string(),
            cooldown_nanos: nanos(cooldown),
            auto_select,
            selector: selector.to_string(),
            priority,
            parent,
            labels,
            description,
            manager: management.map(|management| management.manager),
            managed_ranges: strings(&managed.ranges),
            managed_exclusions: strings(&managed.exclusions),
            revision: revision.number(),
        }
    }
}

impl Pool {
    /// `epoch` is any revision of the store's epoch.
    pub fn restore(self, epoch: &Revision) -> Result<cidrd::Pool, FieldError> {
        let length = |length: u32| Some(length.try_into().unwrap_or(u8::MAX));
        let mut management = self.manager.map(Management::by);
        if let Some(management) = &mut management {
            management.ranges = parse_each("managed_ranges", &self.managed_ranges, decode_cidr)?;
            management.exclusions = parse_each("managed_exclusions", &self.managed_exclusions, str::parse)?;
        }
        let document = PoolDocument {
            name: self.name,
            space: Some(self.space),
            kind: parse("kind", &self.kind)?,
            parent: self.parent,
            ranges: parse_each("ranges", &self.ranges, decode_cidr)?.into(),
            carve: Vec::new(),
            ipv4_prefix_length: length(self.ipv4_prefix_length),
            ipv6_prefix_length: length(self.ipv6_prefix_length),
            exclusions: parse_each("exclusions", &self.exclusions, str::parse)?,
            gateways: parse_each("gateways", &self.gateways, parse_address)?,
            draining_ranges: Some(parse_each("draining_ranges", &self.draining_ranges, decode_cidr)?.into()),
            draining: self.draining,
            paused: Some(self.paused),
            strategy: parse("strategy", &self.strategy)?,
            cooldown: Duration::from_nanos(self.cooldown_nanos),
            auto_select: self.auto_select,
            selector: parse("selector", &self.selector)?,
            priority: self.priority,
            labels: self.labels,
            description: self.description,
            management,
        };
        Ok(cidrd::Pool::new(CreatePoolRequest::from(document).spec, epoch.with_number(self.revision)))
    }
}

impl From<&cidrd::Allocation> for Allocation {
    fn from(allocation: &cidrd::Allocation) -> Self {
        let blocks = allocation.blocks.iter().map(|block| HeldBlock {
            cidr: block.cidr.to_string(),
            pool: block.pool.clone(),
            former_pool: block.former_pool.clone(),
            conflict: block.conflict,
            subnet: string(block.subnet),
            gateway: string(block.gateway),
        });
        Self {
            space: allocation.space.clone(),
            owner: allocation.owner.clone(),
            blocks: blocks.collect(),
            labels: (&allocation.labels).into(),
            uid: allocation.uid.clone(),
            revision: allocation.revision.number(),
            created_unix_nanos: unix_nanos(allocation.created),
            description: allocation.description.clone(),
            expiry: allocation.expiry.map(|it| Expiry { ttl_nanos: nanos(it.ttl), unix_nanos: unix_nanos(it.time) }),
            history_start: allocation.history_start.map(Into::into),
        }
    }
}

impl Allocation {
    /// Says that the owner holds nothing.
    pub fn released(held: &cidrd::Allocation) -> Self {
        Self { space: held.space.clone(), owner: held.owner.clone(), ..Self::default() }
    }

    pub fn restore(self, epoch: &Revision) -> Result<cidrd::Allocation, FieldError> {
        let mut allocation = cidrd::Allocation::new(self.space, self.owner, time(self.created_unix_nanos));
        allocation.blocks.reserve_exact(self.blocks.len());
        for held in self.blocks {
            let mut block = Block::from(cidr("cidr", &held.cidr)?);
            block.pool = held.pool;
            block.former_pool = held.former_pool;
            block.conflict = held.conflict;
            block.subnet = parse_given("subnet", &held.subnet, decode_cidr)?;
            block.gateway = parse_given("gateway", &held.gateway, parse_address)?;
            allocation.blocks.push(block);
        }
        allocation.labels = self.labels.into_iter().collect();
        allocation.uid = self.uid;
        allocation.description = self.description;
        allocation.expiry =
            self.expiry.map(|it| cidrd::Expiry::new(Duration::from_nanos(it.ttl_nanos), time(it.unix_nanos)));
        allocation.history_start = self.history_start.and_then(|revision| revision.try_into().ok());
        allocation.revision = epoch.with_number(self.revision);
        Ok(allocation)
    }
}

impl From<&ledger::Cursor> for Cursor {
    fn from(cursor: &ledger::Cursor) -> Self {
        Self { space: cursor.space.clone(), pool: cursor.pool.clone(), last: cursor.last.to_string() }
    }
}

impl Cursor {
    pub fn restore(self) -> Result<ledger::Cursor, FieldError> {
        Ok(ledger::Cursor { last: cidr("last", &self.last)?, space: self.space, pool: self.pool })
    }
}

impl From<&ledger::CoolingBlock> for Cooling {
    fn from(block: &ledger::CoolingBlock) -> Self {
        let (space, owner) = (block.space.clone(), block.owner.clone());
        Self { space, owner, cidr: block.cidr.to_string(), since_unix_nanos: unix_nanos(block.since) }
    }
}

impl Cooling {
    pub fn restore(self) -> Result<ledger::CoolingBlock, FieldError> {
        let (cidr, since) = (cidr("cidr", &self.cidr)?, time(self.since_unix_nanos));
        Ok(ledger::CoolingBlock { space: self.space, owner: self.owner, cidr, since })
    }
}

impl From<&cidrd::Event> for Event {
    fn from(event: &cidrd::Event) -> Self {
        let (allocation, pool) = (event.allocation.as_ref(), event.pool.as_ref());
        Self {
            revision: event.revision.number(),
            unix_nanos: unix_nanos(event.time),
            caller: event.caller.clone(),
            kind: event.kind.to_string(),
            cause: string(event.cause),
            other_owner: event.other_owner.clone(),
            allocation: allocation.map(|change| change.subject().as_ref().into()),
            replaced_allocation: allocation.and_then(|change| change.replaced()).map(|before| before.as_ref().into()),
            pool: pool.map(|change| change.subject().as_ref().into()),
            replaced_pool: pool.and_then(|change| change.replaced()).map(|before| before.as_ref().into()),
        }
    }
}

impl Event {
    pub fn restore(self, epoch: &Revision) -> Result<cidrd::Event, FieldError> {
        let kind = parse("kind", &self.kind)?;
        let mut event = cidrd::Event::new(epoch.with_number(self.revision), time(self.unix_nanos), self.caller, kind);
        (event.cause, event.other_owner) = (parse_given("cause", &self.cause, str::parse)?, self.other_owner);
        event.allocation =
            wire::change(kind, self.allocation, self.replaced_allocation, |record| record.restore(epoch))?;
        event.pool = wire::change(kind, self.pool, self.replaced_pool, |record| record.restore(epoch))?;
        Ok(event)
    }
}
