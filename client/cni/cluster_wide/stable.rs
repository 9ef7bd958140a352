//! Addresses that stay with a StatefulSet's pod or a VM.
//!
//! Their owner is the workload, and only the pods controller releases it. A sandbox only becomes its user, by a label
//! that is set and removed at the revision that was read. So of two that race, one finds the other.

use cidrd::{
    AdoptRequest, AllocateRequest, Allocation, Client, Filter, Labels, Reason, UpdateAllocationRequest,
    kubernetes::{CLUSTER_ID_LABEL, Owner, User, WORKLOAD_LABEL},
    wire::listed,
};

use crate::{
    attachment::Attachment,
    config::{Config, node::Node},
    decide::{Sandbox, Take},
    error::{Code, Error},
    host::Host,
    workload::Workload,
};

pub struct Stable<'a> {
    host: &'a Host,
    node: &'a Node,
    server: Client,
    space: &'a str,
}

impl<'a> Stable<'a> {
    pub fn new(config: &'a Config, host: &'a Host, server: Client, space: &'a str) -> Result<Self, Error> {
        let node = config.node.as_ref().ok_or_else(|| {
            Error::config("ipam.server", "must be left out, since stable addresses need `cidrd-cni daemon`")
        })?;
        Ok(Self { host, node, server, space })
    }

    async fn held(&self, owner: &str) -> Result<Option<Allocation>, Error> {
        Ok(self.server.get_allocation(self.space, owner).await?)
    }

    /// The sandbox on this very host that uses an allocation.
    fn local_user(&self, held: &Allocation) -> Option<User> {
        User::on(&held.labels, &self.node.name).filter(|user| user.host == self.host.id)
    }

    /// The name has no interface, so that an operator can reserve it, unless the pod is on the network twice.
    pub async fn owner(&self, attachment: &Attachment, workload: &Workload) -> Result<String, Error> {
        let ((kind, name), cluster) = (workload.identity(), &self.node.cluster);
        let first = format!("cni-stable/{cluster}/{}/{kind}/{name}/{}", workload.namespace, attachment.network);
        let user = self.held(&first).await?.and_then(|held| self.local_user(&held));
        let is_further =
            user.is_some_and(|it| it.container == attachment.container && it.interface != attachment.interface);
        Ok(if is_further { format!("{first}/{}", attachment.interface) } else { first })
    }

    /// A DEL knows no workload, and needs none.
    fn sandbox(&self, attachment: &Attachment, workload: Option<&Workload>) -> Sandbox<'_> {
        let (pod, pod_uid) = workload.map(|it| (it.pod.clone(), it.pod_uid.clone())).unwrap_or_default();
        let user = User {
            pod,
            pod_uid,
            host: self.host.id.clone(),
            boot: self.host.boot.clone(),
            container: attachment.container.clone(),
            interface: attachment.interface.clone(),
            netns: attachment.netns.clone().unwrap_or_default(),
        };
        Sandbox {
            node: &self.node.name,
            user,
            is_migration_target: workload.is_some_and(Workload::is_migration_target),
        }
    }

    fn first_labels(&self, attachment: &Attachment, workload: &Workload) -> Labels {
        let labels = [(CLUSTER_ID_LABEL, &*self.node.cluster_id), (WORKLOAD_LABEL, workload.controller_name())];
        self.sandbox(attachment, Some(workload)).added_to(Labels::from_iter(labels))
    }

    /// `None` if the allocation has changed since it was read.
    async fn relabel(&self, held: &Allocation, labels: Labels) -> Result<Option<Allocation>, Error> {
        let mut request = UpdateAllocationRequest::new(&held.owner).space(self.space).revision(held.revision.clone());
        request.labels = Some(labels);
        match self.server.update_allocation(request).await {
            Err(error) if matches!(error.reason(), Reason::RevisionMismatch | Reason::AllocationNotFound) => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    /// Makes the attachment the user of the workload's addresses. `request` grants them if there are none yet.
    pub async fn take(
        &self,
        attachment: &Attachment,
        workload: &Workload,
        mut request: AllocateRequest,
    ) -> Result<Allocation, Error> {
        request.labels = self.first_labels(attachment, workload);
        loop {
            let Some(held) = self.held(&request.owner).await? else {
                // Another host may have come first, and then this one is refused.
                if let Err(error) = self.server.allocate(request.clone()).await
                    && !matches!(self.held(&request.owner).await, Ok(Some(_)))
                {
                    return Err(error.into());
                }
                continue;
            };
            let labels = match self.sandbox(attachment, Some(workload)).take(&held) {
                Take::Done => return Ok(held),
                Take::Wait { node, user } => return Err(still_in_use(&held, &node, user)),
                Take::Relabel(labels) => labels,
            };
            self.check_is_usable(&held, attachment, request.pool.as_deref().unwrap_or_default()).await?;
            if let Some(taken) = self.relabel(&held, labels).await? {
                return Ok(taken);
            }
        }
    }

    async fn check_is_usable(&self, held: &Allocation, attachment: &Attachment, pool: &str) -> Result<(), Error> {
        let refuse = |code, problem: String| {
            Err(Error::new(code, format!("{:?} holds {}, {problem}", held.owner, listed(held.cidrs()))))
        };
        if let Some(fixed) = attachment.fixed.iter().find(|&&fixed| held.cidrs().all(|cidr| cidr != fixed.into())) {
            return refuse(
                Code::AddressUnavailable,
                format!("and not {fixed}; release that owner to change its address"),
            );
        }
        if held.blocks.iter().any(|block| block.conflict) {
            return refuse(Code::TryAgainLater, "and so does another owner".into());
        }
        if held.expiry.is_some() {
            return refuse(
                Code::AddressUnavailable,
                "but only for a time; end that with cidrctl update --no-ttl".into(),
            );
        }
        let Some(pool) = self.server.get_pool(self.space, pool).await?.map(|pool| pool.spec) else {
            return Err(Error::config("ipam.pool", format!("{pool:?} does not exist")));
        };
        if held.cidrs().any(|cidr| !pool.ranges.iter().any(|range| range.contains(cidr))) {
            return refuse(
                Code::AddressUnavailable,
                format!("outside pool {:?}; release that owner to change its address", pool.name),
            );
        }
        // A restored record may show an address that has gone to another pod since.
        if pool.paused { refuse(Code::TryAgainLater, format!("but pool {:?} is paused", pool.name)) } else { Ok(()) }
    }

    /// Returns whether the attachment was the user. A later sandbox's label is never removed.
    pub async fn leave(&self, owner: &str, attachment: &Attachment) -> Result<bool, Error> {
        let sandbox = self.sandbox(attachment, None);
        while let Some(held) = self.held(owner).await?.filter(|held| sandbox.is_user_of(held)) {
            if self.remove_user(&held).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns false if the allocation has changed since it was read.
    pub async fn remove_user(&self, held: &Allocation) -> Result<bool, Error> {
        let mut labels = held.labels.clone();
        labels.remove(&User::key(&self.node.name));
        Ok(self.relabel(held, labels).await?.is_some())
    }

    /// Records that a running pod has its `fixed` addresses, whatever a restored record says of who uses them.
    pub async fn adopt(&self, owner: &str, attachment: &Attachment, workload: &Workload) -> Result<(), Error> {
        let mut request = AdoptRequest::new(owner, attachment.blocks()).space(self.space);
        let Some(held) = self.held(owner).await? else {
            (request.labels, request.refuse_overlap) = (self.first_labels(attachment, workload), true);
            return Ok(self.server.adopt(request).await.map(drop)?);
        };
        if held.blocks.len() != request.blocks.len() || !held.cidrs().all(|cidr| request.blocks.contains(&cidr)) {
            let (has, held) = (listed(&request.blocks), listed(held.cidrs()));
            let message = format!("pod {} has {has}, but {owner:?} holds {held}; release that owner", workload.pod);
            return Err(Error::new(Code::AddressUnavailable, message));
        }
        let labels = self.sandbox(attachment, Some(workload)).added_to(held.labels.clone());
        let relabelled = self.relabel(&held, labels).await?;
        relabelled.map(drop).ok_or_else(|| Error::new(Code::TryAgainLater, format!("{owner:?} has changed meanwhile")))
    }

    /// What this host's sandboxes use on a network, as the server has it.
    pub async fn in_use(&self, network: &str) -> Result<Vec<(Allocation, User)>, Error> {
        let selector = User::key(&self.node.name).parse().map_err(|error| Error::config("the Node's name", error))?;
        let filter = Filter::space(self.space).owner_prefix(format!("cni-stable/{}/", self.node.cluster));
        let mut listed = self.server.list_allocations(&filter.selector(selector)).await?.items;
        listed.retain(
            |held| matches!(Owner::parse(&held.owner), Some(Owner::Stable { network: own, .. }) if own == network),
        );
        Ok(listed.into_iter().filter_map(|held| self.local_user(&held).map(|user| (held, user))).collect())
    }
}

fn still_in_use(held: &Allocation, node: &str, user: Option<User>) -> Error {
    let (addresses, pod) = (listed(held.cidrs()), user.as_ref().map_or("a pod", |user| &user.pod));
    let problem = format!("{addresses} of {:?} is still in use by {pod} on Node {node}", held.owner);
    let next = "it is passed on when that sandbox stops, or some time after that pod or Node is deleted";
    Error::new(Code::TryAgainLater, format!("{problem}; {next}"))
}
