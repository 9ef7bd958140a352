//! Many changes at once: in one transaction if the server takes it, and otherwise in parts.

use cidrd::{Client, Error, Operation, Outcome, Reason};
use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    failure::Failure,
    session::{AT_ONCE, Session},
    terminal::{counting, note},
};

/// Adoptions or releases, by index. Each is made only when it is sent, so that a million need little memory.
pub struct Changes<'a> {
    pub count: usize,
    pub operation: Box<dyn Fn(usize) -> Operation + 'a>,
    /// Names an operation in an error.
    pub place: Box<dyn Fn(usize) -> String + 'a>,
}

/// Changes that have passed a dry run.
pub struct Bulk<'a> {
    changes: Changes<'a>,
    /// The size of each transaction. `None` if the server has no transactions.
    parts: Option<Vec<usize>>,
}

impl<'a> Bulk<'a> {
    pub async fn plan(
        session: &Session,
        operations: &'a [Operation],
        place: &'a dyn Fn(usize) -> String,
    ) -> Result<Self, Failure> {
        let operation = Box::new(|at: usize| operations[at].clone());
        Self::plan_changes(session, Changes { count: operations.len(), operation, place: Box::new(place) }).await
    }

    /// Changes nothing, and says so now if the changes will not be atomic.
    pub async fn plan_changes(session: &Session, changes: Changes<'a>) -> Result<Self, Failure> {
        let trial = session.client.clone().validate_only(true);
        let (mut parts, mut start, mut most) = (Vec::new(), 0, Operation::MOST_IN_A_TRANSACTION);
        let bar = counting("checking", changes.count);
        while start < changes.count {
            let size = most.min(changes.count - start);
            // Only the server knows how large the records and the results are.
            match trial.transact((start..start + size).map(&changes.operation)).await {
                Ok(_) => {
                    parts.push(size);
                    start += size;
                    bar.inc(size as u64);
                }
                Err(error) if error.reason() == Reason::LimitExceeded && error.operation().is_none() && size > 1 => {
                    most = size.div_ceil(2);
                }
                Err(error) if error.reason() == Reason::Unimplemented => {
                    drop(bar);
                    note(
                        "warning: the server is too old for transactions, so this is not atomic; if it stops, run it again",
                    );
                    return Ok(Self { changes, parts: None });
                }
                Err(error) => {
                    drop(bar);
                    note("nothing was changed");
                    return Err(located(error, start, &changes.place));
                }
            }
        }
        drop(bar);
        warn_of_parts(parts.len());
        Ok(Self { changes, parts: Some(parts) })
    }

    pub fn has_transactions(&self) -> bool {
        self.parts.is_some()
    }

    pub fn is_atomic(&self) -> bool {
        self.parts.as_ref().is_some_and(|parts| parts.len() <= 1)
    }

    /// Returns the outcome of each operation.
    pub async fn run(&self, session: &Session, doing: &'static str) -> Result<Vec<Outcome>, Failure> {
        let mut outcomes = Vec::with_capacity(self.changes.count);
        let keep = |_, outcome| {
            outcomes.push(outcome);
            Ok(())
        };
        self.run_each(session, doing, keep).await?;
        Ok(outcomes)
    }

    /// Gives `each` the index and the outcome of each operation, in order.
    ///
    /// If `each` fails, as it does when stdout is closed, the changes are still all made.
    pub async fn run_each(
        &self,
        session: &Session,
        doing: &'static str,
        mut each: impl FnMut(usize, Outcome) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let Changes { count: total, operation, place } = &self.changes;
        let (bar, mut result) = (counting(doing, *total), Ok(()));
        let mut tell = |at, outcome| {
            if result.is_ok() {
                result = each(at, outcome);
            }
        };
        let Some(parts) = &self.parts else {
            let calls = stream::iter(0..*total).map(|at| async move {
                let outcome = alone(&session.client, operation(at)).await;
                outcome.map(|outcome| (at, outcome)).map_err(|error| Failure::At(place(at), error))
            });
            let mut calls = calls.buffered(AT_ONCE).inspect_err(|_| {
                note("some of the changes may have been made; it is safe to run the command again");
            });
            while let Some((at, outcome)) = calls.try_next().await? {
                bar.suspend(|| tell(at, outcome));
                bar.inc(1);
            }
            return result;
        };
        let mut start = 0;
        for &size in parts {
            match session.client.transact((start..start + size).map(operation)).await {
                Ok(part) => bar.suspend(|| (start..).zip(part).for_each(|(at, outcome)| tell(at, outcome))),
                Err(error) => {
                    let state = match (start, error.is_unavailable()) {
                        _ if session.dry_run => "nothing was changed".into(),
                        (0, false) => "nothing was changed".into(),
                        (0, true) if self.is_atomic() => "either all of the changes were made, or none".into(),
                        (_, false) => format!("the first {start} of {total} changes were made"),
                        (_, true) => format!("{start} of {total} changes were made, and perhaps the next {size}"),
                    };
                    note(format_args!("{state}; it is safe to run the command again"));
                    return Err(located(error, start, place));
                }
            }
            start += size;
            bar.inc(size as u64);
        }
        result
    }
}

pub fn warn_of_parts(parts: usize) {
    if parts > 1 {
        note(format_args!(
            "warning: this is too large for one transaction, so it works in {parts} parts; if it stops, run it again"
        ));
    }
}

fn located(error: Error, start: usize, place: &dyn Fn(usize) -> String) -> Failure {
    match error.operation() {
        Some(index) => Failure::At(place(start + index), error),
        None => error.into(),
    }
}

async fn alone(client: &Client, operation: Operation) -> Result<Outcome, Error> {
    match operation {
        Operation::Adopt(request) => client.adopt(request).await.map(Outcome::Adopt),
        Operation::Release(request) => client.release(request).await.map(Outcome::Release),
        _ => unreachable!("only adopt and release work in bulk"),
    }
}
