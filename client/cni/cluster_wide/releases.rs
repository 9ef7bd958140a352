//! Sends releases to the server: at once, from the queue, and for earlier boots.

use std::{collections::BTreeMap, path::Path};

use cidrd::{Client, Filter, ReleaseOutcome, ReleaseRequest};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use tokio::time::Instant;

use super::{
    records::{Record, Records},
    stable::Stable,
};
use crate::{
    attachment::Attachment,
    config::Config,
    decide,
    error::{Code, Error},
    files::{self, Survive},
    host::Host,
};

const CONCURRENT_CALLS: usize = 64;

pub struct Releases<'a> {
    pub config: &'a Config,
    pub host: &'a Host,
    pub records: &'a Records,
    pub server: &'a Client,
}

impl Releases<'_> {
    /// Sends a release, and drops the record that it ends. Returns false if it must be sent again later.
    /// The caller holds the attachment's lock.
    pub async fn send(&self, release: &Record) -> Result<bool, Error> {
        let space = release.ledger.as_ref().map_or(&self.config.ipam.space, |ledger| &ledger.space);
        let is_superseded =
            self.records.live(&release.attachment).is_ok_and(|live| live.is_some_and(|live| live.uid != release.uid));
        let is_released = match &release.attachment.stable_owner {
            Some(_) if is_superseded => false,
            Some(owner) => self.stable(space)?.leave(owner, &release.attachment).await?,
            None => self.release(release, space, is_superseded).await?,
        };
        if !is_superseded {
            self.records.remove_live(&release.attachment)?;
        }
        Ok(is_superseded || is_released || !release.may_be_granted_late())
    }

    fn stable<'a>(&'a self, space: &'a str) -> Result<Stable<'a>, Error> {
        Stable::new(self.config, self.host, self.server.clone(), space)
    }

    async fn release(&self, release: &Record, space: &str, is_superseded: bool) -> Result<bool, Error> {
        let owner = self.host.attachment_owner(&release.attachment.path());
        let mut outcome = ReleaseOutcome::NotHeld;
        if let Some(uid) = &release.uid {
            outcome = self.server.release(ReleaseRequest::new(&owner).space(space).uid(uid)).await?;
        }
        let leftover = match release.uid {
            None if !is_superseded => self.server.get_allocation(space, &owner).await?,
            _ => decide::leftover(&outcome, is_superseded).cloned(),
        };
        if let Some(held) = leftover {
            outcome = self.server.release(ReleaseRequest::of(&held)).await?;
        }
        Ok(outcome.is_released())
    }

    /// Sends the queue of this call's network, or the part of another network's that is for the same server.
    /// Returns whether the server answered every call.
    async fn send_queued(&self) -> bool {
        let is_own = self.records.folder == Records::folder_of(self.config, self.host);
        let is_for_this_server =
            |it: &Record| is_own || it.ledger.as_ref().is_some_and(|ledger| ledger.server == self.config.server);
        // Releases that share a lock go one after another. Side by side, one would always find the lock taken.
        let mut by_lock: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for release in self.records.all_queued().into_iter().filter(is_for_this_server) {
            by_lock.entry(self.records.lock_path(&release.attachment)).or_default().push(release.attachment);
        }
        let sends = by_lock.iter().map(|(lock, attachments)| self.send_under_lock(lock, attachments));
        let outcomes: Vec<_> = stream::iter(sends).buffer_unordered(CONCURRENT_CALLS).collect().await;
        outcomes.iter().all(Result::is_ok)
    }

    async fn send_under_lock(&self, lock: &Path, attachments: &[Attachment]) -> Result<(), Error> {
        let Some(_lock) = files::try_lock(lock)? else { return Ok(()) };
        for attachment in attachments {
            let Some(release) = self.records.queued(attachment)? else { continue };
            match self.send(&release).await {
                Ok(true) => self.records.dequeue(attachment)?,
                Err(error) if error.code == Code::TryAgainLater => return Err(error),
                // One that is refused must not hold up the others.
                Ok(false) | Err(_) => {}
            }
        }
        Ok(())
    }

    /// No runtime sends DEL after a crash. A concurrent ADD is safe: it has this boot's label, or changes the revision.
    pub async fn free_earlier_boots(&self) -> Result<(), Error> {
        let done = self.records.this_boot.join("earlier-boots-freed");
        if done.exists() {
            return Ok(());
        }
        let _lock = files::lock(&self.records.locks.join("boot"), self.config.deadline).await?;
        if !done.exists() {
            let filter = Filter::space(&self.config.ipam.space).owner_prefix(self.host.attachment_owner(""));
            let ours = self.server.list_allocations(&filter).await?.items;
            let dead = ours.iter().filter(|it| decide::is_of_earlier_boot(it, &self.host.boot));
            stream::iter(dead)
                .map(|it| self.server.release(ReleaseRequest::of(it)))
                .buffer_unordered(CONCURRENT_CALLS)
                .try_collect::<Vec<_>>()
                .await?;
            if self.config.node.is_some() {
                let stable = self.stable(&self.config.ipam.space)?;
                for (held, user) in stable.in_use(&self.config.network).await? {
                    if user.boot != self.host.boot && !stable.remove_user(&held).await? {
                        return Err(Error::new(Code::TryAgainLater, format!("{:?} has changed meanwhile", held.owner)));
                    }
                }
            }
            files::write(&done, &true, Survive::Kill)?;
        }
        Ok(())
    }
}

/// Sends what any network of the host has queued for this server, within half of the time left. What fails stays
/// queued. Returns whether the server answered every call.
pub async fn send_queued_releases(config: &Config, host: &Host) -> Result<bool, Error> {
    let (server, networks) = (&config.client()?.without_retries(), Records::open_all(host)?);
    let sends = networks.iter().map(async |records| Releases { config, host, records, server }.send_queued().await);
    let outcomes = tokio::time::timeout(config.time_left() / 2, join_all(sends)).await;
    Ok(outcomes.is_ok_and(|answered| !answered.contains(&false)))
}

/// A DEL that has neither a server nor a space to go by.
pub async fn queue_release_in_any_space(host: &Host, attachment: &Attachment, deadline: Instant) -> Result<(), Error> {
    for records in Records::open_all(host)? {
        let _lock = records.lock(attachment, deadline).await?;
        if let Ok(Some(record)) = records.live(attachment) {
            records.enqueue(&record)?;
        }
    }
    Ok(())
}
