//! What the chart makes of its values, with no cluster.

use serde_json::{Value, json};

use crate::support::{Ran, assert_mentions, run, words};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/cidrd");
const ALL_ON: &str = "remote.enabled=true,cni.enabled=true,backup.enabled=true,monitoring.enabled=true,\
    monitoring.prometheusOperator=true,publisher.enabled=true,apiServer.host=api,agent.ipv6Source=host-prefix";

fn render(values: &str, more: &str) -> Ran {
    run(&mut words("helm", &format!("template {CHART} --set '{values}' {more}")), "")
}

/// Every value of the schema, with a setting that no test has otherwise.
fn settings(schema: &Value, path: &str) -> Vec<(String, Value)> {
    if let Some(properties) = schema["properties"].as_object() {
        let ours = properties.iter().filter(|(name, _)| *name != "global");
        return ours.flat_map(|(name, schema)| settings(schema, &format!("{path}.{name}"))).collect();
    }
    let kind = schema["$ref"].as_str().or(schema["type"].as_str()).unwrap_or_default();
    let setting = match (kind.trim_start_matches("#/definitions/"), path) {
        (_, ".backup.every" | ".agent.reclaimAfter") => json!("7m"),
        (_, ".agent.enabled" | ".server.enabled" | ".web.enabled") => json!(false),
        (_, ".agent.server") => json!("https://other"),
        (_, ".agent.controllers") => json!(["pods", "nodes"]),
        (_, ".cni.certManagerIssuer") => json!("Issuer/other"),
        (_, ".cni.pools") => json!(["other"]),
        ("boolean", _) => json!(true),
        ("string", _) => json!("other"),
        ("path", _) => json!("/other"),
        ("ranges", _) => json!("10.128.0.0/9"),
        ("strings", _) => json!(["other"]),
        ("labels", _) => json!({"a": "b"}),
        ("array", _) => json!([{"name": "A"}]),
        ("resources", _) => json!({"limits": {"cpu": "3"}}),
        _ => schema["enum"].as_array().map_or(json!(27), |choices| choices.last().unwrap().clone()),
    };
    vec![(path[1..].to_owned(), setting)]
}

#[test]
#[ignore = "needs helm; run tests/run"]
fn each_value_changes_the_manifests_or_else_is_refused_or_warned_of() {
    let schema = serde_json::from_str(include_str!("../../deploy/helm/cidrd/values.schema.json")).unwrap();
    for base in [
        "clusterCIDR=10.0.0.0/8".to_owned(),
        format!("clusterCIDR=10.0.0.0/8,{ALL_ON},server.nodeName=a,server.existingClaim=a,backup.existingClaim=a"),
        format!("clusterCIDR=10.0.0.0/8,{ALL_ON},etcd.endpoints={{http://a}},etcd.replicas=2"),
        "cni.auto=true,cni.enabled=true,cni.pools={a},server.existingClaim=a".into(),
        "cni.auto=true,cni.enabled=true,server.enabled=false,agent.server=https://a".into(),
    ] {
        let before = render(&base, "").ok();
        assert!(!before.contains("WARNING"), "{base}");
        for (name, setting) in settings(&schema, "") {
            if base.contains(&format!("{name}={setting}")) {
                continue;
            }
            // --set would win over --set-json.
            let others = Vec::from_iter(base.split(',').filter(|it| !it.starts_with(&format!("{name}="))));
            let after = render(&others.join(","), &format!("--set-json '{name}={setting}'"));
            if after.code != Some(0) {
                assert_mentions(&after.stderr, &["checks.yaml", name.split('.').next().unwrap()]);
                continue;
            }
            let (warnings, manifests): (Vec<_>, Vec<_>) = after.stdout.lines().partition(|it| it.contains("WARNING"));
            let is_warned_of = warnings.iter().any(|it| it.contains(&format!("WARNING: {name} ")));
            assert!(is_warned_of || !before.lines().eq(manifests), "{name} is silently ignored with {base}");
        }
    }
}

#[test]
#[ignore = "needs helm; run tests/run"]
fn cni_auto_renders_the_same_each_time_and_refuses_what_cannot_work() {
    let auto = "cni.auto=true,cni.pools={a},server.nodeName=a";
    assert_eq!(render(auto, "").ok(), render(auto, "").ok());
    let managed = render(auto, "--set cni.certManagerIssuer=ClusterIssuer/ours").ok();
    assert_mentions(
        &managed,
        &["kind: ClusterIssuer", "secretName: \"release-name-tls\"", "--ca-file=/etc/cidrd/tls/ca.crt"],
    );
    assert!(!managed.contains("secrets"), "it needs no right to any Secret");
    for (values, problem) in [
        ("cni.auto=true,cni.pools={a}", "needs durable storage"),
        (&format!("{auto},agent.reclaimAfter=0s"), "reclaimAfter"),
        ("cni.auto=true,server.nodeName=a", "set cni.pools"),
        (&format!("{auto},clusterCIDR=10.0.0.0/8,agent.controllers={{nodes}}"), "needs pods"),
        (&format!("{auto},remote.enabled=true,cni.tlsSecret=a"), "only one of"),
        ("clusterCIDR=10.0.0.0/8,cni.pools={a}", "need cni.auto"),
        ("clusterCIDR=10.0.0.0/8,server.enabled=false", "set agent.server"),
        ("clusterCIDR=10.0.0.0/8,agent.server=https://a", "set server.enabled=false"),
        ("clusterCIDR=10.0.0.0/8,server.enabled=false,agent.server=https://a,backup.enabled=true", "no store here"),
    ] {
        render(values, "").fails(1, &[problem]);
    }
}

#[test]
#[ignore = "needs helm; run tests/run"]
fn helm_install_prints_the_warnings() {
    let line = format!("install cidrd {CHART} --dry-run=client --set clusterCIDR=10.0.0.0/8,etcd.caSecret=a");
    let printed = run(words("helm", &line).env("KUBECONFIG", "/dev/null"), "").ok();
    assert_mentions(printed, &["\nWARNING: etcd.caSecret has no effect without etcd.endpoints."]);
}

#[test]
#[ignore = "needs helm; run tests/run"]
fn ports_listen_on_ipv6_where_that_is_the_first_family() {
    for (values, address) in [
        ("clusterCIDR=10.0.0.0/8", "0.0.0.0"),
        ("clusterCIDR={10.0.0.0/8,fd00::/48}", "0.0.0.0"),
        ("clusterCIDR=10.0.0.0/8,agent.ipv6Source=aws", "0.0.0.0"),
        ("agent.ipv4Source=gce,agent.ipv6Source=gce", "0.0.0.0"),
        ("pool=pods", "0.0.0.0"),
        ("clusterCIDR=fd00::/48,bindAddress=0.0.0.0", "0.0.0.0"),
        ("clusterCIDR=fd00::/48", "[::]"),
        ("clusterCIDR={fd00::/48,10.0.0.0/8}", "[::]"),
        ("agent.ipv6Source=host-prefix", "[::]"),
        ("pool=pods,bindAddress=[::]", "[::]"),
    ] {
        let manifests = render(values, "--set remote.enabled=true,monitoring.enabled=true,server.nodeName=a").ok();
        for port in 7431..=7433 {
            assert!(manifests.contains(&format!("listen={address}:{port}")), "{values}");
        }
    }
}
