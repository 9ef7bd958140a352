//! Who leads: whoever created the leader's key, which lives as long as its lease.

use std::time::Duration;

use cidrd::Endpoint;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::role::TermSecret;
use crate::store::etcd::{
    Etcd, EtcdError, Keys,
    messages::{Compare, RequestOp, TxnRequest},
};

/// A watch can be compacted away, or sit on a member that is cut off. So the key is also read this often.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// The value of the leader's key.
#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub address: String,
    secret: String,
}

impl Record {
    pub fn secret(&self) -> TermSecret {
        TermSecret(self.secret.as_str().into())
    }
}

pub enum Outcome {
    /// The term is the revision at which the key was created.
    Leading {
        term: i64,
        secret: TermSecret,
    },
    Following(Record),
}

pub struct Election {
    pub etcd: Etcd,
    pub keys: Keys,
    duration: Duration,
    /// Ours, until it is known to be gone.
    lease: Option<i64>,
    /// When the key was last read.
    revision: i64,
}

impl Election {
    pub fn new(etcd: Etcd, keys: Keys, duration: Duration) -> Self {
        Self { etcd, keys, duration, lease: None, revision: 0 }
    }

    /// Finds the leader, or becomes it.
    pub async fn campaign(&mut self, address: &Endpoint) -> Result<Outcome, EtcdError> {
        loop {
            self.resign().await?;
            let (found, revision) = self.etcd.get(self.keys.leader()).await?;
            self.revision = revision;
            if let Some(entry) = found {
                return Ok(Outcome::Following(serde_json::from_slice(&entry.value).unwrap_or_default()));
            }
            let lease = *self.lease.insert(self.etcd.grant_lease(self.duration).await?);
            let record = Record { address: address.to_string(), secret: uuid::Uuid::new_v4().to_string() };
            let value = serde_json::to_vec(&record).expect("it has only strings");
            let claim = TxnRequest {
                compare: vec![Compare::created_at(self.keys.leader(), 0)],
                success: vec![RequestOp::put(self.keys.leader(), value, lease)],
            };
            let outcome = self.etcd.write(claim).await?;
            if outcome.succeeded {
                return Ok(Outcome::Leading { term: outcome.revision(), secret: record.secret() });
            }
        }
    }

    pub async fn wait_for_change(&self) {
        let watch = async {
            if self.etcd.watch(self.keys.leader(), self.revision + 1).await.is_err() {
                std::future::pending().await
            }
        };
        timeout(LOOK_AGAIN, watch).await.ok();
    }

    /// Renews the lease, until it is gone or may be.
    pub async fn keep_lease(&self) -> EtcdError {
        let Some(lease) = self.lease else { return EtcdError::Deposed };
        let mut renewed = Instant::now();
        loop {
            let started = Instant::now();
            match timeout_at(renewed + self.duration, self.etcd.renew_lease(lease)).await {
                Ok(Ok(true)) => {
                    renewed = started;
                    sleep(self.duration / 4).await;
                }
                Ok(Err(_)) if started < renewed + self.duration => sleep(self.duration / 20).await,
                Ok(Err(failure)) => return failure,
                Ok(Ok(false)) | Err(_) => return EtcdError::Deposed,
            }
        }
    }

    pub async fn resign(&mut self) -> Result<(), EtcdError> {
        if let Some(lease) = self.lease {
            self.etcd.revoke_lease(lease).await?;
            self.lease = None;
        }
        Ok(())
    }
}
