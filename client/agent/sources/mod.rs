//! Where a Node's blocks come from. Each family has a source, and together they make one grant.

#[cfg(feature = "aws")]
mod aws;
#[cfg(feature = "aws")]
mod aws_endpoint;
#[cfg(feature = "aws")]
mod aws_instance;
pub mod cloud;
#[cfg(feature = "cloud")]
mod cloud_http;
#[cfg(feature = "gcp")]
mod gce;
pub mod host_prefix;
pub mod instance;
pub mod lookups;
pub mod pins;

use cidrd::{AllocateRequest, Allocation, BlockRequest, Cidr, Family, PoolKind};

use self::pins::Pins;
use crate::{context::Context, node::Node, problem::Problem, settings::Settings};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Pool,
    HostPrefix,
    Gce,
    Aws,
}

impl Source {
    /// The name that marks this source's blocks, if it is a cloud.
    pub fn cloud(self) -> Option<&'static str> {
        match self {
            Self::Pool | Self::HostPrefix => None,
            Self::Gce => Some("gce"),
            Self::Aws => Some("aws"),
        }
    }

    pub fn check_built(self) -> Result<(), String> {
        let feature = match self {
            Self::Gce if !cfg!(feature = "gcp") => "gcp",
            Self::Aws if !cfg!(feature = "aws") => "aws",
            _ => return Ok(()),
        };
        Err(format!("this cidrd-agent was built without that cloud; build it with --features {feature}"))
    }
}

pub fn source_of(settings: &Settings, node: &Node, family: Family) -> Source {
    let by_provider = match (node.provider_id.split_once("://"), family) {
        _ if !settings.by_provider => Source::Pool,
        (Some(("gce", _)), _) => Source::Gce,
        (_, Family::Ipv4) => Source::Pool,
        (Some(("aws", _)), Family::Ipv6) => Source::Aws,
        (_, Family::Ipv6) => Source::HostPrefix,
    };
    settings.sources.get(&family).copied().unwrap_or(by_provider)
}

/// The families that a Node gets, in order. Empty if only the selected pools can tell.
pub fn families(context: &Context<'_>, node: &Node) -> Vec<Family> {
    let pool =
        context.settings.pool.as_ref().filter(|_| !context.settings.manages_pool()).and_then(|name| context.pool(name));
    families_with(context.settings, node, pool.iter().flat_map(|pool| pool.spec.families()))
}

/// The same, given the families of `--pool`.
pub fn families_with(settings: &Settings, node: &Node, of_pool: impl Iterator<Item = Family>) -> Vec<Family> {
    let of = |ranges: &[Cidr]| ranges.iter().map(|range| range.family()).collect::<Vec<_>>();
    let (of_cluster, of_services) = (of(&settings.cluster_ranges), of(&settings.service_ranges));
    let mut families: Vec<_> =
        of_cluster.iter().copied().chain(of_pool).chain(settings.sources.keys().copied()).collect();
    if settings.by_provider {
        // As each cloud's own allocator decides: GCE's by the services' families, while AWS's is for IPv6.
        match source_of(settings, node, Family::Ipv6) {
            Source::Gce => families.extend(&of_services),
            Source::Aws => families.push(Family::Ipv6),
            _ => {}
        }
        let alone = if source_of(settings, node, Family::Ipv4) == Source::Gce { Family::Ipv4 } else { Family::Ipv6 };
        families.extend(families.is_empty().then_some(alone));
    }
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
    let depends_on_provider = settings.by_provider || settings.sources.values().any(|source| source.cloud().is_some());
    if depends_on_provider && node.provider_id.is_empty() && node.is_uninitialized {
        return Err(Problem::NotAvailable("waiting for the cloud controller to set the Node's providerID".into()));
    }
    let pins = Pins::of(context, node)?;
    let mut request = AllocateRequest::new(context.owner(&node.name)).space(&settings.space).uid(&node.uid);
    request.labels = context.labels();
    request.avoid = context.service_ranges();
    request
        .avoid
        .extend(context.unadoptable.borrow().iter().flat_map(|name| context.nodes.borrow().blocks_in_use(name)));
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
    pins.check_families(|family| families.contains(&family) && source_of(settings, node, family).cloud().is_none())?;
    let from_cloud = cloud::blocks(context, node, &families)?;
    for &family in &families {
        let from_host = match source_of(settings, node, family) {
            Source::Gce | Source::Aws => continue,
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
    if from_cloud.is_empty() {
        return Ok(context.server.allocate(request).await?);
    }
    request.avoid.extend(&from_cloud);
    let granted = if request.blocks.is_empty() { None } else { Some(context.server.allocate(request).await?) };
    cloud::record(context, node, &families, &from_cloud, granted).await
}

/// A Node can never gain a family, so none is left out because a pool is missing, draining or unknown for now.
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
                record.pools.values().filter(|pool| is_for_nodes(pool) && pool.spec.selector.matches(&node.labels));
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

fn is_for_nodes(pool: &cidrd::Pool) -> bool {
    pool.spec.auto_select && pool.spec.kind == PoolKind::Blocks
}

/// The cloud controller adds labels such as the zone. It is waited for only if a selector asks for one that is missing.
fn wait_for_labels(context: &Context<'_>, node: &Node) -> Result<(), Problem> {
    if !node.is_uninitialized {
        return Ok(());
    }
    let record = context.record.borrow();
    let selectable = record.pools.values().filter(|pool| is_for_nodes(pool) && !pool.spec.draining);
    let mut keys = selectable.flat_map(|pool| pool.spec.selector.keys());
    match keys.find(|key| node.labels.get(key).is_none()) {
        Some(key) => Err(Problem::NotAvailable(format!(
            "waiting for the cloud controller to initialize the Node, since the label {key} may choose its pool"
        ))),
        None => Ok(()),
    }
}
