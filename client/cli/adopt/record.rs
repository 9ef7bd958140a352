//! Recording a file's entries: every one is checked, and then all are recorded together.

use std::collections::HashMap;

use cidrd::{
    AdoptRequest, Adopted, Allocation, Conflict, Error, Labels, Outcome, Reason, cidr_index::CidrIndex,
    pool_document::add_missing,
};
use futures::{StreamExt, stream};

use super::{
    entry::Entry,
    held::{Held, Holding},
    report::Report,
};
use crate::{
    allocate::warn_of_expiry_in_use,
    bulk::{Bulk, Changes},
    failure::Failure,
    session::{AT_ONCE, Session},
    spreadsheet::Problem,
    terminal::note,
};

/// Each refusal costs a few calls, so the search for them ends here.
const MOST_REFUSALS: usize = 1000;

pub struct Recording<'a> {
    pub session: &'a Session,
    /// What the flags say of every row.
    pub common: &'a AdoptRequest,
    pub held: &'a Held,
}

impl Recording<'_> {
    /// Gives each allocation to `recorded`. Changes nothing if the report has a problem, or gets one.
    ///
    /// The result is an overlap that should have been refused, for [`check_late_overlap`].
    pub async fn run(
        &self,
        mut entries: Vec<Entry>,
        report: &mut Report<'_>,
        mut recorded: impl FnMut(&Entry, Allocation) -> Result<(), Failure>,
    ) -> Result<Option<String>, Failure> {
        let Self { session, common, .. } = *self;
        entries.retain(|entry| self.dropped_block(entry).map(|it| report.problems.push((entry.row, it))).is_none());
        entries.iter().for_each(|entry| self.warn_of_expiry(entry, report));
        if common.refuse_overlap {
            report.problems.extend(overlapping_rows(&entries));
        }
        let file = report.place(None);
        let changes = Changes {
            count: entries.len(),
            operation: Box::new(|at| self.request(&entries[at]).into()),
            place: Box::new(|at| format!("{file}: row {}", entries.get(at).map_or(0, |entry| entry.row))),
        };
        if !report.problems.is_empty() {
            report.problems.extend(self.refusals(&entries).await?);
            report.stop_at_problems()?;
        }
        let bulk = match Bulk::plan_changes(session, changes).await {
            Err(Failure::At(place, error)) if is_about_the_row(&error) => {
                report.problems = self.refusals(&entries).await?;
                return Err(if report.problems.is_empty() { Failure::At(place, error) } else { report.failure() });
            }
            planned => planned?,
        };
        if !bulk.has_transactions() {
            report.problems = self.refusals_one_by_one(&entries).await?;
            report.stop_at_problems()?;
        }
        report.flush();
        let mut late_overlap = None;
        let each = |at: usize, outcome| {
            let Outcome::Adopt(adopted) = outcome else { return Ok(()) };
            // One line for each row, however many others share its address.
            if let Some(overlap) = overlap(&adopted) {
                let others = if adopted.conflicts.len() > 1 { ", and others too" } else { "" };
                note(format_args!("warning: row {}: {overlap}{others}", entries[at].row));
                late_overlap.get_or_insert(overlap);
            }
            warn_of_expiry_in_use(&adopted.allocation);
            recorded(&entries[at], adopted.allocation)
        };
        bulk.run_each(session, "adopting", each).await?;
        if session.dry_run && !bulk.is_atomic() {
            // In a dry run no part sees the parts before it.
            overlapping_rows(&entries).iter().for_each(|(_, overlap)| note(format_args!("warning: {overlap}")));
        }
        Ok(late_overlap.filter(|_| common.refuse_overlap))
    }

    /// Whether the server already has all that the entry says.
    pub fn is_recorded(&self, entry: &Entry) -> bool {
        self.holding(entry).is_some_and(|held| {
            let request = self.request(entry);
            request.blocks == held.blocks
                && request.labels.iter().eq(held.notes.labels())
                && ["", held.notes.description()].contains(&&*request.description)
                && request.ttl.is_none_or(|ttl| Some(ttl) == held.ttl)
        })
    }

    /// Adopting keeps an expiry, and a file that lists an address says that it is in use.
    pub fn warn_of_expiry(&self, entry: &Entry, report: &mut Report) {
        if self.common.ttl.is_none() && self.holding(entry).is_some_and(|held| held.ttl.is_some()) {
            let fix = "`cidrctl update OWNER --no-ttl` prevents that";
            report.warn(entry.row, format!("its owner has an expiry, so the address will be freed; {fix}"));
        }
    }

    fn holding(&self, entry: &Entry) -> Option<&Holding> {
        self.held.get(&entry.key())
    }

    fn dropped_block(&self, entry: &Entry) -> Option<String> {
        let dropped = self.holding(entry)?.blocks.iter().find(|cidr| !entry.blocks.contains(cidr))?;
        Some(format!("{:?} holds {dropped}, which this would drop; add its row, or release it first", entry.owner))
    }

    fn request(&self, entry: &Entry) -> AdoptRequest {
        let mut request = AdoptRequest::new(&*entry.owner, []).space(&*entry.space);
        // The owner may be granted something between the check and the write.
        (request.keep_held, request.refuse_overlap) = (true, self.common.refuse_overlap);
        request.ttl = self.common.ttl;
        let description = Some(entry.notes.description()).filter(|text| !text.is_empty());
        description.unwrap_or(&self.common.description).clone_into(&mut request.description);
        request.labels = self.common.labels.iter().chain(entry.notes.labels()).collect();
        if let Some(held) = self.holding(entry) {
            (request.blocks, request.revision) = (held.blocks.clone(), Some(held.revision.clone()));
            request.labels = added_to(held.notes.labels().collect(), &request.labels);
        }
        add_missing(&mut request.blocks, entry.blocks.iter().copied());
        request
    }

    /// The rows that the server refuses. It names one in each dry run, so the rest are tried again in halves.
    async fn refusals(&self, entries: &[Entry]) -> Result<Vec<Problem>, Failure> {
        let trial = self.session.client.clone().validate_only(true);
        let mut untried = Vec::from_iter(entries.chunks(cidrd::Operation::MOST_IN_A_TRANSACTION).rev());
        let mut refusals = Vec::new();
        while let Some(part) = untried.pop() {
            if refusals.len() == MOST_REFUSALS {
                note(format_args!("the server refused {MOST_REFUSALS} rows, so the rest were not checked"));
                break;
            }
            let Err(error) = trial.transact(part.iter().map(|entry| self.request(entry))).await else { continue };
            let (before, after) = match error.operation().filter(|&at| at < part.len()) {
                Some(at) if is_about_the_row(&error) => {
                    let message = error.to_string();
                    refusals.push((part[at].row, message.trim_start_matches(&format!("operation {at}: ")).to_owned()));
                    (&part[..at], &part[at + 1..])
                }
                None if error.reason() == Reason::LimitExceeded && part.len() > 1 => (&part[..0], part),
                None if error.reason() == Reason::Unimplemented => return self.refusals_one_by_one(entries).await,
                _ => return Err(error.into()),
            };
            let (first, second) = after.split_at(after.len() / 2);
            untried.extend([second, first, before].into_iter().filter(|part| !part.is_empty()));
        }
        Ok(refusals)
    }

    /// For a server from before transactions. It also ignores `refuse_overlap`, but shows the conflict.
    async fn refusals_one_by_one(&self, entries: &[Entry]) -> Result<Vec<Problem>, Failure> {
        let trial = &self.session.client.clone().validate_only(true);
        let tries =
            stream::iter(entries).map(|entry| async move { (entry.row, trial.adopt(self.request(entry)).await) });
        let (mut tries, mut refusals) = (tries.buffered(AT_ONCE), Vec::new());
        while let Some((row, tried)) = tries.next().await {
            let refusal = match tried {
                Ok(adopted) => overlap(&adopted).filter(|_| self.common.refuse_overlap),
                Err(error) if is_about_the_row(&error) => Some(error.to_string()),
                Err(error) => return Err(error.into()),
            };
            refusals.extend(refusal.map(|refusal| (row, refusal)));
        }
        Ok(refusals)
    }
}

fn is_about_the_row(error: &Error) -> bool {
    matches!(error.reason(), Reason::InvalidValue | Reason::LimitExceeded | Reason::BlockTaken)
}

/// Headers have no case, so the column `team` sets an owner's label `Team`, unless either spelling is taken.
fn added_to(mut held: Labels, new: &Labels) -> Labels {
    for (key, value) in new.iter() {
        let is_meant = |other: &&str| other.to_lowercase() == key && new.get(other).is_none();
        let other = held.get(key).is_none().then(|| held.iter().map(|(other, _)| other).find(is_meant)).flatten();
        held.insert(other.unwrap_or(key).to_owned(), value);
    }
    held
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
pub fn check_late_overlap(overlap: Option<String>) -> Result<(), Failure> {
    match overlap {
        Some(overlap) => Err(Failure::Conflict(format!(
            "{overlap}; the server is too old to refuse that and has recorded the conflict, so release one of them"
        ))),
        None => Ok(()),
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
