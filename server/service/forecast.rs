//! ListForecasts.

use std::{mem::take, ops::Range, time::SystemTime};

use cidrd::{Forecast, Pool, Revision, Usage, proto, wire::Encode};
use tokio::sync::OwnedMutexGuard;

use super::{
    context::Context,
    error::Error,
    history::latest,
    lists::pool_page,
    load::LargeReply,
    paging::{Pager, Position},
    query::parse_filter,
    trends::Trends,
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

    let (forecaster, revision) = Forecaster::caught_up(&mut context, pager.revision.clone(), named).await?;
    pager.revision = Some(revision.clone());
    let (number, epoch) = (revision.number(), revision.epoch().to_owned());
    let reply = proto::ListForecastsResponse { revision: number, epoch, ..Default::default() };
    let Some(forecaster) = forecaster else {
        let next_page_token = pager.token(&revision, pager.start.clone());
        return Ok(proto::ListForecastsResponse { next_page_token, ..reply });
    };

    let (page, _) = pool_page(&context, &pager, filter.into()).await?;
    let next = page.end.map(|key| pager.token(&revision, Position { key, ..Position::default() }));
    let forecast =
        move |_: &_| forecaster.forecasts(&Vec::from_iter(&page.pools), days).iter().map(Encode::encode).collect();
    let forecasts = context.off_thread(forecast).await?;
    Ok(proto::ListForecastsResponse { forecasts, next_page_token: next.unwrap_or_default(), ..reply })
}

/// The pools' growth, with all of history read.
pub struct Forecaster {
    trends: OwnedMutexGuard<Trends>,
    view: View,
    now: SystemTime,
    gaps: Vec<Range<SystemTime>>,
}

impl Forecaster {
    /// Reads history on towards `wanted`, or else the present, which it returns. It gives `None` if more is left than one
    /// call reads. The pool in `named` must exist. It also reserves the memory for a page.
    pub async fn caught_up(
        context: &mut Context,
        wanted: Option<Revision>,
        named: Option<(String, String)>,
    ) -> Result<(Option<Self>, Revision), Error> {
        // Whoever has the lock has seen no later revision than the one that is read next.
        let mut trends = context.shared.trends.clone().lock_owned().await;
        let ((log, now), _) = context
            .run(move |ledger, _, now| {
                named.iter().try_for_each(|(space, pool)| ledger.get_pool(space, pool).map(drop))?;
                Ok((ledger.log().clone(), now))
            })
            .await?;
        let revision = wanted.unwrap_or_else(|| log.revision().clone());
        log.check_epoch(&revision)?;
        context.reserve(LargeReply::PAGE).await?;
        let views = context.engine.history();
        let read = move |_: &_| {
            let has_all = trends.catch_up(&latest(&views, log.revision())?, &revision, log.revision(), now)?;
            let view = latest(&views, log.revision())?;
            let gap = |gap: &Gap| record::time(gap.start_unix_nanos)..record::time(gap.end_unix_nanos);
            let gaps = view.gaps().iter().map(gap).collect();
            Ok((has_all.then_some(Self { trends, view, now, gaps }), revision))
        };
        context.off_thread(read).await?
    }

    /// One for each family of each pool.
    pub fn forecasts(&self, pools: &[&Pool], days: u32) -> Vec<Forecast> {
        let usages = pools.iter().flat_map(|pool| pool.usage.iter().map(move |usage| (pool, usage)));
        usages.map(|(pool, usage)| self.trends.growth.forecast(pool, usage, &self.period(pool, days))).collect()
    }

    pub fn past_use<'a>(&self, pool: &'a Pool) -> Vec<(&'a Usage, Vec<f64>)> {
        let period = self.period(pool, MOST_DAYS);
        pool.usage.iter().map(|usage| (usage, self.trends.growth.past_use(pool, usage, &period))).collect()
    }

    fn period(&self, Pool { spec, .. }: &Pool, days: u32) -> Period<'_> {
        Period { now: self.now, days, since: self.view.complete_since(&spec.space, &spec.name), gaps: &self.gaps }
    }
}
