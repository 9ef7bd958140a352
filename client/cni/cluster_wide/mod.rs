//! The default mode: each attachment is one allocation on the server, or uses its workload's.

mod adoption;
pub mod gateways;
mod grant;
mod records;
mod releases;
mod stable;

use std::{collections::BTreeMap, fs::File, net::IpAddr};

use cidrd::{
    Allocation, Client, Filter, Labels,
    kubernetes::{POD_LABEL, POD_UID_LABEL, User},
    wire::given,
};

pub use self::releases::{queue_release_in_any_space, send_queued_releases};
use self::{
    records::{Answer, Record, Records},
    releases::Releases,
    stable::Stable,
};
use crate::{
    address::Address,
    attachment::Attachment,
    check,
    config::Config,
    decide::{BOOT_LABEL, is_of_earlier_boot},
    error::{Error, warn},
    host::Host,
    ipam::Ipam,
    result, result_cache,
};

/// With it, a host that has lost its records can still tell that a sandbox is gone.
const NETNS_LABEL: &str = "cidrd.io/netns";

pub struct ClusterWide<'a> {
    config: &'a Config,
    host: &'a Host,
    records: Records,
}

impl<'a> ClusterWide<'a> {
    pub fn new(config: &'a Config, host: &'a Host) -> Result<Self, Error> {
        Ok(Self { config, host, records: Records::open(config, host)? })
    }

    fn space(&self) -> &str {
        &self.config.ipam.space
    }

    fn owner(&self, attachment: &Attachment) -> String {
        let stable =
            self.config.node.as_ref().and_then(|_| self.records.live(attachment).ok()??.attachment.stable_owner);
        stable.unwrap_or_else(|| self.host.attachment_owner(&attachment.path()))
    }

    fn stable(&self) -> Result<Stable<'_>, Error> {
        Stable::new(self.config, self.host, self.config.client()?, self.space())
    }

    fn labels(&self, attachment: &Attachment) -> Labels {
        let mut labels = self.host.labels(&attachment.network);
        labels.insert(BOOT_LABEL, &self.host.boot);
        let netns = attachment.netns.as_ref().filter(|_| self.config.node.is_some());
        for (key, value) in
            [(POD_LABEL, attachment.pod.as_ref()), (POD_UID_LABEL, attachment.pod_uid.as_ref()), (NETNS_LABEL, netns)]
        {
            value.iter().for_each(|value| labels.insert(key, *value));
        }
        labels
    }

    fn releases<'b>(&'b self, server: &'b Client) -> Releases<'b> {
        Releases { config: self.config, host: self.host, records: &self.records, server }
    }

    /// Frees what other attachments left behind. Returns false if some of that is left for later.
    async fn clean_up(&self) -> bool {
        let Ok(server) = self.config.client().map(Client::without_retries) else { return false };
        let releases = self.releases(&server);
        let earlier_boots = tokio::time::timeout(self.config.time_left() / 2, releases.free_earlier_boots());
        matches!(tokio::join!(earlier_boots, send_queued_releases(self.config, self.host)), (Ok(Ok(())), Ok(true)))
    }

    /// Locks the attachment and sends its queued release. Returns its record, and whether that is new.
    async fn begin(&self, attachment: &Attachment) -> Result<(File, Record, bool), Error> {
        let lock = self.records.lock(attachment, self.config.deadline).await?;
        if let Some(release) = self.records.queued(attachment)? {
            self.releases(&self.config.client()?).send(&release).await?;
            self.records.dequeue(attachment)?;
        }
        if let Some(mut record) = self.records.live(attachment)?.filter(|record| !record.was_refused()) {
            record.attachment.netns = attachment.netns.clone().or(record.attachment.netns);
            return Ok((lock, record, false));
        }
        let record = Record::new(self.config, attachment);
        self.records.save(&record)?;
        Ok((lock, record, true))
    }

    /// By the host's record or, if `dataDir` was wiped, by the runtime's.
    fn held_on_host(&self, attachment: &Attachment) -> Result<Vec<IpAddr>, Error> {
        match self.records.live(attachment).inspect_err(|error| warn(error)).ok().flatten().map(|it| it.answer) {
            Some(Some(Answer::Granted(held))) => Ok(held),
            // Version 0.1.0 recorded the attachment, but not its addresses.
            Some(None) => result::previous_addresses(self.config),
            _ if self.records.queued(attachment)?.is_some() => Ok(Vec::new()),
            _ => result_cache::addresses_of(attachment),
        }
    }

    /// What is left from an earlier boot does not count, as it is about to be freed.
    async fn held_on_server(&self, attachment: &Attachment) -> Result<Vec<IpAddr>, Error> {
        let held = self.config.impatient_client()?.get_allocation(self.space(), &self.owner(attachment)).await?;
        let held = held.filter(|held| !is_of_earlier_boot(held, &self.host.boot));
        Ok(held.iter().flat_map(Allocation::cidrs).map(|cidr| cidr.address()).collect())
    }

    /// If `dataDir` was wiped, only the server knows whose address a pod has.
    async fn stable_owner_on_server(&self, attachment: &Attachment) -> Option<String> {
        let in_use = self.stable().ok()?.in_use(&attachment.network).await.ok()?;
        let is_it = |user: &User| user.container == attachment.container && user.interface == attachment.interface;
        in_use.into_iter().find(|(_, user)| is_it(user)).map(|(held, _)| held.owner)
    }

    /// With the addresses that they hold as `fixed`.
    async fn attachments_on_server(&self) -> Result<Vec<Attachment>, Error> {
        let network = &self.config.network;
        let prefix = self.host.attachment_owner(&format!("{network}/"));
        let filter = Filter::space(self.space()).owner_prefix(&prefix);
        let listed = self.config.client()?.without_retries().list_allocations(&filter).await?.items;
        let holder = |held: &Allocation, container: &str, interface: &str, netns| {
            let fixed = held.cidrs().map(|cidr| cidr.address()).collect();
            Some(Attachment { fixed, netns, ..Attachment::new(network, container, interface).ok()? })
        };
        let mut attachments = Vec::from_iter(listed.iter().filter_map(|held| {
            let (container, interface) = held.owner.strip_prefix(&prefix)?.split_once('/')?;
            holder(held, container, interface, held.labels.get(NETNS_LABEL).and_then(given))
        }));
        if self.config.ipam.stable || self.records.all_live().iter().any(|it| it.attachment.stable_owner.is_some()) {
            for (held, User { container, interface, netns, .. }) in self.stable()?.in_use(network).await? {
                let user = holder(&held, &container, &interface, given(&netns));
                attachments.extend(user.map(|user| Attachment { stable_owner: Some(held.owner), ..user }));
            }
        }
        Ok(attachments)
    }

    /// Sends the attachment's release, or queues it.
    async fn end(&self, attachment: &Attachment, lock: File) -> Result<(), Error> {
        let known = self.records.live(attachment).ok().flatten().or(self.records.queued(attachment).ok().flatten());
        let release = known.unwrap_or_else(|| Record::placeholder(self.config, attachment));
        let sent = async { self.releases(&self.config.client()?.without_retries()).send(&release).await }.await;
        match sent {
            Ok(true) => self.records.dequeue(attachment)?,
            _ => self.records.enqueue(&release)?,
        }
        drop(lock);
        match sent {
            Ok(_) => _ = self.clean_up().await,
            Err(_) if release.was_refused() => {}
            Err(error) => warn(format_args!("{error}; the release is queued")),
        }
        Ok(())
    }
}

impl Ipam for ClusterWide<'_> {
    async fn add(&self, attachment: &Attachment) -> Result<Vec<Address>, Error> {
        let is_clean = self.clean_up().await;
        let (lock, mut record, is_new) = self.begin(attachment).await?;
        let outcome = self.grant(attachment, &mut record, is_new).await;
        record.answer = match &outcome {
            Ok(addresses) => Some(Answer::Granted(addresses.iter().map(|it| it.address).collect())),
            Err(error) if is_new && !error.is_in_doubt => Some(Answer::Refused),
            Err(_) => return outcome,
        };
        self.records.update(&record)?;
        drop(lock);
        if outcome.is_ok() && !is_clean {
            // The server came back during this call.
            self.clean_up().await;
        }
        outcome
    }

    async fn del(&self, attachment: &Attachment) -> Result<(), Error> {
        self.end(attachment, self.records.lock(attachment, self.config.deadline).await?).await
    }

    async fn free_if_ended(&self, attachment: &Attachment) -> Result<bool, Error> {
        let lock = self.records.lock(attachment, self.config.deadline).await?;
        let latest = self.records.live(attachment)?.map_or_else(|| attachment.clone(), |record| record.attachment);
        if result_cache::has_ended(&latest) { self.end(&latest, lock).await.map(|()| true) } else { Ok(false) }
    }

    async fn check(
        &self,
        attachment: &Attachment,
        verify: impl Fn(&[IpAddr]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let on_server = self.held_on_server(attachment).await.inspect_err(check::warn_of_no_answer);
        let Ok(on_server) = on_server else { return verify(&self.held_on_host(attachment)?) };
        self.clean_up().await;
        let Err(mismatch) = verify(&on_server) else { return Ok(()) };
        let on_host = self.held_on_host(attachment)?;
        if on_host.is_empty() {
            return Err(mismatch);
        }
        verify(&on_host)?;
        let owner = self.stable_owner_on_server(attachment).await.unwrap_or_else(|| self.owner(attachment));
        check::refuse_if_taken(self.config, &owner, &on_host).await
    }

    async fn attachments(&self) -> (Vec<Attachment>, Option<Error>) {
        self.clean_up().await;
        let on_server = self.attachments_on_server().await;
        let on_host = self.records.all_live().into_iter().map(|record| record.attachment);
        let all = on_server.iter().flatten().cloned().chain(on_host);
        let distinct: BTreeMap<_, _> = all.map(|attachment| (attachment.path(), attachment)).collect();
        (distinct.into_values().collect(), on_server.err())
    }

    async fn refresh(&self) -> Result<(), Error> {
        self.releases(&self.config.impatient_client()?).free_earlier_boots().await
    }

    async fn adopt(&self, attachment: &Attachment) -> Result<(), Error> {
        let (_lock, record, _) = self.begin(attachment).await?;
        self.record(attachment, record).await
    }
}
