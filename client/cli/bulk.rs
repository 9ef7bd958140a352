//! Many changes at once: in one transaction if the server takes it, and otherwise in parts.

use cidrd::{Client, Error, Operation, Outcome, Reason};
use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    failure::Failure,
    session::{AT_ONCE, Session},
    terminal::{counting, note},
};

/// Adoptions or releases that have passed a dry run.
pub struct Bulk<'a> {
    operations: &'a [Operation],
    /// Names an operation in an error, by its index.
    place: &'a dyn Fn(usize) -> String,
    /// The size of each transaction. `None` if the server has no transactions.
    parts: Option<Vec<usize>>,
}

impl<'a> Bulk<'a> {
    /// Changes nothing, and says so now if the changes will not be atomic.
    pub async fn plan(
        session: &Session,
        operations: &'a [Operation],
        place: &'a dyn Fn(usize) -> String,
    ) -> Result<Self, Failure> {
        let trial = session.client.clone().validate_only(true);
        let (mut parts, mut start, mut most) = (Vec::new(), 0, Operation::MOST_IN_A_TRANSACTION);
        while start < operations.len() {
            let size = most.min(operations.len() - start);
            // Only the server knows how large the records and the results are.
            match trial.transact(operations[start..start + size].iter().cloned()).await {
                Ok(_) => {
                    parts.push(size);
                    start += size;
                }
                Err(error) if error.reason() == Reason::LimitExceeded && error.operation().is_none() && size > 1 => {
                    most = size.div_ceil(2);
                }
                Err(error) if error.reason() == Reason::Unimplemented => {
                    note(
                        "warning: the server is too old for transactions, so this is not atomic; if it stops, run it again",
                    );
                    return Ok(Self { operations, place, parts: None });
                }
                Err(error) => {
                    note("nothing was changed");
                    return Err(located(error, start, place));
                }
            }
        }
        if parts.len() > 1 {
            note(format_args!(
                "warning: this is too large for one transaction, so it works in {} parts; if it stops, run it again",
                parts.len()
            ));
        }
        Ok(Self { operations, place, parts: Some(parts) })
    }

    pub fn is_atomic(&self) -> bool {
        self.parts.as_ref().is_some_and(|parts| parts.len() <= 1)
    }

    /// Returns the outcome of each operation.
    pub async fn run(&self, session: &Session, doing: &'static str) -> Result<Vec<Outcome>, Failure> {
        let (total, bar) = (self.operations.len(), counting(doing, self.operations.len()));
        let Some(parts) = &self.parts else {
            let calls = stream::iter(self.operations.iter().enumerate()).map(|(at, operation)| async move {
                alone(&session.client, operation).await.map_err(|error| Failure::At((self.place)(at), error))
            });
            return calls.buffered(AT_ONCE).inspect_ok(|_| bar.inc(1)).try_collect().await.inspect_err(|_| {
                note("some of the changes may have been made; it is safe to run the command again");
            });
        };
        let mut outcomes = Vec::with_capacity(total);
        for &size in parts {
            let start = outcomes.len();
            match session.client.transact(self.operations[start..start + size].iter().cloned()).await {
                Ok(part) => outcomes.extend(part),
                Err(error) => {
                    let state = match (start, error.is_unavailable()) {
                        _ if session.dry_run => "nothing was changed".into(),
                        (0, false) => "nothing was changed".into(),
                        (0, true) if self.is_atomic() => "either all of the changes were made, or none".into(),
                        (_, false) => format!("the first {start} of {total} changes were made"),
                        (_, true) => format!("{start} of {total} changes were made, and perhaps the next {size}"),
                    };
                    note(format_args!("{state}; it is safe to run the command again"));
                    return Err(located(error, start, self.place));
                }
            }
            bar.inc(size as u64);
        }
        Ok(outcomes)
    }
}

fn located(error: Error, start: usize, place: &dyn Fn(usize) -> String) -> Failure {
    match error.operation() {
        Some(index) => Failure::At(place(start + index), error),
        None => error.into(),
    }
}

async fn alone(client: &Client, operation: &Operation) -> Result<Outcome, Error> {
    match operation.clone() {
        Operation::Adopt(request) => client.adopt(request).await.map(Outcome::Adopt),
        Operation::Release(request) => client.release(request).await.map(Outcome::Release),
        _ => unreachable!("only adopt and release work in bulk"),
    }
}
