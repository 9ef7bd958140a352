//! Says what an address is when nobody holds it.

use cidrd::{AddressState, Cidr, Span, Unheld};

use crate::ledger::{Ledger, pool_state::PoolState, space::Space, walk};

impl Ledger {
    /// `None` if some part of `cidr` is held.
    pub fn unheld(&self, space: &str, cidr: Cidr) -> Option<Unheld> {
        let Some(space) = self.spaces.get(space) else { return Some(AddressState::OutsidePools.into()) };
        if space.held().overlapping(cidr).next().is_some() {
            return None;
        }
        let mut unheld = explain(space, cidr);
        unheld.gateway_of = space.pool_with_outside_gateway(cidr).cloned();
        Some(unheld)
    }
}

fn explain(space: &Space, cidr: Cidr) -> Unheld {
    let spans_pools = space.ranges().within(cidr).any(|(range, _)| range != cidr);
    let Some((range, home)) = space.home_of(cidr) else {
        return if spans_pools { AddressState::Mixed } else { AddressState::OutsidePools }.into();
    };
    let in_subnet = || reserved(space, home, cidr);
    let set_aside = || in_subnet().or_else(|| excluded(space, home, cidr)).or_else(|| cooling(space, cidr));
    let spec = home.spec();
    let is_draining = !spans_pools && (spec.draining || spec.draining_ranges.contains(&range));
    let mut unheld = set_aside()
        .or_else(|| is_draining.then(|| part_of(range, AddressState::Draining)))
        .or_else(|| Some(part_of(home.free.containing(cidr)?, AddressState::Free)))
        .unwrap_or_else(|| AddressState::Mixed.into());
    (unheld.pool, unheld.paused) = (Some(spec.name.clone()), spec.paused);
    unheld
}

fn part_of(extent: impl Into<Span>, state: AddressState) -> Unheld {
    let mut unheld = Unheld::from(state);
    unheld.extent = Some(extent.into());
    unheld
}

fn reserved(space: &Space, home: &PoolState, cidr: Cidr) -> Option<Unheld> {
    let subnet = space.subnet_of(home).filter(|_| cidr.is_single_address())?;
    let address = subnet.reserved_in(cidr).next()?;
    let range = *subnet.spec().ranges.iter().find(|range| range.contains(cidr))?;
    let is_gateway = subnet.spec().gateways.contains(&address);
    Some(part_of(range, if is_gateway { AddressState::Gateway } else { AddressState::Reserved }))
}

fn excluded(space: &Space, home: &PoolState, cidr: Cidr) -> Option<Unheld> {
    let specs = space.lineage(&home.spec().name).map(PoolState::spec);
    let exclusions = specs.flat_map(|spec| spec.exclusions.iter().map(|&span| (span, &spec.name)));
    let touching = Vec::from_iter(exclusions.filter(|(span, _)| span.overlaps(cidr)));
    let spans = || touching.iter().map(|&(span, _)| span);
    let alone = touching.iter().find(|(span, _)| span.first() <= cidr.address() && cidr.last_address() <= span.last());
    let (extent, pool) = alone.copied().or_else(|| {
        let joined = Span::new(spans().map(Span::first).min()?, spans().map(Span::last).max()?).ok()?;
        let is_covered = walk::without(&[cidr], &Vec::from_iter(spans().flat_map(Span::cidrs))).is_empty();
        is_covered.then_some((joined, touching.first()?.1))
    })?;
    let mut unheld = part_of(extent, AddressState::Excluded);
    unheld.excluded_by = Some(pool.clone());
    Some(unheld)
}

fn cooling(space: &Space, cidr: Cidr) -> Option<Unheld> {
    let around = space.cooling().overlapping(cidr).take_while(|(block, _)| block.cidr.contains(cidr));
    let (block, end) = around.max_by_key(|(_, end)| end)?;
    let mut unheld = part_of(block.cidr, AddressState::Cooling);
    (unheld.last_owner, unheld.cooldown_end) = (Some(block.owner.clone()), Some(*end));
    Some(unheld)
}
