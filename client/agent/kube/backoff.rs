//! Pauses between tries to reach something that is down, and logs why without filling the log.

use std::{fmt::Display, time::Duration};

use tokio::time::{Instant, sleep};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const LOG_INTERVAL: Duration = Duration::from_secs(30);

pub struct Backoff {
    what: String,
    pause: Duration,
    logged: Option<Instant>,
}

impl Backoff {
    pub fn waiting_for(what: impl Into<String>) -> Self {
        Self { what: what.into(), pause: FIRST_PAUSE, logged: None }
    }

    /// Logs a failure, and returns how long to pause: longer each time.
    pub fn pause_after(&mut self, error: impl Display) -> Duration {
        if self.logged.is_none_or(|logged| logged.elapsed() > LOG_INTERVAL) {
            tracing::warn!("waiting for {}: {error}", self.what);
            self.logged = Some(Instant::now());
        }
        let pause = self.pause;
        self.pause = (pause * 2).min(LONGEST_PAUSE);
        pause
    }

    /// Logs a failure, and pauses.
    pub async fn failed(&mut self, error: impl Display) {
        sleep(self.pause_after(error)).await;
    }

    pub fn succeeded(&mut self) {
        if self.logged.take().is_some() {
            tracing::info!("no longer waiting for {}", self.what);
        }
        self.pause = FIRST_PAUSE;
    }

    /// Tries until it works.
    pub async fn retry<T, E: Display>(mut self, mut attempt: impl AsyncFnMut() -> Result<T, E>) -> T {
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
