//! Blocks that a cloud has already chosen. They are recorded with Adopt, and marked with their source.

use cidrd::{AdoptRequest, Allocation, Cidr, Family, Labels, Reason, wire::listed};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::api::Patch;
use serde_json::json;

use super::{
    Source,
    instance::{Instance, InstanceId},
    source_of,
};
use crate::{
    context::Context,
    node::{Node, NodeObject},
    problem::Problem,
};

/// The Node's blocks of those families that come from a cloud: all of them, or none.
pub fn blocks(context: &Context<'_>, node: &Node, families: &[Family]) -> Result<Vec<Cidr>, Problem> {
    let sources = families.iter().map(|&family| (family, source_of(context.settings, node, family)));
    let from_cloud = sources.filter(|(_, source)| source.cloud().is_some());
    from_cloud.map(|(family, cloud)| instance(context, node, cloud)?.block(family).map_err(Problem::Cloud)).collect()
}

/// What the cloud has just said of the Node's instance.
fn instance(context: &Context<'_>, node: &Node, cloud: Source) -> Result<Instance, Problem> {
    cloud.check_built().map_err(Problem::Refused)?;
    if node.provider_id.is_empty() {
        return Err(Problem::NotAvailable("waiting for the Node's providerID, which names its instance".into()));
    }
    let parse = if cloud == Source::Gce { InstanceId::on_gce } else { InstanceId::on_aws };
    let id = parse(&node.provider_id).map_err(Problem::Refused)?;
    match context.cloud_answers.borrow().get(&node.name).filter(|answer| answer.id == id) {
        Some(answer) => answer.instance.clone().map_err(Problem::Cloud),
        None => Err(Problem::NeedsLookup(id)),
    }
}

/// The cluster's label, and the source of each of `blocks` that comes from a cloud.
pub fn labels(context: &Context<'_>, node: &Node, blocks: impl Iterator<Item = Cidr>) -> Labels {
    let mut labels = context.labels();
    for family in blocks.map(Cidr::family) {
        if let Some(cloud) = source_of(context.settings, node, family).cloud() {
            labels.insert(Allocation::source_label(family), cloud);
        }
    }
    labels
}

/// Records the cloud's blocks, together with any that a pool has `granted`.
pub async fn record(
    context: &Context<'_>,
    node: &Node,
    families: &[Family],
    from_cloud: &[Cidr],
    granted: Option<Allocation>,
) -> Result<Allocation, Problem> {
    let mut blocks: Vec<_> = granted.iter().flat_map(Allocation::cidrs).chain(from_cloud.iter().copied()).collect();
    blocks.sort_by_key(|block| families.iter().position(|&family| family == block.family()));
    let mut request =
        AdoptRequest::new(context.owner(&node.name), blocks).space(&context.settings.space).uid(&node.uid);
    request.labels = labels(context, node, from_cloud.iter().copied());
    request.revision = granted.map(|granted| granted.revision);
    match context.adopt_unshared(request).await {
        // A cloud can give a range to a new instance before the old one's Node is deleted.
        Err(Problem::Server(error)) if error.reason() == Reason::BlockTaken => Err(Problem::Cloud(format!(
            "the cloud's block overlaps one that {} holds; waiting for that to be released",
            error.metadata("holder").filter(|holder| !holder.is_empty()).unwrap_or("an owner out of scope")
        ))),
        adopted => adopted,
    }
}

/// Whether a grant has yet to get a block that comes from a cloud.
pub fn is_lacking(context: &Context<'_>, node: &Node, held: &Allocation) -> bool {
    let is_from_cloud = |&family: &Family| source_of(context.settings, node, family).cloud().is_some();
    context.nodes.borrow().blocks_in_use(&node.name).is_empty()
        && super::families(context, node).into_iter().filter(is_from_cloud).any(|family| held.block(family).is_none())
}

/// What a cloud's own allocator writes to a Node's status. It is checked at every look, so a crash is made good.
pub async fn update_status(context: &Context<'_>, node: &Node) -> Result<(), Problem> {
    let is_gces = |block: &Cidr| source_of(context.settings, node, block.family()) == Source::Gce;
    let of_gce: Vec<_> = node.blocks.iter().copied().filter(is_gces).collect();
    if !of_gce.is_empty() && !node.is_network_available {
        let routed = blocks(context, node, &Vec::from_iter(of_gce.iter().map(|block| block.family())))?;
        if routed != of_gce {
            let (routed, of_gce) = (listed(routed), listed(of_gce));
            return Err(Problem::Refused(format!("the Node has {of_gce}, but Compute Engine routes {routed} to it")));
        }
        let now = Time(Timestamp::now());
        let condition = json!({
            "type": "NetworkUnavailable", "status": "False", "reason": "RouteCreated",
            "message": "The pod range is routed by Compute Engine", "lastTransitionTime": now, "lastHeartbeatTime": now,
        });
        // A strategic patch merges conditions by type.
        let patch = json!({"metadata": {"uid": node.uid}, "status": {"conditions": [condition]}});
        context.cluster.patch_status::<NodeObject>(&node.name, &Patch::Strategic(patch)).await?;
    }
    if context.settings.cloud.aws_node_addresses && node.provider_id.starts_with("aws://") {
        let known = context.cloud_addresses.borrow().get(&node.provider_id).cloned();
        let addresses = match known {
            Some(addresses) => addresses,
            None => instance(context, node, Source::Aws)?.addresses.map_err(Problem::Cloud)?,
        };
        context.cloud_addresses.borrow_mut().insert(node.provider_id.clone(), addresses.clone());
        if node.reported_addresses != addresses {
            // A merge patch replaces a list, and so keeps its order.
            let patch = json!({"metadata": {"uid": node.uid}, "status": {"addresses": addresses}});
            context.cluster.patch_status::<NodeObject>(&node.name, &Patch::Merge(patch)).await?;
            tracing::info!(node = node.name, "wrote the Node's addresses");
        }
    }
    Ok(())
}
