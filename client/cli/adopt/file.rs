//! `cidrctl adopt -f`: every row is checked, and then all are recorded together.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
};

use cidrd::{
    AdoptRequest, Adopted, Conflict, DEFAULT_SPACE, Operation, Outcome, Reason,
    cidr_index::CidrIndex,
    pool_document::add_missing,
    wire::{Encode, listed},
};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::{
    allocate::warn_of_expiry_in_use,
    bulk::Bulk,
    failure::Failure,
    input,
    output::json,
    session::{AT_ONCE, Session},
    spreadsheet::{self, Entry, Problem},
    terminal::{counting, note},
};

/// `common` has what the flags say of every row.
pub async fn run(session: &Session, path: &Path, common: &AdoptRequest) -> Result<(), Failure> {
    let (entries, mut problems) = spreadsheet::read(&input::read_text(path)?, &session.space);
    problems.extend(misplaced_rows(session, &entries).await?);
    if common.refuse_overlap {
        problems.extend(overlapping_rows(&entries));
    }
    let bar = counting("checking", entries.len());
    let checks =
        stream::iter(&entries).map(|entry| check(session, entry, common)).buffered(AT_ONCE).inspect(|_| bar.inc(1));
    let mut requests = Vec::new();
    for (entry, checked) in entries.iter().zip(checks.try_collect::<Vec<_>>().await?) {
        match checked {
            Ok(request) => requests.push(Operation::from(request)),
            Err(problem) => problems.push((entry.row, problem)),
        }
    }
    drop(bar);
    if !problems.is_empty() {
        problems.sort();
        note("nothing was adopted");
        return Err(Failure::Input(
            problems.iter().map(|(row, problem)| format!("{}: row {row}: {problem}", path.display())).collect(),
        ));
    }

    let row = |at: usize| format!("{}: row {}", path.display(), entries.get(at).map_or(0, |entry| entry.row));
    let bulk = Bulk::plan(session, &requests, &row).await?;
    let outcomes = bulk.run(session, "adopting").await?.into_iter();
    let adopted: Vec<_> = outcomes.filter_map(|it| if let Outcome::Adopt(it) = it { Some(it) } else { None }).collect();
    let columns: BTreeSet<_> = entries.iter().flat_map(|entry| entry.labels.iter()).map(|(key, _)| key).collect();
    if !columns.is_empty() {
        note(format_args!("these columns become labels: {}", listed(columns)));
    }
    adopted.iter().for_each(warn_of_conflicts);
    adopted.iter().for_each(|adopted| warn_of_expiry_in_use(&adopted.allocation));
    for (row, address) in entries.iter().flat_map(|entry| &entry.maskless_networks) {
        note(format_args!(
            "warning: row {row}: {address} looks like a network, but has no mask, so it is one address; write its length after a /"
        ));
    }
    if session.dry_run && !bulk.is_atomic() {
        // In a dry run no part sees the parts before it.
        overlapping_rows(&entries).iter().for_each(|(_, overlap)| note(format_args!("warning: {overlap}")));
    }
    session.note_dry_run();
    let allocations: Vec<_> = adopted.iter().map(|adopted| adopted.allocation.clone()).collect();
    session.out.allocations(
        &allocations,
        || json!({"allocations": Vec::from_iter(allocations.iter().map(|it| json(&it.encode())))}),
    )?;
    check_late_overlaps(common.refuse_overlap, &adopted)
}

pub fn warn_of_conflicts(adopted: &Adopted) {
    adopted.conflicts.iter().for_each(|conflict| note(format_args!("warning: {}", describe(adopted, conflict))));
}

/// Its first conflict.
pub fn overlap(adopted: &Adopted) -> Option<String> {
    adopted.conflicts.first().map(|conflict| describe(adopted, conflict))
}

fn describe(adopted: &Adopted, conflict: &Conflict) -> String {
    let holder =
        if conflict.owner.is_empty() { "someone outside your scope".into() } else { format!("{:?}", conflict.owner) };
    format!("{:?} overlaps {}, which {holder} holds", adopted.allocation.owner, conflict.cidr)
}

/// On a server that ignores `refuse_overlap`, a grant can come between the dry run and the change.
pub fn check_late_overlaps(refuse_overlap: bool, adopted: &[Adopted]) -> Result<(), Failure> {
    match adopted.iter().find_map(overlap).filter(|_| refuse_overlap) {
        Some(overlap) => Err(Failure::Conflict(format!(
            "{overlap}; the server is too old to refuse that and has recorded the conflict, so release one of them"
        ))),
        None => Ok(()),
    }
}

/// A block that lands in the wrong space is granted again in the right one. So a row's space must be a known one.
async fn misplaced_rows(session: &Session, entries: &[Entry]) -> Result<Vec<Problem>, Failure> {
    let elsewhere: Vec<_> = entries.iter().filter(|entry| entry.space != session.space).collect();
    if elsewhere.is_empty() {
        return Ok(Vec::new());
    }
    let spaces: BTreeSet<_> =
        session.client.list_pools(None).await?.items.into_iter().map(|it| it.spec.space).collect();
    let problem = |Entry { row, space, .. }: &Entry| {
        let problem = if session.space != DEFAULT_SPACE {
            format!("its space is {space:?}, but --space is {:?}; leave --space out, or split the file", session.space)
        } else if !spaces.contains(space) {
            format!("the space {space:?} has no pool; create one first, or rename the column if it is a label")
        } else {
            return None;
        };
        Some((*row, problem))
    };
    Ok(elsewhere.into_iter().filter_map(problem).collect())
}

/// The request for an entry, or what is wrong with it.
async fn check(
    session: &Session,
    entry: &Entry,
    common: &AdoptRequest,
) -> Result<Result<AdoptRequest, String>, Failure> {
    let attempt = async {
        let mut request = AdoptRequest::new(&entry.owner, []).space(&entry.space);
        // The owner may be granted something between this check and the write.
        (request.keep_held, request.refuse_overlap) = (true, common.refuse_overlap);
        (request.ttl, request.description) = (common.ttl, common.description.clone());
        if let Some(held) = session.client.get_allocation(&entry.space, &entry.owner).await? {
            if let Some(dropped) = held.cidrs().find(|cidr| !entry.blocks.contains(cidr)) {
                return Ok(Err(format!(
                    "{:?} holds {dropped}, which this would drop; add its row, or release it first",
                    entry.owner
                )));
            }
            (request.blocks, request.labels, request.revision) =
                (held.cidrs().collect(), held.labels.clone(), Some(held.revision));
        }
        add_missing(&mut request.blocks, entry.blocks.iter().copied());
        for (key, value) in common.labels.iter().chain(entry.labels.iter()) {
            // Headers have no case, and a label that the owner has keeps its own.
            let held = request.labels.iter().map(|(held, _)| held).find(|held| held.eq_ignore_ascii_case(key));
            request.labels.insert(held.unwrap_or(key).to_owned(), value);
        }
        let tried = session.client.clone().validate_only(true).adopt(request.clone()).await;
        // An older server ignores `refuse_overlap`, but shows the conflict.
        tried.map(|tried| overlap(&tried).filter(|_| common.refuse_overlap).map_or(Ok(request), Err))
    };
    match attempt.await {
        Err(error) if matches!(error.reason(), Reason::InvalidValue | Reason::LimitExceeded | Reason::BlockTaken) => {
            Ok(Err(error.to_string()))
        }
        outcome => Ok(outcome?),
    }
}

fn overlapping_rows(entries: &[Entry]) -> Vec<Problem> {
    let (mut spaces, mut overlaps) = (HashMap::<_, CidrIndex<_>>::new(), Vec::new());
    for entry in entries {
        let earlier = spaces.entry(&entry.space).or_default();
        for &block in &entry.blocks {
            if let Some((other, row)) = earlier.overlapping(block).next() {
                overlaps.push((entry.row, format!("{block} of row {} overlaps {other} of row {row}", entry.row)));
            }
            earlier.insert(block, entry.row);
        }
    }
    overlaps
}
