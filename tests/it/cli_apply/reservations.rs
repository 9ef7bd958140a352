//! Fixed reservations in the file.

use super::{apply, pool_of, pools, revision};
use crate::support::{Server, assert_mentions};

fn file(reservations: &str) -> String {
    format!("name: net\npools: [{{name: top, ranges: [10.0.0.0/16, 'fd00::/48']}}]\nreservations: [{reservations}]")
}

#[tokio::test]
async fn a_reservation_lands_in_its_new_pool_and_a_carve_goes_around_it() {
    let server = Server::start("").await;
    let file = "reservations:
- {owner: vpn, blocks: [10.0.0.0/24]}
- {owner: printer, blocks: [10.0.200.7]}
pools:
- {name: carved, parent: top, carve: [ipv4/20]}
- {name: lan, parent: top, kind: addresses, ranges: [10.0.200.0/24]}
- {name: top, ranges: [10.0.0.0/16]}";
    apply(&server, "", file).ok();
    assert_eq!(pools(&server).await[0], "carved<top 10.0.16.0/20");
    assert_eq!([pool_of(&server, "vpn").await, pool_of(&server, "printer").await], ["top", "lan"]);
    let before = revision(&server);
    assert_mentions(apply(&server, "", file).ok(), &["reservation vpn unchanged\nreservation printer unchanged\n"]);
    assert_eq!(revision(&server), before);
}

#[tokio::test]
async fn an_address_that_someone_else_holds_fails_the_whole_run() {
    let server = Server::start("").await;
    server.ctl("adopt web 10.0.1.0/24").ok();
    let taken = file("{owner: vpn, blocks: [10.0.1.7]}");
    apply(&server, "", &taken).fails(4, &["line 3: reservation vpn", "\"web\" holds", "nothing was changed"]);
    let twice = file("{owner: a, blocks: [10.0.2.0/24]}, {owner: b, blocks: [10.0.2.7]}");
    apply(&server, "", &twice).fails(4, &["reservation b", "\"a\" holds"]);
    assert_eq!(revision(&server), "1");
}

#[tokio::test]
async fn a_file_changes_a_reservation_but_never_frees_its_address() {
    let server = Server::start("").await;
    server.ctl("adopt vpn 10.0.1.0/24 --ttl 1h --label old=1 --description old").ok();
    let both = file("{owner: vpn, blocks: [10.0.1.0/24, 'fd00::/64'], labels: {vlan: 010}}");
    assert_mentions(
        apply(&server, "", &both).ok(),
        &["labels: old=1 -> vlan=010", "description: old -> none", "ttl: 1h -> none"],
    );
    assert_eq!(server.ctl_with("diff -f -", &both).ok(), "");

    let moved = file("{owner: vpn, blocks: [10.0.2.0/24]}");
    apply(&server, "--prune", &moved).fails(4, &["holds 10.0.1.0/24, fd00::/64", "release it first"]);
    server.ctl_with("diff -f -", &moved).fails(1, &["reservation vpn would be refused"]);
    assert_mentions(apply(&server, "--prune", &file("")).ok(), &["reservation vpn kept"]);
    assert_eq!(server.held_by("vpn").await, "10.0.1.0/24,fd00::/64");
}

#[tokio::test]
async fn a_reservation_that_a_node_has_taken_up_is_left_alone() {
    let server = Server::start("").await;
    let reserved = file("{owner: node/a, blocks: [10.0.1.0/24], labels: {rack: r1}}");
    apply(&server, "", &reserved).ok();
    server.ctl("allocate node/a --pool top --cidr 10.0.1.0/24 --uid one --label cluster=east").ok();
    let before = revision(&server);
    assert_mentions(apply(&server, "", &reserved).stderr, &["node/a is in use"]);
    apply(&server, "", &reserved.replace("/24]", "/24, 'fd00::/64']")).fails(4, &["cannot gain a block"]);
    assert_eq!(revision(&server), before);
}

#[tokio::test]
async fn a_cooling_address_is_reserved_only_for_its_last_owner_and_a_subnets_own_get_a_warning() {
    let server = Server::start("").await;
    let lan = "pools: [{name: lan, kind: addresses, ranges: [10.0.0.0/24], gateways: [10.0.0.1], cooldown: 1h}]";
    let file = |owner: &str, block: &str| format!("{lan}\nreservations: [{{owner: {owner}, blocks: [{block}]}}]");
    apply(&server, "", lan).ok();
    server.ctl("adopt old 10.0.0.9").ok();
    server.ctl("release old").ok();
    for block in ["10.0.0.9", "10.0.0.8/30"] {
        apply(&server, "", &file("new", block)).fails(4, &["reservation new", "10.0.0.9/32", "cooling down until"]);
    }
    server.ctl_with("diff -f -", file("new", "10.0.0.9")).fails(1, &["reservation new would be refused"]);
    for (owner, block, warning) in [
        ("a", "10.0.0.1", "is the gateway of 10.0.0.0/24"),
        ("b", "10.0.0.0", "is the network address"),
        ("c", "10.0.0.254/31", "contains the broadcast address"),
    ] {
        assert_mentions(apply(&server, "", &file(owner, block)).stderr, &[warning]);
    }
    assert_eq!(apply(&server, "", &file("old", "10.0.0.9")).stderr, "");
    assert_eq!(server.held_by("old").await, "10.0.0.9/32");
}

#[tokio::test]
async fn a_reservation_becomes_a_pool_by_the_steps_that_the_refusal_names() {
    let server = Server::start("").await;
    let before = file("{owner: planned, blocks: [10.0.16.0/20]}");
    let after = file("").replace("pools: [", "pools: [{name: paris, parent: top, ranges: [10.0.16.0/20]}, ");
    let create = "pool create paris --from-reservation planned --paused";
    apply(&server, "", &before).ok();
    for flags in ["", "--absorb --prune"] {
        apply(&server, flags, &after).fails(4, &[create, "--claim"]);
    }
    server.ctl(create).ok();
    apply(&server, "", &before).fails(4, &["reservation planned", "whole range of pool paris", "--claim"]);
    apply(&server, "--claim", &after).ok();
    server.ctl("pool resume paris").ok();
    assert_eq!(server.ctl_with("diff -f - --prune", &after).ok(), "");
    assert_mentions(server.ctl("allocate first --pool paris --dry-run").ok(), &["10.0.16.0/24"]);
    assert_mentions(apply(&server, "--prune", &before).ok(), &["pool paris deleted", "reservation planned created"]);
}
