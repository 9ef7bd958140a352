//! The flags, and the run: plan for every chosen group, and change something only if all of them can move.

use std::{collections::BTreeSet, process::ExitCode};

use anyhow::{Context, Result, ensure};
use cidrd::{Credentials, DEFAULT_SPACE, Endpoint, Pool, program::DEFAULT_SERVER, wire::listed};
use serde_json::{Map, Value};

use super::{
    chart::HostAccess,
    fence, objects,
    plan::{
        Settings,
        adoption::Adoptions,
        creation::Creation,
        group::{Group, check_one_defaults_file, groups},
        hand_back::HandBack,
        layout::{Layout, Stage},
        network::Network,
        records::Records,
    },
    report,
    steps::Mover,
};
use crate::{
    kube::{cluster::Cluster, flags::KubeFlags},
    output::say,
};

const EXIT_REFUSED: u8 = 1;
const EXIT_FAILED: u8 = 2;

#[derive(Debug, clap::Args)]
#[command(after_help = "Exits with 0 if all is well, 1 if a network cannot move, and 2 on a failure.")]
pub struct MoveFlags {
    /// Make the changes, and do not only show them. It is safe to repeat
    #[arg(long)]
    apply: bool,
    /// Move the networks back to whereabouts
    #[arg(long)]
    pub back: bool,
    /// A NetworkAttachmentDefinition to move [default: all that use whereabouts]
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',')]
    network: Vec<String>,
    /// The cidrd server
    #[arg(long, env = "CIDRD_SERVER", default_value = DEFAULT_SERVER, value_name = "URL")]
    server: Endpoint,
    /// As the agent has it
    #[arg(long, env = "CIDRD_CLUSTER_NAME", default_value = "kubernetes", value_name = "NAME", value_parser = cidrd::program::cluster_name)]
    cluster_name: String,
    /// The space of networks that have no network_name
    #[arg(long, env = "CIDRD_SPACE", default_value = DEFAULT_SPACE, value_name = "NAME")]
    space: String,
    /// What the pools' names start with
    #[arg(long, value_name = "TEXT")]
    pool_prefix: Option<String>,
    /// The text of the hosts' whereabouts.conf, if that sets more than the kubeconfig and the logs
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    defaults: Option<Map<String, Value>>,
    /// Move a network although new pods will not get its static `addresses`
    #[arg(long)]
    drop_static_addresses: bool,
    /// With --back, the namespace of whereabouts' IPPools [default: that of those which exist]
    #[arg(long, value_name = "NAME")]
    whereabouts_namespace: Option<String>,
    #[command(flatten)]
    pub kube: KubeFlags,
}

pub async fn run(flags: MoveFlags, credentials: Credentials) -> ExitCode {
    match plan_and_apply(&flags, credentials).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => EXIT_REFUSED.into(),
        Err(error) => {
            tracing::error!("{error:#}");
            EXIT_FAILED.into()
        }
    }
}

/// Returns whether every chosen network can move.
async fn plan_and_apply(flags: &MoveFlags, credentials: Credentials) -> Result<bool> {
    let name = &flags.cluster_name;
    let cluster = Cluster::connect(&flags.kube).await?;
    let server = cidrd::program::client(&flags.server, credentials)?;
    let settings = Settings {
        cluster_name: name.clone(),
        cluster_id: cluster
            .id()
            .await
            .with_context(|| format!("cannot read from the API server at {}", cluster.url()))?,
        space: flags.space.clone(),
        pool_prefix: flags.pool_prefix.clone().unwrap_or_default(),
        defaults: flags.defaults.clone(),
        drop_static_addresses: flags.drop_static_addresses,
        whereabouts_namespace: flags.whereabouts_namespace.clone(),
    };
    let definitions = objects::definitions(&cluster).await?;
    let networks = Vec::from_iter(definitions.into_iter().filter_map(|it| Network::read(it, &settings)));
    let chosen = choose(&networks, &flags.network)?;
    if settings.defaults.is_some() {
        check_one_defaults_file(&chosen)?;
    }
    let access = HostAccess::read(&cluster).await.context("cannot read the chart's settings")?;
    if let Some(HostAccess { cluster_name, .. }) = &access {
        ensure!(cluster_name == name, "the chart's clusterName is {cluster_name}; give that as --cluster-name");
    }
    let mover = Mover { cluster: &cluster, server: &server, settings: &settings };
    let (records, on_server) = (objects::records(&cluster).await?, server.list_pools(None).await?.items);

    let (mut due, mut can_move, mut names) = (Vec::new(), true, BTreeSet::new());
    for group in &chosen {
        say(group.title());
        let layout = Layout::new(group, &networks, &on_server, &settings);
        let problems = match () {
            () if !(group.problems.is_empty() || flags.back && is_untouched(group)) => Some(group.problems.clone()),
            () if flags.back => show_back(&mover, group, &layout, &records, &on_server).await?,
            () => show_forward(&mover, group, &layout, &records, &on_server, access.as_ref()).await?,
        };
        let Some(mut problems) = problems else {
            say(format!("  Nothing to do: {} grants here.\n", if flags.back { "whereabouts" } else { "cidrd" }));
            continue;
        };
        for spec in layout.pools.iter().filter(|spec| !names.insert((spec.space.clone(), spec.name.clone()))) {
            problems.push(format!("two pools would be named {}; move them with different --pool-prefix", spec.name));
        }
        can_move &= problems.is_empty();
        report::section("Cannot move", problems);
        say("");
        due.push((group, layout));
    }
    if !can_move {
        say("Nothing was changed. Put that right, or choose other networks with --network.");
    } else if chosen.is_empty() {
        say("No NetworkAttachmentDefinition uses whereabouts.");
    } else if !flags.apply && !due.is_empty() {
        say("Nothing was changed. To do this, add --apply.");
    }
    for (group, layout) in due.iter().filter(|_| can_move && flags.apply) {
        let outcome = if flags.back { mover.back(group, layout).await } else { mover.forward(group, layout).await };
        outcome.with_context(|| {
            format!("{} is half moved, and its new pods may wait until you run this again", group.title())
        })?;
    }
    Ok(can_move)
}

fn choose(networks: &[Network], names: &[String]) -> Result<Vec<Group>> {
    for name in names {
        let is_known = networks.iter().any(|network| network.path() == *name);
        ensure!(is_known, "--network: {name} is not one of [{}]", listed(networks.iter().map(Network::path)));
    }
    let is_chosen = |network: &Network| names.is_empty() || names.contains(&network.path());
    let mut groups = groups(networks);
    groups.retain(|group| group.networks.iter().any(is_chosen));
    for group in &groups {
        let is_whole = group.networks.iter().all(is_chosen);
        ensure!(is_whole, "--network: {} share a subnet and move together, so name them all", group.title());
    }
    Ok(groups)
}

fn is_untouched(group: &Group) -> bool {
    group.networks.iter().all(|network| network.definition.old_config.is_none())
}

/// Returns why it cannot move, or `None` if it has moved.
async fn show_forward(
    mover: &Mover<'_>,
    group: &Group,
    layout: &Layout,
    records: &Records,
    on_server: &[Pool],
    access: Option<&HostAccess>,
) -> Result<Option<Vec<String>>> {
    let held = mover.held(group).await?;
    let adoptions = Adoptions::new(group, records, &held, mover.settings);
    // A restored server may have the pools of an earlier move, and lack what whereabouts has granted since.
    if adoptions.requests.is_empty() && adoptions.problems.is_empty() && mover.has_moved(group, layout).await? {
        return Ok(None);
    }
    report::forward(group, layout, &adoptions.requests);
    let Creation { request, problems } = Creation::new(layout, on_server, &held, mover.settings);
    let mut problems = [layout.problems.clone(), problems, adoptions.problems].concat();
    for network in group.networks.iter().filter(|it| !it.static_addresses.is_empty() && !it.is_rewritten()) {
        let problem =
            format!("{}: new pods would lack its static addresses; give --drop-static-addresses", network.path());
        problems.extend((!mover.settings.drop_static_addresses).then_some(problem));
    }
    let pools = BTreeSet::from_iter(&layout.pool_names).into_iter();
    match access {
        Some(access) => problems.extend(
            pools
                .filter(|pool| !access.allows(pool))
                .map(|pool| format!("the hosts may not use pool {pool}; add it to the chart's cni.pools")),
        ),
        None => report::section(
            "Check yourself",
            [format!("the chart has cni.auto, and its hosts may use {}", listed(pools))],
        ),
    }
    if problems.is_empty() && !request.is_empty() {
        match mover.server.clone().validate_only(true).apply_pools(request).await {
            Err(error) if error.is_unavailable() => return Err(error.into()),
            outcome => problems.extend(outcome.err().map(|error| error.to_string())),
        }
    }
    Ok(Some(problems))
}

/// Likewise.
async fn show_back(
    mover: &Mover<'_>,
    group: &Group,
    layout: &Layout,
    records: &Records,
    on_server: &[Pool],
) -> Result<Option<Vec<String>>> {
    let is_back = layout.is_at(Stage::MovedBack);
    if is_untouched(group) && (layout.existing.is_empty() || is_back && !fence::is_up(mover.cluster, group).await?) {
        return Ok(None);
    }
    let mut back = HandBack::new(group, layout, on_server, &mover.held(group).await?, records, mover.settings);
    if is_back {
        back = HandBack::default();
    }
    let missing = layout.missing().filter(|_| group.networks.iter().any(Network::is_rewritten));
    back.problems.extend(missing.map(|spec| format!("this server has no pool {} from a move", spec.name)));
    report::back(group, layout, &back);
    Ok(Some(back.problems))
}
