//! Where a Node's blocks come from. Each family has a source, and together they make one grant.

pub mod host_prefix;
mod pins;

use cidrd::{AllocateRequest, Allocation, BlockRequest, Cidr, Family, PoolKind};

use self::pins::Pins;
use crate::{context::Context, node::Node, problem::Problem, settings::Settings};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Pool,
    HostPrefix,
}

pub fn source_of(settings: &Settings, _node: &Node, family: Family) -> Source {
    settings.sources.get(&family).copied().unwrap_or(Source::Pool)
}

/// The families that a Node gets, in order. Empty if only the selected pools can tell.
pub fn families(context: &Context<'_>, node: &Node) -> Vec<Family> {
    let pool =
        context.settings.pool.as_ref().filter(|_| !context.settings.manages_pool()).and_then(|name| context.pool(name));
    families_with(context.settings, node, pool.iter().flat_map(|pool| pool.spec.families()))
}

/// The same, given the families of `--pool`.
pub fn families_with(settings: &Settings, _node: &Node, of_pool: impl Iterator<Item = Family>) -> Vec<Family> {
    let of = |ranges: &[Cidr]| ranges.iter().map(|range| range.family()).collect::<Vec<_>>();
    let (of_cluster, of_services) = (of(&settings.cluster_ranges), of(&settings.service_ranges));
    let mut families: Vec<_> =
        of_cluster.iter().copied().chain(of_pool).chain(settings.sources.keys().copied()).collect();
    families.sort();
    families.dedup();
    // The first family must be the cluster's primary one, which the services' ranges also show.
    let order = if of_cluster.len() == 2 || of_services.is_empty() { of_cluster } else { of_services };
    families.sort_by_key(|family| order.first() != Some(family));
    families
}

/// Asks the server for the Node's blocks. Asking again returns the same ones.
pub async fn grant(context: &Context<'_>, node: &Node) -> Result<Allocation, Problem> {
    let settings = context.settings;
    let pins = Pins::of(context, node)?;
    let mut request = AllocateRequest::new(context.owner(&node.name)).space(&settings.space).uid(&node.uid);
    request.labels = context.labels();
    request.avoid = context.service_ranges();
    let selects = settings.select_pools && pins.pool.is_none();
    if selects {
        wait_for_labels(context, node)?;
        request.match_labels = node.labels.clone();
        request.match_kind = Some(PoolKind::Blocks);
        request.fallback_pool = settings.pool.clone();
    } else {
        request.pool = pins.pool.clone().or(settings.pool.clone());
    }

    let families = wanted_families(context, node, &request)?;
    pins.check_families(&families)?;
    for family in families {
        let from_host = match source_of(settings, node, family) {
            Source::Pool => None,
            Source::HostPrefix => host_prefix::block_request(context, node, &mut request.avoid).await?,
        };
        let mut block = from_host.unwrap_or_else(|| {
            let mut block = BlockRequest::of(family);
            // Selected and pinned pools have sizes of their own, and the flag's is the cluster's pool's default.
            if !selects && pins.pool.is_none() {
                let managed = settings.manages_pool().then(|| settings.managed_mask_size(family));
                block.prefix_length = managed.or(settings.mask_sizes.get(&family).copied());
            }
            block
        });
        pins.apply(family, &mut block);
        request.blocks.push(block);
    }
    Ok(context.server.allocate(request).await?)
}

/// A Node can never gain a family, so none is left out because a pool is missing or unknown for now.
fn wanted_families(context: &Context<'_>, node: &Node, request: &AllocateRequest) -> Result<Vec<Family>, Problem> {
    let settings = context.settings;
    let record = context.record.borrow();
    let pools: Vec<_> = match settings.pool.as_ref().or(request.pool.as_ref()) {
        _ if settings.manages_pool() => Vec::new(),
        Some(name) => {
            let missing = || Problem::NotAvailable(format!("there is no pool {name:?} in space {:?}", settings.space));
            vec![record.pools.get(name).ok_or_else(missing)?]
        }
        None if settings.select_pools => {
            let selecting =
                record.pools.values().filter(|pool| is_selectable(pool) && pool.spec.selector.matches(&node.labels));
            let pools: Vec<_> = selecting.collect();
            if pools.is_empty() {
                return Err(Problem::NotAvailable(format!(
                    "no auto_select pool in space {:?} selects the Node's labels",
                    settings.space
                )));
            }
            pools
        }
        None => Vec::new(),
    };
    Ok(families_with(settings, node, pools.iter().flat_map(|pool| pool.spec.families())))
}

fn is_selectable(pool: &cidrd::Pool) -> bool {
    pool.spec.auto_select && pool.spec.kind == PoolKind::Blocks && !pool.spec.draining
}

/// The cloud controller adds labels such as the zone. It is waited for only if a selector asks for one that is missing.
fn wait_for_labels(context: &Context<'_>, node: &Node) -> Result<(), Problem> {
    if !node.is_uninitialized {
        return Ok(());
    }
    let record = context.record.borrow();
    let mut keys = record.pools.values().filter(|pool| is_selectable(pool)).flat_map(|pool| pool.spec.selector.keys());
    match keys.find(|key| node.labels.get(key).is_none()) {
        Some(key) => Err(Problem::NotAvailable(format!(
            "waiting for the cloud controller to initialize the Node, since the label {key} may choose its pool"
        ))),
        None => Ok(()),
    }
}
