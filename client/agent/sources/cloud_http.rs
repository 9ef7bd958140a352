//! Requests to a cloud's API, which all back off together when it asks for that.

use std::{
    cell::{OnceCell, RefCell},
    error::Error,
    time::Duration,
};

use reqwest::{Client, RequestBuilder, StatusCode};
use tokio::time::Instant;

pub const DEADLINE: Duration = Duration::from_secs(15);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct CloudHttp {
    client: OnceCell<Client>,
    pause: RefCell<Option<Pause>>,
}

struct Pause {
    length: Duration,
    until: Instant,
    why: String,
}

impl CloudHttp {
    /// Fails at once during a pause, so that the Nodes of other sources are not held up.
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
        let exchange = async {
            let reply = request.send().await?;
            Ok::<_, reqwest::Error>((reply.status(), reply.text().await?))
        };
        let (status, body) =
            exchange.await.map_err(|error| self.back_off(format!("cannot reach {api}: {}", root_cause(&error))))?;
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
