//! One pool, with what is derived from it.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use cidrd::{Cidr, Family, Pool, PoolSpec, Span, Strategy, Usage};

use super::free_space::{FreeSpace, Wanted};

pub struct PoolState {
    pub pool: Arc<Pool>,
    /// What the pool would offer if nothing were held or cooling.
    pub grantable: FreeSpace,
    pub free: FreeSpace,
    pub cursors: BTreeMap<Family, Cidr>,
    /// The figures that change only with the pool's settings.
    capacity: Vec<Usage>,
    /// By range. Pairing them takes too long to repeat for each block.
    gateways: BTreeMap<Cidr, IpAddr>,
}

impl PoolState {
    /// A pool that offers nothing until [`Self::derive_free_space`].
    pub fn new(pool: Arc<Pool>) -> Self {
        let (grantable, free, cursors, capacity) = Default::default();
        Self { gateways: pool.spec.gateways_by_range().collect(), pool, grantable, free, cursors, capacity }
    }

    pub fn gateway_of(&self, range: Cidr) -> Option<IpAddr> {
        self.gateways.get(&range).copied()
    }

    pub fn spec(&self) -> &PoolSpec {
        &self.pool.spec
    }

    /// Works out what is grantable, given the exclusions of the pool and its ancestors and its children's ranges.
    /// Everything grantable is then free.
    pub fn derive_free_space(&mut self, exclusions: &[Span], children: &[Cidr]) {
        let spec = &self.pool.spec;
        let mut space = FreeSpace::of(spec.ranges.iter().copied());
        let mut capacity: Vec<_> = spec.families().map(|f| Usage::empty(f, spec.prefix_length(f))).collect();
        let count = |space: &FreeSpace, usage: &Usage| space.count(usage.family, usage.prefix_length);
        for usage in &mut capacity {
            usage.total = count(&space, usage);
            usage.free = usage.total.clone();
        }

        let mut set_aside = |blocks: &mut dyn Iterator<Item = Cidr>, figure: fn(&mut Usage) -> &mut cidrd::Count| {
            blocks.for_each(|block| space.remove(block));
            for usage in &mut capacity {
                let left = count(&space, usage);
                *figure(usage) = &usage.free - &left;
                usage.free = left;
            }
        };
        let draining = if spec.draining { &spec.ranges } else { &spec.draining_ranges };
        set_aside(
            &mut exclusions.iter().flat_map(|span| span.cidrs()).chain(spec.reserved_addresses().map(Cidr::from)),
            |u| &mut u.excluded,
        );
        set_aside(&mut children.iter().copied(), |u| &mut u.delegated);
        set_aside(&mut draining.iter().copied(), |u| &mut u.draining);

        self.free = space.clone();
        self.grantable = space;
        self.capacity = capacity;
    }

    /// Frees whatever is grantable in `window`, and then takes `obstacles` out again.
    pub fn refresh(&mut self, window: Cidr, obstacles: &[Cidr]) {
        self.free.remove(window);
        for grantable in self.grantable.overlapping(window) {
            self.free.insert(if grantable.contains(window) { window } else { grantable }, grantable);
        }
        obstacles.iter().for_each(|&obstacle| self.free.remove(obstacle));
    }

    /// The block that the pool's strategy would grant next.
    pub fn next_block(&self, wanted: &Wanted) -> Option<Cidr> {
        match self.spec().strategy {
            Strategy::Pack => self.free.pack(wanted),
            _ => self.free.rotate(wanted, self.cursors.get(&wanted.family).copied()),
        }
    }

    /// Usage, but for the counts of held, cooling and conflicting blocks.
    pub fn room(&self) -> impl Iterator<Item = Usage> {
        self.capacity.iter().cloned().map(|mut usage| {
            usage.free = self.free.count(usage.family, usage.prefix_length);
            usage.largest_free_block = self.free.largest(usage.family);
            usage
        })
    }
}
