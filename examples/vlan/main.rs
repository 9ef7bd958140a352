//! A controller that gives each machine one VLAN address, from a cidrd sidecar.
//!
//! Every cluster reuses 10.0.0.0/8, so each is a space. Owners go by name and not by UID, so that a
//! machine keeps its address when it moves to another management cluster.

use std::{sync::Arc, time::Duration};

use cidrd::{AllocateRequest, Allocation, Filter, PoolKind, PoolSpec, Reason, ReleaseRequest};
use futures::StreamExt;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
    runtime::{
        Controller,
        controller::Action,
        finalizer::{self, Event, finalizer},
        watcher,
    },
};
use serde_json::json;

const FINALIZER: &str = "example.cidrd.io/vlan";
const POOL: &str = "vlan";

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Ipam(#[from] cidrd::Error),
    #[error(transparent)]
    Kube(#[from] kube::Error),
    #[error(transparent)]
    Range(#[from] cidrd::AddressError),
    #[error("{0}")]
    Wait(&'static str),
}

type Outcome = Result<Action, finalizer::Error<Error>>;

struct Context {
    kube: kube::Client,
    ipam: cidrd::Client,
}

impl Context {
    /// The objects of a kind in the namespace of `neighbour`.
    fn api(&self, kind: &str, neighbour: &DynamicObject) -> Api<DynamicObject> {
        Api::namespaced_with(self.kube.clone(), &neighbour.namespace().unwrap_or_default(), &resource(kind))
    }
}

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("example.cidrd.io", "v1", kind))
}

fn cluster_of(machine: &DynamicObject) -> &str {
    machine.data["spec"]["cluster"].as_str().unwrap_or_default()
}

fn space(object: &DynamicObject, cluster: &str) -> String {
    format!("{}.{cluster}", object.namespace().unwrap_or_default())
}

async fn reconcile_cluster(cluster: Arc<DynamicObject>, context: Arc<Context>) -> Outcome {
    let (name, ipam) = (cluster.name_any(), &context.ipam);
    let space = space(&cluster, &name);
    let apply = async {
        let mut pool = PoolSpec::new(POOL, ["10.0.0.0/8".parse()?]);
        (pool.space, pool.kind) = (space.clone(), PoolKind::Addresses);
        unless(Reason::PoolExists, ipam.create_pool(pool).await)
    };
    let clean_up = async {
        let leftovers = ipam.list_allocations(&Filter::space(&space)).await?.items;
        if context.api("VlanMachine", &cluster).list(&Default::default()).await?.iter().any(|it| cluster_of(it) == name)
        {
            return Err(Error::Wait("the cluster still has machines"));
        }
        for allocation in &leftovers {
            ipam.release(ReleaseRequest::of(allocation)).await?;
        }
        unless(Reason::PoolNotFound, ipam.delete_pool(&space, POOL, None).await)
    };
    finalizer(&context.api("VlanCluster", &cluster), FINALIZER, cluster.clone(), async |event| match event {
        Event::Apply(_) => apply.await,
        Event::Cleanup(_) => clean_up.await,
    })
    .await
}

async fn reconcile_machine(machine: Arc<DynamicObject>, context: Arc<Context>) -> Outcome {
    let (api, ipam) = (context.api("VlanMachine", &machine), &context.ipam);
    let (name, space) = (machine.name_any(), space(&machine, cluster_of(&machine)));
    // The allocation first and the live object second: then the revision cannot be a successor's.
    let held_by_this_name = async || -> Result<Option<Allocation>, Error> {
        let held = ipam.get_allocation(&space, &name).await?;
        let is_live = api.get_opt(&name).await?.is_some_and(|live| live.uid() == machine.uid());
        if is_live { Ok(held) } else { Err(Error::Wait("the machine was replaced")) }
    };
    let apply = async {
        let mut request = AllocateRequest::new(&name).space(&space).pool(POOL).uid(machine.uid().unwrap_or_default());
        let allocation = match ipam.allocate(request.clone()).await {
            Err(error) if error.reason() == Reason::UidConflict => {
                request.revision = held_by_this_name().await?.map(|held| held.revision);
                ipam.allocate(request).await?
            }
            granted => granted?,
        };
        let status = json!({"address": allocation.cidrs().next().map(|cidr| cidr.address())});
        if machine.data["status"] != status {
            // An address that is in use stays, but one that another owner holds too is never put to use.
            if allocation.blocks.iter().any(|block| block.conflict) {
                return Err(Error::Wait("another owner holds the machine's address too"));
            }
            let patch =
                Patch::Merge(json!({"metadata": {"resourceVersion": machine.resource_version()}, "status": status}));
            api.patch_status(&name, &Default::default(), &patch).await?;
        }
        Ok(Action::await_change())
    };
    let clean_up = async {
        if let Some(held) = held_by_this_name().await? {
            ipam.release(ReleaseRequest::of(&held)).await?;
        }
        Ok(Action::await_change())
    };
    finalizer(&api, FINALIZER, machine.clone(), async |event| match event {
        Event::Apply(_) => apply.await,
        Event::Cleanup(_) => clean_up.await,
    })
    .await
}

/// Takes one reason for failure to mean that the work is already done.
fn unless<T>(done: Reason, outcome: Result<T, cidrd::Error>) -> Result<Action, Error> {
    match outcome {
        Err(error) if error.reason() != done => Err(error.into()),
        _ => Ok(Action::await_change()),
    }
}

fn retry(object: Arc<DynamicObject>, error: &finalizer::Error<Error>, _: Arc<Context>) -> Action {
    eprintln!("{}: {error}", object.name_any());
    Action::requeue(Duration::from_secs(1))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let server = std::env::var("CIDRD_SERVER").unwrap_or("unix:/run/cidrd/cidrd.sock".into());
    let context =
        Arc::new(Context { kube: kube::Client::try_default().await?, ipam: cidrd::Client::new(server.parse()?) });
    let controller = |kind| {
        let all = Api::all_with(context.kube.clone(), &resource(kind));
        Controller::new_with(all, watcher::Config::default(), resource(kind)).shutdown_on_signal()
    };
    tokio::join!(
        controller("VlanCluster").run(reconcile_cluster, retry, context.clone()).count(),
        controller("VlanMachine").run(reconcile_machine, retry, context.clone()).count(),
    );
    Ok(())
}
