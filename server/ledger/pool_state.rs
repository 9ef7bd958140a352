//! One pool, with what is derived from it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use cidrd::{Cidr, Family, Pool, PoolSpec, Span, Strategy, Usage};

use super::free_space::{FreeSpace, Wanted};

/// Each of the four layers of free space is the one before it, less something. Equal layers share their memory.
#[derive(Default)]
pub struct PoolState {
    pub pool: Arc<Pool>,
    /// Its ranges, less exclusions and its subnet's gateway, network and broadcast addresses.
    pub usable: Arc<FreeSpace>,
    /// Less its children's ranges.
    pub undelegated: Arc<FreeSpace>,
    /// Less what is draining: what the pool would offer if nothing were held or cooling.
    pub grantable: Arc<FreeSpace>,
    pub free: Arc<FreeSpace>,
    pub cursors: BTreeMap<Family, Cidr>,
    /// The figures that change only with the settings of pools.
    capacity: Vec<Usage>,
    /// By range. Pairing them takes too long to repeat for each block.
    gateways: BTreeMap<Cidr, IpAddr>,
    /// In address order, with those that overlap joined.
    exclusions: Vec<Span>,
    reserved: BTreeSet<IpAddr>,
}

impl PoolState {
    /// Replaces the settings. The layers stay as they are until they are laid out.
    pub fn set_pool(&mut self, pool: Arc<Pool>) {
        self.gateways = pool.spec.gateways_by_range().collect();
        self.reserved = pool.spec.reserved_addresses().collect();
        self.exclusions.clone_from(&pool.spec.exclusions);
        self.exclusions.sort();
        self.exclusions.dedup_by(|next, kept| {
            let joined = Span::new(kept.first(), kept.last().max(next.last())).ok();
            joined.filter(|_| next.first() <= kept.last()).map(|joined| *kept = joined).is_some()
        });
        self.pool = pool;
    }

    pub fn gateway_of(&self, range: Cidr) -> Option<IpAddr> {
        self.gateways.get(&range).copied()
    }

    pub fn spec(&self) -> &PoolSpec {
        &self.pool.spec
    }

    /// The parts of its own exclusions that lie in `window`.
    pub fn exclusions_in(&self, window: Cidr) -> impl Iterator<Item = Span> {
        let first = self.exclusions.partition_point(|span| span.last() < window.address());
        self.exclusions[first..].iter().map_while(move |&span| clipped(span, window))
    }

    /// Its gateway, network and broadcast addresses in `window`. Those of a slice mean nothing: ask its subnet.
    pub fn reserved_in(&self, window: Cidr) -> impl Iterator<Item = IpAddr> {
        self.reserved.range(window.address()..=window.last_address()).copied()
    }

    /// Replaces each layer within `window`, from `usable` to `free`.
    pub fn replace_layers(&mut self, window: Cidr, parts: [FreeSpace; 4]) {
        let boundary = self.spec().ranges.iter().copied().find(|range| range.contains(window)).unwrap_or(window);
        let layers = [&mut self.usable, &mut self.undelegated, &mut self.grantable, &mut self.free];
        for (layer, part) in layers.into_iter().zip(parts) {
            Arc::make_mut(layer).replace(window, part, boundary);
        }
    }

    /// Once the layers are up to date.
    pub fn finish_layout(&mut self) {
        let mut previous = self.usable.clone();
        for layer in [&mut self.undelegated, &mut self.grantable, &mut self.free] {
            if *layer == previous {
                *layer = previous;
            }
            previous = layer.clone();
        }
        let spec = &self.pool.spec;
        let whole = FreeSpace::of(spec.ranges.iter().copied());
        let capacity = spec.families().map(|family| {
            let mut usage = Usage::empty(family, spec.prefix_length(family));
            let [total, usable, undelegated, grantable] = [&whole, &*self.usable, &*self.undelegated, &*self.grantable]
                .map(|layer| layer.count(family, usage.prefix_length));
            (usage.excluded, usage.delegated) = (&total - &usable, &usable - &undelegated);
            (usage.draining, usage.total) = (&undelegated - &grantable, total);
            usage
        });
        self.capacity = capacity.collect();
    }

    pub fn take(&mut self, block: Cidr) {
        Arc::make_mut(&mut self.free).remove(block);
    }

    /// Frees whatever is grantable in `window`, and then takes `obstacles` out again.
    pub fn refresh(&mut self, window: Cidr, obstacles: &[Cidr]) {
        let grantable = self.grantable.overlapping(window);
        if grantable.is_empty() {
            return;
        }
        let free = Arc::make_mut(&mut self.free);
        free.remove(window);
        grantable.into_iter().for_each(|hole| free.insert(if hole.contains(window) { window } else { hole }, hole));
        obstacles.iter().for_each(|&obstacle| free.remove(obstacle));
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

/// The part of `span` in `window`, if there is one.
pub fn clipped(span: Span, window: Cidr) -> Option<Span> {
    Span::new(span.first().max(window.address()), span.last().min(window.last_address()))
        .ok()
        .filter(|_| span.overlaps(window))
}
