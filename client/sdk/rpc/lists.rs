//! Calls that return lists, with the paging done for the caller.

use std::time::SystemTime;

use crate::{
    Allocation, Cidr, Client, Error, Filter, History, Pool, Reason, Revision, proto,
    rpc::client::{Retry, call},
    wire::{Decode, decode_time, required},
};

const PAGE_SIZE: i32 = 2000;
/// How often a list starts over when history no longer reaches its first page.
const RESTARTS: usize = 3;

/// Everything that matched, as of one revision.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct List<T> {
    /// In the server's order.
    pub items: Vec<T>,
    /// Watch from here to see every later change.
    pub revision: Revision,
    /// Set by a lookup that found holders whom the caller may not see.
    pub has_withheld: bool,
}

/// Joins the `$items` of every page of a list. Gives them with the last reply.
macro_rules! all_pages {
    ($client:expr, $method:ident, $request:expr, $items:ident) => {{
        let (mut request, mut items, mut restarts) = ($request, Vec::new(), 0);
        request.page_size = PAGE_SIZE;
        loop {
            match call!($client, Retry::Always, $method, request) {
                Ok(mut page) => {
                    for item in page.$items.drain(..) {
                        items.push(item.decode(&page.epoch)?);
                    }
                    if page.next_page_token.is_empty() {
                        break (
                            List { items, has_withheld: false, revision: Revision::new(&*page.epoch, page.revision) },
                            page,
                        );
                    }
                    request.page_token = page.next_page_token;
                }
                Err(error) if error.reason() == Reason::RevisionUnavailable && restarts < RESTARTS => {
                    restarts += 1;
                    items.clear();
                    request.page_token.clear();
                }
                Err(error) => return Err(error),
            }
        }
    }};
}

impl Client {
    /// The pools of one space, or of all for `None`.
    pub async fn list_pools(&self, space: Option<&str>) -> Result<List<Pool>, Error> {
        let request = proto::ListPoolsRequest {
            space: space.unwrap_or_default().to_owned(),
            all_spaces: space.is_none(),
            ..Default::default()
        };
        Ok(all_pages!(self, list_pools, request, pools).0)
    }

    /// The pools that pass a filter, by space and name.
    pub async fn find_pools(&self, filter: &Filter) -> Result<List<Pool>, Error> {
        let mut list = self.list_pools(filter.space.as_deref()).await?;
        list.items.retain(|pool| filter.matches_pool(pool));
        Ok(list)
    }

    /// The allocations that pass a filter, by space and owner.
    pub async fn list_allocations(&self, filter: &Filter) -> Result<List<Allocation>, Error> {
        let request = proto::ListAllocationsRequest {
            space: filter.space.clone().unwrap_or_default(),
            all_spaces: filter.space.is_none(),
            pool: filter.pool.clone().unwrap_or_default(),
            selector: filter.selector.to_string(),
            owner_prefix: filter.owner.clone().or(filter.owner_prefix.clone()).unwrap_or_default(),
            ..Default::default()
        };
        let (mut list, _) = all_pages!(self, list_allocations, request, allocations);
        // The RPC has no filter for an exact owner or an address.
        let rest = Filter { owner: filter.owner.clone(), address: filter.address, ..Filter::all_spaces() };
        let rest = Filter { owner_prefix: filter.owner_prefix.clone(), ..rest };
        list.items.retain(|allocation| rest.matches(allocation));
        Ok(list)
    }

    /// Who holds an address or overlaps a CIDR, now or at a given time.
    ///
    /// Fails with [`Reason::HistoryUnavailable`] if history does not reach back that far.
    pub async fn lookup(&self, space: &str, address: Cidr, at: Option<SystemTime>) -> Result<List<Allocation>, Error> {
        let request = proto::LookupRequest {
            space: space.to_owned(),
            address: address.to_string(),
            time: at.map(Into::into),
            ..Default::default()
        };
        let (list, last_page) = all_pages!(self, lookup, request, allocations);
        Ok(List { has_withheld: last_page.has_withheld, ..list })
    }

    /// The changes that pass a filter, from `start` up to but not including `end`.
    pub async fn list_history(
        &self,
        filter: &Filter,
        start: Option<SystemTime>,
        end: Option<SystemTime>,
    ) -> Result<History, Error> {
        let proto::WatchRequest { space, all_spaces, pool, owner, owner_prefix, selector, address, .. } = filter.into();
        let request = proto::ListHistoryRequest {
            space,
            all_spaces,
            pool,
            owner,
            owner_prefix,
            selector,
            address,
            start_time: start.map(Into::into),
            end_time: end.map(Into::into),
            ..Default::default()
        };
        let (list, last_page) = all_pages!(self, list_history, request, events);
        let oldest_time = decode_time("oldest_time", last_page.oldest_time)?;
        let time = |time| required("gaps", decode_time("gaps", time)?);
        let gaps = last_page.gaps.into_iter().map(|gap| Ok(time(gap.start_time)?..time(gap.end_time)?));
        let gaps = gaps.collect::<Result<_, Error>>()?;
        Ok(History { events: list.items, oldest_time, gaps, revision: list.revision })
    }
}
