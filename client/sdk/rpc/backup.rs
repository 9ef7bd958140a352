//! Export and import.

use futures::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};

use crate::{
    Client, Error, proto,
    rpc::client::{Retry, call},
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
    /// The backup lacked what was outside its exporter's scope.
    pub is_partial: bool,
}

/// A backup that is being exported.
#[non_exhaustive]
pub struct Export {
    /// It lacks what is outside the caller's scope, and only [`Client::import_partial`] takes it.
    pub is_partial: bool,
    /// The file is whole only if this ends without an error.
    pub chunks: BoxStream<'static, Result<Vec<u8>, Error>>,
}

impl Client {
    /// A consistent backup of every space, in chunks. It is whole only if the stream ends without an error.
    pub async fn export(&self) -> Result<BoxStream<'static, Result<Vec<u8>, Error>>, Error> {
        Ok(self.start_export(false).await?.chunks)
    }

    /// Like [`Self::export`], and it also tells whether the backup is partial. The backup can carry history.
    pub async fn start_export(&self, history: bool) -> Result<Export, Error> {
        let client = self.clone();
        let mut messages = call!(self, Retry::Always, export, proto::ExportRequest { history })?
            .map_err(move |status| client.error(&status));
        let first = messages.try_next().await?;
        let is_partial = first.as_ref().is_some_and(|first| first.partial);
        let chunks = stream::iter(first.map(Ok)).chain(messages).map_ok(|message| message.data).boxed();
        Ok(Export { is_partial, chunks })
    }

    /// Restores a backup into an empty store, all or nothing. It has no deadline, and is not retried.
    pub async fn import(&self, backup: impl Stream<Item = Vec<u8>> + Send + 'static) -> Result<Imported, Error> {
        self.upload(backup, false).await
    }

    /// Like [`Self::import`], and it also takes a partial backup. The blocks that it lacks can then be granted again.
    pub async fn import_partial(
        &self,
        backup: impl Stream<Item = Vec<u8>> + Send + 'static,
    ) -> Result<Imported, Error> {
        self.upload(backup, true).await
    }

    async fn upload(
        &self,
        backup: impl Stream<Item = Vec<u8>> + Send + 'static,
        allow_partial: bool,
    ) -> Result<Imported, Error> {
        const MESSAGE_BYTES: usize = 1 << 20;
        let validate_only = self.validate_only;
        let messages = backup.flat_map(move |chunk| {
            let message = |data: &[u8]| proto::ImportRequest { data: data.to_vec(), validate_only, allow_partial };
            stream::iter(chunk.chunks(MESSAGE_BYTES).map(message).collect::<Vec<_>>())
        });
        self.find_a_server().await?;
        let reply = self.stub().import(messages).await.map_err(|status| self.error(&status))?;
        let proto::ImportResponse { pools, allocations, epoch, partial } = reply.into_inner();
        Ok(Imported { pools, allocations, epoch, is_partial: partial })
    }
}
