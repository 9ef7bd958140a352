//! What a file or a folder declares, checked as far as it can be without the server.

use std::{
    collections::{BTreeMap, btree_map},
    fmt, fs, io,
    path::{Path, PathBuf},
    rc::Rc,
};

use cidrd::{
    Cidr,
    pool_document::PoolDocument,
    wire::{decode_space, excerpt, given},
};
use serde_saphyr::Spanned;

use super::{
    file::{Document, Reservation},
    mark, yaml,
};
use crate::{failure::Failure, input};

/// A space, and a pool's name or an owner.
pub type Key = (String, String);

pub fn key(space: &str, name: &str) -> Key {
    (space.to_owned(), name.to_owned())
}

#[derive(Clone)]
pub struct Place {
    file: Rc<str>,
    line: u64,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.file, self.line)
    }
}

pub struct Entry<T> {
    pub value: T,
    pub place: Place,
    /// How many of its kind stand before it.
    pub position: usize,
}

#[derive(Default)]
pub struct Declared {
    pub name: Option<String>,
    pub pools: BTreeMap<Key, Entry<PoolDocument>>,
    pub reservations: BTreeMap<Key, Entry<Reservation>>,
    /// Whether it has a list at all. An empty one is meant; a file without any is more likely a failed template.
    has_list: bool,
    problems: Vec<String>,
}

impl Declared {
    /// `space` is for the entries that name none.
    pub fn read(path: &Path, space: &str) -> Result<Self, Failure> {
        let mut declared = Self::default();
        for path in files(path)? {
            let file = shown(&path).into();
            match yaml::parse(&input::read_text(&path)?) {
                Ok(documents) => documents.into_iter().for_each(|document| declared.add(document, &file, space)),
                Err(problem) => declared.problems.push(format!("{file}{problem}")),
            }
        }
        // The server would refuse these too, but one at a time and without their lines.
        let overlaps = declared.overlapping_siblings(|_, pool| &pool.ranges);
        declared.problems.extend(overlaps);
        if !declared.problems.is_empty() {
            Err(Failure::Input(declared.problems))
        } else if !declared.has_list {
            let hint = if path.is_dir() { " in files that end in .yaml or .yml" } else { "" };
            Err(Failure::input(format!("{}: it declares no pools{hint}", shown(path))))
        } else {
            Ok(declared)
        }
    }

    fn add(&mut self, document: Document, file: &Rc<str>, default_space: &str) {
        let place = |at: serde_saphyr::Location| Place { file: file.clone(), line: at.line() };
        let space = |named: &Option<String>| decode_space(named.as_deref().unwrap_or(default_space));
        self.has_list |= document.pools.is_some() || document.reservations.is_some();
        if let Some(Spanned { value, referenced, .. }) = document.name {
            let problem = self.set_name(value.trim()).err();
            self.problems.extend(problem.map(|problem| format!("{}: {problem}", place(referenced))));
        }
        for Spanned { value: mut pool, referenced, .. } in document.pools.into_iter().flatten() {
            let (key, place) = (key(&space(&pool.space), pool.name.trim()), place(referenced));
            (pool.space, pool.parent) = (Some(key.0.clone()), pool.parent.as_deref().and_then(given));
            self.problems.extend(own_label(&pool.labels, &place));
            self.problems.extend(insert(&mut self.pools, "pool", key, pool, place));
        }
        for Spanned { value: reservation, referenced, .. } in document.reservations.into_iter().flatten() {
            let (key, place) = (key(&space(&reservation.space), reservation.owner.trim()), place(referenced));
            self.problems.extend(own_label(&reservation.labels, &place));
            let problem = match reservation.blocks[..] {
                _ if key.1.is_empty() => Some("the owner is empty"),
                [_] => None,
                [a, b] if a.family() != b.family() => None,
                _ => Some("blocks must have one address or CIDR, or one of each family"),
            };
            self.problems.extend(problem.map(|problem| format!("{place}: {problem}")));
            self.problems.extend(insert(&mut self.reservations, "reservation", key, reservation, place));
        }
    }

    fn set_name(&mut self, name: &str) -> Result<(), String> {
        if !(1..=63).contains(&name.len()) || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
            return Err(format!(
                "the name {:?} must be 1 to 63 letters, digits, \"-\", \"_\" and \".\"",
                excerpt(name)
            ));
        }
        match self.name.get_or_insert_with(|| name.to_owned()) {
            earlier if earlier == name => Ok(()),
            earlier => Err(format!("the name {name} differs from {earlier} before it; apply each plan by itself")),
        }
    }

    /// A problem for each range that lies in one of a sibling's.
    pub fn overlapping_siblings<'a>(&'a self, ranges_of: impl Fn(&Key, &'a PoolDocument) -> &'a [Cidr]) -> Vec<String> {
        let (mut ranges, mut problems) = (Vec::new(), Vec::new());
        for (key @ (space, name), pool) in &self.pools {
            let own = ranges_of(key, &pool.value).iter();
            ranges.extend(own.map(|&range| ((space, &pool.value.parent), range, name, pool)));
        }
        ranges.sort_by_key(|&(parent, range, _, pool)| (parent, range, pool.position));
        for siblings in ranges.chunk_by(|a, b| a.0 == b.0) {
            let mut outer = &siblings[0];
            for inner @ (_, range, name, pool) in siblings {
                if !outer.1.contains(*range) {
                    outer = inner;
                } else if outer.2 != *name {
                    problems.push(format!("{}: {range} of pool {name} overlaps pool {}", pool.place, outer.2));
                }
            }
        }
        problems
    }
}

/// Returns the problem, if the key is taken.
fn insert<T>(entries: &mut BTreeMap<Key, Entry<T>>, kind: &str, key: Key, value: T, place: Place) -> Option<String> {
    let position = entries.len();
    match entries.entry(key) {
        btree_map::Entry::Occupied(first) => {
            Some(format!("{place}: {kind} {} stands twice; the first is in {}", first.key().1, first.get().place))
        }
        btree_map::Entry::Vacant(slot) => {
            slot.insert(Entry { value, place, position });
            None
        }
    }
}

fn own_label(labels: &BTreeMap<String, String>, place: &Place) -> Option<String> {
    labels.contains_key(mark::LABEL).then(|| format!("{place}: apply sets the label {}; leave it out", mark::LABEL))
}

fn shown(path: &Path) -> String {
    if path == Path::new("-") { "stdin".into() } else { path.display().to_string() }
}

/// The file itself, or a folder's YAML files at any depth.
fn files(path: &Path) -> Result<Vec<PathBuf>, Failure> {
    let unreadable = |path: &Path, error| Failure::input(format!("cannot read {}: {error}", path.display()));
    if path == Path::new("-") || !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let list = || fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
    let mut entries = list().map_err(|error| unreadable(path, error))?;
    entries.retain(|entry| !entry.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")));
    entries.sort();
    let mut found = Vec::new();
    for entry in entries {
        // A broken link is an error, since --prune would take whatever is behind it for removed.
        if fs::metadata(&entry).map_err(|error| unreadable(&entry, error))?.is_dir() {
            found.extend(files(&entry)?);
        } else if entry.extension().is_some_and(|it| it.eq_ignore_ascii_case("yaml") || it.eq_ignore_ascii_case("yml"))
        {
            found.push(entry);
        }
    }
    Ok(found)
}
