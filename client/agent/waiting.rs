//! Waiting for something that is away, without filling the log.

use std::{fmt::Display, time::Duration};

use tokio::time::{Instant, sleep};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const REMIND_AFTER: Duration = Duration::from_secs(30);

pub struct Waiting {
    what: String,
    pause: Duration,
    logged: Option<Instant>,
}

impl Waiting {
    pub fn for_(what: impl Into<String>) -> Self {
        Self { what: what.into(), pause: FIRST_PAUSE, logged: None }
    }

    /// Says what is being waited for and why, and pauses: longer each time.
    pub async fn failed(&mut self, error: impl Display) {
        if self.logged.is_none_or(|logged| logged.elapsed() > REMIND_AFTER) {
            tracing::warn!("waiting for {}: {error}", self.what);
            self.logged = Some(Instant::now());
        }
        sleep(self.pause).await;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
    }

    pub fn succeeded(&mut self) {
        if self.logged.take().is_some() {
            tracing::info!("no longer waiting for {}", self.what);
        }
        self.pause = FIRST_PAUSE;
    }

    /// Tries until it works.
    pub async fn until<T, E: Display>(mut self, mut attempt: impl AsyncFnMut() -> Result<T, E>) -> T {
        loop {
            match attempt().await {
                Ok(value) => {
                    self.succeeded();
                    return value;
                }
                Err(error) => self.failed(error).await,
            }
        }
    }
}
