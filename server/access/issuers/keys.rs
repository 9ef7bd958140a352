//! Keeps an issuer's keys current, and keeps the last ones while the issuer is away.

use std::{
    convert::Infallible,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use sha2::{Digest, Sha256};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use super::{
    key_set::KeySet,
    source::{Source, read_file},
};

/// How long a key that its issuer has withdrawn is still trusted.
const FETCH_EVERY: Duration = Duration::from_secs(300);
const RETRY_EVERY: Duration = Duration::from_secs(10);
/// Anyone can send a token with an unknown key, and so ask for a fetch.
const LEAST_PAUSE: Duration = Duration::from_secs(1);

pub struct Keys {
    pub source: Source,
    pub current: watch::Sender<Arc<KeySet>>,
    /// Where the last keys outlive a restart.
    copy: Option<PathBuf>,
    fetches: watch::Sender<Fetches>,
    wanted: Notify,
}

/// The number of the last fetch that began, and of the last that ended.
#[derive(Default)]
struct Fetches {
    begun: u64,
    ended: u64,
}

impl Keys {
    /// Starts from the file, or from the copy that an earlier run left in `folder`.
    pub fn new(name: &str, source: Source, folder: Option<&Path>) -> Self {
        // With the source in its name, an issuer that is pointed elsewhere starts afresh.
        let digest = Sha256::digest(format!("{name} {source}"));
        let file = digest[..16].iter().map(|byte| format!("{byte:02x}")).collect::<String>() + ".json";
        let (copy, first) = match &source {
            Source::File(path) => (None, Some(path.clone())),
            _ => (folder.map(|folder| folder.join(&file)), folder.map(|folder| folder.join(&file))),
        };
        let first = first.and_then(|path| read_file(&path).ok()).unwrap_or_default();
        let (current, fetches) = (watch::Sender::new(first.into()), watch::Sender::default());
        Self { source, current, copy, fetches, wanted: Notify::new() }
    }

    /// Resolves once the source was asked again, whatever it answered.
    pub async fn refresh(&self) {
        let mut fetches = self.fetches.subscribe();
        let earlier = fetches.borrow().begun;
        self.wanted.notify_one();
        fetches.wait_for(|fetches| fetches.ended > earlier).await.ok();
    }

    pub async fn keep_current(&self, issuer: &str) -> Infallible {
        let mut last_failure = None;
        loop {
            self.fetches.send_modify(|fetches| fetches.begun += 1);
            let failure = self.fetch(issuer).await.err().map(|error| format!("{error:#}"));
            self.fetches.send_modify(|fetches| fetches.ended = fetches.begun);
            if let Some(cause) = failure.as_ref().filter(|_| failure != last_failure) {
                let (source, kept) = (&self.source, self.current.borrow().count());
                tracing::warn!(issuer, kept, "got none of an issuer's keys from {source}: {cause}");
            }
            let pause = match (&self.source, &failure) {
                (Source::File(_), _) => LEAST_PAUSE,
                (_, Some(_)) => RETRY_EVERY,
                (_, None) => FETCH_EVERY,
            };
            last_failure = failure;
            sleep(LEAST_PAUSE).await;
            tokio::time::timeout(pause - LEAST_PAUSE, self.wanted.notified()).await.ok();
        }
    }

    async fn fetch(&self, issuer: &str) -> anyhow::Result<()> {
        let keys = Arc::new(self.source.fetch().await?);
        let is_new = keys.text != self.current.borrow().text;
        if is_new {
            self.current.send_replace(keys.clone());
        }
        let (count, has_keys) = (keys.count(), keys.check_has_keys());
        if let Some(path) = self.copy.clone()
            && let Err(error) = tokio::task::spawn_blocking(move || save(&path, &keys.text)).await?
        {
            tracing::warn!(issuer, "cannot keep an issuer's keys for the next start; see --issuer-keys-dir: {error}");
        }
        if is_new {
            tracing::info!(issuer, count, "read an issuer's keys");
        }
        has_keys
    }
}

/// Synced, since a power cut is just when the issuer may come back later than cidrd.
fn save(path: &Path, text: &str) -> io::Result<()> {
    let Some(folder) = path.parent().filter(|_| !fs::read(path).is_ok_and(|saved| saved == text.as_bytes())) else {
        return Ok(());
    };
    fs::create_dir_all(folder)?;
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(folder)?.sync_all()
}
