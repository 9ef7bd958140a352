//! What a file wants each owner to hold. A file can have a million rows, so these are kept small.

use std::{
    collections::{HashMap, HashSet, hash_map},
    rc::Rc,
};

use cidrd::{Cidr, Labels};

/// An owner in its space.
pub type Key = (Rc<str>, Rc<str>);

/// The rows of one owner.
pub struct Entry {
    /// The first of them.
    pub row: usize,
    pub space: Rc<str>,
    pub owner: Rc<str>,
    pub blocks: Vec<Cidr>,
    pub notes: Notes,
}

/// One entry for each owner, in the order that they came.
#[derive(Default)]
pub struct Entries {
    list: Vec<Entry>,
    positions: HashMap<Key, usize>,
}

/// A description and labels in one piece of memory, about a fifth of what [`Labels`] takes.
#[derive(Clone)]
pub struct Notes(Box<[u8]>);

/// One copy of each name.
#[derive(Default)]
pub struct Names(HashSet<Rc<str>>);

impl Entry {
    pub fn key(&self) -> Key {
        (self.space.clone(), self.owner.clone())
    }

    fn merge(&mut self, next: Self) -> Result<(), String> {
        let owner = &next.owner;
        for block in next.blocks {
            match self.blocks.iter().find(|other| other.family() == block.family()) {
                None => self.blocks.push(block),
                Some(&same) if same == block => {}
                Some(other) => {
                    return Err(format!(
                        "{block} is a second {} block for {owner:?}, after {other}; give it an owner of its own",
                        block.family()
                    ));
                }
            }
        }
        self.notes = self.notes.merged(&next.notes).map_err(|[what, above, here]| {
            format!("{what} of {owner:?} is {here:?} here and {above:?} above; make them the same, or leave one empty")
        })?;
        Ok(())
    }
}

impl Entries {
    /// Fails if it contradicts an earlier row of its owner.
    pub fn add(&mut self, entry: Entry) -> Result<(), String> {
        match self.positions.entry(entry.key()) {
            hash_map::Entry::Occupied(at) => self.list[*at.get()].merge(entry),
            hash_map::Entry::Vacant(slot) => {
                slot.insert(self.list.len());
                self.list.push(entry);
                Ok(())
            }
        }
    }

    pub fn into_vec(self) -> Vec<Entry> {
        self.list
    }
}

impl Notes {
    /// Never part of UTF-8.
    const SEPARATOR: u8 = 0xff;

    pub fn new(description: &str, labels: &Labels) -> Self {
        let texts = [description].into_iter().chain(labels.iter().flat_map(|(key, value)| [key, value]));
        Self(Vec::from_iter(texts.map(str::as_bytes)).join(&Self::SEPARATOR).into())
    }

    pub fn description(&self) -> &str {
        self.texts().next().unwrap_or_default()
    }

    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut texts = self.texts().skip(1);
        std::iter::from_fn(move || texts.next().zip(texts.next()))
    }

    /// Both together, or else what they differ in, with this one's value and the other's.
    pub fn merged(&self, other: &Self) -> Result<Self, [String; 3]> {
        let description = match (self.description(), other.description()) {
            ("", text) | (text, "") => text,
            (ours, theirs) if ours == theirs => ours,
            (ours, theirs) => return Err(["the description", ours, theirs].map(str::to_owned)),
        };
        let ours: Labels = self.labels().collect();
        let difference = |(key, theirs)| Some([key, ours.get(key).filter(|&ours| ours != theirs)?, theirs]);
        match other.labels().find_map(difference) {
            Some(difference) => Err(difference.map(str::to_owned)),
            None => Ok(Self::new(description, &self.labels().chain(other.labels()).collect())),
        }
    }

    fn texts(&self) -> impl Iterator<Item = &str> {
        self.0.split(|&byte| byte == Self::SEPARATOR).map(|text| str::from_utf8(text).expect("it was packed from text"))
    }
}

impl Names {
    pub fn get(&mut self, name: &str) -> Rc<str> {
        self.0.get(name).cloned().unwrap_or_else(|| {
            let name = Rc::<str>::from(name);
            self.0.insert(name.clone());
            name
        })
    }
}
