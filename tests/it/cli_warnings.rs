//! Whatever cidrctl accepts takes effect, or the user is told.

use crate::support::{CIDRCTL, Server, assert_mentions, run, words};

#[tokio::test]
async fn a_flag_that_has_no_effect_is_named() {
    let server = Server::start("--pool pods=10.0.0.0/16").await;
    server.ctl("allocate web --pool pods --label a=1").ok();
    for (line, warning) in [
        ("allocate web --pool pods --label b=2", "label(s) b were not stored"),
        ("allocate web --pool pods --match rack=a", "the pool is named"),
        ("allocate web --pool pods --revision 99", "revision was not checked"),
        ("allocate db --pool pods --label a=1 --label a=2", "given twice"),
        ("pool update pods --remove-label nothing", "no label \"nothing\""),
        ("--dry-run export backup.jsonl", "--dry-run has no effect"),
        ("pool list --dry-run", "--dry-run has no effect"),
        ("export backup.jsonl -o json", "--output has no effect"),
        ("export backup.jsonl --space lab", "--space has no effect"),
        ("list -A --space lab", "--space has no effect"),
        ("list --server-name cidrd", "server name has no effect"),
    ] {
        let ran = server.ctl(line);
        assert_mentions(&ran.stderr, &["warning", warning]);
        ran.ok();
    }
    for line in ["release --owner-prefix w --yes --epoch e", "adopt -f - --epoch e", "pool resume pods -A"] {
        server.ctl(line).fails(2, &["cannot be used with"]);
    }
    server.ctl("export none --every 1h").fails(2, &["must be a folder"]);
    assert_mentions(Server::start("--etcd-lease 9s").await.process.log(), &["--etcd-lease has no effect"]);
    for line in ["allocate web --pool pods --label a=1", "list --space lab -o json", "adopt web 10.0.0.0/24"] {
        assert_eq!(server.ctl(line).stderr, "", "{line}");
    }
    assert_eq!(server.ctl("list --owner web --owner-prefix db -o csv").ok().lines().count(), 1);
}

#[tokio::test]
async fn adopt_names_what_it_frees_and_keep_held_frees_nothing() {
    let server = Server::start("--pool pods=10.0.0.0/16").await;
    server.ctl("allocate web --pool pods --label a=1").ok();
    server.ctl("adopt web 10.0.9.0/24 --keep-held").fails(4, &["already holds 10.0.0.0/24"]);
    let added = server.ctl("adopt web fd00::/64 --keep-held --label b=2 -o json").json();
    assert_eq!(added["labels"], serde_json::json!({"a": "1", "b": "2"}));
    assert_eq!(server.held_by("web").await, "10.0.0.0/24,fd00::/64");

    server.ctl("adopt db 10.0.0.0/25 --refuse-overlap").fails(4, &["\"web\" holds 10.0.0.0/24"]);
    server.ctl_with("adopt -f - --refuse-overlap", "owner,cidr\ndb,10.0.0.0/25\n").fails(2, &["row 2", "is taken"]);
    assert_eq!(server.held_by("db").await, "");

    let replaced = server.ctl("adopt web 10.0.9.0/24 --label b=3");
    assert_mentions(replaced.stderr, &["frees 10.0.0.0/24, fd00::/64", "removes the label(s) a"]);
    assert_eq!(server.held_by("web").await, "10.0.9.0/24");
}

#[tokio::test]
#[ignore = "needs script, from util-linux; run tests/run"]
async fn on_a_terminal_adopt_asks_before_it_frees() {
    let server = Server::start("--pool pods=10.0.0.0/16").await;
    server.ctl("allocate web --pool pods").ok();
    let line = format!("-qec '{CIDRCTL} --server {} adopt web 10.0.9.0/24' /dev/null", server.url());
    run(&mut words("script", &line), "n\n").fails(6, &["This frees 10.0.0.0/24"]);
    assert_eq!(server.held_by("web").await, "10.0.0.0/24");
    run(&mut words("script", &line), "y\n").ok();
    assert_eq!(server.held_by("web").await, "10.0.9.0/24");
}

#[tokio::test]
async fn a_spreadsheets_mask_and_space_columns_place_the_row() {
    let server = Server::start("--pool pods=10.0.0.0/16").await;
    let sheet = "owner,cidr,Netmask*,Space\nsite,10.0.0.0,255.255.255.0,\nsite,10.0.0.0,255.255.254.0,lab\n";
    server.ctl_with("adopt -f -", sheet).fails(2, &["row 3", "space \"lab\" has no pool"]);
    server.ctl("pool create pods 10.0.0.0/16 --space lab").ok();
    server.ctl_with("adopt -f - --space other", sheet).fails(2, &["row 3", "--space is \"other\""]);
    assert_mentions(server.ctl_with("adopt -f -", sheet).stderr, &["become labels: netmask"]);
    assert_mentions(server.ctl("allocate next --pool pods").ok(), &["10.0.1.0/24"]);
    assert_mentions(server.ctl("allocate next --pool pods --space lab").ok(), &["10.0.2.0/24"]);

    server.ctl("adopt labelled 10.0.9.0/24 --label space=lab").ok();
    server.ctl_with("adopt -f -", server.ctl("list -o csv").ok()).ok();
    server.ctl("get labelled --space lab").fails(3, &["holds nothing"]);
}

#[tokio::test]
async fn resume_ends_a_pause_and_never_a_drain() {
    let server = Server::start("--pool old=10.0.0.0/16 --pool new=10.1.0.0/16").await;
    for line in ["pool drain old", "pool update old --paused", "pool resume old", "pool resume old"] {
        server.ctl(line).ok();
    }
    server.ctl("allocate a --pool old").fails(6, &["draining"]);

    for line in
        ["pool update old --paused", "pool update new --paused", "pool create far 10.0.0.0/16 --space lab --paused"]
    {
        server.ctl(line).ok();
    }
    assert_mentions(server.ctl("pool resume --all").stderr, &["1 pool(s) of other spaces stay paused"]);
    server.ctl("allocate a --pool old").fails(6, &["draining"]);
    server.ctl("allocate a --pool new").ok();
    server.ctl("allocate a --pool far --space lab").fails(6, &["paused"]);
    server.ctl("pool resume --all -A").ok();
    server.ctl("allocate a --pool far --space lab").ok();
}
