//! The commands of the CNI specification.

use cidrd::PoolKind;
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    adopted,
    cluster_wide::{self, ClusterWide},
    config::{self, Config, DEFAULT_TIMEOUT, Mode},
    error::{Code, Error, warn},
    host::Host,
    ipam::Ipam,
    networks,
    node_block::{self, NodeBlock},
    request, result,
};

#[derive(Clone, Copy, PartialEq)]
enum Command {
    Add,
    Del,
    Check,
    Gc,
    Status,
}

/// Returns the result, if the command has one.
pub async fn run(name: &str, input: &Value) -> Result<Option<Value>, Error> {
    let (command, since) = match name {
        "ADD" => (Command::Add, "0.1.0"),
        "DEL" => (Command::Del, "0.1.0"),
        "CHECK" => (Command::Check, "0.4.0"),
        "GC" => (Command::Gc, "1.1.0"),
        "STATUS" => (Command::Status, "1.1.0"),
        _ => return Err(Error::new(Code::Environment, format!("CNI_COMMAND {name:?} is not known"))),
    };
    let config = match Config::new(input.clone()) {
        Err(problem) if command == Command::Del => return del_unconfigured(input, &problem).await.map(|()| None),
        // The daemon may be restarting after `dataDir` was wiped, which is no cause to evict pods.
        Err(problem) if matches!(command, Command::Status | Command::Check) && config::lacks_daemon(input) => {
            warn(format_args!("nothing was checked, and new pods get no addresses: {problem}"));
            return Ok(None);
        }
        config => config?,
    };
    if config.version.as_str() < since {
        let message = format!("{name} needs cniVersion {since} or later, not {}", config.version);
        return Err(Error::new(Code::Version, message));
    }
    if command == Command::Status {
        return status(&config).await.map(|()| None);
    }
    match run_on_host(command, &config).await {
        Err(problem) if command == Command::Del && !Host::has_state(&config.ipam.data_dir) => {
            warn(format_args!("{problem}; there is nothing to release"));
            Ok(None)
        }
        outcome => outcome,
    }
}

async fn run_on_host(command: Command, config: &Config) -> Result<Option<Value>, Error> {
    let host = Host::of(config).await?;
    match config.ipam.mode {
        Mode::ClusterWide => dispatch(command, config, &host, ClusterWide::new(config, &host)?).await,
        Mode::NodeBlock => dispatch(command, config, &host, NodeBlock::new(config, &host)?).await,
    }
}

async fn dispatch(command: Command, config: &Config, host: &Host, ipam: impl Ipam) -> Result<Option<Value>, Error> {
    let attachment = || request::attachment(&config.network);
    match command {
        Command::Add => {
            config.warn_of_unused_keys();
            // Whatever can be wrong with the request is found before an address is taken.
            let (attachment, dns) = (request::attachment_to_add(config)?, config.ipam.dns()?);
            networks::remember(config, host).await?;
            adopted::free_ended(config, host, &ipam).await?;
            return Ok(Some(result::of(config, &ipam.add(&attachment).await?, &dns)));
        }
        Command::Del => ipam.del(&attachment()?).await?,
        Command::Check => ipam.check(&attachment()?, |held| result::check(config, held)).await?,
        Command::Gc => collect_garbage(config, &ipam).await?,
        Command::Status => {
            ipam.refresh().await?;
            // STATUS comes every few seconds, so it also serves networks on which no call may come for days.
            cluster_wide::send_queued_releases(config, host).await?;
        }
    }
    Ok(None)
}

/// A runtime cannot remove a sandbox until DEL succeeds. So with a configuration that is refused, DEL frees what the
/// host's own records show, and queues what needs the server.
async fn del_unconfigured(input: &Value, problem: &Error) -> Result<(), Error> {
    warn(format_args!("{problem}; any release waits until the configuration is corrected"));
    let (network, data_dir) = config::network_and_data_dir(input);
    let attachment = request::attachment(network)?;
    if Host::has_state(&data_dir) {
        let deadline = Instant::now() + DEFAULT_TIMEOUT;
        let host = Host::identify(&data_dir, deadline).await?;
        node_block::free_in_any_space(&host, &attachment, deadline).await?;
        cluster_wide::queue_release_in_any_space(&host, &attachment, deadline).await?;
    }
    Ok(())
}

/// By the specification, STATUS fails whenever ADD would. But containerd then reports the Node as not ready, and its
/// running pods are evicted. So it fails only for what can never work, and a pool's kind never changes.
async fn status(config: &Config) -> Result<(), Error> {
    let ipam = &config.ipam;
    let pool = async {
        match ipam.block_owner {
            Some(_) => Ok(None),
            None => Ok(config.impatient_client()?.get_pool(&ipam.space, &ipam.pool).await?),
        }
    };
    let mismatch = |problem| Err(Error::config("ipam.pool", format!("{:?} {problem}", ipam.pool)));
    let refreshed = match (ipam.mode, pool.await.map(|pool| pool.map(|pool| pool.spec.kind))) {
        (Mode::ClusterWide, Ok(Some(PoolKind::Blocks))) => {
            return mismatch("grants blocks; set \"mode\": \"node-block\"");
        }
        (Mode::NodeBlock, Ok(Some(PoolKind::Addresses))) => {
            return mismatch("grants single addresses; set \"mode\": \"cluster-wide\"");
        }
        (_, Err(error @ Error { code: Code::TryAgainLater, .. })) => Err(error),
        _ => run_on_host(Command::Status, config).await,
    };
    if let Err(problem) = refreshed {
        warn(format_args!("new pods may not get addresses: {problem}"));
    }
    Ok(())
}

/// Frees what the runtime does not list, and goes on past failures.
async fn collect_garbage(config: &Config, ipam: &impl Ipam) -> Result<(), Error> {
    let Some(valid) = config.valid_attachments()? else { return Ok(()) };
    let (attachments, incomplete) = ipam.attachments().await;
    let mut errors = Vec::from_iter(incomplete);
    for stale in attachments.iter().filter(|it| !valid.contains(&(it.container.clone(), it.interface.clone()))) {
        // CRI-O lists nothing for a network that it has not attached itself, such as one of Multus's.
        match stale.netns.as_ref().filter(|_| stale.has_netns()) {
            Some(netns) => warn(format_args!("{} is not listed, but is kept while {netns} exists", stale.path())),
            None => errors.extend(ipam.del(stale).await.err()),
        }
    }
    let message = errors.iter().map(|error| error.message.as_str()).collect::<Vec<_>>().join("; ");
    errors.first().map_or(Ok(()), |first| Err(Error::new(first.code, message)))
}
