//! Key-value labels.

use std::collections::BTreeMap;

/// Labels, sorted by key. Keys follow Kubernetes' rules; values are any text.
// A vector, since a `BTreeMap` spends half a kilobyte on its first entry, and a server holds millions.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Labels(Vec<(String, String)>);

impl Labels {
    /// The value of a label.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.position(key).ok().map(|at| self.0[at].1.as_str())
    }

    /// Sets a label.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<String>) {
        let key = key.into();
        match self.position(&key) {
            Ok(at) => self.0[at].1 = value.into(),
            Err(at) => self.0.insert(at, (key, value.into())),
        }
    }

    /// Keys and values, by key.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Whether there is no label.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `key` is a Kubernetes label key: an optional DNS name and "/", then up to 63 letters,
    /// digits, "-", "_" and "." that start and end with a letter or a digit.
    pub fn is_valid_key(key: &str) -> bool {
        let word = |text: &str, inner: &str| {
            let edge = |c: char| c.is_ascii_alphanumeric();
            text.starts_with(edge) && text.ends_with(edge) && text.chars().all(|c| edge(c) || inner.contains(c))
        };
        let (prefix, name) = key.split_once('/').unwrap_or(("local", key));
        let prefix_is_dns = prefix.len() <= 253 && prefix.split('.').all(|part| word(part, "-"));
        prefix_is_dns && !prefix.contains(char::is_uppercase) && name.len() <= 63 && word(name, "-_.")
    }

    /// Removes a label, if it is there.
    pub fn remove(&mut self, key: &str) {
        self.0.retain(|(found, _)| found != key);
    }

    fn position(&self, key: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(found, _)| found.as_str().cmp(key))
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let sorted: BTreeMap<_, _> = pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        let mut labels = Vec::with_capacity(sorted.len());
        labels.extend(sorted);
        Self(labels)
    }
}

impl From<&Labels> for BTreeMap<String, String> {
    fn from(labels: &Labels) -> Self {
        labels.0.iter().cloned().collect()
    }
}
