//! The attachments that `cidrd-cni adopt` took over from another plugin.
//!
//! CRI-O and Multus send their DEL to that plugin, so the only sign of their end is that the cached result is gone.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{
    attachment::Attachment,
    config::Config,
    error::Error,
    files::{self, Survive},
    host::Host,
    ipam::Ipam,
    result_cache::CachedResult,
};

#[derive(Serialize, Deserialize)]
struct Adopted {
    attachment: Attachment,
    result: PathBuf,
}

fn folder(config: &Config, host: &Host) -> PathBuf {
    host.folder.join("adopted").join(files::digest(&format!("{} {}", host.boot, config.network)))
}

pub fn remember(config: &Config, host: &Host, cached: &CachedResult) -> Result<(), Error> {
    let adopted = Adopted { attachment: cached.attachment.clone(), result: cached.path.clone() };
    files::write(&files::folder(folder(config, host))?.join(cached.attachment.file_name()), &adopted, Survive::Kill)
}

/// Frees those that have ended.
pub async fn free_ended(config: &Config, host: &Host, ipam: &impl Ipam) -> Result<(), Error> {
    let folder = folder(config, host);
    if !folder.exists() {
        return Ok(());
    }
    // Every ADD passes this lock, so none can reuse a container ID while its old attachment is being freed.
    let _lock = files::lock(&folder.with_extension("lock"), config.deadline).await?;
    for path in files::list(&folder)? {
        if let Some(ended) = files::read::<Adopted>(&path)?.filter(|it| files::is_gone(&it.result)) {
            ipam.del(&ended.attachment).await?;
            files::remove(&path)?;
        }
    }
    Ok(())
}
