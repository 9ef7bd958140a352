//! `cidrd-cni adopt`: records what a host already uses, after a restore or a move from another IPAM plugin.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use cidrd::Cidr;
use serde_json::Value;

use crate::{
    adopted,
    cluster_wide::{ClusterWide, gateways},
    config::{Config, Mode, json},
    error::{Code, Error},
    host::Host,
    ipam::Ipam,
    networks::{self, our_plugin},
    node_block::NodeBlock,
    result_cache::{self, CachedResult},
};

#[derive(Default)]
pub struct Report {
    /// The host's blocks that the server now has.
    pub blocks: Vec<Cidr>,
    /// The bridge's addresses that the server now has reserved.
    pub gateways: Vec<IpAddr>,
    pub attachments: usize,
    /// What could not be recorded.
    pub errors: Vec<Error>,
}

/// It goes on past failures, and is safe to repeat.
pub async fn run(config_path: &Path, results_folder: Option<&Path>) -> Result<Report, Error> {
    let plugin = our_plugin(&json::parse(&fs::read(config_path).map_err(Error::io(config_path))?)?)?;
    let config = Config::new(plugin.clone())?;
    config.warn_of_unused_keys();
    let paths = result_files(results_folder)?;
    let mut report = Report::default();
    let host = Host::of(&config).await?;
    networks::remember(&config, &host).await?;
    // An earlier run may have adopted a dead pod's result, which the operator has removed since.
    match config.ipam.mode {
        Mode::ClusterWide => {
            report.errors.extend(adopted::free_ended(&config, &host, &ClusterWide::new(&config, &host)?).await.err());
        }
        Mode::NodeBlock => {
            let ipam = NodeBlock::new(&config, &host)?;
            report.errors.extend(adopted::free_ended(&config, &host, &ipam).await.err());
            match ipam.adopt_blocks().await {
                Ok(blocks) => report.blocks = blocks,
                Err(error) => report.errors.push(error),
            }
        }
    }
    for path in paths.iter().filter(|path| result_cache::may_be_of(&config.network, path)) {
        match result_cache::read(path) {
            Ok(Some(cached)) if cached.attachment.network == config.network => match adopt(&plugin, cached).await {
                Ok(()) => report.attachments += 1,
                Err(error) => report.errors.push(Error::new(error.code, format!("{}: {error}", path.display()))),
            },
            Ok(_) => {}
            Err(error) => report.errors.push(error),
        }
    }
    // After the pods, so that one which has the gateway's address is recorded and found.
    if config.ipam.mode == Mode::ClusterWide && config.host_is_gateway() {
        for outcome in gateways::adopt(&Config::new(plugin)?).await.unwrap_or_else(|error| vec![Err(error)]) {
            match outcome {
                Ok(gateway) => report.gateways.push(gateway),
                Err(error) => report.errors.push(error),
            }
        }
    }
    Ok(report)
}

/// A folder that is given must exist. The usual ones need not.
fn result_files(given: Option<&Path>) -> Result<Vec<PathBuf>, Error> {
    let Some(folder) = given else { return result_cache::usual_files() };
    std::path::absolute(folder).and_then(|folder| result_cache::list(&folder)).map_err(Error::io(folder))
}

/// Each attachment is a call of its own, with its own deadline.
async fn adopt(plugin: &Value, cached: CachedResult) -> Result<(), Error> {
    if cached.addresses.is_empty() {
        return Err(Error::new(Code::Decoding, "the result has no address under ips, ip4 or ip6"));
    }
    result_cache::warn_if_old(&cached.path);
    let mut attachment = cached.attachment.clone();
    let added = cached.addresses.iter().try_for_each(|&address| attachment.add_fixed(address));
    added.map_err(|why| Error::new(Code::Decoding, why))?;
    let config = Config::new(plugin.clone())?;
    let host = Host::of(&config).await?;
    adopted::remember(&config, &host, &cached)?;
    match config.ipam.mode {
        Mode::ClusterWide => ClusterWide::new(&config, &host)?.adopt(&attachment).await,
        Mode::NodeBlock => NodeBlock::new(&config, &host)?.adopt(&attachment).await,
    }
}
