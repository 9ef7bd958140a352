//! Knows which things are live, and which addresses they were shown. It shares no code with the product, and takes
//! nothing from the server.
//!
//! A thing counts as live only while it surely is: from when it was shown an address, until just before it is stopped.
//! So two uses that overlap here did overlap.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fmt::{self, Display},
    fs::File,
    io::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::{Instant, SystemTime},
};

use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Breach {
    /// Two live things have one address.
    UsedTwice,
    /// The record lacks an address that is in use.
    Lost,
    /// After the faults, the record never came to equal what is in use.
    Unsettled,
    /// A program ended by itself, or a step of the manual did not work.
    Failure,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix {
    pub first: IpAddr,
    pub length: u32,
}

impl Prefix {
    /// Of ADDRESS/LENGTH, the subnet. An address alone is a block of one.
    pub fn of(text: &str) -> Self {
        let (address, length) = text.split_once('/').map_or((text, None), |(address, length)| (address, Some(length)));
        let address: IpAddr = address.parse().expect(text);
        Self::around(address, length.map_or(if address.is_ipv4() { 32 } else { 128 }, |it| it.parse().unwrap()))
    }

    fn around(address: IpAddr, length: u32) -> Self {
        let first = match address {
            IpAddr::V4(it) => Ipv4Addr::from(it.to_bits() & !u32::MAX.unbounded_shr(length)).into(),
            IpAddr::V6(it) => Ipv6Addr::from(it.to_bits() & !u128::MAX.unbounded_shr(length)).into(),
        };
        Self { first, length }
    }

    pub fn overlaps(self, other: Self) -> bool {
        let length = self.length.min(other.length);
        Self::around(self.first, length) == Self::around(other.first, length)
    }
}

impl Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.first, self.length)
    }
}

#[derive(Clone)]
pub struct Use {
    pub block: Prefix,
    /// Uses by one user are one use, as those of a VM's two pods are while it migrates.
    pub user: String,
    pub recorded: Recorded,
}

#[derive(Clone, PartialEq)]
pub enum Recorded {
    /// The record must have the block for this owner.
    As(String),
    /// It is a pod's address in the block of this user.
    Within(String),
}

impl Use {
    pub fn owner(&self) -> Option<&str> {
        match &self.recorded {
            Recorded::As(owner) => Some(owner),
            Recorded::Within(_) => None,
        }
    }

    fn collides_with(&self, other: &Self) -> bool {
        let is_within = |inner: &Self, outer: &Self| inner.recorded == Recorded::Within(outer.user.clone());
        self.block.overlaps(other.block)
            && self.user != other.user
            && !is_within(self, other)
            && !is_within(other, self)
    }

    pub fn is_in(&self, record: &[Held]) -> bool {
        self.owner().is_none_or(|owner| record.iter().any(|it| it.owner == owner && it.blocks.contains(&self.block)))
    }
}

/// One allocation, as `cidrctl list` prints it.
pub struct Held {
    pub space: String,
    pub owner: String,
    pub blocks: Vec<Prefix>,
    pub revision: String,
    pub labels: Value,
}

impl Held {
    pub fn all_in(listing: &str) -> Vec<Self> {
        let listing: Value = serde_json::from_str(listing).unwrap();
        listing["allocations"].as_array().unwrap().iter().map(Self::of).collect()
    }

    pub fn of(held: &Value) -> Self {
        let text = |key: &str| held[key].as_str().unwrap().to_owned();
        let blocks = held["blocks"].as_array().unwrap().iter().map(|it| Prefix::of(it["cidr"].as_str().unwrap()));
        let (blocks, labels) = (blocks.collect(), held["labels"].clone());
        Self { space: text("space"), owner: text("owner"), blocks, revision: text("revision"), labels }
    }
}

/// One thing, from its start to its end. The default one has ended.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Life(u64);

struct Living {
    name: String,
    /// It ends with this one, as a pod does with its host.
    parent: Option<Life>,
    until: Option<Instant>,
    uses: Vec<(u64, Use)>,
}

pub struct Oracle {
    living: RefCell<BTreeMap<Life, Living>>,
    serial: Cell<u64>,
    history: File,
    /// How many uses began, by what they are recorded as.
    pub counts: RefCell<BTreeMap<String, u64>>,
    pub breach: RefCell<Option<(Breach, String)>>,
}

impl Oracle {
    pub fn new(history: File) -> Self {
        let (living, serial, counts, breach) = Default::default();
        Self { living, serial, history, counts, breach }
    }

    pub fn note(&self, line: impl Display) {
        let line = format!("{} {line}\n", humantime::format_rfc3339_micros(SystemTime::now()));
        (&self.history).write_all(line.as_bytes()).unwrap();
    }

    pub fn report(&self, breach: Breach, detail: String) {
        self.note(format_args!("BREACH {breach:?}: {detail}"));
        self.breach.borrow_mut().get_or_insert((breach, detail));
    }

    /// No two calls give the same.
    pub fn next_serial(&self) -> u64 {
        self.serial.update(|serial| serial + 1);
        self.serial.get()
    }

    pub fn begin(&self, name: &str, parent: Option<Life>, until: Option<Instant>) -> Life {
        let life = Life(self.next_serial());
        if parent.is_none_or(|parent| self.is_live(parent)) {
            self.living.borrow_mut().insert(life, Living { name: name.into(), parent, until, uses: Vec::new() });
        }
        life
    }

    pub fn end(&self, life: Life) {
        let Some(ended) = self.living.borrow_mut().remove(&life) else { return };
        if !ended.uses.is_empty() {
            self.note(format_args!("end {}", ended.name));
        }
        self.end_all(|it| it.parent == Some(life));
    }

    pub fn end_all_with_a_ttl(&self) {
        self.end_all(|it| it.until.is_some());
    }

    fn end_all(&self, is_over: impl Fn(&Living) -> bool) {
        let over = Vec::from_iter(self.living.borrow().iter().filter(|(_, it)| is_over(it)).map(|(life, _)| *life));
        over.into_iter().for_each(|life| self.end(life));
    }

    fn expire(&self) {
        self.end_all(|it| it.until.is_some_and(|until| until <= Instant::now()));
    }

    pub fn is_live(&self, life: Life) -> bool {
        self.expire();
        self.living.borrow().contains_key(&life)
    }

    /// Every use by a live thing, by a number of its own.
    pub fn uses(&self) -> BTreeMap<u64, Use> {
        self.expire();
        self.living.borrow().values().flat_map(|it| it.uses.iter().cloned()).collect()
    }

    /// It does not count if the thing has ended meanwhile.
    pub fn add(&self, life: Life, new: Use) {
        let others = self.uses();
        let mut living = self.living.borrow_mut();
        let Some(living) = living.get_mut(&life) else { return };
        if living.uses.iter().any(|(_, known)| known.block == new.block && known.user == new.user) {
            return;
        }
        self.note(format_args!("use {} by {} ({})", new.block, living.name, new.owner().unwrap_or("in a block")));
        if let Some(other) = others.values().find(|other| other.collides_with(&new)) {
            self.report(
                Breach::UsedTwice,
                format!("{} has {}, and {} has {}", new.user, new.block, other.user, other.block),
            );
        }
        let kind = new.owner().map_or("in a block", |owner| owner.split('/').next().unwrap());
        *self.counts.borrow_mut().entry(kind.into()).or_default() += 1;
        living.uses.push((self.next_serial(), new));
    }

    pub fn add_owned(&self, life: Life, blocks: impl IntoIterator<Item = Prefix>, user: &str, owner: &str) {
        for block in blocks {
            self.add(life, Use { block, user: user.into(), recorded: Recorded::As(owner.into()) });
        }
    }

    /// `before` are the uses from before the record was asked for. Those that still go on must be in it.
    pub fn check_nothing_is_lost(&self, before: &BTreeMap<u64, Use>, record: &[Held]) {
        let now = self.uses();
        if let Some((_, lost)) = before.iter().find(|(serial, it)| now.contains_key(serial) && !it.is_in(record)) {
            self.report(
                Breach::Lost,
                format!("{} has {}, but {:?} does not hold it", lost.user, lost.block, lost.owner()),
            );
        }
    }

    /// What the record lacks, and what it has that nothing uses.
    pub fn differences(&self, record: &[Held], may_be_idle: impl Fn(&Held) -> bool) -> Vec<String> {
        let uses = self.uses();
        let lacking = uses.values().filter(|it| !it.is_in(record)).map(|it| format!("{} lacks {}", it.user, it.block));
        let is_used = |held: &Held, block| uses.values().any(|it| it.owner() == Some(&held.owner) && it.block == block);
        let unused =
            record.iter().filter(|held| !may_be_idle(held) && !held.blocks.iter().all(|&it| is_used(held, it)));
        lacking
            .chain(unused.map(|held| format!("nothing uses {} of {} {}", held.blocks[0], held.owner, held.labels)))
            .collect()
    }
}

#[test]
fn only_what_is_live_at_once_collides_and_a_pod_may_be_in_its_own_nodes_block() {
    let oracle = Oracle::new(tempfile::tempfile().unwrap());
    let breach = || oracle.breach.take().map(|(breach, _)| breach);
    let pod = |parent, name: &str, node: &str| {
        let recorded = Recorded::Within(node.into());
        oracle
            .add(oracle.begin(name, parent, None), Use { block: Prefix::of("10.0.0.9"), user: name.into(), recorded });
    };
    let node = oracle.begin("node", None, None);
    oracle.add_owned(node, [Prefix::of("10.0.0.14/29"), Prefix::of("::/0")], "node", "owner");
    pod(Some(node), "first", "node");
    assert_eq!(breach(), None);
    pod(Some(node), "second", "node");
    assert_eq!(breach(), Some(Breach::UsedTwice));
    oracle.check_nothing_is_lost(&oracle.uses(), &[]);
    assert_eq!(breach(), Some(Breach::Lost));

    oracle.end(node);
    pod(None, "third", "another node");
    assert_eq!(breach(), None);
    oracle.add_owned(oracle.begin("next", None, None), [Prefix::of("10.0.0.0/24")], "next", "owner");
    assert_eq!(breach(), Some(Breach::UsedTwice));
}
