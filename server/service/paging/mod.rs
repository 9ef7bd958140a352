//! Pages and their tokens.

#[cfg(test)]
mod fuzz;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use cidrd::{
    Cidr, Revision,
    wire::{decode_cidr, string},
};
use prost::Message;
use sha2::{Digest, Sha256};

use crate::ledger::{OwnerKey, Refusal, limits};

const DEFAULT_PAGE_SIZE: usize = 500;
const MAX_PAGE_SIZE: usize = 10_000;
/// A page ends once it passes this, which keeps it under the 4 MiB that gRPC clients accept by default.
pub const PAGE_BYTES: usize = 2 << 20;

#[derive(Clone, PartialEq, Message)]
struct Token {
    #[prost(bytes, tag = "1")]
    query_digest: Vec<u8>,
    #[prost(string, tag = "2")]
    epoch: String,
    #[prost(uint64, tag = "3")]
    revision: u64,
    #[prost(string, tag = "4")]
    last_space: String,
    #[prost(string, tag = "5")]
    last_name: String,
    #[prost(uint64, tag = "6")]
    last_event: u64,
    #[prost(uint64, tag = "7")]
    trimmed: u64,
    #[prost(string, tag = "8")]
    last_block: String,
    #[prost(bool, optional, tag = "9")]
    has_withheld: Option<bool>,
}

/// The last item of a page. A caller can decode its token, so it must name nothing outside the caller's scope.
#[derive(Clone, Default)]
pub struct Position {
    pub key: OwnerKey,
    /// In a list by address.
    pub block: Option<Cidr>,
    pub event: u64,
    /// In history: the last revision that was missing when the page was read.
    pub trimmed: u64,
    /// In a lookup: what its first page found, which takes a look at every holder.
    pub has_withheld: Option<bool>,
}

impl Position {
    pub fn named(space: &str, name: &str) -> Self {
        Self { key: (space.to_owned(), name.to_owned()), ..Self::default() }
    }

    pub fn at(block: Cidr, owner: &str) -> Self {
        Self { block: Some(block), ..Self::named("", owner) }
    }
}

/// One page of a list, as it was asked for.
pub struct Pager {
    pub size: usize,
    query_digest: Vec<u8>,
    /// The revision of the first page, if this is a later one.
    pub revision: Option<Revision>,
    pub start: Position,
}

impl Pager {
    /// `query` is the request without its page size and token.
    pub fn new(page_size: i32, token: &str, query: &impl Message) -> Result<Self, Refusal> {
        let size = usize::try_from(page_size)
            .map_err(|_| Refusal::invalid("page_size", format!("{page_size} is negative")))?;
        limits::at_most("page_size", size, MAX_PAGE_SIZE, "entries")?;
        let size = if size == 0 { DEFAULT_PAGE_SIZE } else { size };
        let query_digest = Sha256::digest(query.encode_to_vec())[..8].to_vec();
        if token.trim().is_empty() {
            return Ok(Self { size, query_digest, revision: None, start: Position::default() });
        }
        let token = URL_SAFE_NO_PAD.decode(token.trim()).ok().and_then(|bytes| Token::decode(&*bytes).ok());
        let token = token.filter(|token| token.query_digest == query_digest).ok_or_else(|| {
            Refusal::invalid("page_token", "is not from this list; send the last reply's token with the same filters")
        })?;
        let (key, block) = ((token.last_space, token.last_name), decode_cidr(&token.last_block).ok());
        let start =
            Position { key, block, event: token.last_event, trimmed: token.trimmed, has_withheld: token.has_withheld };
        Ok(Self { size, query_digest, revision: Some(Revision::new(token.epoch, token.revision)), start })
    }

    /// Takes a page from `items`. Returns it with the next page's token, which is empty after the last.
    pub fn fill<M: Message>(
        &self,
        items: impl Iterator<Item = M>,
        revision: &Revision,
        position: impl Fn(&M) -> Position,
    ) -> (Vec<M>, String) {
        self.fill_up_to(items.map(|item| (item, ())), None, revision, |item, ()| position(item))
    }

    /// Like [`Self::fill`], where the list goes on from `end` after `items`. Each comes with what its position needs.
    pub fn fill_up_to<M: Message, Extra>(
        &self,
        items: impl Iterator<Item = (M, Extra)>,
        end: Option<Position>,
        revision: &Revision,
        position: impl Fn(&M, Extra) -> Position,
    ) -> (Vec<M>, String) {
        let (mut items, mut last_extra) = (items.peekable(), None);
        let mut messages = items.by_ref().map(|(message, extra)| {
            last_extra = Some(extra);
            message
        });
        let page = take_bounded(&mut messages, self.size, PAGE_BYTES);
        let last = page.last().zip(last_extra).filter(|_| items.peek().is_some());
        let next = last.map(|(last, extra)| position(last, extra)).or(end);
        (page, next.map(|next| self.token(revision, next)).unwrap_or_default())
    }

    /// For the page after a position.
    pub fn token(
        &self,
        revision: &Revision,
        Position { key, block, event, trimmed, has_withheld }: Position,
    ) -> String {
        let token = Token {
            query_digest: self.query_digest.clone(),
            epoch: revision.epoch().to_owned(),
            revision: revision.number(),
            last_space: key.0,
            last_name: key.1,
            last_block: string(block),
            last_event: event,
            trimmed,
            has_withheld,
        };
        URL_SAFE_NO_PAD.encode(token.encode_to_vec())
    }
}

/// Up to `count` items. It stops early once their size passes `most_bytes`.
pub fn take_bounded<M: Message>(items: &mut impl Iterator<Item = M>, count: usize, most_bytes: usize) -> Vec<M> {
    let (mut taken, mut bytes) = (Vec::new(), 0);
    while taken.len() < count
        && bytes < most_bytes
        && let Some(item) = items.next()
    {
        bytes += item.encoded_len();
        taken.push(item);
    }
    taken
}
