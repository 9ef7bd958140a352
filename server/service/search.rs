//! Search. There is no index of words, so it reads every allocation of the space, away from the writer.

use std::{
    collections::{BTreeMap, HashSet},
    mem::take,
    sync::Arc,
    time::{Instant, SystemTime},
};

use cidrd::{Allocation, Filter, Labels, Revision, proto, wire::decode_time};

use super::{
    context::Context,
    error::Error,
    history::latest,
    lists::rewind,
    load::{LargeReply, TIMEOUT},
    paging::{Pager, Position},
    query::parse_filter,
};
use crate::{
    access::Scope,
    engine::Unavailable,
    ledger::{Refusal, limits},
    store::{history::View, record},
};

const MOST_WORDS: usize = 16;
const MOST_POOLS: usize = 20;

/// Each word, and its lower case.
struct Words(Vec<(String, String)>);

impl Words {
    fn parse(text: &str) -> Result<Self, Refusal> {
        limits::at_most("text", text.len(), limits::OWNER_BYTES, "bytes")?;
        let words = Vec::from_iter(text.split_whitespace().map(|word| (word.to_owned(), word.to_lowercase())));
        limits::at_most("text", words.len(), MOST_WORDS, "words")?;
        Ok(Self(words))
    }

    fn match_all(&self, name: &str, description: &str, labels: &Labels) -> bool {
        self.0.iter().all(|(word, lower)| {
            let has = |text: &str| match text.bytes().any(|byte| byte.is_ascii_uppercase() || !byte.is_ascii()) {
                true => text.to_lowercase().contains(lower),
                false => text.contains(lower),
            };
            let is_label = word.split_once('=').is_some_and(|(key, value)| labels.get(key) == Some(value));
            is_label || has(name) || has(description) || labels.iter().any(|(key, value)| has(key) || has(value))
        })
    }
}

pub async fn find(mut context: Context, mut request: proto::SearchRequest) -> Result<proto::SearchResponse, Error> {
    let pager = Pager::new(take(&mut request.page_size), &take(&mut request.page_token), &request)?;
    let proto::SearchRequest { space, text, pool, time, .. } = request;
    let filter = parse_filter(&context.scope, &proto::WatchRequest { space, pool, ..Default::default() })?;
    let (words, time, space) =
        (Words::parse(&text)?, decode_time("time", time)?, filter.space.clone().unwrap_or_default());
    filter.pool.iter().try_for_each(|pool| context.scope.check_pool(&space, pool))?;
    let has_pools = filter.pool.is_none() && time.is_none() && pager.revision.is_none();
    // The searches that wait must not hold the memory that other lists need.
    let turn = context.load.wait_to_search().await?;
    context.reserve(LargeReply::PAGE).await?;
    let ((mut snapshot, pools, filter), epoch) = context
        .run(move |ledger, _, _| {
            let pools = if has_pools { ledger.pools_in(&space) } else { Vec::new() };
            Ok((ledger.snapshot_for(&filter), pools, filter))
        })
        .await?;
    let views = context.engine.history();
    let search = move |scope: &Scope| {
        let _turn = turn;
        let revision = &match time {
            None => rewind(&mut snapshot, &pager, &filter)?,
            Some(_) => snapshot.log.revision().clone(),
        };
        let is_wanted = |it: &Allocation| words.match_all(&it.owner, &it.description, &it.labels) && scope.sees(it);
        let now = snapshot.matching(&filter, &pager.start.key).filter(|held| is_wanted(held));
        let position = |last: &proto::Allocation| Position::named(&last.space, &last.owner);
        let (allocations, next_page_token) = match time {
            None => pager.fill(now.map(|held| scope.show_allocation(&held)), revision, position),
            Some(time) => {
                let is_next = |it: &Allocation| it.owner > pager.start.key.1 && filter.matches(it) && is_wanted(it);
                let past = Past::read(&latest(&views, revision)?, &filter, time, revision, pager.size + 1, is_next)?;
                latest(&views, revision)?.check_time(&filter, time)?;
                let unchanged = now.filter(|held| !past.changed.contains(&held.owner)).take(pager.size + 1);
                let mut then = Vec::from_iter(unchanged.chain(past.found.values().cloned()));
                then.sort_by(|a, b| a.owner.cmp(&b.owner));
                pager.fill(then.into_iter().map(|held| scope.show_allocation(&held)), revision, position)
            }
        };
        let pools = pools.iter().filter(|it| words.match_all(&it.spec.name, &it.spec.description, &it.spec.labels));
        let pools = pools.filter(|pool| scope.sees_pool(pool)).take(MOST_POOLS).map(|pool| scope.show_pool(pool));
        Ok(proto::SearchResponse {
            allocations,
            pools: pools.collect(),
            next_page_token,
            revision: revision.number(),
            epoch,
        })
    };
    context.off_thread(search).await?
}

/// What the changes since a time tell of that time.
struct Past {
    changed: HashSet<String>,
    /// The first of them that were wanted then.
    found: BTreeMap<String, Arc<Allocation>>,
}

impl Past {
    fn read(
        view: &View,
        filter: &Filter,
        time: SystemTime,
        now: &Revision,
        most: usize,
        is_wanted: impl Fn(&Allocation) -> bool,
    ) -> Result<Self, Error> {
        view.check_time(filter, time)?;
        // What changed in a gap left no event to undo.
        if let Some(gap) = view.gaps().iter().rfind(|gap| time < record::time(gap.end_unix_nanos)) {
            return Err(Refusal::HistoryUnavailable { time, oldest: record::time(gap.end_unix_nanos) }.into());
        }
        let (mut past, mut position) =
            (Self { changed: HashSet::new(), found: BTreeMap::new() }, view.revision_at(time)?);
        let started = Instant::now();
        while position < now.number() {
            // The caller has had its error by now.
            if started.elapsed() > TIMEOUT {
                return Err(Unavailable::Overloaded.into());
            }
            let (events, end) = view.events_after(position, "")?;
            let changes = events.iter().filter(|it| it.revision.number() <= now.number()).flat_map(|it| &it.allocation);
            for change in changes.filter(|change| Some(&change.subject().space) == filter.space.as_ref()) {
                // The first change to an owner knows what it held.
                if past.changed.insert(change.subject().owner.clone())
                    && let Some(before) = change.before().filter(|before| is_wanted(before))
                {
                    past.found.insert(before.owner.clone(), before.clone());
                    if past.found.len() > most {
                        past.found.pop_last();
                    }
                }
            }
            position = if end > position { end } else { now.number() };
        }
        Ok(past)
    }
}
