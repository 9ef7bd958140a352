//! cidrd-cni leaks no address, and frees no live one.

use std::{collections::BTreeSet, fs, io::Write, process::Stdio, time::Duration};

use serde_json::json;

use crate::support::{
    Server,
    plugin::{self, MODES, Network, addresses, assert_error, machine},
    run, words,
};

/// The attachments that the server has, without their host.
async fn attached(server: &Server) -> Vec<String> {
    let mut paths: Vec<_> = server
        .held()
        .await
        .keys()
        .filter_map(|owner| Some(owner.strip_prefix("cni/")?.split_once('/')?.1.to_owned()))
        .collect();
    paths.sort();
    paths
}

fn holds(network: &Network, container: &str) -> bool {
    !network.with("prevResult ips", json!([])).call("CHECK", container).stdout.contains("holds no address")
}

fn copy(from: &std::path::Path, to: &std::path::Path) {
    run(words("cp", "-aT").arg(from).arg(to), "").ok();
}

#[tokio::test]
async fn del_succeeds_when_repeated_without_state_and_with_the_server_away() {
    let mut server = plugin::server("").await;
    let network = Network::new(&server, "cluster-wide");
    for container in ["stateless", "offline", "reused"] {
        network.add(container);
    }
    network.del("never-added");
    fs::remove_dir_all(network.data_dir().join("state")).unwrap();
    network.del("stateless");
    network.del("stateless");
    network.add("offline");
    network.add("reused");
    assert_eq!(attached(&server).await, ["net/offline/eth0", "net/reused/eth0"]);

    server.process.kill();
    for container in ["offline", "offline", "reused"] {
        network.del(container);
    }
    let with_pending_releases = network.folder.path().join("copy");
    copy(&network.data_dir(), &with_pending_releases);
    server.restart().await;
    network.add("reused");
    assert_eq!(attached(&server).await, ["net/reused/eth0"]);

    // A release that is delivered twice has the old uid.
    copy(&with_pending_releases, &network.data_dir());
    network.with("ipam server", &*server.address).add("next");
    assert_eq!(attached(&server).await, ["net/next/eth0", "net/reused/eth0"]);
}

#[tokio::test]
async fn a_grant_whose_add_timed_out_is_freed_even_if_it_lands_after_the_del() {
    let server = plugin::server("").await;
    let network = Network::new(&server, "cluster-wide");
    network.add("first");
    let owner = server.held().await.into_keys().next().unwrap();
    server.process.signal(libc::SIGSTOP);
    for container in ["early", "late"] {
        assert_error(network.impatient().call("ADD", container), 11, "did not answer");
    }
    server.process.signal(libc::SIGCONT);
    // Whether or not the server acted on those calls, it has now.
    server.ctl(&format!("allocate {} --pool cluster-wide", owner.replace("first", "early"))).ok();
    network.del("early");
    assert!(!holds(&network, "early"));
    server.ctl(&format!("release {}", owner.replace("first", "late"))).ok();
    network.del("late");
    server.ctl(&format!("allocate {} --pool cluster-wide", owner.replace("first", "late"))).ok();
    network.del("first");
    assert_eq!(attached(&server).await, [""; 0]);
}

#[tokio::test]
async fn gc_keeps_an_unlisted_attachment_while_its_namespace_exists() {
    let server = plugin::server("").await;
    for mode in MODES {
        let network = Network::new(&server, mode);
        let netns = network.folder.path().join("netns");
        std::fs::write(&netns, "").unwrap();
        crate::support::run(network.command("ADD", "pod").env("CNI_NETNS", &netns), network.config.to_string()).ok();
        let is_held_after_gc = || {
            network.with("cni.dev/valid-attachments", json!(null)).call("GC", "").ok();
            holds(&network, "pod")
        };
        assert!(is_held_after_gc());
        std::fs::remove_file(&netns).unwrap();
        assert!(!is_held_after_gc());
    }
}

#[tokio::test]
async fn gc_frees_only_this_hosts_unlisted_attachments_on_this_network() {
    let server = plugin::server("").await;
    for mode in MODES {
        let (network, other_host) = (Network::new(&server, mode), Network::new(&server, mode));
        let other_network = network.with("name", "net-2");
        let all = [(&network, "live"), (&network, "dead"), (&other_host, "dead"), (&other_network, "dead")];
        for (network, container) in all {
            network.add(container);
        }
        let left_after = |key, list| {
            network.with(key, list).call("GC", "").ok();
            all.map(|(network, container)| holds(network, container))
        };
        assert_eq!(left_after("unrelated", json!([])), [true; 4]);
        assert_eq!(
            left_after("cni.dev/valid-attachments", json!([{"containerID": "live", "ifname": "eth0"}])),
            [true, false, true, true]
        );
        assert_eq!(left_after("cni.dev/attachments", json!(null)), [false, false, true, true]);
    }
}

#[tokio::test]
async fn an_operator_frees_a_dead_host_with_one_selector() {
    let server = plugin::server("").await;
    let dead = Network::new(&server, "cluster-wide");
    dead.add("a");
    dead.with("ipam mode", "node-block").with("ipam pool", "node-block").add("b");
    let id =
        server.ctl("list -o json").json()["allocations"][0]["labels"]["cidrd.io/host"].as_str().unwrap().to_owned();
    Network::new(&server, "cluster-wide").add("alive");
    server.ctl(&format!("release --selector cidrd.io/host={id} --yes")).ok();
    assert_eq!((attached(&server).await, server.held().await.len()), (vec!["net/alive/eth0".to_owned()], 1));
}

#[tokio::test]
async fn a_plugin_killed_in_mid_call_leaks_nothing() {
    let server = plugin::server("").await;
    server.ctl("pool create eight 10.3.0.0/29 --kind addresses --gateway 10.3.0.1").ok();
    server.ctl("pool create eights 10.4.0.0/24 --ipv4-prefix-length 29").ok();
    let mut random = fastrand::Rng::with_seed(6);
    for (mode, pool) in MODES.into_iter().zip(["eight", "eights"]) {
        let network = Network::new(&server, mode).with("ipam pool", pool);
        let started = std::time::Instant::now();
        let mut given = BTreeSet::from([network.add("keeper")]);
        let call_takes = started.elapsed().min(Duration::from_millis(50));
        for round in 0..60 {
            let container = format!("pod-{}", round % 3);
            for command in &["ADD", "DEL"][..random.usize(1..3)] {
                let mut call =
                    network.command(command, &container).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
                call.stdin.take().unwrap().write_all(network.config.to_string().as_bytes()).unwrap();
                std::thread::sleep(call_takes.mul_f64(random.f64()));
                call.kill().unwrap();
                call.wait().unwrap();
            }
            network.del(&container);
        }
        given.extend((0..4).map(|at| network.add(&format!("last-{at}"))));
        assert_eq!(given.len(), 5, "every address of the /29 can be had, once");
    }
}

#[tokio::test]
#[ignore = "starts 4,096 processes; run tests/run"]
async fn a_burst_of_128_pods_with_16_interfaces_gets_distinct_addresses() {
    let server = plugin::server("").await;
    for mode in MODES {
        let mut network = Network::new(&server, mode);
        network.config["ipam"].as_object_mut().unwrap().remove("timeout");
        let add = |pod: usize, interface: usize| {
            addresses(run(
                network.command("ADD", &format!("pod-{pod}")).env("CNI_IFNAME", format!("net{interface}")),
                network.config.to_string(),
            ))
        };
        let given: Vec<String> = std::thread::scope(|scope| {
            let pods: Vec<_> = (0..128)
                .map(|pod| scope.spawn(move || Vec::from_iter((0..16).map(|interface| add(pod, interface)))))
                .collect();
            pods.into_iter().flat_map(|pod| pod.join().unwrap()).collect()
        });
        assert_eq!(given.iter().flat_map(|both| both.split(',')).collect::<BTreeSet<_>>().len(), 2 * 2048);
    }
}

#[tokio::test]
#[ignore = "needs root, to change the boot ID in a mount namespace; run tests/run"]
async fn the_first_call_after_a_reboot_frees_the_last_boot_but_no_add_beside_it() {
    let server = plugin::server("").await;
    for mode in MODES {
        let mut network = Network::new(&server, mode);
        for at in 0..20 {
            network.add(&format!("pod-{at}"));
        }
        let boot_id = network.folder.path().join("boot_id");
        fs::write(&boot_id, "the-next-boot\n").unwrap();
        network.mounts = format!("/bin/mount --bind {} /proc/sys/kernel/random/boot_id", boot_id.display());
        let network = &network;
        // Half of these repeat a container ID of the last boot.
        std::thread::scope(|scope| {
            (10..30).for_each(|at| drop(scope.spawn(move || network.add(&format!("pod-{at}")))))
        });
        assert_eq!(Vec::from_iter((0..30).filter(|at| holds(network, &format!("pod-{at}")))), Vec::from_iter(10..30));
    }
    assert_eq!(attached(&server).await.len(), 20);
}

#[tokio::test]
#[ignore = "needs root, to change the network cards in a mount namespace; run tests/run"]
async fn a_host_keeps_its_id_for_a_whole_boot_without_its_cards_or_its_data_dir() {
    let server = plugin::server("").await;
    let mut network = Network::new(&server, "cluster-wide");
    network.mounts = machine("1", "one", &["card"]);
    network.add("before-reboot");
    network.mounts = machine("2", "one", &["card"]);
    let first = network.add("a");
    network.mounts = machine("2", "one", &["hot-plugged"]);
    network.add("b");
    fs::remove_dir_all(network.data_dir()).unwrap();
    network.del("b");
    assert_eq!(network.add("a"), first);
    assert_eq!(attached(&server).await, ["net/a/eth0"]);

    network.mounts = machine("3", "one", &["card"]);
    network.add("after-reboot");
    assert_eq!(attached(&server).await, ["net/after-reboot/eth0"]);
}

#[tokio::test]
#[ignore = "needs root, to change the boot ID in a mount namespace; run tests/run"]
async fn a_data_dir_of_format_1_opens_whole() {
    let mut server = Server::start("").await;
    let mut network = Network::new(&server, "cluster-wide");
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/cni-data-v1.tar.gz");
    run(words("tar", "-xz -f").arg(fixture).arg("-C").arg(network.folder.path()), "").ok();
    network.mount_results();
    network.mounts += &format!("; {}", machine("fixture-boot", "fixture-firmware", &[]));
    let blocks = network.with("name", "pods").with("ipam mode", "node-block").with("ipam pool", "node-block");
    server.ctl(&format!("import {}", network.folder.path().join("backup.jsonl").display())).ok();
    server.ctl("pool resume --all").ok();

    server.process.kill();
    network.check("live", "10.1.0.2/24").ok();
    blocks.check("live", "10.2.0.2/24,fd02::2/64").ok();
    assert_eq!(blocks.add("live"), "10.2.0.2/24,fd02::2/64");
    assert_eq!(blocks.add("new"), "10.2.0.4/24,fd02::4/64");
    assert_error(blocks.with("args cni ips", json!(["10.2.0.2"])).call("ADD", "thief"), 101, "pods/live/eth0");

    server.restart().await;
    assert_eq!(attached(&server).await, ["net/adopted/eth0", "net/live/eth0", "net/queued/eth0"]);
    fs::remove_file(network.results().join("net-adopted-eth0")).unwrap();
    assert_eq!(network.add("live"), "10.1.0.2/24");
    assert_eq!(attached(&server).await, ["net/live/eth0"]);
    network.del("live");
    assert_eq!(attached(&server).await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs root, to change the hardware's ID in a mount namespace; run tests/run"]
async fn a_cloned_data_dir_becomes_a_new_host_and_frees_nothing() {
    let server = plugin::server("").await;
    let clones = [machine("1", "two", &[]), machine("2", "one", &["other"])];
    for (mode, cloned_to) in MODES.into_iter().flat_map(|mode| clones.iter().map(move |clone| (mode, clone))) {
        let (mut original, mut clone) = (Network::new(&server, mode), Network::new(&server, mode));
        (original.mounts, clone.mounts) = (machine("1", "one", &["card"]), cloned_to.clone());
        let first = original.add("a");
        copy(&original.data_dir(), &clone.data_dir());
        clone.del("a");
        clone.with("cni.dev/valid-attachments", json!([])).call("GC", "").ok();
        assert_ne!(clone.add("a"), first);
        assert!(holds(&original, "a"));
        assert_eq!(original.add("a"), first);

        let ids = || fs::read_dir(original.data_dir().join("state")).unwrap().map(|id| id.unwrap().path());
        let (before, mut upgraded) = (Vec::from_iter(ids()), original.with("name", "net"));
        upgraded.mounts = machine("3", "one", &["added", "card"]);
        upgraded.add("b");
        assert_eq!(Vec::from_iter(ids()), before);
    }
}
