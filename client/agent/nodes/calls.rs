//! Makes the call that an action stands for. There are no rules here.

use std::rc::Rc;

use cidrd::{AdoptRequest, Adopted, AllocateRequest, Allocation, Client, Outcome, ReleaseRequest};
use futures::FutureExt;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::api::Patch;
use serde_json::{Value, json};

use super::{
    decide::action::{Action, CallError, Holders, Reply},
    model::node::{Node, NodeObject},
};
use crate::kube::cluster::{ApiError, Cluster};

#[derive(Clone, Copy)]
pub struct Clients<'a> {
    pub cluster: &'a Cluster,
    pub server: &'a Client,
    pub space: &'a str,
}

impl From<ApiError> for CallError {
    fn from(error: ApiError) -> Self {
        Self { message: error.to_string(), ..Self::default() }
    }
}

impl<'a> Clients<'a> {
    /// A call for each request. They share one transaction, which costs both sides far less. If that is refused, for one
    /// of them or by a server that has no transactions, each asks alone for its own verdict.
    pub fn allocate_each(
        self,
        requests: Vec<AllocateRequest>,
    ) -> impl Iterator<Item = impl Future<Output = (Action, Result<Reply, CallError>)> + 'a> {
        let all = requests.clone();
        let together = async move { Rc::new(if all.len() > 1 { Some(self.server.transact(all).await) } else { None }) };
        let together = together.shared();
        requests.into_iter().enumerate().map(move |(index, request)| {
            let (together, action) = (together.clone(), Action::Allocate(request));
            async move {
                let result = match &*together.await {
                    Some(Ok(outcomes)) if let Some(Outcome::Allocate(grant)) = outcomes.get(index) => {
                        Ok(Reply::Allocation(Some(grant.clone().into())))
                    }
                    Some(Err(error)) if error.is_unavailable() => Err(error.clone().into()),
                    _ => self.call(&action).await,
                };
                (action, result)
            }
        })
    }

    pub async fn call(self, action: &Action) -> Result<Reply, CallError> {
        let Self { cluster, server, space } = self;
        Ok(match action {
            Action::ReadAllocation { owner, .. } => {
                Reply::Allocation(server.get_allocation(space, owner).await?.map(Rc::new))
            }
            Action::ReadNode { name, .. } => Reply::Node(cluster.get::<NodeObject>(name).await?.map(|it| it.node)),
            Action::ReadPool(name) => Reply::Pool(server.get_pool(space, name).await?),
            Action::ReadHolders(block) => {
                let found = server.lookup(space, *block, None).await?;
                Reply::Holders(Holders { allocations: found.items, has_withheld: found.has_withheld })
            }
            Action::Allocate(request) => Reply::Allocation(Some(server.allocate(request.clone()).await?.into())),
            Action::AdoptUnused(request) | Action::AdoptInUse { request, .. } => {
                Reply::Allocation(Some(self.adopt(request).await?.into()))
            }
            Action::Release { held, .. } => {
                if server.release(ReleaseRequest::of(held)).await?.is_released() {
                    Reply::Done
                } else {
                    Reply::Unchanged
                }
            }
            Action::CreatePool(spec) => Reply::Pool(Some(server.create_pool(spec.clone()).await?.pool)),
            Action::DeletePool(pool) => {
                server.delete_pool(space, &pool.spec.name, Some(&pool.revision)).await.map(|()| Reply::Done)?
            }
            Action::SetPodCidrs { node, grant } => {
                let blocks = Vec::from_iter(grant.cidrs());
                let patch = patch_of(node, "spec", json!({"podCIDR": blocks.first(), "podCIDRs": blocks}));
                cluster.patch::<NodeObject>(&node.name, patch).await.map(|()| Reply::Done)?
            }
            Action::SetNetworkAvailable(node) => {
                let now = Time(Timestamp::now());
                let condition = json!({
                    "type": "NetworkUnavailable", "status": "False", "reason": "RouteCreated",
                    "message": "The pod range is routed by Compute Engine",
                    "lastTransitionTime": now, "lastHeartbeatTime": now,
                });
                // A strategic patch merges conditions by type.
                let patch = Patch::Strategic(patch_of(node, "status", json!({"conditions": [condition]})));
                cluster.patch_status::<NodeObject>(&node.name, &patch).await.map(|()| Reply::Done)?
            }
            Action::SetAddresses { node, addresses } => {
                // A merge patch replaces a list, and so keeps its order.
                let patch = Patch::Merge(patch_of(node, "status", json!({"addresses": addresses})));
                cluster.patch_status::<NodeObject>(&node.name, &patch).await.map(|()| Reply::Done)?
            }
        })
    }

    /// Returns the allocation with each block flagged that the reply lists a conflict for.
    async fn adopt(self, request: &AdoptRequest) -> Result<Allocation, cidrd::Error> {
        let Adopted { mut allocation, conflicts, .. } = self.server.adopt(request.clone()).await?;
        for block in &mut allocation.blocks {
            block.conflict |= conflicts.iter().any(|conflict| conflict.cidr.overlaps(block.cidr));
        }
        Ok(allocation)
    }
}

/// With the UID in it, a patch cannot land on a later Node of the same name.
fn patch_of(node: &Node, field: &str, value: Value) -> Value {
    json!({"metadata": {"uid": node.uid}, field: value})
}
