//! Draws each result that has a target, as a share of what that allows.

use crate::report::Row;

const LEFT: f64 = 330.0;
/// The width of a share of 1.
const UNIT: f64 = 220.0;
const LINE: usize = 22;

pub fn draw(rows: &[Row]) -> String {
    let x = |strain: f64| LEFT + UNIT * strain.min(2.0);
    let bars = rows.iter().filter_map(|row| {
        let [middle, one_end, other_end] = [row.ratio(), row.ratios[0], *row.ratios.last()?].map(|it| row.strain(it));
        Some((row, middle?, x(one_end?), x(other_end?)))
    });
    let bars: Vec<_> = bars
        .zip((50..).step_by(LINE))
        .map(|((row, strain, from, to), y)| {
            let (colour, width) = (if strain > 1.0 { "#d9822b" } else { "#3b82c4" }, x(strain) - LEFT);
            format!(
                "<g transform='translate(0 {y})'><text x='322' y='4' text-anchor='end'>{}</text>\
                 <rect x='{LEFT}' y='-7' width='{width:.0}' height='14' fill='{colour}'/>\
                 <path d='M{from:.0} 0H{to:.0}' stroke='#222'/><text x='780' y='4'>{:.2}, target {}</text></g>\n",
                row.work,
                row.ratio(),
                row.target
            )
        })
        .collect();
    let (height, target) = (50 + LINE * bars.len(), x(1.0));
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='910' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='20' font-weight='bold'>Cost as a share of what the target allows (shorter is better)</text>\n\
         <text x='{target}' y='30' text-anchor='middle'>target</text>\n{}\
         <path d='M{target} 35V{height}' stroke='#222' stroke-dasharray='4'/>\n</svg>\n",
        bars.concat()
    )
}
