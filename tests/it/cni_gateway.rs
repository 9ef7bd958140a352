//! The address that a bridge takes for itself goes to no pod and no other owner.

use serde_json::json;

use crate::support::{
    Server, assert_mentions,
    pki::Authority,
    plugin::{self, Network, assert_error},
};

fn bridge(server: &Server) -> Network {
    Network::new(server, "cluster-wide").with("ipam pool", "w").with("isGateway", true)
}

#[tokio::test]
async fn nobody_gets_the_gateway_that_a_bridge_chooses() {
    let server = Server::start("").await;
    for (at, (key, value)) in
        [("isGateway", json!(true)), ("isdefaultgateway", json!(true)), ("type", json!("ptp"))].into_iter().enumerate()
    {
        server.ctl(&format!("pool create p{at} 10.{at}.0.0/30 10.{at}.1.0/30 fd0{at}::/64 --kind addresses")).ok();
        let network = Network::new(&server, "cluster-wide").with("ipam pool", format!("p{at}")).with(key, value);
        let fixed = network.with("args cni ips", json!([format!("fd0{at}::1")]));
        assert_error(fixed.call("ADD", "fixed"), 101, "is the gateway");
        for range in 0..2 {
            let expected = json!([
                {"address": format!("10.{at}.{range}.2/30"), "gateway": format!("10.{at}.{range}.1")},
                {"address": format!("fd0{at}::{}/64", range + 2), "gateway": format!("fd0{at}::1")},
            ]);
            assert_eq!(network.call("ADD", &range.to_string()).json()["ips"], expected);
        }
        assert_error(network.call("ADD", "third"), 100, "no free");
        server.ctl(&format!("allocate vm --pool p{at}")).fails(5, &["no free"]);
    }
    let plain = Network::new(&server, "cluster-wide").with("ipam pool", "p0").with("isGateway", false);
    assert_error(plain.with("args cni ips", json!(["10.0.0.1"])).call("ADD", "a"), 101, "cni/gateway/10.0.0.1");
    server.ctl("pool create plain 10.8.0.0/24 --kind addresses").ok();
    assert_eq!(plain.with("ipam pool", "plain").call("ADD", "a").json()["ips"], json!([{"address": "10.8.0.1/24"}]));

    server.ctl("pool create routed fd09::/64 --kind addresses --gateway fe80::1").ok();
    let routed = plain.with("ipam pool", "routed").with("isGateway", true).call("ADD", "b").json();
    assert_eq!(routed["ips"], json!([{"address": "fd09::1/64", "gateway": "fe80::1"}]));
}

#[tokio::test]
async fn no_pod_starts_in_a_range_whose_gateway_another_owner_holds() {
    let server = Server::start("").await;
    server.ctl("pool create w 10.4.0.0/24 --kind addresses").ok();
    server.ctl("allocate vm --pool w").ok();
    let network = bridge(&server);
    for part in ["gateway 10.4.0.1", "--gateway"] {
        assert_error(network.call("ADD", "a"), 101, part);
    }
    network.adopt().fails(1, &["gateway 10.4.0.1"]);
    assert_eq!(server.held().await.len(), 1);
    server.ctl("release vm").ok();
    assert_eq!(network.add("a"), "10.4.0.2/24");

    server.ctl("adopt typo 10.4.0.1");
    assert_error(network.call("ADD", "b"), 101, "gateway 10.4.0.1");
    network.check("a", "10.4.0.2/24").ok();
    server.ctl("pool update w --gateway 10.4.0.254").ok();
    assert_eq!(network.call("ADD", "b").json()["ips"][0]["gateway"], "10.4.0.254");

    server.ctl("pool create two 10.5.0.0/24 10.6.0.0/24 --kind addresses").ok();
    server.ctl("allocate vm --pool two").ok();
    let added = network.with("ipam pool", "two").call("ADD", "c");
    assert_mentions(&added.stderr, &["no pod gets an address in 10.5.0.0/24"]);
    assert_eq!(plugin::addresses(added), "10.6.0.2/24");
}

#[tokio::test]
async fn hosts_share_a_reservation_that_outlasts_their_pods_and_a_restore() {
    let files = Authority::new();
    let caller = "name: cni, role: allocator, token: a-token-of-some-length, pools: [w], owner_prefix: cni/";
    let access = files.write("access.yaml", &format!("callers: [{{{caller}, adopt_outside_pools: false}}]"));
    let mut server = Server::start("").await;
    server.ctl("pool create w 10.4.0.0/24 fd04::/64 --kind addresses").ok();
    let backup = server.ctl("export").ok();
    server.flags = format!("--access-file {access}");
    server.restart().await;
    let token = files.write("token", "a-token-of-some-length");
    let hosts = [(); 4].map(|()| bridge(&server).with("ipam tokenFile", &*token));
    std::thread::scope(|scope| hosts.iter().for_each(|host| drop(scope.spawn(|| host.add("a")))));
    hosts.iter().for_each(|host| drop(host.with("cni.dev/valid-attachments", json!([])).call("GC", "").ok()));
    server.flags.clear();
    server.restart().await;
    let reserved = server.held().await;
    assert_eq!(Vec::from_iter(reserved.keys()), ["cni/gateway/10.4.0.1", "cni/gateway/fd04::1"]);

    server.lose_everything().await;
    server.ctl_with("import -", backup).ok();
    for host in &hosts {
        let adopted = host.adopt();
        assert_mentions(&adopted.stderr, &["has the gateway 10.4.0.1", "has the gateway fd04::1"]);
        adopted.ok();
    }
    assert_eq!(server.held().await, reserved);
}

#[tokio::test]
async fn on_a_slice_a_bridge_takes_the_gateway_of_the_subnet() {
    let server = Server::start("").await;
    server.ctl("pool create lan 10.1.0.0/24 fd01::/64 --kind addresses --gateway 10.1.0.254").ok();
    server.ctl("pool create w 10.1.0.10-10.1.0.20 fd01::10-fd01::20 --parent lan").ok();
    let expected =
        json!([{"address": "10.1.0.10/24", "gateway": "10.1.0.254"}, {"address": "fd01::10/64", "gateway": "fd01::1"}]);
    assert_eq!(bridge(&server).call("ADD", "a").json()["ips"], expected);
    assert_eq!(
        Vec::from_iter(server.held().await.into_keys().filter(|it| it.contains("gateway"))),
        ["cni/gateway/fd01::1"]
    );
}

#[tokio::test]
async fn a_pod_never_gets_the_gateway_of_another_network_on_its_block() {
    let server = Server::start("").await;
    server.ctl("adopt host/a 10.0.1.0/29").ok();
    let first = Network::new(&server, "node-block").with("ipam blockOwner", "host/a").with("ipam pool", json!(null));
    let second = first.with("name", "second").with("ipam gateway", "10.0.1.6");
    assert_eq!(first.add("a"), "10.0.1.2/29");
    assert_eq!(["b", "c", "d"].map(|pod| second.add(pod)), ["10.0.1.3/29", "10.0.1.4/29", "10.0.1.5/29"]);
    for network in [first, second] {
        network.call("ADD", "e").fails(1, &["has no free address"]);
    }
}
