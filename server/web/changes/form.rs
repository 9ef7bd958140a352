//! The kinds of change, and the fields of each.

use std::time::SystemTime;

use cidrd::{
    Allocation, Outcome, Pool, Revision,
    wire::{excerpt, listed, string},
};
use serde::Deserialize;

use crate::access::Role;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Reserve,
    Edit,
    Renew,
    Transfer,
    Release,
    CreatePool,
    GrowPool,
    DrainPool,
}

/// Each with its place in a URL, and the word on the button that makes it.
const KINDS: [(Kind, &str, &str); 8] = [
    (Kind::Reserve, "reserve", "Reserve"),
    (Kind::Edit, "edit", "Save"),
    (Kind::Renew, "renew", "Renew"),
    (Kind::Transfer, "transfer", "Hand over"),
    (Kind::Release, "release", "Release"),
    (Kind::CreatePool, "create-pool", "Create"),
    (Kind::GrowPool, "grow-pool", "Grow"),
    (Kind::DrainPool, "drain-pool", "Drain"),
];

/// What a form changes, as it is now.
pub enum Subject {
    Pool(Box<Pool>),
    Allocation(Box<Allocation>),
    None,
}

impl Subject {
    pub fn revision(&self) -> Option<&Revision> {
        match self {
            Self::Pool(pool) => Some(&pool.revision),
            Self::Allocation(held) => Some(&held.revision),
            Self::None => None,
        }
    }
}

macro_rules! values {
    ($($(#[$comment:meta])* $name:ident)+) => {
        /// As they were typed.
        #[derive(Clone, Default, Deserialize)]
        #[serde(default)]
        pub struct Values {
            $($(#[$comment])* pub $name: String,)+
            /// Not empty once the change has been shown and agreed to.
            pub confirm: String,
        }

        impl Values {
            /// Those that are not empty.
            pub fn all(&self) -> Vec<(&'static str, String)> {
                [$((stringify!($name), self.$name.clone()),)+].into_iter().filter(|(_, value)| !value.is_empty()).collect()
            }
        }
    };
}

values! {
    pool owner new_owner block ttl description labels name parent ranges grants gateways revision epoch
    /// When the form was opened, in seconds since 1970.
    seen
}

pub struct Field {
    pub name: &'static str,
    pub label: &'static str,
    pub hint: &'static str,
    pub value: String,
    pub is_required: bool,
    pub has_lines: bool,
    pub choices: &'static [&'static str],
}

impl Kind {
    pub fn parse(path: &str) -> Option<Self> {
        KINDS.iter().find(|it| it.1 == path).map(|it| it.0)
    }

    pub fn path(self) -> &'static str {
        KINDS[self as usize].1
    }

    pub fn button(self) -> &'static str {
        KINDS[self as usize].2
    }

    pub fn role(self) -> Role {
        if matches!(self, Self::CreatePool | Self::GrowPool | Self::DrainPool) { Role::Admin } else { Role::Allocator }
    }

    /// Whether it changes something that exists.
    pub fn has_precondition(self) -> bool {
        !matches!(self, Self::Reserve | Self::CreatePool)
    }

    pub fn title(self, values: &Values) -> String {
        let (pool, owner) = (excerpt(&values.pool), excerpt(&values.owner));
        match self {
            Self::Reserve => format!("Reserve in {pool}"),
            Self::Edit => format!("Edit {owner}"),
            Self::Renew | Self::Transfer | Self::Release => format!("{} {owner}", self.button()),
            Self::CreatePool => "Create a pool".into(),
            Self::GrowPool | Self::DrainPool => format!("{} {pool}", self.button()),
        }
    }

    pub fn fields(self, values: &Values) -> Vec<Field> {
        let all = values.all();
        let optional = |name, label, hint| {
            let value = all.iter().find(|it| it.0 == name).map(|it| it.1.clone()).unwrap_or_default();
            Field { name, label, hint, value, is_required: false, has_lines: false, choices: &[] }
        };
        let needed = |name, label, hint| Field { is_required: true, ..optional(name, label, hint) };
        let ttl = || optional("ttl", "Expires after", "Such as 30d or 12h. If empty, it never expires.");
        let description = || Field { has_lines: true, ..optional("description", "Description", "") };
        let labels = || Field { has_lines: true, ..optional("labels", "Labels", "KEY=VALUE, one on each line.") };
        match self {
            Self::Reserve => vec![
                needed("owner", "Owner", "A name that holds nothing yet, such as a host name."),
                optional(
                    "block",
                    "Address or size",
                    "Such as 10.0.0.9, 10.0.4.0/22 or ipv4/22. If empty, the next free one of each family.",
                ),
                ttl(),
                description(),
                labels(),
            ],
            Self::Edit => vec![description(), labels()],
            Self::Renew => vec![ttl()],
            Self::Transfer => vec![needed("new_owner", "New owner", "A name that holds nothing yet."), ttl()],
            Self::Release => Vec::new(),
            Self::CreatePool => vec![
                needed("name", "Name", ""),
                optional("parent", "Parent", "The pool that the ranges lie in, if any."),
                needed("ranges", "Ranges", "CIDRs, or sizes to take from the parent, such as ipv4/20."),
                Field { choices: &["blocks", "addresses"], ..optional("grants", "It grants", "") },
                optional("gateways", "Gateways", "For a pool of addresses: at most one for each range."),
                description(),
            ],
            Self::GrowPool => vec![needed("ranges", "Ranges to add", "One or more CIDRs.")],
            Self::DrainPool => {
                vec![optional(
                    "ranges",
                    "Ranges to drain",
                    "If empty, the whole pool. What is held stays held, and nothing new is granted.",
                )]
            }
        }
    }
}

impl Values {
    /// With what the subject has now.
    pub fn fill_in(&mut self, kind: Kind, subject: &Subject) {
        let Subject::Allocation(held) = subject else { return };
        if kind == Kind::Edit {
            self.description.clone_from(&held.description);
            let on_one_line = |value| cidrd::cell::write(value).replace('\n', "\\u{a}");
            self.labels = held.labels.iter().map(|(key, value)| format!("{key}={}\n", on_one_line(value))).collect();
        } else if self.ttl.is_empty() {
            self.ttl = string(held.expiry.map(|expiry| humantime::format_duration(expiry.ttl)));
        }
    }

    pub fn mark_as_seen(&mut self, subject: &Subject) {
        (self.revision, self.epoch) = (string(subject.revision()), string(subject.revision().map(Revision::epoch)));
        self.seen = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().to_string();
    }

    /// Replaces a requested size with the blocks that the dry run chose.
    pub fn pin(&mut self, kind: Kind, outcome: &Outcome) {
        match outcome {
            Outcome::Allocate(held) if kind == Kind::Reserve => self.block = listed(held.cidrs()),
            Outcome::CreatePool(saved) => self.ranges = listed(&saved.pool.spec.ranges),
            _ => {}
        }
    }

    /// Those that a form passes on without showing them.
    pub fn carried(&self, kind: Kind) -> Vec<(&'static str, String)> {
        let fields = kind.fields(self);
        self.all().into_iter().filter(|(name, _)| fields.iter().all(|field| field.name != *name)).collect()
    }
}
