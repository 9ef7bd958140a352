//! The pools of a group: one for its subnets, and a slice for each part of them that some networks use.

use std::{collections::BTreeSet, net::IpAddr};

use cidrd::{
    Cidr, Pool, PoolKind, PoolSpec, Span,
    kubernetes::{CLUSTER_ID_LABEL, WHEREABOUTS_MOVED, WHEREABOUTS_STAGE_LABEL},
    wire::listed,
};

use super::{Settings, group::Group, network::Network, records::object_name};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    Moving,
    Moved,
    MovingBack,
    MovedBack,
}

impl Stage {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Moving => "moving",
            Self::Moved => WHEREABOUTS_MOVED,
            Self::MovingBack => "moving-back",
            Self::MovedBack => "moved-back",
        }
    }

    pub fn is_of(self, pool: &PoolSpec) -> bool {
        pool.labels.get(WHEREABOUTS_STAGE_LABEL) == Some(self.as_str())
    }
}

#[derive(Debug, Default)]
pub struct Layout {
    /// Parents first.
    pub pools: Vec<PoolSpec>,
    /// Those of them that the server has.
    pub existing: Vec<Pool>,
    /// The pool of each of the group's networks.
    pub pool_names: Vec<String>,
    pub notes: Vec<String>,
    pub problems: Vec<String>,
}

/// Networks that can use one pool.
struct Share<'a> {
    networks: Vec<&'a Network>,
    bounds: Vec<Span>,
    exclusions: Vec<Cidr>,
}

fn without(blocks: impl IntoIterator<Item = Cidr>, holes: &[Cidr]) -> Vec<Cidr> {
    let cut = |block: Cidr| match holes.iter().find(|hole| hole.overlaps(block)) {
        None => vec![block],
        Some(hole) if hole.contains(block) => Vec::new(),
        Some(_) => {
            let ends = [block.address(), block.last_address()];
            let halves = ends.into_iter().filter_map(|end| Cidr::around(end, block.prefix_length() + 1));
            without(Vec::from_iter(halves), holes)
        }
    };
    blocks.into_iter().flat_map(cut).collect()
}

impl<'a> Share<'a> {
    fn of(network: &'a Network) -> Self {
        let exclusions = network.ranges.iter().flat_map(|range| range.exclusions.clone()).collect();
        Self { networks: vec![network], bounds: network.ranges.iter().map(|range| range.bounds).collect(), exclusions }
    }

    fn blocks(&self) -> Vec<Cidr> {
        self.bounds.iter().flat_map(|span| span.cidrs()).collect()
    }

    /// Whether each family has an address left.
    fn has_room(&self, holes: &[Cidr]) -> bool {
        self.networks[0].ranges.iter().all(|range| {
            let edges = [range.subnet.address().into(), range.subnet.last_address().into()];
            !without(range.bounds.cidrs(), &[holes, &self.exclusions, &edges].concat()).is_empty()
        })
    }

    fn size(&self) -> u128 {
        let sizes = without(self.blocks(), &self.exclusions).into_iter().map(|it| it.last_bits() - it.first_bits());
        sizes.fold(0, |sum, size| sum.saturating_add(size).saturating_add(1))
    }

    fn title(&self) -> String {
        listed(self.networks.iter().map(|network| network.path()))
    }

    /// That of its first network, with the namespace if another pool could want that name.
    fn name(&self, all: &[Network], settings: &Settings) -> String {
        let first = &self.networks[0].definition;
        let is_rival = |other: &Network| {
            other.definition.name == first.name && self.networks.iter().all(|own| own.path() != other.path())
        };
        let namespace = if all.iter().any(is_rival) { format!("{}-", first.namespace) } else { String::new() };
        let in_use = self.networks.iter().find_map(|network| network.definition.pool());
        in_use.unwrap_or_else(|| format!("{}{namespace}{}", settings.pool_prefix, first.name))
    }
}

/// Narrowest first.
fn shares(group: &Group) -> Vec<Share<'_>> {
    let mut shares: Vec<Share> = Vec::new();
    for new in group.networks.iter().map(Share::of) {
        match shares.iter_mut().find(|share| share.bounds == new.bounds && share.has_room(&new.exclusions)) {
            Some(share) => {
                share.networks.extend(new.networks);
                share.exclusions.extend(new.exclusions);
            }
            None => shares.push(new),
        }
    }
    shares.sort_by_key(Share::size);
    shares
}

pub fn is_ours(pool: &PoolSpec, settings: &Settings) -> bool {
    pool.labels.get(WHEREABOUTS_STAGE_LABEL).is_some()
        && pool.labels.get(CLUSTER_ID_LABEL) == Some(&settings.cluster_id)
}

impl Layout {
    /// `all` are the cluster's networks, and `on_server` the pools of every space.
    pub fn new(group: &Group, all: &[Network], on_server: &[Pool], settings: &Settings) -> Self {
        let mut layout = Self::default();
        if !group.problems.is_empty() {
            return layout;
        }
        let on_server = Vec::from_iter(on_server.iter().filter(|pool| pool.spec.space == group.space));
        let pool = |name: String, ranges: Vec<Cidr>, parent: Option<String>| {
            let mut spec = PoolSpec::new(name, ranges);
            (spec.space, spec.kind, spec.parent, spec.paused) =
                (group.space.clone(), PoolKind::Addresses, parent, true);
            spec.labels.insert(WHEREABOUTS_STAGE_LABEL, Stage::Moving.as_str());
            spec.labels.insert(CLUSTER_ID_LABEL, &settings.cluster_id);
            spec
        };
        let others = || on_server.iter().map(|pool| &pool.spec).filter(|spec| !is_ours(spec, settings));
        let outer = others().filter(|spec| spec.kind == PoolKind::Blocks).filter_map(|spec| {
            let around = |subnet: &Cidr| spec.ranges.iter().find(|range| range.contains(*subnet));
            let lengths = group.subnets.iter().map(|subnet| around(subnet).map(|range| range.prefix_length()));
            Some((lengths.collect::<Option<Vec<_>>>()?, spec.parent.is_some(), &spec.name))
        });
        let name = format!("{}subnet-{}", settings.pool_prefix, object_name("", group.subnets[0]));
        let mut subnets = pool(name, group.subnets.clone(), outer.max().map(|(_, _, name)| name.clone()));
        let gateways = layout.gateways(group);
        subnets.gateways = Vec::from_iter(BTreeSet::from_iter(gateways.iter().map(|(_, gateway)| *gateway)));

        // An operator, or another cluster's move, may have made the subnet's pool.
        let shared = others().find(|spec| {
            spec.kind == PoolKind::Addresses && group.subnets.iter().all(|subnet| spec.ranges.contains(subnet))
        });
        let given = shared.unwrap_or(&subnets).gateways_by_range().filter(|(range, _)| group.subnets.contains(range));
        if BTreeSet::from_iter(given) != gateways {
            let pool = &shared.unwrap_or(&subnets).name;
            layout.problems.push(format!("pool {pool} would give these networks other gateways than they have"));
        }
        let shares = shares(group);
        let is_whole = shared.is_none() && shares.len() == 1 && shares[0].blocks() == group.subnets;
        let parent = shared.unwrap_or(&subnets).name.clone();
        layout.pools.extend((shared.is_none() && !is_whole).then(|| subnets.clone()));
        layout.pool_names = vec![String::new(); group.networks.len()];
        let mut taken = Vec::new();
        for (at, share) in shares.iter().enumerate() {
            let name = share.name(all, settings);
            let ranges = layout.ranges(share, shares.iter().enumerate().filter(|it| it.0 != at).map(|it| it.1), &taken);
            taken.extend(&ranges);
            let mut spec = if is_whole { subnets.clone() } else { pool(String::new(), ranges, Some(parent.clone())) };
            let exclusions = share.exclusions.iter().filter(|it| spec.ranges.iter().any(|range| range.overlaps(**it)));
            spec.exclusions = Vec::from_iter(BTreeSet::from_iter(exclusions.map(|&block| Span::from(block))));
            for (network, pool) in group.networks.iter().zip(&mut layout.pool_names) {
                if share.networks.iter().any(|own| own.path() == network.path()) {
                    pool.clone_from(&name);
                }
            }
            spec.name = name;
            layout.pools.push(spec);
        }
        layout.compare(group, &on_server, settings);
        layout
    }

    fn gateways(&mut self, group: &Group) -> BTreeSet<(Cidr, IpAddr)> {
        let gateways = BTreeSet::from_iter(group.ranges().filter_map(|range| Some((range.subnet, range.gateway?))));
        for &(subnet, gateway) in &gateways {
            for network in &group.networks {
                let path = network.path();
                match network.ranges.iter().find(|range| range.subnet == subnet).map(|range| range.gateway) {
                    Some(Some(own)) if own > gateway => {
                        self.problems.push(format!("{subnet} has the gateways {gateway} and {own}, and can have one"));
                    }
                    Some(None) if network.has_route_without_gateway() => self
                        .problems
                        .push(format!("{path} would get its subnet's gateway {gateway}, which changes its routes")),
                    Some(None) => self.notes.push(format!("{path} gets its subnet's gateway {gateway}")),
                    _ => {}
                }
            }
        }
        gateways
    }

    /// Slices cannot overlap. So each leaves to the others what it excludes, and what a narrower one has.
    fn ranges<'a>(&mut self, share: &Share, others: impl Iterator<Item = &'a Share<'a>>, taken: &[Cidr]) -> Vec<Cidr> {
        let (title, theirs) = (share.title(), Vec::from_iter(others.flat_map(Share::blocks)));
        if !share.has_room(taken) {
            self.problems.push(format!("{title} would have no address left; give it a range of its own"));
        } else if without(share.blocks(), &share.exclusions).iter().any(|own| taken.iter().any(|it| it.overlaps(*own)))
        {
            self.notes.push(format!("{title}: new pods get no address in a narrower network's range"));
        }
        let excluded = |network: &&Network| BTreeSet::from_iter(Share::of(network).exclusions);
        if BTreeSet::from_iter(share.networks.iter().map(excluded)).len() > 1 {
            self.notes.push(format!("{title} share a pool, which excludes what any of them does"));
        }
        let left = share.exclusions.iter().filter(|own| theirs.iter().any(|block| block.overlaps(**own)));
        without(share.blocks(), &Vec::from_iter(left.chain(taken).copied()))
    }

    fn compare(&mut self, group: &Group, on_server: &[&Pool], settings: &Settings) {
        for wanted in &self.pools {
            let Some(&pool) = on_server.iter().find(|pool| pool.spec.name == wanted.name) else { continue };
            let Pool { spec, .. } = pool;
            if !is_ours(spec, settings) {
                self.problems.push(format!("pool {} exists, and no move made it; give --pool-prefix", spec.name));
                continue;
            }
            self.existing.push(pool.clone());
            // Once the networks use it, the operator may change it.
            let is_same = without(spec.ranges.clone(), &wanted.ranges).is_empty()
                && without(wanted.ranges.clone(), &spec.ranges).is_empty()
                && wanted.exclusions.iter().all(|span| spec.exclusions.contains(span))
                && wanted.gateways.iter().all(|gateway| spec.gateways.contains(gateway));
            if !is_same && !group.networks.iter().all(Network::is_rewritten) {
                let fix = "make it match, or delete it";
                self.problems.push(format!("pool {} is from an earlier move, and differs now; {fix}", spec.name));
            }
        }
    }

    pub fn missing(&self) -> impl Iterator<Item = &PoolSpec> {
        self.pools.iter().filter(|spec| self.existing.iter().all(|pool| pool.spec.name != spec.name))
    }

    /// Whether every pool exists, and has reached this stage.
    pub fn is_at(&self, stage: Stage) -> bool {
        !self.pools.is_empty()
            && self.missing().next().is_none()
            && self.existing.iter().all(|pool| stage.is_of(&pool.spec))
    }
}
