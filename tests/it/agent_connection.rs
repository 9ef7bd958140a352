//! How the agent reaches the API server, and what it does when that fails.

use std::fs;

use serde_json::{Value, json};

use crate::support::{
    AGENT, Process, Server, assert_mentions, becomes,
    cluster::{API_PORT, Cluster},
    http_get,
    netns::{Lan, Netns},
    own_loopback,
    proxy::{Fate, Handshake, Proxy, Relay},
    run, words,
};

const FLAGS: &str = "--cluster-cidr 10.0.0.0/16";

fn admin() -> Value {
    json!({"token": "admin-token"})
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_silent_connection_ends_readiness_and_is_replaced() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let relay = Relay::start(Handshake::None, &cluster.address).await;
    let name = cluster.address.split(':').next().unwrap();
    let through_relay = json!({"server": format!("https://{}", relay.address), "tls-server-name": name});
    let kubeconfig = cluster.kubeconfig_with(&through_relay, &admin());
    cluster.join("a").await;
    let probes = [(); 4].map(|()| format!("{}:7433", own_loopback()));
    let elected = format!("{FLAGS} --leader-elect");
    let lines = [FLAGS, "publish --node-name a", &elected, &elected];
    let start = |(line, probe)| {
        let mut command = cluster.agent_command(&server, &format!("{line} --metrics-listen {probe}"));
        Process::spawn(command.env("KUBECONFIG", &kubeconfig))
    };
    let programs = Vec::from_iter(lines.iter().zip(&probes).map(start));
    let pass = |path| probes.each_ref().map(|probe| http_get(&format!("{probe}/{path}")).is_some());
    becomes([true; 4], async || pass("readyz")).await;
    cluster.served("a").await;

    relay.set_cut(true);
    becomes([false; 4], async || pass("readyz")).await;
    assert_eq!(pass("livez"), [true; 4]);
    for program in &programs[..2] {
        assert_mentions(program.log(), &["did not answer within 30s"]);
    }
    relay.set_cut(false);
    cluster.serve("b").await;
    becomes([true; 4], async || pass("readyz")).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_relist_makes_up_for_missed_changes_and_causes_a_sweep() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    cluster.join_with("gone", "10.0.0.0/24").await;
    let proxy = Proxy::start(&cluster).await;
    let watch = proxy.trap("GET /api/v1/nodes?&watch");
    let mut agent = proxy.agent(&cluster, &server, &format!("{FLAGS} --sweep-interval 24h"));
    let watch = watch.sprung().await;
    agent.logs("serving Nodes").await;
    cluster.delete("gone").await;
    cluster.join_with("unseen", "10.0.1.0/24").await;
    cluster.join("waiting").await;
    // Only a sweep resumes the pool, so the Node that waits shows that there was one.
    server.ctl("pool update kubernetes-pods --paused=true").ok();
    assert_eq!(Vec::from_iter(server.held().await.into_keys()), ["node/kubernetes/gone"]);
    watch.then(Fate::Refuse(410));
    assert_eq!(cluster.agrees_with(&server).await.len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn without_service_cidrs_it_is_ready_and_says_so_only_if_they_are_forbidden() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let proxy = Proxy::start(&cluster).await;
    // The API server's own ServiceCIDR is 10.96.0.0/16, and the flag has only its first block.
    let flags = "--cluster-cidr 10.96.0.0/14 --service-cluster-ip-range 10.96.0.0/24";
    for (status, block, audit_code) in [(403, "10.96.1.0/24", 2), (404, "10.96.2.0/24", 0)] {
        let list = || proxy.trap("GET /apis/networking.k8s.io/v1/servicecidrs");
        let (trap, probe) = (list(), format!("{}:7433", own_loopback()));
        let agent = proxy.agent(&cluster, &server, &format!("{flags} --metrics-listen {probe}"));
        trap.sprung().await.then(Fate::Refuse(status));
        assert_eq!(cluster.serve(&format!("node-{status}")).await, block);
        assert!(http_get(&format!("{probe}/readyz")).is_some());
        assert_eq!(agent.log().contains("only --service-cluster-ip-range keeps Nodes clear"), status == 403);

        let trap = list();
        let mut audit = proxy.agent(&cluster, &server, &format!("audit {flags}"));
        trap.sprung().await.then(Fate::Refuse(status));
        assert_eq!(audit.exit_code().await, Some(audit_code), "{}", audit.log());
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, iproute2, etcd and kube-apiserver; run tests/run"]
async fn it_uses_a_proxy_exactly_when_kubectl_does() {
    let (cluster, host) = (Cluster::start().await, Netns::new());
    let (http, socks) = (
        Relay::start(Handshake::HttpConnect, &cluster.address).await,
        Relay::start(Handshake::Socks5, &cluster.address).await,
    );
    let address = Lan::address(0);
    host.ip(&format!("address add {address}/32 dev lo"));
    for (port, to) in [(API_PORT, &cluster.address), (3128, &http.address), (1080, &socks.address)] {
        host.forward(port, to.clone());
    }
    let (remote, local) = (format!("{address}:{API_PORT}"), format!("127.0.0.1:{API_PORT}"));
    for (server, proxy_url, https_proxy, no_proxy, expected) in [
        (&remote, "", "http://127.0.0.1:3128", "localhost,.svc", [true, false]),
        (&remote, "", "127.0.0.1:3128", "", [true, false]),
        (&remote, "", "socks5://127.0.0.1:1080", "", [false, true]),
        (&remote, "", "http://127.0.0.1:3128", "192.0.2.0/24", [false, false]),
        (&remote, "", "http://127.0.0.1:3128", &remote, [false, false]),
        (&local, "", "http://127.0.0.1:3128", "", [false, false]),
        (&remote, "socks5://127.0.0.1:1080", "http://127.0.0.1:3128", "*", [false, true]),
    ] {
        let keys = json!({"server": format!("https://{server}"), "tls-server-name": address, "proxy-url": proxy_url});
        let kubeconfig = cluster.kubeconfig_with(&keys, &admin());
        for line in ["kubectl get --raw /version", &format!("{AGENT} audit")] {
            let before = [http.connections(), socks.connections()];
            let mut command = host.command(line);
            command.env("HTTPS_PROXY", https_proxy).env("NO_PROXY", no_proxy).env_remove("no_proxy");
            run(command.env("KUBECONFIG", &kubeconfig), "").ok();
            let used = [http.connections() > before[0], socks.connections() > before[1]];
            assert_eq!(used, expected, "{line} to {server} with {proxy_url:?}, {https_proxy} and {no_proxy:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn exec_and_oidc_credentials_work_and_a_refused_token_is_fetched_again() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let (file, version) = (cluster.folder.path().join("credential"), "client.authentication.k8s.io/v1");
    let hand_out = |token| {
        let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}});
        fs::write(&file, credential.to_string()).unwrap();
    };
    hand_out("expired");
    let exec = json!({"exec": {"apiVersion": version, "command": "cat", "args": [file], "interactiveMode": "Never"}});
    let kubeconfig = cluster.kubeconfig_with(&json!({}), &exec);
    let mut agent = Process::spawn(cluster.agent_command(&server, FLAGS).env("KUBECONFIG", kubeconfig));
    agent.logs("Unauthorized").await;
    hand_out("admin-token");
    cluster.serve("a").await;

    // A service account's token is an ID token too.
    cluster.kubectl("create serviceaccount user", "").ok();
    cluster
        .kubectl("create clusterrolebinding user --clusterrole cluster-admin --serviceaccount default:user", "")
        .ok();
    let token = cluster.kubectl("create token user", "").ok();
    let oidc = json!({"auth-provider": {"name": "oidc", "config": {"id-token": token.trim()}}});
    let list = format!("/nonexistent:{}", cluster.kubeconfig_with(&json!({}), &oidc).display());
    becomes(true, async || run(words(AGENT, "audit").env("KUBECONFIG", &list), "").stdout.starts_with("1 Nodes")).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn nodes_are_read_as_json_where_protobuf_is_not_offered_or_not_readable() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    cluster.join_with("old", "10.0.0.0/24").await;
    let proxy = Proxy::start(&cluster).await;
    let traps = ["limit", "watch"].map(|query| proxy.trap(&format!("GET /api/v1/nodes?&{query}")));
    let agent = proxy.agent(&cluster, &server, FLAGS);
    for trap in traps {
        trap.sprung().await.then(Fate::AsJson);
    }
    assert_eq!(cluster.serve("new").await, "10.0.1.0/24");
    assert!(!agent.log().contains("WARN"), "{}", agent.log());

    drop(agent);
    let mut agent = cluster.agent(&server, FLAGS);
    agent.logs("serving Nodes").await;
    // A Node named "odd", with an annotation that is not UTF-8.
    let node = b"k8s\0\x0a\x0a\x0a\x02v1\x12\x04Node\x12\x0f\x0a\x0d\x0a\x03odd\x62\x06\x0a\x01a\x12\x01\xff";
    let create = http::Request::post("/api/v1/nodes").header("content-type", "application/vnd.kubernetes.protobuf");
    cluster.client.request_text(create.body(node.to_vec()).unwrap()).await.unwrap();
    assert_eq!(cluster.served("odd").await, "10.0.2.0/24");
    assert_mentions(agent.log(), &["as JSON from now on"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_tight_flow_schema_slows_it_with_no_errors() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let limits =
        json!({"nominalConcurrencyShares": 1, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
    let rule = json!({
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"namespace": "default", "name": "agent"}}],
        "resourceRules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "clusterScope": true, "namespaces": ["*"]}],
    });
    for (kind, spec) in [
        ("PriorityLevelConfiguration", json!({"type": "Limited", "limited": limits})),
        (
            "FlowSchema",
            json!({"priorityLevelConfiguration": {"name": "tight"}, "matchingPrecedence": 5, "rules": [rule]}),
        ),
    ] {
        let api = "flowcontrol.apiserver.k8s.io/v1";
        let object = json!({"apiVersion": api, "kind": kind, "metadata": {"name": "tight"}, "spec": spec});
        cluster.kubectl("create -f -", &object.to_string()).ok();
    }
    cluster.kubectl("create serviceaccount agent", "").ok();
    let token = cluster.kubectl("create token agent", "").ok();
    let kubeconfig = cluster.kubeconfig_for(&format!("https://{}", cluster.address), token.trim());
    let start = || {
        let mut command = cluster.agent_command(&server, &format!("{FLAGS} --cluster-id a"));
        Process::spawn(command.env("KUBECONFIG", &kubeconfig))
    };
    // The refusal comes as protobuf too.
    start().logs("nodes is forbidden").await;

    cluster
        .kubectl("create clusterrolebinding agent --clusterrole cluster-admin --serviceaccount default:agent", "")
        .ok();
    cluster.join_all((0..200).map(|at| format!("n{at}"))).await;
    let agent = start();
    assert_eq!(cluster.agrees_with(&server).await.len(), 200);
    assert!(!agent.log().contains("WARN") && !agent.log().contains("ERROR"), "{}", agent.log());
    let metrics = cluster.kubectl("get --raw /metrics", "").ok();
    assert_mentions(metrics, &[r#"apiserver_flowcontrol_rejected_requests_total{flow_schema="tight""#]);
}
