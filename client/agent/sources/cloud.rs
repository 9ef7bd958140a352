//! Blocks that a cloud has already chosen. They are recorded with Adopt, and marked with their source.

use cidrd::{AdoptRequest, Adopted, Allocation, Cidr, Family, Labels, ReleaseRequest, wire::listed};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::api::Patch;
use serde_json::json;

use super::{Source, source_of};
use crate::{context::Context, node::Node, problem::Problem};

/// Each cloud's client sets itself up on first use, so no credentials are sought for a cloud without Nodes.
#[derive(Default)]
pub struct Clouds {
    #[cfg(feature = "gcp")]
    gce: super::gce::Gce,
    #[cfg(feature = "aws")]
    aws: super::aws::Ec2,
}

impl Clouds {
    pub fn forget_addresses(&self) {
        #[cfg(feature = "aws")]
        self.aws.forget_addresses();
    }
}

/// The Node's blocks of those families that come from a cloud: all of them, or none.
pub async fn blocks(context: &Context<'_>, node: &Node, families: &[Family]) -> Result<Vec<Cidr>, Problem> {
    let mut blocks = Vec::new();
    for cloud in [Source::Gce, Source::Aws] {
        let wanted: Vec<_> =
            families.iter().copied().filter(|&family| source_of(context.settings, node, family) == cloud).collect();
        if wanted.is_empty() {
            continue;
        }
        cloud.check_built().map_err(Problem::Refused)?;
        if node.provider_id.is_empty() {
            return Err(Problem::NotAvailable("waiting for the Node's providerID, which names its instance".into()));
        }
        blocks.extend(ask(context, node, cloud, &wanted).await?);
    }
    Ok(blocks)
}

#[cfg_attr(not(all(feature = "gcp", feature = "aws")), allow(unused_variables))]
async fn ask(context: &Context<'_>, node: &Node, cloud: Source, families: &[Family]) -> Result<Vec<Cidr>, Problem> {
    match cloud {
        #[cfg(feature = "gcp")]
        Source::Gce => context.clouds.gce.blocks(&context.settings.cloud, &node.provider_id, families).await,
        #[cfg(feature = "aws")]
        Source::Aws => Ok(vec![context.clouds.aws.prefix(&context.settings.cloud, &node.provider_id).await?]),
        _ => Ok(Vec::new()),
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

    // A dry run first, so that a Node which waits does not fill history with adoptions.
    check_unheld(&context.server.clone().validate_only(true).adopt(request.clone()).await?)?;
    let adopted = context.server.adopt(request).await?;
    let verdict = check_unheld(&adopted);
    if verdict.is_err() && context.nodes.borrow().blocks_in_use(&node.name).is_empty() {
        context.server.release(ReleaseRequest::of(&adopted.allocation)).await?;
    }
    verdict.map(|()| adopted.allocation)
}

/// Whether a grant has yet to get a block that comes from a cloud.
pub fn is_lacking(context: &Context<'_>, node: &Node, held: &Allocation) -> bool {
    let is_from_cloud = |&family: &Family| source_of(context.settings, node, family).cloud().is_some();
    context.nodes.borrow().blocks_in_use(&node.name).is_empty()
        && super::families(context, node).into_iter().filter(is_from_cloud).any(|family| held.block(family).is_none())
}

/// A cloud can give a range to a new instance before the old one's Node is deleted.
fn check_unheld(adopted: &Adopted) -> Result<(), Problem> {
    match adopted.conflicts.iter().find(|conflict| conflict.owner.is_empty() || conflict.owner.starts_with("node/")) {
        Some(conflict) => Err(Problem::Cloud(format!(
            "the cloud's block overlaps {}, which {} holds; waiting for that Node to be deleted",
            conflict.cidr,
            if conflict.owner.is_empty() { "someone out of scope" } else { &conflict.owner }
        ))),
        None => Ok(()),
    }
}

/// What a cloud's own allocator writes to a Node's status. It is checked at every look, so a crash is made good.
pub async fn update_status(context: &Context<'_>, node: &Node, was_just_assigned: bool) -> Result<(), Problem> {
    let is_gces = |block: &Cidr| source_of(context.settings, node, block.family()) == Source::Gce;
    let of_gce: Vec<_> = node.blocks.iter().copied().filter(is_gces).collect();
    if !of_gce.is_empty() && !node.is_network_available {
        if !was_just_assigned {
            let routed = blocks(context, node, &Vec::from_iter(of_gce.iter().map(|block| block.family()))).await?;
            if routed != of_gce {
                let (routed, of_gce) = (listed(routed), listed(of_gce));
                return Err(Problem::Refused(format!(
                    "the Node has {of_gce}, but Compute Engine routes {routed} to it"
                )));
            }
        }
        let now = Time(Timestamp::now());
        let condition = json!({
            "type": "NetworkUnavailable", "status": "False", "reason": "RouteCreated",
            "message": "The pod range is routed by Compute Engine", "lastTransitionTime": now, "lastHeartbeatTime": now,
        });
        context.cluster.patch_status(node, json!({"conditions": [condition]}), Patch::Strategic).await?;
    }
    #[cfg(feature = "aws")]
    if context.settings.cloud.aws_node_addresses && node.provider_id.starts_with("aws://") {
        let addresses = context.clouds.aws.addresses(&context.settings.cloud, &node.provider_id).await?;
        if node.reported_addresses != addresses {
            context.cluster.patch_status(node, json!({"addresses": addresses}), Patch::Merge).await?;
            tracing::info!(node = node.name, "wrote the Node's addresses");
        }
    }
    Ok(())
}
