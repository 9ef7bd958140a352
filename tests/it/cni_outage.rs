//! cidrd-cni harms no running pod, whatever is wrong with the server, the credentials or the configuration.

use serde_json::{Value, json};

use crate::support::{
    Server, assert_mentions, becomes,
    pki::Authority,
    plugin::{self, MODES, Network, assert_error},
};

#[tokio::test]
async fn status_succeeds_while_an_add_fails_for_a_cause_that_can_pass() {
    let mut server = plugin::server("").await;
    server.ctl("pool create tiny 10.3.0.0/32 --kind addresses").ok();
    server.ctl("pool create tiny-blocks 10.4.0.0/24 --ipv4-prefix-length 30").ok();
    server.ctl("pool create paused 10.5.0.0/24 --kind addresses --paused").ok();
    server.ctl("pool create paused-blocks 10.6.0.0/16 --paused").ok();
    let only_add_fails = |network: &Network, code, part: &str| {
        assert_error(network.call("ADD", "b"), code, part);
        assert_eq!(network.call("STATUS", "").ok(), "");
    };
    for (mode, suffix) in MODES.into_iter().zip(["", "-blocks"]) {
        let on = |pool: &str| Network::new(&server, mode).with("ipam pool", format!("{pool}{suffix}"));
        let full = on("tiny");
        full.add("a");
        only_add_fails(&full, 100, "no free");
        full.del("a");
        full.add("b");
        only_add_fails(&on("paused"), 11, "paused");
        only_add_fails(&on("not-restored-yet"), 7, "ipam.pool");
        only_add_fails(&on("tiny").with("ipam tokenFile", "/being/rotated"), 7, "/being/rotated");
    }
    let networks = MODES.map(|mode| Network::new(&server, mode).impatient());
    server.process.signal(libc::SIGSTOP);
    networks.iter().for_each(|network| only_add_fails(network, 11, "did not answer"));
    server.process.kill();
    networks.iter().for_each(|network| only_add_fails(network, 11, "cannot connect"));
}

#[tokio::test]
async fn status_fails_for_a_configuration_that_can_never_work() {
    let server = plugin::server("").await;
    for (mode, other) in MODES.into_iter().zip(MODES.into_iter().rev()) {
        for (path, value, part) in [
            ("ipam log_level", "info", "log_level"),
            ("ipam pool", other, "ipam.pool"),
            ("ipam certFile", "/tls.crt", "keyFile"),
            ("ipam caFile", "/ca.crt", "https://"),
        ] {
            assert_error(Network::new(&server, mode).with(path, value).call("STATUS", ""), 7, part);
        }
    }
}

#[tokio::test]
async fn check_answers_from_the_hosts_record_while_the_server_is_away() {
    for mode in MODES {
        let mut server = plugin::server("").await;
        let network = Network::new(&server, mode);
        let (live, deleted) = (network.add("live"), network.add("deleted"));
        let answers_rightly = |network: &Network| {
            network.check("live", &live).ok();
            network.check("live", &format!("{live},192.0.2.9/24")).ok();
            assert_error(network.check("live", &deleted), 102, "prevResult has");
            assert_error(network.check("deleted", &deleted), 102, "no address");
        };
        server.process.kill();
        network.del("deleted");
        answers_rightly(&network);
        server.restart().await;
        answers_rightly(&network.with("ipam tokenFile", "/gone"));
        server.process.signal(libc::SIGSTOP);
        answers_rightly(&network.impatient());
    }
}

#[tokio::test]
async fn check_fails_after_a_restore_only_if_another_owner_holds_the_address() {
    let files = Authority::new();
    let callers = "callers: [{name: cni, role: allocator, token: a-token-of-some-length, owner_prefix: cni}]";
    for mode in MODES {
        let mut server = plugin::server("").await;
        let backup = server.ctl("export").ok();
        let network = Network::new(&server, mode);
        let (live, taken) = (network.add("live"), network.add("taken"));
        let passes = |warning| {
            let checked = network.check("live", &live);
            assert_mentions(&checked.stderr, &[warning]);
            checked.ok();
        };
        server.lose_everything().await;
        network.call("STATUS", "").ok();
        passes("cidrd-cni adopt");
        server.process.kill();
        passes("own record");
        server.restart().await;
        server.ctl_with("import -", backup).ok();
        server.ctl(&format!("adopt other {}", taken.split('/').next().unwrap())).ok();
        passes("cidrd-cni adopt");
        assert_error(network.check("live", &taken), 102, "prevResult has");
        assert_error(network.check("taken", &taken), 102, "other holds it");

        server.flags = format!("--access-file {}", files.write("access.yaml", callers));
        server.restart().await;
        let bounded = network.with("ipam tokenFile", files.write("token", "a-token-of-some-length"));
        bounded.check("live", &live).ok();
        assert_error(bounded.check("taken", &taken), 102, "another owner holds it");
    }
}

#[tokio::test]
#[ignore = "needs root, to put cached results in /var/lib in a mount namespace; run tests/run"]
async fn check_answers_from_the_cached_result_when_data_dir_is_wiped() {
    for mode in MODES {
        let mut server = plugin::server("").await;
        let mut network = Network::new(&server, mode);
        network.mount_results();
        let live = network.add("live");
        plugin::backdate(&network.cache("live", network.call("ADD", "live").json()));
        std::fs::write(network.results().join("net-damaged-eth0"), "{").unwrap();
        std::fs::remove_dir_all(network.data_dir()).unwrap();
        server.process.kill();
        network.check("live", &live).ok();
        assert_error(network.check("unknown", &live), 102, "no address");
        server.lose_everything().await;
        network.check("live", &live).ok();
        server.ctl(&format!("adopt other {}", live.split('/').next().unwrap())).ok();
        assert_error(network.check("live", &live), 102, "other holds it");
    }
}

#[tokio::test]
async fn del_succeeds_with_any_configuration_and_the_address_is_freed() {
    let files = Authority::new();
    let access = files.write("access.yaml", "callers: [{name: cni, role: allocator, token: a-token-of-some-length}]");
    let mut server = Server::start("").await;
    server.ctl("pool create cluster-wide 10.3.0.0/32 --kind addresses").ok();
    server.ctl("pool create node-block 10.4.0.0/24 --ipv4-prefix-length 30").ok();
    server.flags = format!("--access-file {access}");
    server.restart().await;
    let mistakes = [
        ("cniVersion", json!("9.9.9")),
        ("ipam log_level", json!("info")),
        ("ipam server", Value::Null),
        ("ipam space", json!("no good")),
        ("ipam mode", json!(7)),
        ("ipam routes", json!("default")),
        ("ipam tokenFile", json!("/gone")),
        ("ipam tokenFile", json!(files.write("revoked", "a-token-that-was-revoked"))),
    ];
    for mode in MODES {
        // There is one address, so each ADD shows that the DEL before it took effect.
        let network =
            Network::new(&server, mode).with("ipam tokenFile", files.write("token", "a-token-of-some-length"));
        for (at, (path, value)) in mistakes.iter().cloned().enumerate() {
            let broken = network.with(path, value);
            network.add(&format!("pod-{at}"));
            broken.del(&format!("pod-{at}"));
            assert_eq!(broken.call("ADD", "refused").code, Some(1));
            broken.del("refused");
            assert_eq!(network.queued_releases(), usize::from(mode == "cluster-wide"), "{path}");
        }
        network.add("last");
        assert_mentions(network.with("ipam dataDir", "/proc/none").call("DEL", "a").stderr, &["/proc/none"]);
        network.with("ipam dataDir", "/proc/none").del("a");
        network.with("name", "../x").del("a");
    }
}

#[tokio::test]
async fn every_queued_release_goes_with_the_next_call_to_its_server() {
    let (mut server, elsewhere) = (plugin::server("").await, plugin::server("").await);
    let network = Network::new(&server, "cluster-wide");
    let calls = [
        (network.with("name", "net"), "DEL"),
        (network.with("name", "other"), "DEL"),
        (network.with("ipam mode", "node-block").with("ipam pool", "node-block"), "STATUS"),
    ];
    for (caller, command) in calls {
        // These two share a lock file.
        let containers = ["a", "b6829"];
        containers.iter().for_each(|container| drop(network.add(container)));
        server.process.kill();
        containers.iter().for_each(|container| network.del(container));
        server.restart().await;
        network.with("name", "elsewhere").with("ipam server", elsewhere.url()).del("a");
        assert_eq!(network.queued_releases(), 2);
        caller.call(command, "unrelated").ok();
        assert_eq!((network.queued_releases(), server.held().await.len()), (0, 0));
    }
}

#[tokio::test]
async fn an_add_that_outlasts_the_outage_sends_the_queued_releases() {
    let mut server = plugin::server("").await;
    let network = Network::new(&server, "cluster-wide");
    network.add("old");
    server.process.kill();
    network.del("old");
    let same_host = network.with("name", "net");
    let adding = std::thread::spawn(move || same_host.add("new"));
    // The ADD writes its record after its first try at the queue.
    becomes(1, async || network.count_files("*/attachments/*")).await;
    server.restart().await;
    adding.join().unwrap();
    assert_eq!((network.queued_releases(), server.held().await.len()), (0, 1));
}

#[tokio::test]
async fn an_add_that_certainly_got_nothing_queues_no_release() {
    let mut server = plugin::server("").await;
    server.ctl("pool create tiny 10.3.0.0/32 --kind addresses").ok();
    let network = Network::new(&server, "cluster-wide").with("ipam pool", "tiny");
    network.add("live");
    assert_error(network.call("ADD", "refused"), 100, "no free");
    network.del("refused");
    server.process.kill();
    for container in ["unsent", "live"] {
        assert_error(network.impatient().call("ADD", container), 11, "cannot connect");
    }
    network.del("unsent");
    assert_eq!(network.queued_releases(), 0);
    // A repeat that fails does not undo the first grant.
    network.del("live");
    assert_eq!(network.queued_releases(), 1);
}
