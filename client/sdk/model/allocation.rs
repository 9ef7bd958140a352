//! Allocations, and the requests that make and free them.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use crate::{Cidr, DEFAULT_SPACE, Family, Labels, PoolKind, Revision};

/// What one owner holds.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// The routing domain.
    pub space: String,
    /// Unique in its space.
    pub owner: String,
    /// At most one per family.
    pub blocks: Vec<Block>,
    /// The allocation's labels.
    pub labels: Labels,
    /// The owner's incarnation.
    pub uid: Option<String>,
    /// The revision that last changed it.
    pub revision: Revision,
    /// Since when the owner has held something.
    pub created: SystemTime,
    /// Free text.
    pub description: String,
    /// `None` if it is held until it is released.
    pub expiry: Option<Expiry>,
    /// Kept by the server alone: where in history this version starts, if not at `revision`. That is so after a
    /// restore, and after a block has changed pools.
    #[doc(hidden)]
    pub history_start: Option<std::num::NonZeroU64>,
}

/// When the server releases an allocation by itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Expiry {
    /// The lifetime that it was last given.
    pub ttl: Duration,
    /// By the server's clock.
    pub time: SystemTime,
}

impl Expiry {
    #[doc(hidden)]
    pub fn new(ttl: Duration, time: SystemTime) -> Self {
        Self { ttl, time }
    }
}

impl Allocation {
    #[doc(hidden)]
    pub fn new(space: String, owner: String, created: SystemTime) -> Self {
        let (blocks, labels, uid, revision, description, expiry, history_start) = Default::default();
        Self { space, owner, blocks, labels, uid, revision, created, description, expiry, history_start }
    }

    /// The blocks' CIDRs, in order.
    pub fn cidrs(&self) -> impl Iterator<Item = Cidr> + Clone {
        self.blocks.iter().map(|block| block.cidr)
    }

    /// The cloud that chose the block of a family, if one did. Such a block need not be in a pool.
    pub fn source(&self, family: Family) -> Option<&str> {
        self.labels.get(Self::source_label(family))
    }

    /// The label behind [`Self::source`].
    pub fn source_label(family: Family) -> &'static str {
        match family {
            Family::Ipv4 => "cidrd.io/ipv4-source",
            Family::Ipv6 => "cidrd.io/ipv6-source",
        }
    }

    /// The block of a family.
    pub fn block(&self, family: Family) -> Option<&Block> {
        self.blocks.iter().find(|block| block.cidr.family() == family)
    }
}

/// A held block. All but `cidr` follows from its surroundings, and may change without a new revision.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// A single address is a /32 or a /128.
    pub cidr: Cidr,
    /// The innermost pool that contains it.
    pub pool: Option<String>,
    /// Overlaps another owner's block.
    pub conflict: bool,
    /// In an address pool: the range that the address is in.
    pub subnet: Option<Cidr>,
    /// In an address pool: that range's gateway.
    pub gateway: Option<IpAddr>,
    /// Kept by the server alone: the pool that it was in before pools changed around it.
    #[doc(hidden)]
    pub former_pool: Option<String>,
}

impl From<Cidr> for Block {
    fn from(cidr: Cidr) -> Self {
        Self { cidr, pool: None, conflict: false, subnet: None, gateway: None, former_pool: None }
    }
}

/// One wanted block. Whatever is `None` is the pool's default.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockRequest {
    /// May be `None` with a `cidr`, or when only one family is on offer.
    pub family: Option<Family>,
    /// The block's size.
    pub prefix_length: Option<u8>,
    /// Exactly this block.
    pub cidr: Option<Cidr>,
    /// Overrides the request's pool.
    pub pool: Option<String>,
}

impl BlockRequest {
    /// A block of the pool's default size.
    pub fn of(family: Family) -> Self {
        Self { family: Some(family), ..Self::default() }
    }

    /// A block of this size.
    pub fn sized(family: Family, prefix_length: u8) -> Self {
        Self { prefix_length: Some(prefix_length), ..Self::of(family) }
    }

    /// This very block.
    pub fn exact(cidr: Cidr) -> Self {
        Self { cidr: Some(cidr), ..Self::of(cidr.family()) }
    }
}

/// Asks for blocks.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllocateRequest {
    /// The routing domain.
    pub space: String,
    /// Asking again for the same owner returns the same blocks.
    pub owner: String,
    /// The pool for blocks that name none. With `None` the server chooses by `match_labels`.
    pub pool: Option<String>,
    /// At most one per family. If empty: one of each family on offer, IPv4 first.
    pub blocks: Vec<BlockRequest>,
    /// Stored with the allocation.
    pub labels: Labels,
    /// The owner's incarnation.
    pub uid: Option<String>,
    /// If set, the allocation must be at this revision. That lets a new `uid` take it over.
    pub revision: Option<Revision>,
    /// What pools' selectors are matched against.
    pub match_labels: Labels,
    /// Limits the server's choice to pools of this kind.
    pub match_kind: Option<PoolKind>,
    /// Tried after the pools that select the request.
    pub fallback_pool: Option<String>,
    /// What a new grant must not overlap.
    pub avoid: Vec<Cidr>,
    /// Grants a block that is asked for exactly even while it cools down.
    pub ignore_cooldown: bool,
    /// The server releases the grant after this long. A repeat does not renew it.
    pub ttl: Option<Duration>,
    /// Stored with the allocation.
    pub description: String,
}

/// Records blocks that are already in use, in place of what the owner held.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdoptRequest {
    /// The routing domain.
    pub space: String,
    /// Who uses the blocks.
    pub owner: String,
    /// At most one per family.
    pub blocks: Vec<Cidr>,
    /// Replace the allocation's labels. If empty, it keeps them.
    pub labels: Labels,
    /// The owner's incarnation.
    pub uid: Option<String>,
    /// If set, the allocation must be at this revision. That lets a new `uid` take it over.
    pub revision: Option<Revision>,
    /// Fail if the owner holds a block that is not among these, and would lose it.
    pub keep_held: bool,
    /// Fail with [`Reason::BlockTaken`](crate::Reason::BlockTaken) if a block overlaps another owner's.
    pub refuse_overlap: bool,
    /// The server releases the blocks after this long. With `None` the expiry stays, unless the `uid` is new.
    pub ttl: Option<Duration>,
    /// Replaces the description. If empty, it is kept.
    pub description: String,
}

/// Frees an owner's blocks.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReleaseRequest {
    /// The routing domain.
    pub space: String,
    /// Whose blocks to free.
    pub owner: String,
    /// If set, only this incarnation's allocation is freed.
    pub uid: Option<String>,
    /// If set, only an allocation at this revision is freed.
    pub revision: Option<Revision>,
}

/// Changes what is noted on an allocation. Whatever is `None` stays as it is.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct UpdateAllocationRequest {
    /// The routing domain.
    pub space: String,
    /// Whose allocation to change.
    pub owner: String,
    /// Replace all of its labels.
    pub labels: Option<Labels>,
    /// Replaces its description.
    pub description: Option<String>,
    /// A new lifetime from now, or `Some(None)` for it never to expire.
    pub ttl: Option<Option<Duration>>,
    /// If set, the allocation must have this uid.
    pub uid: Option<String>,
    /// If set, the allocation must be at this revision.
    pub revision: Option<Revision>,
}

/// Moves an owner's blocks, labels and description to an owner that holds nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferRequest {
    /// The routing domain of both owners.
    pub space: String,
    /// Who holds the blocks now.
    pub owner: String,
    /// Who gets them.
    pub new_owner: String,
    /// The new owner's incarnation.
    pub new_uid: Option<String>,
    /// With `None`, the new owner's allocation never expires.
    pub ttl: Option<Duration>,
    /// If set, the old owner's allocation must have this uid.
    pub uid: Option<String>,
    /// If set, the old owner's allocation must be at this revision.
    pub revision: Option<Revision>,
}

impl UpdateAllocationRequest {
    /// A request in the default space, which changes nothing yet.
    pub fn new(owner: impl Into<String>) -> Self {
        Self { owner: owner.into(), ..Self::default() }.space(DEFAULT_SPACE)
    }

    /// Renews the allocation: it expires this long from now.
    #[must_use]
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(Some(ttl)), ..self }
    }
}

impl TransferRequest {
    /// A request in the default space.
    pub fn new(owner: impl Into<String>, new_owner: impl Into<String>) -> Self {
        Self { owner: owner.into(), new_owner: new_owner.into(), ..Self::default() }.space(DEFAULT_SPACE)
    }
}

macro_rules! owner_setters {
    ($($request:ty),+) => {$(
        impl $request {
            /// Sets the space.
            #[must_use]
            pub fn space(mut self, space: impl Into<String>) -> Self {
                self.space = space.into();
                self
            }

            /// Sets the owner's incarnation.
            #[must_use]
            pub fn uid(mut self, uid: impl Into<String>) -> Self {
                self.uid = Some(uid.into());
                self
            }

            /// Requires the allocation to be at this revision.
            #[must_use]
            pub fn revision(mut self, revision: Revision) -> Self {
                self.revision = Some(revision);
                self
            }
        }
    )+};
}

owner_setters!(AllocateRequest, AdoptRequest, ReleaseRequest, UpdateAllocationRequest, TransferRequest);

impl AllocateRequest {
    /// A request in the default space.
    pub fn new(owner: impl Into<String>) -> Self {
        Self { owner: owner.into(), ..Self::default() }.space(DEFAULT_SPACE)
    }

    /// Names the pool.
    #[must_use]
    pub fn pool(mut self, pool: impl Into<String>) -> Self {
        self.pool = Some(pool.into());
        self
    }

    /// Has the grant expire.
    #[must_use]
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Adds a wanted block.
    #[must_use]
    pub fn block(mut self, block: BlockRequest) -> Self {
        self.blocks.push(block);
        self
    }

    /// Adds a label.
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key, value);
        self
    }

    /// The parts of the request that had no effect, given the allocation that answered it.
    pub fn warnings(&self, answer: &Allocation) -> Vec<String> {
        let mut warnings = Vec::new();
        let unstored = self.labels.iter().filter(|&(key, value)| answer.labels.get(key) != Some(value));
        if let keys @ [_, ..] = &unstored.map(|(key, _)| key).collect::<Vec<_>>()[..] {
            warnings.push(format!(
                "the owner already held its blocks, so the label(s) {} were not stored; an update changes them",
                keys.join(", ")
            ));
        }
        if !self.description.is_empty() && self.description != answer.description {
            warnings.push(
                "the owner already held its blocks, so the description was not stored; an update changes it".into(),
            );
        }
        if self.ttl.is_some() && self.ttl != answer.expiry.map(|expiry| expiry.ttl) {
            warnings.push("the ttl was not stored: the owner already held its blocks, or the server is too old".into());
        }
        let has_named_pools =
            self.pool.is_some() || (!self.blocks.is_empty() && self.blocks.iter().all(|it| it.pool.is_some()));
        if has_named_pools
            && (!self.match_labels.is_empty() || self.match_kind.is_some() || self.fallback_pool.is_some())
        {
            warnings.push(
                "the pool is named, so labels to match, a kind to match and a fallback pool have no effect".into(),
            );
        }
        if self.ignore_cooldown && self.blocks.iter().all(|block| block.cidr.is_none()) {
            warnings.push("no exact block is asked for, so ignore_cooldown has no effect".into());
        }
        if let Some(avoided) = self.avoid.iter().find(|avoided| answer.cidrs().any(|cidr| cidr.overlaps(**avoided))) {
            warnings.push(format!("the owner already held its blocks, and one overlaps the avoided {avoided}"));
        }
        if self.revision.as_ref().is_some_and(|expected| expected.number() != answer.revision.number())
            && self.uid.is_none()
        {
            warnings.push(format!("nothing changed, so the revision was not checked; it is {}", answer.revision));
        }
        warnings
    }
}

impl AdoptRequest {
    /// A request in the default space.
    pub fn new(owner: impl Into<String>, blocks: impl IntoIterator<Item = Cidr>) -> Self {
        Self { owner: owner.into(), blocks: blocks.into_iter().collect(), ..Self::default() }.space(DEFAULT_SPACE)
    }

    /// Adds a label.
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key, value);
        self
    }
}

impl ReleaseRequest {
    /// Frees whatever the owner holds in the default space.
    pub fn new(owner: impl Into<String>) -> Self {
        Self { owner: owner.into(), ..Self::default() }.space(DEFAULT_SPACE)
    }

    /// Frees this allocation, unless it has changed since it was read.
    pub fn of(allocation: &Allocation) -> Self {
        let request = Self::new(&allocation.owner).space(&allocation.space).revision(allocation.revision.clone());
        Self { uid: allocation.uid.clone(), ..request }
    }
}

/// What an adoption recorded.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Adopted {
    /// What the owner holds now.
    pub allocation: Allocation,
    /// Other owners' blocks that overlap it: the first 16.
    pub conflicts: Vec<Conflict>,
}

/// Another owner's block.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conflict {
    /// Who holds it. Empty if that is out of the caller's scope.
    pub owner: String,
    /// The block.
    pub cidr: Cidr,
}

/// What a release did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReleaseOutcome {
    /// This was freed.
    Released(Allocation),
    /// The owner held nothing.
    NotHeld,
    /// The `uid` or revision is not current, and this is still held.
    Stale(Allocation),
}

impl ReleaseOutcome {
    /// Whether this call freed something.
    pub fn is_released(&self) -> bool {
        matches!(self, Self::Released(_))
    }
}
