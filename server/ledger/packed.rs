//! Allocations as the ledger keeps them. Packed, one takes a sixth of the memory that an [`Allocation`] does.

use std::{
    borrow::Borrow,
    cmp::Ordering,
    fmt,
    net::IpAddr,
    num::NonZeroU64,
    ops::{Bound, Deref},
    sync::Arc,
    time::{Duration, SystemTime},
};

use cidrd::{Allocation, Block, Cidr, Expiry, Revision};
use serde::{Deserialize, Serialize};

/// An owner's name, which is all that it shows and is compared by.
///
/// Its allocation is packed behind the name, so that every index shares the one piece of memory.
#[derive(Clone)]
pub struct Owner(Arc<[u8]>);

const LENGTH_BYTES: usize = size_of::<u32>();

/// It never leaves the process, so its layout is free to change.
#[derive(Serialize, Deserialize)]
struct Packed<'a> {
    blocks: Vec<PackedBlock<'a>>,
    labels: Vec<(&'a str, &'a str)>,
    uid: Option<&'a str>,
    revision: u64,
    /// Times count from 1970.
    created: Duration,
    description: &'a str,
    ttl_and_expiry: Option<(Duration, Duration)>,
    history_start: Option<NonZeroU64>,
}

#[derive(Serialize, Deserialize)]
struct PackedBlock<'a> {
    address: IpAddr,
    length: u8,
    pool: Option<&'a str>,
    conflict: bool,
    subnet_length: Option<u8>,
    gateway: Option<IpAddr>,
    former_pool: Option<&'a str>,
}

/// Those of one space, by owner. A clone is a snapshot, and costs nothing until one side changes.
#[derive(Clone, Default)]
pub struct Allocations {
    /// What they all share: the space's name, and any revision of the epoch.
    shared: Option<Arc<(String, Revision)>>,
    owners: imbl::OrdSet<Owner>,
}

impl Allocations {
    pub fn is_empty(&self) -> bool {
        self.owners.is_empty()
    }

    pub fn get(&self, owner: &str) -> Option<Arc<Allocation>> {
        self.unpack(self.owners.get(owner.as_bytes())?)
    }

    /// Returns its owner for an index to keep, and what that held before.
    pub fn insert(&mut self, allocation: &Allocation) -> (Owner, Option<Arc<Allocation>>) {
        let owner = self.pack(allocation);
        let before = self.owners.insert(owner.clone());
        (owner, before.and_then(|before| self.unpack(&before)))
    }

    /// For [`Self::insert_packed`].
    pub fn pack(&mut self, allocation: &Allocation) -> Owner {
        self.shared.get_or_insert_with(|| (allocation.space.clone(), allocation.revision.clone()).into());
        pack(allocation)
    }

    /// Returns its allocation. A name alone has none, and is not inserted.
    pub fn insert_packed(&mut self, owner: &Owner) -> Option<Arc<Allocation>> {
        self.unpack(owner).inspect(|_| drop(self.owners.insert(owner.clone())))
    }

    pub fn remove(&mut self, owner: &str) -> Option<Arc<Allocation>> {
        self.owners.remove(owner.as_bytes()).and_then(|before| self.unpack(&before))
    }

    /// From `start` on, for as long as the owners have a prefix.
    pub fn range<'a>(&'a self, start: Bound<&'a str>, prefix: &'a str) -> impl Iterator<Item = Arc<Allocation>> {
        let owners = self.owners.range::<_, [u8]>((start.map(str::as_bytes), Bound::Unbounded));
        owners.take_while(|owner| owner.name().starts_with(prefix.as_bytes())).filter_map(|owner| self.unpack(owner))
    }

    pub fn into_all(self) -> impl Iterator<Item = Arc<Allocation>> {
        self.owners.clone().into_iter().filter_map(move |owner| self.unpack(&owner))
    }

    fn unpack(&self, owner: &Owner) -> Option<Arc<Allocation>> {
        let (space, epoch) = &**self.shared.as_ref()?;
        let bytes = Some(&owner.0[LENGTH_BYTES + owner.name().len()..]).filter(|bytes| !bytes.is_empty())?;
        let packed: Packed = postcard::from_bytes(bytes).expect("it was packed");
        let mut held = Allocation::new(space.clone(), String::from(&**owner), SystemTime::UNIX_EPOCH + packed.created);
        held.blocks = packed.blocks.iter().map(PackedBlock::unpack).collect();
        held.labels = packed.labels.into_iter().collect();
        (held.uid, held.description) = (packed.uid.map(Into::into), packed.description.into());
        (held.revision, held.history_start) = (epoch.with_number(packed.revision), packed.history_start);
        held.expiry = packed.ttl_and_expiry.map(|(ttl, time)| Expiry::new(ttl, SystemTime::UNIX_EPOCH + time));
        Some(held.into())
    }
}

fn pack(held: &Allocation) -> Owner {
    let since_1970 = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let packed = Packed {
        blocks: held.blocks.iter().map(PackedBlock::pack).collect(),
        labels: held.labels.iter().collect(),
        uid: held.uid.as_deref(),
        revision: held.revision.number(),
        created: since_1970(held.created),
        description: &held.description,
        ttl_and_expiry: held.expiry.map(|expiry| (expiry.ttl, since_1970(expiry.time))),
        history_start: held.history_start,
    };
    Owner(postcard::to_extend(&packed, name_first(&held.owner)).expect("every field can be packed").into())
}

impl<'a> PackedBlock<'a> {
    fn pack(block: &'a Block) -> Self {
        Self {
            address: block.cidr.address(),
            length: block.cidr.prefix_length(),
            pool: block.pool.as_deref(),
            conflict: block.conflict,
            subnet_length: block.subnet.map(Cidr::prefix_length),
            gateway: block.gateway,
            former_pool: block.former_pool.as_deref(),
        }
    }

    fn unpack(&self) -> Block {
        let mut block = Block::from(Cidr::around(self.address, self.length).expect("it was a CIDR"));
        (block.pool, block.former_pool) = (self.pool.map(Into::into), self.former_pool.map(Into::into));
        block.subnet = self.subnet_length.and_then(|length| Cidr::around(self.address, length));
        (block.conflict, block.gateway) = (self.conflict, self.gateway);
        block
    }
}

/// With room for a usual allocation behind it.
fn name_first(name: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(name.len() + 256);
    bytes.extend((name.len() as u32).to_ne_bytes());
    bytes.extend(name.as_bytes());
    bytes
}

impl Owner {
    fn name(&self) -> &[u8] {
        let name =
            self.0.split_first_chunk().and_then(|(length, rest)| rest.get(..u32::from_ne_bytes(*length) as usize));
        name.expect("it starts with its name")
    }
}

/// The name alone, to search an index with.
impl From<&str> for Owner {
    fn from(name: &str) -> Self {
        Self(name_first(name).into())
    }
}

impl Deref for Owner {
    type Target = str;

    fn deref(&self) -> &str {
        str::from_utf8(self.name()).expect("the name was text")
    }
}

impl Borrow<[u8]> for Owner {
    fn borrow(&self) -> &[u8] {
        self.name()
    }
}

impl PartialEq for Owner {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Owner {}

impl PartialOrd for Owner {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Owner {
    fn cmp(&self, other: &Self) -> Ordering {
        self.name().cmp(other.name())
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
