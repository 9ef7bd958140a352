//! The request that creates a layout's missing pools.
//!
//! A paused pool, as after a restore or `--back`, gives a range only to a child that absorbs. That also takes in the
//! pools and the held blocks there, so it is asked for only where there are none but the move's own.

use std::iter;

use cidrd::{Allocation, ApplyPoolsRequest, Cidr, CreatePoolRequest, Pool, PoolSpec, kubernetes::Owner};

use super::{Settings, layout::Layout};

#[derive(Default)]
pub struct Creation {
    pub request: ApplyPoolsRequest,
    pub problems: Vec<String>,
}

fn belongs_in_a_network(held: &Allocation, settings: &Settings) -> bool {
    match Owner::parse(&held.owner) {
        Some(Owner::Attachment { cluster, .. } | Owner::Stable { cluster, .. }) => cluster == settings.cluster_name,
        Some(Owner::Gateway(_)) => true,
        _ => held.owner.starts_with(&format!("whereabouts/{}/", settings.cluster_name)),
    }
}

impl Creation {
    /// `held` is what the server has in the group's subnets, and `on_server` the pools of every space.
    pub fn new(layout: &Layout, on_server: &[Pool], held: &[Allocation], settings: &Settings) -> Self {
        let mut creation = Self::default();
        for spec in layout.missing() {
            let existing = || on_server.iter().map(|pool| &pool.spec).filter(|other| other.space == spec.space);
            let parent_of = |child: &PoolSpec| {
                existing().chain(&layout.pools).find(|other| Some(&other.name) == child.parent.as_ref())
            };
            let ancestors = iter::successors(parent_of(spec), |child| parent_of(child));
            let ancestors = Vec::from_iter(ancestors.take(on_server.len() + layout.pools.len()).map(|it| &it.name));
            let source = ancestors.iter().find_map(|&name| existing().find(|other| other.name == *name));
            let mut create = CreatePoolRequest::from(spec.clone());
            if let Some(source) = source.filter(|source| source.paused) {
                let is_inside = |block: Cidr| spec.ranges.iter().any(|range| range.overlaps(block));
                let pools = existing()
                    .filter(|other| !ancestors.contains(&&other.name) && other.ranges.iter().copied().any(is_inside))
                    .map(|other| format!("pool {}", other.name));
                let blocks = held
                    .iter()
                    .filter(|held| held.cidrs().any(is_inside) && !belongs_in_a_network(held, settings))
                    .map(|held| format!("what {} holds", held.owner));
                let unwanted = pools.chain(blocks).next();
                create.absorb = unwanted.is_none();
                creation.problems.extend(unwanted.map(|unwanted| {
                    format!("pool {} would take {unwanted} from {}; move that out of its range", spec.name, source.name)
                }));
            }
            creation.request.create.push(create);
        }
        creation
    }
}
