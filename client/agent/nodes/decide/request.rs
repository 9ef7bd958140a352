//! What to ask for on a Node's behalf. Each family has its source, and together they make one allocation.

use cidrd::{AllocateRequest, BlockRequest, Cidr, Family, Pool, PoolKind};

use super::{
    annotations::Pins,
    host_prefix,
    pass::{Pass, Stop},
    problem::Problem,
};
use crate::nodes::model::{
    instance::{Instance, InstanceId},
    node::Node,
    source::Source,
    state::State,
};

pub struct Plan {
    /// For the blocks that come from pools. Sending it again returns the same blocks.
    pub request: AllocateRequest,
    /// The blocks that a cloud has chosen.
    pub from_cloud: Vec<Cidr>,
    /// The families of both, in the order that the Node gets them.
    pub families: Vec<Family>,
}

pub fn plan(state: &State, pass: &Pass, node: &Node) -> Result<Plan, Stop> {
    let settings = &state.settings;
    let depends_on_provider = settings.by_provider || settings.sources.values().any(|source| source.cloud().is_some());
    if depends_on_provider && node.provider_id.is_empty() && node.is_uninitialized {
        let why = "waiting for the cloud controller to set the Node's providerID";
        return Err(Problem::NotAvailable(why.into()).into());
    }
    let pins = Pins::of(state, node)?;
    let mut request = AllocateRequest::new(state.owner(&node.name)).space(&settings.space).uid(&node.uid);
    request.labels = state.labels(node, []);
    request.avoid = state.service_ranges();
    request.avoid.extend(state.unadoptable.iter().flat_map(|name| state.nodes.blocks_in_use(name)));
    let selects = settings.select_pools && pins.pool.is_none();
    if selects {
        wait_for_labels(state, node)?;
        request.match_labels = node.labels.clone();
        request.match_kind = Some(PoolKind::Blocks);
        request.fallback_pool = settings.pool.clone();
    } else {
        request.pool = pins.pool.clone().or(settings.pool.clone());
    }

    let families = wanted_families(state, node, request.pool.as_ref())?;
    pins.check_families(|family| families.contains(&family) && settings.source_of(node, family).cloud().is_none())?;
    let from_cloud = cloud_blocks(state, pass, node, &families)?;
    for &family in &families {
        let from_host = match settings.source_of(node, family) {
            Source::Gce | Source::Aws => continue,
            Source::Pool => None,
            Source::HostPrefix => host_prefix::block_request(state, pass, node, &mut request.avoid)?,
        };
        let mut block = from_host.unwrap_or_else(|| {
            let mut block = BlockRequest::of(family);
            // A selected or pinned pool has its own size.
            if !selects && pins.pool.is_none() {
                let managed = settings.manages_pool().then(|| settings.managed_mask_size(family));
                block.prefix_length = managed.or(settings.mask_sizes.get(&family).copied());
            }
            block
        });
        pins.apply(family, &mut block);
        request.blocks.push(block);
    }
    request.avoid.extend(&from_cloud);
    Ok(Plan { request, from_cloud, families })
}

/// The Node's blocks of those families that come from a cloud: all of them, or none.
pub fn cloud_blocks(state: &State, pass: &Pass, node: &Node, families: &[Family]) -> Result<Vec<Cidr>, Stop> {
    let sources = families.iter().map(|&family| (family, state.settings.source_of(node, family)));
    let block =
        |(family, cloud)| Ok(instance(pass, instance_id(node, cloud)?)?.block(family).map_err(Problem::Cloud)?);
    sources.filter(|(_, source)| source.cloud().is_some()).map(block).collect()
}

pub fn instance_id(node: &Node, cloud: Source) -> Result<InstanceId, Problem> {
    cloud.check_built().map_err(Problem::Refused)?;
    if node.provider_id.is_empty() {
        return Err(Problem::NotAvailable("waiting for the Node's providerID, which names its instance".into()));
    }
    let parse = if cloud == Source::Gce { InstanceId::on_gce } else { InstanceId::on_aws };
    parse(&node.provider_id).map_err(Problem::Refused)
}

/// What the cloud said of an instance just before this pass.
pub fn instance(pass: &Pass, id: InstanceId) -> Result<&Instance, Stop> {
    let answer = pass.cloud_answer.as_ref().filter(|answer| answer.id == id).ok_or(Stop::AskCloud(id))?;
    answer.instance.as_ref().map_err(|why| Problem::Cloud(why.clone()).into())
}

/// A Node can never gain a family later. So it waits if a pool is missing, and a draining pool's families count.
fn wanted_families(state: &State, node: &Node, named_pool: Option<&String>) -> Result<Vec<Family>, Problem> {
    let settings = &state.settings;
    let pools: Vec<_> = match settings.pool.as_ref().or(named_pool) {
        _ if settings.manages_pool() => Vec::new(),
        Some(name) => {
            let missing = || Problem::NotAvailable(format!("there is no pool {name:?} in space {:?}", settings.space));
            vec![state.cache.pools.get(name).ok_or_else(missing)?]
        }
        None if settings.select_pools => {
            let pools: Vec<_> = selectable(state).filter(|pool| pool.spec.selector.matches(&node.labels)).collect();
            if pools.is_empty() {
                let why = format!("no auto_select pool in space {:?} selects the Node's labels", settings.space);
                return Err(Problem::NotAvailable(why));
            }
            pools
        }
        None => Vec::new(),
    };
    Ok(settings.families(node, pools.iter().flat_map(|pool| pool.spec.families())))
}

fn selectable(state: &State) -> impl Iterator<Item = &Pool> {
    state.cache.pools.values().filter(|pool| pool.spec.auto_select && pool.spec.kind == PoolKind::Blocks)
}

/// The cloud controller adds labels such as the zone. The Node waits for that only if a selector asks about a label
/// that it lacks.
fn wait_for_labels(state: &State, node: &Node) -> Result<(), Problem> {
    if !node.is_uninitialized {
        return Ok(());
    }
    let mut keys = selectable(state).filter(|pool| !pool.spec.draining).flat_map(|pool| pool.spec.selector.keys());
    match keys.find(|key| node.labels.get(key).is_none()) {
        Some(key) => Err(Problem::NotAvailable(format!(
            "waiting for the cloud controller to initialize the Node, since the label {key} may choose its pool"
        ))),
        None => Ok(()),
    }
}
