//! Requests to a cloud's API, which all back off together when it asks for that.

use std::{
    cell::{OnceCell, RefCell},
    error::Error,
    pin::pin,
    time::Duration,
};

use reqwest::{Client, RequestBuilder, StatusCode};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

pub const DEADLINE: Duration = Duration::from_secs(15);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How many requests may be in flight, not counting those that have taken longer than `SLOW`.
const CONCURRENCY: usize = 32;
const SLOW: Duration = Duration::from_millis(500);

pub struct CloudHttp {
    permits: Semaphore,
    client: OnceCell<Client>,
    pause: RefCell<Option<Pause>>,
}

struct Pause {
    length: Duration,
    until: Instant,
    why: String,
}

impl Default for CloudHttp {
    fn default() -> Self {
        Self { permits: Semaphore::new(CONCURRENCY), client: OnceCell::new(), pause: RefCell::default() }
    }
}

impl CloudHttp {
    /// Fails during a pause, with the reason for it.
    pub fn client(&self) -> Result<&Client, String> {
        if let Some(pause) = self.pause.borrow().as_ref().filter(|pause| Instant::now() < pause.until) {
            return Err(pause.why.clone());
        }
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = Client::builder().timeout(DEADLINE).build().map_err(|error| root_cause(&error))?;
        Ok(self.client.get_or_init(|| client))
    }

    pub async fn send(&self, api: &str, request: RequestBuilder) -> Result<(StatusCode, String), String> {
        let permit = self.permits.acquire().await;
        // A pause may have begun while this request waited.
        self.client()?;
        let mut exchange = pin!(async {
            let reply = request.send().await?;
            Ok::<_, reqwest::Error>((reply.status(), reply.text().await?))
        });
        let early = timeout(SLOW, &mut exchange).await;
        drop(permit);
        let outcome = match early {
            Ok(outcome) => outcome,
            Err(_) => exchange.await,
        };
        let (status, body) = outcome.map_err(|error| {
            if error.is_timeout() {
                // It may hang for this instance alone, so other requests go on.
                format!("{api} did not answer within {DEADLINE:?}")
            } else {
                self.back_off(format!("cannot reach {api}: {}", root_cause(&error)))
            }
        })?;
        if status.is_success() {
            self.pause.borrow_mut().take_if(|pause| pause.until <= Instant::now());
        }
        Ok((status, body))
    }

    /// Starts a pause twice as long as the last, and returns the message for it.
    pub fn back_off(&self, why: String) -> String {
        let why = format!("{why}; backing off");
        let mut pause = self.pause.borrow_mut();
        // Requests that were sent together fail together, and count once.
        if pause.as_ref().is_none_or(|last| last.until <= Instant::now()) {
            let length = pause.as_ref().map_or(FIRST_PAUSE, |last| (last.length * 2).min(LONGEST_PAUSE));
            *pause = Some(Pause { length, until: Instant::now() + length, why: why.clone() });
        }
        why
    }
}

pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
