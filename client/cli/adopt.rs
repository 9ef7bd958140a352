//! `cidrctl adopt`.

use std::path::{Path, PathBuf};

use cidrd::{AdoptRequest, Adopted, Cidr, Reason, wire::Encode};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::{
    Session,
    allocate::Incarnation,
    failure::Failure,
    input,
    output::{counting, json, note},
    spreadsheet::{self, Entry},
};

/// Calls in flight at once, for the server to commit together.
pub const AT_ONCE: usize = 128;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cidrctl adopt router-1 10.32.0.0/24 fd00:10::/64
  cidrctl adopt -f addresses.csv --dry-run

The file has the columns owner and cidr. Any others become labels.")]
pub struct Flags {
    #[arg(required_unless_present = "file", requires = "blocks")]
    owner: Option<String>,
    /// In place of what the owner held
    #[arg(value_name = "CIDR", value_parser = Cidr::parse_block, value_delimiter = ',')]
    blocks: Vec<Cidr>,
    /// A CSV file, or - for stdin
    #[arg(short, long, conflicts_with_all = ["owner", "uid", "revision"])]
    file: Option<PathBuf>,
    /// A label to store
    #[arg(long, value_name = "KEY=VALUE", value_parser = input::label)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    incarnation: Incarnation,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    if let Some(path) = &flags.file {
        return adopt_file(session, path, &flags.label).await;
    }
    let mut request = AdoptRequest::new(flags.owner.unwrap_or_default(), flags.blocks).space(&session.space);
    request.labels = flags.label.into_iter().collect();
    (request.revision, request.uid) = (flags.incarnation.revision(), flags.incarnation.uid);
    let adopted = session.client.adopt(request).await?;
    warn_of_conflicts(&adopted);
    session.note_dry_run();
    session.out.allocation(&adopted.allocation)
}

fn warn_of_conflicts(adopted: &Adopted) {
    for conflict in &adopted.conflicts {
        note(format_args!(
            "warning: {:?} overlaps {}, which {:?} holds",
            adopted.allocation.owner, conflict.cidr, conflict.owner
        ));
    }
}

async fn adopt_file(session: &Session, path: &Path, labels: &[(String, String)]) -> Result<(), Failure> {
    let (entries, mut problems) = spreadsheet::read(&input::read_text(path)?);
    let bar = counting("checking", entries.len());
    let checks =
        stream::iter(&entries).map(|entry| check(session, entry, labels)).buffered(AT_ONCE).inspect(|_| bar.inc(1));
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
    adopted.iter().for_each(warn_of_conflicts);
    if session.dry_run {
        warn_of_overlapping_rows(&entries);
    }
    session.note_dry_run();
    let allocations: Vec<_> = adopted.into_iter().map(|adopted| adopted.allocation).collect();
    session.out.allocations(
        &allocations,
        || json!({"allocations": Vec::from_iter(allocations.iter().map(|it| json(&it.encode())))}),
    )
}

/// The request for an entry, or what is wrong with it.
async fn check(
    session: &Session,
    entry: &Entry,
    labels: &[(String, String)],
) -> Result<Result<AdoptRequest, String>, Failure> {
    let attempt = async {
        let mut request = AdoptRequest::new(&entry.owner, []).space(&session.space);
        // The owner may be granted something between this check and the write.
        request.keep_held = true;
        if let Some(held) = session.client.get_allocation(&session.space, &entry.owner).await? {
            if let Some(dropped) = held.cidrs().find(|cidr| !entry.blocks.contains(cidr)) {
                return Ok(Err(format!(
                    "{:?} holds {dropped}, which this would drop; add its row, or release it first",
                    entry.owner
                )));
            }
            (request.blocks, request.labels, request.revision) =
                (held.cidrs().collect(), held.labels.clone(), Some(held.revision));
        }
        crate::pool::add(&mut request.blocks, entry.blocks.iter().copied());
        let given = labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        for (key, value) in given.chain(entry.labels.iter()) {
            // Headers have no case, and a label that the owner has keeps its own.
            let held = request.labels.iter().map(|(held, _)| held).find(|held| held.eq_ignore_ascii_case(key));
            request.labels.insert(held.unwrap_or(key).to_owned(), value);
        }
        session.client.clone().validate_only(true).adopt(request.clone()).await.map(|_| Ok(request))
    };
    match attempt.await {
        Err(error) if matches!(error.reason(), Reason::InvalidValue | Reason::LimitExceeded) => {
            Ok(Err(error.to_string()))
        }
        outcome => Ok(outcome?),
    }
}

/// In a dry run the server sees each row alone.
fn warn_of_overlapping_rows(entries: &[Entry]) {
    let mut earlier = cidrd::cidr_index::CidrIndex::default();
    for entry in entries {
        for &block in &entry.blocks {
            if let Some((other, row)) = earlier.overlapping(block).next() {
                note(format_args!("warning: {block} of row {} overlaps {other} of row {row}", entry.row));
            }
            earlier.insert(block, entry.row);
        }
    }
}
