//! Metrics, probes, the dashboard and the alert rules, with a real Prometheus.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Process, Server, assert_mentions, becomes, cluster::Cluster, http_get, own_loopback, run, words};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn chart_file(name: &str) -> String {
    fs::read_to_string(format!("{ROOT}/deploy/helm/cidrd/files/{name}")).unwrap()
}

#[test]
#[ignore = "needs promtool; run tests/run"]
fn the_alert_rules_pass_their_unit_tests_and_each_has_its_remedy() {
    assert_mentions(
        run(&mut words("promtool", &format!("test rules {ROOT}/tests/alerts.yaml")), "").ok(),
        &["SUCCESS"],
    );
    let rules = chart_file("alerts.yaml");
    let alerts: Vec<_> = rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    for file in ["tests/alerts.yaml", "docs/operations.md"] {
        assert_mentions(fs::read_to_string(format!("{ROOT}/{file}")).unwrap(), &alerts);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd, kube-apiserver and prometheus; run tests/run"]
async fn every_query_of_the_dashboard_has_data_and_the_probes_follow_the_server() {
    let [of_server, of_agent, of_prometheus] = [7432, 7433, 9090].map(|port| format!("{}:{port}", own_loopback()));
    let flags = format!("--metrics-listen {of_server}");
    let (cluster, mut server) = tokio::join!(Cluster::start(), Server::start(&flags));
    let flags = format!("--metrics-listen {of_agent} --cluster-cidr 10.0.0.0/23 --controller-manager-metrics");
    let _agent = cluster.agent(&server, &flags);
    let job =
        json!({"job_name": "cidrd", "scrape_interval": "1s", "static_configs": [{"targets": [of_server, of_agent]}]});
    fs::write(server.scratch.path().join("prometheus.yml"), json!({"scrape_configs": [job]}).to_string()).unwrap();
    let flags = format!("--config.file prometheus.yml --storage.tsdb.path tsdb --web.listen-address {of_prometheus}");
    let _prometheus = Process::spawn(words("prometheus", &flags).current_dir(&server.scratch));
    let query = |query: &str| {
        let url = format!("{of_prometheus}/api/v1/query");
        let reply =
            run(words("curl", "-s --noproxy * --data-urlencode").arg(format!("query={query}")).arg(url), "").stdout;
        serde_json::from_str::<Value>(&reply).ok()?["data"]["result"][0]["value"][1].as_str().map(str::to_owned)
    };
    let is = async |expression, value: &str| becomes(Some(value.to_owned()), async || query(expression)).await;

    is("count(cidrd_serving or cidrd_agent_waiting_nodes) and on () count(up == 1) == 2", "2").await;
    cluster.join_all(["a", "b", "c"].map(String::from)).await;
    is("cidrd_agent_waiting_nodes", "1").await;
    server.ctl("adopt intruder 10.0.0.0/24").ok();
    server.ctl("pool create other 10.5.0.0/16 --paused").ok();
    for (expression, value) in [
        (r#"cidrd_pool_full_ratio{pool="kubernetes-pods",family="ipv4"}"#, "1"),
        (r#"cidrd_pool_blocks{pool="other",state="free"}"#, "256"),
        ("sum(cidrd_conflicts)", "2"),
        ("sum(cidrd_pool_paused)", "1"),
        ("cidrd_agent_longest_wait_seconds > bool 0", "1"),
        (r#"node_ipam_controller_cidrset_cidrs_allocations_total{clusterCIDR="10.0.0.0/23"}"#, "2"),
        ("node_ipam_controller_cidrset_usage_cidrs", "1"),
    ] {
        is(expression, value).await;
    }
    assert!(!http_get(&format!("{of_server}/metrics")).unwrap().contains("intruder"));

    let dashboard: Value = serde_json::from_str(&chart_file("dashboard.json")).unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let expression = target["expr"].as_str().unwrap().replace("$job", "cidrd").replace("$__rate_interval", "5m");
        let lacking = async || query(&expression).is_none_or(|value| value == "NaN").then(|| expression.clone());
        becomes(None, lacking).await;
    }

    let passes = |probe: &str| http_get(&format!("{of_agent}/{probe}")).is_some();
    assert!(passes("readyz"));
    server.process.kill();
    becomes((true, false), async || (passes("livez"), passes("readyz"))).await;
    server.restart().await;
    becomes(true, async || passes("readyz")).await;
}
