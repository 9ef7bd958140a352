//! Makes calls from many callers, and reads what a process has used.

use std::{
    fs,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use cidrd::proto::{self, ipam_service_client::IpamServiceClient};
use tokio::task::JoinSet;
use tonic::transport::Channel;

use crate::{
    report::quantile,
    support::{Process, Server, assert_disjoint, cidr},
};

pub const CALLERS: usize = 64;

pub struct Timing {
    pub seconds: f64,
    milliseconds: Vec<f64>,
}

impl Timing {
    pub fn rate(&self) -> f64 {
        self.milliseconds.len() as f64 / self.seconds
    }

    pub fn latency(&self, share: f64) -> f64 {
        quantile(self.milliseconds.iter().copied(), share)
    }
}

/// Makes one call for each number. Each caller waits for its reply before it takes the next.
pub async fn time<F: Future<Output: Send> + Send>(
    callers: usize,
    numbers: Range<u64>,
    call: impl Fn(u64) -> F + Clone + Send + 'static,
) -> Timing {
    let (next, started) = (Arc::new(AtomicU64::new(numbers.start)), Instant::now());
    let caller = |_| {
        let (next, call, end) = (next.clone(), call.clone(), numbers.end);
        async move {
            let mut milliseconds = Vec::new();
            while let Some(number) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&number| number < end) {
                let asked = Instant::now();
                call(number).await;
                milliseconds.push(asked.elapsed().as_secs_f64() * 1000.0);
            }
            milliseconds
        }
    };
    let milliseconds = JoinSet::from_iter((0..callers).map(caller)).join_all().await.concat();
    Timing { seconds: started.elapsed().as_secs_f64(), milliseconds }
}

/// Numbers that no owner has had.
pub fn fresh(count: u64) -> Range<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let start = NEXT.fetch_add(count, Ordering::Relaxed);
    start..start + count
}

/// In no order, as container IDs are.
pub fn owner(number: u64) -> String {
    format!("owner-{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// One connection to a server with the pool `pods`.
#[derive(Clone)]
pub struct Pods(pub IpamServiceClient<Channel>);

impl Pods {
    pub async fn grant(self, number: u64) {
        self.grant_from("pods", number, None).await;
    }

    pub async fn grant_from(mut self, pool: &str, number: u64, family: Option<proto::Family>) {
        let blocks = family.map(|family| proto::BlockRequest { family: family.into(), ..Default::default() });
        let request = proto::AllocateRequest {
            owner: owner(number),
            pool: pool.into(),
            blocks: Vec::from_iter(blocks),
            ..Default::default()
        };
        self.0.allocate(request).await.unwrap();
    }

    pub async fn grant_together(mut self, numbers: Range<u64>) {
        let grant = |number| {
            let request = proto::AllocateRequest { owner: owner(number), pool: "pods".into(), ..Default::default() };
            proto::Operation { request: Some(proto::operation::Request::Allocate(request)) }
        };
        let operations = numbers.map(grant).collect();
        self.0.transact(proto::TransactRequest { operations, validate_only: false }).await.unwrap();
    }

    pub async fn free(mut self, number: u64) {
        let reply = self.0.release(proto::ReleaseRequest { owner: owner(number), ..Default::default() }).await.unwrap();
        assert_eq!(reply.get_ref().outcome(), proto::ReleaseOutcome::Released);
    }

    pub async fn allocate(&self, callers: usize, numbers: Range<u64>) -> Timing {
        let pods = self.clone();
        time(callers, numbers, move |number| pods.clone().grant(number)).await
    }

    pub async fn release(&self, numbers: Range<u64>) {
        let pods = self.clone();
        time(CALLERS, numbers, move |number| pods.clone().free(number)).await;
    }
}

pub async fn first_release(flags: &str) -> Server {
    Server::start_program(&std::env::var("CIDRD_FIRST_RELEASE").expect("use benches/run"), None, flags).await
}

pub async fn assert_sound(server: &Server, owners: u64) {
    let held = server.held().await;
    assert_eq!(held.len() as u64, owners);
    assert_disjoint(held.values().flat_map(|blocks| blocks.split(',')).map(cidr));
}

/// `VmRSS` now, or `VmHWM` at the peak.
pub fn mebibytes(process: &Process, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let mut words = status.split_whitespace().skip_while(|word| !word.starts_with(field));
    words.nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

pub fn cpu_seconds(process: &Process) -> f64 {
    const TICKS_A_SECOND: f64 = 100.0;
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_A_SECOND
}
