//! Bounds the requests in flight, and lowers the bound while the API server is slow to answer.
//!
//! The client library waits out a 429 for as long as `Retry-After` says, and then sends the request again. The request
//! keeps its place meanwhile, and counts as slow.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use tokio::{sync::Semaphore, time::Instant};

/// Each request in flight takes a connection of its own.
const MOST: usize = 16;
const FEWEST: usize = 2;
/// A reply is slow if it takes this much longer than the quickest. So this is about the most that the agent's own
/// requests make other clients wait.
const SLOW: Duration = Duration::from_millis(100);

pub struct Pace {
    places: Semaphore,
    window: Mutex<Window>,
}

struct Window {
    size: usize,
    /// The places that exist. After the size has dropped, those that come back are taken away.
    places: usize,
    quick_replies: usize,
    quickest: Duration,
    shrunk: Instant,
}

impl Default for Pace {
    fn default() -> Self {
        let window = Window { size: MOST, places: MOST, quick_replies: 0, quickest: SLOW, shrunk: Instant::now() };
        Self { places: Semaphore::new(MOST), window: window.into() }
    }
}

impl Pace {
    pub async fn run<T>(&self, request: impl Future<Output = T>) -> T {
        let place = self.places.acquire().await;
        let sent = Instant::now();
        let reply = request.await;
        let mut window = self.window.lock().unwrap_or_else(PoisonError::into_inner);
        window.note(sent, Instant::now());
        if window.places > window.size {
            window.places -= 1;
            place.into_iter().for_each(|place| place.forget());
        } else {
            self.places.add_permits(window.size - window.places);
            window.places = window.size;
        }
        reply
    }
}

impl Window {
    /// Halves at a slow reply, and grows by one after a whole window of quick ones.
    fn note(&mut self, sent: Instant, now: Instant) {
        let took = now - sent;
        self.quickest = self.quickest.min(took);
        if took <= self.quickest + SLOW {
            self.quick_replies += 1;
            if self.quick_replies >= self.size {
                (self.size, self.quick_replies) = (MOST.min(self.size + 1), 0);
            }
        } else if sent > self.shrunk {
            // Those that were sent together are slow together, and count once.
            (self.size, self.quick_replies, self.shrunk) = (FEWEST.max(self.size / 2), 0, now);
        }
    }
}

#[test]
fn the_window_halves_once_for_each_slow_round_and_grows_back() {
    let mut window = Pace::default().window.into_inner().unwrap();
    let mut now = Instant::now();
    let mut round = |millis| {
        let sent = now + Duration::from_millis(1);
        now = sent + Duration::from_millis(millis);
        (0..window.size).for_each(|_| window.note(sent, now));
        window.size
    };
    assert_eq!([5, 90, 1000, 120, 1000, 1000, 5, 5].map(&mut round), [16, 16, 8, 4, 2, 2, 3, 4]);
    assert_eq!([5; 20].map(round)[19], MOST);
}
