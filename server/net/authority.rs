//! Lets in the clients that send a Unix socket's path as HTTP/2's `:authority`.
//!
//! gRPC's C core, and so Python, sends `run%2Fcidrd.sock`. That is no host name, and the h2 crate resets such a
//! stream before the server sees it. So for such a client each header block is decoded, mended and encoded again.

use std::io;

use futures::StreamExt;
use http::uri::Authority;
use prost::bytes::{BufMut, Bytes, BytesMut};
use tokio::io::AsyncRead;
use tokio_util::{codec::LengthDelimitedCodec, io::StreamReader};

// From RFC 9113.
const FRAME_HEADER_BYTES: usize = 9;
const FRAME_PAYLOAD_BYTES: usize = 16_384;
const TABLE_BYTES: usize = 4096;
const PRIORITY_BYTES: usize = 5;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

/// Above what the server takes in one call's headers.
const BLOCK_BYTES: usize = 64 << 10;

/// `frames` is what a client sends after its preface.
pub fn mended(frames: impl AsyncRead) -> impl AsyncRead {
    let frames = LengthDelimitedCodec::builder()
        .length_field_length(3)
        .length_adjustment(FRAME_HEADER_BYTES as isize)
        .num_skip(0)
        .max_frame_length(FRAME_HEADER_BYTES + FRAME_PAYLOAD_BYTES)
        .new_read(frames);
    let mut mender = Mender::new();
    StreamReader::new(frames.map(move |frame| mender.pass(frame?)))
}

struct Mender {
    /// Whether the client's first authority was invalid. A client with a valid one is left alone.
    is_needed: Option<bool>,
    decoder: loona_hpack::Decoder<'static>,
    encoder: loona_hpack::Encoder<'static>,
    /// The frames of a header block that has not ended yet, and the block so far.
    frames: BytesMut,
    block: Vec<u8>,
}

impl Mender {
    fn new() -> Self {
        let mut decoder = loona_hpack::Decoder::new();
        decoder.set_max_allowed_table_size(TABLE_BYTES);
        Self {
            is_needed: None,
            decoder,
            encoder: loona_hpack::Encoder::new(),
            frames: BytesMut::new(),
            block: Vec::new(),
        }
    }

    /// What the server gets for one frame: nothing yet, for the start of a header block.
    fn pass(&mut self, frame: BytesMut) -> io::Result<Bytes> {
        let (&[_, _, _, kind, flags, ..], payload) =
            frame.split_first_chunk::<FRAME_HEADER_BYTES>().ok_or_else(malformed)?;
        match (kind, self.frames.is_empty()) {
            _ if self.is_needed == Some(false) => return Ok(frame.freeze()),
            (HEADERS, true) => self.block.extend(fragment(flags, payload).ok_or_else(malformed)?),
            (CONTINUATION, false) if self.frames.len() < BLOCK_BYTES => self.block.extend(payload),
            (_, true) => return Ok(frame.freeze()),
            (_, false) => return Err(malformed()),
        }
        self.frames.unsplit(frame);
        if flags & END_HEADERS == 0 { Ok(Bytes::new()) } else { self.end_block() }
    }

    fn end_block(&mut self) -> io::Result<Bytes> {
        let (frames, block) = (std::mem::take(&mut self.frames), std::mem::take(&mut self.block));
        let (mut headers, mut bytes, mut was_invalid) = (Vec::new(), 0, false);
        let mend = |name: std::borrow::Cow<[u8]>, value: std::borrow::Cow<[u8]>| {
            let is_invalid = *name == *b":authority" && Authority::try_from(&*value).is_err();
            was_invalid |= is_invalid;
            bytes += name.len() + value.len();
            if bytes <= BLOCK_BYTES {
                headers.push((name.into_owned(), if is_invalid { b"localhost".to_vec() } else { value.into_owned() }));
            }
        };
        self.decoder.decode_with_cb(&block, mend).ok().filter(|()| bytes <= BLOCK_BYTES).ok_or_else(malformed)?;
        if !*self.is_needed.get_or_insert(was_invalid) {
            return Ok(frames.freeze());
        }
        let block = self.encoder.encode(headers.iter().map(|(name, value)| (&name[..], &value[..])));
        let [_, _, _, _, flags, stream @ ..] = *frames.first_chunk::<FRAME_HEADER_BYTES>().ok_or_else(malformed)?;
        let (mut mended, mut rest, mut start) = (BytesMut::new(), &block[..], (HEADERS, flags & END_STREAM));
        loop {
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(FRAME_PAYLOAD_BYTES));
            mended.put_uint(piece.len() as u64, 3);
            mended.put_slice(&[start.0, start.1 | if rest.is_empty() { END_HEADERS } else { 0 }]);
            mended.put_slice(&stream);
            mended.put_slice(piece);
            if rest.is_empty() {
                return Ok(mended.freeze());
            }
            start = (CONTINUATION, 0);
        }
    }
}

/// A HEADERS frame's part of the block, without padding and priority.
fn fragment(flags: u8, mut payload: &[u8]) -> Option<&[u8]> {
    let padding = if flags & PADDED == 0 { 0 } else { *payload.split_off_first()? };
    let start = if flags & PRIORITY == 0 { 0 } else { PRIORITY_BYTES };
    payload.get(start..payload.len().checked_sub(padding.into())?)
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the client's headers are malformed or too large")
}

#[test]
fn no_bytes_make_the_mender_panic() {
    let mut random = fastrand::Rng::with_seed(7);
    let (mut mender, mut passed) = (Mender::new(), 0);
    for _ in 0..5000 {
        let kind = random.choice([HEADERS, HEADERS, CONTINUATION, 0]).unwrap();
        let mut frame = BytesMut::from(&[0, 0, 0, kind, random.u8(..), 0, 0, 0, 1][..]);
        frame.extend((0..random.usize(..6)).map(|_| random.u8(..)));
        match mender.pass(frame) {
            Ok(_) => passed += 1,
            Err(_) => mender = Mender { is_needed: Some(true), ..Mender::new() },
        }
    }
    assert!((500..4500).contains(&passed), "{passed}");
}
