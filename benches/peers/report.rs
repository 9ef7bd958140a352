//! The table of results.

use std::fmt;

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

pub struct Row {
    pub work: String,
    pub target: Target,
    /// One for each run, in order of size.
    pub ratios: Vec<f64>,
}

pub struct Report {
    pub rows: Vec<Row>,
}

pub fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values
}

pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let values = sorted(values);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

/// To three digits.
fn figure(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize)
}

impl Row {
    pub fn ratio(&self) -> f64 {
        median(self.ratios.iter().copied())
    }

    /// The share of what the target allows: above 1 is a miss.
    pub fn strain(&self, ratio: f64) -> Option<f64> {
        match self.target {
            Target::AtMost(limit) => Some(ratio / limit),
            Target::AtLeast(limit) => Some(limit / ratio),
            Target::None => None,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(limit) => write!(f, "≤ {limit}"),
            Self::AtLeast(limit) => write!(f, "≥ {limit}"),
            Self::None => Ok(()),
        }
    }
}

impl Report {
    pub fn start() -> Self {
        println!("| work | beside | cidrd | it | ratio (spread) | target |\n|---|---|---|---|---|---|");
        Self { rows: Vec::new() }
    }

    /// Takes cidrd's figure and the other's, from each run.
    pub fn add(&mut self, work: &str, beside: &str, target: Target, runs: impl IntoIterator<Item = (f64, f64)>) {
        let (ours, theirs): (Vec<_>, Vec<_>) = runs.into_iter().unzip();
        let row = Row { work: work.to_owned(), target, ratios: sorted(ours.iter().zip(&theirs).map(|(a, b)| a / b)) };
        let spread = match row.ratios[..] {
            [lowest, .., highest] => format!("{lowest:.2}–{highest:.2}"),
            _ => "one run".into(),
        };
        let verdict = if row.strain(row.ratio()).is_some_and(|strain| strain > 1.0) { " **missed**" } else { "" };
        let (ours, theirs) = (figure(median(ours)), figure(median(theirs)));
        println!("| {work} | {beside} | {ours} | {theirs} | {:.2} ({spread}) | {target}{verdict} |", row.ratio());
        self.rows.push(row);
    }
}
