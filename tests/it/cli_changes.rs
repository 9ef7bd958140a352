//! cidrctl's updates and transfers, and its changes to many allocations at once.

use cidrd::{AllocateRequest, Filter, Operation};
use serde_json::json;

use crate::support::{Server, assert_mentions};

const POOLS: &str = "--pool pods=10.0.0.0/8 --pool six=fd00::/48";

#[tokio::test]
async fn update_and_transfer_show_in_the_tables_and_in_history() {
    let server = Server::start(POOLS).await;
    assert_mentions(
        server.ctl("allocate a --pool pods --label keep=1 --label drop=2").ok(),
        &["SINCE                 LABELS\n"],
    );
    server.ctl("update a").fails(2, &["--label"]);
    server.ctl("update a --ttl 1h --no-ttl").fails(2, &["cannot be used with"]);
    server.ctl("update a --ttl 0s").fails(2, &["ttl"]);
    server.ctl("update nobody --ttl 1h").fails(3, &["nobody"]);
    server.ctl("update a --label x=1 --revision 1").fails(4, &[]);
    assert_eq!(server.ctl("update a --ttl 1s --dry-run").stderr, "dry run: nothing was changed\n");
    assert_eq!(server.ctl("transfer a c --dry-run").stderr, "dry run: nothing was changed\n");
    assert_mentions(server.ctl("update a --remove-label none").stderr, &["no label \"none\""]);

    let updated =
        server.ctl("update a --label new=3 --remove-label drop --description 'the shop' --ttl 30d -o json").json();
    assert_eq!((&updated["labels"], &updated["ttl"]), (&json!({"keep": "1", "new": "3"}), &json!("2592000s")));
    assert_mentions(server.ctl("list").ok(), &["EXPIRES", "DESCRIPTION", "the shop"]);
    assert_eq!(server.ctl("transfer a b --ttl 1h --new-uid two -o json").json()["uid"], "two");
    assert_mentions(server.ctl("update b --no-ttl --description ''").ok(), &["SINCE                 LABELS\n"]);
    assert_mentions(
        server.ctl("history --pool pods").ok(),
        &[
            "updated       a     10.0.0.0/24; label drop: 2 -> none; label new: none -> 3; \
             description: \"\" -> \"the shop\"; expires: never -> 2",
            "transferred   a     10.0.0.0/24 to b",
            "transferred   b     10.0.0.0/24 from a; expires: 2",
            "Z -> never",
        ],
    );
}

#[tokio::test]
async fn a_pools_description_is_set_shown_and_removed() {
    let server = Server::start("").await;
    assert_mentions(server.ctl("pool create lab 10.0.0.0/16 --description 'Room 4'").ok(), &["DESCRIPTION", "Room 4"]);
    server.ctl("pool update lab --cooldown 1m").ok();
    assert_eq!(server.ctl("pool get lab -o json").json()["description"], "Room 4");
    assert!(!server.ctl("pool update lab --description ''").ok().contains("DESCRIPTION"));
    assert_mentions(server.ctl("history").ok(), &["description: Room 4 -> none"]);
}

#[tokio::test]
async fn release_combines_a_prefix_a_pool_and_a_selector() {
    let server = Server::start(POOLS).await;
    let sheet = "owner,cidr,env\nw/a,10.0.1.0/24,dev\nw/b,10.0.2.0/24,prod\nw/c,fd00::/64,dev\n\
                 e/a,10.0.3.0/24,dev\ne/b,10.0.4.0/24,\ne/b,fd00:0:0:1::/64,\n";
    server.ctl_with("adopt -f -", sheet).ok();
    for (line, problem) in [
        ("--yes", "required"),
        ("w/a --owner-prefix w/", "cannot be used"),
        ("--pool pods --uid one", "cannot be used"),
        ("--owner-prefix '' --yes", "it is empty"),
        ("--pool pods --selector '' --yes", "selector is empty"),
    ] {
        server.ctl(&format!("release {line}")).fails(2, &[problem]);
    }
    server.ctl("release --pool pods").fails(6, &["Release these 4"]);
    server.ctl("release --owner-prefix w/").fails(6, &["Release these 3"]);
    for (line, says, left) in [
        ("--pool typo", "there is no pool", "e/a e/b w/a w/b w/c"),
        ("--owner-prefix w/ --pool pods -l env=dev", "released 1", "e/a e/b w/b w/c"),
        ("--owner-prefix w/", "released 2", "e/a e/b"),
        ("--pool six", "1 of these also hold a block outside the pool", "e/a"),
    ] {
        assert_mentions(server.ctl(&format!("release {line} --yes")).stderr, &[says]);
        assert_eq!(Vec::from_iter(server.held().await.into_keys()).join(" "), left);
    }
}

/// The operations of one transaction share their time.
async fn transactions_of(server: &Server, prefix: &str) -> Vec<usize> {
    let history = server.client().list_history(&Filter::default().owner_prefix(prefix), None, None).await.unwrap();
    history.events.chunk_by(|a, b| a.time == b.time).map(<[_]>::len).collect()
}

fn sheet(rows: usize, note: &str) -> String {
    let row = |at: usize| format!("o{at},10.{}.{}.0/24{}\n", at / 256, at % 256, format!(",{note}").repeat(8));
    "owner,cidr,a,b,c,d,e,f,g,h\n".to_owned() + &String::from_iter((0..rows).map(row))
}

#[tokio::test]
async fn a_file_and_a_release_are_each_one_transaction() {
    let server = Server::start(POOLS).await;
    assert_eq!(server.ctl_with("adopt -f - --ttl 1h --description moved", sheet(600, "")).stderr, "");
    let last = server.ctl("get o599 -o json").json();
    assert_eq!((&last["ttl"], &last["description"]), (&json!("3600s"), &json!("moved")));
    assert_eq!(server.ctl("release --pool pods --yes").stderr, "released 600 allocation(s)\n");
    assert_eq!(transactions_of(&server, "o").await, [600, 600]);
}

#[tokio::test]
async fn a_file_of_over_16_mib_says_that_it_works_in_parts_and_can_be_run_again() {
    let (server, sheet) = (Server::start(POOLS).await, sheet(4200, &"x".repeat(500)));
    for line in ["adopt -f - --dry-run", "adopt -f -", "adopt -f -"] {
        let ran = server.ctl_with(line, &sheet);
        assert!(
            ran.stderr.starts_with("warning: this is too large for one transaction, so it works in 2 parts"),
            "{}",
            ran.stderr
        );
        assert_eq!(ran.ok().lines().count(), 4201);
    }
    assert_eq!(transactions_of(&server, "o").await, [2100, 2100]);
}

#[tokio::test]
async fn a_release_of_over_ten_thousand_says_before_it_asks_that_it_works_in_parts() {
    let server = Server::start(POOLS).await;
    let grants = (0..Operation::MOST_IN_A_TRANSACTION).map(|at| AllocateRequest::new(format!("o{at}")).pool("pods"));
    server.client().transact(grants).await.unwrap();
    server.ctl("allocate one-more --pool pods").ok();
    server.ctl("release --pool pods").fails(6, &["works in 2 parts", "Release these 10001"]);
    server.ctl("release --pool pods --yes").ok();
    assert_eq!(transactions_of(&server, "o").await, [10_000, 1, 10_000, 1]);
}

#[tokio::test]
async fn a_network_address_never_becomes_one_address_in_silence() {
    let server = Server::start("").await;
    let adopt =
        |column, value| server.ctl_with("adopt -f - --dry-run", format!("owner,cidr,{column}\na,10.60.0.0,{value}\n"));
    for (column, value) in [("subnet", "24"), ("Prefix Size", "24.0")] {
        assert_mentions(adopt(column, value).ok(), &["10.60.0.0/24"]);
    }
    adopt("size", "256").fails(2, &["row 2", "may mean 10.60.0.0/24"]);
    assert_mentions(adopt("Groesse", "24").stderr, &["row 2: 10.60.0.0 looks like a network"]);
}
