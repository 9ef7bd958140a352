//! Bounds on the work under way, so that memory stays bounded whatever callers ask.

use std::{sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::engine::{QUEUE_DEPTH, Unavailable};

/// For a call, or for each message of an import.
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// A request counts as one call for each of these that it starts.
const CALL_BYTES: usize = 4096;
const WATCHES: usize = 16_384;
/// Each has a buffer for what the leader sends. This many fit in the memory for open calls.
const FORWARDED_STREAMS: usize = 4096;
/// Each keeps a snapshot of the store alive.
const EXPORTS: usize = 128;
/// Each keeps a core busy for as long as it reads.
const SEARCHES: usize = 1;
/// The memory for replies that are being built.
const REPLY_MIB: usize = 64;

pub type Permit = OwnedSemaphorePermit;

/// A reply that can be far larger than its request. The number is the most MiB that it takes to build.
#[derive(Clone, Copy)]
pub struct LargeReply(pub u32);

impl LargeReply {
    pub const POOL: Self = Self(1);
    /// One batch of the archive.
    pub const HISTORY: Self = Self(4);
    pub const PAGE: Self = Self(12);
}

pub struct Load {
    calls: Arc<Semaphore>,
    uploads: Arc<Semaphore>,
    watches: Arc<Semaphore>,
    forwarded_streams: Arc<Semaphore>,
    exports: Arc<Semaphore>,
    searches: Arc<Semaphore>,
    reply_mib: Arc<Semaphore>,
}

impl Default for Load {
    fn default() -> Self {
        let [calls, uploads, watches, forwarded_streams, exports, searches, reply_mib] =
            [QUEUE_DEPTH, 1, WATCHES, FORWARDED_STREAMS, EXPORTS, SEARCHES, REPLY_MIB]
                .map(|permits| Semaphore::new(permits).into());
        Self { calls, uploads, watches, forwarded_streams, exports, searches, reply_mib }
    }
}

impl Load {
    pub fn admit_call(&self, request_bytes: usize) -> Result<Permit, Unavailable> {
        // The largest request leaves room for other calls, but not for a second one like it.
        take(&self.calls, request_bytes.div_ceil(CALL_BYTES).clamp(1, QUEUE_DEPTH * 3 / 4))
    }

    pub fn admit_upload(&self) -> Result<Permit, Unavailable> {
        take(&self.uploads, 1)
    }

    pub fn admit_watch(&self) -> Result<Permit, Unavailable> {
        take(&self.watches, 1)
    }

    pub fn admit_forwarded_stream(&self) -> Result<Permit, Unavailable> {
        take(&self.forwarded_streams, 1)
    }

    pub fn admit_export(&self) -> Result<Permit, Unavailable> {
        take(&self.exports, 1)
    }

    pub async fn wait_to_search(&self) -> Result<Permit, Unavailable> {
        self.searches.clone().acquire_owned().await.map_err(|_| Unavailable::NotServing)
    }

    /// Waits its turn. The calls that wait are in flight, and so are bounded too.
    pub async fn reserve(&self, reply: LargeReply) -> Result<Permit, Unavailable> {
        self.reply_mib
            .clone()
            .acquire_many_owned(reply.0.min(REPLY_MIB as u32))
            .await
            .map_err(|_| Unavailable::NotServing)
    }
}

fn take(semaphore: &Arc<Semaphore>, permits: usize) -> Result<Permit, Unavailable> {
    let permits = permits.try_into().unwrap_or(u32::MAX);
    semaphore.clone().try_acquire_many_owned(permits).map_err(|_| Unavailable::Overloaded)
}
