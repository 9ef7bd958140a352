//! `cidrd-agent audit`: reads the cluster, and the server if there is one, and changes nothing.

use std::{
    collections::BTreeMap,
    fmt::Write as _,
    io::{self, Write as _},
    process::ExitCode,
};

use anyhow::Context as _;
use cidrd::{Allocation, Cidr, Client, Credentials, Endpoint, Filter, Pool, wire::listed};
use k8s_openapi::api::networking::v1::ServiceCIDR;

use crate::{
    context::CLUSTER_LABEL,
    flags::PlanFlags,
    kube::{cidrs::service_ranges, cluster::Cluster, flags::KubeFlags},
    node::{Node, NodeObject},
    nodes::Nodes,
    pools,
    settings::Settings,
    sources::{self, host_prefix},
};

const FINDINGS: u8 = 1;
const FAILED: u8 = 2;

#[derive(Debug, clap::Args)]
#[command(after_help = "Exits with 0 if all is well, 1 on a finding, and 2 if it could not look.")]
pub struct AuditFlags {
    /// Also show what a sweep would change on this server
    #[arg(long, env = "CIDRD_SERVER", value_name = "URL")]
    pub server: Option<Endpoint>,
    #[command(flatten)]
    pub plan: PlanFlags,
    #[command(flatten)]
    pub kube: KubeFlags,
}

struct Audit {
    settings: Settings,
    nodes: Nodes,
    services: Vec<Cidr>,
    /// The pools that Nodes may draw from, if there is a server.
    pools: Vec<Pool>,
}

pub async fn run(flags: AuditFlags, credentials: Credentials) -> ExitCode {
    match report(&flags, credentials).await {
        Ok((text, is_clean)) => {
            // A closed pipe is the reader's choice.
            io::stdout().write_all(text.as_bytes()).ok();
            if is_clean { ExitCode::SUCCESS } else { FINDINGS.into() }
        }
        Err(error) => {
            tracing::error!("{error:#}");
            FAILED.into()
        }
    }
}

async fn report(flags: &AuditFlags, credentials: Credentials) -> anyhow::Result<(String, bool)> {
    let settings = Settings::for_reading(&flags.plan)?;
    let cluster = Cluster::connect(&flags.kube).await?;
    let (mut pools, mut allocations) = (Vec::new(), None);
    if let Some(server) =
        flags.server.clone().map(|server| Client::with_credentials(server, credentials)).transpose()?
    {
        let filter = Filter::space(&settings.space).owner_prefix(settings.owner_prefix());
        allocations = Some(server.list_allocations(&filter).await?.items);
        pools = server.list_pools(Some(&settings.space)).await?.items;
        let may_serve = |pool: &Pool| {
            Some(&pool.spec.name) == settings.pool.as_ref() || (settings.select_pools && pool.spec.auto_select)
        };
        pools.retain(|pool| may_serve(pool) || (settings.allow_pinning && pool.spec.management.is_none()));
    }
    let unreadable = || format!("cannot read from the API server at {}", cluster.url());
    let nodes = list_nodes(&cluster).await.with_context(unreadable)?;
    let mut services = settings.service_ranges.clone();
    match cluster.list::<ServiceCIDR>(None).await {
        Err(error) if error.http_status() == Some(404) => {}
        listed => services.extend(listed.with_context(unreadable)?.0.iter().flat_map(service_ranges)),
    }
    services.sort();
    services.dedup();
    let audit = Audit { settings, nodes, services, pools };

    let mut findings: Vec<_> = audit.nodes.iter().flat_map(|node| audit.findings(node)).collect();
    findings.extend(allocations.iter().flatten().flat_map(|held| audit.conflicts(held)));
    let waiting = audit.nodes.iter().filter(|node| node.blocks.is_empty()).count();
    let mut text = format!("{} Nodes, {waiting} without a pod range\n", audit.nodes.iter().count());
    section(&mut text, "Findings", &findings)?;
    section(&mut text, "Room left", &audit.room())?;
    if let Some(allocations) = allocations {
        let id = match audit.settings.cluster_id.clone() {
            Some(id) => id,
            None => cluster.id().await.with_context(unreadable)?,
        };
        section(&mut text, "A sweep would", &audit.sweep(&allocations, &id))?;
    }
    Ok((text, findings.is_empty()))
}

fn section(text: &mut String, title: &str, lines: &[String]) -> std::fmt::Result {
    writeln!(text, "\n{title}:{}", if lines.is_empty() { " nothing to report" } else { "" })?;
    lines.iter().try_for_each(|line| writeln!(text, "  {line}"))
}

async fn list_nodes(cluster: &Cluster) -> anyhow::Result<Nodes> {
    let mut nodes = Nodes::default();
    cluster.list::<NodeObject>(None).await?.0.into_iter().for_each(|object| nodes.update(object.node));
    Ok(nodes)
}

impl Audit {
    fn conflicts(&self, held: &Allocation) -> Vec<String> {
        let flagged = held.blocks.iter().filter(|block| block.conflict);
        flagged
            .map(|block| format!("conflict: {} of {} overlaps another owner's block", block.cidr, held.owner))
            .collect()
    }

    fn findings(&self, node: &Node) -> Vec<String> {
        let name = &node.name;
        let mut findings = Vec::new();
        let of_pools = self.pools.iter().flat_map(|pool| &pool.spec.ranges);
        let ranges: Vec<_> = self.settings.cluster_ranges.iter().chain(of_pools).collect();
        for &block in &node.blocks {
            for (theirs, other) in self.nodes.holders_of(block).filter(|(_, other)| other.name > *name) {
                findings.push(format!("duplicate: {block} of {name} overlaps {theirs} of {}", other.name));
            }
            let is_from_cloud = sources::source_of(&self.settings, node, block.family()).cloud().is_some();
            let is_from_host = is_from_cloud || host_prefix::split_around(&self.settings, node, block).is_some();
            if !ranges.is_empty() && !ranges.iter().any(|range| range.contains(block)) && !is_from_host {
                findings.push(format!("outside the range: {block} of {name}"));
            }
            for service in self.services.iter().filter(|service| service.overlaps(block)) {
                findings.push(format!("overlaps services: {block} of {name} overlaps {service}"));
            }
            for (address, other) in
                self.nodes.addresses_in(block).filter(|(_, other)| !is_from_cloud || other.name != *name)
            {
                findings.push(format!("holds a Node's address: {block} of {name} holds {address} of {}", other.name));
            }
        }
        let order = node.blocks.iter().zip(&self.settings.cluster_ranges);
        if self.settings.cluster_ranges.len() == 2
            && order.into_iter().any(|(block, range)| block.family() != range.family())
        {
            findings.push(format!("family order: {name} has {}, unlike --cluster-cidr", listed(&node.blocks)));
        }
        let main_pool = self
            .pools
            .iter()
            .filter(|pool| !self.settings.manages_pool() && Some(&pool.spec.name) == self.settings.pool.as_ref());
        for family in sources::families_with(&self.settings, node, main_pool.flat_map(|pool| pool.spec.families())) {
            if !node.blocks.is_empty() && node.blocks.iter().all(|block| block.family() != family) {
                findings
                    .push(format!("missing family: {name} has no {family} block, and must be recreated to get one"));
            }
        }
        findings
    }

    fn room(&self) -> Vec<String> {
        let of_flags = self.settings.cluster_ranges.iter().map(|&range| {
            let length = self.settings.managed_mask_size(range.family());
            let (taken, total) = self.nodes.usage(range, length, &self.services);
            format!("{range}: {} of {total} /{length} blocks free", &total - &taken)
        });
        let of_pools = self.pools.iter().flat_map(|pool| {
            let line = |usage: &cidrd::Usage| {
                format!(
                    "pool {}: {} of {} {} /{} blocks free",
                    pool.spec.name, usage.free, usage.total, usage.family, usage.prefix_length
                )
            };
            pool.usage.iter().map(line)
        });
        of_flags.chain(of_pools).collect()
    }

    fn sweep(&self, allocations: &[Allocation], cluster_id: &str) -> Vec<String> {
        let prefix = self.settings.owner_prefix();
        let mut held: BTreeMap<_, _> =
            allocations.iter().filter_map(|it| Some((it.owner.strip_prefix(&prefix)?, it))).collect();
        let pool =
            self.pools.iter().map(|pool| &pool.spec).find(|spec| Some(&spec.name) == self.settings.pool.as_ref());
        let mut steps = pools::planned(pool, &self.settings, cluster_id, &self.services);
        for node in self.nodes.iter() {
            let (name, blocks) = (&node.name, listed(&node.blocks));
            steps.extend(match held.remove(name.as_str()) {
                Some(held) if held.labels.get(CLUSTER_LABEL).is_some_and(|id| id != cluster_id) => {
                    Some(format!("leave {name} alone: another cluster holds its name"))
                }
                Some(held)
                    if node.blocks.is_empty()
                        && held.uid.as_ref().is_none_or(|uid| *uid == node.uid)
                        && held.blocks.iter().any(|block| block.conflict) =>
                {
                    Some(format!("leave {name} waiting: {} overlaps another owner's block", listed(held.cidrs())))
                }
                _ if node.blocks.is_empty() => (!node.is_terminating).then(|| format!("give {name} a pod range")),
                None => Some(format!("adopt {blocks} for {name}")),
                Some(held) if held.uid.as_ref() == Some(&node.uid) && held.cidrs().eq(node.blocks.iter().copied()) => {
                    None
                }
                Some(held) => Some(format!("adopt {blocks} for {name}, in place of {}", listed(held.cidrs()))),
            });
        }
        let orphans = held.iter().filter(|(_, held)| held.labels.get(CLUSTER_LABEL) == Some(cluster_id));
        steps.extend(orphans.map(|(name, held)| format!("release {} of {name}, which is gone", listed(held.cidrs()))));
        steps
    }
}
