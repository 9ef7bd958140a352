//! The default mode: each attachment is one allocation on the server, or uses its workload's.

mod adoption;
pub mod gateways;
mod records;
mod releases;
mod stable;

use std::{collections::BTreeMap, fs::File, net::IpAddr};

use cidrd::{
    AllocateRequest, Allocation, BlockRequest, Client, Family, Filter, Labels, Reason, ReleaseRequest,
    kubernetes::{POD_LABEL, POD_UID_LABEL, User},
    wire::given,
};
use futures::future::try_join_all;

pub use self::releases::{queue_release_in_any_space, send_queued_releases};
use self::{
    records::{Answer, Record, Records},
    releases::{BOOT_LABEL, Releases},
    stable::Stable,
};
use crate::{
    address::{Address, first_host},
    attachment::Attachment,
    check,
    config::Config,
    error::{Code, Error, warn},
    host::Host,
    ipam::Ipam,
    result, result_cache,
    workload::Workload,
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

    /// An attachment that has its addresses stays what it is when `stable` is turned on or off.
    async fn workload(&self, attachment: &Attachment, record: &Record) -> Result<Option<Workload>, Error> {
        let is_granted = matches!(record.answer, Some(Answer::Granted(_)));
        let is_stable = record.attachment.stable_owner.is_some() || (self.config.ipam.stable && !is_granted);
        if is_stable { Workload::of(self.config, attachment).await } else { Ok(None) }
    }

    /// It is on record before it is used, so that DEL finds it.
    async fn stable_owner(&self, record: &mut Record, workload: &Workload) -> Result<String, Error> {
        if let Some(owner) = &record.attachment.stable_owner {
            return Ok(owner.clone());
        }
        let owner = self.stable()?.owner(&record.attachment, workload).await?;
        record.attachment.stable_owner = Some(owner.clone());
        self.records.update(record).map(|()| owner)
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

    async fn request(&self, attachment: &Attachment, uid: Option<String>) -> Result<AllocateRequest, Error> {
        let pool = &self.config.ipam.pool;
        let mut request = AllocateRequest::new(self.owner(attachment)).space(self.space()).pool(pool);
        (request.uid, request.labels) = (uid, self.labels(attachment));
        if attachment.fixed.is_empty() && !self.config.host_is_gateway() {
            return Ok(request);
        }
        // Allocate reports a missing pool.
        let pool = self.config.client()?.get_pool(self.space(), pool).await?.unwrap_or_default().spec;
        if self.config.host_is_gateway() {
            let subnets = gateways::subnets_without(self.config, &pool).await?;
            let mut chosen = subnets.iter().copied().map(first_host);
            if let Some(gateway) = chosen.find(|gateway| attachment.fixed.contains(gateway)) {
                return Err(gateway_is_no_pod_address(gateway));
            }
            request.avoid = gateways::reserve_open(self.config, &pool, subnets).await?;
        }
        if !attachment.fixed.is_empty() {
            let block = |&family| match attachment.fixed_in(family) {
                Some(fixed) => Some(BlockRequest::exact(fixed.into())),
                None => pool.families().any(|has| has == family).then(|| BlockRequest::of(family)),
            };
            request.blocks = Family::ALL.iter().filter_map(block).collect();
            request.ignore_cooldown = self.config.ipam.stable;
        }
        Ok(request)
    }

    async fn allocate(&self, request: AllocateRequest) -> Result<Allocation, Error> {
        let server = || self.config.client();
        match server()?.allocate(request.clone()).await {
            Err(error) if error.reason() == Reason::UidConflict => {}
            outcome => return Ok(outcome?),
        }
        // Left by an earlier incarnation of this attachment, such as one before a reboot. If it fits, it is kept.
        if let Some(held) = server()?.get_allocation(self.space(), &request.owner).await? {
            match server()?.allocate(request.clone().revision(held.revision.clone())).await {
                Err(error) if matches!(error.reason(), Reason::OwnerConflict | Reason::RevisionMismatch) => {}
                outcome => return Ok(outcome?),
            }
            server()?.release(ReleaseRequest::of(&held)).await?;
        }
        Ok(server()?.allocate(request).await?)
    }

    async fn grant_stable(
        &self,
        attachment: &Attachment,
        record: &mut Record,
        workload: &Workload,
    ) -> Result<Vec<Address>, Error> {
        let owner = self.stable_owner(record, workload).await?;
        let taken = self.stable()?.take(attachment, workload, self.request(attachment, None).await?).await?;
        // An earlier sandbox of the pod that got no DEL must not be recorded as the user again.
        for earlier in self.records.all_live().into_iter().map(|record| record.attachment) {
            if earlier.stable_owner.as_ref() == Some(&owner) && earlier.container != attachment.container {
                self.records.remove_live(&earlier)?;
            }
        }
        try_join_all(taken.blocks.iter().map(|block| self.address(block))).await
    }

    async fn grant(&self, attachment: &Attachment, record: &mut Record, is_new: bool) -> Result<Vec<Address>, Error> {
        if let Some(workload) = self.workload(attachment, record).await? {
            // It takes several calls, so after any failure the DEL must look.
            return self
                .grant_stable(attachment, record, &workload)
                .await
                .map_err(|error| Error { is_in_doubt: true, ..error });
        }
        let allocation = self.allocate(self.request(attachment, record.uid.clone()).await?).await?;
        let addresses = match allocation.blocks.iter().find(|block| is_new && block.conflict) {
            // The server never grants such an address, but it may have been adopted for this owner.
            Some(block) => Err(Error::new(Code::TryAgainLater, format!("another owner also holds {}", block.cidr))),
            None => try_join_all(allocation.blocks.iter().map(|block| self.address(block))).await,
        };
        if is_new && addresses.is_err() {
            // If this fails, the DEL that follows has a grant to release.
            let released = self.config.client()?.release(ReleaseRequest::of(&allocation)).await;
            released.map_err(|error| Error { is_in_doubt: true, ..error.into() })?;
        }
        addresses
    }

    async fn address(&self, block: &cidrd::Block) -> Result<Address, Error> {
        let Some(subnet) = block.subnet else {
            let problem = "is not an address pool that has the attachment's addresses";
            let hint = "for blocks, set \"mode\": \"node-block\"";
            return Err(Error::config("ipam.pool", format!("{:?} {problem}; {hint}", self.config.ipam.pool)));
        };
        let gateway = block.gateway.or_else(|| self.config.host_is_gateway().then(|| first_host(subnet)));
        let address = block.cidr.address();
        if self.config.host_is_gateway() && gateway == Some(address) {
            return Err(gateway_is_no_pod_address(address));
        }
        if let Some(chosen) = gateway.filter(|_| block.gateway.is_none()) {
            // The pool may have changed since it was read, or the address be an earlier grant in a closed range.
            gateways::reserve(self.config, chosen).await?;
        }
        Ok(Address { address, subnet_length: subnet.prefix_length(), gateway })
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
        let held = held.filter(|held| held.labels.get(BOOT_LABEL).is_none_or(|boot| boot == self.host.boot));
        Ok(held.iter().flat_map(Allocation::cidrs).map(|cidr| cidr.address()).collect())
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

fn gateway_is_no_pod_address(gateway: IpAddr) -> Error {
    Error::new(Code::AddressUnavailable, format!("{gateway} is the gateway, which the main plugin puts on the host"))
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
        check::refuse_if_taken(self.config, &self.owner(attachment), &on_host).await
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
