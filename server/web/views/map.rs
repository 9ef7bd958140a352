//! The map of a pool. Each cell is a link: to its holder, to its child pool, or one level further in.

use cidrd::{
    Cidr, Family, OUT_OF_SCOPE, PoolSpec,
    proto::{self, CellState},
    wire::{decode_cidr, parse_given},
};

use crate::{
    service::Error,
    web::{
        links::{Links, with_query},
        page::Link,
        rows::block,
        visit::Visit,
    },
};

const COLUMNS: usize = 16;
const WINDOWS_SHOWN: usize = 12;
/// Ranges share a window if each is still at least this part of it.
const SHARED_BITS: u8 = 7;
const LONGEST_NAME: usize = 32;

/// Each state's class in the style, its sign, and its words.
const STATES: [(CellState, &str, &str, &str); 9] = [
    (CellState::Free, "free", "", "free"),
    (CellState::Held, "held", "●", "held"),
    (CellState::PartlyHeld, "partly", "◐", "partly held"),
    (CellState::Child, "child", "▸", "child pool"),
    (CellState::Cooling, "cooling", "~", "cooling"),
    (CellState::Draining, "draining", "↓", "draining"),
    (CellState::Excluded, "excluded", "×", "excluded"),
    (CellState::Conflict, "conflict", "!", "conflict"),
    (CellState::Outside, "outside", "", "not in this pool"),
];

pub struct Map {
    pub window: String,
    pub cell_length: u8,
    /// The pool's ranges, as far as they do not share a window.
    pub windows: Vec<Link>,
    pub zoom_out: String,
    /// Each with its first address.
    pub rows: Vec<(String, Vec<Cell>)>,
    pub legend: Vec<Cell>,
}

#[derive(Clone)]
pub struct Cell {
    pub class: &'static str,
    pub sign: &'static str,
    /// Its `text` says what the cell is.
    pub link: Link,
}

impl Map {
    pub async fn read(visit: &Visit, links: &Links, spec: &PoolSpec, asked: &str) -> Result<Self, Error> {
        let (windows, own) = (windows(spec), links.pool(&spec.name));
        let window =
            parse_given("map", asked, decode_cidr)?.or(windows.first().copied()).ok_or_else(Error::incomplete)?;
        let request =
            proto::GetMapRequest { space: spec.space.clone(), pool: spec.name.clone(), window: window.to_string() };
        let proto::GetMapResponse { cells: found, .. } = visit.call(request).await?;
        let zoom = |to: Cidr| with_query(&own, &[("map", &to.to_string())]);
        let mut cells = Vec::new();
        for it in &found {
            let cidr = cidrd::wire::parse("cidr", &it.cidr)?;
            cells.push((cidr, cell(links, it, cidr, zoom)));
        }
        let top = windows.iter().find(|top| top.contains(window)).filter(|&&top| top != window);
        let out = top.and_then(|&top| Cidr::around(window.address(), level_above(spec, top, window)));
        let row = |row: &[(Cidr, Cell)]| (row[0].0.address().to_string(), row.iter().map(|it| it.1.clone()).collect());
        let shown = STATES.iter().filter(|(state, ..)| found.iter().any(|it| it.state() == *state));
        Ok(Self {
            window: window.to_string(),
            cell_length: cells.first().map_or(0, |it| it.0.prefix_length()),
            windows: windows
                .iter()
                .take(WINDOWS_SHOWN)
                .filter(|_| windows.len() > 1)
                .map(|&it| Link::new(it, zoom(it)))
                .collect(),
            zoom_out: out.map(zoom).unwrap_or_default(),
            rows: cells.chunks(COLUMNS).map(row).collect(),
            legend: shown
                .map(|&(_, class, sign, words)| Cell { class, sign, link: Link::new(words, String::new()) })
                .collect(),
        })
    }
}

fn cell(links: &Links, found: &proto::MapCell, cidr: Cidr, zoom: impl Fn(Cidr) -> String) -> Cell {
    let state = found.state();
    let (_, class, sign, words) = STATES.into_iter().find(|it| it.0 == state).unwrap_or(STATES[STATES.len() - 1]);
    // Owners differ most at their ends.
    let cut = found.name.chars().count().saturating_sub(LONGEST_NAME);
    let name = String::from_iter((cut > 0).then_some('…').into_iter().chain(found.name.chars().skip(cut)));
    let who = match (state, found.more) {
        _ if name.is_empty() => String::new(),
        (CellState::Child, false) => format!(" {name}"),
        (CellState::Child, true) => format!(" {name} has part of it"),
        (CellState::Conflict, _) => format!(" between {name} and another"),
        (_, false) => format!(" by {name}"),
        (_, true) => format!(" by {name} and others"),
    };
    let is_whole = found.covered && found.name != OUT_OF_SCOPE;
    let href = match state {
        CellState::Outside => String::new(),
        CellState::Child if is_whole => links.pool(&found.name),
        CellState::Held if is_whole => links.view("allocation", &[("address", &block(cidr))]),
        _ if cidr.is_single_address() => links.view("search", &[("q", &block(cidr))]),
        _ => zoom(cidr),
    };
    Cell { class, sign, link: Link::new(format!("{}: {words}{who}", block(cidr)), href) }
}

/// Where the map starts: one window for a family's ranges if they lie close together, or else one for each.
fn windows(spec: &PoolSpec) -> Vec<Cidr> {
    let of_family = |family: Family| {
        let mut ranges = Vec::from_iter(spec.ranges.iter().copied().filter(|range| range.family() == family));
        ranges.sort();
        let largest = ranges.iter().map(|range| range.prefix_length()).min().unwrap_or_default();
        let around = (largest.saturating_sub(SHARED_BITS)..=largest).rev();
        let mut around = around.filter_map(|length| Cidr::around(ranges.first()?.address(), length));
        around.find(|window| ranges.iter().all(|&range| window.contains(range))).map_or(ranges.clone(), |it| vec![it])
    };
    Family::ALL.iter().copied().flat_map(of_family).collect()
}

/// The length of the window that one zooms in from to reach `window`.
fn level_above(spec: &PoolSpec, top: Cidr, window: Cidr) -> u8 {
    let usual = spec.prefix_length(top.family());
    let inward = |&length: &u8| Some(if (length + 1..=length + 8).contains(&usual) { usual } else { length + 8 });
    let levels = std::iter::successors(Some(top.prefix_length()), inward);
    levels.take_while(|&length| length < window.prefix_length()).last().unwrap_or(top.prefix_length())
}
