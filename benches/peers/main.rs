//! cidrd beside its peers. `benches/run` runs it; arguments choose parts by name.

mod calls;
mod chart;
mod claims;
mod cni;
mod history;
mod on_etcd;
mod plan;
mod plugins;
mod race;
mod report;
mod scale;
mod speed;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod web;
mod whereabouts;

/// What the server's etcd messages need around them.
mod store {
    pub type Key = Vec<u8>;
}

use report::Report;

const RUNS: usize = 5;
const PARTS: [&str; 14] = [
    "race",
    "real-nodes",
    "claims",
    "allocate",
    "full-pool",
    "etcd",
    "failover",
    "cni",
    "whereabouts",
    "million",
    "plan",
    "web",
    "history",
    "churn",
];

#[tokio::main]
async fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    assert!(chosen.iter().all(|part| PARTS.contains(&&**part)), "the parts are {PARTS:?}");
    let mut report = Report::start();
    for part in PARTS.into_iter().filter(|part| chosen.is_empty() || chosen.iter().any(|it| it == part)) {
        match part {
            "race" => race::with_bare_nodes(&mut report).await,
            "real-nodes" => race::with_real_nodes(&mut report).await,
            "claims" => claims::five_thousand(&mut report).await,
            "allocate" => speed::allocate(&mut report).await,
            "full-pool" => speed::full_pool(&mut report).await,
            "etcd" => on_etcd::allocate(&mut report).await,
            "failover" => on_etcd::failover(&mut report).await,
            "cni" => cni::add(&mut report).await,
            "whereabouts" => whereabouts::add(&mut report, !chosen.is_empty()).await,
            "million" => scale::million(&mut report).await,
            "plan" => plan::ten_times(&mut report).await,
            "web" => web::views(&mut report).await,
            "history" => history::ten_million(&mut report).await,
            _ => scale::churn(&mut report).await,
        }
    }
    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/performance.svg");
    std::fs::write(path, chart::draw(&report.rows)).unwrap();
    println!("\nThe chart is in {path}");
}
