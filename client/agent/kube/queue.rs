//! A work queue of objects' names. A name is never handed out twice at once, and a change to it is never missed.
//!
//! Each name from `start_next` must be handed back through `done`, `suspend`, `retry` or `park`.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque, hash_map::Entry},
    hash::Hash,
    iter,
    time::Duration,
};

use futures::StreamExt;
use tokio_util::time::DelayQueue;

const LONGEST_BACKOFF: Duration = Duration::from_secs(15);

pub struct Queue<K = String> {
    ready: VecDeque<K>,
    /// For when nothing else is ready. A name that moves to `ready` stays here too, and is skipped.
    low_priority: VecDeque<K>,
    states: HashMap<K, State>,
    failures: HashMap<K, u32>,
    retries: DelayQueue<K>,
    retrying: HashSet<K>,
    /// Grouped by what they wait for, so that one freed block wakes one of each group and not thousands.
    parked: BTreeMap<String, VecDeque<K>>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    LowPriority,
    Ready,
    Running,
    /// Changed while it was running.
    RunAgain,
    Parked,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        let (ready, low_priority, states, failures, retries, retrying, parked) = Default::default();
        Self { ready, low_priority, states, failures, retries, retrying, parked }
    }
}

impl<K: Clone + Eq + Hash> Queue<K> {
    pub fn add(&mut self, name: K) {
        match self.states.get_mut(&name) {
            Some(State::Ready | State::RunAgain) => {}
            Some(state @ State::Running) => *state = State::RunAgain,
            Some(State::LowPriority | State::Parked) | None => {
                self.states.insert(name.clone(), State::Ready);
                self.ready.push_back(name);
            }
        }
    }

    pub fn add_low_priority(&mut self, name: K) {
        if let Entry::Vacant(state) = self.states.entry(name.clone()) {
            state.insert(State::LowPriority);
            self.low_priority.push_back(name);
        }
    }

    /// For a change that must not be missed, and that can wait for the work that has begun.
    pub fn add_behind(&mut self, name: K) {
        if self.states.contains_key(&name) { self.add(name) } else { self.add_low_priority(name) }
    }

    pub fn start_next(&mut self) -> Option<K> {
        let is_waiting = |name: &K| self.states.get(name) == Some(&State::LowPriority);
        let name =
            self.ready.pop_front().or_else(|| iter::from_fn(|| self.low_priority.pop_front()).find(is_waiting))?;
        self.states.insert(name.clone(), State::Running);
        Some(name)
    }

    pub fn done(&mut self, name: K) {
        self.failures.remove(&name);
        self.finish(&name);
    }

    /// For a name that the caller will add again when some outside work ends. Its backoff is kept.
    pub fn suspend(&mut self, name: &K) {
        self.finish(name);
    }

    /// Adds the name again after a pause, which doubles with each failure in a row.
    pub fn retry(&mut self, name: K, first_backoff: Duration) {
        let failures = self.failures.entry(name.clone()).or_default();
        let backoff = first_backoff.saturating_mul(2u32.saturating_pow(*failures)).min(LONGEST_BACKOFF);
        *failures += 1;
        if !self.finish(&name) && self.retrying.insert(name.clone()) {
            self.retries.insert(name, backoff);
        }
    }

    /// Sets the name aside until it is added again, or `wake` reaches it.
    pub fn park(&mut self, name: K, wanted: String) {
        self.failures.remove(&name);
        if !self.finish(&name) {
            self.states.insert(name.clone(), State::Parked);
            self.parked.entry(wanted).or_default().push_back(name);
        }
    }

    /// Wakes up to `count` names of each group, those that have waited longest first.
    pub fn wake(&mut self, count: usize) {
        Vec::from_iter(self.parked.keys().cloned()).iter().for_each(|wanted| self.wake_group(wanted, count));
    }

    pub fn wake_group(&mut self, wanted: &str, count: usize) {
        let Some(group) = self.parked.get_mut(wanted) else { return };
        // A name stays in its group when `add` takes it out of the parked state.
        let still_parked =
            iter::from_fn(|| group.pop_front()).filter(|name| self.states.get(name) == Some(&State::Parked));
        let woken = Vec::from_iter(still_parked.take(count));
        if group.is_empty() {
            self.parked.remove(wanted);
        }
        woken.into_iter().for_each(|name| self.add(name));
    }

    /// Resolves when a retry has become due.
    pub async fn retry_due(&mut self) {
        let Some(due) = self.retries.next().await else { return std::future::pending().await };
        self.retrying.remove(due.get_ref());
        self.add(due.into_inner());
    }

    /// Returns whether the name went straight back into the queue.
    fn finish(&mut self, name: &K) -> bool {
        let again = self.states.remove(name) == Some(State::RunAgain);
        if again {
            self.add(name.clone());
        }
        again
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_change_during_a_run_causes_one_more_run_afterwards() {
        let mut queue = <Queue>::default();
        queue.add("a".into());
        let name = queue.start_next().unwrap();
        queue.add("a".into());
        queue.add("a".into());
        assert_eq!(queue.start_next(), None);
        queue.park(name, "room".into());
        assert_eq!(queue.start_next().as_deref(), Some("a"));
        assert_eq!(queue.start_next(), None);
    }

    #[tokio::test]
    async fn names_of_low_priority_wait_for_all_others() {
        let mut queue = <Queue>::default();
        ["a", "b"].into_iter().for_each(|name| queue.add_low_priority(name.into()));
        ["new", "b"].into_iter().for_each(|name| queue.add(name.into()));
        assert_eq!(Vec::from_iter(iter::from_fn(|| queue.start_next())), ["new", "b", "a"]);
    }

    #[tokio::test]
    async fn waking_takes_the_longest_waiter_of_each_group() {
        let mut queue = <Queue>::default();
        for (name, wanted) in [("a", "x"), ("b", "x"), ("c", "y")] {
            queue.add(name.into());
            let name = queue.start_next().unwrap();
            queue.park(name, wanted.into());
        }
        queue.wake(1);
        assert_eq!(Vec::from_iter(iter::from_fn(|| queue.start_next())), ["a", "c"]);
    }
}
