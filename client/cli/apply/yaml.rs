//! Parses one file, and says what is wrong with it in its writer's words.

use std::borrow::Cow;

use cidrd::wire::excerpt;
use serde_saphyr::{Error, MessageFormatter, UserMessageFormatter, budget::BudgetBreach};

use super::file::Document;

/// Keys and values, with every alias written out. It leaves 100 for each pool of the largest transaction.
const MOST_VALUES: usize = 5_000_000;

/// Every document of a file. An error follows the file's name.
pub fn parse(text: &str) -> Result<Vec<Document>, String> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: MOST_VALUES,
            max_events: 2 * MOST_VALUES,
            max_aliases: MOST_VALUES,
            max_anchors: MOST_VALUES,
            max_merge_keys: MOST_VALUES,
            max_documents: MOST_VALUES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_VALUES },
        emit_comments: false,
        with_snippet: false,
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        // Through an alias, the value to mend is where the anchor is.
        let number = error.locations().map_or(0, |it| it.defined_location.line());
        let line = usize::try_from(number).ok().and_then(|number| text.lines().nth(number.checked_sub(1)?));
        let blanks = if line.is_some_and(|line| line.contains('\u{a0}')) { "; it has a no-break space" } else { "" };
        match line.map(str::trim) {
            Some(line) if !line.is_empty() => {
                format!(", line {number} ({}): {}{blanks}", excerpt(line), problem(&error))
            }
            _ => format!(": {}", problem(&error)),
        }
    })
}

fn problem(error: &Error) -> Cow<'_, str> {
    match error {
        Error::AliasError { error, .. } => problem(error),
        Error::Unexpected { expected: "sequence start", .. } => "expected a list, such as [a, b]".into(),
        Error::Unexpected { expected: "mapping start", .. } => "expected keys and values, such as {a: b}".into(),
        Error::Unexpected { expected: "string scalar", .. } => {
            "expected a single value; if this is text, put it in quotation marks".into()
        }
        Error::SerdeInvalidType { expected, .. } => format!("expected {expected}").into(),
        Error::NullIntoString { .. } => "a value is missing; for empty text, write \"\"".into(),
        Error::SerdeMissingField { field, .. } => format!("the key {field} is missing").into(),
        Error::SerdeUnknownField { field, expected, .. } => {
            format!("{:?} is not a key here; the keys are {}", excerpt(field), expected.join(", ")).into()
        }
        Error::UnknownAnchor { .. } => "the alias has no anchor before it in the same document".into(),
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => "it is nested too deeply".into(),
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => {
            "with its aliases written out, the file is too large; split it".into()
        }
        _ => UserMessageFormatter.format_message(error),
    }
}
