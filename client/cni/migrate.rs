//! `cidrd-cni adopt`: takes over from another IPAM plugin, with the pods left running.
//!
//! Runtimes keep the result of every ADD until its DEL, whichever plugin gave the addresses.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    attachment::Attachment,
    cluster_wide::ClusterWide,
    config::{self, Config, Mode},
    error::{Code, Error},
    files::{self, Survive},
    host::Host,
    ipam::Ipam,
    node_block::NodeBlock,
    result::ResultAddress,
};

const RESULT_FOLDERS: [&str; 2] = ["/var/lib/cni/results", "/var/lib/cni/multus/results"];

/// An attachment that another plugin served. CRI-O and Multus send its DEL to that plugin, so the only
/// sign of its end is that the runtime's result is gone.
#[derive(Serialize, Deserialize)]
struct Adoptee {
    attachment: Attachment,
    result: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cached {
    container_id: String,
    if_name: String,
    network_name: String,
    #[serde(default)]
    cni_args: Vec<(String, String)>,
    result: CachedResult,
}

#[derive(Deserialize)]
struct CachedResult {
    #[serde(default)]
    ips: Vec<ResultAddress>,
}

/// Returns how many attachments it adopted, and what went wrong with the others. It is safe to repeat.
pub async fn run(config_path: &Path, results: Option<&Path>) -> Result<(usize, Vec<String>), Error> {
    let plugin = our_plugin(config::parse_json(&fs::read(config_path).map_err(Error::io(config_path))?)?)?;
    let network = Config::new(plugin.clone())?.network;
    let usual = || RESULT_FOLDERS.map(Path::new).into_iter().filter(|folder| folder.exists()).collect();
    let (mut adopted, mut problems) = (0, Vec::new());
    for folder in results.map_or_else(usual, |folder| vec![folder]) {
        fs::read_dir(folder).map_err(Error::io(folder))?;
        for path in files::list(&std::path::absolute(folder).map_err(Error::io(folder))?)? {
            let outcome = match running(&network, &path) {
                Ok(None) => continue,
                Ok(Some(attachment)) => adopt(plugin.clone(), Adoptee { attachment, result: path.clone() }).await,
                Err(error) => Err(error),
            };
            adopted += usize::from(outcome.is_ok());
            problems.extend(outcome.err().map(|error| format!("{}: {}", path.display(), error.message)));
        }
    }
    Ok((adopted, problems))
}

/// Each is a call of its own, with its own deadline.
async fn adopt(plugin: Value, adoptee: Adoptee) -> Result<(), Error> {
    let config = Config::new(plugin)?;
    let host = Host::identify(&config.ipam.data_dir, config.deadline).await?;
    let folder = files::folder(adoptees(&config, &host))?;
    files::write(&folder.join(adoptee.attachment.file_name()), &adoptee, Survive::Kill)?;
    match config.ipam.mode {
        Mode::ClusterWide => ClusterWide::new(&config, &host)?.adopt(&adoptee.attachment).await,
        Mode::NodeBlock => NodeBlock::new(&config, &host)?.adopt(&adoptee.attachment).await,
    }
}

fn adoptees(config: &Config, host: &Host) -> PathBuf {
    host.folder.join("adopted").join(files::digest(&format!("{} {}", host.boot, config.network)))
}

/// Frees the adopted attachments that have ended.
pub async fn free_ended(config: &Config, host: &Host, ipam: &impl Ipam) -> Result<(), Error> {
    let folder = adoptees(config, host);
    if !folder.exists() {
        return Ok(());
    }
    // Every ADD passes this lock, so none can reuse a container ID while its old life is being freed.
    let _lock = files::lock(&folder.with_extension("lock"), config.deadline).await?;
    for path in files::list(&folder)? {
        // A caller that cannot see the runtime's folder knows nothing of what has ended.
        let has_ended =
            |it: &Adoptee| it.result.parent().is_some_and(Path::exists) && matches!(it.result.try_exists(), Ok(false));
        if let Some(ended) = files::read(&path)?.filter(has_ended) {
            ipam.del(&ended.attachment).await?;
            files::remove(&path)?;
        }
    }
    Ok(())
}

/// From a configuration or a list of them, the one that delegates to this plugin.
fn our_plugin(file: Value) -> Result<Value, Error> {
    let plugins = file["plugins"].as_array().map_or(std::slice::from_ref(&file), Vec::as_slice);
    let ours = plugins.iter().find(|plugin| plugin["ipam"]["type"] == "cidrd-cni");
    let mut plugin = ours.ok_or_else(|| Error::config("ipam.type", "no plugin in the file has \"cidrd-cni\""))?.clone();
    (plugin["name"], plugin["cniVersion"]) = (file["name"].clone(), file["cniVersion"].clone());
    Ok(plugin)
}

/// The attachment that a result is of, if that is on this network and from this boot.
fn running(network: &str, path: &Path) -> Result<Option<Attachment>, Error> {
    let uptime = fs::read_to_string("/proc/uptime").map_err(Error::io("/proc/uptime"))?;
    let uptime = uptime.split('.').next().and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
    // An hour's margin for a clock that was set after boot: a dead address kept is better than a live one missed.
    let booted = uptime.and_then(|uptime| SystemTime::now().checked_sub(uptime + Duration::from_secs(3600)));
    let is_ours = path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&format!("{network}-")));
    let is_from_earlier_boot =
        path.metadata().and_then(|file| file.modified()).is_ok_and(|written| Some(written) < booted);
    let cached = if is_ours && !is_from_earlier_boot { files::read::<Cached>(path)? } else { None };
    let Some(cached) = cached.filter(|cached| cached.network_name == network && !cached.result.ips.is_empty()) else {
        return Ok(None);
    };
    let mut attachment = Attachment::new(network, &cached.container_id, &cached.if_name)?;
    attachment.name_pod(&Vec::from_iter(cached.cni_args.iter().map(|(key, value)| (key.as_str(), value.as_str()))));
    cached
        .result
        .ips
        .iter()
        .try_for_each(|entry| attachment.fix(&entry.address))
        .map_err(|why| Error::new(Code::Decoding, why))?;
    Ok(Some(attachment))
}
