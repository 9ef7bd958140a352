//! The Cluster API provider, on real API servers. `CIDRD_CLUSTER_API_CRDS=FOLDER` runs them with the real definitions.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use serde_json::{Value, json};

use crate::support::{
    AGENT, Process, Server, assert_disjoint, assert_mentions, becomes, cidr,
    cluster::Cluster,
    manual::{Shell, examples},
    objects::{DEPLOY, IP_ADDRESSES, cluster_api_definitions, definition, object, pool, ready},
    proxy::Proxy,
};

const PROVIDER: &str = "--controllers cluster-api";
const LATEST: &str = "v1beta2";

async fn management_cluster() -> Cluster {
    let cluster = Cluster::with_claims().await;
    cluster.define(&cluster_api_definitions(&cluster, LATEST)).await;
    cluster
}

fn workload_cluster(version: &str, is_paused: bool) -> Value {
    object(&format!("cluster.x-k8s.io/{version}"), "Cluster", "work", json!({"paused": is_paused}))
}

fn claim(version: &str, name: &str) -> Value {
    let spec =
        json!({"clusterName": "work", "poolRef": {"apiGroup": "cidrd.io", "kind": "AddressPool", "name": "lan"}});
    object(&format!("ipam.cluster.x-k8s.io/{version}"), "IPAddressClaim", name, spec)
}

/// One that no Cluster has.
fn endpoint_claim(version: &str, annotations: Value) -> Value {
    let mut claim = claim(version, "endpoint");
    claim["spec"].as_object_mut().unwrap().remove("clusterName");
    claim["metadata"]["annotations"] = annotations;
    claim
}

/// Waits until a claim is served.
async fn address(cluster: &Cluster, name: &str) -> String {
    let claim = cluster.has_reason(&format!("ipaddressclaim {name}"), "Ready").await;
    assert_eq!(claim["status"]["addressRef"]["name"], name);
    cluster.read(&format!("{IP_ADDRESSES} {name}"))["spec"]["address"].as_str().unwrap().to_owned()
}

/// By the claim's name.
async fn held(server: &Server, cluster: &str) -> BTreeMap<String, String> {
    let (held, prefix) = (server.held().await, format!("capi/{cluster}/default/"));
    assert_disjoint(held.values().map(|block| cidr(block)));
    held.iter()
        .filter_map(|(owner, block)| Some((owner.strip_prefix(&prefix)?.into(), block.replace("/32", ""))))
        .collect()
}

/// With the rights that clusterctl would give it.
fn provider(cluster: &Cluster, server: &Server) -> Process {
    let components = fs::read_to_string(format!("{DEPLOY}/clusterctl/ipam-components.yaml")).unwrap();
    let filled = components.replace("${CIDRD_CA_B64}", "YQ==").replace("${CIDRD_TOKEN_B64}", "YQ==");
    cluster.kubectl("apply -f -", &filled).ok();
    let token = cluster.kubectl("create token cidrd-ipam -n cidrd-system", "").ok();
    let kubeconfig = cluster.kubeconfig_for(&format!("https://{}", cluster.address), token.trim());
    Process::spawn(cluster.agent_command(server, PROVIDER).env("KUBECONFIG", kubeconfig))
}

async fn follows_the_contract(version: &str) {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let mut agent = provider(&cluster, &server);
    agent.logs("waiting for Cluster API to be installed").await;
    cluster.define(&cluster_api_definitions(&cluster, version)).await;
    let mut foreign = claim(version, "foreign");
    foreign["spec"]["poolRef"]["apiGroup"] = "example.com".into();
    let mut labelled = endpoint_claim(version, json!({}));
    labelled["metadata"] = json!({"name": "labelled", "labels": {"cluster.x-k8s.io/cluster-name": "work"}});
    let endpoint =
        endpoint_claim(version, json!({"cidrd.io/address": "10.0.0.6", "cidrd.io/reclaim-policy": "Retain"}));
    cluster.apply(&[claim(version, "a"), labelled, foreign, endpoint]);
    cluster.has_reason("ipaddressclaim endpoint", "PoolNotReady").await;
    cluster.apply(&[pool("lan", "10.0.0.0/29", json!({"gateways": ["10.0.0.1"]})), workload_cluster(version, true)]);
    assert_eq!(address(&cluster, "endpoint").await, "10.0.0.6");
    let is_untouched = |name: &str| cluster.read(&format!("ipaddressclaim {name}"))["metadata"]["finalizers"].is_null();
    assert!(["a", "labelled"].into_iter().all(is_untouched));

    server.ctl("adopt capi/kubernetes/default/a 10.0.0.5").ok();
    cluster.apply(&[workload_cluster(version, false)]);
    assert_eq!([address(&cluster, "a").await, address(&cluster, "labelled").await], ["10.0.0.5", "10.0.0.2"]);
    let (a, made) = (cluster.read("ipaddressclaim a"), cluster.read(&format!("{IP_ADDRESSES} a")));
    let spec = json!({"address": "10.0.0.5", "prefix": 29, "gateway": "10.0.0.1", "claimRef": {"name": "a"}, "poolRef": a["spec"]["poolRef"]});
    let owner = |of: &Value, is_controller: bool| {
        let (name, uid) = (&of["metadata"]["name"], &of["metadata"]["uid"]);
        json!({"apiVersion": of["apiVersion"], "kind": of["kind"], "name": name, "uid": uid, "controller": is_controller, "blockOwnerDeletion": true})
    };
    assert_eq!(made["spec"], spec);
    assert_eq!(
        made["metadata"]["ownerReferences"],
        json!([owner(&a, true), owner(&cluster.read("addresspool lan"), false)])
    );
    assert_eq!(made["metadata"]["finalizers"], json!(["cidrd.io/protect-address"]));
    let nested = if version == LATEST { &a["status"]["deprecated"]["v1beta1"] } else { &a["status"]["v1beta2"] };
    assert_eq!(nested["conditions"][0]["status"], "True");

    cluster.apply(&["b", "c"].map(|name| claim(version, name)));
    tokio::join!(address(&cluster, "b"), address(&cluster, "c"));
    cluster.apply(&[claim(version, "d")]);
    cluster.has_reason("ipaddressclaim d", "PoolExhausted").await;

    // Neither a pause nor a machine's finalizer lets an address go.
    cluster.edit(
        "ipaddressclaim labelled",
        json!({"metadata": {"finalizers": ["cidrd.io/release-address", "example.com/vm"]}}),
    );
    cluster.remove("ipaddressclaim labelled --wait=false");
    cluster.remove("ipaddressclaim a");
    cluster.edit("cluster work", json!({"metadata": {"annotations": {"cluster.x-k8s.io/paused": ""}}}));
    cluster.remove("ipaddressclaim endpoint");
    cluster.edit("ipaddressclaim labelled", json!({"metadata": {"finalizers": ["cidrd.io/release-address"]}}));
    cluster.apply(&[claim(version, "a"), endpoint_claim(version, json!({}))]);
    assert_eq!(address(&cluster, "endpoint").await, "10.0.0.6");
    assert_eq!(Vec::from_iter(held(&server, "kubernetes").await.into_keys()), ["a", "b", "c", "endpoint", "labelled"]);
    cluster.edit("cluster work", json!({"metadata": {"annotations": null}}));
    assert_eq!([address(&cluster, "a").await, address(&cluster, "d").await], ["10.0.0.5", "10.0.0.2"]);
    assert!(cluster.read(&format!("{IP_ADDRESSES} labelled")).is_null() && is_untouched("foreign"));
    assert!(!agent.log().contains("forbidden"), "{}", agent.log());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn claims_are_served_by_the_contract_of_v1beta2() {
    follows_the_contract(LATEST).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn claims_are_served_by_the_contract_of_v1beta1() {
    follows_the_contract("v1beta1").await;
}

/// clusterctl's steps, up to the one that ends the pause. The IPAddress `a` is left behind, as one of a global hierarchy.
async fn move_all(source: &Cluster, target: &Cluster, has_copied: impl AsyncFn()) {
    source.edit("cluster work", json!({"spec": {"paused": true}}));
    let (mut uids, mut moved) = (BTreeMap::new(), Vec::new());
    for kind in ["addresspools", "clusters", "ipaddressclaims", IP_ADDRESSES] {
        for mut object in source.read(kind)["items"].as_array().unwrap().clone() {
            let (what, old) =
                (format!("{kind} {}", object["metadata"]["name"].as_str().unwrap()), object["metadata"]["uid"].take());
            object["metadata"]["resourceVersion"].take();
            object.as_object_mut().unwrap().remove("status");
            for owner in object["metadata"]["ownerReferences"].as_array_mut().into_iter().flatten() {
                owner["uid"] = Value::clone(&uids[&owner["uid"].to_string()]);
            }
            if target.read(&what).is_null() {
                target.kubectl("create -f -", &object.to_string()).ok();
            }
            uids.insert(old.to_string(), target.read(&what)["metadata"]["uid"].take());
            moved.extend((kind != "addresspools" && what != format!("{IP_ADDRESSES} a")).then_some(what));
        }
    }
    has_copied().await;
    for what in moved.iter().rev() {
        source.edit(what, json!({"metadata": {"annotations": {"clusterctl.cluster.x-k8s.io/delete-for-move": ""}}}));
        source.remove(&format!("{what} --wait=false"));
        // The agent may have let go of it by now.
        source.kubectl(&format!(r#"patch {what} --type merge -p '{{"metadata":{{"finalizers":null}}}}'"#), "");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn a_move_renumbers_nothing_and_frees_nothing() {
    let (first, second, third) = tokio::join!(management_cluster(), management_cluster(), management_cluster());
    let (shared, new) = tokio::join!(Server::start(""), Server::start(""));
    let flags = |name| format!("{PROVIDER} --cluster-name {name} --sweep-interval 300ms");
    let _agents = [
        first.agent(&shared, &flags("first")),
        second.agent(&shared, &flags("second")),
        third.agent(&new, &flags("third")),
    ];
    first.apply(&[pool("lan", "10.0.0.0/24", json!({"strategy": "pack"})), workload_cluster(LATEST, false)]);
    first.apply(&[claim(LATEST, "a"), claim(LATEST, "b"), endpoint_claim(LATEST, json!({}))]);
    let mut before = BTreeMap::new();
    for name in ["a", "b", "endpoint"] {
        before.insert(name.to_owned(), address(&first, name).await);
    }

    for (source, target, name, server) in [(&first, &second, "second", &shared), (&second, &third, "third", &new)] {
        move_all(source, target, async || becomes(before.clone(), async || held(server, name).await).await).await;
        target.apply(&[claim(LATEST, "new")]);
        target.edit("cluster work", json!({"spec": {"paused": false}}));
        for (name, expected) in &before {
            assert_eq!(address(target, name).await, *expected);
        }
        assert!(!Vec::from_iter(before.values()).contains(&&address(target, "new").await));
        target.remove("ipaddressclaim new");
        assert_eq!(held(server, name).await, before);
        if name == "second" {
            let copy = target.has_reason("addresspool lan", "ManagedElsewhere").await;
            let command = ready(&copy)["message"].as_str().unwrap().split('`').nth(1).unwrap();
            target.kubectl(command.trim_start_matches("kubectl"), "").ok();
            target.has_reason("addresspool lan", "Ready").await;
            source.has_reason("addresspool lan", "ManagedElsewhere").await;
            source.remove("addresspool lan");
            assert_eq!(shared.ctl("history").ok().matches("transferred").count(), 2 * before.len());
        }
    }
    becomes(before.len(), async || shared.ctl("check").stdout.matches("suspected-leak").count()).await;
    assert_eq!((held(&shared, "first").await, held(&shared, "second").await), (BTreeMap::new(), before));
    third.remove("ipaddressclaims --all");
    assert!(new.held().await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn a_provider_that_is_killed_at_any_write_or_runs_twice_loses_and_leaks_nothing() {
    let (cluster, mut server) = tokio::join!(management_cluster(), Server::start(""));
    let proxy = Proxy::start(&cluster).await;
    let request =
        |verb: &str, path: &str| format!("{verb} /apis/ipam.cluster.x-k8s.io/{LATEST}/namespaces/default/{path}?");
    let start = || proxy.agent(&cluster, &server, PROVIDER);
    cluster.apply(&[pool("lan", "10.0.0.0/24", json!({})), workload_cluster(LATEST, false), claim(LATEST, "a")]);
    let of_claim = request("PATCH", "ipaddressclaims/a");
    proxy
        .kill_around(
            &[of_claim.clone(), request("POST", "ipaddresses"), request("PATCH", "ipaddressclaims/a/status")],
            start,
        )
        .await;
    assert_eq!(held(&server, "kubernetes").await, [("a".into(), address(&cluster, "a").await)].into());
    cluster.remove("ipaddressclaim a --wait=false");
    proxy.kill_around(&[request("DELETE", "ipaddresses/a"), request("PATCH", "ipaddresses/a"), of_claim], start).await;
    assert!(server.held().await.is_empty() && cluster.read("ipaddressclaim a").is_null());

    let _agents = [(); 2].map(|()| cluster.agent(&server, PROVIDER));
    cluster.apply(&Vec::from_iter((0..40).map(|at| claim(LATEST, &format!("c{at}")))));
    cluster.kubectl("wait --for condition=Ready ipaddressclaims --all --timeout 120s", "").ok();
    let addresses = cluster.read(IP_ADDRESSES);
    let shown =
        addresses["items"].as_array().unwrap().iter().map(|it| [&it["metadata"]["name"], &it["spec"]["address"]]);
    let shown = BTreeMap::from_iter(shown.map(|pair| pair.map(|it| it.as_str().unwrap().to_owned()).into()));
    assert_eq!((held(&server, "kubernetes").await, 40), (shown.clone(), shown.len()));
    server.lose_everything().await;
    becomes(shown, async || held(&server, "kubernetes").await).await;
    cluster.has_reason("addresspool lan", "PoolPaused").await;
    cluster.remove("ipaddressclaims --all");
    assert!(server.held().await.is_empty());
    assert_eq!(cluster.kubectl(&format!("get {IP_ADDRESSES} -o name"), "").ok(), "");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn the_in_cluster_provider_is_fenced_in_before_its_addresses_are_granted() {
    let (cluster, server) = tokio::join!(management_cluster(), Server::start(""));
    let old_version = "ipam.cluster.x-k8s.io/v1alpha2";
    cluster
        .define(&[
            definition(old_version, "InClusterIPPool", "inclusterippools", "Namespaced"),
            definition(old_version, "GlobalInClusterIPPool", "globalinclusterippools", "Cluster"),
        ])
        .await;
    let old_pool = |kind, name, addresses: &str| {
        object(old_version, kind, name, json!({"addresses": [addresses], "prefix": 24, "gateway": "10.0.0.1"}))
    };
    let old_address = |name: &str, kind: &str, pool: &str, address: &str| {
        let pool = json!({"apiGroup": "ipam.cluster.x-k8s.io", "kind": kind, "name": pool});
        let spec = json!({"address": address, "prefix": 24, "claimRef": {"name": "old"}, "poolRef": pool});
        object(&format!("ipam.cluster.x-k8s.io/{LATEST}"), "IPAddress", name, spec)
    };
    cluster.kubectl("create namespace shop", "").ok();
    cluster.apply(&[
        old_pool("InClusterIPPool", "shop/lan", "10.0.0.10-10.0.0.20"),
        old_address("shop/old-0", "InClusterIPPool", "lan", "10.0.0.10"),
    ]);
    let path = format!("{}:{}", Path::new(AGENT).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    let mut shell =
        Shell::start(bash.env("PATH", path).env("KUBECONFIG", &cluster.kubeconfig).env("CIDRD_SERVER", server.url()));
    let excluded = |what: &str| cluster.read(what)["spec"]["excludedAddresses"].take();

    assert_mentions(shell.run("cidrd-agent from-in-cluster").await, &["adopt in-cluster/", "Nothing was changed"]);
    assert!(server.held().await.is_empty() && excluded("inclusterippool lan -n shop").is_null());
    shell.follow(&examples("cluster-api.md", "Take over from", "")).await;
    assert_eq!(excluded("inclusterippool lan -n shop"), json!(["10.0.0.0-10.0.0.9", "10.0.0.11-10.0.0.255"]));
    let _agent = cluster.agent(&server, PROVIDER);
    let mut new = endpoint_claim(LATEST, json!({}));
    (new["metadata"]["namespace"], new["spec"]["poolRef"]["name"]) = ("shop".into(), "shop-lan".into());
    cluster.apply(&[new]);
    cluster.has_reason("ipaddressclaim endpoint -n shop", "Ready").await;
    let spec = cluster.read(&format!("{IP_ADDRESSES} endpoint -n shop"))["spec"].take();
    assert_eq!(
        [&spec["address"], &spec["prefix"], &spec["gateway"]],
        [&json!("10.0.0.11"), &json!(24), &json!("10.0.0.1")]
    );

    let again = "cidrd-agent from-in-cluster --apply --settle 10ms || echo refused";
    cluster.apply(&[
        old_pool("GlobalInClusterIPPool", "all", "10.0.0.20-10.0.0.40"),
        old_address("old-1", "GlobalInClusterIPPool", "all", "10.0.0.33"),
    ]);
    assert_mentions(shell.run(again).await, &["nothing was changed", "shop-lan", "refused"]);
    assert!(excluded("globalinclusterippool all").is_null());
    cluster.apply(&[old_pool("GlobalInClusterIPPool", "all", "10.0.0.32/28")]);
    cluster.remove(&format!("{IP_ADDRESSES} old-0 -n shop"));
    assert_mentions(shell.run(again).await, &["release in-cluster/kubernetes/10.0.0.10", "Done"]);
    assert_eq!(excluded("inclusterippool lan -n shop"), json!(["10.0.0.0/24"]));
    assert_eq!(
        Vec::from_iter(server.held().await.into_keys()),
        ["capi/kubernetes/shop/endpoint", "in-cluster/kubernetes/10.0.0.33"]
    );
    cluster.has_reason("addresspool all", "Ready").await;

    // As a move leaves it.
    cluster.remove(&format!("{IP_ADDRESSES} old-1"));
    cluster.remove("globalinclusterippool all");
    assert_mentions(shell.run(again).await, &["in-cluster/kubernetes/10.0.0.33 is kept", "Done"]);
    assert_eq!(server.held_by("in-cluster/kubernetes/10.0.0.33").await, "10.0.0.33/32");
}
