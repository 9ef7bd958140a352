//! ListForecasts.

use std::{collections::HashMap, mem::take};

use cidrd::{Pool, proto, wire::Encode};

use super::{
    context::Context,
    error::Error,
    history::latest,
    lists::pool_page,
    load::LargeReply,
    paging::{Pager, Position},
    query::parse_filter,
};
use crate::{
    ledger::{MOST_DAYS, Period, Refusal},
    store::{
        history::{View, record::Gap},
        record,
    },
};

pub async fn list(
    mut context: Context,
    mut request: proto::ListForecastsRequest,
) -> Result<proto::ListForecastsResponse, Error> {
    let mut pager = Pager::new(take(&mut request.page_size), &take(&mut request.page_token), &request)?;
    let proto::ListForecastsRequest { space, all_spaces, pool, selector, days, .. } = request;
    let filter =
        parse_filter(&context.scope, &proto::WatchRequest { space, all_spaces, pool, selector, ..Default::default() })?;
    let days = if days == 0 { MOST_DAYS } else { days };
    if !Period::DAYS.contains(&days) {
        let problem = format!("{days} is not from {} to {MOST_DAYS}", Period::DAYS.start());
        return Err(Refusal::invalid("days", problem).into());
    }
    let named = filter.space.clone().zip(filter.pool.clone());
    named.iter().try_for_each(|(space, pool)| context.scope.check_pool(space, pool))?;

    // Whoever has the lock has seen no later revision than the one that is read next.
    let mut trends = context.shared.trends.clone().lock_owned().await;
    let ((log, now), epoch) = context
        .run(move |ledger, _, now| {
            named.iter().try_for_each(|(space, pool)| ledger.get_pool(space, pool).map(drop))?;
            Ok((ledger.log().clone(), now))
        })
        .await?;
    let revision = pager.revision.get_or_insert_with(|| log.revision().clone()).clone();
    log.check_epoch(&revision)?;
    let reply = proto::ListForecastsResponse { revision: revision.number(), epoch, ..Default::default() };
    context.reserve(LargeReply::PAGE).await?;
    let (views, wanted) = (context.engine.history(), revision.clone());
    let read = move |_: &_| {
        let has_all = trends.catch_up(&latest(&views, log.revision())?, &wanted, log.revision(), now)?;
        Ok::<_, Error>((trends, has_all, latest(&views, log.revision())?))
    };
    let (trends, has_all, view) = context.off_thread(read).await??;
    if !has_all {
        return Ok(proto::ListForecastsResponse {
            next_page_token: pager.token(&revision, pager.start.clone()),
            ..reply
        });
    }

    let (page, _) = pool_page(&context, &pager, filter.into()).await?;
    let next = page.end.map(|key| pager.token(&revision, Position { key, ..Position::default() }));
    let forecast = move |_: &_| {
        let gap = |gap: &Gap| record::time(gap.start_unix_nanos)..record::time(gap.end_unix_nanos);
        let (gaps, trimmed) = (Vec::from_iter(view.gaps().iter().map(gap)), trimmed_until(&view, &page.pools));
        let mut forecasts = Vec::new();
        for pool in &page.pools {
            let trimmed = trimmed.get(&(&*pool.spec.space, &*pool.spec.name)).copied().unwrap_or_default();
            let period = Period { now, days, since: record::time(trimmed.max(view.since_unix_nanos())), gaps: &gaps };
            forecasts.extend(pool.usage.iter().map(|usage| trends.growth.forecast(pool, usage, &period).encode()));
        }
        forecasts
    };
    let forecasts = context.off_thread(forecast).await?;
    Ok(proto::ListForecastsResponse { forecasts, next_page_token: next.unwrap_or_default(), ..reply })
}

/// By space and name, the time of the latest event that history has lost about each of these pools, which are in order.
fn trimmed_until<'a>(view: &'a View, pools: &[Pool]) -> HashMap<(&'a str, &'a str), u64> {
    let [first, last] = [pools.first(), pools.last()].map(|pool| pool.map(|it| (&*it.spec.space, &*it.spec.name)));
    let mut until = HashMap::<_, u64>::new();
    for (space, pool, nanos) in view.trimmed_times().filter(|it| (first..=last).contains(&Some((it.0, it.1)))) {
        let latest = until.entry((space, pool)).or_default();
        *latest = nanos.max(*latest);
    }
    until
}
