//! cidrctl's verbs.

use std::process::Stdio;

use serde_json::json;

use crate::support::{CIDRCTL, Process, Server, assert_mentions, own_loopback, run, words};

const POOL: &str = "--pool pods=10.0.0.0/16";

#[tokio::test]
async fn a_range_is_added_drained_and_removed_once_empty() {
    let server = Server::start("").await;
    let created = server.ctl("pool create pods 10.0.0.0/24");
    assert_mentions(&created.stderr, &["10.0.0.0/24 holds exactly one /24"]);
    server.ctl("allocate a --pool pods").ok();
    server.ctl("allocate b --pool pods").fails(5, &["\"pods\"", "/24"]);
    server.ctl("pool update pods --add-range 10.7.0.0/23").ok();
    server.ctl("pool drain pods 10.0.0.0/24").ok();
    server.ctl("pool update pods --remove-range 10.0.0.0/24").fails(6, &["\"a\" holds 10.0.0.0/24"]);
    server.ctl("release a").ok();
    assert_eq!(server.ctl("allocate a --pool pods -o json").json()["blocks"][0]["cidr"], "10.7.0.0/24");
    server.ctl("pool update pods --remove-range 10.0.0.0/24").ok();
    assert_eq!(
        server.ctl("pool list -o wide").ok(),
        "NAME  RANGES       BLOCK  HELD  FREE  COOLING  EXCLUDED  FULL  LARGEST-FREE  CONFLICTS  STATE\n\
         pods  10.7.0.0/23  /24    1     1     0        0         50%   10.7.1.0/24   0          open\n"
    );
    server.ctl("pool drain pods").ok();
    server.ctl("pool update pods --paused").ok();
    server.ctl("pool reopen pods").ok();
    server.ctl("allocate b --pool pods").fails(6, &["draining"]);
    server.ctl("pool delete pods").fails(6, &["still holds 1"]);
}

#[tokio::test]
async fn a_child_pool_is_carved_by_cidr_or_size_and_returned() {
    let server = Server::start(POOL).await;
    server.ctl("allocate a --pool pods").ok();
    server.ctl("pool create low 10.0.0.0/17 --parent pods").fails(4, &["\"a\" holds"]);
    server.ctl("pool create orphan 10.0.128.0/17").fails(4, &["make it a child"]);
    assert_eq!(
        server.ctl("pool create team --parent pods --carve ipv4/17 -o json").json()["ranges"],
        json!(["10.0.128.0/17"])
    );
    server.ctl("pool create twin 10.0.128.0/20 --parent pods").fails(4, &["\"team\""]);
    server.ctl("allocate b --pool pods --cidr 10.0.128.0/24").fails(6, &["child pool \"team\""]);
    assert_mentions(server.ctl("pool drain pods --dry-run").stderr, &["10.0.128.0/17 goes on granting"]);
    server.ctl("release a").ok();
    server.ctl("pool delete pods").fails(6, &["delete the child first"]);
    server.ctl("pool delete team").ok();
    assert_eq!(server.ctl("pool get pods -o json").json()["usage"][0]["largestFreeBlock"], "10.0.0.0/16");
}

#[tokio::test]
async fn each_kind_of_failure_has_its_exit_code() {
    let server = Server::start(POOL).await;
    server.ctl("allocate a --pool pods --uid one").ok();
    server.ctl("pool create x 10.0.0.1/8").fails(2, &["did you mean 10.0.0.0/8?"]);
    server.ctl("get nobody").fails(3, &["holds nothing"]);
    server.ctl("allocate b --pool pods --cidr 10.0.0.0/25").fails(4, &["\"a\" holds"]);
    server.ctl("release a --uid two").fails(4, &["nothing was released"]);
    server.ctl("export no/such/folder").fails(9, &["cannot write"]);
    server.ctl(&format!("list --timeout 2s --server {}", own_loopback())).fails(7, &["cannot connect"]);
}

#[tokio::test]
async fn release_by_selector_shows_and_asks_first() {
    let server = Server::start(POOL).await;
    for (owner, env) in [("a", "dev"), ("b", "dev"), ("c", "prod")] {
        server.ctl(&format!("allocate {owner} --pool pods --label env={env}")).ok();
    }
    for answer in ["", "n\n"] {
        server.ctl_with("release --selector env=dev", answer).fails(6, &["10.0.1.0/24", "Release these 2"]);
    }
    server.ctl("release --selector '' --yes").fails(2, &["every allocation"]);
    for unset in ["-l env=dev --yes --pool ''", "-l env=dev --yes --space ''", "c --uid ' '"] {
        server.ctl(&format!("release {unset}")).fails(2, &["it is empty"]);
    }
    server.ctl("release --selector env=dev --dry-run").ok();
    assert_eq!(server.held().await.len(), 3);
    server.ctl_with("release --selector env=dev", "y\n").ok();
    assert_eq!(Vec::from_iter(server.held().await.into_keys()), ["c"]);
    server.ctl("release -l env --yes").ok();
    assert_eq!(server.held().await.len(), 0);
}

#[tokio::test]
async fn check_reports_each_kind_of_finding() {
    let server = Server::start("--pool pods=10.0.0.0/23").await;
    server.ctl("allocate a --pool pods").ok();
    server.ctl("check").ok();
    for command in ["adopt b 10.0.0.0/23", "adopt c 192.168.0.1 --space lab", "pool update pods --paused"] {
        server.ctl(command).ok();
    }
    let findings: serde_json::Value =
        serde_json::from_str(&server.ctl("check -o json").fails(1, &["5 finding"])).unwrap();
    let found = Vec::from_iter(
        findings["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| format!("{} {}", it["kind"], it["subject"]).replace('"', "")),
    );
    assert_eq!(found, ["conflict a", "conflict b", "outside-pools c", "paused pods", "nearly-full pods"]);
}

#[tokio::test]
async fn the_map_reads_without_colour_and_zooms_into_a_sparse_48() {
    let server = Server::start("").await;
    server
        .ctl("pool create pods 10.0.0.0/20 fd00::/48 --ipv6-prefix-length 80 --cooldown 1h --exclude 10.0.15.0/24")
        .ok();
    for command in [
        "allocate a --pool pods",
        "allocate b --pool pods",
        "allocate c --pool pods",
        "release b",
        "adopt d 10.0.8.0/26",
    ] {
        server.ctl(command).ok();
    }
    let map = server.ctl("map pods").ok();
    assert_mentions(
        &map,
        &[
            "10.0.0.0  #~#.....+......x\n",
            "fd00::/48, a /58 in each cell",
            "30 more rows alike",
            "  #~#........",
            "~ cooling",
        ],
    );
    assert!(!map.contains('\u{1b}') && map.lines().count() < 25);
}

#[tokio::test]
async fn users_text_reaches_no_terminal_and_no_spreadsheet_as_a_command() {
    let server = Server::start(POOL).await;
    let nasty = "=cmd|\u{1b}[2J\u{9b}31m\u{202e}\r";
    server.ctl(&format!("allocate '@owner\u{202e}' --pool pods --label 'note={nasty}'")).ok();
    for command in [
        "list",
        "list -o json",
        "list -o yaml",
        "list -o csv",
        "history",
        "tree 10.0.0.0/8",
        "whois 10.0.0.1",
        "release -l note --dry-run",
    ] {
        let output = server.ctl(command).ok();
        assert!(
            output.contains("@owner") && !output.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']),
            "{command}: {output:?}"
        );
    }
    assert_eq!(server.ctl("list -o json").json()["allocations"][0]["labels"]["note"], nasty);
    assert_mentions(server.ctl("list -o csv").ok(), &["\"'@owner", "\"'=cmd"]);
}

#[tokio::test]
async fn whois_history_and_watch_tell_who_held_what() {
    let server = Server::start(POOL).await;
    let mut watch = Process::spawn(&mut words(CIDRCTL, &format!("watch --server {}", server.url())));
    watch.logs("watching").await;
    server.ctl("allocate web --pool pods").ok();
    let then = humantime::format_rfc3339(std::time::SystemTime::now());
    server.ctl("release web").ok();
    assert_mentions(
        server.ctl("whois 10.0.0.7").ok(),
        &["nobody holds 10.0.0.7 in space default\n", "free in pool pods"],
    );
    assert_mentions(server.ctl(&format!("whois 10.0.0.7 --at {then} -o yaml")).ok(), &["owner: web"]);
    server.ctl("whois 10.0.0.7 --at 00:00:01").fails(2, &["a local time such as"]);
    server.ctl("whois 10.0.0.7 --at '2020-01-01 10:00'").fails(8, &["history reaches back only"]);
    assert_mentions(
        server.ctl("history --address 10.0.0.7 --since 1h").ok(),
        &["allocated     web", "released      web", "127.0.0.1"],
    );
    watch.logs("released      web  10.0.0.0/24").await;
}

#[tokio::test]
async fn a_closed_pipe_is_no_error() {
    let server = Server::start(POOL).await;
    for command in ["pool list", "export", "completions bash", "watch --revision 0"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ran = run(words(CIDRCTL, command).env("CIDRD_SERVER", server.url()).stdout(Stdio::from(writer)), "");
        assert_eq!((ran.code, ran.stderr.contains("error")), (Some(0), false), "{command}: {ran:?}");
    }
    assert_mentions(server.ctl("completions zsh").ok(), &["whois"]);
}
