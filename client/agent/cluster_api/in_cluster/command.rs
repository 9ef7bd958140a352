//! The flags and the steps: try it all on the server, fence the provider in, and only then let cidrd grant.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cidrd::{Client, Credentials, DEFAULT_SPACE, Endpoint, Filter, Operation, program::DEFAULT_SERVER, wire::listed};
use kube::api::ApiResource;
use serde_json::Value;

use super::plan::{self, GLOBAL, NAMESPACED, OldObject, OldPool};
use crate::{
    cluster_api::objects::{ADDRESS_VERSIONS, Address},
    kube::{
        cluster::{Cluster, Listable},
        custom::{Kind, Write},
        flags::KubeFlags,
    },
    output::say,
    resources::{
        objects::{ADDRESS_POOL, AddressPool},
        view::Identity,
    },
};

/// How often a pool is fenced anew because its claims came or went meanwhile.
const TRIES: usize = 5;

#[derive(Debug, clap::Args)]
pub struct AdoptFlags {
    /// Make the changes, and do not only show them. It is safe to repeat
    #[arg(long)]
    pub apply: bool,
    /// How long the provider is given to notice a fence
    #[arg(long, default_value = "5s", value_name = "DURATION", value_parser = cidrd::program::period)]
    settle: Duration,
    /// The cidrd server
    #[arg(long, env = "CIDRD_SERVER", default_value = DEFAULT_SERVER, value_name = "URL")]
    server: Endpoint,
    /// As the agent has it
    #[arg(long, env = "CIDRD_CLUSTER_NAME", default_value = "kubernetes", value_name = "NAME", value_parser = cidrd::program::cluster_name)]
    cluster_name: String,
    /// As the agent has it [default: the UID of kube-system]
    #[arg(long, env = "CIDRD_CLUSTER_ID", value_name = "ID")]
    cluster_id: Option<String>,
    /// As the agent has it
    #[arg(long, env = "CIDRD_SPACE", default_value = DEFAULT_SPACE, value_name = "NAME")]
    space: String,
    #[command(flatten)]
    pub kube: KubeFlags,
}

pub async fn run(flags: AdoptFlags, credentials: Credentials) -> Result<()> {
    let cluster = Cluster::connect(&flags.kube).await?;
    let server = cidrd::program::client(&flags.server, credentials)?;
    let kube_system = cluster.id().await.with_context(|| format!("cannot read from {}", cluster.url()))?;
    let identity = Identity::new(&flags.cluster_name, flags.cluster_id.as_deref(), kube_system, &flags.space);

    let mut old = old_pools(&cluster).await?;
    let (mut objects, mut operations) = changes(&cluster, &server, &identity, &old).await?;
    if !operations.is_empty() {
        server.clone().validate_only(true).transact(operations.clone()).await.context("nothing was changed")?;
    }
    if flags.apply {
        old = fence(&cluster, old, flags.settle).await?;
        (objects, operations) = changes(&cluster, &server, &identity, &old).await?;
        let unfinished = "the old pools are fenced in, so new machines wait until you run this again";
        if !operations.is_empty() {
            server.transact(operations.clone()).await.context(unfinished)?;
        }
        for object in &objects {
            let absent = ADDRESS_POOL.absent(None, object["metadata"]["name"].as_str().unwrap_or_default());
            absent.write(&cluster, Write::Create(object.clone())).await.context(unfinished)?;
        }
    }
    report(&old, &objects, &operations);
    say(if flags.apply {
        "Done. Point your machine templates at the AddressPools."
    } else {
        "Nothing was changed. To do this, add --apply."
    });
    Ok(())
}

/// In the first of `versions` that is served.
async fn list<K: Listable<DynamicType = ApiResource>>(cluster: &Cluster, versions: &[Kind]) -> Result<Vec<K>> {
    for kind in versions {
        match cluster.list_with(&kind.resource(), None).await {
            Err(error) if error.http_status() == Some(404) => {}
            list => return Ok(list.with_context(|| format!("cannot list {}", kind.plural))?.0),
        }
    }
    bail!("the cluster does not serve {} in {}", versions[0].plural, listed(versions.iter().map(|it| it.api_version)))
}

async fn old_pools(cluster: &Cluster) -> Result<Vec<OldPool>> {
    let mut objects = Vec::new();
    for kind in [GLOBAL, NAMESPACED] {
        objects.extend(list::<OldObject>(cluster, &[kind]).await?.into_iter().map(|object| (kind, object)));
    }
    let addresses: Vec<Address> = list(cluster, ADDRESS_VERSIONS).await?;
    let read = |(kind, object): (Kind, OldObject)| {
        let name = format!("{} {}", kind.name, plan::path(&object));
        OldPool::read(kind, object, &addresses).context(name)
    };
    let pools = objects.into_iter().map(read).collect::<Result<Vec<_>>>()?;
    let of_provider = addresses.iter().filter(|it| [GLOBAL.name, NAMESPACED.name].contains(&&*it.spec.pool_ref.kind));
    let strays = of_provider.count().saturating_sub(pools.iter().map(|pool| pool.in_use.len()).sum());
    ensure!(strays == 0, "{strays} IPAddress(es) name an in-cluster pool that is gone; restore it, or delete them");
    Ok(pools)
}

/// Returns the pools once they have been seen, after a pause, to have nothing to grant.
async fn fence(cluster: &Cluster, mut pools: Vec<OldPool>, settle: Duration) -> Result<Vec<OldPool>> {
    for tries in 0..TRIES {
        let mut is_fenced = true;
        for pool in &pools {
            let Some(patch) = pool.fence()? else { continue };
            is_fenced = false;
            let written = pool.kind.seen(&pool.object).write(cluster, Write::Patch(patch)).await;
            if written.as_ref().is_err_and(|error| error.http_status() != Some(409)) {
                written.with_context(|| format!("cannot fence in {}; run this again", plan::path(&pool.object)))?;
            }
        }
        if is_fenced && tries > 0 {
            return Ok(pools);
        }
        tokio::time::sleep(settle).await;
        pools = old_pools(cluster).await?;
    }
    bail!("the old pools keep changing; pause what syncs them from Git, let rollouts end, and run this again")
}

/// The AddressPools to make, and the one transaction that makes their pools and records the addresses.
async fn changes(
    cluster: &Cluster,
    server: &Client,
    identity: &Identity,
    old: &[OldPool],
) -> Result<(Vec<Value>, Vec<Operation>)> {
    let existing: Vec<AddressPool> = list(cluster, &[ADDRESS_POOL]).await?;
    let on_server = server.list_pools(Some(&identity.space)).await?.items;
    let objects = plan::new_objects(old, &existing, &on_server)?;
    let mut operations = Vec::new();
    for object in &objects {
        let request = plan::creation(identity, object)?;
        // An earlier run may have been cut off.
        if !on_server.iter().any(|pool| pool.spec.management == request.spec.management) {
            operations.push(request.into());
        }
    }
    let adopted = Filter::space(&identity.space).owner_prefix(plan::owner_prefix(identity));
    operations.extend(plan::record(identity, old, &server.list_allocations(&adopted).await?.items)?);
    Ok((objects, operations))
}

fn report(old: &[OldPool], objects: &[Value], operations: &[Operation]) {
    for pool in old {
        let (kind, path) = (pool.kind.name, plan::path(&pool.object));
        say(format!("{kind} {path}: {} address(es) in use; its successor is {}", pool.in_use.len(), pool.new_name()));
        if pool.object.spec.allocate_reserved {
            say("  allocateReservedIPAddresses is not carried over: cidrd grants no network or broadcast address");
        }
    }
    for object in objects {
        let ranges = object["spec"]["ranges"].as_array().into_iter().flatten().filter_map(Value::as_str);
        say(format!(
            "create AddressPool {}: {}",
            object["metadata"]["name"].as_str().unwrap_or_default(),
            listed(ranges)
        ));
    }
    for operation in operations {
        match operation {
            Operation::Adopt(request) => say(format!("adopt {}: {}", request.owner, request.description)),
            Operation::Release(request) => say(format!("release {}", request.owner)),
            _ => {}
        }
    }
}
