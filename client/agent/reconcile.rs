//! Brings one Node and its allocation in line.
//!
//! Before anything is released or taken over, the allocation is read, then the Node is read live, and
//! then the change is sent with the allocation's revision. So no delay anywhere can free a newer grant.

use cidrd::{AdoptRequest, Allocation, Cidr, Reason, ReleaseRequest, wire::listed};
use serde_json::json;
use tracing::{info, warn};

use crate::{
    context::Context,
    events::Warning,
    findings,
    metrics::METRICS,
    node::{Node, NodeObject},
    problem::Problem,
    sources::{self, cloud, host_prefix},
};

pub enum Outcome {
    Assigned,
    Settled,
}

pub async fn reconcile(context: &Context<'_>, name: &str) -> Result<Outcome, Problem> {
    let outcome = reconcile_blocks(context, name).await;
    let node = context.nodes.borrow().get(name);
    let Some(node) = node else { return outcome };
    // Neither holds the other up: a Node that waits for blocks still gets its addresses.
    let status = cloud::update_status(context, &node).await;
    outcome.and_then(|outcome| status.map(|()| outcome))
}

async fn reconcile_blocks(context: &Context<'_>, name: &str) -> Result<Outcome, Problem> {
    let node = context.nodes.borrow().get(name);
    match node {
        None => release_if_gone(context, name).await?,
        Some(node) if !node.blocks.is_empty() => {
            match context.recorded(name).filter(|held| is_record_of(context, held, &node)) {
                Some(held) => findings::report(context, &node, &held).await?,
                None => adopt(context, &node).await?,
            }
        }
        // It keeps any grant until it is gone, since a patch may still land.
        Some(node) if node.is_terminating => {}
        Some(node) => return assign(context, &node).await,
    }
    Ok(Outcome::Settled)
}

/// Whether a Node has, or may have, blocks that the server is not known to have.
pub fn is_unrecorded(context: &Context<'_>, node: &Node) -> bool {
    !context.nodes.borrow().blocks_in_use(&node.name).is_empty()
        && context.recorded(&node.name).is_none_or(|held| !is_record_of(context, &held, node))
}

fn is_record_of(context: &Context<'_>, held: &Allocation, node: &Node) -> bool {
    let blocks = context.nodes.borrow().blocks_in_use(&node.name);
    context.is_ours(held) && held.uid.as_ref() == Some(&node.uid) && held.cidrs().eq(blocks)
}

/// Records the blocks that a Node has, in place of whatever its name held.
pub async fn adopt(context: &Context<'_>, node: &Node) -> Result<(), Problem> {
    let held = read_allocation(context, node).await?;
    let blocks = context.nodes.borrow().blocks_in_use(&node.name);
    if blocks.is_empty() || held.as_ref().is_some_and(|held| is_record_of(context, held, node)) {
        return Ok(());
    }
    if context.nodes.borrow().get(&node.name).is_none_or(|known| known.uid != node.uid) {
        return Err(Problem::Outdated);
    }
    let mut request =
        AdoptRequest::new(context.owner(&node.name), blocks.clone()).space(&context.settings.space).uid(&node.uid);
    // A block in a pool was granted before the source changed, but GCE's aliases lie in the cluster's range too.
    let is_from_cloud = |block: &Cidr| !context.is_in_a_pool(*block) || node.provider_id.starts_with("gce://");
    request.labels = cloud::labels(context, node, blocks.iter().copied().filter(is_from_cloud));
    if let Some(held) = &held {
        if held.uid.as_ref() != Some(&node.uid) {
            read_same_node(context, node).await?;
            request.revision = Some(held.revision.clone());
        } else if node.blocks.is_empty() {
            // Our own patch may never have landed, and is no reason to replace a grant that another agent may use.
            return Ok(());
        } else if !held.cidrs().eq(blocks.iter().copied()) {
            let message = format!(
                "the Node has {} in place of its grant {}; is another allocator running, such as kube-controller-manager's?",
                listed(&blocks),
                listed(held.cidrs())
            );
            context.events.warn(node, Warning::AssignedElsewhere, message);
        }
    }
    match context.server.adopt(request).await {
        Err(error) if matches!(error.reason(), Reason::UidConflict | Reason::RevisionMismatch) => {
            return Err(Problem::Outdated);
        }
        adopted => context.check_epoch(&adopted?.allocation.revision)?,
    };
    info!(node = node.name, blocks = listed(&blocks), "adopted");
    Ok(())
}

async fn assign(context: &Context<'_>, node: &Node) -> Result<Outcome, Problem> {
    findings::addresses_in_blocks(context, node);
    findings::ignored_annotations(context, node, None);
    // A dead incarnation's blocks come back even if this one cannot be served yet.
    if let Some(held) =
        context.recorded(&node.name).filter(|held| context.is_ours(held) && held.uid.as_ref() != Some(&node.uid))
    {
        if !read_same_node(context, node).await?.blocks.is_empty() {
            return Err(Problem::Outdated);
        }
        release(context, &node.name, &held).await?;
    }
    // Allocate would take a reservation over whatever it overlaps.
    if context.recorded(&node.name).is_some_and(|held| held.uid.is_none())
        && let Some(held) = read_allocation(context, node).await?.filter(|held| held.uid.is_none())
    {
        check_reservation(context, &held).await?;
    }
    let grant = obtain_grant(context, node).await?;
    context.check_epoch(&grant.revision)?;
    let blocks: Vec<Cidr> = grant.cidrs().collect();
    let is_on_another_node = |block| context.nodes.borrow().holders_of(block).any(|(_, it)| it.name != node.name);
    // A pool's block that a Node has is replaced below.
    if !blocks.iter().any(|&block| is_on_another_node(block) && grant.source(block.family()).is_none()) {
        check_unshared(context, &grant).await?;
    }
    let guard = context.nodes.borrow_mut().claim(node, &blocks);
    if let Err((block, holder)) = guard {
        // With two agents, the holder may be gone already, and the other one patching this very grant.
        read_same_node(context, &holder).await?;
        warn!(node = node.name, holder = holder.name, %block, "the server granted a block that a Node has; asking again");
        let adopted = adopt(context, &holder).await;
        if read_same_node(context, node).await?.blocks.is_empty() {
            release(context, &node.name, &grant).await?;
        }
        return Err(adopted.err().filter(|problem| problem.warning().is_none()).unwrap_or(Problem::Outdated));
    }
    // With the UID in it, the patch cannot land on a recreated Node.
    let patch = json!({"metadata": {"uid": node.uid}, "spec": {"podCIDR": blocks.first(), "podCIDRs": blocks}});
    if let Err(error) = context.cluster.patch::<NodeObject>(&node.name, patch).await {
        // The patch may have been applied all the same, so the grant stays, and the Node decides.
        return match read_same_node(context, node).await {
            Ok(live) if !live.blocks.is_empty() => Ok(Outcome::Settled),
            Err(Problem::Outdated) => Ok(Outcome::Settled),
            _ => Err(Problem::Patch {
                blocks,
                pools: listed(grant.blocks.iter().filter_map(|it| it.pool.as_ref())),
                error,
            }),
        };
    }
    info!(node = node.name, blocks = listed(&blocks), "assigned");
    METRICS.assigned(context.settings, &blocks, context.nodes.borrow().known_for(&node.name));
    context.nodes.borrow_mut().learn_blocks(node, blocks);
    Ok(Outcome::Assigned)
}

/// Fails if a block is flagged as a conflict. It stays held, since another agent's patch with it may be on its way.
async fn check_unshared(context: &Context<'_>, held: &Allocation) -> Result<(), Problem> {
    let Some(cidr) = held.blocks.iter().find(|block| block.conflict).map(|block| block.cidr) else { return Ok(()) };
    let holders = context.server.lookup(&held.space, cidr, None).await?.items;
    let holder = holders.iter().find(|other| other.owner != held.owner).map(|other| format!("{:?}", other.owner));
    Err(Problem::Conflict(format!(
        "{cidr} is recorded for the Node, but overlaps a block that {} holds; the Node waits until one is released",
        holder.as_deref().unwrap_or("an owner out of scope")
    )))
}

async fn check_reservation(context: &Context<'_>, held: &Allocation) -> Result<(), Problem> {
    check_unshared(context, held).await?;
    match context.service_ranges().into_iter().find(|range| held.cidrs().any(|block| block.overlaps(*range))) {
        Some(range) => Err(Problem::Refused(format!(
            "{} is reserved for the Node, but overlaps the service range {range}; change or release that",
            listed(held.cidrs())
        ))),
        None => Ok(()),
    }
}

async fn obtain_grant(context: &Context<'_>, node: &Node) -> Result<Allocation, Problem> {
    match sources::grant(context, node).await {
        Err(Problem::Server(error)) if matches!(error.reason(), Reason::UidConflict | Reason::OwnerConflict) => {}
        granted => return granted,
    }
    let held = read_allocation(context, node).await?.ok_or(Problem::Outdated)?;
    match &held.uid {
        // Only the pool's half of a grant, which was never patched without the cloud's.
        Some(uid) if *uid == node.uid && cloud::is_lacking(context, node, &held) => {
            release(context, &node.name, &held).await?;
            Err(Problem::Outdated)
        }
        // Granted under earlier flags. A patch with it may be on its way, so it stands.
        Some(uid) if *uid == node.uid => Ok(held),
        // An operator reserved it for a Node of this name.
        None => {
            check_reservation(context, &held).await?;
            let families = sources::families(context, node);
            let mut blocks: Vec<_> = held.cidrs().collect();
            blocks.sort_by_key(|block| families.iter().position(|&family| family == block.family()));
            if !families.is_empty() && !blocks.iter().map(|block| block.family()).eq(families.iter().copied()) {
                let (held, wanted) = (listed(blocks), listed(families));
                return Err(Problem::Refused(format!(
                    "{held} is reserved for the Node, which needs {wanted}; change or release that"
                )));
            }
            let mut request = AdoptRequest::new(&held.owner, blocks).space(&held.space).uid(&node.uid);
            request.labels = context.labels();
            context.adopt_unshared(request.revision(held.revision.clone())).await
        }
        Some(_) => {
            if read_same_node(context, node).await?.blocks.is_empty() {
                release(context, &node.name, &held).await?;
            }
            Err(Problem::Outdated)
        }
    }
}

async fn release_if_gone(context: &Context<'_>, name: &str) -> Result<(), Problem> {
    let Some(held) = context.recorded(name).filter(|held| context.is_ours(held)) else { return Ok(()) };
    match context.cluster.get::<NodeObject>(name).await? {
        None => release(context, name, &held).await,
        // The watch has yet to bring it. Should it go again unseen, the next sweep finds that.
        Some(_) => Ok(()),
    }
}

async fn release(context: &Context<'_>, name: &str, held: &Allocation) -> Result<(), Problem> {
    if context.server.release(ReleaseRequest::of(held)).await?.is_released() {
        info!(node = name, blocks = listed(held.cidrs()), "released");
        METRICS.released(context.settings, held.cidrs());
    }
    Ok(host_prefix::clean_up_after(context, held).await?)
}

/// What the server has under the Node's name, unless that is another cluster's or out of the agent's scope.
async fn read_allocation(context: &Context<'_>, node: &Node) -> Result<Option<Allocation>, Problem> {
    let refusal = match context.server.get_allocation(&context.settings.space, &context.owner(&node.name)).await {
        Err(error) if error.reason() == Reason::PermissionDenied => error.to_string(),
        held => {
            let held = held?;
            held.iter().try_for_each(|held| context.check_epoch(&held.revision))?;
            let Some(other) = held.as_ref().and_then(|held| context.other_cluster(held)) else { return Ok(held) };
            context.name_clash(other)
        }
    };
    context.unadoptable.borrow_mut().insert(node.name.clone());
    Err(Problem::Refused(refusal))
}

/// Reads the Node live, and fails if this incarnation is gone. If it is not, every other one is dead.
async fn read_same_node(context: &Context<'_>, node: &Node) -> Result<Node, Problem> {
    let live = context.cluster.get::<NodeObject>(&node.name).await?;
    let live = live.map(|object| object.node).filter(|live| live.uid == node.uid);
    let mut nodes = context.nodes.borrow_mut();
    match &live {
        Some(live) => nodes.learn_blocks(node, live.blocks.clone()),
        None => nodes.remove(node),
    }
    live.ok_or(Problem::Outdated)
}
