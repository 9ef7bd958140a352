//! Blocks from Compute Engine, through a stand-in whose replies follow its discovery document.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use crate::support::{
    AGENT, Process, Server, becomes,
    cluster::Cluster,
    proxy::{Fate, Proxy},
    run, stub, words,
};

#[derive(Default)]
struct Cloud {
    instances: HashMap<String, Value>,
    /// Statuses and reasons for the next requests.
    faults: VecDeque<(u16, &'static str)>,
    /// Only the latest is valid.
    tokens: usize,
    /// The requests for instances named `hanging-*`, which get no answer.
    hanging: usize,
}

struct Gce {
    address: String,
    cloud: Arc<Mutex<Cloud>>,
}

impl Gce {
    async fn start() -> Self {
        let cloud = Arc::<Mutex<Cloud>>::default();
        let shared = cloud.clone();
        let address = stub::serve(move |request| {
            let cloud = shared.clone();
            async move {
                if request.uri().path().contains("/instances/hanging-") {
                    cloud.lock().unwrap().hanging += 1;
                    std::future::pending::<()>().await;
                }
                cloud.lock().unwrap().answer(&request)
            }
        });
        Self { address: address.await, cloud }
    }

    fn agent(&self, cluster: &Cluster, kubeconfig: &std::path::Path, server: &Server, flags: &str) -> Process {
        let mut command = cluster.agent_command(server, &format!("{flags} --gce-endpoint http://{}", self.address));
        command
            .env("GCE_METADATA_HOST", &self.address)
            .env("HOME", cluster.folder.path())
            .env("KUBECONFIG", kubeconfig);
        Process::spawn(command.env_remove("GOOGLE_APPLICATION_CREDENTIALS"))
    }

    fn add(&self, name: &str, mut primary: Value) {
        primary["name"] = "nic0".into();
        let other = json!({"name": "nic1", "aliasIpRanges": [{"ipCidrRange": "172.16.0.0/24"}]});
        self.cloud.lock().unwrap().instances.insert(name.into(), json!({"networkInterfaces": [other, primary]}));
    }
}

impl Cloud {
    fn answer(&mut self, request: &http::Request<String>) -> (u16, String) {
        let error = |code, reason| {
            (code, json!({"error": {"code": code, "message": "no", "errors": [{"reason": reason}]}}).to_string())
        };
        if request.uri().path() == "/computeMetadata/v1/instance/service-accounts/default/token" {
            self.tokens += 1;
            return (
                200,
                json!({"access_token": format!("token-{}", self.tokens), "expires_in": 3600, "token_type": "Bearer"})
                    .to_string(),
            );
        }
        let Some(name) = request.uri().path().strip_prefix("/compute/v1/projects/p/zones/z/instances/") else {
            return error(404, "notFound");
        };
        if request.headers()["authorization"] != format!("Bearer token-{}", self.tokens) {
            return error(401, "authError");
        }
        match (self.faults.pop_front(), self.instances.get(name)) {
            (Some((code, reason)), _) => error(code, reason),
            (None, None) => error(404, "notFound"),
            (None, Some(instance)) => (200, instance.to_string()),
        }
    }
}

fn node(instance: &str) -> Value {
    json!({"spec": {"providerID": format!("gce://p/z/{instance}")}})
}

fn aliased(range: &str) -> Value {
    json!({"aliasIpRanges": [{"ipCidrRange": range}, {"ipCidrRange": "172.17.0.0/24"}]})
}

async fn conditions(cluster: &Cluster, name: &str) -> Vec<String> {
    let conditions =
        cluster.nodes().get(name).await.unwrap().status.and_then(|status| status.conditions).unwrap_or_default();
    let mut conditions: Vec<_> = conditions.iter().map(|it| format!("{}={}", it.type_, it.status)).collect();
    conditions.sort();
    conditions
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn all_four_stack_orders_work_and_cloud_blocks_are_no_finding() {
    let (cluster, server, gce) = tokio::join!(Cluster::start(), Server::start(""), Gce::start());
    let both = "--ipv4-source gce --ipv6-source gce";
    for (at, (flags, expected)) in (1..).zip([
        ("--ipv4-source gce", "10.8.1.0/24"),
        ("--ipv6-source gce", "2001:db8:2::/112"),
        (both, "10.8.3.0/24,2001:db8:3::/112"),
        (&format!("{both} --service-cluster-ip-range fd00::/112,10.96.0.0/16"), "2001:db8:4::/112,10.8.4.0/24"),
        (
            "--cidr-allocator-type CloudAllocator --service-cluster-ip-range 10.96.0.0/16,fd00::/112",
            "10.8.5.0/24,2001:db8:5::/112",
        ),
    ]) {
        let (name, address, mut interface) =
            (format!("vm-{at}"), format!("2001:db8:{at}:0:0:0:0:0"), aliased(&format!("10.8.{at}.0/24")));
        if at % 2 == 0 {
            interface["ipv6Address"] = address.clone().into();
        } else {
            (interface["ipv6AccessType"], interface["ipv6AccessConfigs"]) =
                ("EXTERNAL".into(), json!([{"externalIpv6": address}]));
        }
        gce.add(&name, interface);
        let _agent = gce.agent(&cluster, &cluster.kubeconfig, &server, flags);
        let mut node = node(&format!("{name}.c.p.internal"));
        node["status"] = json!({"addresses": [{"type": "InternalIP", "address": address}]});
        cluster.create(&name, node).await;
        assert_eq!(cluster.served(&name).await, expected);
        becomes(["NetworkUnavailable=False"], async || conditions(&cluster, &name).await).await;
        assert_eq!(cluster.warnings(&name, "CIDROutsidePool").await, [""; 0]);
    }
    server.ctl("check").ok();
    assert_eq!(
        server.ctl("list -l cidrd.io/ipv6-source=gce -o json").json()["allocations"].as_array().unwrap().len(),
        4
    );
    let audit = run(
        words(AGENT, &format!("audit {both} --cluster-cidr 10.0.0.0/16")).env("KUBECONFIG", &cluster.kubeconfig),
        "",
    )
    .stdout;
    assert!(audit.contains("missing family") && !audit.contains("outside") && !audit.contains("address"), "{audit}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn every_failure_is_named_and_retried() {
    let (cluster, server, gce) = tokio::join!(Cluster::start(), Server::start(""), Gce::start());
    let _agent = gce.agent(&cluster, &cluster.kubeconfig, &server, "--ipv4-source gce --ipv6-source gce");
    gce.cloud.lock().unwrap().faults =
        [(403, "rateLimitExceeded"), (403, "forbidden"), (429, ""), (503, "backendError")].into();
    cluster.create("a", node("a")).await;
    for cause in ["quota is used up; backing off", "compute.instances.get", "503", "does not exist yet"] {
        cluster.warns("a", "CIDRNotAvailable", &[cause]).await;
    }
    gce.cloud.lock().unwrap().instances.insert("empty".into(), json!({}));
    gce.add("half", aliased("10.8.0.0/24"));
    for (name, cause) in [("empty", "no IPv4 alias range"), ("half", "no IPv6 range")] {
        cluster.create(name, node(name)).await;
        cluster.warns(name, "CIDRNotAvailable", &[cause]).await;
    }
    for (at, id) in ["gce://p/z", "gce://p/z/../a", "gce://p/z/a?x", "aws:///z/i-1"].into_iter().enumerate() {
        cluster.create(&format!("bad-{at}"), json!({"spec": {"providerID": id}})).await;
        cluster.warns(&format!("bad-{at}"), "CIDRAssignmentFailed", &["gce://PROJECT/ZONE/NAME"]).await;
    }
    assert_eq!(server.held().await.len(), 0);

    // The agent's token expires.
    gce.cloud.lock().unwrap().tokens += 1;
    gce.add("half", json!({"aliasIpRanges": [{"ipCidrRange": "10.8.0.0/24"}], "ipv6Address": "fd20::1:0:0"}));
    assert_eq!(cluster.served("half").await, "10.8.0.0/24,fd20::1:0:0/112");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_reused_range_waits_for_the_old_node_and_the_condition_is_repaired() {
    let (cluster, server, gce) = tokio::join!(Cluster::start(), Server::start(""), Gce::start());
    let proxy = Proxy::start(&cluster).await;
    let second_write = proxy.trap("PATCH /api/v1/nodes/old/status");
    let mut agent = gce.agent(&cluster, &proxy.kubeconfig, &server, "--ipv4-source gce");
    gce.add("old", aliased("10.8.0.0/24"));
    let mut old = node("old");
    old["status"] =
        json!({"conditions": [{"type": "Ready", "status": "True"}, {"type": "NetworkUnavailable", "status": "True"}]});
    cluster.create("old", old).await;
    let second_write = second_write.sprung().await;
    proxy.block(&["PATCH"]);
    second_write.then(Fate::LoseRequest);
    agent.kill();

    let _agent = gce.agent(&cluster, &cluster.kubeconfig, &server, "--ipv4-source gce");
    becomes(["NetworkUnavailable=False", "Ready=True"], async || conditions(&cluster, "old").await).await;
    gce.add("new", aliased("10.8.0.0/24"));
    cluster.create("new", node("new")).await;
    cluster.warns("new", "CIDRNotAvailable", &["node/kubernetes/old"]).await;
    assert_eq!((cluster.blocks("new").await, server.held().await.len()), (String::new(), 1));
    cluster.delete("old").await;
    assert_eq!(cluster.served("new").await, "10.8.0.0/24");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_source_flag_wins_and_no_other_block_passes_for_the_clouds() {
    let (cluster, server, gce) = tokio::join!(Cluster::start(), Server::start(""), Gce::start());
    let flags = "--cidr-allocator-type CloudAllocator --ipv6-source pool --cluster-cidr 10.0.0.0/16,fd00::/56";
    let _agent = gce.agent(&cluster, &cluster.kubeconfig, &server, &format!("{flags} --allow-pinning"));
    let (mut pinned, mut earlier) = (node("pinned"), node("earlier"));
    pinned["metadata"] = json!({"annotations": {"cidrd.io/pod-cidrs": "10.0.9.0/24"}});
    earlier["spec"]["podCIDR"] = "10.0.7.0/24".into();
    for (at, (name, node)) in [("new", node("new")), ("pinned", pinned), ("earlier", earlier)].into_iter().enumerate() {
        gce.add(name, aliased(&format!("10.8.{at}.0/24")));
        cluster.create(name, node).await;
    }
    assert_eq!(cluster.served("new").await, "10.8.0.0/24,fd00::/64");
    cluster.warns("pinned", "CIDRAssignmentFailed", &["cidrd.io/pod-cidrs", "no pool gives"]).await;
    cluster.warns("earlier", "CIDRAssignmentFailed", &["routes 10.8.2.0/24"]).await;
    assert_eq!(conditions(&cluster, "earlier").await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn lookups_that_hang_delay_no_other_node() {
    let (cluster, server, gce) = tokio::join!(Cluster::start(), Server::start(""), Gce::start());
    for at in 0..70 {
        cluster.create(&format!("hanging-{at}"), node(&format!("hanging-{at}"))).await;
    }
    let flags = "--cidr-allocator-type CloudAllocator --cluster-cidr 10.0.0.0/16 --sweep-interval 500ms";
    let mut agent = gce.agent(&cluster, &cluster.kubeconfig, &server, flags);
    becomes(true, async || gce.cloud.lock().unwrap().hanging >= 70).await;
    gce.add("healthy", aliased("10.8.0.0/24"));
    cluster.create("healthy", node("healthy")).await;
    assert_eq!(cluster.served("healthy").await, "10.8.0.0/24");
    assert_eq!(cluster.serve("metal").await, "10.0.0.0/24");
    assert!(!agent.log().contains("did not answer"), "they were served only after a lookup timed out");
    agent.logs("Compute Engine did not answer within 15s").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_clouds_block_that_any_other_owner_holds_is_never_recorded() {
    let (cluster, server, gce) = tokio::join!(Cluster::start(), Server::start(""), Gce::start());
    server.ctl("adopt database 10.8.0.7/32").ok();
    let _agent = gce.agent(&cluster, &cluster.kubeconfig, &server, "--ipv4-source gce");
    gce.add("a", aliased("10.8.0.0/24"));
    cluster.create("a", node("a")).await;
    cluster.warns("a", "CIDRNotAvailable", &["database"]).await;
    assert_eq!(cluster.blocks("a").await, "");
    assert!(!server.ctl("history").ok().contains("node/kubernetes/a"));
    server.ctl("release database").ok();
    assert_eq!(cluster.served("a").await, "10.8.0.0/24");
}
