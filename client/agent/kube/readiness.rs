//! Whether the program is ready. Each part that can fail holds a [`Check`] for as long as it runs.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

#[derive(Clone, Default)]
pub struct Readiness(Arc<Counts>);

#[derive(Default)]
struct Counts {
    passing: AtomicUsize,
    failing: AtomicUsize,
}

/// One condition of readiness. It fails at first, and stops counting when it is dropped.
pub struct Check {
    counts: Arc<Counts>,
    passes: bool,
}

impl Readiness {
    pub fn add_check(&self) -> Check {
        self.0.failing.fetch_add(1, SeqCst);
        Check { counts: self.0.clone(), passes: false }
    }

    /// True if something is running, and none of its checks fails.
    pub fn is_ready(&self) -> bool {
        self.0.passing.load(SeqCst) > 0 && self.0.failing.load(SeqCst) == 0
    }
}

impl Check {
    pub fn passes(&self) -> bool {
        self.passes
    }

    pub fn set(&mut self, passes: bool) {
        self.count(passes).fetch_add(1, SeqCst);
        self.count(self.passes).fetch_sub(1, SeqCst);
        self.passes = passes;
    }

    fn count(&self, passes: bool) -> &AtomicUsize {
        if passes { &self.counts.passing } else { &self.counts.failing }
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        self.count(self.passes).fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_ready_only_while_there_are_checks_and_all_pass() {
        let readiness = Readiness::default();
        let (mut first, second) = (readiness.add_check(), readiness.add_check());
        first.set(true);
        assert!(!readiness.is_ready());
        drop(second);
        assert!(readiness.is_ready());
        drop(first);
        assert!(!readiness.is_ready());
    }
}
