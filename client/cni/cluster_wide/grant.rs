//! Gets an attachment its addresses from the server. The caller holds the attachment's lock.

use std::net::IpAddr;

use cidrd::{AllocateRequest, Allocation, BlockRequest, Family, Reason, ReleaseRequest};
use futures::future::try_join_all;

use super::{
    ClusterWide, gateways,
    records::{Answer, Record},
};
use crate::{
    address::{Address, first_host},
    attachment::Attachment,
    error::{Code, Error},
    workload::Workload,
};

impl ClusterWide<'_> {
    pub(super) async fn grant(
        &self,
        attachment: &Attachment,
        record: &mut Record,
        is_new: bool,
    ) -> Result<Vec<Address>, Error> {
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

    /// An attachment that has its addresses stays what it is when `stable` is turned on or off.
    pub(super) async fn workload(&self, attachment: &Attachment, record: &Record) -> Result<Option<Workload>, Error> {
        let is_granted = matches!(record.answer, Some(Answer::Granted(_)));
        let is_stable = record.attachment.stable_owner.is_some() || (self.config.ipam.stable && !is_granted);
        if is_stable { Workload::of(self.config, attachment).await } else { Ok(None) }
    }

    /// It is on record before it is used, so that DEL finds it.
    pub(super) async fn stable_owner(&self, record: &mut Record, workload: &Workload) -> Result<String, Error> {
        if let Some(owner) = &record.attachment.stable_owner {
            return Ok(owner.clone());
        }
        let owner = self.stable()?.owner(&record.attachment, workload).await?;
        record.attachment.stable_owner = Some(owner.clone());
        self.records.update(record).map(|()| owner)
    }
}

fn gateway_is_no_pod_address(gateway: IpAddr) -> Error {
    Error::new(Code::AddressUnavailable, format!("{gateway} is the gateway, which the main plugin puts on the host"))
}
