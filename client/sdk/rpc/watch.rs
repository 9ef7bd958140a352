//! Following changes as they happen.

use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};

use crate::{
    Client, Error, Event, Filter, Reason, Revision, proto,
    rpc::client::{Retry, backoff, call},
    wire::Decode,
};

/// One message of a watch.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// In order. May be empty.
    pub events: Vec<Event>,
    /// Every matching change up to here has been delivered.
    pub revision: Revision,
}

type ChangeStream = BoxStream<'static, Result<Changes, Error>>;

impl Client {
    /// Every change after a revision, or from the first poll on for `None`, with no gap and no repeat.
    ///
    /// The stream outlasts server restarts and broken connections. It ends only after an error:
    /// [`Reason::RevisionUnavailable`] means list again, and watch from the new list's revision.
    pub fn watch(&self, filter: Filter, after: Option<Revision>) -> BoxStream<'static, Result<Event, Error>> {
        let watch = ResumingWatch { client: self.clone(), filter, position: after, connection: None };
        stream::try_unfold(watch, |mut watch| async move {
            let events = watch.next().await?;
            Ok::<_, Error>(Some((stream::iter(events).map(Ok), watch)))
        })
        .try_flatten()
        .boxed()
    }

    /// Like [`Self::watch`], but on one connection: the stream fails when that breaks.
    /// It is for callers that must know when the server may have been replaced.
    pub async fn watch_until_disconnected(
        &self,
        filter: &Filter,
        after: Option<&Revision>,
    ) -> Result<ChangeStream, Error> {
        let request = proto::WatchRequest {
            revision: after.map(Revision::number),
            epoch: after.map(Revision::epoch).unwrap_or_default().to_owned(),
            ..filter.into()
        };
        let client = self.clone();
        let closed = Error::new(Reason::OutcomeUnknown, format!("{} closed the watch", self.endpoint));
        let messages = call!(self, Retry::Always, watch, request)?.map(move |message| {
            let proto::WatchResponse { events, revision, epoch } = message.map_err(|status| client.error(&status))?;
            let events = events.into_iter().map(|event| event.decode(&epoch)).collect::<Result<_, _>>()?;
            Ok(Changes { events, revision: Revision::new(epoch, revision) })
        });
        Ok(messages.chain(stream::iter([Err(closed)])).boxed())
    }
}

struct ResumingWatch {
    client: Client,
    filter: Filter,
    position: Option<Revision>,
    connection: Option<ChangeStream>,
}

impl ResumingWatch {
    async fn next(&mut self) -> Result<Vec<Event>, Error> {
        let mut pauses = backoff();
        loop {
            match self.receive().await {
                Ok(Some(changes)) => {
                    self.position = Some(changes.revision);
                    return Ok(changes.events);
                }
                Err(error) if !error.is_unavailable() => return Err(error),
                _ => self.connection = None,
            }
            tokio::time::sleep(pauses.next().unwrap_or_default()).await;
        }
    }

    async fn receive(&mut self) -> Result<Option<Changes>, Error> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => none.insert(self.client.watch_until_disconnected(&self.filter, self.position.as_ref()).await?),
        };
        connection.try_next().await
    }
}
