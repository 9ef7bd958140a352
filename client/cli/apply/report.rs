//! The changes, for people and for scripts.

use std::collections::BTreeMap;

use cidrd::{
    AdoptRequest, Allocation, Cidr, Labels, PoolSpec, SavedPool,
    pool_document::{setting, values::size_text},
    wire::{listed, string},
};
use serde::Serialize;

use super::{changes::Changes, declared::Key, mark, pools, reservations};
use crate::{failure::Failure, session::Session, tables, terminal::escaped};

#[derive(Serialize)]
pub struct Report<'a> {
    pools: Vec<Item<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    reservations: Vec<Item<'a>>,
}

#[derive(Serialize)]
struct Item<'a> {
    space: &'a str,
    /// Of a reservation, its owner.
    name: &'a str,
    action: Action,
    changes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Created,
    Updated,
    Unchanged,
    Deleted,
    Kept,
    Refused,
}

impl Action {
    fn text(self, is_done: bool) -> &'static str {
        let (done, foreseen) = match self {
            Self::Created => ("created", "would be created"),
            Self::Updated => ("updated", "would be updated"),
            Self::Unchanged => ("unchanged", "would stay"),
            Self::Deleted => ("deleted", "would be deleted"),
            Self::Kept => ("kept", "would be kept"),
            Self::Refused => ("refused", "would be refused"),
        };
        if is_done { done } else { foreseen }
    }
}

impl<'a> Report<'a> {
    /// `saved` has what the server made of the pools, if it was asked.
    pub fn new(changes: &Changes<'a>, saved: &BTreeMap<Key, SavedPool>) -> Self {
        let item = |(space, name): &'a Key, (action, changes)| Item { space, name, action, changes };
        let spec = |key| saved.get(key).map(|saved| &saved.pool.spec);
        Self {
            pools: changes.pools.iter().map(|step| item(step.key, pool(&step.action, spec(step.key)))).collect(),
            reservations: changes.reservations.iter().map(|step| item(step.key, reservation(&step.action))).collect(),
        }
    }

    /// Leaves out what is unchanged, and counts the rest.
    pub fn keep_differences(&mut self) -> usize {
        self.pools.retain(|item| item.action != Action::Unchanged);
        self.reservations.retain(|item| item.action != Action::Unchanged);
        self.pools.len() + self.reservations.len()
    }

    pub fn show(&self, session: &Session, is_done: bool) -> Result<(), Failure> {
        let lines = |kind, item: &Item| {
            let space = if item.space == session.space { String::new() } else { format!(" in space {}", item.space) };
            let head = escaped(&format!("{kind} {} {}{space}", item.name, item.action.text(is_done)));
            item.changes.iter().fold(head + "\n", |text, change| text + "  " + &escaped(change) + "\n")
        };
        let pools = self.pools.iter().map(|item| lines("pool", item));
        let text = || pools.chain(self.reservations.iter().map(|item| lines("reservation", item))).collect();
        session.out.show(text, || serde_json::json!(self))
    }
}

fn pool(action: &pools::Action, saved: Option<&PoolSpec>) -> (Action, Vec<String>) {
    let unmarked = |spec: &PoolSpec| {
        let mut spec = spec.clone();
        spec.labels = mark::without(&spec.labels);
        spec
    };
    match action {
        pools::Action::Create(request) => {
            let spec = unmarked(saved.unwrap_or(&request.spec));
            let settings = PoolSpec::default().differences(&spec).into_iter();
            let mut lines = Vec::from_iter(settings.map(|field| format!("{field}: {}", setting(&spec, field))));
            if saved.is_none() && !request.carve.is_empty() {
                lines.push(format!("carve: {}", listed(request.carve.iter().map(size_text))));
            }
            (Action::Created, lines)
        }
        pools::Action::Update(before, request) => {
            let after = saved.unwrap_or(&request.spec);
            let mut lines = tables::differences(&unmarked(before), &unmarked(after));
            lines.extend(change("made by", made_by(&before.labels), made_by(&after.labels)));
            (Action::Updated, lines)
        }
        pools::Action::Unchanged => (Action::Unchanged, Vec::new()),
        pools::Action::Delete(_) => (Action::Deleted, Vec::new()),
        pools::Action::Keep(reason) => (Action::Kept, vec![format!("the file no longer names it, but {reason}")]),
    }
}

fn reservation(action: &reservations::Action) -> (Action, Vec<String>) {
    let of_held = |it: &Allocation| settings(it.cidrs().collect(), &it.labels, &it.description);
    let of_wanted = |it: &AdoptRequest| settings(it.blocks.clone(), &it.labels, &it.description);
    match action {
        reservations::Action::Create(wanted) => {
            let given = of_wanted(wanted).into_iter().filter(|(_, value)| !value.is_empty());
            (Action::Created, given.map(|(name, value)| format!("{name}: {value}")).collect())
        }
        reservations::Action::Update(held, wanted) => {
            let pairs = of_held(held).into_iter().zip(of_wanted(wanted));
            let mut lines =
                Vec::from_iter(pairs.filter_map(|((name, before), (_, after))| change(name, before, after)));
            lines.extend(change(
                "ttl",
                string(held.expiry.map(|it| humantime::format_duration(it.ttl))),
                String::new(),
            ));
            lines.extend(change("made by", made_by(&held.labels), made_by(&wanted.labels)));
            (Action::Updated, lines)
        }
        reservations::Action::Unchanged | reservations::Action::InUse => (Action::Unchanged, Vec::new()),
        reservations::Action::Refuse(reason) => (Action::Refused, vec![reason.clone()]),
        reservations::Action::Keep(held) => {
            let blocks = listed(held.cidrs());
            (Action::Kept, vec![format!("the file no longer names it; release it once {blocks} is out of use")])
        }
    }
}

fn settings(mut blocks: Vec<Cidr>, labels: &Labels, description: &str) -> [(&'static str, String); 3] {
    blocks.sort();
    let labels = Vec::from_iter(mark::without(labels).iter().map(|(key, value)| format!("{key}={value}"))).join(",");
    [("blocks", listed(blocks)), ("labels", labels), ("description", description.to_owned())]
}

fn made_by(labels: &Labels) -> String {
    string(labels.get(mark::LABEL))
}

fn change(name: &str, before: String, after: String) -> Option<String> {
    let shown = |text: &str| if text.is_empty() { "none".to_owned() } else { text.to_owned() };
    (before != after).then(|| format!("{name}: {} -> {}", shown(&before), shown(&after)))
}
