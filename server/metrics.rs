//! The server's Prometheus metrics. None has a label for each owner.

use std::{
    sync::{LazyLock, atomic::AtomicU64},
    time::Duration,
};

use cidrd::{Pool, monitoring::register};
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

type Labels = Vec<(&'static str, String)>;
type FixedLabel = (&'static str, &'static str);
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

pub struct Metrics {
    registry: Registry,
    calls: Family<[FixedLabel; 2], Counter>,
    call_seconds: Family<[FixedLabel; 1], Histogram, fn() -> Histogram>,
    pub commit_seconds: Histogram,
    pub commit_commands: Histogram,
    serving: Gauge,
    leading: Gauge,
    store_bytes: Gauges,
    blocks: Gauges,
    full: Gauges,
    conflicts: Gauges,
    paused: Gauges,
    expiring: Gauges,
}

/// The names of gRPC's status codes, so that counting a call allocates nothing.
static CODES: LazyLock<[String; 17]> =
    LazyLock::new(|| std::array::from_fn(|code| format!("{:?}", tonic::Code::from(code as i32))));

fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.000_125, 2.0, 18))
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let mut registry = Registry::with_prefix("cidrd");
    let r = &mut registry;
    Metrics {
        calls: register(r, "rpcs", "Calls, by method and status code", Family::default()),
        call_seconds: register(
            r,
            "rpc_duration_seconds",
            "Time to answer a call",
            Family::new_with_constructor(seconds as fn() -> _),
        ),
        commit_seconds: register(r, "commit_duration_seconds", "Time to write and sync a batch", seconds()),
        commit_commands: register(
            r,
            "commit_batch_size",
            "Changes in a batch",
            Histogram::new(exponential_buckets(1.0, 2.0, 11)),
        ),
        serving: register(r, "serving", "Whether calls are answered or forwarded", Gauge::default()),
        leading: register(r, "leading", "Whether this server is the one that writes", Gauge::default()),
        store_bytes: register(r, "store_size_bytes", "The size of the data folder", Gauges::default()),
        blocks: register(r, "pool_blocks", "A pool's blocks, by state", Gauges::default()),
        full: register(
            r,
            "pool_full_ratio",
            "Used blocks divided by usable ones. Excluded and draining blocks are not usable",
            Gauges::default(),
        ),
        conflicts: register(
            r,
            "conflicts",
            "Blocks that overlap another owner's; the pool is empty for those in none",
            Gauges::default(),
        ),
        paused: register(r, "pool_paused", "Whether a pool is paused", Gauges::default()),
        expiring: register(r, "allocations_expiring", "Allocations that expire within 24 hours", Gauges::default()),
        registry,
    }
});

/// What the gauges show. It is read anew for each scrape.
pub struct State {
    pub is_serving: bool,
    pub is_leading: bool,
    pub store_bytes: Option<u64>,
    pub pools: Vec<Pool>,
    /// By space.
    pub expiring: Vec<(String, usize)>,
    /// By space and family.
    pub conflicts_outside_pools: Vec<(String, cidrd::Family, u64)>,
}

impl Metrics {
    pub fn with_state(&self, state: State) -> &Registry {
        self.serving.set(state.is_serving.into());
        self.leading.set(state.is_leading.into());
        if let Some(bytes) = state.store_bytes {
            self.store_bytes.get_or_create(&Labels::new()).set(bytes as f64);
        }
        for gauges in [&self.blocks, &self.full, &self.conflicts, &self.paused, &self.expiring] {
            gauges.clear();
        }
        for (space, count) in state.expiring {
            self.expiring.get_or_create(&vec![("space", space)]).set(count as f64);
        }
        state.pools.iter().for_each(|pool| self.observe_pool(pool));
        for (space, family, count) in state.conflicts_outside_pools {
            let labels = vec![("space", space), ("pool", String::new()), ("family", family.as_str().to_lowercase())];
            self.conflicts.get_or_create(&labels).set(count as f64);
        }
        &self.registry
    }

    pub fn observe_call(&self, method: &str, code: tonic::Code, took: Duration) {
        // Any other path would let a caller invent labels.
        let method = ("method", cidrd::proto::methods().find(|&known| known == method).unwrap_or("unknown"));
        self.calls.get_or_create(&[method, ("code", &CODES[code as usize])]).inc();
        self.call_seconds.get_or_create(&[method]).observe(took.as_secs_f64());
    }

    fn observe_pool(&self, Pool { spec, usage, .. }: &Pool) {
        let pool = vec![("space", spec.space.clone()), ("pool", spec.name.clone())];
        self.paused.get_or_create(&pool).set(f64::from(u8::from(spec.paused)));
        for usage in usage {
            let labels = [&pool[..], &[("family", usage.family.as_str().to_lowercase())]].concat();
            let counts = [
                ("free", &usage.free),
                ("excluded", &usage.excluded),
                ("delegated", &usage.delegated),
                ("draining", &usage.draining),
            ];
            let counts = counts.map(|(state, count)| (state, count.to_f64()));
            for (state, count) in
                [("held", usage.held as f64), ("cooling", usage.cooling as f64)].into_iter().chain(counts)
            {
                self.blocks.get_or_create(&[&labels[..], &[("state", state.to_owned())]].concat()).set(count);
            }
            self.conflicts.get_or_create(&labels).set(usage.conflicts as f64);
            if let Some(share) = usage.fullness() {
                self.full.get_or_create(&labels).set(share);
            }
        }
    }
}
