//! What the host keeps on disk about one network's attachments.
//!
//! An attachment has a record from before its ADD is sent until its DEL. The DEL then either reaches the server, or
//! moves the record to the queue of releases. Both change only under the attachment's lock.

use std::{
    fs::File,
    net::IpAddr,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use cidrd::Endpoint;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    attachment::Attachment,
    config::Config,
    error::Error,
    files::{self, Survive, digest},
    host::Host,
};

/// An ADD that got no answer may still be on its way. Its release is repeated for this long.
const LATE_GRANT: Duration = Duration::from_secs(120);
const QUEUE: &str = "pending";

/// An attachment from one ADD to its DEL. Container IDs can repeat, so each such incarnation has its own uid.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub attachment: Attachment,
    /// `None` in the release of an attachment that had no record.
    pub uid: Option<String>,
    /// When its first ADD began.
    began: Option<SystemTime>,
    /// `None` in the records of version 0.1.0, as is `ledger`.
    pub answer: Option<Answer>,
    pub ledger: Option<GrantLocation>,
}

/// What the server said to the ADD.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    /// None came, so the server may or may not have made a grant.
    Unknown,
    /// The server said no, or the call certainly never reached it.
    Refused,
    Granted(Vec<IpAddr>),
}

/// Where the grant is kept. It lets a call on another network send the release.
#[derive(Clone, Serialize, Deserialize)]
pub struct GrantLocation {
    pub server: Endpoint,
    pub space: String,
}

impl Record {
    /// For an ADD that is about to be sent.
    pub fn new(config: &Config, attachment: &Attachment) -> Self {
        let (uid, began) = (Some(uuid::Uuid::new_v4().to_string()), Some(SystemTime::now()));
        Self { uid, began, answer: Some(Answer::Unknown), ..Self::placeholder(config, attachment) }
    }

    /// For the DEL of an attachment that has no record.
    pub fn placeholder(config: &Config, attachment: &Attachment) -> Self {
        let ledger = Some(GrantLocation { server: config.server.clone(), space: config.ipam.space.clone() });
        Self { attachment: attachment.clone(), uid: None, began: None, answer: None, ledger }
    }

    pub fn was_refused(&self) -> bool {
        self.answer == Some(Answer::Refused)
    }

    pub fn may_be_granted_late(&self) -> bool {
        matches!(self.answer, None | Some(Answer::Unknown))
            && self.began.is_some_and(|began| began.elapsed().is_ok_and(|age| age < LATE_GRANT))
    }
}

pub struct Records {
    pub folder: PathBuf,
    pub this_boot: PathBuf,
    live: PathBuf,
    queue: PathBuf,
    pub locks: PathBuf,
}

impl Records {
    pub fn open(config: &Config, host: &Host) -> Result<Self, Error> {
        Self::open_folder(host, Self::folder_of(config, host))
    }

    /// Not by server, whose address may change while releases are queued.
    pub fn folder_of(config: &Config, host: &Host) -> PathBuf {
        host.folder.join(digest(&format!("cluster-wide {} {}", config.ipam.space, config.network)))
    }

    /// Those of every space and network that the host has served.
    pub fn open_all(host: &Host) -> Result<Vec<Self>, Error> {
        let folders = files::list(&host.folder)?.into_iter().filter(|folder| folder.join(QUEUE).is_dir());
        folders.map(|folder| Self::open_folder(host, folder)).collect()
    }

    fn open_folder(host: &Host, folder: PathBuf) -> Result<Self, Error> {
        let this_boot = host.folder_for_this_boot(&folder)?;
        let [live, queue, locks] =
            [this_boot.join("attachments"), folder.join(QUEUE), folder.join("locks")].map(files::folder);
        Ok(Self { folder, this_boot, live: live?, queue: queue?, locks: locks? })
    }

    /// Attachments share 4,096 lock files, so that none ever has to be removed.
    pub fn lock_path(&self, attachment: &Attachment) -> PathBuf {
        self.locks.join(&attachment.file_name()[..3])
    }

    pub async fn lock(&self, attachment: &Attachment, deadline: Instant) -> Result<File, Error> {
        files::lock(&self.lock_path(attachment), deadline).await
    }

    pub fn live(&self, attachment: &Attachment) -> Result<Option<Record>, Error> {
        files::read(&self.live.join(attachment.file_name()))
    }

    pub fn queued(&self, attachment: &Attachment) -> Result<Option<Record>, Error> {
        files::read(&self.queue.join(attachment.file_name()))
    }

    pub fn all_live(&self) -> Vec<Record> {
        files::read_all(&self.live).unwrap_or_default()
    }

    pub fn all_queued(&self) -> Vec<Record> {
        files::read_all(&self.queue).unwrap_or_default()
    }

    pub fn save(&self, record: &Record) -> Result<(), Error> {
        files::write(&self.live.join(record.attachment.file_name()), record, Survive::Kill)
    }

    /// Changes a record that is saved already.
    pub fn update(&self, record: &Record) -> Result<(), Error> {
        files::overwrite(&self.live.join(record.attachment.file_name()), record)
    }

    pub fn remove_live(&self, attachment: &Attachment) -> Result<(), Error> {
        files::remove(&self.live.join(attachment.file_name()))
    }

    /// Ends an attachment, and keeps its release for later. A refused one has nothing to release.
    pub fn enqueue(&self, record: &Record) -> Result<(), Error> {
        if !record.was_refused() {
            files::write(&self.queue.join(record.attachment.file_name()), record, Survive::PowerCut)?;
        }
        self.remove_live(&record.attachment)
    }

    pub fn dequeue(&self, attachment: &Attachment) -> Result<(), Error> {
        files::remove(&self.queue.join(attachment.file_name()))
    }
}
