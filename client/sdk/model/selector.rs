//! Kubernetes label selectors, in the syntax that kubectl takes.

use std::{collections::BTreeSet, fmt, str::FromStr};

use crate::{
    Labels,
    model::text::{excerpt, serde_as_text},
};

/// Requirements on labels, such as `env=prod,rack in (a,b),!spot`. The empty selector matches everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Selector(Vec<Requirement>);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Requirement {
    key: String,
    test: Test,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Test {
    Exists,
    Absent,
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Above(i64),
    Below(i64),
}

/// Why some text is not a selector.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "{requirement:?} {problem}; write key, !key, key=value, key!=value, key in (a,b), key notin (a,b), key>1 or key<1"
)]
pub struct SelectorError {
    requirement: String,
    problem: &'static str,
}

impl Selector {
    /// Whether the labels meet every requirement.
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, test }| {
            let value = labels.get(key);
            let number = || value?.parse::<i64>().ok();
            match test {
                Test::Exists => value.is_some(),
                Test::Absent => value.is_none(),
                Test::In(values) => value.is_some_and(|value| values.contains(value)),
                Test::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
                Test::Above(bound) => number().is_some_and(|number| number > *bound),
                Test::Below(bound) => number().is_some_and(|number| number < *bound),
            }
        })
    }

    /// The label keys that the requirements are about.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|requirement| requirement.key.as_str())
    }

    /// The number of requirements. A selector with more is more specific.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether this selector matches everything.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_list = false;
        let requirements = text.split(|c| {
            in_list = (in_list || c == '(') && c != ')';
            c == ',' && !in_list
        });
        let parse = |text: &str| {
            Requirement::parse(text.trim())
                .map_err(|problem| SelectorError { requirement: excerpt(text.trim()), problem })
        };
        requirements.map(parse).collect::<Result<_, _>>().map(Self)
    }
}

fn is_syntax(c: char) -> bool {
    c.is_whitespace() || "=!<>(),".contains(c)
}

impl Requirement {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (key, test) = match text.strip_prefix('!') {
            Some(key) => (key.trim(), Test::Absent),
            None => {
                let (key, rest) = text.split_at(text.find(is_syntax).unwrap_or(text.len()));
                (key, Test::parse(rest.trim())?)
            }
        };
        if !Labels::is_valid_key(key) {
            return Err("has no valid label key");
        }
        Ok(Self { key: key.to_owned(), test })
    }
}

impl Test {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let value = |text: &str| match text.trim() {
            // Quotes would be taken literally, and so match nothing without a word of warning.
            text if text.contains(|c| is_syntax(c) || "\"'".contains(c)) => {
                Err("has a space, a quote or an operator in its value")
            }
            text => Ok(text.to_owned()),
        };
        let list = |text: &str| {
            let inner = text.trim().strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
            inner.ok_or("needs its values in parentheses")?.split(',').map(value).collect::<Result<_, _>>()
        };
        let number = |text: &str| text.trim().parse().map_err(|_| "needs a whole number");
        if text.is_empty() {
            Ok(Self::Exists)
        } else if let Some(rest) = text.strip_prefix("==").or(text.strip_prefix('=')) {
            Ok(Self::In([value(rest)?].into()))
        } else if let Some(rest) = text.strip_prefix("!=") {
            Ok(Self::NotIn([value(rest)?].into()))
        } else if let Some(rest) = text.strip_prefix("in") {
            list(rest).map(Self::In)
        } else if let Some(rest) = text.strip_prefix("notin") {
            list(rest).map(Self::NotIn)
        } else if let Some(rest) = text.strip_prefix('>') {
            number(rest).map(Self::Above)
        } else if let Some(rest) = text.strip_prefix('<') {
            number(rest).map(Self::Below)
        } else {
            Err("has no known operator")
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined = |values: &BTreeSet<String>| Vec::from_iter(values.iter().map(String::as_str)).join(",");
        for (at, Requirement { key, test }) in self.0.iter().enumerate() {
            f.write_str(if at == 0 { "" } else { "," })?;
            match test {
                Test::Exists => write!(f, "{key}"),
                Test::Absent => write!(f, "!{key}"),
                Test::In(values) if values.len() == 1 => write!(f, "{key}={}", joined(values)),
                Test::NotIn(values) if values.len() == 1 => write!(f, "{key}!={}", joined(values)),
                Test::In(values) => write!(f, "{key} in ({})", joined(values)),
                Test::NotIn(values) => write!(f, "{key} notin ({})", joined(values)),
                Test::Above(bound) => write!(f, "{key}>{bound}"),
                Test::Below(bound) => write!(f, "{key}<{bound}"),
            }?;
        }
        Ok(())
    }
}

serde_as_text!(Selector);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_matches_as_in_kubernetes() {
        let labels = Labels::from_iter([("example.com/rack", "a"), ("cores", "64"), ("blank", "")]);
        for (text, matches) in [
            ("", true),
            ("example.com/rack = a", true),
            ("example.com/rack==b", false),
            ("example.com/rack in (b, a),cores>32", true),
            ("example.com/rack notin (a,b)", false),
            ("zone!=x,zone notin (y,z),!zone", true),
            ("zone", false),
            ("blank=", true),
            ("cores<64", false),
            ("example.com/rack>1", false),
        ] {
            let selector: Selector = text.parse().unwrap();
            assert_eq!(selector.matches(&labels), matches, "{text}");
            assert_eq!(selector.to_string().parse(), Ok(selector));
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in ["a=b,", "=b", "a b", "a in b", "a in (b", "a=b=c", "a>x", "!a=b", "a=\"b\"", "a: b"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
