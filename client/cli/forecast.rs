//! `cidrctl forecast`.

use cidrd::{
    Filter, Forecast, Outlook, Selector, proto,
    wire::{Encode, string},
};

use crate::{failure::Failure, input, listing::Listing, output::json, session::Session, tables};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cidrctl forecast\n  cidrctl forecast --pool pods --days 14")]
pub struct Flags {
    /// Only this pool
    #[arg(long, value_parser = input::name)]
    pool: Option<String>,
    /// Only the pools that this label selector matches
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// How many days of history to go by
    #[arg(long, value_name = "N", default_value_t = 90, value_parser = clap::value_parser!(u32).range(7..=90))]
    days: u32,
    /// Look in every space
    #[arg(short = 'A', long)]
    all_spaces: bool,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let mut filter = if flags.all_spaces { Filter::all_spaces() } else { Filter::space(&session.space) };
    (filter.pool, filter.selector) = (flags.pool, flags.selector.unwrap_or_default());
    let mut list = session.client.forecasts(&filter, flags.days).await?;
    list.items.sort_by_key(|forecast| (forecast.outlook, forecast.full_time.is_none(), forecast.full_time));
    let mut listing =
        Listing::new(session.out.format, "forecasts", "[SPACE] POOL FAMILY BLOCK FREE PER-DAY DAYS FULL-ON")
            .all_spaces(flags.all_spaces);
    list.items.iter().try_for_each(|forecast| listing.push(|| row(forecast), || json(&forecast.encode())))?;
    let (revision, epoch) = (list.revision.number(), list.revision.epoch().to_owned());
    listing.finish(json(&proto::ListForecastsResponse { revision, epoch, ..Default::default() }))
}

fn row(forecast: &Forecast) -> Vec<String> {
    let full_on = match (forecast.outlook, forecast.full_time) {
        (_, Some(time)) => tables::time(time).chars().take_while(|&c| c != 'T').collect(),
        (Outlook::Growing, None) => "not in 100 years".into(),
        (Outlook::Full, _) => "full now".into(),
        (outlook, _) => outlook.as_str().replace('-', " "),
    };
    let per_day = |rate: f64| {
        if rate == 0.0 {
            "0".into()
        } else if (0.01..1e9).contains(&rate.abs()) {
            format!("{rate:+.2}")
        } else {
            format!("{rate:+.1e}")
        }
    };
    vec![
        forecast.space.clone(),
        forecast.pool.clone(),
        forecast.family.to_string(),
        format!("/{}", forecast.prefix_length),
        tables::count(&forecast.free),
        string(forecast.blocks_per_day.map(per_day)),
        forecast.days.to_string(),
        full_on,
    ]
}
