//! `cidrctl adopt -f`: every row is checked before any is recorded.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
};

use cidrd::{
    AdoptRequest, Adopted, DEFAULT_SPACE, Reason,
    cidr_index::CidrIndex,
    pool_document::add_missing,
    wire::{Encode, listed},
};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::{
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
            Ok(request) => requests.push(request),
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

    let bar = counting("adopting", requests.len());
    let adoptions = stream::iter(requests).map(|request| session.client.adopt(request)).buffered(AT_ONCE);
    let adopted: Vec<_> = adoptions.inspect_ok(|_| bar.inc(1)).try_collect().await.inspect_err(|_| {
        note("some rows may have been adopted; it is safe to run the command again");
    })?;
    drop(bar);
    let columns: BTreeSet<_> = entries.iter().flat_map(|entry| entry.labels.iter()).map(|(key, _)| key).collect();
    if !columns.is_empty() {
        note(format_args!("these columns become labels: {}", listed(columns)));
    }
    adopted.iter().for_each(warn_of_conflicts);
    if session.dry_run {
        // In a dry run the server sees each row alone.
        overlapping_rows(&entries).iter().for_each(|(_, overlap)| note(format_args!("warning: {overlap}")));
    }
    session.note_dry_run();
    let allocations: Vec<_> = adopted.into_iter().map(|adopted| adopted.allocation).collect();
    session.out.allocations(
        &allocations,
        || json!({"allocations": Vec::from_iter(allocations.iter().map(|it| json(&it.encode())))}),
    )
}

pub fn warn_of_conflicts(adopted: &Adopted) {
    for conflict in &adopted.conflicts {
        let holder = if conflict.owner.is_empty() {
            "someone outside your scope".into()
        } else {
            format!("{:?}", conflict.owner)
        };
        note(format_args!("warning: {:?} overlaps {}, which {holder} holds", adopted.allocation.owner, conflict.cidr));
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
        session.client.clone().validate_only(true).adopt(request.clone()).await.map(|_| Ok(request))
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
