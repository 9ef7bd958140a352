//! The frames in which gRPC, and the streams of Connect, carry each message.

use std::{io, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use prost::bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio_util::io::StreamReader;
use tonic::body::Body;

use super::budget::{Account, Hold};
use crate::service::{Error, Messages};

/// Before each message stand a byte of flags, which is 0 for a plain message, and four bytes of length.
const HEADER_BYTES: usize = 5;

pub fn frame(flags: u8, message: &[u8]) -> Bytes {
    [&[flags][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

/// Not tonic's decoder, which makes room for a message before anyone can be charged for it.
pub fn read(body: Body, account: &Arc<Account>, most_bytes: usize) -> Messages {
    let reader = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    // A message stays charged until the next one starts, or the requests end.
    let next = move |(mut reader, account, last): (StreamReader<_, Bytes>, Arc<Account>, Option<Hold>)| async move {
        if reader.fill_buf().await.map_err(|_| Error::incomplete())?.is_empty() {
            return Ok(None);
        }
        let mut header = [0; HEADER_BYTES];
        reader.read_exact(&mut header).await.map_err(cut_short)?;
        let length = match header {
            [0, length @ ..] => u32::from_be_bytes(length) as usize,
            _ => return Err(Error::malformed("the message is compressed")),
        };
        if length > most_bytes {
            return Err(Error::too_large(most_bytes, "bytes"));
        }
        drop(last);
        let hold = account.hold(length);
        if account.is_closed() {
            return Err(Error::incomplete());
        }
        let mut message = vec![0; length];
        reader.read_exact(&mut message).await.map_err(cut_short)?;
        Ok(Some((message.into(), (reader, account, Some(hold)))))
    };
    stream::try_unfold((reader, account.clone(), None), next).boxed()
}

/// A body that has ended is its sender's mistake. One that breaks off may work on another try.
fn cut_short(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::malformed("the body ends inside a message"),
        _ => Error::incomplete(),
    }
}
