//! `cidrd-agent audit`: reads the cluster, and the server if there is one, and changes nothing.
//!
//! To say what the controller would do, it runs the controller's own decisions and only pretends to make the changes.

use std::{
    collections::BTreeSet,
    fmt::Write as _,
    io::{self, Write as _},
    process::ExitCode,
};

use anyhow::Context as _;
use cidrd::{Credentials, Filter, Pool, PoolSpec, Revision, wire::listed};
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::ResourceExt;

use super::{
    audit_findings,
    calls::Clients,
    decide::{
        action::{Action, Reply},
        pass::{Goal, Pass},
        pools,
        reconcile::{Decision, decide},
        sweep,
    },
    flags::AuditFlags,
    model::{node::NodeObject, settings::Settings, state::State},
};
use crate::kube::{
    cidrs::service_ranges,
    cluster::{ApiError, Cluster},
};

const EXIT_FINDINGS: u8 = 1;
const EXIT_FAILED: u8 = 2;

pub async fn run(flags: AuditFlags, credentials: Credentials) -> ExitCode {
    match report(&flags, credentials).await {
        Ok((text, is_clean)) => {
            // A reader such as `head` may close the pipe, which is no failure.
            io::stdout().write_all(text.as_bytes()).ok();
            if is_clean { ExitCode::SUCCESS } else { EXIT_FINDINGS.into() }
        }
        Err(error) => {
            tracing::error!("{error:#}");
            EXIT_FAILED.into()
        }
    }
}

/// Returns the text, and whether it has no findings.
async fn report(flags: &AuditFlags, credentials: Credentials) -> anyhow::Result<(String, bool)> {
    let settings = Settings::for_audit(&flags.plan)?;
    let cluster = Cluster::connect(&flags.kube).await?;
    let server = flags.server.as_ref().map(|server| cidrd::program::client(server, credentials)).transpose()?;
    let unreadable = || format!("cannot read from the API server at {}", cluster.url());
    let mut state = State::new(settings.clone(), settings.cluster_id.clone().unwrap_or_default());
    // The server is read before the Nodes, as the controller does before it releases anything.
    if let Some(server) = &server {
        let of_nodes = Filter::space(&settings.space).owner_prefix(settings.owner_prefix());
        let allocations = server.list_allocations(&of_nodes).await?;
        let pools = server.list_pools(Some(&settings.space)).await?;
        state.load_cache(allocations.revision.epoch(), allocations.items, pools.items);
        if settings.cluster_id.is_none() {
            state.cluster_id = cluster.id().await.with_context(unreadable)?;
        }
    }
    read_cluster(&cluster, &mut state).await.with_context(unreadable)?;

    let findings = audit_findings::findings(&state);
    let waiting = state.nodes.iter().filter(|node| node.blocks.is_empty()).count();
    let mut text = format!("{} Nodes, {waiting} without a pod range\n", state.nodes.iter().count());
    section(&mut text, "Findings", &findings)?;
    section(&mut text, "Room left", &audit_findings::room(&state))?;
    if let Some(server) = &server {
        let clients = Clients { cluster: &cluster, server, space: &settings.space };
        let steps = dry_run(&mut state, clients).await;
        section(&mut text, "A sweep would", &steps)?;
    }
    Ok((text, findings.is_empty()))
}

async fn read_cluster(cluster: &Cluster, state: &mut State) -> Result<(), ApiError> {
    state.nodes.replace_all(cluster.list::<NodeObject>(None).await?.0.into_iter().map(|it| it.node).collect());
    match cluster.list::<ServiceCIDR>(None).await {
        Err(error) if error.http_status() == Some(404) => {}
        listed => state.service_cidrs = listed?.0.iter().map(|it| (it.name_any(), service_ranges(it))).collect(),
    }
    Ok(())
}

fn section(text: &mut String, title: &str, lines: &[String]) -> std::fmt::Result {
    writeln!(text, "\n{title}:{}", if lines.is_empty() { " nothing to report" } else { "" })?;
    lines.iter().try_for_each(|line| writeln!(text, "  {line}"))
}

/// What the controller would do, in words.
async fn dry_run(state: &mut State, clients: Clients<'_>) -> Vec<String> {
    let clash = sweep::name_clash(state).filter(|clash| clash.is_fatal).map(|clash| clash.message);
    let mut steps = match (pool_steps(state), clash) {
        (Err(why), _) | (_, Some(why)) => return vec![format!("stop the agent: {why}")],
        (Ok(steps), None) => steps,
    };
    let nodes = BTreeSet::from_iter(state.nodes.iter().map(|node| node.name.clone()));
    let gone = Vec::from_iter(state.cache.allocations.keys().filter(|name| !nodes.contains(*name)).cloned());
    for name in nodes.into_iter().chain(gone) {
        steps.extend(node_step(state, name, clients).await);
    }
    steps
}

fn pool_steps(state: &State) -> Result<Vec<String>, String> {
    let Some(name) = &state.settings.pool else { return Ok(Vec::new()) };
    let current = state.cache.pools.get(name);
    let (before, after) = match (current, pools::wanted(state, name, current)?) {
        (_, None) => return Ok(Vec::new()),
        (None, Some(new)) => return Ok(vec![format!("create pool {name} with {}", listed(&new.ranges))]),
        (Some(pool), Some(after)) => (&pool.spec, after),
    };
    let aspects = |spec: &PoolSpec| {
        let sizes = spec.families().map(|family| format!("{family} /{}", spec.prefix_length(family)));
        [
            ("ranges", listed(&spec.ranges)),
            ("draining ranges", listed(&spec.draining_ranges)),
            ("exclusions", listed(&spec.exclusions)),
            ("block sizes", listed(sizes)),
        ]
    };
    let changed = aspects(before).into_iter().zip(aspects(&after)).filter(|(before, after)| before != after);
    let changes =
        changed.map(|((what, from), (_, to))| format!("change the {what} of pool {name} from [{from}] to [{to}]"));
    Ok(changes.chain(before.paused.then(|| format!("resume pool {name}"))).collect())
}

/// Runs a pass up to the change that matters most to the reader.
async fn node_step(state: &mut State, name: String, clients: Clients<'_>) -> Option<String> {
    let mut pass = Pass::new(state, name.clone(), Goal::Reconcile);
    let waits = state.nodes.get(&name).is_some_and(|node| node.blocks.is_empty());
    let give = || Some(format!("give {name} a pod range"));
    loop {
        let action = match decide(state, &pass) {
            Decision::Call(action) => *action,
            Decision::Finish(outcome) => {
                return match outcome.problem {
                    Some(why) => Some(format!("leave {name} {}: {why}", if waits { "waiting" } else { "alone" })),
                    None => give().filter(|_| waits && outcome.lookup.is_some()),
                };
            }
        };
        let result = match &action {
            Action::ReadAllocation { node, .. } => Ok(Reply::Allocation(state.cache.allocations.get(node).cloned())),
            Action::ReadNode { known, .. } => Ok(Reply::Node(known.as_deref().cloned())),
            Action::ReadPool(pool) => Ok(Reply::Pool(state.cache.pools.get(pool).cloned())),
            Action::ReadHolders(_) => clients.call(&action).await,
            Action::Allocate(_) | Action::AdoptUnused(_) | Action::SetPodCidrs { .. } => return give(),
            // The other Node has a line of its own, and this one then asks again.
            Action::AdoptInUse { node, .. } if node.name != name => return give(),
            Action::AdoptInUse { request, .. } => {
                let replaced = pass.held(&name).map(|held| format!(", in place of {}", listed(held.cidrs())));
                return Some(format!("adopt {} for {name}{}", listed(&request.blocks), replaced.unwrap_or_default()));
            }
            Action::Release { held, .. } if pass.uid.is_none() => {
                return Some(format!("release {} of {name}, which is gone", listed(held.cidrs())));
            }
            Action::CreatePool(spec) => {
                Ok(Reply::Pool(Some(Pool::new(spec.clone(), Revision::new(&*state.cache.epoch, 0)))))
            }
            Action::Release { .. }
            | Action::DeletePool(_)
            | Action::SetNetworkAvailable(_)
            | Action::SetAddresses { .. } => Ok(Reply::Done),
        };
        pass.learn(state, action, result);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_audit_tells_what_new_flags_would_change() {
        let state = |range| State::new(Settings::parse(&format!("--cluster-cidr {range}")), "id".into());
        let mut spec = pools::wanted(&state("10.0.0.0/16"), "kubernetes-pods", None).unwrap().unwrap();
        spec.paused = false;
        let plan = |spec: Option<&PoolSpec>, range| {
            let mut state = state(range);
            let pools = spec.map(|spec| Pool::new(spec.clone(), Revision::default()));
            state.load_cache("", Vec::new(), Vec::from_iter(pools));
            pool_steps(&state).unwrap()
        };
        assert_eq!(plan(None, "10.0.0.0/16"), ["create pool kubernetes-pods with 10.0.0.0/16"]);
        assert_eq!(plan(Some(&spec), "10.0.0.0/16"), [""; 0]);
        assert_eq!(
            plan(Some(&spec), "10.9.0.0/16"),
            [
                "change the ranges of pool kubernetes-pods from [10.0.0.0/16] to [10.0.0.0/16, 10.9.0.0/16]",
                "change the draining ranges of pool kubernetes-pods from [] to [10.0.0.0/16]"
            ]
        );
    }
}
