//! The rules, written as plainly as they can be: every question is answered by trying every block.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, SystemTime},
};

use cidrd::{AllocateRequest, BlockRequest, Cidr, Count, Expiry, Family, Labels, PoolKind, PoolSpec, Strategy, Usage};

#[derive(Clone, Default)]
pub struct Model {
    pub pools: BTreeMap<String, PoolSpec>,
    pub held: BTreeMap<String, Vec<Cidr>>,
    /// For each owner in `held`.
    pub details: BTreeMap<String, Details>,
    pub cursors: BTreeMap<(String, Family), Cidr>,
    pub revision: u64,
    cooling: BTreeMap<Cidr, (String, SystemTime)>,
    /// What an owner held last, and the revision of its release.
    departed: BTreeMap<String, (Vec<Cidr>, u64)>,
}

/// What an allocation has beside its blocks.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Details {
    pub uid: Option<String>,
    pub labels: Labels,
    pub description: String,
    pub expiry: Option<Expiry>,
}

pub fn expiry(ttl: Option<Duration>, now: SystemTime) -> Option<Expiry> {
    ttl.map(|ttl| Expiry::new(ttl, now + ttl))
}

impl Details {
    /// After an Allocate or an Adopt. What the request leaves out stays, but a new uid inherits no expiry.
    pub fn claimed(&self, uid: &Option<String>, description: &str, ttl: Option<Duration>, now: SystemTime) -> Self {
        let is_new_uid = uid.is_some() && *uid != self.uid;
        Self {
            uid: uid.clone().or(self.uid.clone()),
            labels: self.labels.clone(),
            description: if description.is_empty() { &self.description } else { description }.to_owned(),
            expiry: expiry(ttl, now).or(self.expiry.filter(|_| !is_new_uid)),
        }
    }

    pub fn has_another_uid(&self, uid: &Option<String>) -> bool {
        uid.is_some() && self.uid.is_some() && *uid != self.uid
    }
}

/// Every block of a size in a pool's ranges, in order.
fn blocks_of(spec: &PoolSpec, family: Family, length: u8) -> Vec<Cidr> {
    let ranges = spec.ranges.iter().filter(|range| range.family() == family && range.prefix_length() <= length);
    let addresses = ranges.flat_map(|range| range.first_bits()..=range.last_bits());
    let mut blocks: Vec<_> = addresses.map(|bits| Cidr::from_bits(family, bits, length)).collect();
    blocks.sort();
    blocks.dedup();
    blocks
}

impl Model {
    pub fn advance(&mut self, now: SystemTime, events_kept: usize) {
        let cooldown = |cidr| self.home_of(cidr).map(|pool| self.pools[pool].cooldown).unwrap_or_default();
        self.cooling =
            self.cooling.clone().into_iter().filter(|(cidr, (_, since))| now < *since + cooldown(*cidr)).collect();
        self.departed.retain(|_, (_, released)| *released + events_kept as u64 > self.revision);
    }

    /// Releases up to `most` of those that are due, soonest first, and returns them.
    pub fn expire(&mut self, now: SystemTime, most: usize) -> Vec<String> {
        let mut due = self.due(now);
        due.retain(|owner| !self.is_paused(owner));
        due.truncate(most);
        for owner in &due {
            self.set_blocks(owner, None, now);
            self.revision += 1;
        }
        due
    }

    /// Soonest first, paused or not.
    pub fn due(&self, now: SystemTime) -> Vec<String> {
        let mut times = Vec::from_iter(self.details.iter().filter_map(|(owner, it)| Some((it.expiry?.time, owner))));
        times.sort();
        times.into_iter().filter(|&(time, _)| time <= now).map(|(_, owner)| owner.clone()).collect()
    }

    pub fn is_paused(&self, owner: &str) -> bool {
        self.held[owner].iter().filter_map(|&cidr| self.home_of(cidr)).any(|pool| self.pools[pool].paused)
    }

    /// Returns how many expiries it put off, by ending their pause.
    pub fn set_pools(&mut self, pools: BTreeMap<String, PoolSpec>, now: SystemTime) -> usize {
        let mut resumed = Vec::from_iter(self.held.keys().filter(|owner| self.is_paused(owner)).cloned());
        self.cursors.retain(|(pool, _), _| pools.contains_key(pool));
        self.pools = pools;
        resumed.retain(|owner| !self.is_paused(owner) && self.details[owner].expiry.is_some());
        for owner in &resumed {
            let expiry = self.details.get_mut(owner).unwrap().expiry.as_mut().unwrap();
            expiry.time = now + expiry.ttl;
        }
        resumed.len()
    }

    /// From an owner that holds something to one that does not. No cooldown starts.
    pub fn transfer(&mut self, owner: &str, new_owner: &str, uid: Option<String>, expiry: Option<Expiry>) {
        let (blocks, details) = (self.held.remove(owner).unwrap(), self.details.remove(owner).unwrap());
        self.cooling.retain(|cidr, _| !blocks.contains(cidr));
        self.departed.insert(owner.to_owned(), (blocks.clone(), self.revision + 1));
        self.held.insert(new_owner.to_owned(), blocks);
        self.details.insert(new_owner.to_owned(), Details { uid, expiry, ..details });
    }

    pub fn set_blocks(&mut self, owner: &str, blocks: Option<Vec<Cidr>>, now: SystemTime) {
        let (before, after) = (self.held.remove(owner), blocks.clone().unwrap_or_default());
        for &freed in before.iter().flatten().filter(|cidr| !after.contains(cidr)) {
            if self.home_of(freed).is_some_and(|pool| !self.pools[pool].cooldown.is_zero()) {
                self.cooling.insert(freed, (owner.to_owned(), now));
            }
        }
        self.cooling.retain(|cidr, _| !after.contains(cidr) || before.iter().flatten().any(|kept| kept == cidr));
        self.details.retain(|holder, _| holder != owner || blocks.is_some());
        match blocks {
            Some(blocks) => drop(self.held.insert(owner.to_owned(), blocks)),
            None => self.departed.extend(before.map(|before| (owner.to_owned(), (before, self.revision + 1)))),
        }
    }

    /// For an owner that holds nothing.
    pub fn allocate(&mut self, request: &AllocateRequest, now: SystemTime) -> Option<Vec<Cidr>> {
        let mut pools: Vec<&PoolSpec> = match &request.pool {
            Some(name) => vec![self.pools.get(name)?],
            None => self
                .pools
                .values()
                .filter(|it| it.auto_select && !it.draining && it.selector.matches(&request.match_labels))
                .collect(),
        };
        pools.sort_by_key(|pool| (Reverse(pool.priority), Reverse(pool.selector.len()), pool.name.clone()));
        let on_offer = Family::ALL
            .iter()
            .filter(|&&family| pools.iter().any(|pool| pool.ranges.iter().any(|it| it.family() == family)));
        let wanted = if request.blocks.is_empty() {
            on_offer.map(|&family| BlockRequest::of(family)).collect()
        } else {
            request.blocks.clone()
        };
        let choices: Vec<_> = wanted.iter().map(|block| self.choose(request, &pools, block)).collect::<Option<_>>()?;
        let blocks: Vec<_> = choices.iter().map(|(cidr, _)| *cidr).collect();
        self.cursors.extend(choices.into_iter().filter_map(|(cidr, pool)| Some(((pool?, cidr.family()), cidr))));
        (!blocks.is_empty()).then(|| self.set_blocks(&request.owner, Some(blocks.clone()), now)).map(|()| blocks)
    }

    /// The block, and the pool whose cursor it moves.
    fn choose(
        &self,
        request: &AllocateRequest,
        pools: &[&PoolSpec],
        block: &BlockRequest,
    ) -> Option<(Cidr, Option<String>)> {
        let family = block.family.unwrap();
        for pool in pools.iter().filter(|pool| block.cidr.is_none_or(|cidr| self.home_of(cidr) == Some(&pool.name))) {
            let length =
                block.cidr.map(Cidr::prefix_length).or(block.prefix_length).unwrap_or(pool.prefix_length(family));
            let is_open = !pool.draining
                && pool.ranges.iter().any(|it| it.family() == family && !pool.draining_ranges.contains(it));
            if !is_open || (pool.kind == PoolKind::Addresses && length != family.width()) {
                continue;
            }
            let may_have = |cidr: &Cidr| {
                self.is_free(pool, *cidr, Some(&request.owner)) && !request.avoid.iter().any(|it| it.overlaps(*cidr))
            };
            if pool.paused || block.cidr.is_some() {
                return block.cidr.filter(|cidr| !pool.paused && may_have(cidr)).map(|cidr| (cidr, None));
            }
            let former = self.departed.get(&request.owner).into_iter().flat_map(|(blocks, _)| blocks.iter().copied());
            if let Some(cidr) =
                former.filter(|cidr| (cidr.family(), cidr.prefix_length()) == (family, length)).find(may_have)
            {
                return Some((cidr, None));
            }
            if let Some(cidr) = self.next_block(&pool.name, family, length, &request.avoid) {
                return Some((cidr, Some(pool.name.clone())));
            }
        }
        None
    }

    pub fn next_block(&self, name: &str, family: Family, length: u8, avoid: &[Cidr]) -> Option<Cidr> {
        let pool = &self.pools[name];
        let free = blocks_of(pool, family, length).into_iter().filter(|&cidr| self.is_free(pool, cidr, None));
        let allowed = free.filter(|&cidr| !avoid.iter().any(|avoided| avoided.overlaps(cidr)));
        let last = self.cursors.get(&(name.to_owned(), family));
        match pool.strategy {
            Strategy::Pack => allowed.min_by_key(|&cidr| Reverse(self.hole_around(pool, cidr).prefix_length())),
            _ => allowed.min_by_key(|cidr| last.is_some_and(|last| cidr.first_bits() <= last.last_bits())),
        }
    }

    fn hole_around(&self, pool: &PoolSpec, cidr: Cidr) -> Cidr {
        let wider = (0..=cidr.prefix_length()).rev().map(|length| Cidr::around(cidr.address(), length).unwrap());
        wider.take_while(|&wider| self.is_free(pool, wider, None)).last().unwrap()
    }

    fn is_free(&self, pool: &PoolSpec, cidr: Cidr, owner: Option<&String>) -> bool {
        pool.ranges.iter().any(|range| range.contains(cidr))
            && !self.is_excluded(pool, cidr)
            && !self.is_delegated(pool, cidr)
            && !is_draining(pool, cidr)
            && !self.held.values().flatten().any(|held| held.overlaps(cidr))
            && !self.cooling.iter().any(|(cooling, (last, _))| cooling.overlaps(cidr) && Some(last) != owner)
    }

    fn is_excluded(&self, pool: &PoolSpec, cidr: Cidr) -> bool {
        let is_edge = |range: &Cidr| {
            let is_broadcast = range.family() == Family::Ipv4 && cidr.contains(range.last_address().into());
            range.last_bits() - range.first_bits() > 1 && (cidr.contains(range.address().into()) || is_broadcast)
        };
        self.lineage(&pool.name).iter().any(|pool| pool.exclusions.iter().any(|span| span.overlaps(cidr)))
            || self.subnet_of(&pool.name).is_some_and(|subnet| {
                subnet.ranges.iter().any(is_edge) || subnet.gateways.iter().any(|&it| cidr.contains(it.into()))
            })
    }

    /// The highest address pool, from this one up.
    pub fn subnet_of(&self, name: &str) -> Option<&PoolSpec> {
        self.lineage(name).into_iter().rfind(|pool| pool.kind == PoolKind::Addresses)
    }

    /// The subnet and the gateway that a block's holder is told.
    pub fn network_of(&self, cidr: Cidr) -> (Option<Cidr>, Option<IpAddr>) {
        let Some(subnet) = self.home_of(cidr).and_then(|home| self.subnet_of(home)) else { return (None, None) };
        let gateway = subnet.gateways_by_range().find(|(range, _)| range.contains(cidr));
        (subnet.ranges.iter().copied().find(|range| range.contains(cidr)), gateway.map(|(_, gateway)| gateway))
    }

    /// No address of a pool can be granted that could not be before, now or while a cooldown should last.
    pub fn assert_nothing_opened_since(&self, before: &Self, now: SystemTime) {
        self.assert_hosts_keep_their_networks(before);
        for later in [0, 5, 30].map(|seconds| now + Duration::from_secs(seconds)) {
            let [then, today] = [before, self].map(|model| {
                let mut model = model.clone();
                model.advance(later, 0);
                model
            });
            let ranges = before.pools.values().flat_map(|pool| &pool.ranges);
            for range in ranges {
                for bits in range.first_bits()..=range.last_bits() {
                    let address = Cidr::from_bits(range.family(), bits, 128);
                    let has = |pool: &PoolSpec| pool.ranges.iter().any(|range| range.contains(address));
                    let from = before.home_of(address).map(|name| &before.pools[name]);
                    let is_retired =
                        from.is_some_and(|from| {
                            is_draining(from, address) && self.pools.get(&from.name).is_some_and(|after| !has(after))
                        }) && self.home_of(address).and_then(|name| before.pools.get(name)).is_some_and(has);
                    assert!(then.is_open(address) || !today.is_open(address) || is_retired, "{address} opened");
                }
            }
        }
    }

    pub fn assert_hosts_keep_their_networks(&self, before: &Self) {
        for &block in self.held.values().flatten() {
            assert!(
                before.network_of(block).0.is_none() || self.network_of(block).0.is_some(),
                "{block} lost its mask"
            );
        }
    }

    fn is_open(&self, address: Cidr) -> bool {
        let home = self.home_of(address).map(|home| &self.pools[home]);
        home.is_some_and(|home| !home.paused && self.is_free(home, address, None))
    }

    fn is_delegated(&self, pool: &PoolSpec, cidr: Cidr) -> bool {
        let children = self.pools.values().filter(|child| child.parent.as_ref() == Some(&pool.name));
        children.flat_map(|child| &child.ranges).any(|range| range.overlaps(cidr))
    }

    fn lineage(&self, name: &str) -> Vec<&PoolSpec> {
        std::iter::successors(self.pools.get(name), |pool| Some(&self.pools[pool.parent.as_ref()?])).collect()
    }

    pub fn home_of(&self, cidr: Cidr) -> Option<&String> {
        let around = self.pools.values().filter(|pool| pool.ranges.iter().any(|range| range.contains(cidr)));
        around.map(|pool| &pool.name).max_by_key(|name| self.lineage(name).len())
    }

    pub fn is_conflict(&self, owner: &str, cidr: Cidr) -> bool {
        self.held.iter().any(|(other, blocks)| other != owner && blocks.iter().any(|block| block.overlaps(cidr)))
    }

    pub fn can_delete(&self, name: &str) -> bool {
        self.pools.contains_key(name)
            && self.pools.values().all(|pool| pool.parent.as_deref() != Some(name))
            && self.held.values().flatten().all(|&cidr| self.home_of(cidr).is_none_or(|home| home != name))
    }

    pub fn assert_pools_nest(&self) {
        for (pool, range) in self.pools.values().flat_map(|pool| pool.ranges.iter().map(move |range| (pool, *range))) {
            assert!(
                pool.parent.iter().all(|parent| self.pools[parent].ranges.iter().any(|outer| outer.contains(range)))
            );
            for other in self.pools.values().filter(|other| other.ranges.iter().any(|theirs| theirs.overlaps(range))) {
                assert!(self.lineage(&pool.name).contains(&other) || self.lineage(&other.name).contains(&pool));
            }
        }
    }

    pub fn usage(&self, name: &str) -> Option<Vec<Usage>> {
        let pool = self.pools.get(name)?;
        let of_family = |family| {
            let mut usage = Usage::empty(family, pool.prefix_length(family));
            let mut blocks = blocks_of(pool, family, usage.prefix_length);
            usage.total = Count::from(blocks.len() as u128);
            let mut take =
                |test: &dyn Fn(Cidr) -> bool| Count::from(blocks.extract_if(.., |cidr| test(*cidr)).count() as u128);
            usage.excluded = take(&|cidr| self.is_excluded(pool, cidr));
            usage.delegated = take(&|cidr| self.is_delegated(pool, cidr));
            usage.draining = take(&|cidr| is_draining(pool, cidr));
            usage.free = take(&|cidr| self.is_free(pool, cidr, None));
            let is_ours = |cidr: Cidr| cidr.family() == family && self.home_of(cidr) == Some(&pool.name);
            let held = self
                .held
                .iter()
                .flat_map(|(owner, blocks)| blocks.iter().map(move |&cidr| (owner, cidr)))
                .filter(|&(_, cidr)| is_ours(cidr));
            usage.held = held.clone().count() as u64;
            usage.conflicts = held.filter(|&(owner, cidr)| self.is_conflict(owner, cidr)).count() as u64;
            usage.cooling = self.cooling.keys().filter(|&&cidr| is_ours(cidr)).count() as u64;
            let largest_first =
                (family.width() - 6..=family.width()).flat_map(|length| blocks_of(pool, family, length));
            usage.largest_free_block = largest_first.into_iter().find(|&cidr| self.is_free(pool, cidr, None));
            usage
        };
        Some(pool.families().map(of_family).collect())
    }
}

fn is_draining(pool: &PoolSpec, cidr: Cidr) -> bool {
    pool.draining || pool.draining_ranges.iter().any(|range| range.overlaps(cidr))
}
