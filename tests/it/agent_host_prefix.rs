//! IPv6 from each host's own prefix.

use serde_json::{Value, json};

use crate::support::{AGENT, Process, Server, becomes, cidr, cluster::Cluster, netns::Netns, proxy::Proxy};

const ANNOTATION: &str = "cidrd.io/host-prefixes";
const FLAGS: &str = "--cluster-cidr=10.32.0.0/12,fd00:10:32::/64 --node-cidr-mask-size-ipv4=24 --node-cidr-mask-size-ipv6=80 --ipv6-source=host-prefix";

fn on(prefixes: &str) -> Value {
    json!({"metadata": {"annotations": {ANNOTATION: prefixes}}})
}

async fn pools(server: &Server) -> Vec<String> {
    server.client().list_pools(None).await.unwrap().items.into_iter().map(|pool| pool.spec.name).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn five_nodes_on_two_hosts_get_blocks_of_their_own_hosts_prefix() {
    let (cluster, mut server) = tokio::join!(Cluster::start(), Server::start(""));
    let nodes = [
        ("a1", "2001:db8:a::11"),
        ("a2", "2001:db8:a:0:1::12"),
        ("a3", "2001:db8:a::13"),
        ("b1", "2001:db8:b::11"),
        ("b2", "2001:db8:b::12"),
    ];
    for (name, address) in nodes {
        cluster.create(name, on(&format!("{address}/64"))).await;
    }
    let _agent = cluster.agent(&server, &format!("{FLAGS} --host-prefix-gateway ::2:0:0:1"));
    let held = cluster.agrees_with(&server).await;
    let family = |at: usize, host: &str| {
        let of_host = held.iter().filter(|(owner, _)| owner.starts_with(&format!("node/kubernetes/{host}")));
        let mut blocks: Vec<_> = of_host.map(|(_, blocks)| blocks.split(',').nth(at).unwrap().to_owned()).collect();
        blocks.sort();
        blocks
    };
    assert_eq!(family(0, ""), Vec::from_iter((0..5).map(|at| format!("10.32.{at}.0/24"))));
    assert_eq!(family(1, "a"), ["2001:db8:a:0:3::/80", "2001:db8:a:0:4::/80", "2001:db8:a:0:5::/80"]);
    assert_eq!(family(1, "b"), ["2001:db8:b:0:1::/80", "2001:db8:b:0:3::/80"]);

    let all = ["kubernetes-host-2001-db8-a-64", "kubernetes-host-2001-db8-b-64", "kubernetes-pods"];
    assert_eq!(pools(&server).await, all);
    server.lose_everything().await;
    becomes(all, async || pools(&server).await).await;
    assert_eq!(cluster.agrees_with(&server).await, held);

    cluster.delete("b1").await;
    cluster.delete("b2").await;
    becomes([all[0], all[2]], async || pools(&server).await).await;

    let holder = held.iter().find(|(_, blocks)| blocks.contains("a:0:3::")).unwrap().0.rsplit('/').next().unwrap();
    cluster.create("late", on("2001:db8:a:0:3::1/64")).await;
    for node in ["late", holder] {
        cluster.warns(node, "CIDRHoldsNodeAddress", &["2001:db8:a:0:3::1", "2001:db8:a:0:3::/80"]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_node_without_a_usable_prefix_waits_and_is_told_why() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start("--pool other=2001:db8:f::/48"));
    let mut agent = cluster.agent(&server, &format!("{FLAGS} --host-prefix-allow 2001:db8::/32,fd00::/8"));
    cluster.join("silent").await;
    cluster.warns("silent", "CIDRNotAvailable", &["waiting for the annotation"]).await;
    cluster.create("none", on("")).await;
    cluster.warns("none", "CIDRNotAvailable", &["no IPv6 prefix", "--host-prefix-fallback"]).await;
    for (name, annotation, cause) in [
        ("small", "2001:db8::1/120", "too small"),
        ("lone", "2001:db8::1/128", "lone address"),
        ("typo", "2001:db8::g/64", "\"2001:db8::g\" is not an IP address"),
        ("foreign", "2001:dead::1/64", "outside --host-prefix-allow"),
        ("thief", "2001:db8:f::1/64", "overlaps pool \"other\""),
        ("insider", "fd00:10:32::1/64", "overlaps pool \"kubernetes-pods\""),
    ] {
        cluster.create(name, on(annotation)).await;
        cluster.warns(name, "CIDRAssignmentFailed", &[cause]).await;
    }
    assert_eq!(server.held().await.len(), 0);
    assert_eq!(pools(&server).await, ["kubernetes-pods", "other"]);
    cluster.patch("lone", on("2001:db8::1/128,2001:db8:1::1/96")).await;
    assert_eq!(cluster.served("lone").await, "10.32.0.0/24,2001:db8:1::1:0/112");

    agent.terminate().await;
    let _agent = cluster.agent(&server, &format!("{FLAGS} --host-prefix-allow 2001:db8::/32 --host-prefix-fallback"));
    assert_eq!(cluster.served("none").await, "10.32.1.0/24,fd00:10:32::/80");
    cluster.create("last", on("2001:db8:2::1/64")).await;
    cluster.served("last").await;
    assert_eq!(server.held().await.len(), 3, "only the Node that published no prefix falls back");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, iproute2, ping, etcd and kube-apiserver; run tests/run"]
async fn published_prefixes_follow_the_interfaces_and_route_between_pods() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let proxy = Proxy::start(&cluster).await;
    let kubeconfig = cluster.kubeconfig_for("http://127.0.0.1:8080", "unused");
    let annotation = async |name| {
        cluster.nodes().get(name).await.unwrap().metadata.annotations.and_then(|mut all| all.remove(ANNOTATION))
    };
    let publish = |host: &Netns, flags: &str| {
        Process::spawn(host.command(&format!("{AGENT} publish {flags}")).env("KUBECONFIG", &kubeconfig))
    };

    let router = Netns::new();
    router.run("sysctl -qw net.ipv6.conf.all.forwarding=1");
    let (hosts, pods) = ([Netns::new(), Netns::new()], [Netns::new(), Netns::new()]);
    for (host, name) in hosts.iter().zip(["a", "b"]) {
        host.forward(8080, proxy.address.clone());
        host.link("eth0", &router, &format!("to-{name}"));
        host.run("sysctl -qw net.ipv6.conf.all.forwarding=1 net.ipv6.conf.eth0.use_tempaddr=2");
        host.ip(&format!("addr add 2001:db8:{name}::2/64 dev eth0; addr add fe80::2/64 dev eth0; route add default via fe80::1 dev eth0"));
        router.ip(&format!(
            "addr add fe80::1/64 dev to-{name}; route add 2001:db8:{name}::/64 via fe80::2 dev to-{name}"
        ));
        cluster.join(name).await;
    }
    let [a, b] = &hosts;
    a.ip("addr add fd00:1::1/64 dev eth0; addr add 2001:db8:dead::1/64 dev eth0 preferred_lft 0; addr add 192.0.2.1/24 dev eth0");
    a.ip("link add cni0 type bridge; link set cni0 up; addr add 2001:db8:c::1/64 dev cni0");
    a.ip("tuntap add vpn mode tun; addr add 2001:db8:d::1/64 dev vpn nodad");
    let _publishers = [publish(a, "--node-name a"), publish(b, "--node-name b --no-prefix-after 100ms")];
    becomes(Some("2001:db8:a::2/64".to_owned()), async || annotation("a").await).await;

    let _agent = cluster.agent(&server, FLAGS);
    let mut addresses = Vec::new();
    for ((host, pod), name) in hosts.iter().zip(&pods).zip(["a", "b"]) {
        let block = cidr(cluster.served(name).await.split(',').nth(1).unwrap());
        assert_eq!(block, cidr(&format!("2001:db8:{name}:0:1::/80")));
        let base = block.address();
        host.link("pod", pod, "eth0");
        host.ip(&format!("addr add {base}1/80 dev pod"));
        pod.ip(&format!("addr add {base}2/80 dev eth0; route add default via {base}1"));
        addresses.push(format!("{base}2"));
    }
    pods[0].run(&format!("ping -c 1 -w 30 {}", addresses[1]));

    // The kernel derives a temporary address from this one.
    b.ip("addr add 2001:db8:e::2/64 dev eth0 mngtmpaddr valid_lft 9000 preferred_lft 9000");
    assert!(b.run("ip -6 addr").contains("temporary"));
    becomes(Some("2001:db8:b::2/64,2001:db8:e::2/64".to_owned()), async || annotation("b").await).await;
    b.ip("addr flush dev eth0 scope global");
    becomes(Some(String::new()), async || annotation("b").await).await;

    cluster.patch("a", on("2001:db8:bad::1/64")).await;
    becomes(Some("2001:db8:a::2/64".to_owned()), async || annotation("a").await).await;
    cluster.join("chosen").await;
    let _chosen = publish(a, "--node-name chosen --interface cni*,eth0 --exclude-interface eth0");
    becomes(Some("2001:db8:c::1/64".to_owned()), async || annotation("chosen").await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_new_mask_size_locks_no_host_out_and_a_waiting_successor_frees_the_old_blocks() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let mut agent = cluster.agent(&server, "--ipv6-source host-prefix");
    for name in ["stays", "reborn"] {
        cluster.create(name, on("2001:db8::1/56")).await;
        cluster.served(name).await;
    }
    agent.terminate().await;
    cluster.delete("reborn").await;
    cluster.join("reborn").await;
    let _agent = cluster.agent(&server, "--ipv6-source host-prefix --node-cidr-mask-size-ipv6 64");
    cluster.create("new", on("2001:db8::2/56")).await;
    assert_eq!(cluster.served("new").await, cidr("2001:db8:0:0:3::/80").to_string());
    becomes("", async || server.held_by("node/kubernetes/reborn").await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_node_never_draws_from_another_hosts_prefix_inside_its_own() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    let _agent = cluster.agent(&server, "--ipv6-source host-prefix");
    cluster.create("inner", on("2001:db8:a:0:0:1::1/96")).await;
    cluster.served("inner").await;
    cluster.create("outer", on("2001:db8:a::2/64")).await;
    cluster.warns("outer", "CIDRAssignmentFailed", &["overlaps pool"]).await;
}
