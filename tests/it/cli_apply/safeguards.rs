//! A file does not end a pause, a drain, a cooldown or an exclusion by moving addresses between pools.

use super::{apply, pool_of, pools};
use crate::support::{Server, assert_mentions};

const CORP: &str = "{name: corp, ranges: [10.0.0.0/8]}";

fn file(pools: &[&str]) -> String {
    format!("name: net\npools: [{}]", pools.join(", "))
}

async fn server_after(pools: &[&str], commands: &[&str]) -> Server {
    let server = Server::start("").await;
    apply(&server, "", &file(pools)).ok();
    commands.iter().for_each(|command| drop(server.ctl(command).ok()));
    server
}

#[tokio::test]
async fn after_a_restore_a_pool_that_the_backup_lacks_does_not_start_open() {
    let backup = tempfile::tempdir().unwrap();
    let backup = backup.path().join("backup.jsonl").display().to_string();
    let old = server_after(&[CORP], &[&format!("export {backup}")]).await;
    let (dmz, lab) = ("{name: dmz, ranges: [172.16.0.0/16]}", "{name: lab, parent: corp, ranges: [10.1.0.0/16]}");
    apply(&old, "", &file(&[CORP, dmz, lab])).ok();
    assert_mentions(old.ctl("allocate web --pool dmz").ok(), &["172.16.0.0/24"]);

    let new = Server::start("").await;
    new.ctl(&format!("import {backup}")).ok();
    apply(&new, "", &file(&[CORP, dmz])).fails(6, &["dmz", "corp is paused", "--paused", "paused: false"]);
    new.ctl_with("diff -f -", file(&[CORP, dmz])).fails(1, &["pool dmz would be created"]);
    apply(&new, "", &file(&[CORP, lab])).fails(6, &["--paused --absorb"]);
    let grown = CORP.replace("/8", "/8, 172.16.0.0/12");
    apply(&new, "", &file(&[&grown, &dmz.replace('}', ", parent: corp}")])).fails(6, &["dmz would grant"]);

    let open = dmz.replace('}', ", paused: false}");
    assert_mentions(apply(&new, "--paused --absorb", &file(&[CORP, &open, lab])).stderr, &["overrides"]);
    new.ctl("pool create by-hand 10.2.0.0/16 --parent corp --paused --absorb").ok();
    for pool in ["dmz", "lab", "by-hand"] {
        new.ctl(&format!("allocate db --pool {pool}")).fails(6, &["paused"]);
    }
}

#[tokio::test]
async fn beside_a_paused_pool_an_open_one_gains_addresses_only_if_the_file_says_so() {
    let server = server_after(&[CORP], &["pool create imported 192.168.0.0/16 --paused"]).await;
    let grown = |more| format!("{{name: corp, ranges: [10.0.0.0/8, {more}]}}");
    apply(&server, "", &file(&[&grown("172.16.0.0/16")])).fails(6, &["172.16.0.0/16", "pool resume corp"]);
    let lab = "{name: lab, parent: corp, ranges: [10.1.0.0/16]}";
    apply(&server, "", &file(&[CORP, lab, "{name: far, space: blue, ranges: [10.0.0.0/8]}"])).ok();
    apply(&server, "", &file(&[&grown("172.16.0.0/16").replace('}', ", paused: false}")])).ok();
    let paused = apply(&server, "--paused", &file(&[&grown("172.16.0.0/15"), lab])).ok();
    assert_mentions(paused, &["paused: false -> true", "pool lab unchanged"]);
}

#[tokio::test]
async fn a_pool_that_is_paused_cooling_or_draining_is_not_pruned() {
    let lab = "{name: lab, parent: corp, ranges: [10.0.0.0/16], cooldown: 1h}";
    let server = server_after(&[CORP, lab], &["allocate a --pool lab", "release a", "pool update lab --paused"]).await;
    for (reason, next) in [
        ("it is paused", "pool resume lab"),
        ("1 block(s) cooling down", "pool drain lab"),
        ("1 block(s) cooling down", "pool update lab --cooldown 0s"),
        ("it is draining", "pool reopen lab"),
    ] {
        assert_mentions(apply(&server, "--prune", &file(&[CORP])).ok(), &["pool lab kept", reason]);
        server.ctl(next).ok();
    }
    assert_mentions(apply(&server, "--prune", &file(&[CORP])).ok(), &["pool lab deleted"]);
}

#[tokio::test]
async fn a_range_goes_back_to_the_parent_with_its_pause_and_cooldown_unless_a_plain_call_gives_it() {
    let lab = |range| format!("{{name: lab, parent: corp, ranges: [{range}], cooldown: 1h}}");
    let setup = ["allocate a --pool lab", "release a", "pool update lab --paused"];
    let server = server_after(&[CORP, &lab("10.0.0.0/15")], &setup).await;
    let shrunk = file(&[CORP, &lab("10.1.0.0/16"), "{name: new, parent: corp, carve: [ipv4/16]}"]);
    apply(&server, "", &shrunk).fails(6, &["\"lab\" is paused"]);
    server.ctl("pool resume lab").ok();
    apply(&server, "", &shrunk).fails(6, &["10.0.0.0/24", "cooldown"]);

    server.ctl("pool update lab --paused").ok();
    server.ctl("pool update lab --remove-range 10.0.0.0/15 --add-range 10.1.0.0/16").ok();
    server.ctl("pool delete lab").ok();
}

#[tokio::test]
async fn a_cooling_block_is_not_cut_in_two() {
    let pool = |name, ranges| format!("{{name: {name}, ranges: [{ranges}], cooldown: 1h}}");
    let setup = ["allocate x --pool a --ipv4-prefix-length 22", "release x"];
    let server = server_after(&[&pool("a", "10.0.0.0/22")], &setup).await;
    let (low, high) = (pool("a", "10.0.0.0/23"), pool("b", "10.0.2.0/23"));
    for plan in [file(&[&low, &high]), file(&[&low]), file(&[&pool("a", "10.0.0.0/23, 10.0.2.0/23")])] {
        apply(&server, "", &plan).fails(6, &["10.0.0.0/22", "cooldown"]);
    }
    let under = |pool: &str| pool.replace('}', ", parent: top}");
    apply(&server, "", &file(&[&pool("top", "10.0.0.0/8"), &under(&low), &under(&high)])).ok();
    server.ctl("allocate y --pool b").fails(5, &[]);
}

#[tokio::test]
async fn a_draining_range_goes_only_to_a_pool_that_drains_it() {
    let old = "{name: old, parent: corp, ranges: [10.1.0.0/16, 10.2.0.0/16], draining_ranges: [10.2.0.0/16]}";
    let server = server_after(&[CORP, old], &[]).await;
    server.ctl("pool dissolve old").fails(6, &["\"old\" is draining 10.2.0.0/16"]);
    let (old, new) =
        ("{name: old, parent: corp, ranges: [10.1.0.0/16]}", "{name: new, parent: corp, ranges: [10.2.0.0/16]}");
    apply(&server, "", &file(&[CORP, old, new])).fails(6, &["\"old\" is draining 10.2.0.0/16"]);
    apply(&server, "", &file(&[CORP, old, &new.replace('}', ", draining: true}")])).ok();
    server.ctl("pool dissolve new").fails(6, &["\"new\" is draining"]);
    server.ctl("pool delete new").ok();
}

#[tokio::test]
async fn a_level_is_taken_out_only_once_its_exclusions_are_in_another_pool() {
    let eu = "{name: eu, parent: corp, ranges: [10.0.0.0/12], exclusions: [10.1.0.0/24]}";
    let site = "{name: site, parent: corp, ranges: [10.1.0.0/16]}";
    let server = server_after(&[CORP, eu, &site.replace("corp", "eu")], &[]).await;
    apply(&server, "--prune", &file(&[CORP, site])).fails(6, &["\"eu\" excludes 10.1.0.0/24"]);
    apply(&server, "--prune", &file(&[CORP, &site.replace('}', ", exclusions: [10.1.0.0/24]}")])).ok();
    assert_mentions(server.ctl("allocate a --pool site --dry-run").ok(), &["10.1.1.0/24"]);
    assert_mentions(apply(&server, "--prune", &file(&[CORP])).ok(), &["pool site deleted"]);
}

#[tokio::test]
async fn hosts_move_only_to_a_pool_that_gives_them_a_mask_and_a_gateway() {
    let lan = "{name: lan, kind: addresses, ranges: [10.0.0.0/24, 10.0.1.0/24], gateways: [10.0.0.1]}";
    let server = server_after(&[lan], &["allocate host --pool lan"]).await;
    let moved = |keys| {
        file(&[
            "{name: lan, kind: addresses, ranges: [10.0.1.0/24]}",
            &format!("{{name: new, ranges: [10.0.0.0/24], {keys}}}"),
        ])
    };
    apply(&server, "", &moved("ipv4_prefix_length: 32")).fails(6, &["10.0.0.2/32", "out of its subnet"]);
    apply(&server, "", &moved("kind: addresses")).fails(6, &["without its gateway 10.0.0.1"]);
    apply(&server, "", &moved("kind: addresses, gateways: [10.0.0.1]")).ok();
    assert_eq!(pool_of(&server, "host").await, "new");
}

#[tokio::test]
async fn a_carved_pool_that_the_file_names_gets_no_other_parent_than_it_says() {
    let (carved, eu) = ("{name: p, parent: corp, carve: [ipv4/16]}", "{name: eu, parent: corp, ranges: [10.0.0.0/12]}");
    let server = server_after(&[CORP, carved], &[]).await;
    apply(&server, "--absorb", &file(&[CORP, carved, eu]))
        .fails(2, &["10.0.0.0/16 of pool p overlaps pool eu", "parent"]);
    let nested = file(&[CORP, &carved.replace("corp", "eu"), eu]);
    assert!(apply(&server, "--absorb", &nested).ok().ends_with("pool p updated\n  parent: corp -> eu\n"));
    assert_eq!(pools(&server).await, ["corp 10.0.0.0/8", "eu<corp 10.0.0.0/12", "p<eu 10.0.0.0/16"]);
    assert_eq!(server.ctl_with("diff -f -", nested).ok(), "");
}

#[tokio::test]
async fn a_drained_range_is_retired_by_taking_it_out_of_the_file() {
    let server = Server::start("").await;
    let old = "{name: old, parent: corp, ranges: [10.1.0.0/16, 10.2.0.0/16], draining_ranges: [10.2.0.0/16]}";
    apply(&server, "", &file(&[CORP, old])).ok();
    apply(&server, "", &file(&[CORP, "{name: old, parent: corp, ranges: [10.1.0.0/16]}"])).ok();
    server.ctl("allocate a --pool corp --cidr 10.2.0.0/24").ok();
}
