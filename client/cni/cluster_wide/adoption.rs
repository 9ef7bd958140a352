//! Records on the server the addresses that running pods already have.

use std::collections::BTreeMap;

use cidrd::AdoptRequest;

use super::{
    ClusterWide,
    records::{Answer, Record},
};
use crate::{
    attachment::Attachment,
    error::{Code, Error},
    result_cache,
};

impl ClusterWide<'_> {
    /// The caller holds the attachment's lock.
    pub(super) async fn record(&self, attachment: &Attachment, mut record: Record) -> Result<(), Error> {
        let workload = self.workload(attachment, &record).await?;
        record.answer = Some(Answer::Granted(attachment.fixed.clone()));
        if let Some(workload) = workload {
            let owner = self.stable_owner(&mut record, &workload).await?;
            return self
                .stable()?
                .adopt(&owner, attachment, &workload)
                .await
                .and_then(|()| self.records.update(&record));
        }
        let mut request = AdoptRequest::new(self.owner(attachment), attachment.blocks()).space(self.space());
        (request.uid, request.labels) = (record.uid.clone(), self.labels(attachment));
        // A host's own credential may not put another's address in conflict.
        request.refuse_overlap = self.config.node.is_some();
        let held = self.config.client()?.get_allocation(self.space(), &request.owner).await?;
        request.revision = held.map(|held| held.revision);
        let conflicts = self.config.client()?.adopt(request).await?.conflicts;
        self.records.update(&record)?;
        match conflicts.first() {
            Some(other) => Err(Error::new(
                Code::AddressUnavailable,
                format!("adopted, but {} also holds {}", other.owner, other.cidr),
            )),
            None => Ok(()),
        }
    }

    /// Records what is in use and the server lacks, and returns the failures. After a restore, that is whatever has not
    /// ended, also if only the runtime's `cached` results show it. At other times the pods controller may have freed it
    /// with good reason, so its namespace must be seen to exist.
    pub async fn record_missing(&self, after_restore: bool, cached: Vec<Attachment>) -> Result<Vec<Error>, Error> {
        // An ADD that is under way may have its grant from the store that was lost.
        for record in self.records.all_live().iter().filter(|it| after_restore && it.answer == Some(Answer::Unknown)) {
            drop(self.records.lock(&record.attachment, self.config.deadline).await?);
        }
        let by_path = |attachment: Attachment| (attachment.path(), attachment);
        let on_server = BTreeMap::from_iter(self.attachments_on_server().await?.into_iter().map(by_path));
        let granted = |record: Record| match record.answer {
            Some(Answer::Granted(fixed)) => Some(Attachment { fixed, ..record.attachment }),
            _ => None,
        };
        let mut in_use = BTreeMap::from_iter(cached.into_iter().filter(|_| after_restore).map(by_path));
        in_use.extend(self.records.all_live().into_iter().filter_map(granted).map(by_path));
        let mut errors = Vec::new();
        for (path, attachment) in in_use {
            let is_known = on_server.get(&path).is_some_and(|held| held.blocks() == attachment.blocks());
            if is_known || !(attachment.has_netns() || after_restore && !result_cache::has_ended(&attachment)) {
                continue;
            }
            if let Err(error) = self.record_unless_deleted(&attachment).await {
                errors.push(Error::new(error.code, format!("{}: {error}", attachment.pod.unwrap_or(path))));
            }
        }
        Ok(errors)
    }

    async fn record_unless_deleted(&self, attachment: &Attachment) -> Result<(), Error> {
        let _lock = self.records.lock(attachment, self.config.deadline).await?;
        let record = match self.records.live(attachment)? {
            Some(record) => record,
            None if self.records.queued(attachment)?.is_some()
                || result_cache::addresses_of(attachment)?.is_empty() =>
            {
                return Ok(());
            }
            None => {
                let record = Record::new(self.config, attachment);
                self.records.save(&record).map(|()| record)?
            }
        };
        // The holder may be the successor of a sandbox that missed its DEL, or this very pod from when its network
        // named a server. Neither is a second user.
        let may_be_held =
            attachment.has_lost_netns() || record.ledger.as_ref().is_some_and(|it| it.server != self.config.server);
        match self.record(attachment, record).await {
            Err(error) if error.code == Code::AddressUnavailable && may_be_held => Ok(()),
            // Its pod is gone too, so nobody can say whose it was.
            Err(_) if attachment.has_lost_netns() && attachment.stable_owner.is_some() => Ok(()),
            outcome => outcome,
        }
    }
}
