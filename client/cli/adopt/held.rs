//! What owners hold before a file is recorded.

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
    time::Duration,
};

use cidrd::{Allocation, Cidr, Filter, Reason, Revision};
use futures::{StreamExt, TryStreamExt, stream};

use super::entry::{Key, Notes};
use crate::{
    failure::Failure,
    session::{AT_ONCE, Session},
};

/// Up to this many are asked for one by one, so that a short file does not download a large space.
const SINGLE_QUESTIONS: usize = 1000;

pub type Held = HashMap<Key, Holding>;

pub struct Holding {
    pub blocks: Vec<Cidr>,
    pub notes: Notes,
    pub ttl: Option<Duration>,
    pub revision: Revision,
}

pub enum Question {
    Owner(Rc<str>),
    Address(Cidr),
}

/// At least the allocations that answer these questions, each of which comes with its space.
pub async fn read(session: &Session, questions: impl Iterator<Item = (Rc<str>, Question)>) -> Result<Held, Failure> {
    let (mut questions, mut held) = (questions.fuse(), Held::new());
    let mut keep = |space: &Rc<str>, allocation: Allocation| {
        let holding = Holding {
            blocks: allocation.cidrs().collect(),
            notes: Notes::new(&allocation.description, &allocation.labels),
            ttl: allocation.expiry.map(|expiry| expiry.ttl),
            revision: allocation.revision,
        };
        held.insert((space.clone(), allocation.owner.into()), holding);
    };
    let first = Vec::from_iter(questions.by_ref().take(SINGLE_QUESTIONS + 1));
    if first.len() <= SINGLE_QUESTIONS {
        let mut answers = stream::iter(&first).map(|(space, it)| answer(session, space, it)).buffered(AT_ONCE);
        while let Some((space, allocations)) = answers.try_next().await? {
            allocations.into_iter().for_each(|allocation| keep(space, allocation));
        }
    } else {
        let mut spaces = BTreeSet::new();
        spaces.extend(first.into_iter().chain(questions).map(|(space, _)| space));
        for space in spaces {
            let list = session.client.list_allocations(&Filter::space(&*space)).await?;
            list.items.into_iter().for_each(|allocation| keep(&space, allocation));
        }
    }
    Ok(held)
}

async fn answer<'a>(
    session: &Session,
    space: &'a Rc<str>,
    question: &Question,
) -> Result<(&'a Rc<str>, Vec<Allocation>), Failure> {
    let found = match question {
        Question::Owner(owner) => session.client.get_allocation(space, owner).await.map(Vec::from_iter),
        Question::Address(address) => session.client.lookup(space, *address, None).await.map(|list| list.items),
    };
    match found {
        // Such a name holds nothing. The dry run reports it, with its row.
        Err(error) if matches!(error.reason(), Reason::InvalidValue | Reason::LimitExceeded) => Ok((space, Vec::new())),
        found => Ok((space, found?)),
    }
}
