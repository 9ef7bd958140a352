//! Which host this is, and which boot of it.
//!
//! Host names and machine IDs repeat in cloned images, so a host is a random ID in `dataDir`. That can be
//! cloned too, so the hardware that it was made on stands beside it.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use cidrd::Labels;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    error::Error,
    files::{self, Survive, digest},
};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const FIRMWARE_IDS: [&str; 2] = ["/sys/class/dmi/id/product_uuid", "/sys/firmware/devicetree/base/serial-number"];

pub struct Host {
    pub id: String,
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
        data_dir.join("host").is_file()
    }

    pub async fn identify(data_dir: &Path, deadline: Instant) -> Result<Self, Error> {
        let boot = fs::read_to_string(BOOT_ID).map_err(Error::io(BOOT_ID))?.trim().to_owned();
        let firmware = FIRMWARE_IDS.iter().find_map(read).map(|id| digest(&id.to_lowercase()));
        let path = data_dir.join("host");
        // Cards are compared once a boot. While it runs, they may be moved into pods.
        let is_settled = |known: &Identity| known.boot == boot && (firmware.is_none() || known.firmware == firmware);
        let id = match files::read(&path)?.filter(is_settled) {
            Some(known) => known.id,
            None => {
                let _lock = files::lock(&files::folder(data_dir.into())?.join("lock"), deadline).await?;
                match files::read(&path)? {
                    Some(known) if is_settled(&known) => known.id,
                    known => {
                        let current = Identity {
                            id: uuid::Uuid::new_v4().to_string(),
                            boot: boot.clone(),
                            firmware,
                            cards: cards(),
                        };
                        current.replace(known, data_dir, &path)?
                    }
                }
            }
        };
        Ok(Self { folder: data_dir.join("state").join(&id), id, boot })
    }

    /// A folder under `parent` for state that a reboot makes void. The first call of a boot clears the others away.
    pub fn folder_for_this_boot(&self, parent: &Path) -> Result<PathBuf, Error> {
        let path = parent.join("boots").join(&self.boot);
        if !path.exists() {
            // What cannot be removed is never read again.
            files::remove_siblings(&files::folder(path.clone())?).ok();
        }
        Ok(path)
    }

    /// The owner, on the server, of the attachment with this path.
    pub fn attachment_owner(&self, path: &str) -> String {
        format!("cni/{}/{path}", self.id)
    }

    pub fn labels(&self, network: &str) -> Labels {
        let name = read("/proc/sys/kernel/hostname").unwrap_or_default();
        Labels::from_iter([
            ("cidrd.io/host", self.id.as_str()),
            ("cidrd.io/hostname", &name),
            ("cidrd.io/network", network),
        ])
    }
}

impl Identity {
    /// Keeps the known ID if this is the same hardware. Otherwise it drops the state that was found, and
    /// frees nothing: that belongs to the host that was cloned.
    fn replace(mut self, known: Option<Self>, data_dir: &Path, path: &Path) -> Result<String, Error> {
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
        files::remove_siblings(&files::folder(data_dir.join("state").join(&self.id))?)?;
        files::write(path, &self, Survive::PowerCut)?;
        Ok(self.id)
    }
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
