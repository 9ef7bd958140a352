//! The harness.

pub mod cluster;
pub mod disk;
pub mod etcd;
pub mod host;
pub mod kubelet;
pub mod manual;
pub mod netns;
pub mod nodes;
pub mod objects;
pub mod pki;
pub mod plugin;
mod process;
pub mod proxy;
mod server;
pub mod signer;
pub mod site;
#[cfg(feature = "cloud")]
pub mod stub;

use std::{
    fmt::Debug,
    net::Ipv4Addr,
    sync::atomic::{AtomicU16, Ordering},
    time::{Duration, Instant},
};

use cidrd::{Allocation, Cidr};

pub use self::{
    process::{Process, Ran, run, words},
    server::Server,
};

pub const AGENT: &str = env!("CARGO_BIN_EXE_cidrd-agent");
pub const CIDRCTL: &str = env!("CARGO_BIN_EXE_cidrctl");
pub const CIDRD: &str = env!("CARGO_BIN_EXE_cidrd");

/// Only a bound on a test that hangs. Speed is for the benchmarks.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A loopback address that nothing else uses, so that a program can restart on its port.
pub fn own_loopback() -> Ipv4Addr {
    static NEXT: AtomicU16 = AtomicU16::new(1);
    let [high, low] = NEXT.fetch_add(1, Ordering::Relaxed).to_be_bytes();
    let process = std::process::id();
    Ipv4Addr::new(127, 1 + (process % 250) as u8, high + 4 * (process / 250 % 60) as u8, low)
}

/// The body of a reply, or `None` after any failure.
pub fn http_get(url: &str) -> Option<String> {
    let ran = run(words("curl", "--silent --fail --globoff --noproxy *").arg(url), "");
    (ran.code == Some(0)).then_some(ran.stdout)
}

pub fn cidr(text: &str) -> Cidr {
    Cidr::parse_block(text).unwrap()
}

pub fn blocks(allocation: &Allocation) -> String {
    allocation.cidrs().map(|cidr| cidr.to_string()).collect::<Vec<_>>().join(",")
}

/// Polls until `look` gives `expected`.
pub async fn becomes<T: PartialEq<E> + Debug, E: Debug>(expected: E, mut look: impl AsyncFnMut() -> T) {
    let started = Instant::now();
    loop {
        let seen = look().await;
        if seen == expected {
            return;
        }
        assert!(started.elapsed() < PATIENCE, "expected {expected:?}, and last saw {seen:?}");
        tokio::time::sleep((started.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(500))).await;
    }
}

pub fn assert_disjoint(blocks: impl IntoIterator<Item = Cidr>) {
    let mut blocks: Vec<_> = blocks.into_iter().collect();
    blocks.sort();
    assert_eq!(blocks.windows(2).find(|pair| pair[0].overlaps(pair[1])), None, "two blocks overlap");
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}

/// A number from the environment, by which a run by hand is made longer or given another seed.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}
