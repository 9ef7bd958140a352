//! Export and import.

use futures::{Stream, StreamExt, stream, stream::BoxStream};

use crate::{
    Client, Error,
    client::{Retry, call},
    proto,
};

/// What an import restored.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// The number of pools. They are all paused.
    pub pools: u64,
    /// The number of allocations.
    pub allocations: u64,
    /// The store's new epoch.
    pub epoch: String,
}

impl Client {
    /// A consistent backup of every space, in chunks. It is whole only if the stream ends without an error.
    pub async fn export(&self) -> Result<BoxStream<'static, Result<Vec<u8>, Error>>, Error> {
        let client = self.clone();
        let chunks = call!(self, Retry::Always, export, proto::ExportRequest {})?;
        Ok(chunks.map(move |chunk| chunk.map(|chunk| chunk.data).map_err(|status| client.error(&status))).boxed())
    }

    /// Restores a backup into an empty store, all or nothing. It has no deadline, and is not retried.
    pub async fn import(&self, backup: impl Stream<Item = Vec<u8>> + Send + 'static) -> Result<Imported, Error> {
        const MESSAGE_BYTES: usize = 1 << 20;
        let validate_only = self.validate_only;
        let messages = backup.flat_map(move |chunk| {
            let message = |data: &[u8]| proto::ImportRequest { data: data.to_vec(), validate_only };
            stream::iter(chunk.chunks(MESSAGE_BYTES).map(message).collect::<Vec<_>>())
        });
        self.find_a_server().await?;
        let reply = self.stub().import(messages).await.map_err(|status| self.error(&status))?;
        let proto::ImportResponse { pools, allocations, epoch } = reply.into_inner();
        Ok(Imported { pools, allocations, epoch })
    }
}
