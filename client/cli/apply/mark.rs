//! The label that says which file made a pool or a reservation.

use std::{fs, path::Path, time::UNIX_EPOCH};

use cidrd::{Allocation, DEFAULT_SPACE, Labels, Pool, wire::excerpt};
use sha2::{Digest, Sha256};

pub const LABEL: &str = cidrd::kubernetes::PLAN_LABEL;

/// The label's values that mean this file.
pub struct Marks {
    /// From its `name`, such as `company`.
    by_name: Option<String>,
    /// From where it lies, such as `pools.yaml#5f3a09c1`. A file that gains a name still knows what it made before.
    by_place: Option<String>,
}

impl Marks {
    pub fn of_file(path: &Path, name: Option<&str>, space: &str) -> Self {
        let real = fs::canonicalize(path).ok().filter(|_| path != Path::new("-"));
        // One file may be applied to several spaces, and a folder's file by itself. Neither may prune the rest.
        let folder = if real.as_deref().is_some_and(Path::is_dir) { "/" } else { "" };
        let suffix = if space == DEFAULT_SPACE { folder.to_owned() } else { format!("{folder}@{space}") };
        Self {
            by_name: name.map(|name| format!("{name}{suffix}")),
            by_place: real.and_then(|real| Some(place(&real)? + &suffix)),
        }
    }

    /// For what this run makes. A pipe without a `name` has none.
    pub fn own(&self) -> Option<&str> {
        self.by_name.as_deref().or(self.by_place.as_deref())
    }

    pub fn contains(&self, mark: Option<&str>) -> bool {
        mark.is_some() && (mark == self.by_name.as_deref() || mark == self.by_place.as_deref())
    }
}

/// The path alone would not do: containers mount different teams' folders at one path. So the ID also covers when the
/// folder was made.
fn place(real: &Path) -> Option<String> {
    let folder = if real.is_dir() { real } else { real.parent()? };
    let made = folder.metadata().ok()?.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let hash = Sha256::new().chain_update(real.as_os_str().as_encoded_bytes());
    let hash = hash.chain_update(made.unwrap_or_default().as_nanos().to_be_bytes()).finalize();
    let name = real.file_name()?.as_encoded_bytes().escape_ascii().to_string();
    Some(format!("{}#{:08x}", excerpt(&name), u32::from_be_bytes(*hash.first_chunk()?)))
}

/// A pool that an agent manages is no file's, whoever made it.
pub fn of_pool(pool: &Pool) -> Option<&str> {
    pool.spec.labels.get(LABEL).filter(|_| pool.spec.management.is_none())
}

/// With a uid it is no longer a reservation: a Node or a pod has taken it up.
pub fn of_allocation(held: &Allocation) -> Option<&str> {
    held.labels.get(LABEL).filter(|_| held.uid.is_none())
}

/// The labels that people gave.
pub fn without(labels: &Labels) -> Labels {
    labels.iter().filter(|&(key, _)| key != LABEL).collect()
}
