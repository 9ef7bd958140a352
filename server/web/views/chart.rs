//! A pool's use over time, as the points of a line in a box of 100 by 100.

use cidrd::{Usage, text::count};

pub struct Chart {
    pub title: String,
    /// Empty with less than two days to show.
    pub points: String,
    pub top: String,
    pub period: String,
    /// The same in words.
    pub summary: String,
}

impl Chart {
    pub fn new(usage: &Usage, levels: &[f64]) -> Self {
        let usable = &(&usage.total - &usage.excluded) - &usage.draining;
        let highest = levels.iter().copied().fold(1.0, f64::max);
        // Against the size of a pool that is nearly empty, any line would be flat.
        let top = (highest * 2.0).ceil().min(usable.to_f64()).max(highest);
        let days = levels.len().saturating_sub(1);
        let point = |(at, level): (usize, &f64)| {
            format!("{:.1},{:.1}", 100.0 * at as f64 / days as f64, 100.0 - 100.0 * level / top)
        };
        let [first, last] = [levels.first(), levels.last()].map(|level| number(level.copied().unwrap_or_default()));
        let unit = if usage.prefix_length == usage.family.width() {
            "addresses".into()
        } else {
            format!("/{} blocks", usage.prefix_length)
        };
        let period = if days == 1 { "1 day".into() } else { format!("{days} days") };
        Self {
            title: format!("{} {unit} in use", usage.family),
            points: if days == 0 {
                String::new()
            } else {
                Vec::from_iter(levels.iter().enumerate().map(point)).join(" ")
            },
            top: number(top),
            summary: match days {
                0 => format!("{last} of {} now. A line appears after the pool's first day.", count(&usable)),
                _ => format!("From {first} to {last} of {} in {period}.", count(&usable)),
            },
            period,
        }
    }
}

fn number(blocks: f64) -> String {
    count(&(blocks.ceil() as u128).into())
}
