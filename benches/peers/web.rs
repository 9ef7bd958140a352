//! Each view of the web page, on a large plan and on one of ten pools and ten allocations.

use std::{
    fs,
    time::{Duration, Instant},
};

use crate::{
    plan::{SMALL, Size, time},
    report::{Report, Target, median},
    support::Server,
};

const VIEWS: [(&str, &str); 8] = [
    ("the plan", ""),
    ("the top pool", "/pools/p8-0"),
    ("a subnet", "/pools/p24-0"),
    ("an allocation", "/allocation?owner=host-0"),
    ("a form", "/change/reserve?pool=p24-0"),
    ("a search for an address", "/search?q=10.0.0.2"),
    ("a search for a rare word", "/search?q=sharer"),
    ("an owner's whole history", "/history?owner=host-0"),
];

async fn server_with(size: Size) -> Server {
    let server = Server::start("").await;
    fs::write(server.scratch.path().join("plan.yaml"), size.plan()).unwrap();
    fs::write(server.scratch.path().join("held.csv"), size.allocations()).unwrap();
    time(&server, "apply -f plan.yaml");
    time(&server, "adopt -f held.csv");
    time(&server, "forecast");
    server
}

/// The milliseconds, and the kilobytes.
async fn load(client: &reqwest::Client, server: &Server, path: &str) -> (f64, f64) {
    let (started, request) = (Instant::now(), client.get(format!("{}/spaces/default{path}", server.url())));
    let page = request.send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap();
    (started.elapsed().as_secs_f64() * 1e3, page.len() as f64 / 1e3)
}

pub async fn views(report: &mut Report) {
    let small = server_with(Size { subnets: 2, hosts: 8, pods: 0, ..SMALL }).await;
    let large = server_with(Size { subnets: 15_600, hosts: 1_000_000, ..SMALL }).await;
    let (client, mut largest) = (reqwest::Client::builder().no_proxy().build().unwrap(), 0.0f64);
    for (name, path) in VIEWS {
        // The first view of the plan starts a check, which must end before anything is timed.
        largest = largest.max(load(&client, &large, path).await.1);
        tokio::time::sleep(Duration::from_secs(3)).await;
        let mut runs = Vec::new();
        for _ in 0..crate::RUNS {
            let mut pairs = Vec::new();
            for _ in 0..5 {
                pairs.push((load(&client, &large, path).await.0, load(&client, &small, path).await.0));
            }
            runs.push((median(pairs.iter().map(|it| it.0)), median(pairs.iter().map(|it| it.1))));
        }
        report.add(&format!("Web page, {name}, ms"), "ten of each", Target::AtMost(5.0), runs);
    }
    report.add("Web page, the largest view, kB", "the limit", Target::AtMost(1.0), [(largest, 200.0)]);
}
