//! Which host this is, and which boot of it.
//!
//! Host names and machine IDs repeat in cloned images, so a host is a random ID in `dataDir`. That can be
//! cloned too, so a fingerprint of the hardware is stored with it. A copy in `/run` keeps the ID until the next boot,
//! even if `dataDir` is wiped.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use cidrd::{
    Labels,
    kubernetes::{CLUSTER_ID_LABEL, HOSTNAME_LABEL},
};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    config::Config,
    error::{Error, warn},
    files::{self, Survive, digest},
};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const IDENTITY_FILE: &str = "host";
const RUN_FOLDER: &str = "/run/cidrd-cni";
const FIRMWARE_IDS: [&str; 2] = ["/sys/class/dmi/id/product_uuid", "/sys/firmware/devicetree/base/serial-number"];

#[derive(Clone)]
pub struct Host {
    pub id: String,
    /// In its owners: the ID, and before it the cluster and the Node if the daemon speaks for it.
    pub name: String,
    cluster_id: Option<String>,
    pub boot: String,
    /// All state is in here, so a new ID starts with none.
    pub folder: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Identity {
    id: String,
    /// The boot in which the fingerprint was taken.
    boot: String,
    firmware: Option<String>,
    cards: BTreeSet<String>,
}

impl Host {
    /// Whether any call has ever used this `dataDir`.
    pub fn has_state(data_dir: &Path) -> bool {
        data_dir.join(IDENTITY_FILE).is_file()
    }

    pub async fn of(config: &Config) -> Result<Self, Error> {
        Ok(Self::identify(&config.ipam.data_dir, config.deadline).await?.serving(config))
    }

    pub fn serving(self, config: &Config) -> Self {
        let Some(node) = &config.node else { return self };
        let name = format!("{}/{}/{}", node.cluster, node.name, self.id);
        Self { name, cluster_id: Some(node.cluster_id.clone()), ..self }
    }

    /// What the plugin last found, and whether that was in this boot. The daemon must not look for itself: a container
    /// can see other hardware and another boot ID than its host, and would then free every running pod's address.
    pub fn as_recorded(data_dir: &Path) -> Result<Option<(Self, bool)>, Error> {
        let saved = files::read::<Identity>(&data_dir.join(IDENTITY_FILE))?;
        let (identity, is_this_boot) = match (saved, files::read(&run_copy_of(data_dir)).ok().flatten()) {
            (Some(saved), _) if read(BOOT_ID).as_ref() == Some(&saved.boot) => (saved, true),
            (_, Some(copy)) => (copy, true),
            (Some(saved), None) => (saved, false),
            (None, None) => return Ok(None),
        };
        Ok(Some((Self::new(data_dir, identity.id, identity.boot), is_this_boot)))
    }

    fn new(data_dir: &Path, id: String, boot: String) -> Self {
        Self { folder: data_dir.join("state").join(&id), name: id.clone(), cluster_id: None, id, boot }
    }

    pub async fn identify(data_dir: &Path, deadline: Instant) -> Result<Self, Error> {
        let boot = fs::read_to_string(BOOT_ID).map_err(Error::io(BOOT_ID))?.trim().to_owned();
        let firmware = FIRMWARE_IDS.iter().find_map(read).map(|id| digest(&id.to_lowercase()));
        let (path, run_copy) = (data_dir.join(IDENTITY_FILE), run_copy_of(data_dir));
        // Cards are compared once a boot. While it runs, they may be moved into pods.
        let is_current = |it: &Identity| it.boot == boot && (firmware.is_none() || it.firmware == firmware);
        let read_current = |path| files::read(path).ok().flatten().filter(is_current);
        let id = match read_current(&path) {
            Some(known) if run_copy.exists() => known.id,
            _ => {
                let _lock = files::lock(&files::folder(data_dir.into())?.join("lock"), deadline).await?;
                let identity = match (read_current(&path), read_current(&run_copy)) {
                    (Some(known), _) => known,
                    (None, Some(copy)) => copy.save(data_dir)?,
                    (None, None) => {
                        let (id, boot) = (uuid::Uuid::new_v4().to_string(), boot.clone());
                        let new = Identity { id, boot, firmware: firmware.clone(), cards: cards() };
                        new.inherit(files::read(&path)?).save(data_dir)?
                    }
                };
                // Pods must start on a host whose /run we cannot write, as under a rootless runtime.
                let copied =
                    files::folder(RUN_FOLDER.into()).and_then(|_| files::write(&run_copy, &identity, Survive::Kill));
                if let Err(error) = copied {
                    warn(format_args!("{error}; the host's ID has no copy, and is lost if dataDir is wiped"));
                }
                identity.id
            }
        };
        Ok(Self::new(data_dir, id, boot))
    }

    /// Where under `parent` the state is that a reboot makes void.
    pub fn path_for_this_boot(&self, parent: &Path) -> PathBuf {
        parent.join("boots").join(&self.boot)
    }

    /// Makes that folder. The first call of a boot removes those of earlier boots.
    pub fn folder_for_this_boot(&self, parent: &Path) -> Result<PathBuf, Error> {
        let path = self.path_for_this_boot(parent);
        if !path.exists() {
            // What cannot be removed is never read again.
            files::remove_siblings(&files::folder(path.clone())?).ok();
        }
        Ok(path)
    }

    /// The owner, on the server, of the attachment with this path.
    pub fn attachment_owner(&self, path: &str) -> String {
        format!("cni/{}/{path}", self.name)
    }

    pub fn labels(&self, network: &str) -> Labels {
        let name = read("/proc/sys/kernel/hostname").unwrap_or_default();
        let always = [("cidrd.io/host", self.id.as_str()), (HOSTNAME_LABEL, &name), ("cidrd.io/network", network)];
        always.into_iter().chain(self.cluster_id.as_deref().map(|id| (CLUSTER_ID_LABEL, id))).collect()
    }
}

impl Identity {
    /// Keeps the ID of an earlier boot if this is the same hardware.
    fn inherit(mut self, known: Option<Self>) -> Self {
        // Some vendors give many machines one firmware ID. A card can come or go, so one in common is enough.
        let is_same = |known: &Self| {
            (self.firmware.is_none() || known.firmware == self.firmware)
                && (self.cards.is_empty()
                    || !known.cards.is_disjoint(&self.cards)
                    || (known.cards.is_empty() && known.firmware.is_some()))
        };
        if let Some(known) = known.filter(is_same) {
            self.id = known.id;
            self.firmware = self.firmware.or(known.firmware);
            self.cards.extend(known.cards);
        }
        self
    }

    /// Drops the state of any other ID, and frees none of it: that belongs to the host that was cloned.
    fn save(self, data_dir: &Path) -> Result<Self, Error> {
        files::remove_siblings(&files::folder(data_dir.join("state").join(&self.id))?)?;
        files::write(&data_dir.join(IDENTITY_FILE), &self, Survive::PowerCut)?;
        Ok(self)
    }
}

/// Nodes that are only namespaces of one machine can share `/run`, but not their network namespace.
fn run_copy_of(data_dir: &Path) -> PathBuf {
    let network_namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let data_dir: PathBuf = data_dir.components().collect();
    Path::new(RUN_FOLDER).join(digest(&format!("{} {}", network_namespace.display(), data_dir.display())))
}

/// The built-in addresses of the network cards.
fn cards() -> BTreeSet<String> {
    let interfaces = files::list(Path::new("/sys/class/net")).unwrap_or_default().into_iter();
    let cards = interfaces
        .filter(|path| path.join("device").exists() && read(path.join("addr_assign_type")).as_deref() == Some("0"));
    cards.filter_map(|path| read(path.join("address"))).map(|address| digest(&address)).collect()
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    cidrd::wire::given(&fs::read_to_string(path).ok()?)
}
