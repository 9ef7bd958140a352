//! Brings the server's record of this host in line with what its runtime has.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    time::Duration,
};

use cidrd::Reason;
use tokio::time::Instant;
use tracing::info;

use crate::{
    adopted,
    attachment::Attachment,
    cluster_wide::{ClusterWide, gateways},
    config::{Config, Mode},
    error::{Code, Error},
    host::Host,
    ipam::Ipam,
    networks,
    node_block::NodeBlock,
    result_cache::{self, CachedResult},
};

/// For all calls about one network.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Sweeper {
    data_dir: PathBuf,
    grace: Duration,
    /// By attachment.
    ended_since: HashMap<String, Instant>,
}

struct Network {
    config: Config,
    /// By the runtime's cache, with their addresses as `fixed`.
    running: Vec<Attachment>,
}

impl Sweeper {
    pub fn new(data_dir: &Path, grace: Duration) -> Self {
        Self { data_dir: data_dir.into(), grace, ended_since: HashMap::new() }
    }

    /// Goes on past failures, and returns them.
    pub async fn sweep(&mut self, is_new_epoch: bool) -> Vec<Error> {
        let (earlier, mut errors) = (std::mem::take(&mut self.ended_since), Vec::new());
        let recorded = match Host::as_recorded(&self.data_dir) {
            Ok(recorded) => recorded,
            Err(error) => return vec![error],
        };
        for Network { mut config, running } in self.networks(recorded.as_ref().map(|(host, _)| host), &mut errors) {
            config.deadline = Instant::now() + TIMEOUT;
            let name = &config.network;
            let mut shared = None;
            let sweep = async {
                let host = recorded.clone().map(|(host, is_this_boot)| (host.serving(&config), is_this_boot));
                if let Some((host, _)) = host.as_ref().filter(|_| is_new_epoch) {
                    // A host gives up a block that another owner has, which harms nobody if it has no pod in it.
                    let is_harmless = |error: &Error| {
                        config.ipam.mode == Mode::NodeBlock
                            && error.code == Code::AddressUnavailable
                            && running.is_empty()
                    };
                    shared = record_shared(&config, host, running.is_empty())
                        .await
                        .err()
                        .filter(|error| !is_harmless(error));
                }
                match host {
                    Some((host, true)) => self.sweep_attachments(&config, &host, running, is_new_epoch, &earlier).await,
                    // The plugin has not run in this boot, and its first call frees what earlier boots left.
                    _ if running.is_empty() => Ok(Vec::new()),
                    _ => Err(Error::new(
                        Code::Io,
                        "the runtime has pods that dataDir does not show; run cidrd-cni adopt",
                    )),
                }
            };
            let failures = sweep.await.unwrap_or_else(|error| vec![error]);
            errors.extend(
                failures
                    .into_iter()
                    .chain(shared)
                    .map(|error| Error::new(error.code, format!("network {name}: {error}"))),
            );
        }
        errors
    }

    /// Those that use the daemon. The runtime's cache shows them even if `dataDir` was wiped.
    fn networks(&self, host: Option<&Host>, errors: &mut Vec<Error>) -> Vec<Network> {
        let uses_this_daemon = |config: &Config| config.node.is_some() && config.ipam.data_dir == self.data_dir;
        let mut found = BTreeMap::new();
        let remembered = host.map(networks::remembered).transpose().map_err(|error| errors.push(error));
        for config in
            remembered.into_iter().flatten().flatten().filter_map(|it| Config::new(it).ok()).filter(uses_this_daemon)
        {
            found.insert(networks::key(&config), Network { config, running: Vec::new() });
        }
        for path in result_cache::usual_files().map_err(|error| errors.push(error)).into_iter().flatten() {
            let cached = match result_cache::read(&path) {
                Ok(Some(cached)) => cached,
                // What a power cut left is no running pod's, and another plugin's is not ours to judge.
                Err(error) if !result_cache::seems_old(&path) => {
                    let is_ours = found.values().any(|it: &Network| result_cache::may_be_of(&it.config.network, &path));
                    errors.extend(is_ours.then_some(error));
                    continue;
                }
                _ => continue,
            };
            // A namespace that exists shows a running pod, whatever the clock has done.
            if cached.attachment.has_lost_netns()
                || (cached.attachment.netns.is_none() && result_cache::seems_old(&path))
            {
                continue;
            }
            let Some(config) = cached.our_config().filter(uses_this_daemon) else { continue };
            let CachedResult { attachment, addresses, .. } = cached;
            let network = found.entry(networks::key(&config)).or_insert(Network { config, running: Vec::new() });
            network.running.extend((!addresses.is_empty()).then_some(Attachment { fixed: addresses, ..attachment }));
        }
        found.into_values().collect()
    }

    async fn sweep_attachments(
        &mut self,
        config: &Config,
        host: &Host,
        running: Vec<Attachment>,
        is_new_epoch: bool,
        earlier: &HashMap<String, Instant>,
    ) -> Result<Vec<Error>, Error> {
        if config.ipam.mode == Mode::ClusterWide {
            let ipam = ClusterWide::new(config, host)?;
            adopted::free_ended(config, host, &ipam).await?;
            let mut errors = self.free_ended(&ipam, earlier).await;
            errors.extend(ipam.record_missing(is_new_epoch, running).await?);
            return Ok(errors);
        }
        let ipam = NodeBlock::new(config, host)?;
        let mut errors = self.free_ended(&ipam, earlier).await;
        for attachment in running.iter().filter(|_| is_new_epoch) {
            errors.extend(ipam.adopt(attachment).await.err());
        }
        Ok(errors)
    }

    /// Listing the attachments also sends queued releases, and frees those of earlier boots.
    async fn free_ended(&mut self, ipam: &impl Ipam, earlier: &HashMap<String, Instant>) -> Vec<Error> {
        let (attachments, incomplete) = ipam.attachments().await;
        let mut errors = Vec::from_iter(incomplete);
        for attachment in attachments.iter().filter(|attachment| result_cache::has_ended(attachment)) {
            let path = attachment.path();
            let since = earlier.get(&path).copied().unwrap_or_else(Instant::now);
            if since.elapsed() >= self.grace {
                match ipam.free_if_ended(attachment).await {
                    Ok(true) => info!(attachment = path, pod = attachment.pod, "freed what the runtime no longer has"),
                    outcome => errors.extend(outcome.err()),
                }
            }
            self.ended_since.insert(path, since);
        }
        errors
    }
}

/// Records what outlives pods and boots: the host's blocks, or its bridge's addresses.
async fn record_shared(config: &Config, host: &Host, is_idle: bool) -> Result<(), Error> {
    if config.ipam.block_owner.is_some() && is_idle {
        // Only that owner records the block, and its Node may no longer have it.
        return NodeBlock::new(config, host)?.drop_lost_blocks().await;
    }
    if config.ipam.block_owner.is_none() {
        match config.client()?.get_pool(&config.ipam.space, &config.ipam.pool).await {
            Ok(Some(_)) => {}
            Err(error) if error.reason() != Reason::PermissionDenied => return Err(error.into()),
            // The pool was retired, or is yet to be made again. An outage must not find the host with its old block.
            _ if config.ipam.mode == Mode::NodeBlock => return NodeBlock::new(config, host)?.drop_lost_blocks().await,
            _ => return Ok(()),
        }
    }
    if config.ipam.mode == Mode::NodeBlock {
        return NodeBlock::new(config, host)?.adopt_blocks().await.map(drop);
    }
    if config.host_is_gateway() {
        gateways::adopt(config).await?.into_iter().try_for_each(|outcome| outcome.map(drop))?;
    }
    Ok(())
}
