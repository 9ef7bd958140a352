//! The forms that a plan's files can take.

use std::{fmt::Write, fs};

use super::{apply, pools, revision, save};
use crate::support::{Server, assert_mentions};

#[tokio::test]
async fn a_folder_of_files_with_several_documents_is_one_plan() {
    let server = Server::start("").await;
    let child = |name, at| format!("pools: [{{name: {name}, parent: top, ranges: [10.{at}.0.0/16]}}]\n");
    save(&server, "net/eu/sites.yml", &format!("---\n{}---\n# Nothing yet.\n---\n{}", child("a", 1), child("b", 2)));
    save(&server, "net/top.yaml", "pools: [{name: top, ranges: [10.0.0.0/8]}]");
    save(&server, "net/README.md", "# Our plan: all of it");
    save(&server, "net/.github/ci.yaml", "on: push");
    server.ctl("apply -f net").ok();
    assert_eq!(pools(&server).await, ["a<top 10.1.0.0/16", "b<top 10.2.0.0/16", "top 10.0.0.0/8"]);

    save(&server, "net/us.yaml", &child("b", 3));
    save(&server, "net/x.yaml", "pols: []");
    let twice = "net/us.yaml, line 1: pool b stands twice; the first is in net/eu/sites.yml, line 6";
    server.ctl("apply -f net").fails(2, &[twice, "net/x.yaml, line 1"]);
}

#[tokio::test]
async fn hundreds_of_pools_share_an_anchor_and_override_a_merged_key() {
    let server = Server::start("").await;
    let mut file = "anchors: [&site {cooldown: 10m, strategy: pack, labels: &team {team: net}}]\npools:\n".to_owned();
    for at in 0..200 {
        writeln!(file, "- {{name: p{at}, ranges: [10.{at}.0.0/16], cooldown: 1h, <<: *site}}").unwrap();
        writeln!(file, "- {{name: q{at}, ranges: [11.{at}.0.0/16], labels: *team}}").unwrap();
    }
    let printed = apply(&server, "", &file).ok();
    assert_eq!(printed.matches("  strategy: pack\n  cooldown: 1h\n  labels: team=net\n").count(), 200);
    assert_eq!(printed.matches("/16\n  labels: team=net\n").count(), 200);
}

#[tokio::test]
async fn aliases_that_multiply_are_refused() {
    let server = Server::start("").await;
    let mut file = "pools: []\nanchors:\n- &a0 x\n".to_owned();
    (1..12).for_each(|at| writeln!(file, "- &a{at} [{}]", format!("*a{}, ", at - 1).repeat(9)).unwrap());
    apply(&server, "", &file).fails(2, &["too large"]);
}

#[tokio::test]
async fn a_quoted_value_is_read_and_a_wrong_one_is_refused_in_plain_words() {
    let server = Server::start("").await;
    let file = |line: &str| format!("pools:\n- name: a\n  ranges: ['fd00::/48']\n  {line}\n");
    for (line, read) in [
        ("ipv6_prefix_length: \"80\"", "ipv6_prefix_length: 80"),
        ("ipv6_prefix_length: /80", "ipv6_prefix_length: 80"),
        ("priority: '-3'", "priority: -3"),
        ("draining: \"true\"", "draining: true"),
        ("auto_select: yes", "auto_select: true"),
        ("labels: {vlan: 010, on: no, v: 1.10}", "labels: on=no,v=1.10,vlan=010"),
    ] {
        assert_mentions(apply(&server, "--dry-run", &file(line)).ok(), &[read]);
    }
    for (line, problem) in [
        ("ipv6_prefix_length: 300", "\"300\" is not a prefix length"),
        ("ipv6_prefix_length: [80]", "expected a prefix length"),
        ("cooldown: 10", "with its unit"),
        ("paused: maybe", "not true or false"),
        ("exclusions: fd00::1", "expected a list"),
        ("labels: [a]", "expected keys and values"),
        ("labels: *nowhere", "no anchor"),
        ("gateway: fd00::1", "\"gateway\" is not a key here"),
        ("name: b", "duplicate"),
        ("cooldown:\u{a0}10m", "no-break space"),
    ] {
        apply(&server, "", &file(line)).fails(2, &["stdin, line 4", problem]);
    }
    apply(&server, "", &file("parent: a")).fails(2, &["line 2: pool a is its own ancestor"]);
    apply(&server, "", &file("labels: {cidrd.io/plan: x}")).fails(2, &["line 2: apply sets the label"]);
    assert_eq!(revision(&server), "0");
}

#[tokio::test]
async fn the_published_schema_is_that_of_the_type() {
    let published = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/plan.schema.json")).unwrap();
    let printed = Server::start("").await.ctl("plan --schema").ok();
    assert!(published == printed, "run: cidrctl plan --schema >docs/plan.schema.json");
}
