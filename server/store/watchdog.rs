//! Ends the process when sled hangs or panics.
//!
//! If sled's own thread fails to write, as on a full disk, every later flush can wait for
//! ever. Nothing can be served then, and only a restart helps.

use std::{
    panic,
    path::PathBuf,
    sync::{Arc, Mutex, Once, Weak},
    thread,
    time::{Duration, Instant},
};

use super::StoreError;

const LIMIT: Duration = Duration::from_secs(60);

/// When the write under way began.
pub struct Watchdog(Arc<Mutex<Weak<Instant>>>);

impl Watchdog {
    pub fn start(path: PathBuf) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(report_panics_of_sled);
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

/// sled meets some damage with a panic, and on one of its own threads that would leave the others waiting.
fn report_panics_of_sled() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !panic.location().is_some_and(|place| place.file().contains("/sled-0.")) {
            return usual(panic);
        }
        let damage = StoreError::Damaged(format!("sled says: {}", panic.payload_as_str().unwrap_or_default()));
        tracing::error!("if the disk is full, make room and start cidrd again. Otherwise {damage}");
        std::process::exit(1);
    }));
}
