//! The default mode: each attachment is one allocation on the server.
//!
//! On disk, an attachment has a record from before its ADD is sent until its DEL, which then either
//! reaches the server or becomes a pending release. Both change only under the attachment's lock.

use std::{
    cell::Cell,
    collections::BTreeMap,
    fs::File,
    net::IpAddr,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use cidrd::{
    AdoptRequest, AllocateRequest, Allocation, BlockRequest, Client, Family, Filter, Labels, Reason, ReleaseOutcome,
    ReleaseRequest,
};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::{
    Ipam,
    attachment::Attachment,
    config::Config,
    error::{Code, Error},
    files::{self, Survive, digest},
    host::Host,
    result::Address,
};

const BOOT_LABEL: &str = "cidrd.io/boot";
/// An ADD that got no answer may still be on its way. Its release is repeated for this long.
const LATE_GRANT: Duration = Duration::from_secs(120);
const AT_ONCE: usize = 64;

pub struct ClusterWide<'a> {
    config: &'a Config,
    host: &'a Host,
    client: Client,
    this_boot: PathBuf,
    records: PathBuf,
    pending: PathBuf,
    locks: PathBuf,
    has_tidied: Cell<bool>,
}

/// One life of an attachment. Container IDs can repeat, so each has its own uid.
#[derive(Clone, Serialize, Deserialize)]
struct Record {
    attachment: Attachment,
    /// `None` in a release that was recorded without any state.
    uid: Option<String>,
    /// When its first ADD began.
    began: Option<SystemTime>,
}

impl<'a> ClusterWide<'a> {
    pub fn new(config: &'a Config, host: &'a Host) -> Result<Self, Error> {
        // Not by server, whose address may change while releases are pending.
        let folder = host.folder.join(digest(&format!("cluster-wide {} {}", config.ipam.space, config.network)));
        let this_boot = host.folder_for_this_boot(&folder)?;
        let [records, pending, locks] =
            [this_boot.join("attachments"), folder.join("pending"), folder.join("locks")].map(files::folder);
        Ok(Self {
            config,
            host,
            client: config.client()?,
            this_boot,
            records: records?,
            pending: pending?,
            locks: locks?,
            has_tidied: false.into(),
        })
    }

    fn server(&self) -> Client {
        self.client.clone().with_deadline(self.config.time_left())
    }

    fn space(&self) -> &str {
        &self.config.ipam.space
    }

    fn owner(&self, path: &str) -> String {
        format!("cni/{}/{path}", self.host.id)
    }

    fn labels(&self, attachment: &Attachment) -> Labels {
        let mut labels = self.host.labels(&attachment.network);
        labels.insert(BOOT_LABEL, &self.host.boot);
        attachment.pod.iter().for_each(|pod| labels.insert("cidrd.io/pod", pod));
        labels
    }

    /// Attachments share 4,096 lock files, so that none ever has to be removed.
    fn lock_path(&self, attachment: &Attachment) -> PathBuf {
        self.locks.join(&attachment.file_name()[..3])
    }

    /// Locks the attachment, settles its pending release, and returns its record and whether that was there already.
    async fn begin(&self, attachment: &Attachment) -> Result<(File, Record, bool), Error> {
        let lock = files::lock(&self.lock_path(attachment), self.config.deadline).await?;
        let (record_path, pending_path) =
            (self.records.join(attachment.file_name()), self.pending.join(attachment.file_name()));
        if let Some(pending) = files::read(&pending_path)? {
            self.deliver(&self.server(), &pending).await?;
            files::remove(&pending_path)?;
        }
        if let Some(record) = files::read::<Record>(&record_path)? {
            return Ok((lock, record, true));
        }
        let uid = Some(uuid::Uuid::new_v4().to_string());
        let record = Record { attachment: attachment.clone(), uid, began: Some(SystemTime::now()) };
        files::write(&record_path, &record, Survive::Kill)?;
        Ok((lock, record, false))
    }

    async fn allocate(&self, attachment: &Attachment, uid: Option<String>) -> Result<Allocation, cidrd::Error> {
        let pool = &self.config.ipam.pool;
        let mut request = AllocateRequest::new(self.owner(&attachment.path())).space(self.space()).pool(pool);
        (request.uid, request.labels) = (uid, self.labels(attachment));
        if !attachment.fixed.is_empty() {
            let pool = self.server().get_pool(self.space(), pool).await?;
            let has = |family| pool.iter().any(|pool| pool.spec.families().any(|has| has == family));
            let block = |&family| {
                attachment
                    .fixed_in(family)
                    .map(|it| BlockRequest::exact(it.into()))
                    .or(has(family).then(|| BlockRequest::of(family)))
            };
            request.blocks = Family::ALL.iter().filter_map(block).collect();
        }
        match self.server().allocate(request.clone()).await {
            Err(error) if error.reason() == Reason::UidConflict => {}
            outcome => return outcome,
        }
        // Left by an earlier life of this attachment, such as one before a reboot. If it fits, it is kept.
        let Some(held) = self.server().get_allocation(self.space(), &request.owner).await? else {
            return self.server().allocate(request).await;
        };
        match self.server().allocate(request.clone().revision(held.revision.clone())).await {
            Err(error) if matches!(error.reason(), Reason::OwnerConflict | Reason::RevisionMismatch) => {
                self.server().release(ReleaseRequest::of(&held)).await?;
                self.server().allocate(request).await
            }
            outcome => outcome,
        }
    }

    /// Sends a release, and drops the record that it ends. Returns whether that settles it for good.
    async fn deliver(&self, server: &Client, release: &Record) -> Result<bool, Error> {
        let (owner, record_path) =
            (self.owner(&release.attachment.path()), self.records.join(release.attachment.file_name()));
        let is_superseded =
            files::read::<Record>(&record_path).is_ok_and(|live| live.is_some_and(|live| live.uid != release.uid));
        let mut outcome = ReleaseOutcome::NotHeld;
        if let Some(uid) = &release.uid {
            outcome = server.release(ReleaseRequest::new(&owner).space(self.space()).uid(uid)).await?;
        }
        // With no later life, whatever else the name holds is dead too: an earlier life, or an operator's record.
        let leftover = match (&outcome, &release.uid) {
            _ if is_superseded => None,
            (ReleaseOutcome::Stale(held), _) => Some(held.clone()),
            (_, None) => server.get_allocation(self.space(), &owner).await?,
            _ => None,
        };
        if let Some(held) = leftover {
            outcome = server.release(ReleaseRequest::of(&held)).await?;
        }
        let is_recent = release.began.is_some_and(|began| began.elapsed().is_ok_and(|age| age < LATE_GRANT));
        let may_come_late = is_recent && !is_superseded && !outcome.is_released();
        if !is_superseded {
            files::remove(&record_path)?;
        }
        Ok(!may_come_late)
    }

    /// Work for other attachments. It gets half of the time left, and what fails is left for a later call.
    async fn tidy(&self) {
        if self.has_tidied.replace(true) {
            return;
        }
        let server = self.server().without_retries();
        let work = async {
            self.free_earlier_boots(&server).await.ok();
            let pending = files::list(&self.pending).unwrap_or_default();
            stream::iter(&pending)
                .for_each_concurrent(AT_ONCE, async |path| drop(self.deliver_pending(&server, path).await))
                .await;
        };
        tokio::time::timeout(self.config.time_left() / 2, work).await.ok();
    }

    async fn deliver_pending(&self, server: &Client, path: &Path) -> Result<(), Error> {
        let Some(seen) = files::read::<Record>(path)? else { return Ok(()) };
        let Some(_lock) = files::try_lock(&self.lock_path(&seen.attachment))? else { return Ok(()) };
        match files::read(path)? {
            Some(release) if self.deliver(server, &release).await? => files::remove(path),
            _ => Ok(()),
        }
    }

    /// No runtime sends DEL after a crash. An ADD beside this has this boot's label, or makes the revision stale.
    async fn free_earlier_boots(&self, server: &Client) -> Result<(), Error> {
        let done = self.this_boot.join("earlier-boots-freed");
        if done.exists() {
            return Ok(());
        }
        let _lock = files::lock(&self.locks.join("boot"), self.config.deadline).await?;
        if !done.exists() {
            let ours = server.list_allocations(&Filter::space(self.space()).owner_prefix(self.owner(""))).await?.items;
            let dead = ours.iter().filter(|it| it.labels.get(BOOT_LABEL).is_some_and(|boot| boot != self.host.boot));
            stream::iter(dead)
                .map(|it| server.release(ReleaseRequest::of(it)))
                .buffer_unordered(AT_ONCE)
                .try_collect::<Vec<_>>()
                .await?;
            files::write(&done, &true, Survive::Kill)?;
        }
        Ok(())
    }

    fn not_an_address_pool(&self) -> Error {
        let pool = &self.config.ipam.pool;
        Error::config(
            "ipam.pool",
            format!(
                "{pool:?} is not an address pool that has the attachment's addresses; for blocks, set \"mode\": \"node-block\""
            ),
        )
    }
}

fn addresses(allocation: &Allocation) -> Option<Vec<Address>> {
    let address = |block: &cidrd::Block| {
        Some(Address {
            address: block.cidr.address(),
            subnet_length: block.subnet?.prefix_length(),
            gateway: block.gateway,
        })
    };
    allocation.blocks.iter().map(address).collect()
}

impl Ipam for ClusterWide<'_> {
    async fn add(&self, attachment: &Attachment) -> Result<Vec<Address>, Error> {
        self.tidy().await;
        let (_lock, record, is_repeat) = self.begin(attachment).await?;
        let allocation = self.allocate(attachment, record.uid).await?;
        let addresses = addresses(&allocation);
        if !is_repeat && addresses.is_none() {
            self.server().release(ReleaseRequest::of(&allocation)).await?;
        }
        addresses.ok_or_else(|| self.not_an_address_pool())
    }

    async fn del(&self, attachment: &Attachment) -> Result<(), Error> {
        let lock = files::lock(&self.lock_path(attachment), self.config.deadline).await?;
        let (record_path, pending_path) =
            (self.records.join(attachment.file_name()), self.pending.join(attachment.file_name()));
        let known = [&record_path, &pending_path].into_iter().find_map(|path| files::read(path).ok().flatten());
        let release = known.unwrap_or(Record { attachment: attachment.clone(), uid: None, began: None });
        let delivered = self.deliver(&self.server().without_retries(), &release).await;
        match delivered {
            Ok(true) => files::remove(&pending_path)?,
            _ => files::write(&pending_path, &release, Survive::PowerCut).and_then(|()| files::remove(&record_path))?,
        }
        drop(lock);
        if delivered.is_ok() {
            self.tidy().await;
        }
        Ok(())
    }

    async fn held(&self, attachment: &Attachment) -> Result<Vec<IpAddr>, Error> {
        self.tidy().await;
        let held = self.server().get_allocation(self.space(), &self.owner(&attachment.path())).await?;
        Ok(held.iter().flat_map(Allocation::cidrs).map(|cidr| cidr.address()).collect())
    }

    async fn attachments(&self) -> (Vec<Attachment>, Option<Error>) {
        self.tidy().await;
        let (network, prefix) = (&self.config.network, self.owner(&format!("{}/", self.config.network)));
        let records = files::list(&self.records)
            .unwrap_or_default()
            .into_iter()
            .filter_map(|path| files::read::<Record>(&path).ok()?);
        let mut found: Vec<_> = records.map(|record| record.attachment).filter(|it| it.network == *network).collect();
        let listed =
            self.server().without_retries().list_allocations(&Filter::space(self.space()).owner_prefix(&prefix)).await;
        let owners =
            listed.iter().flat_map(|list| &list.items).filter_map(|it| it.owner.strip_prefix(&prefix)?.split_once('/'));
        found.extend(owners.filter_map(|(container, interface)| Attachment::new(network, container, interface).ok()));
        let distinct: BTreeMap<_, _> = found.into_iter().map(|attachment| (attachment.path(), attachment)).collect();
        (distinct.into_values().collect(), listed.err().map(Into::into))
    }

    async fn status(&self) -> Result<(), Error> {
        self.tidy().await;
        let probe = AllocateRequest::new(self.owner("status")).space(self.space()).pool(&self.config.ipam.pool);
        let foreseen = self.server().without_retries().validate_only(true).allocate(probe).await;
        let foreseen = foreseen.map_err(|error| Error::new(Code::Unavailable, error))?;
        addresses(&foreseen).map(drop).ok_or_else(|| self.not_an_address_pool())
    }

    async fn adopt(&self, attachment: &Attachment) -> Result<(), Error> {
        let (_lock, record, _) = self.begin(attachment).await?;
        let mut request =
            AdoptRequest::new(self.owner(&attachment.path()), attachment.fixed.iter().map(|&it| it.into()))
                .space(self.space());
        request.blocks.sort();
        (request.uid, request.labels) = (record.uid.clone(), self.labels(attachment));
        request.revision = self.server().get_allocation(self.space(), &request.owner).await?.map(|held| held.revision);
        let conflicts = self.server().adopt(request).await?.conflicts;

        match conflicts.first() {
            Some(other) => Err(Error::new(
                Code::AddressUnavailable,
                format!("adopted, but {} also holds {}", other.owner, other.cidr),
            )),
            None => Ok(()),
        }
    }
}
