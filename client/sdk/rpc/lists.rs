//! Calls that return lists: page by page, or whole.

use std::time::SystemTime;

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use crate::{
    Allocation, AllocationQuery, Cidr, Client, Error, Filter, Forecast, FreeBlock, FreeQuery, History, Order, Pool,
    Reason, Revision, Unheld, proto,
    rpc::client::{Retry, call},
    wire::{Decode, Encode, decode_time, required, string},
};

const PAGE_SIZE: i32 = 2000;
/// How often a whole list starts over when history no longer reaches its first page.
const RESTARTS: usize = 3;

/// Everything that matched as of one revision, or one page of that.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct List<T> {
    /// In the server's order.
    pub items: Vec<T>,
    /// Watch from here to see every later change.
    pub revision: Revision,
    /// Set by a lookup that found holders whom the caller may not see.
    pub has_withheld: bool,
    /// Set by a lookup of the present that found no holder at all.
    pub unheld: Option<Unheld>,
}

/// The pages of a list, each fetched when it is asked for. There is at least one, and any may be empty.
///
/// It cannot start over. So it fails with [`Reason::RevisionUnavailable`] if it is read so slowly that the server no
/// longer has the changes since its first page.
pub type Pages<T> = BoxStream<'static, Result<T, Error>>;

/// The [`Pages`] that `$decode` makes of the replies to a request.
macro_rules! pages {
    ($client:expr, $method:ident, $request:expr, |$reply:ident| $decode:expr) => {{
        let mut request = $request;
        request.page_size = PAGE_SIZE;
        let replies = stream::try_unfold(($client.clone(), Some(request)), |(client, request)| async move {
            let Some(mut request) = request else { return Ok::<_, Error>(None) };
            let reply = call!(client, Retry::Always, $method, request)?;
            request.page_token.clone_from(&reply.next_page_token);
            let next = (!request.page_token.is_empty()).then_some(request);
            Ok(Some((reply, (client, next))))
        });
        replies
            .map(move |reply| -> Result<_, Error> {
                let $reply = reply?;
                $decode
            })
            .boxed()
    }};
}

fn page<M: Decode>(messages: Vec<M>, epoch: &str, revision: u64) -> Result<List<M::Value>, Error> {
    let items = messages.into_iter().map(|message| message.decode(epoch)).collect::<Result<_, _>>()?;
    Ok(List { items, revision: Revision::new(epoch, revision), has_withheld: false, unheld: None })
}

/// The last page, with the `items` of all.
async fn whole<Page, T>(pages: impl Fn() -> Pages<Page>, items: fn(&mut Page) -> &mut Vec<T>) -> Result<Page, Error> {
    let mut restarts = 0;
    loop {
        let join = move |earlier: Option<Page>, mut page: Page| {
            if let Some(mut earlier) = earlier {
                items(&mut earlier).append(items(&mut page));
                std::mem::swap(items(&mut earlier), items(&mut page));
            }
            std::future::ready(Ok(Some(page)))
        };
        match pages().try_fold(None, join).await {
            Err(error) if error.reason() == Reason::RevisionUnavailable && restarts < RESTARTS => restarts += 1,
            outcome => return Ok(required("page", outcome?)?),
        }
    }
}

// An older server ignores the filters that it does not know, so each is applied here again.
impl Client {
    /// The pools of one space, or of all for `None`.
    pub async fn list_pools(&self, space: Option<&str>) -> Result<List<Pool>, Error> {
        self.find_pools(&space.map_or_else(Filter::all_spaces, Filter::space)).await
    }

    /// The pools that pass a filter, by space and name.
    pub async fn find_pools(&self, filter: &Filter) -> Result<List<Pool>, Error> {
        self.pools(filter, None).await
    }

    /// The children of a pool that pass a filter, by name.
    pub async fn child_pools(&self, filter: &Filter, parent: &str) -> Result<List<Pool>, Error> {
        self.pools(filter, Some(parent)).await
    }

    async fn pools(&self, filter: &Filter, parent: Option<&str>) -> Result<List<Pool>, Error> {
        let proto::WatchRequest { space, all_spaces, selector, address, .. } = filter.into();
        let request = proto::ListPoolsRequest {
            space,
            all_spaces,
            selector,
            address,
            parent: string(parent),
            ..Default::default()
        };
        let pages = || pages!(self, list_pools, request.clone(), |it| page(it.pools, &it.epoch, it.revision));
        let mut list = whole(pages, |list| &mut list.items).await?;
        list.items
            .retain(|pool| filter.matches_pool(pool) && (parent.is_none() || pool.spec.parent.as_deref() == parent));
        Ok(list)
    }

    /// The allocations that pass a filter, by space and owner.
    pub async fn list_allocations(&self, filter: &Filter) -> Result<List<Allocation>, Error> {
        whole(|| self.allocation_pages(filter.clone()), |list| &mut list.items).await
    }

    /// The allocations that pass a [`Filter`] or an [`AllocationQuery`], for a list too long to hold.
    pub fn allocation_pages(&self, query: impl Into<AllocationQuery>) -> Pages<List<Allocation>> {
        let (mut query, endpoint) = (query.into(), self.endpoint.clone());
        let request = query.encode();
        // Every server knows these, and a block's pool may come back with its name hidden.
        query.filter.pool = None;
        query.filter.selector = Default::default();
        pages!(self, list_allocations, request, |it| {
            if query.order == Order::Address && it.order() != proto::Order::Address {
                return Err(Error::new(
                    Reason::Unimplemented,
                    format!("{endpoint} cannot sort by address; upgrade it"),
                ));
            }
            let mut list = page(it.allocations, &it.epoch, it.revision)?;
            list.items.retain(|allocation| query.matches(allocation));
            Ok(list)
        })
    }

    /// Who holds an address or overlaps a CIDR, now or at a given time.
    ///
    /// Fails with [`Reason::HistoryUnavailable`] if history does not reach back that far.
    pub async fn lookup(&self, space: &str, address: Cidr, at: Option<SystemTime>) -> Result<List<Allocation>, Error> {
        whole(|| self.lookup_pages(space, address, at), |list| &mut list.items).await
    }

    /// [`Self::lookup`], page by page.
    pub fn lookup_pages(&self, space: &str, address: Cidr, at: Option<SystemTime>) -> Pages<List<Allocation>> {
        let (space, address, time) = (space.to_owned(), address.to_string(), at.map(Into::into));
        pages!(self, lookup, proto::LookupRequest { space, address, time, ..Default::default() }, |it| {
            let unheld = it.unheld.map(|unheld| unheld.decode(&it.epoch)).transpose()?.flatten();
            Ok(List { has_withheld: it.has_withheld, unheld, ..page(it.allocations, &it.epoch, it.revision)? })
        })
    }

    /// Free space, in address order. Each page shows the moment at which it was read, and nothing is reserved.
    ///
    /// Stop reading once you have enough: an IPv6 pool can have more blocks of one size than anyone could list.
    pub fn free_blocks(&self, query: &FreeQuery) -> Pages<List<FreeBlock>> {
        pages!(self, list_free_blocks, query.encode(), |it| page(it.blocks, &it.epoch, it.revision))
    }

    /// When the pools that pass a filter's space, pool and selector will run full, judged by the last 7 to 90 `days`.
    pub async fn forecasts(&self, filter: &Filter, days: u32) -> Result<List<Forecast>, Error> {
        if filter.address.is_some() || filter.owner.is_some() || filter.owner_prefix.is_some() {
            let problem = "filter: forecasts can be filtered only by space, pool and selector";
            return Err(Error::new(Reason::InvalidValue, problem.into()));
        }
        let proto::WatchRequest { space, all_spaces, pool, selector, .. } = filter.into();
        let request = proto::ListForecastsRequest { space, all_spaces, pool, selector, days, ..Default::default() };
        let pages = || pages!(self, list_forecasts, request.clone(), |it| page(it.forecasts, &it.epoch, it.revision));
        whole(pages, |list| &mut list.items).await
    }

    /// The changes that pass a filter, from `start` up to but not including `end`.
    pub async fn list_history(
        &self,
        filter: &Filter,
        start: Option<SystemTime>,
        end: Option<SystemTime>,
    ) -> Result<History, Error> {
        whole(|| self.history_pages(filter, start, end), |history| &mut history.events).await
    }

    /// [`Self::list_history`], page by page.
    pub fn history_pages(&self, filter: &Filter, start: Option<SystemTime>, end: Option<SystemTime>) -> Pages<History> {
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
        pages!(self, list_history, request, |it| {
            let List { items: events, revision, .. } = page(it.events, &it.epoch, it.revision)?;
            let time = |time| required("gaps", decode_time("gaps", time)?);
            let gaps = it.gaps.into_iter().map(|gap| Ok(time(gap.start_time)?..time(gap.end_time)?));
            let gaps = gaps.collect::<Result<_, Error>>()?;
            Ok(History { events, oldest_time: decode_time("oldest_time", it.oldest_time)?, gaps, revision })
        })
    }
}
