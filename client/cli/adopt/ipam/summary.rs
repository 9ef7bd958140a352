//! What became of a file's rows.

use std::collections::BTreeSet;

use cidrd::wire::listed;

use super::source::Contents;

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Added,
    Changed,
    Unchanged,
    LeftOut,
}

#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    contents: Contents,
    added: usize,
    changed: usize,
    unchanged: usize,
    left_out: usize,
    spaces: BTreeSet<String>,
}

impl Summary {
    pub fn new(contents: Contents, left_out: usize) -> Self {
        Self { contents, added: 0, changed: 0, unchanged: 0, left_out, spaces: BTreeSet::new() }
    }

    pub fn count(&mut self, space: &str, effect: Effect) {
        *match effect {
            Effect::Added => &mut self.added,
            Effect::Changed => &mut self.changed,
            Effect::Unchanged => &mut self.unchanged,
            Effect::LeftOut => &mut self.left_out,
        } += 1;
        if effect != Effect::LeftOut && !self.spaces.contains(space) {
            self.spaces.insert(space.to_owned());
        }
    }

    pub fn text(&self) -> String {
        let Self { contents, added, changed, unchanged, left_out, spaces } = self;
        let contents = match contents {
            Contents::Prefixes => "prefixes",
            Contents::Addresses => "addresses",
            Contents::Ranges => "ranges",
        };
        let spaces = if spaces.is_empty() { String::new() } else { format!("; space(s) {}", listed(spaces)) };
        format!("{contents}: {added} added, {changed} changed, {unchanged} unchanged, {left_out} left out{spaces}")
    }
}
