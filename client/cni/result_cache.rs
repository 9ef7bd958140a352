//! The runtime's cache of results, which shows the addresses of running pods.
//!
//! A runtime keeps the result of every ADD until its DEL, whichever plugin gave the addresses.

use std::{
    cmp::Reverse,
    collections::HashMap,
    fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use cidrd::Cidr;
use serde::Deserialize;

use crate::{
    address::{parse_interface_address, subnet_of},
    attachment::Attachment,
    config::{Config, json},
    error::{Code, Error, warn},
    files, networks,
};

/// Multus comes first, as the runtime's own cache repeats its results under the name of Multus's network.
pub const FOLDERS: [&str; 2] = ["/var/lib/cni/multus/results", "/var/lib/cni/results"];
/// Allows for a clock that was corrected after boot.
const CLOCK_MARGIN: Duration = Duration::from_secs(3600);

pub struct CachedResult {
    pub path: PathBuf,
    pub attachment: Attachment,
    pub addresses: Vec<IpAddr>,
    /// What they are in.
    pub subnets: Vec<Cidr>,
    /// The network's configuration, in Base64.
    config: Option<String>,
}

impl CachedResult {
    /// What the addresses were asked for with, if this plugin gave them.
    pub fn our_config(&self) -> Option<Config> {
        let file = json::parse(&STANDARD.decode(self.config.as_ref()?).ok()?).ok()?;
        Config::new(networks::our_plugin(&file).ok()?).ok()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CacheFile {
    container_id: String,
    if_name: String,
    network_name: String,
    config: Option<String>,
    netns: Option<String>,
    cni_args: Option<Vec<(String, String)>>,
    result: Addresses,
}

/// `ip4` and `ip6` are the shape of CNI 0.1.0 and 0.2.0.
#[derive(Deserialize)]
struct Addresses {
    ips: Option<Vec<Entry>>,
    ip4: Option<Entry>,
    ip6: Option<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(alias = "ip")]
    address: String,
}

/// The files in a folder, newest first: of two with one address, that is more likely the live one.
pub fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths: Vec<_> = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    paths.sort_by_cached_key(|path| Reverse(written(path)));
    Ok(paths)
}

/// The files of those usual folders that exist.
pub fn usual_files() -> Result<Vec<PathBuf>, Error> {
    let listed = FOLDERS.map(|folder| files::if_there(list(folder.as_ref())).map_err(Error::io(folder)));
    Ok(listed.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().flatten().flatten().collect())
}

/// Whether the runtime has neither the attachment's namespace nor its result. A missing result alone proves nothing:
/// it is written late, and the cache may be elsewhere, or wiped.
pub fn has_ended(attachment: &Attachment) -> bool {
    attachment.has_lost_netns() && addresses_of(attachment).is_ok_and(|addresses| addresses.is_empty())
}

/// Whether the clock says that a file is from an earlier boot. It says so of a running pod's too, once it has jumped
/// forward, so this is never a ground to give the address away.
pub fn seems_old(path: &Path) -> bool {
    let uptime = fs::read_to_string("/proc/uptime").unwrap_or_default();
    let uptime = uptime.split('.').next().and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
    Some(written(path)) < uptime.and_then(|uptime| SystemTime::now().checked_sub(uptime + CLOCK_MARGIN))
}

pub fn warn_if_old(path: &Path) {
    if seems_old(path) {
        let advice = "its addresses are kept, so remove it if its pod is gone";
        warn(format_args!("{} is dated before this boot; {advice}", path.display()));
    }
}

/// What the usual folders have for one attachment.
pub fn addresses_of(attachment: &Attachment) -> Result<Vec<IpAddr>, Error> {
    let name = format!("{}-{}-{}", attachment.network, attachment.container, attachment.interface);
    for path in FOLDERS.iter().map(|folder| Path::new(folder).join(&name)).filter(|path| path.exists()) {
        if let Some(cached) = read(&path)?.filter(|cached| cached.attachment.path() == attachment.path()) {
            return Ok(cached.addresses);
        }
    }
    Ok(Vec::new())
}

fn written(path: &Path) -> SystemTime {
    path.metadata().and_then(|file| file.modified()).unwrap_or_else(|_| SystemTime::now())
}

/// Whether a file's name allows that it is of this network. Only its content can tell `net` from `net-2`.
pub fn may_be_of(network: &str, path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&format!("{network}-")))
}

/// `None` if the attachment has ended meanwhile.
pub fn read(path: &Path) -> Result<Option<CachedResult>, Error> {
    let Some(bytes) = files::if_there(fs::read(path)).map_err(Error::io(path))? else { return Ok(None) };
    let parse = || -> Result<_, Box<dyn std::error::Error>> {
        let CacheFile { container_id, if_name, network_name, config, netns, cni_args, result } =
            serde_json::from_slice(&bytes)?;
        let mut attachment = Attachment::new(&network_name, &container_id, &if_name)?;
        attachment.name_pod(&cni_args.unwrap_or_default());
        attachment.netns = netns.as_deref().and_then(cidrd::wire::given);
        let entries = Vec::from_iter(result.ips.into_iter().flatten().chain(result.ip4).chain(result.ip6));
        let addresses =
            entries.iter().map(|entry| parse_interface_address(&entry.address)).collect::<Result<_, _>>()?;
        let subnets = entries.iter().filter_map(|entry| subnet_of(&entry.address)).collect();
        Ok(Some(CachedResult { path: path.into(), attachment, addresses, subnets, config }))
    };
    parse()
        .map_err(|why| Error::new(Code::Decoding, format!("cannot read the cached result {}: {why}", path.display())))
}

/// The results of all networks in the usual folders: the newest container's first, and of each container those of
/// `network` first. It fails if a result of `network` is unreadable.
pub fn read_all(network: &str) -> Result<Vec<CachedResult>, Error> {
    let mut results = Vec::new();
    for folder in FOLDERS {
        let paths = match list(folder.as_ref()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            // The runtime that runs us can read its cache, so a forbidden one is another user's.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                warn(format_args!("{}; its cached results are skipped", Error::io(folder)(error)));
                continue;
            }
            paths => paths.map_err(Error::io(folder))?,
        };
        for path in paths {
            match read(&path) {
                Ok(result) => results.extend(result),
                // What a power cut leaves behind must not keep pods from starting.
                Err(error) if seems_old(&path) && path.metadata().is_ok_and(|file| file.len() == 0) => warn(error),
                Err(error) if may_be_of(network, &path) => {
                    let message = format!("{error}; it may hold a running pod's address, so remove it if it does not");
                    return Err(Error::new(error.code, message));
                }
                Err(error) => warn(error),
            }
        }
    }
    let started: HashMap<_, _> =
        results.iter().map(|it| (it.attachment.container.clone(), written(&it.path))).collect();
    results.sort_by_key(|it| (Reverse(started[&it.attachment.container]), it.attachment.network != network));
    Ok(results)
}
