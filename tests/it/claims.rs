//! AddressPools and AddressClaims, on real API servers.

use std::{collections::BTreeMap, fs, process::Command};

use serde_json::{Value, json};

use crate::support::{
    AGENT, Server, assert_disjoint, assert_mentions, becomes, cidr,
    cluster::Cluster,
    objects::{DEPLOY, claim, pool, pool_with, ready},
    proxy::{Fate, Proxy},
    run, words,
};

const RESOURCES: &str = "--controllers resources";

/// What Argo CD would make of an object.
fn health(object: &Value) -> String {
    fn lua(value: &Value) -> String {
        match value {
            Value::Array(items) => format!("{{{}}}", String::from_iter(items.iter().map(|it| lua(it) + ","))),
            Value::Object(keys) => {
                format!("{{{}}}", String::from_iter(keys.iter().map(|(key, it)| format!("[{key:?}]={},", lua(it)))))
            }
            other => other.to_string(),
        }
    }
    let script = format!("obj = {} io.write(dofile('{DEPLOY}/argocd/health.lua').status)", lua(object));
    run(Command::new("lua5.1").arg("-"), script).ok()
}

/// Waits until every claim of these clusters is served, and the server has exactly that.
async fn agree(clusters: &[(&str, &Cluster)], server: &Server) -> BTreeMap<String, String> {
    let shown = || {
        let mut shown = BTreeMap::new();
        for (name, cluster) in clusters {
            for claim in cluster.read("addressclaims -A")["items"].as_array().into_iter().flatten() {
                let [namespace, claim_name] = ["namespace", "name"].map(|key| claim["metadata"][key].as_str().unwrap());
                let block = claim["status"]["blocks"][0]["cidr"].as_str().unwrap_or_default().to_owned();
                shown.insert(format!("claim/{name}/{namespace}/{claim_name}"), block);
            }
        }
        shown
    };
    becomes(None, async || Some((shown(), server.held().await)).filter(|(shown, held)| shown != held)).await;
    let held = server.held().await;
    assert_disjoint(held.values().map(|block| cidr(block)));
    held
}

#[test]
fn the_definitions_under_deploy_are_those_of_the_types() {
    let folder = tempfile::tempdir().unwrap();
    run(words(&format!("{DEPLOY}/render-crds"), AGENT).arg(folder.path()), "").ok();
    for path in ["crds", "helm/cidrd/files/crds", "clusterctl/ipam-components.yaml"] {
        let ran =
            run(Command::new("diff").args(["-ru", &format!("{DEPLOY}/{path}")]).arg(folder.path().join(path)), "");
        assert_eq!(ran.code, Some(0), "run deploy/render-crds:\n{}{}", ran.stdout, ran.stderr);
    }
    let components = fs::read_to_string(folder.path().join("clusterctl/ipam-components.yaml")).unwrap();
    assert_eq!(components.matches("\nkind: ").count(), components.matches("provider: ipam-cidrd").count() - 2);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn bad_objects_are_refused_when_they_are_applied() {
    let cluster = Cluster::with_claims().await;
    cluster.apply(&[pool("old", "10.0.0.0/24", json!({})), claim("old", json!({"pool": "old"}))]);
    let lan = |more| pool("lan", "10.0.0.0/24", more);
    let blocks = |blocks| claim("new", json!({"pool": "old", "blocks": blocks}));
    for (object, problem) in [
        (lan(json!({"ranges": ["10.0.0.1/24"]})), "no host bits"),
        (lan(json!({"ranges": ["10.0.0.256/32"]})), "must be a CIDR"),
        (lan(json!({"ranges": ["10.0.0.1-10.0.0.9"]})), "FIRST-LAST is for a child"),
        (lan(json!({"gateways": ["router"]})), "must be an address"),
        (lan(json!({"gateways": ["10.0.0.1"], "kind": "blocks"})), "gateways need"),
        (lan(json!({"exclusions": ["10.0.0.1-"]})), "FIRST-LAST"),
        (lan(json!({"cooldown": "10"})), "spec.cooldown"),
        (lan(json!({"carve": ["ipv4/26"]})), "carve needs a parent"),
        (lan(json!({"ipv4PrefixLength": 33})), "less than or equal to 32"),
        (lan(json!({"auto_select": true})), "unknown field"),
        (lan(json!({"namespaceSelector": {"matchExpressions": [{"key": "a", "operator": "In"}]}})), "need values"),
        (pool_with("lan", json!({"exclusions": ["10.0.0.1"]})), "refers to an existing pool"),
        (pool_with("lan", json!({"namespaceQuota": 1})), "needs a namespaceSelector"),
        (pool("old", "10.0.0.0/24", json!({"kind": "blocks"})), "kind cannot change"),
        (pool("old", "10.0.0.0/24", json!({"space": "lab"})), "space cannot change"),
        (claim("new", json!({})), "spec.pool"),
        (claim("new", json!({"pool": "old", "reclaimPolicy": "Delete"})), "Retain"),
        (claim("old", json!({"pool": "other"})), "pool cannot change"),
        (claim("old", json!({"pool": "old", "blocks": [{"cidr": "10.0.0.9"}]})), "blocks cannot change"),
        (blocks(json!([{"cidr": "10.0.0.9/24"}])), "no host bits"),
        (blocks(json!([{"cidr": "10.0.0.9", "family": "IPv6"}])), "not of this family"),
        (blocks(json!([{"cidr": "10.0.0.9"}, {"family": "IPv4"}])), "one IPv4 and one IPv6"),
        (blocks(json!([{"family": "IPv4", "prefixLength": 64}])), "at most 32"),
    ] {
        cluster.kubectl("apply -f -", &object.to_string()).fails(1, &[problem]);
    }
    assert_eq!(health(&cluster.read("addressclaim old")), "Progressing");
    assert_eq!(cluster.read("addresspool old")["status"]["observedGeneration"], -1);
    for kind in ["addresspool", "addressclaim"] {
        for part in ["spec", "status"] {
            let explain = async || cluster.kubectl(&format!("explain {kind}.{part}"), "");
            becomes(Some(0), async || explain().await.code).await;
            assert!(!explain().await.ok().contains("<no description>"), "{kind}.{part}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn a_pool_follows_its_object_but_is_never_resumed_or_taken_from_its_manager() {
    let (cluster, server) = tokio::join!(Cluster::with_claims(), Server::start("--pool theirs=10.9.0.0/16"));
    let _agent = cluster.agent(&server, "--controllers resources,nodes --pool site");
    let spec = async |name| server.client().get_pool("default", name).await.unwrap().map(|pool| pool.spec);

    // The child comes first.
    cluster.apply(&[pool_with("site", json!({"parent": "all", "carve": ["ipv4/20"], "cooldown": "1m"}))]);
    assert_eq!(health(&cluster.has_reason("addresspool site", "PoolNotFound").await), "Progressing");
    cluster.apply(&[pool_with("all", json!({"ranges": ["10.0.0.0/16"]}))]);
    let site = cluster.has_reason("addresspool site", "Ready").await;
    assert_eq!((health(&site), &site["status"]["ranges"]), ("Healthy".into(), &json!(["10.0.0.0/20"])));
    assert_eq!(cluster.serve("worker").await, "10.0.0.0/24");
    let row = async || {
        Vec::from_iter(cluster.kubectl("get addresspool site --no-headers", "").ok().split_whitespace().take(5))
            .join(" ")
    };
    becomes(r#"site ["10.0.0.0/20"] 1 15 True"#, row).await;

    server.ctl("pool update site --exclude 10.0.8.0/24").ok();
    becomes(0, async || spec("site").await.unwrap().exclusions.len()).await;
    server.ctl("pool update site --paused").ok();
    cluster.edit("addresspool site", json!({"spec": {"paused": false, "description": "edited"}}));
    assert_eq!(health(&cluster.has_reason("addresspool site", "PoolPaused").await), "Suspended");
    assert_eq!(spec("site").await.map(|it| (it.paused, it.description)), Some((true, "edited".into())));
    server.ctl("pool resume site").ok();

    cluster.apply(&[
        pool_with("theirs", json!({"ranges": ["10.9.0.0/16", "10.10.0.0/16"]})),
        pool_with("over", json!({"ranges": ["10.9.0.0/24"]})),
    ]);
    assert_mentions(ready(&cluster.has_reason("addresspool over", "Refused").await), &["theirs"]);
    let theirs = cluster.has_reason("addresspool theirs", "ManagedElsewhere").await;
    assert_eq!((health(&theirs), spec("theirs").await.unwrap().ranges.len()), ("Degraded".into(), 1));
    cluster
        .kubectl(
            ready(&theirs)["message"].as_str().unwrap().split('`').nth(1).unwrap().trim_start_matches("kubectl"),
            "",
        )
        .ok();
    cluster.has_reason("addresspool theirs", "Ready").await;
    assert_eq!(spec("theirs").await.unwrap().ranges.len(), 2);
    cluster.apply(&[pool_with("theirs", json!({}))]);
    cluster.remove("addresspool theirs over");
    assert_eq!(spec("theirs").await.map(|it| it.management), Some(None));

    cluster.remove("addresspool all site --wait=false");
    assert_mentions(ready(&cluster.has_reason("addresspool site", "InUse").await), &["node/kubernetes/worker"]);
    assert_mentions(ready(&cluster.has_reason("addresspool all", "InUse").await), &["site"]);
    cluster.delete("worker").await;
    becomes(true, async || cluster.read("addresspool all").is_null()).await;
    assert_eq!((spec("all").await, spec("site").await), (None, None));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn a_claim_waits_with_its_reason_and_is_served_once_it_can_be() {
    let (cluster, server) = tokio::join!(Cluster::with_claims(), Server::start("--pool prefixes=fd00::/56"));
    let mut agent = cluster.agent(&server, RESOURCES);
    let (lan, exact) = (|| json!({"pool": "lan"}), |address| json!({"pool": "lan", "blocks": [{"cidr": address}]}));
    cluster.kubectl("create namespace bank", "").ok();
    cluster.apply(&[claim("a", lan()), claim("bank/a", lan())]);
    cluster.has_reason("addressclaim a", "PoolNotFound").await;
    let events = async || cluster.kubectl("get events --field-selector involvedObject.kind=AddressClaim", "").ok();
    becomes(true, async || events().await.contains("there is no AddressPool lan")).await;

    let unless_closed = json!({"matchExpressions": [{"key": "closed", "operator": "DoesNotExist"}]});
    cluster.kubectl("label namespace bank closed=yes", "").ok();
    let more = json!({"gateways": ["10.0.0.1"], "namespaceSelector": unless_closed, "namespaceQuota": 3});
    cluster.apply(&[pool("lan", "10.0.0.0/29", more), pool_with("prefixes", json!({"namespaceSelector": {}}))]);
    assert_eq!(cluster.granted("a").await, "10.0.0.2/32");
    let block = json!({"cidr": "10.0.0.2/32", "subnet": "10.0.0.0/29", "gateway": "10.0.0.1"});
    assert_eq!(cluster.read("addressclaim a")["status"]["blocks"], json!([block]));
    cluster.has_reason("addressclaim a -n bank", "NamespaceNotSelected").await;
    cluster.kubectl("label namespace bank closed-", "").ok();
    assert_eq!(cluster.granted("a -n bank").await, "10.0.0.3/32");

    let both = json!([{"cidr": "10.0.0.6"}, {"family": "IPv6", "prefixLength": 60, "pool": "prefixes"}]);
    let retained = claim("kept", json!({"pool": "lan", "reclaimPolicy": "Retain", "blocks": both}));
    cluster.apply(&[claim("taken", exact("10.0.0.3")), retained.clone()]);
    assert_eq!(cluster.granted("kept").await, "10.0.0.6/32,fd00::/60");
    assert!(!cluster.has_reason("addressclaim taken", "BlockUnavailable").await.to_string().contains("bank"));
    cluster.remove("addressclaim a -n bank");
    assert_eq!(cluster.granted("taken").await, "10.0.0.3/32");

    cluster.remove("addressclaim kept");
    cluster.apply(&[claim("fourth", lan()), claim("kept", exact("10.0.0.5"))]);
    cluster.has_reason("addressclaim fourth", "QuotaExceeded").await;
    cluster.has_reason("addressclaim kept", "NameTaken").await;
    cluster.remove("addressclaim kept");
    cluster.apply(&[retained]);
    assert_eq!(cluster.granted("kept").await, "10.0.0.6/32,fd00::/60");

    server.ctl("allocate claim/kubernetes/bank/reserved --pool lan").ok();
    server.ctl("allocate printer --pool lan").ok();
    cluster.apply(&[claim("bank/reserved", lan()), claim("bank/last", lan())]);
    assert_eq!(cluster.granted("reserved -n bank").await, "10.0.0.4/32");
    cluster.has_reason("addressclaim last -n bank", "PoolExhausted").await;
    server.ctl("release printer").ok();
    assert_eq!(cluster.granted("last -n bank").await, "10.0.0.5/32");

    agent.kill();
    for name in ["a", "kept", "reserved -n bank"] {
        cluster.force_delete(&format!("addressclaim {name}"));
    }
    let _agent = cluster.agent(&server, RESOURCES);
    assert_eq!(cluster.granted("fourth").await, "10.0.0.2/32");
    let owners = Vec::from_iter(server.held().await.into_keys()).join(" ").replace("claim/kubernetes/", "");
    assert_eq!(owners, "bank/last bank/reserved default/fourth default/kept default/taken");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn objects_rebuild_a_lost_store_and_a_rebuilt_cluster_gets_the_same_addresses() {
    let (old, new, mut server) = tokio::join!(Cluster::with_claims(), Cluster::with_claims(), Server::start(""));
    let mut agent = old.agent(&server, RESOURCES);
    let claims = Vec::from_iter((0..20).map(|at| claim(&format!("c{at}"), json!({"pool": "lan"}))));
    let lan =
        pool_with("lan", json!({"parent": "all", "carve": ["ipv4/24"], "kind": "addresses", "namespaceSelector": {}}));
    let pools = [lan, pool_with("all", json!({"ranges": ["10.0.0.0/16"]}))];
    old.apply(&pools[1..]);
    old.has_reason("addresspool all", "Ready").await;
    server.ctl("allocate before-the-carve --pool all").ok();
    old.apply(&[&pools[..], &claims[..10]].concat());
    old.has_reason("addresspool lan", "Ready").await;
    server.ctl("release before-the-carve").ok();
    agree(&[("kubernetes", &old)], &server).await;
    server.ctl("export backup.jsonl").ok();
    old.remove("addressclaim c0");
    old.apply(&claims[10..]);
    let before = agree(&[("kubernetes", &old)], &server).await;

    old.edit("addresspool all", json!({"spec": {"draining": true}}));
    for is_restored in [false, true] {
        agent.kill();
        server.lose_everything().await;
        if is_restored {
            server.ctl("import backup.jsonl").ok();
        }
        old.apply(&[claim("late", json!({"pool": "lan"}))]);
        agent = old.agent(&server, RESOURCES);
        old.has_reason("addressclaim late", "PoolPaused").await;
        becomes(before.clone(), async || server.held().await).await;
        server.ctl("pool resume --all").ok();
        old.granted("late").await;
        agree(&[("kubernetes", &old)], &server).await;
        old.remove("addressclaim late");
    }

    let _replaced = agent;
    let mut agent = new.agent(&server, RESOURCES);
    new.apply(&[pools[0].clone(), claims[1].clone()]);
    let id = old.id().await;
    assert_mentions(ready(&new.has_reason("addressclaim c1", "NameTaken").await), &[&format!("--cluster-id={id}")]);
    agent.kill();
    let _agent = new.agent(&server, &format!("{RESOURCES} --cluster-id {id} --sweep-interval 200ms"));
    becomes(18, async || server.ctl("check").stdout.matches("suspected-leak").count()).await;
    new.apply(&[&pools[..], &claims[1..]].concat());
    assert_eq!(agree(&[("kubernetes", &new)], &server).await, before);
    becomes(Some(0), async || server.ctl("check").code).await;
    old.remove("addressclaims --all");
    assert_eq!(server.held().await, before);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn two_clusters_with_two_agents_each_never_share_an_address() {
    let (east, west, server) = tokio::join!(Cluster::with_claims(), Cluster::with_claims(), Server::start(""));
    let clusters = [("east", &east), ("west", &west)];
    let flags = |name| format!("{RESOURCES} --cluster-name {name} --sweep-interval 300ms");
    let _agents = [clusters, clusters].map(|all| all.map(|(name, cluster)| cluster.agent(&server, &flags(name))));
    east.apply(&[pool("lan", "10.0.0.0/25", json!({}))]);
    west.apply(&[pool_with("lan", json!({"namespaceSelector": {}}))]);
    let claims = Vec::from_iter((0..60).map(|at| claim(&format!("c{at}"), json!({"pool": "lan"}))));
    for _ in 0..2 {
        clusters.iter().for_each(|(_, cluster)| cluster.apply(&claims));
        assert_eq!(agree(&clusters, &server).await.len(), 120);
        west.remove("addressclaims --all --wait=false");
        becomes(60, async || agree(&clusters, &server).await.len()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn an_agent_that_is_killed_before_or_after_any_write_loses_and_leaks_nothing() {
    let (cluster, server) = tokio::join!(Cluster::with_claims(), Server::start(""));
    let proxy = Proxy::start(&cluster).await;
    let (of_pool, of_claim) =
        ("/apis/cidrd.io/v1/addresspools/lan", "/apis/cidrd.io/v1/namespaces/default/addressclaims/a");
    let patch = |path: &str, part: &str| format!("PATCH {path}{part}?");
    let start = || proxy.agent(&cluster, &server, RESOURCES);
    cluster.apply(&[pool("lan", "10.0.0.0/24", json!({})), claim("a", json!({"pool": "lan"}))]);
    proxy
        .kill_around(
            &[patch(of_pool, ""), patch(of_pool, "/status"), patch(of_claim, ""), patch(of_claim, "/status")],
            start,
        )
        .await;
    assert_eq!(cluster.granted("a").await, "10.0.0.1/32");
    agree(&[("kubernetes", &cluster)], &server).await;

    cluster.remove("addressclaim/a addresspool/lan --wait=false");
    proxy.kill_around(&[patch(of_claim, ""), patch(of_pool, "")], start).await;
    assert_eq!((cluster.read("addressclaim a"), cluster.read("addresspool lan")), (Value::Null, Value::Null));
    assert!(server.held().await.is_empty() && server.client().list_pools(None).await.unwrap().items.is_empty());

    // A release must rest on the API server's own word.
    cluster.apply(&[pool("lan", "10.0.0.0/24", json!({})), claim("a", json!({"pool": "lan"}))]);
    let mut agent = start();
    let block = cluster.granted("a").await;
    agent.kill();
    cluster.force_delete("addressclaim a");
    let (read, _agent) = (proxy.trap(&format!("GET {of_claim}")), start());
    let read = read.sprung().await;
    cluster.apply(&[claim("a", json!({"pool": "lan"}))]);
    read.then(Fate::Pass);
    assert_eq!(cluster.granted("a").await, block);
}
