//! Ends the process when a write hangs.
//!
//! If sled's own thread fails to write a large page, as on a full disk, every later flush waits for
//! ever. Nothing can be served then, and only a restart helps.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
    thread,
    time::{Duration, Instant},
};

const LIMIT: Duration = Duration::from_secs(60);

/// When the write under way began.
pub struct Watchdog(Arc<Mutex<Weak<Instant>>>);

impl Watchdog {
    pub fn start(path: PathBuf) -> Self {
        let write = Arc::<Mutex<Weak<Instant>>>::default();
        let watched = Arc::downgrade(&write);
        thread::spawn(move || {
            while let Some(write) = watched.upgrade() {
                if write.lock().ok().and_then(|began| began.upgrade()).is_some_and(|began| began.elapsed() > LIMIT) {
                    tracing::error!(
                        "a write has hung for {LIMIT:?} in {}; is the disk full or failing?",
                        path.display()
                    );
                    std::process::exit(1);
                }
                thread::sleep(LIMIT / 12);
            }
        });
        Self(write)
    }

    /// The write lasts until the result is dropped.
    pub fn arm(&self) -> Arc<Instant> {
        let began = Arc::new(Instant::now());
        if let Ok(mut write) = self.0.lock() {
            *write = Arc::downgrade(&began);
        }
        began
    }
}
