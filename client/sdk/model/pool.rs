//! Pools: ranges to grant from, and the rules for doing so.

use std::{net::IpAddr, time::Duration};

use crate::{Cidr, Count, DEFAULT_SPACE, Family, Labels, Revision, Selector, Span, model::text::word_enum};

word_enum! {
    /// What a pool grants.
    #[derive(Default)]
    #[non_exhaustive]
    PoolKind {
        /// Aligned blocks, such as a /24 for each Node.
        #[default]
        Blocks = "blocks",
        /// Single addresses, but no gateway, network or broadcast address.
        Addresses = "addresses",
    }
}

word_enum! {
    /// How a pool chooses among its free blocks.
    #[derive(Default)]
    #[non_exhaustive]
    Strategy {
        /// Continues after the last grant, so a freed block is reused last.
        #[default]
        Rotate = "rotate",
        /// Takes the smallest hole that fits, so large blocks stay whole.
        Pack = "pack",
    }
}

/// A pool's settings.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolSpec {
    /// Unique in its space.
    pub name: String,
    /// The routing domain.
    pub space: String,
    /// Blocks or single addresses.
    pub kind: PoolKind,
    /// What to grant from. A block lies within one range.
    pub ranges: Vec<Cidr>,
    /// The default IPv4 block size; see [`Self::prefix_length`].
    pub ipv4_prefix_length: Option<u8>,
    /// The default IPv6 block size; see [`Self::prefix_length`].
    pub ipv6_prefix_length: Option<u8>,
    /// What no new grant overlaps, here or in a child pool.
    pub exclusions: Vec<Span>,
    /// For an address pool: at most one for each range; see [`Self::gateways_by_range`].
    pub gateways: Vec<IpAddr>,
    /// Those of `ranges` that make no new grants.
    pub draining_ranges: Vec<Cidr>,
    /// Makes no new grants, and is passed over when the server chooses a pool.
    pub draining: bool,
    /// Makes no new grants until it is resumed. Restored pools start paused.
    pub paused: bool,
    /// How to choose among free blocks.
    pub strategy: Strategy,
    /// For this long, a freed block goes only to its last owner.
    pub cooldown: Duration,
    /// May be chosen for requests that name no pool.
    pub auto_select: bool,
    /// The requests that it may be chosen for.
    pub selector: Selector,
    /// Higher is chosen first.
    pub priority: i32,
    /// The pool that the ranges are carved from.
    pub parent: Option<String>,
    /// The pool's own labels.
    pub labels: Labels,
    /// Set when a program keeps the pool in line with its own settings.
    pub management: Option<Management>,
    /// Free text.
    pub description: String,
}

impl PoolSpec {
    /// A pool of blocks in the default space, with the default sizes.
    pub fn new(name: impl Into<String>, ranges: impl IntoIterator<Item = Cidr>) -> Self {
        let ranges = ranges.into_iter().collect();
        Self { name: name.into(), space: DEFAULT_SPACE.to_owned(), ranges, ..Self::default() }
    }

    /// The default block size: as set, or else /24 and /64, or a single address in an address pool.
    pub fn prefix_length(&self, family: Family) -> u8 {
        let (set, usual) = match family {
            Family::Ipv4 => (self.ipv4_prefix_length, 24),
            Family::Ipv6 => (self.ipv6_prefix_length, 64),
        };
        set.unwrap_or(if self.kind == PoolKind::Addresses { family.width() } else { usual })
    }

    /// Sets the default block size of a family.
    pub fn set_prefix_length(&mut self, family: Family, length: u8) {
        match family {
            Family::Ipv4 => self.ipv4_prefix_length = Some(length),
            Family::Ipv6 => self.ipv6_prefix_length = Some(length),
        }
    }

    /// The families that have a range, IPv4 first.
    pub fn families(&self) -> impl Iterator<Item = Family> {
        Family::ALL.iter().copied().filter(|&family| self.ranges.iter().any(|range| range.family() == family))
    }

    /// The ranges that are not draining.
    pub fn open_ranges(&self) -> impl Iterator<Item = Cidr> {
        self.ranges.iter().copied().filter(|range| !self.draining_ranges.contains(range))
    }

    /// Each range that has a gateway, with that gateway.
    ///
    /// A gateway inside a range is that range's. Gateways outside every range, such as `fe80::1`, serve the other
    /// ranges of their family: one serves them all, and several are paired with them in order.
    pub fn gateways_by_range(&self) -> impl Iterator<Item = (Cidr, IpAddr)> {
        let inside = self.ranges.iter().filter_map(|&range| Some((range, self.gateway_inside(range)?)));
        let outside = Family::ALL.iter().flat_map(|&family| {
            self.ranges_without_gateway(family).zip(self.outside_gateways(family).into_iter().cycle())
        });
        inside.chain(outside)
    }

    fn gateway_inside(&self, range: Cidr) -> Option<IpAddr> {
        self.gateways.iter().copied().find(|&gateway| range.contains(gateway.into()))
    }

    /// The gateways of a family that lie in none of the ranges.
    #[doc(hidden)]
    pub fn outside_gateways(&self, family: Family) -> Vec<IpAddr> {
        let of_family = self.gateways.iter().copied().filter(|&gateway| Family::of(gateway) == family);
        of_family.filter(|&gateway| !self.ranges.iter().any(|range| range.contains(gateway.into()))).collect()
    }

    /// The ranges of a family that have no gateway inside them.
    #[doc(hidden)]
    pub fn ranges_without_gateway(&self, family: Family) -> impl Iterator<Item = Cidr> {
        self.ranges
            .iter()
            .copied()
            .filter(move |&range| range.family() == family && self.gateway_inside(range).is_none())
    }

    /// What an address pool never grants: gateways, and network and IPv4 broadcast addresses.
    pub fn reserved_addresses(&self) -> impl Iterator<Item = IpAddr> {
        // Point-to-point links (RFC 3021, RFC 6164) and single addresses use all that they have.
        let is_subnet = |range: &&Cidr| range.prefix_length() < range.family().width() - 1;
        let subnets = self.ranges.iter().filter(|_| self.kind == PoolKind::Addresses).filter(is_subnet);
        let edges = subnets.flat_map(|subnet| {
            let broadcast = (subnet.family() == Family::Ipv4).then(|| subnet.last_address());
            broadcast.into_iter().chain([subnet.address()])
        });
        edges.chain(self.gateways.iter().copied())
    }

    /// The fields in which `other` differs: the mask that turns this pool into it.
    pub fn differences(&self, other: &Self) -> Vec<PoolField> {
        PoolField::ALL.iter().copied().filter(|field| field.differs(self, other)).collect()
    }

    /// Takes one field from `source`.
    pub fn copy_field(&mut self, field: PoolField, source: &Self) {
        field.copy(source, self);
    }
}

macro_rules! pool_fields {
    ($($variant:ident $field:ident $word:literal,)+) => {
        word_enum! {
            /// A setting that an update can change.
            #[non_exhaustive]
            PoolField { $($variant = $word,)+ }
        }

        impl PoolField {
            fn copy(self, from: &PoolSpec, to: &mut PoolSpec) {
                // A new field must be listed below, or here among those that never change.
                let PoolSpec { name: _, space: _, kind: _, parent: _, $($field,)+ } = from;
                match self {
                    $(Self::$variant => to.$field.clone_from($field),)+
                }
            }

            fn differs(self, a: &PoolSpec, b: &PoolSpec) -> bool {
                match self {
                    Self::Ipv4PrefixLength if a.prefix_length(Family::Ipv4) == b.prefix_length(Family::Ipv4) => false,
                    Self::Ipv6PrefixLength if a.prefix_length(Family::Ipv6) == b.prefix_length(Family::Ipv6) => false,
                    $(Self::$variant => a.$field != b.$field,)+
                }
            }
        }
    };
}

pool_fields! {
    Ranges ranges "ranges",
    Ipv4PrefixLength ipv4_prefix_length "ipv4_prefix_length",
    Ipv6PrefixLength ipv6_prefix_length "ipv6_prefix_length",
    Exclusions exclusions "exclusions",
    Gateways gateways "gateways",
    DrainingRanges draining_ranges "draining_ranges",
    Draining draining "draining",
    Paused paused "paused",
    Strategy strategy "strategy",
    Cooldown cooldown "cooldown",
    AutoSelect auto_select "auto_select",
    Selector selector "selector",
    Priority priority "priority",
    Labels labels "labels",
    Management management "management",
    Description description "description",
}

/// Which parts of a pool a program keeps in line with its own settings.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Management {
    /// For cidrd-agent, the cluster's ID, or `addresspool/ID/NAME` for a pool that an AddressPool declares.
    pub manager: String,
    /// The ranges that it added.
    pub ranges: Vec<Cidr>,
    /// The exclusions that it added.
    pub exclusions: Vec<Span>,
}

impl Management {
    #[doc(hidden)]
    pub const ADDRESS_POOL_PREFIX: &str = "addresspool/";

    /// Whether an AddressPool declares the pool. Like an operator's, such a pool is there to be shared.
    #[doc(hidden)]
    pub fn is_by_address_pool(&self) -> bool {
        self.manager.starts_with(Self::ADDRESS_POOL_PREFIX)
    }

    /// A manager that has added nothing yet.
    pub fn by(manager: impl Into<String>) -> Self {
        Self { manager: manager.into(), ..Self::default() }
    }
}

/// A pool as the server has it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pool {
    /// Its settings.
    pub spec: PoolSpec,
    /// The revision that last changed the settings.
    pub revision: Revision,
    /// One for each family. Empty in events.
    pub usage: Vec<Usage>,
}

impl Pool {
    #[doc(hidden)]
    pub fn new(spec: PoolSpec, revision: Revision) -> Self {
        Self { spec, revision, usage: Vec::new() }
    }
}

/// How full a pool is in one family. A [`Count`] is in blocks of the default size.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// IPv4 or IPv6.
    pub family: Family,
    /// The default block size.
    pub prefix_length: u8,
    /// In the pool's ranges.
    pub total: Count,
    /// Blocks held, of any size.
    pub held: u64,
    /// Could be granted now.
    pub free: Count,
    /// Freed blocks, of any size, that wait out the cooldown.
    pub cooling: u64,
    /// Touched by an exclusion, a gateway, or a network or broadcast address.
    pub excluded: Count,
    /// Not excluded, but given to child pools.
    pub delegated: Count,
    /// Neither excluded nor delegated, but in a draining range or pool.
    pub draining: Count,
    /// `None` if no address is free.
    pub largest_free_block: Option<Cidr>,
    /// Held blocks that overlap another owner's.
    pub conflicts: u64,
}

impl Usage {
    #[doc(hidden)]
    pub fn empty(family: Family, prefix_length: u8) -> Self {
        Self {
            family,
            prefix_length,
            total: Count::default(),
            held: 0,
            free: Count::default(),
            cooling: 0,
            excluded: Count::default(),
            delegated: Count::default(),
            draining: Count::default(),
            largest_free_block: None,
            conflicts: 0,
        }
    }

    /// Used blocks divided by usable ones, from 0 to 1. Excluded and draining blocks are not usable.
    /// `None` if no block is usable.
    pub fn fullness(&self) -> Option<f64> {
        let usable = &(&self.total - &self.excluded) - &self.draining;
        (usable != Count::default()).then(|| (&usable - &self.free).to_f64() / usable.to_f64())
    }
}

/// A pool to create.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct CreatePoolRequest {
    /// Its settings.
    pub spec: PoolSpec,
    /// For a child pool: the sizes of ranges for the server to choose from the parent, one per family.
    pub carve: Vec<(Family, u8)>,
    /// Takes in the blocks and sibling pools that lie wholly inside its ranges.
    pub absorb: bool,
    /// An owner that is released, and whose blocks become ranges of the pool.
    pub reservation: Option<String>,
}

impl From<PoolSpec> for CreatePoolRequest {
    fn from(spec: PoolSpec) -> Self {
        Self { spec, carve: Vec::new(), absorb: false, reservation: None }
    }
}

/// A change to a pool.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct UpdatePoolRequest {
    /// Names the pool, and has the new values.
    pub spec: PoolSpec,
    /// The fields to replace.
    pub fields: Vec<PoolField>,
    /// If set, the pool must be at this revision.
    pub revision: Option<Revision>,
    /// Lets a range go or shrink although it holds blocks. They stay held, outside the pool.
    pub allow_stranded_blocks: bool,
    /// Takes in the blocks and sibling pools that lie wholly inside the ranges that it gains.
    pub absorb: bool,
    /// Also moves the pool to the parent in `spec`, or to the top if that is `None`.
    // Not a `PoolField`, since programs that send every field, or every difference, never meant to move a pool.
    pub reparent: bool,
}

impl UpdatePoolRequest {
    /// Replaces these fields, whatever the pool's revision.
    pub fn new(spec: PoolSpec, fields: impl IntoIterator<Item = PoolField>) -> Self {
        let fields = fields.into_iter().collect();
        Self { spec, fields, revision: None, allow_stranded_blocks: false, absorb: false, reparent: false }
    }

    /// Turns `current` into `wanted`, unless the pool has changed since it was read. `None` if they are the same.
    pub fn between(current: &Pool, wanted: PoolSpec) -> Option<Self> {
        let fields = current.spec.differences(&wanted);
        (!fields.is_empty()).then(|| Self { revision: Some(current.revision.clone()), ..Self::new(wanted, fields) })
    }
}

/// A pool to delete.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeletePoolRequest {
    /// The routing domain.
    pub space: String,
    /// The pool's name.
    pub name: String,
    /// If set, the pool must be at this revision.
    pub revision: Option<Revision>,
    /// Hands its children, blocks and exclusions to its parent. Otherwise it must be empty.
    pub dissolve: bool,
}

impl DeletePoolRequest {
    /// Deletes the pool, whatever its revision.
    pub fn new(space: impl Into<String>, name: impl Into<String>) -> Self {
        Self { space: space.into(), name: name.into(), revision: None, dissolve: false }
    }
}

/// Changes to pools, in any order and of any spaces. Only their result must be a valid plan.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ApplyPoolsRequest {
    /// New pools. Their ranges are carved last, parents first.
    pub create: Vec<CreatePoolRequest>,
    /// A range that one pool gives up and another gains moves with its blocks.
    pub update: Vec<UpdatePoolRequest>,
    /// Each must be empty once the other changes are made.
    pub delete: Vec<DeletePoolRequest>,
}

impl ApplyPoolsRequest {
    /// How many pools a server takes in one request.
    pub const MOST_POOLS: usize = 50_000;

    /// How many pools it names.
    pub fn len(&self) -> usize {
        self.create.len() + self.update.len() + self.delete.len()
    }

    /// Whether it names no pool.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// The pools that an [`ApplyPoolsRequest`] left, in its order.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AppliedPools {
    /// One for each of `create`.
    pub created: Vec<SavedPool>,
    /// One for each of `update`.
    pub updated: Vec<SavedPool>,
}

/// A pool after it was created or updated.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SavedPool {
    /// The pool, with its usage.
    pub pool: Pool,
    /// What is allowed but probably not meant.
    pub warnings: Vec<String>,
}
