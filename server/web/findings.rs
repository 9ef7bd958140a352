//! The findings of `cidrctl check`, for one space.
//!
//! Finding them reads every pool and allocation. Where that is slow, a view shows the last result, and a new one is
//! worked out behind it.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use cidrd::{
    Allocation, AllocationQuery, Filter, Pool,
    findings::{FULL_AT, Finding, LEAK_PREFIXES, conflicts, expiring, of_pool, outside_pools, suspected_leak},
    kubernetes::LEAK_LABEL,
    proto,
    wire::Encode,
};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};

use super::visit::{Visit, decoded};
use crate::service::Error;

/// A check that takes less than this is made anew for each view.
const QUICK: Duration = Duration::from_millis(25);
/// A slow one is repeated no sooner than after this many times its own length.
const REST: u32 = 20;
/// How long a view waits for a check that may be quick.
const PATIENCE: Duration = Duration::from_millis(500);
/// Of each kind of allocation that is looked for.
const MOST_READ: i32 = 200;
const MOST_KEPT: usize = 30;
const MOST_RESULTS: usize = 256;
const EXPIRES_WITHIN: Duration = Duration::from_hours(24);

#[derive(Clone)]
pub struct Report {
    pub findings: Vec<Finding>,
    pub has_more: bool,
    pub time: SystemTime,
    took: Duration,
}

type Check = Shared<BoxFuture<'static, Result<Arc<Report>, Error>>>;

/// By space and by scope, since callers must not see each other's.
#[derive(Clone, Default)]
pub struct Cache(Arc<Mutex<HashMap<(String, String), Entry>>>);

#[derive(Default)]
struct Entry {
    last: Option<Arc<Report>>,
    running: Option<Check>,
}

impl Cache {
    /// The report, if there is one yet, and whether it is of this moment.
    pub async fn get(&self, visit: &Visit, space: &str) -> Result<(Option<Arc<Report>>, bool), Error> {
        let (last, running, is_new) = {
            let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            if all.len() >= MOST_RESULTS {
                all.clear();
            }
            let Entry { last, running } = all.entry((space.to_owned(), format!("{:?}", visit.scope))).or_default();
            let ended = running.take_if(|check| check.peek().is_some());
            *last = ended.and_then(|check| check.peek()?.clone().ok()).or(last.take());
            let is_due =
                |it: &Arc<Report>| it.took < QUICK || it.time.elapsed().unwrap_or(Duration::MAX) > it.took * REST;
            let is_new = running.is_none() && last.as_ref().is_none_or(is_due);
            if is_new {
                let check = running.insert(check(visit.clone(), space.to_owned()).boxed().shared());
                tokio::spawn(check.clone());
            }
            (last.clone(), running.clone(), is_new)
        };
        let Some(check) = running.filter(|_| last.as_ref().is_none_or(|last| last.took < QUICK)) else {
            return Ok((last, false));
        };
        match tokio::time::timeout(PATIENCE, check).await {
            // One that another view began may lack a change that this view shows.
            Ok(report) => Ok((Some(report?), is_new)),
            Err(_) => Ok((last, false)),
        }
    }
}

async fn check(visit: Visit, space: String) -> Result<Arc<Report>, Error> {
    let (started, time, mut has_more) = (Instant::now(), SystemTime::now(), false);
    let mut only = async |narrow: &(dyn Fn(&mut AllocationQuery) + Sync)| -> Result<(Vec<Allocation>, bool), Error> {
        let mut query = AllocationQuery::from(Filter::space(&space));
        narrow(&mut query);
        let page: proto::ListAllocationsResponse =
            visit.call(proto::ListAllocationsRequest { page_size: MOST_READ, ..query.encode() }).await?;
        has_more |= !page.next_page_token.is_empty();
        Ok((decoded(page.allocations, &page.epoch)?, page.next_page_token.is_empty()))
    };
    let (pools, mut findings) = (pools(&visit, &space).await?, Vec::new());
    let (in_conflict, are_all) = only(&|query| query.in_conflict = true).await?;
    findings.extend(conflicts(&in_conflict, are_all));
    findings.extend(pools.iter().flat_map(|pool| of_pool(pool, FULL_AT)));
    findings.extend(only(&|query| query.outside_pools = true).await?.0.iter().flat_map(outside_pools));
    let marked: cidrd::Selector = LEAK_LABEL.parse().map_err(Error::malformed)?;
    for prefix in LEAK_PREFIXES {
        let filter = Filter::space(&space).owner_prefix(prefix).selector(marked.clone());
        findings.extend(only(&|query| query.filter = filter.clone()).await?.0.iter().map(suspected_leak));
    }
    let (due, _) = only(&|query| query.expires_before = Some(time + EXPIRES_WITHIN)).await?;
    let paused =
        HashSet::from_iter(pools.iter().filter(|it| it.spec.paused).map(|it| (&*it.spec.space, &*it.spec.name)));
    findings.extend(due.iter().filter_map(|held| expiring(held, &paused)));
    has_more |= findings.len() > MOST_KEPT;
    findings.truncate(MOST_KEPT);
    let took = started.elapsed();

    // After a start, forecasts wait for all of history to be read, which no view should.
    if let Some(first) = pools.first() {
        let mut request = proto::ListForecastsRequest { space, pool: first.spec.name.clone(), ..Default::default() };
        while let Ok(page) = visit.call::<proto::ListForecastsResponse>(request.clone()).await
            && !page.next_page_token.is_empty()
        {
            request.page_token = page.next_page_token;
        }
    }
    Ok(Report { findings, has_more, time, took }.into())
}

/// Small pages let other calls in between.
async fn pools(visit: &Visit, space: &str) -> Result<Vec<Pool>, Error> {
    let (mut request, mut pools) =
        (proto::ListPoolsRequest { space: space.into(), page_size: 250, ..Default::default() }, Vec::new());
    loop {
        let page: proto::ListPoolsResponse = visit.call(request.clone()).await?;
        pools.extend(decoded(page.pools, &page.epoch)?);
        if page.next_page_token.is_empty() {
            return Ok(pools);
        }
        request.page_token = page.next_page_token;
    }
}
